"""One chip's kernels as tasks on its streams, each with what it has to wait for."""

from collections import defaultdict
from collections.abc import Iterable

from npusim.isa.chip import Chip
from npusim.isa.code import Kernel
from npusim.isa.links import transfer_of
from npusim.traces.kernel import COMPUTE, KernelResult

from .schedule import Task


class Streams:
    """The host launches the ops in order. A transfer starts once the compute stream has come as
    far, and the compute stream waits for it only where it needs the result."""

    def __init__(self, chip: Chip, has_host: bool = True) -> None:
        self.tasks: dict[str, list[Task]] = defaultdict(list)
        self.ops = 0  # launched so far
        self.arriving: list[Task] = []  # what the next kernel waits for, such as a stage's send
        self._op_cycles = chip.host.op_us * chip.clock_mhz * has_host
        self._op: int | None = None
        self._writers: dict[str, Task] = {}  # transfers that compute has not yet waited for
        self._chunks: dict[Task, int] = {}
        self._product: Iterable[str] = ()  # the tensors of the last kernel, if it was the cube's

    @property
    def host(self) -> float:
        """The cycle to which the host has come."""
        return self.ops * self._op_cycles

    def add(self, kernel: Kernel, result: KernelResult | None, task: Task | None = None) -> Task:
        """Without a result, a kernel takes a cycle, and a transfer far less."""
        self.ops += kernel.op is None or kernel.op != self._op
        self._op, transfer, task = kernel.op, transfer_of(kernel), task or Task(0)
        task.cycles = result.cycles if result else 2**-10 if transfer else 1
        task.hbm_share = result._hbm_cycles / result.cycles if result else 0.0
        task.launched = self.host
        names = [name for name in kernel.tensors.values() if name in self._writers]
        task.after = [*map(self._writers.__getitem__, names), *self.arriving]
        if transfer:
            self._chunks[task] = result.tiling["chunks"] if result else 1
            self._after_compute(kernel, task)
            written = (name for local, name in kernel.tensors.items() if local.startswith("dst"))
            self._writers |= dict.fromkeys(written, task)
            self.arriving += [task] * transfer.blocking
            self.arriving += self.tasks[transfer.stream][-1:] * transfer.paced
        else:
            self._after_transfers(kernel, task)
            for name in names:
                self._writers.pop(name, None)
            self.arriving = []
        self.tasks[transfer.stream if transfer else COMPUTE].append(task)
        return task

    def add_whole(self, stream: str, task: Task, ops: int, lag: float) -> None:
        """A pass as one task. Begun by the host, it cannot end before `lag` has passed."""
        task.least_end = self.host + lag
        task.after = self.arriving + (self.tasks[COMPUTE][-1:] if stream != COMPUTE else [])
        self.tasks[stream].append(task)
        self.ops, self._op, self._product, self.arriving = self.ops + ops, None, (), []

    def next_pass(self) -> None:
        self._op = None

    def _after_compute(self, kernel: Kernel, task: Task) -> None:
        before = self.tasks[COMPUTE][-1:]
        if self._chunks[task] > 1 and kernel.tensors["src0"] in self._product:
            task.fed_by, task.chunks = before[0], self._chunks[task]
        else:
            task.after += before

    def _after_transfers(self, kernel: Kernel, task: Task) -> None:
        on_cube = kernel.unit != "vector"
        self._product = kernel.tensors.values() if on_cube else ()
        feeders = [other for other in task.after if self._chunks.get(other, 1) > 1]
        if feeders and on_cube:
            task.after.remove(feeders[0])
            task.fed_by, task.chunks = feeders[0], self._chunks[feeders[0]]

    def busy(self) -> tuple[float, float]:
        """Once they have run: the cycles of compute, and of the transfers that it leaves bare."""
        computing = _covered(self.tasks[COMPUTE])
        return computing, _covered(t for own in self.tasks.values() for t in own) - computing


def _covered(tasks: Iterable[Task]) -> float:
    total = reached = 0.0
    for start, finish in sorted((task.start, task.finish) for task in tasks):
        total += max(finish - max(start, reached), 0)
        reached = max(reached, finish)
    return total
