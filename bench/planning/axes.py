"""From the user's flags and environment to a list of cases. Bad ones are refused before any work."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.schema import variables
from bench.schema.case import DTYPES, KERNELS, MODEL_WORKLOADS, Case, get_default_batch_and_seq
from bench.schema.engines import ENGINES
from bench.storage import case_files, paths, schedules_file
from bench.workloads import user_target
from bench.workloads.single_ops import WORKLOADS
from minigpt.config import PRESETS, QUANTIZATIONS, Config
from minigpt.errors import UsageError
from minigpt.runtime import environment
from minigpt.system import caching, hardware
from minigpt.validation import format_flag

# The values of each axis, whose product is run. An axis that is left out has its default.
Axes = dict[str, Sequence[Any]]

CHOICES_BY_AXIS = {
    "workload": WORKLOADS,
    "size": tuple(PRESETS),
    "engine": tuple(ENGINES),
    "kernels": KERNELS,
    "dtype": DTYPES,
    "quantize": QUANTIZATIONS,
    "device": hardware.DEVICES,
}
SHAPE_AXES = ("dim", "heads", "layers", "vocab")
MIN_BY_AXIS = {
    "beam": 0,
    "threads": 1,
    "accumulate": 1,
    "lora_rank": 0,
    "batch": 1,
    "seq": 1,
} | dict.fromkeys(SHAPE_AXES, 1)
MAX_BY_AXIS = {"beam": 1024, "threads": 1024, "layers": 1024, "lora_rank": 1024}
DEFAULT_AXIS_MAX = 2**20
MAX_CASE_COUNT = 10_000
_TARGET = re.compile(r"(.+?\.py:\w+(?=,|$)|.+),?")
_PARAM_SEPARATOR = re.compile(r",(?![^(\[]*[)\]])")  # a comma outside a tuple or list
_SET_BY_FLAG = {"DEV": "--device", "BEAM": "--beam", "CC": "--cc", "NUM_CPU_THREADS": "--threads"}
_SET_BY_FLAG |= dict.fromkeys(variables.THREAD_LIMITS, "--threads")
_SET_BY_VARIABLE = {"DEBUG": "DEBUG", "CACHEDB": caching.CACHE_VARIABLE}


def parse_axes(flags: Mapping[str, Any]) -> Axes:
    """The axes among a command's flags: comma lists in any letter case."""
    axes: Axes = {
        name: _parse_axis_values(name, flags[name])
        for name in (*CHOICES_BY_AXIS, *MIN_BY_AXIS)
        if flags.get(name) is not None
    }
    if settings := flags.get("env"):
        axes["env"] = _combine_assignments("--env", list(map(_parse_setting, settings)))
    if flags.get("schedules") is not None:
        axes["schedules"] = [_parse_schedules_path(path.strip()) for path in flags["schedules"].split(",")]
    if params := flags.get("param"):
        axes["params"] = _combine_assignments("--param", list(map(_parse_param, params)))
    if (targets := flags.get("target")) is not None:
        texts = [targets] if isinstance(targets, str) else targets
        # A comma separates targets only after a function name, since a path may contain one.
        axes["target"] = [target for text in texts for target in _TARGET.findall(text) or [text]]
    if params and "target" not in axes:
        raise UsageError("--param sets an argument of a target, so it needs --target")
    return axes | {name: [str(flags[name])] for name in ("model", "text", "encoding") if flags.get(name)}


def _combine_assignments(
    flag: str, assignments: list[tuple[str, list[str]]]
) -> list[tuple[tuple[str, str], ...]]:
    values_by_name = dict(assignments)
    if len(values_by_name) < len(assignments):
        raise UsageError(f"{flag} names a setting twice; give its values as one list: NAME=a,b")
    _check_case_count(math.prod(map(len, values_by_name.values())))
    return [
        tuple(sorted(zip(values_by_name, combination, strict=True)))
        for combination in itertools.product(*values_by_name.values())
    ]


def _parse_param(text: str) -> tuple[str, list[str]]:
    name, _, values = text.partition("=")
    tokens = [token.strip() for token in _PARAM_SEPARATOR.split(values)]
    if not (name := name.strip()).isidentifier() or not all(tokens):
        raise UsageError(f"--param takes NAME=a,b; not {text!r}")
    if name in user_target.KEYWORDS:
        raise UsageError(f"--param cannot set {name}; use --{name}")
    return name, tokens


