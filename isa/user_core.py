"""The core of a hand-written kernel: a method for each instruction, which notes the user's line."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from npusim.base.caches import cached
from npusim.base.errors import ArgumentError, unknown

from .chip import Chip
from .core import Core, Queue
from .instructions import (
    MNEMONICS,
    Instruction,
    SetFlag,
    arithmetic,
    compare,
    control,
    cube,
    indexed,
    load,
    low_precision,
    random,
    reduce,
    shuffle,
    sort,
    sync,
    transfer,
    vector,
)
from .memory import Address
from .operands import convert, operands

Operands = ParamSpec("Operands")


class UserQueue(Queue):
    """Either pipe may hold several buffers at once, and a `with` gives back its own."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._writing: list[int] = []  # the uses that each pipe holds
        self._reading: list[int] = []

    def _take(self, held: list[int], done: int) -> int:
        use = done + len(held)
        if any((use - own) % self.depth == 0 for own in held):
            raise ArgumentError(
                f"{_caller()}: the queue's next buffer is still held; give it back first, or ask "
                f"for a depth of more than {self.depth}"
            )
        held.append(use)
        return use

    def alloc(self) -> Address:
        use = self._take(self._writing, self.pushed)
        if use >= self.depth:
            self._emit(self._free[use % self.depth][1])
        return self._slots[use % self.depth]

    def push(self) -> None:
        use = self._writing.pop(0) if self._writing else self.pushed
        self._emit(self._ready[use % self.depth][0])
        self.pushed += 1

    def pop(self) -> Address:
        slot = self._take(self._reading, self.freed) % self.depth
        self._emit(self._ready[slot][1])
        return self._slots[slot]

    def free(self) -> None:
        use = self._reading.pop(0) if self._reading else self.freed
        self._emit(self._free[use % self.depth][0])
        self.freed += 1

    @contextmanager
    def write(self) -> Iterator[Address]:
        yield from self._holding(self.alloc(), self._writing, self.push)

    @contextmanager
    def read(self) -> Iterator[Address]:
        yield from self._holding(self.pop(), self._reading, self.free)

    def _holding(
        self, buffer: Address, held: list[int], release: Callable[[], None]
    ) -> Iterator[Address]:
        own = held[-1]
        yield buffer
        held.sort(key=lambda use: (use != own, use))
        release()


