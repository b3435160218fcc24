"""Tasks on the streams of some chips, as SimPy processes: when each starts and ends."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import simpy

from .findings import CheckError

Process = Generator[simpy.Event, Any, None]


@dataclass(eq=False, slots=True)
class Task:
    """A kernel, or a pass of many. Times are in cycles."""

    cycles: float
    hbm_share: float = 0.0  # of the HBM's time, when it runs alone
    after: list["Task"] = field(default_factory=list)
    launched: float = 0  # when the host has launched it
    least_end: float = 0  # for a pass, whose later kernels the host launches later
    fed_by: "Task | None" = None  # whose result it takes as that comes, in `chunks`
    chunks: int = 1
    start: float = -1
    finish: float = -1  # of its own work
    end: float = -1  # later, if it then waits for the last chunk, or for the host
    waiters: list[simpy.Event] | None = None


def run_streams(streams: Mapping[tuple[int, str], Sequence[Task]]) -> None:
    """By rank and name. Each runs its tasks in order, and those of one rank share its HBM."""
    env = simpy.Environment()
    memories = {rank: _Hbm(env) for rank, _ in streams}
    for (rank, _), tasks in streams.items():
        env.process(_stream(env, tasks, memories[rank]))
    env.run()
    for (rank, name), tasks in streams.items():
        if tasks and tasks[-1].end < 0:
            raise CheckError(f"deadlock: the {name} stream of rank {rank} waits for ever")


def _stream(env: simpy.Environment, tasks: Sequence[Task], hbm: "_Hbm") -> Process:
    for task in tasks:
        for other in task.after:
            while other.end < 0:
                yield _change_of(env, other)
        ready, feeder = task.launched, task.fed_by
        if feeder:
            while feeder.start < 0:
                yield _change_of(env, feeder)
            ready = max(ready, feeder.start + feeder.cycles / task.chunks)
        if ready > env.now:
            yield env.timeout(ready - env.now)
        task.start = env.now
        _tell(task)
        yield from hbm.work(task)
        task.finish, end = env.now, task.least_end
        if feeder:
            while feeder.end < 0:
                yield _change_of(env, feeder)
            end = feeder.end + task.cycles / task.chunks
        if end > env.now:
            yield env.timeout(end - env.now)
        task.end = env.now
        _tell(task)


def _change_of(env: simpy.Environment, task: Task) -> simpy.Event:
    """Its start, or its end."""
    task.waiters = [*(task.waiters or ()), env.event()]
    return task.waiters[-1]


def _tell(task: Task) -> None:
    for event in task.waiters or ():
        event.succeed()
    task.waiters = None


class _Hbm:
    """Tasks that together ask for more than all its time are slowed, each by as much."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._shares: dict[Any, float] = {}  # by process
        self._slowdown = 1.0

    def work(self, task: Task) -> Process:
        env, left = self._env, float(task.cycles)
        self._shares[env.active_process] = min(task.hbm_share, 1.0)
        self._update()
        while left > 0:
            since, slowdown = env.now, self._slowdown
            try:
                yield env.timeout(left * slowdown)
                left = 0
            except simpy.Interrupt:
                left = max(left - (env.now - since) / slowdown, 1e-3)
        del self._shares[env.active_process]
        self._update()

    def _update(self) -> None:
        slowdown = max(sum(self._shares.values()), 1.0)
        if slowdown != self._slowdown:
            self._slowdown = slowdown
            for process in self._shares:
                if process is not self._env.active_process:
                    process.interrupt()
