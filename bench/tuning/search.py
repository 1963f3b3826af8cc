"""An anytime search over all of a step's kernels. Each trial goes where it may save the most time."""

import functools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bench.schema.tuning import Candidate, CandidateResult, TunableKernel
from bench.tuning import mutations
from bench.tuning.register_tiles import Simd, rank_register_tiles
from minigpt.schedules import Schedule, format_schedule, parse_schedule

MIN_SPEEDUP = 1.05  # over tinygrad's schedule; less may be noise
_MIN_HEADROOM = 0.1  # of a kernel's time, since the roofline is an estimate
_PARENT_WEIGHTS = (6, 2, 1, 1)  # of the fastest schedules, for mutation
_MAX_MUTATION_ATTEMPTS = 200
_FIRST_TILE_COUNT = 4  # before any mutation


@dataclass
class KernelSearch:
    kernel: TunableKernel
    step_s: float  # of all its launches in a step, under tinygrad's own schedule
    min_step_s: float  # the same at the roofline
    seeds: list[Schedule] = field(default_factory=list)
    speedups: dict[Schedule, float] = field(default_factory=dict)  # over tinygrad's; 0 for a failure
    proposed: set[Schedule] = field(default_factory=set)
    stale_count: int = 0  # proposals since the last clear gain
    trial_cost_s: float = 0.1  # a running mean
    is_exhausted: bool = False

    def rank_schedules(self) -> list[Schedule]:
        return sorted(filter(self.speedups.get, self.speedups), key=self.speedups.__getitem__, reverse=True)

    @property
    def speedup(self) -> float:
        best = max(self.speedups.values(), default=1)
        return best if best >= MIN_SPEEDUP else 1

    @property
    def best_schedule(self) -> Schedule | None:
        """None if tinygrad's own schedule is as fast. An earlier winner stands until it is measured."""
        if self.seeds and self.seeds[0] not in self.speedups:
            return self.seeds[0]
        return self.rank_schedules()[0] if self.speedup > 1 else None

    @property
    def priority(self) -> float:
        """The step time above the roofline for each second of search, discounted by fruitless trials."""
        time_s = self.step_s / self.speedup
        headroom_s = max(time_s - self.min_step_s, _MIN_HEADROOM * time_s)
        return headroom_s / self.trial_cost_s / (1 + self.stale_count / 2 + len(self.proposed) / 4) ** 2


class ScheduleSearch:
    def __init__(self, kernels: Sequence[KernelSearch], simd: Simd | None) -> None:
        """`simd` is None on a GPU."""
        self.kernels = {search.kernel.key: search for search in kernels}
        self._simd = simd
        self._rng = random.Random(0)
        self._rank_tiles = functools.cache(rank_register_tiles)
        self._similar: dict[object, list[KernelSearch]] = {}
        for search in kernels:
            self._similar.setdefault(mutations.get_access_pattern(search.kernel.loop_nest), []).append(search)

    @property
    def saved_s(self) -> float:
        """The estimated saving in each step."""
        return sum(search.step_s * (1 - 1 / search.speedup) for search in self.kernels.values())

    def propose_candidates(self, count: int) -> list[Candidate]:
        """Return up to `count` new candidates, and none if every kernel has run out of them."""
        candidates: list[Candidate] = []
        while len(candidates) < count:
            remaining = [x for x in self.kernels.values() if x.kernel.loop_nest.sizes and not x.is_exhausted]
            if not remaining:
                break
            search = max(remaining, key=lambda search: search.priority)
            for schedule in self._generate_schedules(search):
                if schedule not in search.proposed and mutations.is_feasible(
                    search.kernel.loop_nest, schedule
                ):
                    search.proposed.add(schedule)
                    search.stale_count += 1
                    candidates.append(Candidate(search.kernel.key, format_schedule(schedule)))
                    break
            else:
                search.is_exhausted = True
        return candidates

    def record_results(self, candidates: Sequence[Candidate], results: Sequence[CandidateResult]) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            search = self.kernels[candidate.key]
            speedup = result.default_time_s / result.time_s if result.time_s else 0
            if speedup > MIN_SPEEDUP * search.speedup:
                search.stale_count = 0
            search.speedups[parse_schedule(candidate.schedule)] = speedup
            search.trial_cost_s += (result.cost_s - search.trial_cost_s) / 4

    def _generate_schedules(self, search: KernelSearch) -> Iterator[Schedule]:
        """Yield schedules in the order in which to try them, including some that were tried."""
        nest = search.kernel.loop_nest
        yield from search.seeds
        similar = sorted(self._similar[mutations.get_access_pattern(nest)], key=lambda x: -x.speedup)
        winners = [other.best_schedule for other in similar if other is not search and other.speedup > 1]
        yield from (mutations.fit_schedule(winner, nest) for winner in winners[:2] if winner is not None)
        tiles = self._rank_tiles(nest, self._simd) if self._simd else []
        tiles = [tile for tile in tiles if mutations.is_feasible(nest, tile)]
        yield from tiles[: _FIRST_TILE_COUNT + len(search.proposed) // 4]
        default = parse_schedule(nest.default_schedule)
        if not tiles:
            yield default
        parents = search.rank_schedules()[: len(_PARENT_WEIGHTS)] or [default]
        for parent in self._rng.choices(parents, _PARENT_WEIGHTS[: len(parents)], k=_MAX_MUTATION_ATTEMPTS):
            yield mutations.mutate_schedule(parent, nest, self._rng, is_gpu=self._simd is None)
