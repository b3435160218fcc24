"""MatMul's loads and stores."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

from npusim.base.caches import cached
from npusim.isa.chip import Chip, cube_sides
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue
from npusim.isa.memory import Address
from npusim.isa.spec import N0, TensorSpec, ceil_div, round_up
from npusim.isa.stream import Offsets

from ..loops import chunk
from ..tensor import Tensor
from .bias import Bias, beside, fits_table
from .equivalence import Equivalence, last_differs
from .gemm import Axis, Gemm, Segment, tile_sides
from .matrix import Matrix, MatrixGemm
from .skeleton import cube_code
from .stacked import stacked
from .tiler import choose, fits_l0
from .tiling import TilingRequest

_LEAST_PART = 1024  # elements of a sum that are worth a core of their own
_PART_STEP = 256  # keeps rows on whole L2 lines


@cached(512)
def matmul(
    chip: Chip,
    dtype: str,
    a: Tensor,
    b: Tensor,
    c: TensorSpec,
    transposed: tuple[bool, bool],
    request: TilingRequest,
    count: int,
    bias: Bias | None = None,
) -> Sequence[Code]:
    """The tensors are named "a" and "b". A view's rows must be dense.

    With a split sum, "c" is `sums_spec(c)`, and must start as the bias, or as zeros.
    """
    batch, (m, n) = c.shape[:-2], c.shape[-2:]
    left, right = Matrix(a, batch, transposed[0]), Matrix(b, batch, not transposed[1])
    out, align = Matrix(Tensor("c", c), batch, False), max(N0, a.spec.c0)
    cube_m, cube_n, _ = cube_sides(chip)
    is_wide = min(c.itemsize, a.spec.itemsize) > 1

    def gemms(request: TilingRequest) -> Iterator[Gemm]:
        splits = request.split_k != 1 and is_wide and not (bias and c.is_fractal)
        for rows, cols in product(
            tile_sides(m, request.m, align, cube_m), tile_sides(n, request.n, align, cube_n)
        ):
            if fits_l0(chip, rows, cols) and fits_table(bias, chip, cols):
                yield _MatMul(left, right, out, rows, cols, left.k)
                tiles = prod(batch) * ceil_div(m, rows) * ceil_div(n, cols)
                parts = min(chip.cube.cores // tiles, request.split_k or chip.cube.cores)
                if splits and (parts := min(parts, left.k // _LEAST_PART)) > 1:
                    sums = Matrix(Tensor("c", sums_spec(c)), batch, False)
                    length = round_up(ceil_div(left.k, parts), _PART_STEP)
                    yield _MatMul(left, right, sums, rows, cols, length, c.dtype != "float32")
        for gemm in stacked(chip, left, right, out) if is_wide and not bias else ():
            if gemm.m <= (request.m or gemm.m) and gemm.n <= (request.n or gemm.n):
                yield gemm

    name = "QuantBatchMatmul" if dtype == "int8" else "BatchMatMul" if batch else "MatMul"
    plans = choose(name, beside(bias, chip), dtype, gemms, request, count)
    code = partial(cube_code, name, chip, dtype, macs=prod(c.shape) * left.k)
    return [code(plan, bias=bias if plan.split_k == 1 else None) for plan in plans]


def sums_spec(c: TensorSpec) -> TensorSpec:
    """In float32, with the elements in c's order."""
    return TensorSpec(c.shape, "float32", c.format, c0=c.c0 if c.is_fractal else None)


class _MatMul(MatrixGemm):
    def __init__(
        self, a: Matrix, b: Matrix, c: Matrix, m: int, n: int, length: int, rounded: bool = False
    ) -> None:
        self.a, self.b, self.out, self.m, self.n, self.rounded = a, b, c, m, n, rounded
        self.operands = a, b
        rows, cols = ceil_div(a.side, m), ceil_div(b.side, n)
        varying = "".join(x.name for x in (a, b) if any(x.strides))
        self.axes = [Axis(prod(c.batch), varying or "ab"), Axis(rows, "a"), Axis(cols, "b")]
        self.must_split = length < a.k
        if self.must_split:
            self.axes.append(Axis(ceil_div(a.k, length), "k"))
        self.segments_per_tile, self.length, self.unit, self.unit_blocks = 1, length, a.c0, 1
        self.a_bytes, self.b_bytes = a.unit_bytes(m), b.unit_bytes(n)

    def equivalence(self) -> Sequence[Equivalence]:
        a, b, c, m, n = self.a, self.b, self.out, self.m, self.n
        items = {x.name: x.item_bytes for x in (a, b, c)}
        down = {a.name: a.distance(m, 0), c.name: c.distance(m, 0)}
        across = {b.name: b.distance(n, 0), c.name: c.distance(0, n)}
        return [
            Equivalence(steps=items, stretch=(1, *c.batch)[-1]),
            Equivalence(last_differs(a.side, m), down),
            Equivalence(last_differs(b.side, n), across),
            *[Equivalence(last_differs(a.k, self.length))] * self.must_split,
        ]

    def _sides(self, place: Sequence[int]) -> tuple[range, range]:
        return chunk(self.a.side, self.m, place[1]), chunk(self.b.side, self.n, place[2])

    def steps_in_sum(self, elements: int) -> Offsets:
        return {x.name: x.distance(0, elements) for x in (self.a, self.b)}

    def bias_place(self, place: Sequence[int]) -> tuple[int, int]:
        return 0, place[2] * self.n

    def extent(self, place: Sequence[int]) -> tuple[int, int]:
        rows, cols = self._sides(place)
        return len(rows), len(cols)

    def segments(self, place: Sequence[int]) -> Iterator[Segment]:
        rows, cols = self._sides(place)
        a, b = (place[0] if any(x.strides) else 0 for x in (self.a, self.b))
        part = chunk(self.a.k, self.length, place[3] if self.must_split else 0)
        sides = len(rows), len(cols)
        yield Segment((a, rows, part.start), (b, cols, part.start), sides, len(part))

    def load_a(self, core: Core, dst: Address, what: Any, part: range) -> None:
        self.a.load_tile(core, dst, what, part)

    def load_b(self, core: Core, dst: Address, what: Any, part: range) -> None:
        self.b.load_tile(core, dst, what, part)

    def store(
        self, core: Core, staging: Queue | None, src: Address, place: Sequence[int], atomic: bool
    ) -> None:
        (rows, cols), out = self._sides(place), self.out
        count = round_up(len(rows), N0) if out.blocked else len(rows)
        loops = ((count, out.row, round_up(len(cols), N0) * 4),)
        out.store(
            core, staging, out.at(place[0], rows.start, cols.start), src, len(cols), loops, atomic
        )
