"""Running jobs on a Dask cluster, or on the cores that the CPU affinity and a container's quota allow."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from loky import ProcessPoolExecutor, cpu_count

from laneweave.runtime.errors import InputError
from laneweave.runtime.extras import require_extra

MAX_THREADED_JOBS = 16
"""Up to this job count, threads finish before new processes would have imported their libraries."""
CONNECT_TIMEOUT_S = 15
WORKER_TIMEOUT_S = 60.0
"""How long a cluster may have no worker, at the start or after losing its last one."""
POLL_INTERVAL_S = 5.0
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
"""Without the leak limit, loky would treat the memory of a large tile as a leak and restart the worker."""


class WorkerPool(ExitStack):
    """Starts threads or processes on first use, and stops them on leaving the ``with`` block."""

    def __init__(self, scheduler: str | None = None) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._client = None if scheduler is None else self.enter_context(_connect_client(scheduler))

    def map_jobs[T, R](
        self, function: Callable[[T], R], jobs: Iterable[T], job_count: int, *, sequential: bool = False
    ) -> Iterator[R]:
        """Yield ``function(job)`` for each of ``job_count`` jobs in order, with a bounded number in flight.

        ``sequential`` runs local jobs in the calling thread, which suits jobs that use all cores themselves.
        """
        if self._client is not None:
            with _translate_cluster_errors(self._scheduler):
                worker_count = sum(self._client.nthreads().values())
                for future in _submit_jobs(self._client.get_executor(pure=False), function, jobs, worker_count):
                    # Dask would wait forever for a new worker.
                    while not wait([future], POLL_INTERVAL_S).done and not future.cancelled():
                        _wait_for_worker(self._client, self._scheduler)
                    yield future.result()
        elif sequential or job_count < 2 or (worker_count := cpu_count()) == 1:
            yield from map(function, jobs)
        else:
            executor = self._processes if job_count > MAX_THREADED_JOBS else self._threads
            try:
                yield from (future.result() for future in _submit_jobs(executor, function, jobs, worker_count))
            except BrokenExecutor:
                raise InputError("a worker process died, perhaps for lack of memory") from None

    @cached_property
    def _threads(self) -> Executor:
        pool = ThreadPoolExecutor(cpu_count())
        self.callback(pool.shutdown, cancel_futures=True)
        return pool

    @cached_property
    def _processes(self) -> Executor:
        # Unlike the standard library's pool, loky's does not run the user's script again in each worker.
        pool = ProcessPoolExecutor(
            cpu_count(), initializer=_initialize_worker, initargs=(os.getpid(),), env=WORKER_ENVIRONMENT
        )
        self.callback(pool.shutdown, kill_workers=True)
        return pool


def _submit_jobs[T, R](
    executor: Executor, function: Callable[[T], R], jobs: Iterable[T], worker_count: int
) -> Iterator[Future[R]]:
    """Yield the futures in order, submitting only a few jobs for each worker ahead of the consumer."""
    futures: deque[Future[R]] = deque()
    for job in jobs:
        futures.append(executor.submit(function, job))
        if len(futures) > 3 * worker_count + 2:
            yield futures.popleft()
    while futures:
        yield futures.popleft()


def _initialize_worker(parent_pid: int) -> None:
    """Leave SIGINT to the parent process, and exit if the parent is killed before it can shut the pool down."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_orphaned, daemon=True).start()


def _connect_client(scheduler: str) -> Any:
    require_extra("cluster", "scheduler (--scheduler)", "distributed")
    from distributed import Client

    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the Dask scheduler at {scheduler}: {error}") from None
    try:
        with _translate_cluster_errors(scheduler):
            _wait_for_worker(client, scheduler)
    except InputError:
        client.close()
        raise
    return client


def _wait_for_worker(client: Any, scheduler: str | None) -> None:
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_S)
    except TimeoutError:
        raise InputError(
            f"the Dask scheduler at {scheduler} has no workers, after waiting {WORKER_TIMEOUT_S:.0f} s: "
            "start some, and run the command again"
        ) from None
    except OSError as error:
        raise InputError(f"lost the connection to the Dask scheduler at {scheduler}: {error}") from None


@contextmanager
def _translate_cluster_errors(scheduler: str | None) -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    try:
        yield
    except KilledWorker as error:
        raise InputError(
            f"every Dask worker that ran one job died (the last was {error.last_worker.address}), perhaps for lack of "
            "memory: give the workers more, and run the command again"
        ) from None
    except CancelledError, ClosedClientError, CommClosedError:
        raise InputError(
            f"lost the connection to the Dask scheduler at {scheduler}: restart it, and run the command again"
        ) from None
