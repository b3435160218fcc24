"""An epilogue's vector work on one strip of the cube's result, between two queues in UB."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip
from npusim.isa.core import Core, Queue
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, TensorSpec

from ..compiler.body import operand_name
from ..compiler.expr import Expr, broadcast
from ..compiler.formula import Formula
from ..legalise import scratch_bytes
from ..loops import DoesNotFit
from .slices import Window
from .tasks import Buffer, Task
from .vector_work import UbTile, VectorCode, VectorWork

Queues = Sequence[tuple[Queue, Queue]]  # of each core, for its loads and for its stores
_DEPTH = 2


class Epilogue(NamedTuple):
    formula: Formula
    source: int  # the operand that is the cube's result
    result: str  # that tensor's name in the cube's code
    spec: TensorSpec
    keeps: bool  # whether anything else reads the result


class Strip(NamedTuple):
    """Rows of the result, in elements. If they are `staged`, they are in UB too."""

    offset: int
    rows: int
    cols: int
    stride: int
    staged: int = 0  # their address in UB, and its bytes from row to row
    pitch: int = 0


class _Shape(NamedTuple):
    """The tasks for strips of one shape. Each buffer lies so far into its home."""

    tasks: dict[str, list[Task]]  # by pipe
    places: dict[Buffer, tuple[str, int]]


class StripWork:
    """`kinds` say how each operand lies beside the result. So many `cores` split a strip's rows."""

    def __init__(self, chip: Chip, epilogue: Epilogue, kinds: Sequence[str], cores: int) -> None:
        self._chip, self._epilogue, self._kinds = chip, epilogue, kinds
        smallest = min(SIZES[term.dtype] for term in epilogue.formula.terms)
        self._work = VectorWork(VectorCode(chip), cores, smallest, self._fetch)
        self._shapes: dict[Hashable, _Shape] = {}
        self._constants: dict[int, Expr] = {}
        self._sizes = {"loads": 0, "stores": 0, "rest": 0}
        self._strip = Strip(0, 0, 0, 0)  # that the tasks are emitted for
        for place, term in enumerate(epilogue.formula.terms):
            if term.op == "const":
                self._constants[place] = Expr("const", (), (), term.dtype, float(term.detail))
                self._work.held(self._constants[place])
        self._fills = self._work.tasks.copy()

    @property
    def scratch(self) -> int:
        return scratch_bytes(self._chip) * self._work.needs_scratch

    def share(self, strip: Strip, core: int) -> range:
        """The rows that one core works on."""
        return self._work.share(strip.rows, core)

    def prepare(self, strip: Strip) -> None:
        if _shape_of(strip) not in self._shapes:
            self._strip, first = strip, len(self._work.tasks)
            self._add_tasks()
            self._shapes[_shape_of(strip)] = self._placed(self._work.tasks[first:])

    def _add_tasks(self) -> None:
        work, formula, strip = self._work, self._epilogue.formula, self._strip
        nodes = dict(self._constants)
        for place, term in enumerate(formula.terms):
            if term.op == "load":
                window = self._window(term.detail)
                nodes[place] = Expr("load", (), (window.rows, window.cols), term.dtype, term.detail)
                work.held(nodes[place])
        for place, term in enumerate(formula.terms):
            if place not in nodes:
                args = tuple(nodes[arg] for arg in term.args)
                sizes = broadcast(*(arg.shape for arg in args))
                nodes[place] = Expr(term.op, args, sizes, term.dtype, term.detail)
                work.compute(nodes[place])
        for number, operand in enumerate(formula.operands):
            if operand.term is not None:
                node = nodes[operand.term].expand((strip.rows, strip.cols))
                if node is not nodes[operand.term]:
                    work.compute(node)
                work.store(node, partial(self._window, number), strip.stride, "", number)

    def _window(self, number: int) -> Window:
        operand, strip = self._epilogue.formula.operands[number], self._strip
        start, rows, cols = {
            "same": (strip.offset, strip.rows, strip.cols),
            "row": (strip.offset % self._epilogue.spec.shape[-1], 1, strip.cols),
            "number": (0, 1, 1),
        }[self._kinds[number]]
        name = operand_name(number)
        return Window(name, operand.dtype, operand.offset + start, rows, cols, strip.stride)

    def _fetch(self, node: Expr) -> UbTile:
        number, work, strip = node.detail, self._work, self._strip
        if number != self._epilogue.source or not strip.pitch:
            return work.load(partial(self._window, number), self._window(number), "", number)
        held = work.new(node.shape, node.dtype, "lanes", "")
        blocks = strip.cols * SIZES[node.dtype] // BLOCK

        def emit(core: int) -> list[Instruction]:
            rows, staged = len(self.share(strip, core)), Address("ub", self._strip.staged)
            loops = (blocks, (BLOCK, BLOCK)), (rows, (held.pitch, strip.pitch))
            return work.code.emit.copy(held.buffer.address, staged, loops) if rows else []

        work.add("vector", emit, (), [held.buffer], "")
        return held

    def _placed(self, tasks: Sequence[Task]) -> _Shape:
        by_pipe = {
            pipe: [t for t in tasks if t.pipe == pipe] for pipe in ("mte2", "vector", "mte3")
        }
        loaded = [task.writes[0] for task in by_pipe["mte2"]]
        stored = list(dict.fromkeys(task.reads[0] for task in by_pipe["mte3"]))
        made = {buffer for task in by_pipe["vector"] for buffer in task.writes}
        if not made.issuperset(stored):
            raise DoesNotFit("a tile would be stored as it is")
        places: dict[Buffer, tuple[str, int]] = {}
        for home, buffers in (("loads", loaded), ("stores", stored)):
            for buffer in buffers:
                self._put(places, buffer, home, [b for b in buffers if b in places])
        last = {buffer: now for now, task in enumerate(by_pipe["vector"]) for buffer in task.reads}
        for now, task in enumerate(by_pipe["vector"]):
            for buffer in (buffer for buffer in task.writes if buffer not in places):
                free = [
                    b for b in task.in_place if last[b] == now and b in places and b not in stored
                ]
                if free and buffer is task.writes[0]:
                    places[buffer] = places[free[0]]
                    continue
                live = [b for b in places if last.get(b, -1) >= now or b in task.writes]
                self._put(places, buffer, "rest", [b for b in live if places[b][0] == "rest"])
        return _Shape(by_pipe, places)

    def _put(
        self, places: dict[Buffer, tuple[str, int]], new: Buffer, home: str, live: Sequence[Buffer]
    ) -> None:
        """In the first gap between the live ones."""
        start = 0
        for buffer in sorted(live, key=lambda buffer: places[buffer][1]):
            if places[buffer][1] - start < new.nbytes:
                start = max(start, places[buffer][1] + buffer.nbytes)
        places[new] = home, start
        self._sizes[home] = max(self._sizes[home], start + new.nbytes)

    def allocate(self, cores: Sequence[Core]) -> Queues:
        """Once every shape is prepared. All the cores get the same addresses."""
        sizes, queues = self._sizes, []
        try:
            for core in cores:
                self._first = core.alloc("ub", 0)
                loads = core.queue("ub", sizes["loads"], "mte2", "vector", _DEPTH)
                queues.append((loads, core.queue("ub", sizes["stores"], "vector", "mte3", _DEPTH)))
                self._rest = core.alloc("ub", sizes["rest"])
                for task in self._fills:
                    task.writes[0].offset = core.alloc("ub", BLOCK).offset
                self._end = core.alloc("ub", self.scratch)
        except ArgumentError as error:
            raise DoesNotFit(str(error)) from None
        return queues

    def begin(self, cores: Sequence[Core], queues: Queues) -> None:
        loops = [((self._end.offset - self._first.offset) // BLOCK, (BLOCK,))]
        for member, (core, own) in enumerate(zip(cores, queues, strict=True)):
            if self._work.has_gaps:  # instructions work on whole rows, gaps and all
                core.stream += self._work.code.emit.fill(self._first, 0, "float32", loops)
            for queue in own:
                queue.prime()
            core.stream += (x for task in self._fills for x in task.emit(member))

    def end(self, queues: Queues) -> None:
        for own in queues:
            for queue in own:
                queue.drain()

    def emit(self, strip: Strip, cores: Sequence[Core], queues: Queues) -> None:
        self._strip, (tasks, places) = strip, self._shapes[_shape_of(strip)]
        for member, (core, (loads, stores)) in enumerate(zip(cores, queues, strict=True)):
            homes = {"loads": loads.next, "stores": stores.next, "rest": self._rest}
            for buffer, (home, offset) in places.items():
                buffer.offset = homes[home].offset + offset
            own = {pipe: [x for task in tasks[pipe] for x in task.emit(member)] for pipe in tasks}
            with loads.write():
                core.stream += own["mte2"]
            with loads.read(), stores.write():
                core.stream += own["vector"]
            with stores.read():
                core.stream += own["mte3"]


def _shape_of(strip: Strip) -> Hashable:
    return strip.rows, strip.cols, strip.stride, strip.pitch