def _parse_schedules_path(path: str) -> str:
    """Return the file that `path` names or, as a directory, holds. Reading it reports errors early."""
    if path == "none":
        return ""
    file = Path(path, schedules_file.FILE_NAME) if Path(path).is_dir() else Path(path)
    schedules_file.read_schedules(file)
    return str(file)


def create_test_case(node_id: str, axes: Axes) -> Case:
    """Return the case of a test that uses the `tinygrad_benchmark` fixture."""
    case, *others = expand_axes({**axes, "target": [node_id]})
    if others:
        raise UsageError("--bench takes one value for each axis of a tinygrad_benchmark test")
    return case


def _check_case_count(case_count: int) -> None:
    if case_count > MAX_CASE_COUNT:
        raise UsageError(f"these axes make over {MAX_CASE_COUNT} cases; split the run")


def _parse_axis_values(axis: str, text: str) -> list[Any]:
    tokens = [token.strip().lower() for token in text.split(",")]
    if axis not in CHOICES_BY_AXIS:
        return [
            _parse_integer(
                format_flag(axis), token, MIN_BY_AXIS[axis], MAX_BY_AXIS.get(axis, DEFAULT_AXIS_MAX)
            )
            for token in tokens
        ]
    for token in tokens:
        if token not in CHOICES_BY_AXIS[axis]:
            raise UsageError(f"--{axis} takes {', '.join(CHOICES_BY_AXIS[axis])}; not {token!r}")
    return tokens


def _parse_integer(name: str, token: str, minimum: int, maximum: int) -> int:
    if not (token.isascii() and token.isdigit() and len(token) < 10 and minimum <= int(token) <= maximum):
        raise UsageError(f"{name} takes integers from {minimum} to {maximum}; not {token!r}")
    return int(token)


def _parse_setting(text: str) -> tuple[str, list[str]]:
    name, _, values = text.partition("=")
    name = name.strip().upper()
    if not all(tokens := [token.strip() for token in values.split(",")]):
        raise UsageError(f"--env takes NAME=a,b; not {text!r}")
    if instead := (_SET_BY_FLAG | _SET_BY_VARIABLE).get(name):
        raise UsageError(
            f"--env cannot set {name}; use {instead}{'' if name in _SET_BY_FLAG else ' in the shell'}"
        )
    if name not in environment.find_tinygrad_settings() and not variables.is_library_setting(name):
        raise UsageError(f"--env: tinygrad and the peers' libraries have no setting {name}")
    return name, tokens


def read_integer_variable(name: str) -> int:
    """BEAM or DEBUG."""
    return _parse_integer(name, os.environ.get(name) or "0", 0, MAX_BY_AXIS["beam"])


def get_ignored_settings() -> list[str]:
    """Settings in the environment, of tinygrad or of the peers' libraries, that will not reach a worker."""
    honored = {"DEV", "BEAM", "DEBUG", "CC", "PYTEST_XDIST_WORKER_COUNT"}  # CC is set for other tools
    library_settings = set(filter(variables.is_library_setting, os.environ)) - set(variables.THREAD_LIMITS)
    return sorted((environment.find_tinygrad_settings() - honored) & os.environ.keys() | library_settings)


def expand_axes(*products: Axes) -> list[Case]:
    """Every distinct case in some products of axes."""
    device, beam = hardware.detect_default_device(), read_integer_variable("BEAM")
    read_integer_variable("DEBUG")
    cases: dict[Case, None] = {}
    for axes in products:
        axes = {"device": [device], "beam": [beam], **axes}
        factories = (
            [_create_target_factory(target, axes) for target in axes.pop("target")]
            if "target" in axes
            else [partial(_create_case, m) for m in _pop_models(axes)]
        )
        _check_case_count(len(factories) * math.prod(map(len, axes.values())))
        for create_case, values in itertools.product(factories, itertools.product(*axes.values())):
            cases[create_case(dict(zip(axes, values, strict=True)))] = None
    _check_texts(cases)
    return case_files.publish_cases(cases)


