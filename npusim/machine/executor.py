"""The numbers: every core's instructions, run on bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from npusim.base.errors import ArgumentError, in_layer
from npusim.isa.chip import Chip, buffer_size
from npusim.isa.code import Code, gm_bytes, lifetimes
from npusim.isa.dtypes import Array, numpy_dtype
from npusim.isa.instructions import Seat
from npusim.isa.instructions.base import buffers_of
from npusim.isa.links import transfer_of
from npusim.isa.memory import BUFFERS, NAN_BYTE, Memories
from npusim.isa.program import Program
from npusim.isa.wide import widened

from .control import steered
from .effects import Effects
from .findings import CheckError
from .order import Interleaving, linked_cores
from .transfers import Links

_MOST_FREE = 64 * 2**20  # bytes of dead tensors that are kept, of sets of buffers, of wide operands
_LEAST_USES = 4  # of each element by the cube, which repay the copying of wide operands
_Spare = dict[bool, list[Memories]]  # by whether they are wide
Outputs = tuple[Array | None, ...]


def execute(
    programs: Sequence[Program],
    chip: Chip,
    inputs: Sequence[Sequence[Array]],
    core_done: Callable[[], None],
) -> list[Outputs]:
    """A program and its inputs for each rank."""
    memories = run_kernels(programs, chip, inputs, core_done)
    return [
        tuple(
            gm[name].view(numpy_dtype(spec.dtype)).reshape(spec.storage_shape)
            if name and spec
            else None
            for name, spec in zip(program.output_names, program.outputs, strict=True)
        )
        for program, gm in zip(programs, memories, strict=True)
    ]


def run_kernels(
    programs: Sequence[Program],
    chip: Chip,
    inputs: Sequence[Sequence[Array]],
    core_done: Callable[[], None],
    count: int | None = None,
) -> list[dict[str, Array]]:
    """The bytes of each rank's tensors in GM at the end, or as kernel number `count` starts."""
    heap, spare, links = _Heap(), _Spare({False: [], True: []}), Links(chip)
    memories = [_given(*pair, heap) for pair in zip(programs, inputs, strict=True)]

    def run(rank: int, program: Program, gm: dict[str, Array]) -> Iterator[None]:
        """Pauses for as long as it waits for other ranks."""
        for number, (kernel, born, dead) in enumerate(lifetimes(program)):
            gm |= {name: heap.take(program.tensors[name].nbytes) for name in born}
            if number == count:
                return
            tensors = {local: gm[name] for local, name in kernel.tensors.items()}
            if transfer := transfer_of(kernel):
                yield from links.carry(rank, transfer, tensors)
            else:
                with in_layer(kernel.layer):
                    code, tensors = steered(kernel.code, tensors)
                    _Launch(code, chip, program.lowered, tensors, spare).run(core_done)
            for name in dead:
                heap.give(gm.pop(name))

    with np.errstate(all="ignore"):  # the hardware overflows in silence
        links.run([run(rank, programs[rank], gm) for rank, gm in enumerate(memories)])
    return memories


def _given(program: Program, inputs: Sequence[Array], heap: "_Heap") -> dict[str, Array]:
    """GM before the first kernel."""
    gm: dict[str, Array] = {}
    read_only = program.read_only
    for name, array in (*zip(program.input_names, inputs, strict=True), *program.constants.items()):
        dense = np.ascontiguousarray(array, numpy_dtype(program.tensors[name].dtype))
        gm[name] = dense.reshape(-1).view(np.uint8)
        if name in read_only:
            gm[name].flags.writeable = False
        else:  # the caller's array stays as it is
            gm[name] = gm[name].copy()
    outputs = {name for name in program.output_names if name} - program.given
    return gm | {name: heap.take(program.tensors[name].nbytes) for name in outputs}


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


