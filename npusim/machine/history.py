"""What instructions have overwritten, so that memory can be read as it was at an earlier one."""

from dataclasses import dataclass

import numpy as np

from npusim.isa.dtypes import Array
from npusim.isa.memory import Region


@dataclass(slots=True, eq=False)
class Moment:
    """Each points to the next, so the past is kept only as far back as a moment is held."""

    raw: Array | None = None  # the memory that is written next
    region: Region | None = None
    before: Array | None = None  # that region's bytes now
    next: "Moment | None" = None

    def then(self, raw: Array, region: Region) -> "Moment":
        """The moment after a write, which is yet to be made."""
        self.raw, self.region, self.before = raw, region, bytes_of(raw, region).copy()
        self.next = Moment()
        return self.next

    def memory(self, raw: Array) -> Array:
        """As it was at this moment."""
        later, moment = [], self
        while moment.next:
            later += [moment] * (moment.raw is raw)
            moment = moment.next
        past = raw.copy() if later else raw
        for moment in reversed(later):
            assert moment.region
            bytes_of(past, moment.region)[...] = moment.before
        return past


def bytes_of(raw: Array, region: Region) -> Array:
    """A view, with an axis for each loop and then one along the run."""
    shape, strides = zip(*region.loops, (region.nbytes, 1), strict=True)
    return np.ndarray(shape, np.uint8, raw, region.start.offset, strides)
