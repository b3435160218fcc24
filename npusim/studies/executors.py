"""Where the points of a sweep run: local processes, or a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from npusim.base.errors import ArgumentError, import_extra, shown

CONNECT_SECONDS = 5


@contextmanager
def local_processes(workers: int | None, points: int) -> Iterator[Executor]:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Forking needs no `if __name__ == "__main__"` in the user's script, but is safe only on Linux.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    stop = context.Semaphore(0)
    count = max(1, min(workers or cpus, points))
    with ProcessPoolExecutor(count, context, _start_worker, (stop, os.getpid())) as pool:
        try:
            yield pool
        except BaseException:
            stop.release()  # one worker leaving makes the pool end the others
            raise


def _start_worker(stop: Any, parent: int) -> None:
    def leave_with_parent() -> None:
        while os.getppid() == parent and not stop.acquire(timeout=0.2):
            pass
        os._exit(1)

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
