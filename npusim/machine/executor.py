"""The numbers: every core's instructions, run on bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from npusim.base.errors import ArgumentError, in_layer
from npusim.isa.chip import Chip, buffer_size
from npusim.isa.code import Code, gm_bytes, lifetimes
from npusim.isa.dtypes import Array, numpy_dtype
from npusim.isa.instructions import Instruction, Seat, SetFlag, WaitFlag
from npusim.isa.instructions.base import buffers_of
from npusim.isa.memory import BUFFERS, NAN_BYTE, Memories
from npusim.isa.program import Program
from npusim.isa.stream import Steps

from .order import Interleaving, legal_order, linked_cores

_FLAGS = frozenset((SetFlag, WaitFlag))  # most of a stream, and without effect on memory
_MOST_FREE = 64 * 2**20  # bytes of dead tensors that are kept, and of sets of buffers
_SHORT_STEPS, _KEPT_STEPS = 256, 2**16  # tiles and mmads: of a short stream, and of a launch's


def execute(
    program: Program, chip: Chip, inputs: Sequence[Array], core_done: Callable[[], None]
) -> tuple[Array | None, ...]:
    gm: dict[str, Array] = {}
    for name, array in (*zip(program.input_names, inputs, strict=True), *program.constants.items()):
        dense = np.ascontiguousarray(array, numpy_dtype(program.tensors[name].dtype))
        gm[name] = dense.reshape(-1).view(np.uint8)
        gm[name].flags.writeable = False
    outputs = {name for name in program.output_names if name} - program.given
    heap = _Heap()
    gm |= {name: heap.take(program.tensors[name].nbytes) for name in outputs}
    spare: list[Memories] = []
    with np.errstate(all="ignore"):  # the hardware overflows in silence
        for kernel, born, dead in lifetimes(program):
            gm |= {name: heap.take(program.tensors[name].nbytes) for name in born}
            tensors = {local: gm[name] for local, name in kernel.tensors.items()}
            with in_layer(kernel.layer):
                _Launch(kernel.code, chip, program.lowered, spare).run(tensors, core_done)
            for name in dead:
                heap.give(gm.pop(name))
    return tuple(
        gm[name].view(numpy_dtype(spec.dtype)).reshape(spec.storage_shape)
        if name and spec
        else None
        for name, spec in zip(program.output_names, program.outputs, strict=True)
    )


class _Heap:
    """GM's tensors, as NaNs. Dead ones are used again, as fresh pages cost the host dearly."""

    def __init__(self) -> None:
        self._free: list[Array] = []

    def take(self, nbytes: int) -> Array:
        fits = [at for at, array in enumerate(self._free) if array.size == nbytes]
        array = self._free.pop(fits[-1]) if fits else np.empty(nbytes, np.uint8)
        array.fill(NAN_BYTE)
        return array

    def give(self, array: Array) -> None:
        self._free.append(array)
        while len(self._free) > 64 or sum(own.size for own in self._free) > _MOST_FREE:
            del self._free[0]


def _effects(stream: Iterable[Instruction]) -> list[Instruction]:
    return [instruction for instruction in stream if type(instruction) not in _FLAGS]


def _lowered_stream(code: Code, core: int) -> list[Instruction]:
    """Lowering never waits for a flag before it sets it, so its order is a legal one."""
    return _effects(code.stream(core))


# Networks repeat their layers, and emitting a short stream takes as long as running it.
_short_stream = lru_cache(maxsize=768)(_lowered_stream)


class _Launch:
    """Cores run one after another where they can, so that a few sets of buffers serve them all."""

    def __init__(self, code: Code, chip: Chip, lowered: bool, spare: list[Memories]) -> None:
        self.code, self.chip, self.lowered, self.spare = code, chip, lowered, spare
        self.firsts = code.first_alike()
        steps = code.tiles + code.mmads
        kept = lru_cache(maxsize=_KEPT_STEPS // max(steps, 1))
        self._lowered = _short_stream if steps <= _SHORT_STEPS else kept(_lowered_stream)

    def run(self, tensors: dict[str, Array], core_done: Callable[[], None]) -> None:
        running: Iterable[Iterator[bool]] = (
            self._linked(cores, tensors, core_done) for cores in linked_cores(self.code)
        )
        while running:
            running = [cores for cores in running if next(cores, False)]
        on_chip = sum(buffer_size(self.chip, name) for name in BUFFERS)
        del self.spare[: -max(4, _MOST_FREE // on_chip)]
        for memories in self.spare:
            memories.prepared.clear()

    def _linked(
        self, cores: range, tensors: dict[str, Array], core_done: Callable[[], None]
    ) -> Iterator[bool]:
        """Pauses at each sync_all."""
        streams = {}
        own = [self.spare.pop() if self.spare else Memories(self.chip) for _ in cores]
        before = [dict(memories.spaces) for memories in own]
        for core, memories in zip(cores, own, strict=True):
            streams[core], offsets = self._stream(core)
            memories.spaces |= {name: raw[offsets.get(name, 0) :] for name, raw in tensors.items()}
            # NaNs show up a read of bytes that were never written. Like cores read the same bytes.
            if core == self.firsts[core]:
                for name in buffers_of(self.chip, Seat(self.code.unit_of(core))):
                    memories.poison(name, buffer_size(self.chip, name))
        if self.code.vectors:
            for first in range(0, len(cores), 1 + self.code.vectors):
                _join(*own[first : first + 1 + self.code.vectors])
        for turn in Interleaving(self.code, streams):
            if turn is None:
                yield True
                continue
            core, places = turn
            memories = own[core - cores.start]
            for instruction in streams[core][places.start : places.stop]:
                instruction.execute(memories)
        for memories, spaces in zip(own, before, strict=True):
            memories.spaces, memories.partners = spaces, []
            core_done()
        self.spare += reversed(own)  # so that each has the same part, and its views, next time

    def _stream(self, core: int) -> tuple[list[Instruction], Steps]:
        """With the byte of each tensor that it counts from, as it may be that of a like core."""
        code, first = self.code, self.firsts[core]
        if not self.lowered:
            stream = code.stream(core)
            return _effects(stream[place] for place in legal_order(stream)[0]), {}
        offsets = code.distance(first, core) if code.distance else None
        if offsets is None or min(offsets.values(), default=0) < 0:
            return self._lowered(code, core), {}
        return self._lowered(code, first), offsets


def _join(cube: Memories, *vectors: Memories) -> None:
    """The direct paths within a group."""
    cube.partners, cube.spaces["ub"] = list(vectors), vectors[0].spaces["ub"]
    for vector in vectors:
        vector.spaces["l1"] = cube.spaces["l1"]


def require_host_memory(program: Program) -> None:
    if not hasattr(os, "sysconf"):
        return
    have, need = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), gm_bytes(program)
    need += sum(program.tensors[name].nbytes for name in program.updates)  # the old values stay
    if need > have:
        raise ArgumentError(
            f"the numbers need {need:,} bytes, but this computer has {have:,}; "
            "use a smaller batch, or pass TensorSpecs to get the timing only"
        )
