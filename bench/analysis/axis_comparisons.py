"""Every comparison is the same thing: pairs of cases that are equal but for a few axes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from bench.analysis.estimates import FASTER, Estimate, are_paired_by_round, estimate_speedup
from bench.analysis.formatting import classify_speedup, format_error, format_integer, format_number
from bench.analysis.labels import DEVICE_LABELS, format_implementation
from bench.analysis.merging import Row, group_by
from bench.schema.case import DEVICES
from bench.schema.engines import PEER_PACKAGES

PairSelector = Callable[[list[Row]], Iterable[tuple[Row, Row]]]


@dataclass(eq=False)
class Pair:
    subject: Row
    baseline: Row

    @cached_property
    def speedup(self) -> Estimate:
        return estimate_speedup(self.subject.result, self.baseline.result)

    @property
    def is_interleaved(self) -> bool:
        return are_paired_by_round(self.subject.result, self.baseline.result)

    @property
    def memory_ratio(self) -> float | None:
        subject_value, baseline_value = self.subject.result.peak_mb, self.baseline.result.peak_mb
        return subject_value / baseline_value if subject_value and baseline_value else None

    @property
    def break_even_steps(self) -> float | None:
        """How many steps save as much time as the search took."""
        if classify_speedup(self.speedup) != FASTER:
            return math.inf
        if self.subject.result.search_s is None:
            return None
        saved_s = self.subject.ms.value / 1e3 * (self.speedup.value - 1)
        return math.ceil(self.subject.result.search_s / saved_s)


@dataclass(frozen=True)
class AxisComparison:
    key: str  # its plot's name and its HTML anchor
    title: str
    about: str
    flags: str  # of a run that measures it
    free: dict[str, Any]  # the axes that may differ within a pair, each with any one value
    choose: PairSelector  # (subject, baseline) from rows that are equal on the other axes
    side: Callable[[Row], str]  # what a row stands for here
    details: Callable[[Pair], dict[str, str]]  # more columns for its table
    across_machines: bool = False

    def group_rows(self, rows: Iterable[Row]) -> list[list[Row]]:
        def get_group_key(row: Row) -> tuple[str, str]:
            return "" if self.across_machines else row.machine, replace(
                row.case, **self.free
            ).id + row.content_suffix

        return list(group_by(rows, get_group_key).values())

    def find_pairs(self, rows: Iterable[Row]) -> list[Pair]:
        groups = self.group_rows(row for row in rows if row.ok)
        return [Pair(*selected) for group in groups for selected in self.choose(group)]


def _select_where(compared: Callable[[Any, Any], bool]) -> PairSelector:
    return lambda group: ((a, b) for a, b in product(group, group) if compared(a.case, b.case))


def _select_against_first(order: Callable[[Row], Any]) -> PairSelector:
    def select_pairs(group: list[Row]) -> Iterable[tuple[Row, Row]]:
        first, *others = sorted(group, key=order)
        return ((row, first) for row in others)

    return select_pairs


def get_device_index(row: Row) -> int:
    return DEVICES.index(row.case.device)


def _select_peers(group: list[Row]) -> Iterable[tuple[Row, Row]]:
    """NumPy counts as a peer, where another peer ran too."""
    if not any(row.case.engine in PEER_PACKAGES for row in group):
        return ()
    return _select_where(lambda a, b: a.engine == "tinygrad" != b.engine)(group)


def _format_engine_and_device(row: Row) -> str:
    on_gpu = f" on {DEVICE_LABELS[row.case.device]}" if row.case.device != "cpu" else ""
    return format_implementation(row.case) + on_gpu


def _format_column_pair(
    pair: Pair, column: str, field: str, format_value: Callable[[Any], str]
) -> dict[str, str]:
    subject_value, baseline_value = (
        format_value(getattr(row.result, field)) for row in (pair.subject, pair.baseline)
    )
    return {column: subject_value, f"base {column}": baseline_value}


def _format_threads(pair: Pair) -> dict[str, str]:
    return _format_column_pair(pair, "threads", "cpu_threads", format_integer)


def _format_launches(pair: Pair) -> dict[str, str]:
    return _format_column_pair(pair, "launches", "launches", format_integer)


def _format_search_cost(pair: Pair) -> dict[str, str]:
    steps = "never" if pair.break_even_steps == math.inf else format_integer(pair.break_even_steps)
    return {"search s": format_number(pair.subject.result.search_s), "steps to repay": steps}


def _format_memory(pair: Pair) -> dict[str, str]:
    return _format_column_pair(pair, "peak MB", "peak_mb", format_number)


def _format_memory_and_error(pair: Pair) -> dict[str, str]:
    return _format_memory(pair) | _format_column_pair(pair, "error", "rel_error", format_error)


def _format_memory_and_divergence(pair: Pair) -> dict[str, str]:
    divergence = pair.subject.result.kl_divergence  # `train` has none
    return _format_memory(pair) | {"KL divergence": "" if divergence is None else format_error(divergence)}


ANY_ENGINE = {
    "engine": "tinygrad",
    "kernels": "fused",
    "beam": 0,
    "accumulate": 1,
    "env": (),
    "schedules": "",
}

FUSION = AxisComparison(
    key="fusion",
    title="Fusion",
    about="unfused runs one kernel for each primitive op, and fused is tinygrad's own scheduler.",
    flags="--kernels unfused,fused",
    free={"kernels": "fused"},
    choose=_select_where(lambda a, b: (a.kernels, b.kernels) == ("fused", "unfused")),
    side=lambda row: row.case.kernels,
    details=_format_launches,
)
TUNED = AxisComparison(
    key="tuned",
    title="Tuned kernels",
    about="tuned is this project's own kernels. On a CPU they use every core, and tinygrad's use one.",
    flags="--kernels fused,tuned",
    free={"kernels": "fused"},
    choose=_select_where(lambda a, b: (a.kernels, b.kernels) == ("tuned", "fused")),
    side=lambda row: row.case.kernels,
    details=lambda pair: (
        _format_threads(pair) | {"left to stock kernels": ", ".join(pair.subject.result.fallbacks)}
    ),
)
BEAM = AxisComparison(
    key="beam",
    title="BEAM search",
    about="The search is paid once and then cached. A search that gave no clear gain is never repaid.",
    flags="--beam 0,2",
    free={"beam": 0},
    choose=_select_where(lambda a, b: a.beam > b.beam == 0),
    side=lambda row: f"BEAM={row.case.beam}" if row.case.beam else "no search",
    details=_format_search_cost,
)
FP16 = AxisComparison(
    key="fp16",
    title="FP16 against FP32",
    about="FP16 accumulates in FP32, and training keeps FP32 master weights. Error is relative L2 error "
    "against NumPy in float64.",
    flags="--dtype fp32,fp16",
    free={"dtype": "fp32"},
    choose=_select_where(lambda a, b: (a.dtype, b.dtype) == ("fp16", "fp32")),
    side=lambda row: row.case.dtype.upper(),
    details=_format_memory_and_error,
)
BF16 = replace(
    FP16,
    key="bf16",
    title="BF16 against FP32",
    about=FP16.about.replace("FP16", "BF16"),
    flags="--dtype fp32,bf16",
    choose=_select_where(lambda a, b: (a.dtype, b.dtype) == ("bf16", "fp32")),
)
QUANTIZATION = AxisComparison(
    key="int8",
    title="int8 weights",
    about="Each 32 weights share a scale. The cost in quality is the mean KL divergence, in nats, of the "
    "predicted distributions from those of the original weights; it says most with --model and --text.",
    flags="--quantize none,int8",
    free={"quantize": ""},
    choose=_select_where(lambda a, b: bool(a.quantize) and not b.quantize),
    side=lambda row: row.case.quantize or "unquantized",
    details=_format_memory_and_divergence,
)
LORA = AxisComparison(
    key="lora",
    title="LoRA against full fine-tuning",
    about="LoRA freezes the model, and trains low-rank adapters of its attention matrices.",
    flags="--workload train --lora-rank 0,8",
    free={"lora_rank": 0, "quantize": ""},
    choose=_select_where(lambda a, b: a.lora_rank > b.lora_rank == 0),
    side=lambda row: (
        f"{'Q' * bool(row.case.quantize)}LoRA rank {row.case.lora_rank}"
        if row.case.lora_rank
        else "full fine-tuning"
    ),
    details=_format_memory,
)
DEVICE = AxisComparison(
    key="devices",
    title="CPU, CUDA and Metal",
    about="The same case on each piece of hardware. Ratios are against the first column that has a time.",
    flags="--device cpu,cuda,metal",
    free={"device": "cpu"},
    choose=_select_against_first(get_device_index),
    side=lambda row: row.hardware,
    details=_format_threads,
    across_machines=True,
)
NUMPY = AxisComparison(
    key="numpy",
    title="Against NumPy",
    about="NumPy always runs in FP32 on the same machine's CPU.",
    flags="--engine tinygrad,numpy",
    free=ANY_ENGINE | {"dtype": "fp32", "quantize": "", "device": "cpu"},
    choose=_select_where(lambda a, b: a.engine != "numpy" and b.engine == "numpy"),
    side=_format_engine_and_device,
    details=_format_threads,
)
PEERS = AxisComparison(
    key="peers",
    title="Against the best peer",
    about="The best peer is the fastest engine other than tinygrad, NumPy included, on the same work, in the "
    "same number format on the same device.",
    flags="--engine tinygrad,torch,torch-compile,jax",
    free=ANY_ENGINE,
    choose=_select_peers,
    side=_format_engine_and_device,
    details=_format_threads,
)
ENV = AxisComparison(
    key="env",
    title="Settings",
    about="Each value of a swept setting, against the case without it or else against the first value.",
    flags="--env NAME=a,b",
    free={"env": ()},
    choose=_select_against_first(lambda row: bool(row.case.env)),
    side=lambda row: " ".join(map("=".join, row.case.env)) or "the default",
    details=_format_launches,
)
ACCUMULATION = AxisComparison(
    key="accumulation",
    title="Gradient accumulation",
    about="The same batch goes through in parts, and the weights are updated once.",
    flags="--workload train --accumulate 1,2",
    free={"accumulate": 1},
    choose=_select_where(lambda a, b: a.accumulate > b.accumulate == 1),
    side=lambda row: f"{row.case.accumulate} parts" if row.case.accumulate > 1 else "the whole batch",
    details=_format_memory,
)
SCHEDULES = AxisComparison(
    key="schedules",
    title="Tuned schedules",
    about="The same kernels, with the schedules that minigpt-bench tune found.",
    flags="--schedules none,FILE",
    free={"schedules": ""},
    choose=_select_where(lambda a, b: bool(a.schedules) and not b.schedules),
    side=lambda row: row.case.schedules or "tinygrad's own schedules",
    details=_format_launches,
)
# A report is silent about these unless they were measured.
OPTIONAL = (BF16, QUANTIZATION, LORA, SCHEDULES, ACCUMULATION, ENV)
COMPARISONS = (FUSION, FP16, DEVICE, NUMPY, BEAM, TUNED, PEERS, *OPTIONAL)


def select_fastest_baselines(pairs: list[Pair]) -> list[Pair]:
    """For each subject, the pair with its fastest baseline."""
    by_subject = group_by(pairs, lambda pair: pair.subject)
    return [
        min(subject_pairs, key=lambda pair: pair.baseline.ms.value) for subject_pairs in by_subject.values()
    ]


def find_equal_thread_pair(pair: Pair, rows: list[Row]) -> Pair | None:
    """Return the same two cases with equal thread counts, the highest that were measured."""

    def list_thread_variants(side: Row) -> list[Row]:
        unlimited = replace(side.case, threads=0)
        return [
            x for x in rows if x.ok and x.machine == side.machine and replace(x.case, threads=0) == unlimited
        ]

    candidates = [
        Pair(subject, baseline)
        for subject, baseline in product(
            list_thread_variants(pair.subject), list_thread_variants(pair.baseline)
        )
        if subject.result.cpu_threads == baseline.result.cpu_threads
    ]
    return max(candidates, key=lambda each: each.subject.result.cpu_threads or 0, default=None)
