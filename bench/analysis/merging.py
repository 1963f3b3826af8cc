"""Results together with the run and machine that they came from."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from bench.analysis.estimates import Estimate, estimate_time
from bench.analysis.labels import DEVICE_LABELS, format_problem, format_variant
from bench.schema.case import Case
from bench.schema.results import Result, Run


@dataclass(eq=False)
class Row:
    result: Result
    run: Run
    machine: str  # a label that is unique to this machine within the report
    content_suffix: str = ""  # if the report has several models or texts with one base name
    machine_suffix: str = ""  # if it has several machines
    shows_device: bool = True  # unless all its times are from one kind of device

    @property
    def key(self) -> tuple[str, str]:
        """The same for each attempt at one case on one machine."""
        return self.case.id + self.content_suffix, self.machine

    @property
    def variant(self) -> str:
        return format_variant(self.case, shows_device=self.shows_device or not self.ok)

    @property
    def problem(self) -> str:
        return format_problem(self.case) + self.content_suffix

    @property
    def name(self) -> str:
        return f"{self.problem}, {self.variant}{self.machine_suffix}"

    @property
    def case(self) -> Case:
        return self.result.case

    @property
    def ok(self) -> bool:
        return self.result.status == "ok"

    @property
    def implementation(self) -> str:
        return self.case.kernels or self.case.engine

    @property
    def hardware(self) -> str:
        name = self.result.hardware
        where = self.machine if self.machine.startswith(name) else f"{name} in {self.machine}"
        return f"{DEVICE_LABELS[self.case.device]} ({where})"

    @cached_property
    def ms(self) -> Estimate:
        return Estimate(*(1e3 * seconds for seconds in estimate_time(self.result)))

    @property
    def tokens_per_s(self) -> float | None:
        return None if self.case.target else self.case.tokens_per_step * 1e3 / self.ms.value


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def get_machine_labels(runs: list[Run]) -> list[str]:
    """One for each run. Machines that share a label but differ, if only in their GPU, are numbered."""
    known: dict[str, list[dict[Any, Any]]] = {}
    labels = []
    for run in runs:
        label = str(run.machine.get("label", "unnamed machine"))
        traits: dict[Any, Any] = {"fingerprint": run.machine.get("fingerprint")}
        traits |= {(r.case.device, r.case.engine): r.hardware for r in run.results if r.status == "ok"}
        machines = known.setdefault(label, [])
        # Two machines agree if merging their traits gives the same either way round.
        index = next(
            (n for n, other in enumerate(machines) if other | traits == traits | other), len(machines)
        )
        if index == len(machines):
            machines.append({})
        machines[index] |= traits
        labels.append(f"{label} ({index + 1})" if index else label)
    return labels


def build_rows(runs: list[Run]) -> list[Row]:
    labels = get_machine_labels(runs)
    several = len(set(labels)) > 1
    suffixes = _get_content_suffixes([result.case for run in runs for result in run.results])
    shows_device = len({result.case.device for run in runs for result in run.timed}) > 1
    return [
        Row(
            result, run, label, suffixes.get(result.case, ""), f" on {label}" if several else "", shows_device
        )
        for run, label in zip(runs, labels, strict=True)
        for result in run.results
    ]


def _get_content_suffixes(cases: list[Case]) -> dict[Case, str]:
    """Return a suffix for each case whose model and text names stand for several contents among `cases`."""
    suffixes: dict[Case, str] = {}
    for group in group_by(
        cases, lambda case: (case.size, bool(case.model), PurePath(case.text).stem)
    ).values():
        hashes = {case: " ".join(filter(None, [case.model_hash[:8], case.text_hash[:8]])) for case in group}
        if len(set(hashes.values()) - {""}) > 1:
            suffixes |= {case: f" ({content or 'no hash'})" for case, content in hashes.items()}
    return suffixes


def select_latest_rows(rows: list[Row]) -> list[Row]:
    """Each machine's newest result for each case. A skip does not hide an older attempt."""
    return [
        max(attempts, key=lambda row: (row.result.status != "skipped", row.run.datetime))
        for attempts in group_by(rows, lambda row: row.key).values()
    ]
