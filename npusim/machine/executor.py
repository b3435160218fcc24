"""The numbers: every core's instructions, run on bytes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from npusim.base.errors import ArgumentError, in_layer
from npusim.isa.chip import Chip, buffer_size
from npusim.isa.code import Code, Kernel, gm_bytes, lifetimes
from npusim.isa.dtypes import Array, numpy_dtype
from npusim.isa.instructions import Instruction, SyncAll
from npusim.isa.instructions.base import buffers_of
from npusim.isa.memory import NAN_BYTE, Memories
from npusim.isa.program import Program

from .order import legal_order


def execute(
    program: Program, chip: Chip, inputs: Sequence[Array], core_done: Callable[[], None]
) -> tuple[Array | None, ...]:
    gm: dict[str, Array] = {}
    for name, array in (*zip(program.input_names, inputs, strict=True), *program.constants.items()):
        dense = np.ascontiguousarray(array, numpy_dtype(program.tensors[name].dtype))
        gm[name] = dense.reshape(-1).view(np.uint8)
        gm[name].flags.writeable = False
    outputs = {name for name in program.output_names if name} - program.given
    gm |= {name: _poisoned(program, name) for name in outputs}
    memories = Memories(chip)
    with np.errstate(all="ignore"):  # the hardware overflows in silence
        for kernel, born, dead in lifetimes(program):
            gm |= {name: _poisoned(program, name) for name in born}
            memories.spaces |= {local: gm[name] for local, name in kernel.tensors.items()}
            with in_layer(kernel.layer):
                _run_kernel(kernel, memories, program.lowered, core_done)
            for local in kernel.tensors:
                del memories.spaces[local]
            for name in dead:
                del gm[name]
    return tuple(
        gm[name].view(numpy_dtype(spec.dtype)).reshape(spec.storage_shape)
        if name and spec
        else None
        for name, spec in zip(program.output_names, program.outputs, strict=True)
    )


def _poisoned(program: Program, name: str) -> Array:
    return np.full(program.tensors[name].nbytes, NAN_BYTE, np.uint8)


@lru_cache(maxsize=768)
def _recent_stream(code: Code, core: int) -> list[Instruction]:
    """Networks repeat their layers, and emitting a short stream takes as long as running it."""
    return code.stream(core)


def _run_kernel(
    kernel: Kernel, memories: Memories, lowered: bool, core_done: Callable[[], None]
) -> None:
    code, chip = kernel.code, memories.chip
    short = lowered and code.tiles + code.mmads <= 256
    memories.prepared.clear()
    buffers = buffers_of(chip, code.unit)

    def run(core: int) -> Iterator[bool]:
        """Pauses at each sync_all, and lends the buffers to the other cores meanwhile."""
        for name in buffers:
            memories.poison(name, buffer_size(chip, name))
        stream = _recent_stream(code, core) if short else code.stream(core)
        if not lowered:  # lowering never waits for a flag before it sets it
            stream = [stream[place] for place in legal_order(stream)[0]]
        for instruction in stream:
            instruction.execute(memories)
            if code.syncs and type(instruction) is SyncAll:
                own = {name: memories.spaces[name].copy() for name in buffers}
                yield True
                for name in buffers:
                    memories.spaces[name][:] = own[name]
        core_done()

    running: Iterable[Iterator[bool]] = map(run, range(code.cores))
    while running:
        running = [core for core in running if next(core, False)]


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
