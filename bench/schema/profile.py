"""A step's kernel table, as `Result.profile` stores it. Times, FLOPs and bytes are totals for one step."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from bench.schema.encoding import encode_record

UNNAMED = "(unnamed)"
OVERHEAD_LABEL = "(outside kernels)"
PHASES = ("forward", "backward", "optimizer")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_ADDITIVE_FIELDS = (
    "calls",
    "time_s",
    "low_s",
    "high_s",
    "flops",
    "bytes",
    "cold_bytes",
    "transcendental_count",
)


class Program(Struct):
    """A distinct compiled kernel, which many layers may launch."""

    name: str
    source: str
    opts: list[str]
    global_size: list[int | float]
    local_size: list[int | float]


class KernelStats(Struct):
    """The launches of one program for one layer, in one phase."""

    program: str  # its key in `Profile.programs`: a digest of the source, the same in every run
    name: str
    layer: str  # the one with most of its arithmetic
    phase: str
    kind: str  # of op: matmul, layernorm, elementwise, copy...
    fused: list[str]  # every "layer: op" in it, those with most arithmetic first
    calls: int
    time_s: float  # the median of the profiled steps
    low_s: float  # their quartiles
    high_s: float
    flops: float
    bytes: float  # each counted once for each launch that touches it
    footprint: float = 0  # the memory that one launch touches, which decides the cache that it fits in
    cold_bytes: float = 0  # the bytes that no other launch touches, so that a whole step passes between uses
    dtype: str = "fp32"  # int8 or bf16 for those dot products; else fp16 if it touches any 16-bit floats
    tensor_cores: bool = False
    why_no_tensor_cores: str = ""  # for a matmul on a device that has them
    # The fraction of its arithmetic that is spent on values that the step computes more than once.
    recomputed_fraction: float = field(default=0, name="repeated_share")
    recomputed_op: str = field(default="", name="repeated")  # the "layer: op" with most of that
    transcendental_count: float = 0  # exp, log, sin, pow, sqrt and reciprocal; `flops` counts each as one
    inputs: str = ""  # the shapes and dtypes of its main op's operands; only for a target

    def get_per_call_stats(self) -> "KernelStats":
        amounts: dict[str, Any] = {name: getattr(self, name) / self.calls for name in _ADDITIVE_FIELDS}
        return replace(replace(self, **amounts), calls=1)


class Launch(Struct):
    kernel: int  # index into `Profile.kernels`
    start_s: float  # from the start of the step
    time_s: float
    live_bytes: int  # of intermediates
    nodes: list[str]  # the primitive ops in it, named alike however the step is fused; the largest first


class HostTimes(Struct):
    """The host's side of a target's step."""

    has_own_jit: bool = False  # if so, the timed step is the user's own call
    eager_s: float = 0  # one call without any JIT, with its kernels compiled. The next three are parts of it
    python_s: float = 0  # in the user's code, outside tinygrad
    trace_s: float = 0
    schedule_s: float = 0
    compile_s: float = 0  # once, in the set-up; it includes any BEAM search


class Profile(Struct):
    kernels: list[KernelStats]  # slowest first
    programs: dict[str, Program]
    step_s: float  # unprofiled, timed in alternation with the profiled steps
    overhead_s: float = field(name="outside_s")  # dispatch, gaps and copies
    round_count: int = field(name="rounds")  # how many profiled steps the medians are of
    timer_name: str = field(name="clock")  # host, cupti, cuda-events or metal
    # Only `minigpt-bench profile` asks for these.
    timeline: list[Launch] = field(default_factory=list)  # of one typical step
    persistent_bytes: int = field(default=0, name="held_bytes")  # weights, state, inputs and outputs
    host_times: HostTimes | None = None  # only for a target

    @property
    def kernel_s(self) -> float:
        return sum(kernel.time_s for kernel in self.kernels)

    @property
    def total_s(self) -> float:
        """The denominator of each kernel's fraction of the step."""
        return self.kernel_s + self.overhead_s

    @property
    def launches(self) -> int:
        return sum(kernel.calls for kernel in self.kernels)

    def group_kernels[Key: Hashable](self, key: Callable[[KernelStats], Key]) -> dict[Key, list[KernelStats]]:
        groups: dict[Key, list[KernelStats]] = {}
        for kernel in self.kernels:
            groups.setdefault(key(kernel), []).append(kernel)
        return groups

    def aggregate_by[Key: Hashable](self, key: Callable[[KernelStats], Key]) -> dict[Key, KernelStats]:
        """Return the sum of the kernels for each value of `key`, slowest first."""
        totals = {name: sum_kernels(group) for name, group in self.group_kernels(key).items()}
        return dict(sorted(totals.items(), key=lambda item: -item[1].time_s))

    def aggregate_across_layers(self) -> list[KernelStats]:
        """The kernels, with those that every block repeats as one row, such as that of `h.*.mlp.c_fc`."""
        return list(
            self.aggregate_by(
                lambda kernel: (kernel.program, wildcard_layer_index(kernel.layer), kernel.phase)
            ).values()
        )


def encode_profile(profile: Profile) -> dict[str, Any]:
    """Return `profile` in its stored form. Empty new fields are omitted, so format 1 is saved unchanged."""
    data = encode_record(profile)
    for record in (data, *data["kernels"]):
        for key in ("host_times", "transcendental_count", "inputs"):
            if not record.get(key):
                record.pop(key, None)
    return data


def wildcard_layer_index(layer: str) -> str:
    return _LAYER_NUMBER.sub("*", layer)


def sum_kernels(kernels: Iterable[KernelStats]) -> KernelStats:
    """Kernels as one row, with the names of the first."""
    first, *others = group = list(kernels)
    sums: dict[str, Any] = {name: sum(getattr(kernel, name) for kernel in group) for name in _ADDITIVE_FIELDS}
    in_one_layer = all(kernel.layer == first.layer for kernel in others)
    return replace(first, layer=first.layer if in_one_layer else wildcard_layer_index(first.layer), **sums)
