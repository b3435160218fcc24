"""One kernel's numbers an instruction at a time, with the time of each."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.chip import Chip, buffer_size
from npusim.isa.dtypes import SIZES, Array
from npusim.isa.instructions import Instruction, SyncAll
from npusim.isa.links import chips_of
from npusim.isa.memory import BUFFERS, Memories, Region
from npusim.isa.plan import Written
from npusim.isa.program import Program
from npusim.isa.spec import BLOCK
from npusim.traces.kernel import CoreEvents, events

from .control import Values, steered
from .executor import join_group, run_kernels
from .history import Moment
from .order import Interleaving, legal_order
from .timing import time_program
from .written import Tile, own_type, tile_of

_TYPES = ("uint8", *SIZES)  # bytes that no typed instruction has written count as the first


class Executed(NamedTuple):
    core: int
    place: int  # in its stream
    tile: Tile | None
    memories: Memories
    moment: Moment


class Stepper:
    """The kernels before it have run. `steps` may be called once."""

    def __init__(
        self,
        program: Program,
        chip: Chip,
        inputs: Sequence[Array],
        number: int,
        warm: bool,
        exact: bool,
    ) -> None:
        self.program, self.chip, self.kernel = program, chip, program.kernels[number]
        ranks = chips_of(program)  # each with the same inputs
        self.gm = run_kernels([program] * ranks, chip, [inputs] * ranks, lambda: None, number)[0]
        self._tensors = {local: self.gm[name] for local, name in self.kernel.tensors.items()}
        self.code, self._tensors = steered(self.kernel.code, self._tensors)
        kernels = list(program.kernels)
        if self.code.reads_control:
            self.code = replace(self.code, plan=self._resolved(), reads_control=False)
        kernels[number] = replace(self.kernel, code=self.code)  # it is timed with these values
        timed = replace(program, kernels=tuple(kernels))
        self.result = time_program(timed, chip, warm, lambda: None, exact)[number]
        self._events = events(self.result, whole=True)
        self._types: dict[int, Array] = {}  # by memory, that of each block

    def _resolved(self) -> Written:
        code, streams, lines = self.code, [], []
        for core in range(code.cores):
            values = Values(code, core, self.chip, self._tensors)
            streams.append(values.stream())
            lines.append(code.origins(core, values.read) or ())
        return Written(streams, lines)

    def times(self, core: int) -> CoreEvents:
        return next(group for group in self._events.groups if core in group.cores)

    def steps(self, watched: Collection[int]) -> Iterator[Executed]:
        """Of the `watched` cores of one group. Others run only as far as those wait for them."""
        code = self.code
        cores = code.group_of(min(watched))
        if code.flags_reach_all or SyncAll in self.times(min(watched)).kinds:
            cores = range(code.cores)
        memories = self._memories(cores)
        streams = {core: code.stream(core) for core in cores}
        orders = {core: legal_order(stream)[0] for core, stream in streams.items()}
        ordered = {core: [streams[core][place] for place in orders[core]] for core in cores}
        moment = Moment()
        for core, turns in filter(None, Interleaving(code, ordered)):
            own, is_watched = memories[core], core in watched
            for turn in turns:
                x = ordered[core][turn]
                for region in x.writes():
                    raw = _written(x, region, own)
                    moment = moment.then(raw, region)
                with np.errstate(all="ignore"):
                    x.execute(own)
                for tiles in own.tiles.values():
                    tiles.settle()
                tile = self._tile(x, own, is_watched) if x.writes() else None
                if is_watched:
                    yield Executed(core, orders[core][turn], tile, own, moment)

    def _memories(self, cores: range) -> dict[int, Memories]:
        memories = {core: Memories(self.chip) for core in cores}
        for own in memories.values():
            own.spaces |= self._tensors
            for name in BUFFERS:
                own.poison(name, buffer_size(self.chip, name))
        for first in cores[:: 1 + self.code.vectors] if self.code.vectors else ():
            join_group(*(memories[core] for core in self.code.group_of(first)))
        return memories

    def _tile(self, x: Any, memories: Memories, is_wanted: bool) -> Tile | None:
        """It also notes the type of what was written, for the copies that will move it."""
        target, source = x.writes()[0], next(iter(x.reads()), None)
        raw = _written(x, target, memories)
        in_gm = next((r.start.space for r in (target, source) if r and r.start.memory == "gm"), "")
        tensor = self.program.tensors[self.kernel.tensors[in_gm]] if in_gm else None
        dtype = own_type(x)
        if dtype is None and tensor and tensor.dtype != "uint8":  # workspaces are just bytes
            dtype = tensor.dtype
        elif dtype is None:
            moved = source or target
            dtype = _TYPES[
                self._types_of(memories.spaces[moved.start.space])[moved.span[0] // BLOCK]
            ]
        if target.start.memory != "gm" or tensor and tensor.dtype == "uint8":
            low, high = target.span
            self._types_of(raw)[low // BLOCK : -(-high // BLOCK)] = _TYPES.index(dtype)
        return tile_of(x, raw, dtype, tensor) if is_wanted else None

    def _types_of(self, raw: Array) -> Array:
        if id(raw) not in self._types:
            self._types[id(raw)] = np.zeros(raw.size // BLOCK + 1, np.int8)
        return self._types[id(raw)]


def _written(x: Instruction, region: Region, memories: Memories) -> Array:
    """The memory that holds the region, which a fixpipe may find on another core."""
    partner = getattr(x, "vector_core", 0)
    return (memories.partners[partner] if partner else memories).spaces[region.start.space]
