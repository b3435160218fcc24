"""What L2 holds, tensor by tensor, and so how much of a kernel's traffic reaches HBM."""

from collections.abc import Mapping
from typing import NamedTuple

from npusim.isa.chip import Chip


class Traffic(NamedTuple):
    """One kernel's use of one tensor, over all its cores."""

    size: int
    read: int
    written: int


class L2:
    """The resident bytes of each tensor. The least recently used leave first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.resident: dict[str, int] = {}

    def preload(self, sizes: Mapping[str, int]) -> None:
        """Hold the tensors in the given order, as far as they fit."""
        for name, size in sizes.items():
            self.resident[name] = min(size, self.capacity - sum(self.resident.values()))

    def touch(self, touched: Mapping[str, int]) -> None:
        """A kernel went through these bytes of these tensors side by side."""
        sizes = {name: max(n, self.resident.pop(name, 0)) for name, n in touched.items()}
        total = max(sum(sizes.values()), self.capacity, 1)
        kept = {name: size * self.capacity // total for name, size in sizes.items()}
        room = self.capacity - sum(kept.values())
        for name in reversed(self.resident):
            self.resident[name] = min(self.resident[name], room)
            room -= self.resident[name]
        self.resident = {name: size for name, size in self.resident.items() if size} | kept

    def drop(self, name: str) -> None:
        self.resident.pop(name, None)


def miss_rates(
    chip: Chip, traffic: Mapping[str, Traffic], resident: Mapping[str, int]
) -> dict[tuple[str, bool], float]:
    """By (tensor, is a write), the share of bytes that cost HBM traffic.

    The first touch of a byte misses unless it is resident; a write that misses displaces a line,
    which costs as much. Later touches miss only as far as the reused tensors overflow L2.
    """
    reused = sum(t.size for t in traffic.values() if max(t.read, t.written) > t.size)
    overflow = max(0.0, 1 - chip.l2.size / reused) if reused else 0.0
    rates = {}
    for name, (size, read, written) in traffic.items():
        for write, moved in ((False, read), (True, written)):
            if moved:
                first = min(size, moved)
                missed = first * (1 - resident[name] / size) + (moved - first) * overflow
                rates[name, write] = missed / moved
    return rates


def hbm_efficiency(chip: Chip, read: float, written: float) -> float:
    """The bus loses time turning round, in full once a third of the bytes go the other way."""
    mix = min(1.0, 3 * min(read, written) / (read + written)) if read + written else 0.0
    return 1 - mix * (1 - chip.hbm.mixed_efficiency)