def _method(
    kind: Callable[Operands, Instruction],
) -> Callable[Concatenate["UserCore", Operands], None]:
    mnemonic, signature = kind.mnemonic, inspect.signature(kind)  # type: ignore[attr-defined]

    def emit(self: "UserCore", /, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(*args, **kwargs).arguments
            values = {name: convert(operands(mnemonic)[name], v) for name, v in given.items()}
        except (TypeError, ArgumentError) as error:
            raise ArgumentError(f"{_caller()}: {mnemonic}: {error}") from None
        self.emit(MNEMONICS[mnemonic](**values))

    core = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    emit.__signature__ = inspect.Signature([core, *signature.parameters.values()])  # type: ignore[attr-defined]
    emit.__name__ = emit.__qualname__ = mnemonic
    emit.__doc__ = kind.__doc__
    return emit


class UserCore(Core):
    _queue = UserQueue

    def __init__(self, chip: Chip) -> None:
        super().__init__(chip)
        self.origins: list[str] = []
        self.emit = self._emit_from_here

    def _emit_from_here(self, instruction: Instruction) -> None:
        self.stream.append(instruction)
        self.origins.append(_caller())

    def _unclaimed_places(self) -> list[int]:
        """Where each buffer is released for the last time, last first. Nothing waits for those."""
        pending = {flag.key for flag in self._unclaimed()}
        places = []
        for place in range(len(self.stream) - 1, -1, -1):
            if not pending:
                break
            instruction = self.stream[place]
            if isinstance(instruction, SetFlag) and instruction.key in pending:
                pending.remove(instruction.key)
                places.append(place)
        return places

    def __getattr__(self, mnemonic: str) -> Any:
        if mnemonic in MNEMONICS:  # one of the user's own
            return partial(_method(MNEMONICS[mnemonic]), self)
        raise AttributeError(str(unknown("instruction", mnemonic, MNEMONICS)))

    # Spelt out, so that an editor can offer them.
    add_base = _method(control.AddBase)
    barrier = _method(sync.Barrier)
    clear = _method(transfer.Clear)
    copy = _method(transfer.Copy)
    copy_tail = _method(transfer.CopyTail)
    dn2nz = _method(transfer.Dn2Nz)
    end_loop = _method(control.EndLoop)
    fixpipe = _method(cube.Fixpipe)
    gather = _method(indexed.Gather)
    gather_tail = _method(indexed.GatherTail)
    load2d = _method(load.Load2d)
    load3d = _method(load.Load3d)
    load_bias = _method(cube.LoadBias)
    load_scales = _method(low_precision.LoadScales)
    fixpipe_scaled = _method(low_precision.FixpipeScaled)
    vpack = _method(low_precision.Vpack)
    vunpack = _method(low_precision.Vunpack)
    loop = _method(control.Loop)
    mmad = _method(cube.Mmad)
    nd2nz = _method(transfer.Nd2Nz)
    scalar_transpose = _method(shuffle.ScalarTranspose)
    scatter = _method(indexed.Scatter)
    scatter_tail = _method(indexed.ScatterTail)
    set_base = _method(control.SetBase)
    read_groups = _method(control.ReadGroups)
    set_cross_flag = _method(sync.SetCrossFlag)
    set_flag = _method(sync.SetFlag)
    sync_all = _method(sync.SyncAll)
    vabs = _method(arithmetic.Vabs)
    vadd = _method(arithmetic.Vadd)
    vadds = _method(arithmetic.Vadds)
    vand = _method(arithmetic.Vand)
    vaxpy = _method(arithmetic.Vaxpy)
    vbrcb = _method(reduce.Vbrcb)
    vcast = _method(shuffle.Vcast)
    vcmp = _method(compare.Vcmp)
    vcopy = _method(vector.Vcopy)
    vdiv = _method(arithmetic.Vdiv)
    vdrain = _method(cube.Vdrain)
    vdup = _method(vector.Vdup)
    veq = _method(arithmetic.Veq)
    vexp = _method(arithmetic.Vexp)
    vgather = _method(shuffle.Vgather)
    vsort = _method(sort.Vsort)
    vmerge = _method(sort.Vmerge)
    random_mask = _method(random.RandomMask)
    vgt = _method(arithmetic.Vgt)
    vln = _method(arithmetic.Vln)
    vlrelu = _method(arithmetic.Vlrelu)
    vmax = _method(arithmetic.Vmax)
    vmaxs = _method(arithmetic.Vmaxs)
    vmin = _method(arithmetic.Vmin)
    vmins = _method(arithmetic.Vmins)
    vmul = _method(arithmetic.Vmul)
    vmuls = _method(arithmetic.Vmuls)
    vnot = _method(arithmetic.Vnot)
    vor = _method(arithmetic.Vor)
    vrec = _method(arithmetic.Vrec)
    vreduce = _method(reduce.Vreduce)
    vrelu = _method(arithmetic.Vrelu)
    vrsqrt = _method(arithmetic.Vrsqrt)
    vsel = _method(arithmetic.Vsel)
    vselect = _method(compare.Vselect)
    vshl = _method(arithmetic.Vshl)
    vshr = _method(arithmetic.Vshr)
    vsqrt = _method(arithmetic.Vsqrt)
    vsub = _method(arithmetic.Vsub)
    vsum = _method(reduce.Vsum)
    vtranspose = _method(shuffle.Vtranspose)
    wait_cross_flag = _method(sync.WaitCrossFlag)
    wait_flag = _method(sync.WaitFlag)


def _caller() -> str:
    """The line of the user's code that is emitting."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        (__package__, "contextlib")
    ):
        frame = frame.f_back
    return line_of(frame.f_code.co_filename, frame.f_lineno)


class SourceLine(str):
    """Where a line of the user's code is, as "mine.py, line 9"."""

    path = ""
    number = 0

    @property
    def source(self) -> str:
        return linecache.getline(self.path, self.number).strip()


@cached(4096)
def line_of(path: str, number: int) -> str:
    line = SourceLine(f"{Path(path).name}, line {number}")
    line.path, line.number = path, number
    return line
