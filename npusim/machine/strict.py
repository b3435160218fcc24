"""What the simulator runs but the hardware would not. `hazards` finds the flags among it."""

from collections.abc import Iterator

import numpy as np

from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES, Array
from npusim.isa.instructions import Copy, Instruction, Vcast, Vcopy, Vreduce, Vsum
from npusim.isa.instructions.arithmetic import Arithmetic
from npusim.isa.instructions.vector import active
from npusim.isa.limits import excess
from npusim.isa.memory import Memories, Region
from npusim.isa.spec import BLOCK

from .findings import Finding, Streams, stamp_of


def beyond_hardware(streams: Streams) -> Iterator[Finding]:
    reported = set()
    for instruction, stamp in streams.distinct():
        why = excess(instruction, streams.chip)
        if why and (instruction.mnemonic, why) not in reported:
            reported.add((instruction.mnemonic, why))
            yield Finding("strict", f"{why}\n  {streams.describe(stamp)}")
    for core, stream in streams.of.items():
        tails = _Tails(streams.chip) if any(map(_leaves_a_tail, set(stream))) else None
        for place in streams.orders[core] if tails else ():
            if tails and tails.reach(stream[place]):
                yield Finding(
                    "strict",
                    "the tail of a ragged copy into UB is not zero on the hardware, but goes into "
                    f"a result\n  {streams.describe(stamp_of(core, place))}\n  fix: give the copy "
                    "pad=true, or leave the tail out",
                )
                return


def _leaves_a_tail(x: Instruction) -> bool:
    return isinstance(x, Copy) and x.dst.memory == "ub" and bool(x.nbytes % BLOCK) and not x.pad


class _Tails:
    """Marks the bytes of UB that come from a tail, through element-wise instructions."""

    def __init__(self, chip: Chip) -> None:
        self._marks = Memories(chip)

    def _at(self, region: Region, dtype: str = "uint8") -> Array:
        return self._marks.region(region, SIZES[dtype])

    def reach(self, x: Instruction) -> bool:
        """Apply the instruction. True if it sums or stores a marked byte."""
        sources = [region for region in x.reads() if region.start.memory == "ub"]
        if isinstance(x, Copy) and sources:
            return bool(self._at(sources[0])[..., : x.nbytes].any())
        if isinstance(x, Vreduce | Vsum):
            count = x.count if isinstance(x, Vreduce) else x.cols
            if self._at(sources[0], x.dtype)[..., :count].any():
                return True
        for region in (region for region in x.writes() if region.start.memory == "ub"):
            dtype = getattr(x, "dtype", "uint8")
            target = self._at(region, dtype)
            marked = np.zeros(target.shape, bool)
            if isinstance(x, Arithmetic | Vcopy):
                for source in sources:
                    marked |= self._at(source, dtype) != 0
            elif isinstance(x, Vcast):
                marked[: x.count] = self._at(sources[0], x.src_dtype)[: x.count]
            elif isinstance(x, Copy):
                marked[..., x.nbytes :] = not x.pad
            written = active(target, getattr(x, "mask", 0), getattr(x, "skip", 0))
            np.copyto(target, marked, where=written)
        return False
