"""Names cases for people, as in "mini, decode, tuned, FP16". Files and pytest use `Case.id`."""

from pathlib import PurePath

from bench.analysis.formatting import format_count
from bench.schema.case import Case, get_default_batch_and_seq
from bench.schema.engines import ENGINES
from minigpt.config import PRESETS

DEVICE_LABELS = {"cpu": "CPU", "cuda": "CUDA", "metal": "Metal"}


def format_problem(case: Case) -> str:
    """Return what `case` computes: its model and workload, and each size that is not the preset's."""
    if case.target:
        return ", ".join([case.target, *_format_sizes(case, (0, 0)), *map("=".join, case.params)])
    parts = [case.size, case.workload]
    if not case.model:
        parts += [
            format_count(value, name[:-1]) if name.endswith("s") else f"{name} {value}"
            for name in ("dim", "heads", "layers", "vocab")
            if (value := getattr(case.config, name)) != getattr(PRESETS[case.size], name)
        ]
    defaults = get_default_batch_and_seq(case.workload, "" if case.model else case.size, case.config.context)
    return ", ".join(filter(None, [*parts, *_format_sizes(case, defaults), PurePath(case.text).stem]))


def _format_sizes(case: Case, defaults: tuple[int, int]) -> list[str]:
    sizes = zip(("batch", "seq"), (case.batch, case.seq), defaults, strict=True)
    return [f"{name} {size}" for name, size, default in sizes if size and size != default]


def format_implementation(case: Case) -> str:
    return case.kernels or ENGINES[case.engine].label


def format_variant(case: Case, *, shows_device: bool = True) -> str:
    """Return how `case` is computed."""
    parts = [
        format_implementation(case),
        f"BEAM={case.beam}" if case.beam else None,
        f"with {case.schedules}" if case.schedules else None,
        case.dtype.upper(),
        case.quantize,
        f"LoRA rank {case.lora_rank}" if case.lora_rank else None,
        DEVICE_LABELS[case.device] if shows_device else None,
        f"in {case.accumulate} parts" if case.accumulate > 1 else None,
        format_count(case.threads, "thread") if case.threads else None,
        *map("=".join, case.env),
    ]
    return ", ".join(filter(None, parts))


def format_case(case: Case, *, shows_device: bool = True) -> str:
    return f"{format_problem(case)}, {format_variant(case, shows_device=shows_device)}"