def _create_target_factory(target: str, axes: Axes) -> Callable[[dict[str, Any]], Case]:
    allowed = ["params", "engine", "kernels", "beam", "device", "threads", "env", "schedules"]
    allowed += user_target.KEYWORDS
    if refused := [name for name in axes if name not in allowed]:
        raise UsageError(f"--target brings its own model, so {format_flag(refused[0])} cannot be set")
    if set(axes.get("engine", ())) - {"tinygrad"} or "tuned" in axes.get("kernels", ()):
        raise UsageError("--target runs only on tinygrad, with fused or unfused kernels")
    param_names = [name for name, _ in axes.get("params", [()])[0]]
    taken = user_target.get_target_keywords(target, axes, param_names)
    defaults: dict[str, Any] = {
        "dtype": Case.dtype if "dtype" in taken else "",
        "batch": Case.batch if taken.get("batch") else 0,
        "seq": Case.seq if taken.get("seq") else 0,
    }
    return lambda values: Case(workload="target", size="", target=target, **defaults | values)


def has_single_ops(axes: Axes) -> bool:
    """Return whether the model that `axes` select can run the single-op workloads, which are GPT-2's."""
    return not any(config.uses_llama_ops for _, config, _ in _pop_models(dict(axes)))


def _pop_models(axes: Axes) -> list[tuple[str, Config, str]]:
    """Remove `size` or `model` from `axes`, and return each model's name, config and directory."""
    if "model" not in axes:
        return [(size, PRESETS[size], "") for size in axes.pop("size", ["nano"])]
    if fixed := [name for name in ("size", *SHAPE_AXES) if name in axes]:
        raise UsageError(f"--model fixes the shape, so --{fixed[0]} cannot be set")
    from minigpt.storage import pretrained

    (model,) = axes.pop("model")
    model_directory = pretrained.locate_model(model)
    location = str(model_directory) if Path(model).is_dir() else paths.HUB_PREFIX + model
    return [(Path(model).resolve().name, pretrained.read_config(model_directory), location)]


def _create_case(model: tuple[str, Config, str], values: dict[str, Any]) -> Case:
    size, config, model_directory = model
    config = replace(config, **{name: values.pop(name) for name in SHAPE_AXES if name in values})
    batch, seq = get_default_batch_and_seq(
        values.get("workload", "forward"), "" if model_directory else size, config.context
    )
    case = Case(**{"batch": batch, "seq": seq, **values}, size=size, config=config, model=model_directory)
    if not model_directory and size != "gpt2":  # the small presets have no context of their own
        case = replace(case, config=replace(config, context=case.seq))
    if case.seq > case.config.context:
        raise UsageError(f"seq {case.seq} is beyond the context of {size}, {config.context}")
    if case.workload == "decode" and case.seq < 2:
        raise UsageError("decode needs a seq of 2 or more: half is the prompt")
    if case.workload not in MODEL_WORKLOADS and config.uses_llama_ops:
        raise UsageError(f"the single ops are GPT-2's, so {size} runs only {', '.join(MODEL_WORKLOADS)}")
    if case.workload not in MODEL_WORKLOADS and not model_directory:
        case = replace(case, config=replace(case.config, layers=PRESETS[size].layers))
    if case.workload != "train" or case.engine != "tinygrad":
        case = replace(case, accumulate=1)
    if case.workload != "train":
        case = replace(case, lora_rank=0)
    if case.quantize == "none" or case.workload not in MODEL_WORKLOADS:
        case = replace(case, quantize="")
    if case.quantize:
        from minigpt.quantization import validate_quantizable  # it imports NumPy

        validate_quantizable(case.config)
    if case.batch % case.accumulate:
        raise UsageError(f"batch {case.batch} does not split into {case.accumulate} equal parts")
    if case.engine != "tinygrad":
        case = replace(
            case, kernels="", beam=0, schedules="", device=ENGINES[case.engine].fixed_device or case.device
        )
    case = replace(
        case, env=tuple(setting for setting in case.env if _is_engine_setting(setting[0], case.engine))
    )
    return replace(case, beam=0, schedules="") if case.kernels == "tuned" else case


def _is_engine_setting(name: str, engine: str) -> bool:
    if engine == "tinygrad":
        return name in environment.find_tinygrad_settings()
    return variables.is_library_setting(name, engine)


def _check_texts(cases: Iterable[Case]) -> None:
    for case in {case.problem_id: case for case in cases if case.text}.values():
        from bench.workloads.inputs import tokenize_text

        tokenize_text(replace(case_files.resolve_case(case), text=paths.resolve_path(case.text)))
