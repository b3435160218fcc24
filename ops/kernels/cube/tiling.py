"""How a cube kernel is tiled, and what a user may ask of that."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.isa.chip import Chip, cube_sides
from npusim.isa.core import Core, Queue
from npusim.isa.dtypes import CUBE_SIZES
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

from .gemm import Blocks, Gemm

_RESIDENT = ("none", "a", "b")


class TilingRequest(NamedTuple):
    """The `tiling=` argument. Sizes and counts are upper bounds."""

    m: int | None = None
    n: int | None = None
    k: int | None = None
    k_l1: int | None = None
    resident: str | None = None
    split_k: int | None = None
    cores: int | None = None

    def admits(self, description: Mapping[str, Any]) -> bool:
        """Whether a kernel with that `tiling` is within the bounds."""
        return all(
            description[key] == most if key == "resident" else description[key] <= most
            for key, most in self._asdict().items()
            if most
        )


def is_tuned(tiling: object) -> bool:
    return isinstance(tiling, str) and tiling.lower() == "tuned"


def read_tiling(tiling: object, parts: Sequence[str] = ()) -> dict[str, TilingRequest]:
    """Those for all cube kernels, under "", and for each of the op's `parts` that has its own."""
    if not isinstance(tiling, Mapping):
        raise ArgumentError(
            f'tiling is {shown(tiling)}, but must be a dict such as {{"m": 128, "n": 256}}, or '
            '"tuned"'
        )
    common: dict[str, Any] = {}
    for key, value in tiling.items():
        if key not in (*TilingRequest._fields, *parts):
            raise unknown("tiling key", key, (*TilingRequest._fields, *parts))
        if key == "resident" and value not in _RESIDENT:
            raise unknown("resident operand", value, _RESIDENT)
        if key not in parts:
            common[key] = value if key == "resident" else whole(f"tiling {key}", value, 1)
    found = {"": TilingRequest(**common)}
    for part in filter(tiling.__contains__, parts):
        if not isinstance(tiling[part], Mapping):
            raise ArgumentError(
                f'tiling {part} is {shown(tiling[part])}, but must be a dict such as {{"m": 128}}'
            )
        found[part] = read_tiling({**common, **tiling[part]})[""]
    return found


class Tiling(NamedTuple):
    gemm: Gemm
    blocks: int  # column blocks of the sum in an L0 buffer
    l0_depth: int
    l0c_depth: int
    a: tuple[int, int] = (1, 1)  # units in an L1 buffer, and buffers
    b: tuple[int, int] = (1, 1)
    resident: str = "none"  # the operand that stays in L1 while the other's tiles pass
    parts: Sequence[int] = ()  # cores along each axis

    @property
    def stage(self) -> int:
        """The units in the smaller of the two L1 buffers."""
        return min(self.a[0], self.b[0])

    @property
    def split_k(self) -> int:
        return prod(
            n for axis, n in zip(self.gemm.axes, self.parts, strict=True) if axis.varies == "k"
        )

    @property
    def counts(self) -> tuple[int, int]:
        """Roughly the busiest core's L1 stages and mmads."""
        gemm, stage = self.gemm, self.stage * self.gemm.unit
        iterations = prod(ceil_div(a.tiles, n) for a, n in zip(gemm.axes, self.parts, strict=True))
        each = (
            gemm.segments_per_tile * ceil_div(gemm.length, stage),
            ceil_div(blocks_per_tile(gemm), self.blocks),
        )
        stages, mmads = (max(1, n * prod(axis.evenness for axis in gemm.axes)) for n in each)
        return round(iterations * stages), round(iterations * mmads)

    def step(self, chip: Chip) -> Blocks:
        return Blocks(self.blocks, ceil_div(cube_sides(chip)[2], N0))

    def describe(self, dtype: str) -> dict[str, Any]:
        c0, stage = BLOCK // CUBE_SIZES[dtype], self.stage * self.gemm.unit_blocks
        k = min(self.blocks, stage) * c0
        return TilingRequest(
            self.gemm.m, self.gemm.n, k, stage * c0, self.resident, self.split_k, prod(self.parts)
        )._asdict()


def staging_queue(core: Core, gemm: Gemm) -> Queue | None:
    """Where results pass through UB, on a chip without a fixpipe."""
    if "fixpipe" in core.chip.features:
        return None
    nbytes = staged_bytes(gemm)
    return core.queue("ub", nbytes, "vector", "mte3", 2 if 2 * nbytes <= core.chip.ub.size else 1)


def staged_bytes(gemm: Gemm) -> int:
    return round_up(gemm.m, N0) * round_up(gemm.n, N0) * gemm.out.size


def blocks_per_tile(gemm: Gemm) -> int:
    return gemm.segments_per_tile * ceil_div(gemm.length, gemm.unit) * gemm.unit_blocks
