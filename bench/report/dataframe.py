"""The DataFrame that `bench.load` returns and `results.csv` holds."""

import math
from typing import Any

import pandas as pd
from msgspec.structs import asdict

from bench.analysis.merging import Row, build_rows
from bench.schema.results import Run
from bench.storage.paths import redact_paths

COLUMNS = [
    *("case", "workload", "size", "engine", "kernels", "beam", "dtype", "device", "batch", "seq", "threads"),
    *("status", "reason", "median_ms", "ci_low_ms", "ci_high_ms", "tokens_per_s", "launches", "peak_mb"),
    *("rel_error", "setup_s", "search_s", "rounds", "stopped", "dim", "heads", "layers", "vocab", "env"),
    *("accumulate", "fallbacks", "target", "work", "hardware", "machine", "commit", "datetime"),
    *("cores", "model_hash", "text_hash", "schedules", "busy", "quantize", "lora_rank", "kl_divergence"),
]


def build_dataframe(runs: list[Run]) -> pd.DataFrame:
    return tabulate_rows(build_rows(runs))


def tabulate_rows(rows: list[Row]) -> pd.DataFrame:
    records = map(_build_record, rows)
    return pd.DataFrame(
        [[_replace_empty_with_nan(record.get(name)) for name in COLUMNS] for record in records],
        columns=COLUMNS,
    )


def _build_record(row: Row) -> dict[str, Any]:
    case = row.case
    record = ({} if case.target else vars(case.config)) | vars(case) | asdict(row.result)
    record |= {
        "case": case.id,
        "work": case.problem_id,
        "threads": row.result.cpu_threads,  # in use, not the case's limit
        "busy": row.result.contended,
        "cores": row.run.machine.get("cores"),
        "reason": redact_paths(row.result.reason),
        "batch": case.batch or None,  # a target may take neither
        "seq": case.seq or None,
        "env": " ".join(map("=".join, case.env)),
        "fallbacks": " ".join(row.result.fallbacks),
        "machine": row.machine,
        "commit": row.run.commit.get("id"),
        "datetime": row.run.datetime,
    }
    if row.ok:
        record |= dict(zip(("median_ms", "ci_low_ms", "ci_high_ms"), row.ms, strict=True))
        record |= {"tokens_per_s": row.tokens_per_s, "rounds": len(row.result.samples)}
    return record


def _replace_empty_with_nan(value: Any) -> Any:
    """An empty cell is NaN, as when the CSV is read back."""
    return math.nan if value in (None, "") else value
