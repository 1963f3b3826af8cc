"""A pytest session that benchmarks.

For the gate's cases it takes loading, saving and gating over from pytest-benchmark, which would compare with
the last file alone, pass over a corrupt one, and save a run before judging it.
"""

import contextlib
import importlib.util
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from bench.gate.baselines import NUMBERED_PATTERN, Baselines
from bench.gate.check import BaselineCheck, require_baselines
from bench.planning import axes, suites
from bench.planning.availability import check_compiler, select_judged_cases
from bench.pytest_plugin import FIXTURE, SUITE
from bench.pytest_plugin.flags import parse_flags
from bench.pytest_plugin.plain_benchmarks import PlainBenchmarks
from bench.report import regression_summary
from bench.runner import machine_info
from bench.runner.recording import record_run
from bench.runner.source import PROJECT_ROOT
from bench.schema.case import Case
from bench.schema.results import Result, Run
from bench.schema.settings import Thresholds
from bench.storage import paths, results_file
from bench.storage.output_directory import create_output_directory
from minigpt.cli.exit_status import BAD_USAGE, format_user_error
from minigpt.errors import UsageError

_TEST_AXES = {"kernels", "beam", "device", "threads", "env", "schedules"}  # they also apply to the fixture


class Session:
    def __init__(self, config: pytest.Config, variables: dict[str, str]) -> None:
        self.config = config
        self.variables = variables
        self.plain = PlainBenchmarks(config)
        self.compares = bool(self.plain.compare or config.option.benchmark_compare_fail)
        self.saves = bool(self.plain.save or self.plain.autosave)
        self.is_own_project = config.rootpath == PROJECT_ROOT
        self.has_plain_tests = False
        self.cases_by_node: dict[str, Case] = {}
        self.failed_case_ids: set[str] = set()
        self.summary_lines: list[str] = []
        self.check: BaselineCheck | None = None
        self.baselines: Baselines | None = None
        self._baseline_error = UsageError()

    @property
    def _names_tests(self) -> bool:
        return self.config.args_source == pytest.Config.ArgsSource.ARGS

    @contextlib.contextmanager
    def use_user_environment(self) -> Iterator[None]:
        """Bad usage or a full disk ends the session, with the status that the commands give."""
        with mock.patch.dict(os.environ, self.variables, clear=True):
            try:
                yield
            except (UsageError, OSError) as error:
                pytest.exit(format_user_error(error), BAD_USAGE)
            self.variables = dict(os.environ)  # --cc sets one

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        with self.use_user_environment():
            self.flags = parse_flags(self.config.option.bench or "")
            try:
                self.baselines = self._load_baselines()
            except UsageError as error:
                self._baseline_error = error  # it matters only if a case of the gate is selected
            self.suite_cases = self._select_suite_cases()
            if self.is_own_project and not self._names_tests:
                self.config.args = [str(SUITE)]
            if self.is_own_project:  # xdist's controller never collects
                self._require_timing()

    def _load_baselines(self) -> Baselines:
        storage, compare = self.plain.plugin.storage, self.plain.compare
        if compare == "":
            raise UsageError("--benchmark-compare= names no baseline")
        pattern = compare if isinstance(compare, str) else NUMBERED_PATTERN
        if not hasattr(storage, "path"):
            raise UsageError("--benchmark-storage must be a directory")
        return Baselines.load(storage.path, pattern)

    def _select_suite_cases(self) -> list[Case]:
        """By default, a comparison runs the cases that have a baseline."""
        flags, stored = self.flags, self.baselines
        if flags.suite or flags.axes.keys() - (set() if self.is_own_project else _TEST_AXES):
            cases = suites.select_cases(flags.suite, flags.axes)
        elif self.compares and stored and stored.runs:
            return [case for case in stored.get_available_cases() if not case.is_test]
        else:
            cases = suites.select_cases(None, {}) if self.is_own_project else []
        is_suite = suites.uses_suite(flags.suite, flags.axes)
        return select_judged_cases(
            cases, is_suite=is_suite, baseline_ids=stored.find_timed() if stored else ()
        )

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.definition.path.resolve() == SUITE.resolve():
            cases = self.suite_cases
            # A `--param` that has a fixture's name would replace that fixture.
            params = [name for case in cases for name, _ in case.params if name not in metafunc.fixturenames]
            names = list(dict.fromkeys([*results_file.get_axis_values(Case()), *params]))
            metafunc.fixturenames += names
            values = [(case, *map(results_file.get_axis_values(case).get, names)) for case in cases]
            metafunc.parametrize(["case", *names], values, ids=[case.id for case in cases])

    @pytest.hookimpl(tryfirst=True)  # before -k deselects
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        """In a user's project, add the cases that no test names, such as those of `--target`."""
        if self.suite_cases and not self.is_own_project and not self._names_tests:
            items += session.genitems(
                pytest.Module.from_parent(session, path=SUITE, nodeid=results_file.TEST_FILE)
            )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        with self.use_user_environment():
            thresholds = self.flags.thresholds
            for item in session.items:
                if case := self._get_case(item):
                    self.cases_by_node[item.nodeid] = case
                    if (marker := item.get_closest_marker(FIXTURE)) and "threshold" in marker.kwargs:
                        thresholds = thresholds.add_threshold(case.id, marker.kwargs["threshold"])
                else:
                    self.has_plain_tests |= "benchmark" in getattr(item, "fixturenames", ())
            is_gate = bool(self.cases_by_node) or (self.is_own_project and not self.has_plain_tests)
            if is_gate:
                self._plan_check(thresholds)
        if self.has_plain_tests or not is_gate:
            self.plain.load_comparison()

    def _get_case(self, item: Any) -> Case | None:
        if item.path.resolve() == SUITE.resolve():
            return item.callspec.params["case"] if self.suite_cases else None
        if FIXTURE not in getattr(item, "fixturenames", ()):
            return None
        target = f"{paths.register_path(str(item.path))}::{item.nodeid.partition('::')[2]}"
        return axes.create_test_case(target, {k: v for k, v in self.flags.axes.items() if k in _TEST_AXES})

    def _require_timing(self) -> None:
        if self.plain.plugin.disabled or self.plain.plugin.skip:
            raise UsageError("benchmarks are never timed in parallel, nor with --benchmark-disable or -skip")

    def _plan_check(self, thresholds: Thresholds) -> None:
        self._require_timing()
        if (baselines := self.baselines) is None:
            raise self._baseline_error
        if self.compares and (not self.saves or isinstance(self.plain.compare, str)):
            require_baselines(baselines)
        if not (self.compares or self.saves):
            baselines = Baselines(baselines.storage, {}, "")
        saved_settings = [*baselines.runs.values()][-1].settings if self.compares and baselines.runs else {}
        cases = self.cases_by_node.values()
        self.flags.thresholds.require_matches([case.id for case in (*cases, *self.suite_cases)])
        self._check_plugin_outputs()
        check_compiler(cases)
        if self.flags.output_directory:
            create_output_directory(self.flags.output_directory)
        self.check = BaselineCheck(
            baselines=baselines,
            limits=self.flags.get_limits(saved_settings, has_suite=bool(self.suite_cases)),
            thresholds=thresholds,
            requires_comparison=self.compares,
            saves=self.saves,
            accepts=self.flags.accepts,
        )

    def _check_plugin_outputs(self) -> None:
        """pytest-benchmark would find these faults only after the measuring."""
        if self.plain.plugin.histogram and not importlib.util.find_spec("pygal"):
            raise UsageError("--benchmark-histogram needs `pip install 'pytest-benchmark[histogram]'`")
        if (file := self.plain.plugin.json) and file.is_dir():
            raise UsageError(f"--benchmark-json takes a file, and {file} is a directory")
        if file and not file.exists():
            create_output_directory(file.parent)

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Measure all cases before any test runs, so that no test's memory or threads disturb them."""
        if not (self.check and self.cases_by_node) or session.testsfailed or self.config.option.collectonly:
            return
        capture: Any = self.config.pluginmanager.get_plugin("capturemanager")
        with (
            capture.global_and_fixture_disabled() if capture else contextlib.nullcontext(),
            self.use_user_environment(),
        ):
            print(flush=True)
            output_directory = self.flags.output_directory or create_output_directory(None, "pytest")
            self._measure_cases(self.check, list(self.cases_by_node.values()), output_directory)
        self.summary_lines.append(f"Results, logs and a Markdown summary: {output_directory}")

    def _measure_cases(self, check: BaselineCheck, cases: list[Case], output_directory: Path) -> None:
        plugin = self.plain.plugin
        if self.compares and not (self.saves or plugin.json or plugin.compare_fail or plugin.histogram):
            run = check.identify_cases(cases, output_directory)
        else:
            run, is_interrupted = record_run(cases, output_directory, check.limits, on_save_error=_print_run)
            if is_interrupted:
                pytest.exit(
                    f"interrupted; the finished cases are in {output_directory}", pytest.ExitCode.INTERRUPTED
                )
        comparison = check.compare_run(run, output_directory)
        regression_summary.write_summary(comparison, output_directory)
        if self.compares:
            self._add_baselines_to_plugin_table(check)

    def _add_baselines_to_plugin_table(self, check: BaselineCheck) -> None:
        """A case that was timed in pairs shows its baseline's times of today."""
        stored = check.baselines.find_timed(self.cases_by_node.values())
        for file, run in check.baselines.runs.items():
            self.plain.plugin.compared_mapping.setdefault(Path(file.name), {}).update(
                {
                    node: results_file.encode_benchmark(base)
                    for node, case in self.cases_by_node.items()
                    if case.id in stored
                    and stored[case.id][1] is run
                    and (base := self._get_results(case)[0])
                }
            )

    def _get_results(self, case: Case) -> tuple[Result | None, Result | None]:
        """Return the old side's result if it has samples, and the new side's."""
        assert self.check and self.check.comparison
        comparison = next((x for x in self.check.comparison.cases if x.case_id == case.id), None)
        if comparison is None:  # its test is skipped
            return None, None
        return comparison.base if comparison.base and comparison.base.samples else None, comparison.new

    def report_outcome(self, item: pytest.Item, benchmark: Any, step: object = None) -> None:
        """Hand the workers' samples to pytest-benchmark, and fail the test if the gate does."""
        if not self.check or item.nodeid not in self.cases_by_node:
            return
        case = self.cases_by_node[item.nodeid]
        result = self._get_results(case)[1]
        benchmark._mode = FIXTURE
        if result and result.samples:
            benchmark.group = benchmark.group or case.problem_id
            benchmark.extra_info.update(results_file.encode_result(result))
            stats = benchmark._make_stats(1)
            for sample in result.samples:
                stats.update(sample)
        if failure := self.check.failures.get(case.id):
            pytest.fail(regression_summary.describe_case(failure), pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and (case := self.cases_by_node.get(report.nodeid)):
            self.failed_case_ids.add(case.id)

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any] | None:
        return machine_info.describe_machine() if self.check and not self.has_plain_tests else None

    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        if self.check and self.check.run and not self.has_plain_tests:
            output_json.update(results_file.encode_run(self.check.run))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.config.option.collectonly:
            return
        number = self.check.baselines.get_next_number() if self.check else 0  # both kinds of file share it
        if self.has_plain_tests or not self.check:
            self.plain.save_results(self.cases_by_node)
        if self.check and session.exitstatus != pytest.ExitCode.INTERRUPTED:
            with self.use_user_environment():  # its cache directory locates external targets
                self._finish_check(self.check, session, number)

    def _finish_check(self, check: BaselineCheck, session: pytest.Session, number: int) -> None:
        plugin = self.plain.plugin
        # pytest-benchmark would fail by a traceback in the terminal summary, which a flag can turn off.
        regressions, plugin.performance_regressions, plugin.compare_fail = (
            plugin.performance_regressions,
            [],
            None,
        )
        self.summary_lines += [f"Failed --benchmark-compare-fail: {name}: {how}" for name, how in regressions]
        if check.run and plugin.json and not plugin.benchmarks:
            plugin.save_json(results_file.encode_run(check.run))  # or an old file would remain
        status = pytest.ExitCode.TESTS_FAILED if regressions else check.exit_status
        if check.run and self.saves:
            try:
                self.summary_lines.append(
                    "No baseline was saved, since the run failed --benchmark-compare-fail."
                    if regressions and not check.accepts
                    else check.save_baseline(self.plain.save or "", number, self.failed_case_ids)
                )
            except (UsageError, OSError) as error:
                self.summary_lines.append(f"Error: {format_user_error(error)}.")
                status = status or BAD_USAGE
        if status == BAD_USAGE and check.usage_error:
            self.summary_lines.append(f"Error: {check.usage_error}.")
        has_other_failures = session.testsfailed > len(self.failed_case_ids & check.failures.keys())
        if status and not has_other_failures:
            session.exitstatus = status

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield  # pytest-benchmark's tables come first
        if self.check:
            terminalreporter.section("minigpt-bench")
            if self.check.comparison and (self.check.baselines.runs or self.check.failures):
                terminalreporter.write_line(regression_summary.render_text(self.check.comparison))
            for line in self.summary_lines:
                terminalreporter.write_line(line)


def _print_run(run: Run) -> None:
    from bench.report.run_summary import print_run_summary  # slow to import

    print_run_summary(run)
