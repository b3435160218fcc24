"""Each core's instructions that act on memory. Equivalent cores share theirs where they can."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.dtypes import Array
from npusim.isa.instructions import Instruction, SetFlag, WaitFlag
from npusim.isa.stream import Offsets

from .control import Values
from .order import legal_order

_FLAGS = frozenset((SetFlag, WaitFlag))  # most of a stream, and without effect on memory
_SHORT_STEPS = 256  # tiles and mmads of a stream that is kept from launch to launch
_KEPT_STEPS = 2**16  # of all the longer streams that a launch keeps


def _effects(stream: Iterable[Instruction]) -> list[Instruction]:
    return [instruction for instruction in stream if type(instruction) not in _FLAGS]


def _lowered_stream(code: Code, core: int) -> list[Instruction]:
    """Lowering never waits for a flag before it sets it, so its order is a legal one."""
    return _effects(code.stream(core))


@cached(768)
def _short_stream(chip: Chip, code: Code, core: int) -> list[Instruction]:
    """Networks repeat their layers, and emitting a short stream takes as long as running it."""
    return _lowered_stream(code, core)


class Effects:
    """Those of one launch."""

    def __init__(self, code: Code, chip: Chip, lowered: bool, gm: Mapping[str, Array]) -> None:
        self.code, self.chip, self.lowered, self.gm = code, chip, lowered, gm
        steps = code.tiles + code.mmads
        self._emit: Callable[[Code, int], list[Instruction]] = partial(_short_stream, chip)
        if steps > _SHORT_STEPS:
            self._emit = lru_cache(maxsize=_KEPT_STEPS // steps)(_lowered_stream)

    def of(self, core: int) -> tuple[list[Instruction], Offsets]:
        """With the byte of each tensor that its addresses count from, if that is not the first."""
        code = self.code
        if code.reads_control or not self.lowered:
            real = code.reads_control
            stream = Values(code, core, self.chip, self.gm).stream() if real else code.stream(core)
            return _effects(stream[place] for place in legal_order(stream)[0]), {}
        source, starts = code.shares[core]
        return self._emit(code, source), starts
