"""A connection to a Dask scheduler, which places, retries and transports the tasks."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import distributed

from bench.cluster import host
from bench.cluster.transport import Files
from bench.planning.availability import get_unsupported_reason
from bench.schema.case import Case
from bench.workloads.costs import count_flops
from minigpt.errors import UsageError

CONNECT_TIMEOUT_S = 8
WORKER_TIMEOUT_S = 20  # for a worker that can run a pending task to come back
_POLL_INTERVAL_S = 1


class Task(NamedTuple):
    cases: list[Case]
    arguments: tuple[Any, ...]  # after the files

    @property
    def resources(self) -> dict[str, int]:
        return dict.fromkeys([host.TIMING_RESOURCE, *map(host.get_resource, self.cases)], 1)


class Cluster:
    def __init__(self, client: distributed.Client, address: str) -> None:
        self._client = client
        replies = client.run(host.describe_host, on_error="return")
        if not replies:
            raise UsageError(f"the scheduler at {address} has no workers")
        version = host.get_product_version()
        for worker, reply in replies.items():
            if isinstance(reply, Exception):
                raise UsageError(
                    f"the host {worker} cannot run minigpt-bench: {reply}; install {version} there"
                )
            if reply.version != version:
                raise UsageError(
                    f"the host {reply.name} has minigpt-bench {reply.version}, and this one has {version}; "
                    "install the same version there, and restart its worker"
                )
        self.hosts: list[host.HostInfo] = list(replies.values())
        client.register_plugin(host.ResourcePlugin(version))

    def get_skip_reason(self, case: Case) -> str | None:
        reasons = [info.absences[host.get_resource(case)] for info in self.hosts]
        return get_unsupported_reason(case) or (f"no host can run it: {reasons[0]}" if all(reasons) else None)

    def split_by_host(self, cases: Sequence[Case]) -> Iterator[list[Case]]:
        """Split runnable `cases` into parts that one host can run, each as large as possible."""
        while cases:
            parts = ([x for x in cases if not info.absences[host.get_resource(x)]] for info in self.hosts)
            yield (part := max(parts, key=len))
            cases = [case for case in cases if case not in part]

    def run_tasks(
        self, function: Callable[..., Any], files: Files, tasks: Iterable[Task]
    ) -> Iterator[tuple[Task, Any]]:
        """Yield each task with its result, once, as it finishes."""
        finished: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
        # Not `scatter`, whose data would be lost with its worker.
        shared_files: Any = self._client.submit(dict, list(files.items()), pure=False) if files else {}
        pending = {}
        # The largest first, so that no host idles at the end while another runs a long task.
        for index, task in enumerate(sorted(tasks, key=lambda task: -sum(map(count_flops, task.cases)))):
            future = self._client.submit(
                function, shared_files, *task.arguments, resources=task.resources, priority=-index, pure=False
            )
            future.add_done_callback(finished.put)
            pending[future] = task
        deadline = time.monotonic() + WORKER_TIMEOUT_S
        while pending:
            try:
                future = finished.get(timeout=_POLL_INTERVAL_S)
                result = future.result(WORKER_TIMEOUT_S)
            except queue.Empty:
                if self._can_run_any(pending.values()):
                    deadline = time.monotonic() + WORKER_TIMEOUT_S
                elif time.monotonic() > deadline:
                    raise UsageError("no worker that can run the remaining cases is left") from None
            except TimeoutError:  # its worker was lost with the result, so Dask runs it again
                future.add_done_callback(finished.put)
            except distributed.KilledWorker as error:
                problem_id = pending[future].cases[0].problem_id
                raise UsageError(f"several Dask workers died while they ran {problem_id}") from error
            else:
                yield pending.pop(future), result

    def _can_run_any(self, tasks: Iterable[Task]) -> bool:
        if self._client.status != "running":
            raise ConnectionError
        # With a timeout, since a scheduler's host may vanish without closing the connection.
        info = self._client.sync(
            self._client.scheduler.identity, n_workers=-1, callback_timeout=WORKER_TIMEOUT_S
        )
        offers = [{name for name, count in x["resources"].items() if count} for x in info["workers"].values()]
        return any(task.resources.keys() <= offer for task in tasks for offer in offers)


@contextlib.contextmanager
def connect_cluster(address: str) -> Iterator[Cluster]:
    logging.getLogger("distributed.client").setLevel(
        logging.CRITICAL
    )  # it logs tracebacks of the errors below
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    try:
        yield Cluster(client, address)
    except (CancelledError, ConnectionError, TimeoutError, distributed.comm.CommClosedError) as error:
        raise UsageError(f"the connection to the scheduler at {address} was lost") from error
    finally:
        with contextlib.suppress(OSError):
            client.close(timeout=1)
