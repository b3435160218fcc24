"""Where the points of a sweep run: local processes, or a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from npusim.base.errors import ArgumentError, Error, import_extra, shown

CONNECT_SECONDS = 5
_PATIENCE_SECONDS = 3
_MOST_ON_WINDOWS = 61  # the processes that a pool can wait for there
_GUARD = (
    'a script must call sweep under `if __name__ == "__main__":`, as each worker imports the script'
)
_AGAIN = "with `out`, the finished points are kept, and running it again does the rest"


class _WorkerDied(Error):
    pass


@contextmanager
def local_processes(workers: int | None, points: int) -> Iterator[Executor]:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Forking needs no `if __name__ == "__main__"` in the user's script, but is safe only on Linux.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    started, stop = context.Semaphore(0), context.Semaphore(0)
    count = max(1, min(workers or cpus, points))
    if sys.platform == "win32":
        count = min(count, _MOST_ON_WINDOWS)
    with ProcessPoolExecutor(count, context, _start_worker, (started, stop, os.getpid())) as pool:
        try:
            yield pool
        except BaseException as error:
            stop.release()  # one worker leaving makes the pool end the others
            if isinstance(error, _WorkerDied) and not started.acquire(False):
                raise Error(f"the sweep's workers could not start; {_GUARD}") from None
            raise


def _start_worker(started: Any, stop: Any, parent: int) -> None:
    def leave_with_parent() -> None:
        while os.getppid() == parent and not stop.acquire(timeout=0.2):
            pass
        os._exit(1)

    started.release()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()


@contextmanager
def dask_cluster(address: str) -> Iterator[Executor]:
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"cannot reach a Dask scheduler at {shown(address)} ({shown(str(error))}); start one "
            "with `dask scheduler`"
        ) from None
    with client:
        yield client.get_executor(pure=False)


def as_executor(given: Any) -> Executor:
    if hasattr(given, "get_executor"):  # a Dask client, whose own futures are of another kind
        given = given.get_executor(pure=False)
    if not hasattr(given, "submit"):
        raise ArgumentError(
            f"executor is {shown(given)}, but must be a concurrent.futures.Executor or a Client"
        )
    executor: Executor = given
    return executor


def outcomes(
    pool: Executor, function: Callable[..., Any], calls: Mapping[str, Sequence[Any]], cancel: bool
) -> Iterator[tuple[str, Any]]:
    """Each call's result as it comes, or the words for what failed its worker.

    With `cancel`, what is left is withdrawn on the way out; our own pool is ended as a whole.
    """
    futures: dict[Future[Any], str] = {}
    done: SimpleQueue[Future[Any]] = SimpleQueue()
    watch = _Watch(getattr(pool, "_client", None))
    try:
        for key, arguments in calls.items():
            watch.require_scheduler()
            future = pool.submit(function, *arguments)
            futures[future] = key
            future.add_done_callback(done.put)
        while futures:
            try:
                future = done.get(timeout=0.5)
            except Empty:
                watch.look()
                continue
            yield futures.pop(future), _outcome(future, watch)
    except BrokenExecutor:
        message = "a worker of the sweep died, perhaps for lack of memory; use fewer workers"
        message += f" ({_AGAIN})"
        if cancel:  # the caller's own pool does not tell whether its workers ever started
            message += f". If they are spawned, {_GUARD}"
        raise _WorkerDied(message) from None
    finally:
        for future in futures if cancel else ():
            future.cancel()


def _outcome(future: Future[Any], watch: "_Watch") -> Any:
    if future.cancelled():
        raise Error(f"the executor was stopped, or its scheduler died; {_AGAIN}")
    error = future.exception()
    if not watch.client or error is None or isinstance(error, Error):
        return future.result()
    watch.require_scheduler()
    return f"its worker failed with {type(error).__name__}: {shown(str(error))}"


class _Watch:
    """Over a Dask client, if there is one: its futures would wait for ever, in silence."""

    def __init__(self, client: Any) -> None:
        self.client, self._warned, self._staffed_at = client, False, time.monotonic()

    def require_scheduler(self) -> None:
        if self.client and self.client.status != "running":
            raise Error(f"the Dask scheduler is gone; {_AGAIN}")

    def look(self) -> None:
        self.require_scheduler()
        if not self.client or self._warned:
            return
        try:
            workers = self.client.sync(self.client.scheduler.ncores, callback_timeout=1)
        except TimeoutError:  # it is busy, or the next look will find it gone
            return
        except (OSError, AttributeError):  # it went just now
            raise Error(f"the Dask scheduler is gone; {_AGAIN}") from None
        if workers:
            self._staffed_at = time.monotonic()
        elif time.monotonic() - self._staffed_at > _PATIENCE_SECONDS:
            self._warned = True
            warnings.warn(
                "the Dask cluster has no workers, so the sweep waits; start one: `dask worker`",
                stacklevel=2,
            )
