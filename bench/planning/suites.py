"""The ready-made sets of cases."""

import os

from bench.planning import axes
from bench.planning.axes import Axes
from bench.schema.case import DTYPES, KERNELS, MODEL_WORKLOADS, Case
from bench.schema.engines import ENGINES
from bench.schema.settings import TimeLimits
from bench.workloads.single_ops import OP_WORKLOADS
from minigpt.config import PRESETS
from minigpt.errors import UsageError
from minigpt.system import hardware

SUITES = ("quick", "full")
DEFAULT_BEAM_WIDTH = 2
QUICK_BUDGET_S = 0.4
_WITH_BASELINE = ["tinygrad", "numpy"]


def _get_quick_suite(width: int) -> list[Axes]:
    """Every comparison once. Layers repeat the same kernels, so it has few, and it searches only one op."""
    products: list[Axes] = []
    problems: list[Axes] = [
        {"workload": ["forward"], "layers": [2]},
        {"workload": ["decode"], "layers": [2]},
        {"workload": ["train"], "layers": [1]},
    ]
    for problem in problems:
        products += [
            {**problem, "engine": _WITH_BASELINE, "kernels": KERNELS},
            {**problem, "dtype": ["fp16"]},
            # Stock kernels use one CPU thread, so these give the equal-thread ratios.
            {**problem, "engine": _WITH_BASELINE, "kernels": ["tuned"], "threads": [1], "device": ["cpu"]},
        ]
    products += [
        {**problems[0], "device": hardware.DEVICES},  # an absent device's row gives the cause
        {"workload": ["matmul"], "engine": _WITH_BASELINE, "beam": [0, width]},
        {"workload": ["layernorm"], "engine": _WITH_BASELINE, "kernels": ["unfused", "fused"]},
    ]
    return [{"device": ["cpu", hardware.detect_default_device()], **product} for product in products]


def _get_full_suite(width: int) -> list[Axes]:
    matrix: Axes = {
        "size": list(PRESETS),
        "kernels": KERNELS,
        "beam": [0, width],
        "dtype": DTYPES,
        "device": hardware.DEVICES,
    }
    return [
        {**matrix, "workload": MODEL_WORKLOADS, "engine": list(ENGINES)},
        {
            "size": list(PRESETS),
            "workload": ["decode", "prefill"],
            "engine": [name for name, spec in ENGINES.items() if spec.has_int8],
            "kernels": ["tuned"],
            "quantize": ["int8"],
            "device": hardware.DEVICES,
        },
        {**matrix, "workload": list(OP_WORKLOADS), "engine": _WITH_BASELINE},
    ]


def uses_suite(suite: str | None, selected_axes: Axes) -> bool:
    return suite is not None or not selected_axes.keys() - {"threads"}


def get_default_budget(suite: str | None, selected_axes: Axes) -> float:
    is_quick = uses_suite(suite, selected_axes) and (suite or "quick").lower() == "quick"
    return QUICK_BUDGET_S if is_quick else TimeLimits.budget_s


def select_cases(suite: str | None, selected_axes: Axes) -> list[Case]:
    """With no suite, the product of the chosen axes, or with none of those either, the quick suite.

    In a suite, a chosen axis takes the place of the suite's values.
    """
    if not uses_suite(suite, selected_axes):
        return axes.expand_axes(selected_axes)
    if "target" in selected_axes:
        raise UsageError("--target brings its own model, so --suite cannot be set")
    name = (suite or "quick").lower()
    if name not in SUITES:
        raise UsageError(f"--suite takes {' or '.join(SUITES)}; not {suite!r}")
    width = axes.read_integer_variable("BEAM") if os.environ.get("BEAM") else DEFAULT_BEAM_WIDTH
    pinned: Axes = {"device": [hardware.detect_default_device()]} if os.environ.get("DEV") else {}
    products: list[Axes] = []
    has_single_ops = axes.has_single_ops(selected_axes)
    for product in (_get_quick_suite if name == "quick" else _get_full_suite)(width):
        if not has_single_ops and product["workload"][0] in OP_WORKLOADS:
            continue
        if "model" in selected_axes:
            product = {
                axis: values for axis, values in product.items() if axis not in ("size", *axes.SHAPE_AXES)
            }
        product = {"beam": [0], **product, **pinned, **selected_axes}
        if "cpu" in product["device"] or "threads" in selected_axes or "threads" not in product:
            products.append(product)
    return axes.expand_axes(*products)
