"""What tutorials say about tinygrad, set against the runs."""

from collections.abc import Iterable
from dataclasses import replace

from bench.analysis.axis_comparisons import ACCUMULATION, FP16, FUSION, NUMPY, PEERS, AxisComparison, Pair
from bench.analysis.formatting import format_interval, format_number, format_range
from bench.analysis.merging import Row, group_by
from bench.report.document import Section, build_table
from minigpt.config import PRESETS

MAX_HALVED_RATIO = 0.55  # of FP32's memory: tokens and FP32 sums don't shrink
RULES = (
    "Only stock tinygrad counts: no tuned kernels or swept settings. Against NumPy and JAX, each problem "
    f"counts once, by its fastest case. Half the memory means at most {MAX_HALVED_RATIO} of FP32's."
)


def build_claims_section(rows: list[Row], pairs: dict[str, list[Pair]]) -> Section:
    def get_stock_pairs(comparison: AxisComparison) -> list[Pair]:
        return [pair for pair in pairs[comparison.key] if _is_stock(pair.subject)]

    on_gpu = [pair for pair in get_stock_pairs(NUMPY) if pair.subject.case.device != "cpu"]
    with_jax = [
        pair
        for pair in get_stock_pairs(PEERS)
        if pair.baseline.case.engine == "jax" and _trains_gpt2(pair.subject)
    ]
    findings = {
        "Fusion gives up to 3×": _check_speedup_claim(get_stock_pairs(FUSION), 3)
        or _mark_unmeasured(FUSION.flags),
        "FP16 halves memory": _check_memory_claim(get_stock_pairs(FP16)) or _mark_unmeasured(FP16.flags),
        "A GPU is 10× NumPy": _check_speedup_claim(_select_fastest(on_gpu), 10)
        or _mark_unmeasured(f"a GPU and {NUMPY.flags}"),
        "Fusion, FP16 and gradient accumulation together give up to 4×": _check_speedup_claim(
            _find_combined_pairs(rows), 4
        )
        or _mark_unmeasured(f"{ACCUMULATION.flags} {FUSION.flags} {FP16.flags}"),
        "tinygrad trains GPT-2 2× faster than JAX": _check_speedup_claim(_select_fastest(with_jax), 2)
        or _mark_unmeasured("--workload train --size gpt2 --engine tinygrad,jax"),
    }
    records = [{"claimed": claim, "measured": measured} for claim, measured in findings.items()]
    return Section("claims", "Tutorial claims", notes=[RULES], tables=[build_table(records)])


def _is_stock(row: Row) -> bool:
    return row.case.kernels in ("unfused", "fused") and not row.case.env and not row.case.schedules


def _trains_gpt2(row: Row) -> bool:
    config, gpt2 = row.case.config, PRESETS["gpt2"]
    return row.case.workload == "train" and (config.dim, config.layers) == (gpt2.dim, gpt2.layers)


def _mark_unmeasured(flags: str) -> str:
    return f"not measured: it needs {flags}"


def _get_speedup(pair: Pair) -> float:
    return pair.speedup.value


def _select_fastest(pairs: list[Pair]) -> list[Pair]:
    pairs_by_baseline = group_by(pairs, lambda pair: (pair.baseline, pair.subject.case.device))
    return [max(group, key=_get_speedup) for group in pairs_by_baseline.values()]


def _describe_pair(pair: Pair) -> str:
    speedup = pair.speedup
    return f"{format_number(speedup.value)}× ({format_interval(speedup)}) on {pair.subject.name}"


def _check_speedup_claim(pairs: list[Pair], claimed: float) -> str | None:
    if not pairs:
        return None
    ordered = sorted(pairs, key=_get_speedup)
    reached_count = sum(pair.speedup.value >= claimed for pair in pairs)
    extremes = " to ".join(dict.fromkeys(map(_describe_pair, (ordered[0], ordered[-1]))))
    return f"{extremes}; {claimed}× or more in {reached_count:,} of {len(pairs):,}"


def _check_memory_claim(pairs: list[Pair]) -> str | None:
    # Unfused cases store every cast, so they are outside the claim.
    ratios = [r for pair in pairs if pair.subject.case.kernels == "fused" and (r := pair.memory_ratio)]
    if not ratios:
        return None
    halved = sum(ratio <= MAX_HALVED_RATIO for ratio in ratios)
    return f"{format_range(ratios)} of FP32's peak; halved in {halved:,} of {len(ratios):,}"


def _find_combined_pairs(rows: list[Row]) -> list[Pair]:
    """Fused FP16 training in parts, against unfused FP32 training on the whole batch."""
    three = (FUSION, FP16, ACCUMULATION)

    def select_pairs(group: list[Row]) -> Iterable[tuple[Row, Row]]:
        return set.intersection(*(set(each.choose(group)) for each in three))

    together = replace(FUSION, free=FUSION.free | FP16.free | ACCUMULATION.free, choose=select_pairs)
    return together.find_pairs(filter(_is_stock, rows))
