"""Leaves tests that use the plain `benchmark` fixture to pytest-benchmark, also beside the gate's."""

from collections.abc import Collection
from typing import Any
from unittest import mock

import pytest

from bench.storage.results_file import is_plain_benchmark_file


class PlainBenchmarks:
    """Withholds pytest-benchmark's options until it is known which tests they are for."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        option = config.option
        self.compare, self.save, self.autosave = (
            option.benchmark_compare,
            option.benchmark_save,
            option.benchmark_autosave,
        )
        option.benchmark_compare, option.benchmark_save, option.benchmark_autosave = [], None, None

    @property
    def plugin(self) -> Any:
        return self._config.pluginmanager.get_plugin("pytest-benchmark")

    def load_comparison(self) -> None:
        """Load what pytest-benchmark would, if the gate's baselines were not in its directory."""
        storage = self.plugin.storage
        self.plugin.compare = self.compare
        if not hasattr(storage, "path"):
            self.plugin.handle_loading()
            return
        query = storage.query
        with mock.patch.object(
            storage, "query", lambda *globs: list(filter(is_plain_benchmark_file, query(*globs)))
        ):
            self.plugin.handle_loading()

    def save_results(self, gate_node_ids: Collection[str]) -> None:
        plain = [benchmark for benchmark in self.plugin.benchmarks if benchmark.fullname not in gate_node_ids]
        options = {"save": self.save, "autosave": self.autosave, "json": None, "benchmarks": plain}
        with mock.patch.multiple(self.plugin, **options):
            self.plugin.handle_saving()
