"""One frozen value that describes one measurement."""

import hashlib
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Any

import msgspec

from minigpt import config
from minigpt.config import BATCH_AND_SEQ, PRESETS, Config
from minigpt.system import hardware

MODEL_WORKLOADS = ("forward", "decode", "train", "prefill")
KERNELS, DTYPES, DEVICES = config.KERNELS, config.DTYPES, hardware.DEVICES

# In bytes. A target may have no dtype.
ITEM_SIZE_BY_DTYPE = {"": 4} | {name: entry.item_size for name, entry in config.PRECISIONS.items()}
MAX_DECODED_TOKENS = 32

# Stored names. A field that is not listed is omitted at its default, so that adding one changes no case id
# and breaks no older worker.
_FORMAT_1_CASE_KEYS = [
    *("workload", "size", "config", "batch", "seq", "engine", "kernels", "beam", "dtype", "device"),
    *("accumulate", "threads", "env", "model", "text", "encoding", "target"),
]
_FORMAT_1_CONFIG_KEYS = [
    *("vocab", "context", "dim", "heads", "layers", "positions", "norm", "bias", "tied", "dropout", "init"),
]


def get_default_batch_and_seq(workload: str, preset: str, context: int) -> tuple[int, int]:
    batch, seq = BATCH_AND_SEQ.get(preset, (1, min(256, context)))
    return 1 if workload in ("decode", "prefill") else batch, seq


@dataclass(frozen=True)
class Case:
    workload: str = "forward"
    size: str = "nano"  # a preset, or the last part of `model`
    config: Config = PRESETS["nano"]
    batch: int = 12
    seq: int = 64
    engine: str = "tinygrad"
    kernels: str = "fused"  # empty for other engines
    beam: int = 0
    dtype: str = "fp32"
    device: str = "cpu"
    accumulate: int = 1  # the parts that `train` takes its batch in
    threads: int = 0  # the most that it may use; 0 for every core
    env: tuple[tuple[str, str], ...] = ()  # settings of tinygrad, or of a peer's libraries
    # `model`, `text` and `target` are public paths (bench/storage/paths.py), except in a worker.
    model: str = ""  # its directory; empty for random weights
    text: str = ""  # file; empty for random tokens
    encoding: str = ""  # of the text, where it is not Unicode
    # FILE.py:FUNCTION. Its workload is "target" and it has no size. A dtype, batch or
    # seq that it is not passed is empty or 0.
    target: str = ""
    schedules: str = ""  # a file from `tune`
    # Content hashes, which tell apart cases with one id. Format 1 has none.
    model_hash: str = ""
    text_hash: str = ""
    params: tuple[tuple[str, str], ...] = ()  # a target's other arguments, as `--param` spells them
    quantize: str = ""  # "int8" for the weight matrices
    lora_rank: int = 0  # if positive, `train` updates only adapters

    @property
    def problem_id(self) -> str:
        """Names what is computed. Cases with the same work can be compared."""
        if self.target:
            sizes = [f"{name}{value}" for name in ("batch", "seq") if (value := getattr(self, name))]
            return "-".join([self.target, *sizes, *(f"{name}={value}" for name, value in self.params)])
        parts = [self.workload, self.size]
        if self.model:
            parts.append(_hash_config(self.config))
        else:
            preset = PRESETS[self.size]
            parts += [
                f"{name}{value}"
                for name in ("dim", "heads", "layers", "vocab")
                if (value := getattr(self.config, name)) != getattr(preset, name)
            ]
        batch, seq = get_default_batch_and_seq(
            self.workload, "" if self.model else self.size, self.config.context
        )
        parts += [f"batch{self.batch}"] * (self.batch != batch) + [f"seq{self.seq}"] * (self.seq != seq)
        return "-".join(parts + [PurePath(self.text).stem] * bool(self.text))

    @property
    def variant(self) -> str:
        """Names how the work is computed."""
        parts: list[object] = [
            self.engine,
            self.kernels,
            self.beam and f"beam{self.beam}",
            self.schedules and f"schedules={self.schedules}",
            self.dtype,
            self.quantize,
            self.device,
        ]
        parts += [
            self.accumulate > 1 and f"accumulate{self.accumulate}",
            self.lora_rank and f"lora{self.lora_rank}",
        ]
        parts += [self.threads and f"threads{self.threads}", *(f"{name}={value}" for name, value in self.env)]
        return "-".join(str(part) for part in parts if part)

    @property
    def id(self) -> str:
        return f"{self.problem_id}-{self.variant}"

    @property
    def is_test(self) -> bool:
        """Whether the target is the node id of a test that uses the `tinygrad_benchmark` fixture."""
        return ".py::" in self.target

    @property
    def uses_beam_search(self) -> bool:
        return self.beam > 0 or dict(self.env).get("JITBEAM", "0") != "0"

    @property
    def compiles_for_cpu(self) -> bool:
        return self.engine == "tinygrad" and self.device == "cpu"

    @property
    def usable_threads(self) -> int:
        """`threads`, limited to the cores that the CPU affinity and quotas allow."""
        core_count = hardware.count_usable_cores()
        return min(self.threads or core_count, core_count)

    @property
    def prompt_tokens(self) -> int:
        return self.seq // 2

    @property
    def decoded_tokens(self) -> int:
        return min(self.seq - self.prompt_tokens, MAX_DECODED_TOKENS)

    @property
    def decoded_length(self) -> int:
        """The positions that `decode` fills. A peer that attends over its whole cache gets no more."""
        return self.prompt_tokens + self.decoded_tokens

    @property
    def tokens_per_step(self) -> int:
        return self.batch if self.workload == "decode" else self.batch * self.seq


def encode_case(case: Case) -> dict[str, Any]:
    """Return `case` as results store it and workers receive it."""
    nested = {"config": _encode_fields(case.config, _FORMAT_1_CONFIG_KEYS), "env": dict(case.env)}
    return _encode_fields(case, _FORMAT_1_CASE_KEYS) | nested


def decode_case(data: dict[str, Any]) -> Case:
    """Return the case in `data`. An unknown key raises TypeError: ignoring it would change the case."""
    case = replace(Case(**data), config=Config(**data["config"]), env=tuple(data["env"].items()))
    return msgspec.convert(vars(case), Case)


def _encode_fields(record: Case | Config, required_keys: list[str]) -> dict[str, Any]:
    """Return `required_keys`, then each later field that differs from its default."""
    changed = [item.name for item in fields(record) if getattr(record, item.name) != item.default]
    return {key: getattr(record, key) for key in (*required_keys, *changed)}


def _hash_config(config: Config) -> str:
    """Return the digest in a `--model` case's id. The hashed text is fixed: baselines are matched by id."""
    values = _encode_fields(config, _FORMAT_1_CONFIG_KEYS)
    arguments = ", ".join(f"{key}={value!r}" for key, value in values.items())
    return hashlib.sha256(f"Config({arguments})".encode()).hexdigest()[:6]
