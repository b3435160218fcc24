"""A tile kernel as tasks on buffers, and their order: the cube runs ahead of the vector unit."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address

Side = Literal["cube", "vector"]
# On a chip without direct paths, tiles cross through these tensors in GM. There is one for each
# way, so that the vector cores of a group never touch each other's bytes without the cube between.
WORKSPACES = {"vector": "tile.to_vector", "cube": "tile.to_cube"}
MOST_LAG = 3  # iterations by which the end of an iteration's work may follow its start


@dataclass(slots=True, eq=False)
class Buffer:
    memory: str  # an on-chip buffer, or a workspace
    nbytes: int
    origin: str  # the line of the load or matmul that gave the tile its shape
    offset: int = 0
    # The buffer whose bytes it takes over, in place; and the earlier ones that lay where it does.
    host: "Buffer | None" = None
    follows: Sequence["Buffer"] = ()

    @property
    def owner(self) -> "Buffer":
        return self.host or self

    @property
    def address(self) -> Address:
        return Address(self.memory, self.owner.offset)


@dataclass(slots=True, eq=False)
class Task:
    """Instructions of one pipe. `emit` gives them for one of the side's cores, once buffers lie."""

    side: Side
    pipe: str
    emit: Callable[[int], Sequence[Instruction]]
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    born: int  # its place in the source's order
    iteration: int
    origin: str
    site: Hashable = None  # tasks of one site alternate between two buffers, if there is room
    buffers: int | None = None  # or between so many, whatever the room
    late: bool = False  # it only fetches, and so goes in the slot of its first reader
    in_place: Sequence[Buffer] = ()  # those that the first of `writes` may take over
    slot: int = field(default=0, init=False)


def in_order(tasks: Sequence[Task], lag: int) -> list[list[Task]]:
    """Software pipelining: a task goes one slot after each task of the other side that it needs.

    Loads from GM that stand together form one batch, which one flag serves.
    """
    writer: dict[Buffer, Task] = {}
    sources: list[list[Task]] = []
    after_cube: set[Task] = set()
    shift = 0  # grows if an iteration needs the last one's results, so that nothing runs far ahead
    for task in tasks:
        sources.append([writer[buffer] for buffer in task.reads if buffer in writer])
        task.slot = task.iteration + shift
        for source in sources[-1]:
            task.slot = max(task.slot, source.slot + (bool(lag) and source.side != task.side))
            task.born = max(task.born, source.born)
        shift = max(shift, task.slot - task.iteration - lag)
        if task.pipe == "cube" or not after_cube.isdisjoint(sources[-1]):
            after_cube.add(task)
        writer.update(dict.fromkeys(task.writes, task))
    needed_by: dict[Task, int] = {}
    for task, own in zip(reversed(tasks), reversed(sources), strict=True):
        if task in needed_by and task.late:
            task.slot = needed_by[task]
        elif task in needed_by and task not in after_cube and after_cube:
            task.slot = min(needed_by[task], task.slot + lag)
        for source in own:
            slot = task.slot - (bool(lag) and source.side != task.side)
            needed_by[source] = min(slot, needed_by.get(source, slot))
    batches: list[list[Task]] = []
    for task in sorted(tasks, key=lambda task: (task.slot, task.born)):
        if batches and _load_together(batches[-1][-1], task):
            batches[-1].append(task)
        else:
            batches.append([task])
    return batches


def _load_together(first: Task, second: Task) -> bool:
    loads = first.pipe == second.pipe == "mte2" and not first.reads and not second.reads
    return loads and (first.side, first.slot) == (second.side, second.slot)
