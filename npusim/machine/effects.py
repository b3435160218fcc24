"""Each core's instructions that act on memory. Like cores share theirs where they can."""

from collections.abc import Iterable
from functools import lru_cache

from npusim.isa.code import Code
from npusim.isa.instructions import Instruction, SetFlag, WaitFlag
from npusim.isa.stream import Steps

from .order import legal_order

_FLAGS = frozenset((SetFlag, WaitFlag))  # most of a stream, and without effect on memory
_SHORT_STEPS = 256  # tiles and mmads of a stream that is kept from launch to launch
_KEPT_STEPS = 2**16  # of all the longer streams that a launch keeps


def _effects(stream: Iterable[Instruction]) -> list[Instruction]:
    return [instruction for instruction in stream if type(instruction) not in _FLAGS]


def _lowered_stream(code: Code, core: int) -> list[Instruction]:
    """Lowering never waits for a flag before it sets it, so its order is a legal one."""
    return _effects(code.stream(core))


# Networks repeat their layers, and emitting a short stream takes as long as running it.
_short_stream = lru_cache(maxsize=768)(_lowered_stream)


class Effects:
    """Those of one launch."""

    def __init__(self, code: Code, lowered: bool) -> None:
        self.code, self.lowered, self.firsts = code, lowered, code.first_alike()
        steps = code.tiles + code.mmads
        self._emit = _short_stream
        if steps > _SHORT_STEPS:
            self._emit = lru_cache(maxsize=_KEPT_STEPS // steps)(_lowered_stream)

    def of(self, core: int) -> tuple[list[Instruction], Steps]:
        """With the byte of each tensor that its addresses count from, if that is not the first."""
        code, first = self.code, self.firsts[core]
        if not self.lowered:
            stream = code.stream(core)
            return _effects(stream[place] for place in legal_order(stream)[0]), {}
        starts = code.distance(first, core) if code.distance else None
        if starts is None or min(starts.values(), default=0) < 0:
            return self._emit(code, core), {}
        return self._emit(code, first), starts
