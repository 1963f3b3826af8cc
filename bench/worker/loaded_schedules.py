"""Applies a schedules file to this process's tinygrad."""

import importlib.metadata
from pathlib import Path

from bench.schema.tuning import ScheduleEntry
from bench.storage.schedules_file import read_schedules
from minigpt.schedules import parse_schedule
from minigpt.tinygrad_adapter.schedule_table import ScheduleTable


class LoadedSchedules:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = read_schedules(path)
        self.version = importlib.metadata.version("tinygrad")
        self.table = ScheduleTable(
            {
                (entry.device, entry.kernel): parse_schedule(entry.schedule)
                for entry in self._entries
                if entry.tinygrad == self.version
            }
        )

    def list_unused_entries(self) -> list[ScheduleEntry]:
        """Return the entries that no kernel has matched so far."""
        return [
            entry
            for entry in self._entries
            if entry.tinygrad != self.version or (entry.device, entry.kernel) not in self.table.seen_kernels
        ]

    def describe_unused_entries(self) -> str | None:
        if not (unused := self.list_unused_entries()):
            return None
        devices = {device for device, _ in self.table.seen_kernels}
        layers_by_cause: dict[str, dict[str, None]] = {}
        for entry in unused:
            cause = "for a kernel that did not run"
            if entry.tinygrad != self.version:
                cause = f"for tinygrad {entry.tinygrad}, not {self.version}"
            elif entry.device not in devices:
                cause = f"for device {entry.device}"
            layers_by_cause.setdefault(cause, {})[entry.layer] = None
        causes = "; ".join(f"{cause} ({', '.join(layers)})" for cause, layers in layers_by_cause.items())
        return f"{len(unused)} of {len(self._entries)} schedules in {self._path.name} are unused: {causes}"
