"""Which kernels of an unfused step became which kernels of the fused one."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from bench.schema.profile import KernelStats, Launch, Profile, sum_kernels, wildcard_layer_index


@dataclass
class Fusion:
    """Fused kernels that were made from the same unfused ones. Each list has an entry for each launch."""

    fused: list[KernelStats] = field(default_factory=list)  # none, for unfused kernels that left no trace
    unfused: list[KernelStats] = field(default_factory=list)  # none, for a kernel that only fusion needs

    @property
    def combined_stats(self) -> KernelStats:
        return sum_kernels(self.fused or self.unfused)

    @property
    def ops(self) -> str:
        """Those of the unfused kernels, in order, for each fused launch."""
        named = (
            kernel.fused[0].rpartition(": ")[2] if kernel.fused else kernel.kind for kernel in self.unfused
        )
        counts = Counter(name.removesuffix(f" ({self.combined_stats.phase})") for name in named)
        each = {name: count / (len(self.fused) or 1) for name, count in counts.items()}
        return ", ".join(name if count == 1 else f"{name} ×{count:.3g}" for name, count in each.items())

    def compute_saving(self, amount: str) -> float:
        """Of `time_s`, `bytes` or `calls`. Negative where fusion lost."""
        return sum(getattr(k, amount) for k in self.unfused) - sum(getattr(k, amount) for k in self.fused)


def match_fused_kernels(unfused: Profile, fused: Profile) -> list[Fusion]:
    """The largest changes of time first. An op that several fused kernels repeat counts for the last."""
    fusions_by_key: dict[object, Fusion] = {}
    holders: dict[tuple[str, str], Fusion] = {}
    for launch in fused.timeline:
        kernel = _get_launch_stats(fused, launch)
        fusion = fusions_by_key.setdefault(
            (kernel.program, wildcard_layer_index(kernel.layer), kernel.phase), Fusion()
        )
        fusion.fused.append(kernel)
        holders |= dict.fromkeys(_get_match_keys(kernel, launch), fusion)
    for launch in unfused.timeline:
        kernel = _get_launch_stats(unfused, launch)
        became = next((holders[part] for part in _get_match_keys(kernel, launch) if part in holders), None)
        (became or fusions_by_key.setdefault(wildcard_layer_index(kernel.layer), Fusion())).unfused.append(
            kernel
        )
    return sorted(fusions_by_key.values(), key=lambda fusion: -abs(fusion.compute_saving("time_s")))


def _get_match_keys(kernel: KernelStats, launch: Launch) -> list[tuple[str, str]]:
    """Ways to find a launch in the other step, the surest first. Ops serve where nodes were simplified."""
    return list(itertools.product([kernel.phase, "any phase"], [*launch.nodes, *kernel.fused]))


def _get_launch_stats(profile: Profile, launch: Launch) -> KernelStats:
    return profile.kernels[launch.kernel].get_per_call_stats()