class _Launch:
    """Cores run one after another where they can, so that a few sets of buffers serve them all."""

    def __init__(
        self, code: Code, chip: Chip, lowered: bool, tensors: dict[str, Array], spare: _Spare
    ) -> None:
        self.code, self.chip, self.effects = code, chip, Effects(code, chip, lowered, tensors)
        self.wide = lowered and _repays_widening(code, tensors)
        self.tensors = tensors | {name: widened(tensors[name]) for name in code.halves if self.wide}
        self.spare = spare[self.wide]
        # NaNs show up a read of bytes that were never written. A group's first core does.
        self.firsts = {group[0] for group in code.groups}

    def run(self, core_done: Callable[[], None]) -> None:
        running: Iterable[Iterator[bool]] = (
            self._linked(cores, core_done) for cores in linked_cores(self.code)
        )
        while running:
            running = [cores for cores in running if next(cores, False)]
        on_chip = sum(buffer_size(self.chip, name) for name in BUFFERS)
        del self.spare[: -max(4, _MOST_FREE // on_chip)]
        for memories in self.spare:
            memories.prepared.clear()

    def _linked(self, cores: range, core_done: Callable[[], None]) -> Iterator[bool]:
        """Pauses at each sync_all."""
        streams = {}
        own = [self.spare.pop() if self.spare else Memories(self.chip, self.wide) for _ in cores]
        before = [dict(memories.spaces) for memories in own]
        for core, memories in zip(cores, own, strict=True):
            streams[core], starts = self.effects.of(core)
            for name, raw in self.tensors.items():
                memories.spaces[name] = raw[starts.get(name, 0) :]
            if core in self.firsts:
                for name in buffers_of(self.chip, Seat(self.code.unit_of(core))):
                    memories.poison(name, buffer_size(self.chip, name))
        if self.code.vectors:
            for first in range(0, len(cores), 1 + self.code.vectors):
                join_group(*own[first : first + 1 + self.code.vectors])
        # A core that waits for no other is spared the cost of an interleaving.
        whole = [(core, range(len(stream))) for core, stream in streams.items()]
        order = Interleaving(self.code, streams) if self.code.syncs else None
        for stretch in order or whole:
            if stretch is None:
                yield True
                continue
            core, places = stretch
            memories = own[core - cores.start]
            prepared = memories.prepared.get  # spares most instructions the call of `execute`
            for instruction in streams[core][places.start : places.stop]:
                if effect := prepared(instruction):
                    effect()
                else:
                    instruction.execute(memories)
        if order and (stuck := order.stuck()):  # the checker has tried only equal trip counts
            raise CheckError(
                f"deadlock: with these values, core {min(stuck)} of {self.code.name} waits for "
                "ever on another core; give both the same trip counts"
            )
        for memories, spaces in zip(own, before, strict=True):
            memories.spaces, memories.partners = spaces, []
            core_done()
        self.spare += reversed(own)  # so that each has the same part, and its views, next time


def _repays_widening(code: Code, tensors: dict[str, Array]) -> bool:
    if not code.halves:
        return False
    elements, tile = sum(tensors[name].size for name in code.halves) // 2, code.tiling
    fed = code.cores * code.mmads * (tile["m"] + tile["n"]) * tile["k"]
    return bool(fed >= _LEAST_USES * elements and 4 * elements <= _MOST_FREE)


def join_group(cube: Memories, *vectors: Memories) -> None:
    """The direct paths within a group."""
    cube.partners, cube.spaces["ub"] = list(vectors), vectors[0].spaces["ub"]
    for vector in vectors:
        vector.spaces["l1"] = cube.spaces["l1"]


def require_host_memory(*programs: Program) -> None:
    """For one on each rank. The old values of what is updated stay."""
    kept = sum(own.tensors[name].nbytes for own in programs for name in own.updates)
    require_host_bytes(sum(map(gm_bytes, programs)) + kept)


def require_host_bytes(need: int) -> None:
    if not hasattr(os, "sysconf"):
        return
    have = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if need > have:
        raise ArgumentError(
            f"the numbers need {need:,} bytes, but this computer has {have:,}; "
            "use a smaller batch, or pass TensorSpecs to get the timing only"
        )
