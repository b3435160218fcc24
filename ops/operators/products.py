"""Matmuls that the cube skeleton does not make: by groups of rows, and on quantised operands.

A group's size is known only as the kernel runs. Its cores read the groups' ends, and work out their
tiles from them. Timing sees no value, so it takes the `nominal` ends: by default, even groups.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from math import prod
from typing import Any, ClassVar

import numpy as np

from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.isa.chip import Chip, cube_types
from npusim.isa.dtypes import FLOATS, SIZES, canonical
from npusim.isa.instructions.indexed import INDEX_TYPES
from npusim.isa.packing import BITS, MX_BLOCK, MX_EXPONENTS
from npusim.isa.spec import TensorSpec, ceil_div

from ..kernels import library
from ..kernels.compiler.expr import Expr
from ..kernels.loops import chunks
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..kernels.tiles.indices import divided, looked_up
from ..kernels.tiles.slices import Slice
from ..kernels.tiles.tracing import TileCore, tiles_of
from .arguments import flag
from .basic import cast_like
from .op import Call, Value
from .precision import math_type, precision
from .tile_op import Sizes, TileOp

_WIDE = ("float16", "bfloat16", "float32")
_STRIP = 8192  # elements of a product that the vector cores scale at a time
_L2_SHARE = 0.3  # for the rows of x that pass by each tile of w
_NO_GROUP = -1  # of the rows past the last group's end, which give zeros


def even_ends(rows: int, groups: int, busiest: int = 0) -> tuple[int, ...]:
    """With `busiest`, the first group has so many rows, and the others share the rest."""
    if busiest and groups > 1:
        return busiest, *(busiest + end for end in even_ends(rows - busiest, groups - 1))
    each, rest = divmod(rows, groups or 1)
    return tuple(n * each + min(n, rest) for n in range(1, groups + 1))


@dataclass(frozen=True)
class _Grouped(TileOp):
    tunable: ClassVar = {"m": (256, 128, 64, 32, 16), "n": (256, 128, 64, 32, 16)}
    tunable |= {"k": (1024, 512, 256, 128, 64)}
    _takes = "views"
    _checks_stores = False  # the tests do
    _steered_by = "ends"
    nominal: Sequence[int] | None = field(default=None, kw_only=True)
    cube_math_type: str | int = field(default="keep_dtype", kw_only=True)
    # Of its MACs, those that the mean chip does. The busiest chip's kernel is timed for all.
    useful: float = field(default=1.0, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        ends = self.nominal
        if ends is not None and (not isinstance(ends, Sequence) or isinstance(ends, str)):
            raise ArgumentError(f"nominal is {shown(ends)}, but must be a list of the groups' ends")
        nominal = None if ends is None else tuple(whole("an end in nominal", n, None) for n in ends)
        self._set(nominal=nominal, cube_math_type=math_type(self.cube_math_type))

    def _options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("nominal", "cube_math_type", "useful")}

    def _useful(self, macs: int, *tensors: Any) -> int:
        return round(macs * self.useful)

    def _steered(self, values: Sequence[int]) -> TileOp:
        return replace(self, nominal=tuple(values))

    @property
    def _steering(self) -> Sequence[int]:
        return self.nominal or ()

    def _groups(self, rows: int) -> list[range]:
        ends = (0, *(self.nominal or (rows,)))
        if any(not start <= stop <= rows for start, stop in pairwise(ends)):
            raise ArgumentError(
                f"the groups' ends are {shown(list(ends[1:]))}, but must rise from 0 to at most "
                f"{rows:,}, the rows"
            )
        return [range(start, stop) for start, stop in pairwise(ends)]

    def _require_ends(self, ends: TensorSpec, groups: int | None = None) -> None:
        count = ends.shape[0] if groups is None and ends.shape else groups
        if ends.shape != (count,) or ends.dtype not in INDEX_TYPES or not count:
            raise ArgumentError(
                f"ends is {ends.dtype} {ends.shape}, but must be int32 or int64, with one for each "
                + ("group" if groups is None else f"of the {groups} groups")
            )
        if self.nominal is not None and len(self.nominal) != count:
            raise ArgumentError(f"nominal has {len(self.nominal)} ends, but there are {count}")

    def _with_nominal(self, rows: int, ends: Tensor | None, **changes: Any) -> Any:
        nominal = ends and (self.nominal or even_ends(rows, ends.shape[0]))
        return replace(self, nominal=nominal, **changes)

    def _in_cube_type(self, lowering: Lowering, *tensors: Tensor) -> tuple[list[Tensor], str]:
        """With the math type for that."""
        types = precision(lowering.chip, [x.dtype for x in tensors], str(self.cube_math_type))
        rounded = [library.cast(lowering, x, types.stored) for x in tensors]
        return rounded, "use_hf32" if types.cube == "hf32" else "keep_dtype"


def _is_smallest(side: int, needed: int, sides: Sequence[int], free: int) -> bool:
    """Whether to try a tile's side: none past the first that holds all, and none much too small."""
    enough = min((own for own in sides if own >= needed), default=sides[0])
    return min(enough, free) <= side <= enough


@dataclass(frozen=True)
class _ByRows(_Grouped):
    """x [rows, k] by a matrix of w for each group of rows."""

    transpose_b: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(transpose_b=flag("transpose_b", self.transpose_b))

    def _suits(self, sizes: Sizes, *tensors: Any) -> bool:
        x, y = tensors[0], tensors[-1]
        rows = max(map(len, self._groups(x.shape[0])))
        needs = {"m": (rows, 128), "n": (y.shape[1], 32), "k": (self._depth(x), 64)}
        return all(
            _is_smallest(sizes[s], n, self.tunable[s], free) for s, (n, free) in needs.items()
        )

    def _depth(self, x: Any) -> int:
        """The elements of the sum."""
        return int(x.shape[1])

    def _tiles(self, chip: Chip, x: Slice, columns: int, m: int) -> Any:
        """Each tile's group, first row, rows and column. Those that share a tile of w are near."""
        groups = self._groups(x.shape[0])
        band = max(int(_L2_SHARE * chip.l2.size / (m * x.shape[1] * SIZES[x.dtype])), 1) * m
        tiles = [
            (group, rows.start + first, min(m, len(rows) - first), column)
            for group, rows in (*enumerate(groups), (_NO_GROUP, range(groups[-1].stop, x.shape[0])))
            for part in (chunks(len(rows), band) if rows else ())
            for column, first in product(range(columns), part[::m])
        ]
        return np.array(tiles).T

    def _each_tile(self, core: TileCore, x: Slice, y: Slice, m: int, n: int) -> Iterator[Any]:
        """Its group, rows and columns."""
        tiles = self._tiles(core.chip, x, ceil_div(y.shape[1], n), m)
        for item in core.grid(tiles.shape[1]):
            group, first, count, column = (looked_up(own, item) for own in tiles)
            rows = slice(first, first + int(count))
            cols = slice(column * n, min(column * n + n, y.shape[1]))
            if group != _NO_GROUP:
                yield group, rows, cols
                continue
            for strip in core.steps(int(count), _STRIP // n):
                core.store(y[rows, cols][strip], 0.0)

    def _weights(self, w: Slice, group: Any, cols: slice, part: slice) -> Slice:
        return w[group, cols, part] if self.transpose_b else w[group, part, cols]

    def _columns(self, x: TensorSpec, w: TensorSpec, ends: TensorSpec | None, depth: int) -> int:
        """`depth` is the length that w's summed axis must have."""
        rank = 3 if ends else 2
        if len(x.shape) != 2 or len(w.shape) != rank:
            raise ArgumentError(
                f"x has shape {x.shape} and w {w.shape}, but they must have 2 and {rank} axes"
            )
        if ends:
            self._require_ends(ends, w.shape[0])
        k, n = w.shape[-2:][:: -1 if self.transpose_b else 1]
        if k != depth:
            raise ArgumentError(
                f"x {x.shape} needs {depth} along the summed axis of w, but w {w.shape} has {k}; "
                "check the shapes and transpose_b"
            )
        return n

    def _stored(self, lowering: Lowering, w: Tensor) -> tuple[Tensor, bool]:
        """With three axes and adjacent elements in each row; and whether that is transposed."""
        w = w if len(w.shape) == 3 else w.strided((1, *w.shape), (0, *w.steps))
        if w.steps[1] == 1 != w.steps[2] and w.shape[2] > 1:
            return w.permuted((0, 2, 1)), not self.transpose_b
        return library.in_rows(lowering, w), self.transpose_b


@dataclass(frozen=True)
class GroupedMatMul(_ByRows):
    """As torch._grouped_mm: the rows of x before ends[0] by w[0], those up to ends[1] by w[1] ...

    A group may be empty, and rows past the last end give zeros.
    """

    inputs = ("x", "w", "ends")

    @property
    def label(self) -> str:
        return "GroupedMatmul"

    def infer(self, x: Any, w: Any, ends: Any) -> Sequence[TensorSpec]:
        _require_wide(x=x, w=w)
        return [TensorSpec((*x.shape[:1], self._columns(x, w, ends, prod(x.shape[1:]))), x.dtype)]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (x, w, ends), (dy,) = call.x, call.dy
        back, outer = (
            replace(self, transpose_b=not self.transpose_b),
            GroupedOuter(**self._options()),
        )
        dx = back(dy, w, ends) if call.needed[0] else None
        dw = outer(*((dy, x) if self.transpose_b else (x, dy)), ends) if call.needed[1] else None
        return [dx, dw and cast_like(dw, w), None]

    def kernel(self, core: TileCore, *tensors: Any, m: int, n: int, k: int) -> None:
        x, w, _, y = tensors
        options = {"transpose_b": self.transpose_b, "hf32": self.cube_math_type == "use_hf32"}
        for group, rows, cols in self._each_tile(core, x, y, m, n):
            total: Any = None
            for part in tiles_of(core, 0, x.shape[1], k):
                a, b = core.load(x[rows, part]), core.load(self._weights(w, group, cols, part))
                total = core.matmul(a, b, total, **options)
            _store(core, y[rows, cols], total)

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor]:
        x, w, ends = (library.plain(lowering, tensor) for tensor in tensors)
        (spec,) = self.infer(x.spec, w.spec, ends.spec)
        if x.is_empty or w.is_empty:
            return [library.fill(lowering, spec)]
        (x, w), math = self._in_cube_type(lowering, x, w)
        (w, transposed), y = self._stored(lowering, w), lowering.new(spec)
        op = self._with_nominal(x.shape[0], ends, transpose_b=transposed, cube_math_type=math)
        inputs = {"x": library.in_rows(lowering, x), "w": w, "ends": library.dense(lowering, ends)}
        op._launch(lowering, inputs, {"y": y})
        return [y]


@dataclass(frozen=True)
class GroupedOuter(_Grouped):
    """For each group of rows, aᵀ b over those rows: the gradient of a grouped matmul's weights."""

    inputs = ("a", "b", "ends")

    @property
    def label(self) -> str:
        return "GroupedMatmul"

    def infer(self, a: Any, b: Any, ends: Any) -> Sequence[TensorSpec]:
        _require_wide(a=a, b=b)
        self._require_ends(ends)
        if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[0]:
            raise ArgumentError(
                f"a has shape {a.shape} and b {b.shape}, but they must be matrices of as many rows"
            )
        return [TensorSpec((*ends.shape, a.shape[1], b.shape[1]), a.dtype)]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (a, b, ends), (dy,) = call.x, call.dy
        da, db = (GroupedMatMul(back, **self._options()) for back in (True, False))
        return [cast_like(da(b, dy, ends), a), cast_like(db(a, dy, ends), b), None]

    def _suits(self, sizes: Sizes, *tensors: Any) -> bool:
        a, b, *_ = tensors
        rows = max(map(len, self._groups(a.shape[0])))
        needs = {"m": (a.shape[1], 128), "n": (b.shape[1], 64), "k": (rows, 64)}
        return all(
            _is_smallest(sizes[s], n, self.tunable[s], free) for s, (n, free) in needs.items()
        )

    def kernel(self, core: TileCore, *tensors: Any, m: int, n: int, k: int) -> None:
        a, b, _, y = tensors
        groups, (_, height, width) = self._groups(a.shape[0]), y.shape
        starts, counts = np.array([(rows.start, len(rows)) for rows in groups]).T
        for group, down, across in core.grid(len(groups), ceil_div(height, m), ceil_div(width, n)):
            rows = slice(down * m, min(down * m + m, height))
            cols = slice(across * n, min(across * n + n, width))
            total: Any = None
            for part in tiles_of(core, looked_up(starts, group), looked_up(counts, group), k):
                tiles = core.load(a[part, rows]), core.load(b[part, cols])
                hf32 = self.cube_math_type == "use_hf32"
                total = core.matmul(*tiles, total, transpose_a=True, hf32=hf32)
            _store(core, y[group, rows, cols], total)

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor]:
        a, b, ends = (library.plain(lowering, tensor) for tensor in tensors)
        (spec,) = self.infer(a.spec, b.spec, ends.spec)
        if a.is_empty or b.is_empty:
            return [library.fill(lowering, spec)]
        operands, math = self._in_cube_type(lowering, a, b)
        a, b = (library.in_rows(lowering, x) for x in operands)
        inputs, y = {"a": a, "b": b, "ends": library.dense(lowering, ends)}, lowering.new(spec)
        self._with_nominal(a.shape[0], ends, cube_math_type=math)._launch(
            lowering, inputs, {"y": y}
        )
        return [y]


@dataclass(frozen=True)
class QuantMatMul(_ByRows):
    """(x w) x_scale w_scale + bias, for quantised weights. With `ends`, it goes by groups.

    x is of w's type, or else of a float type to which w is widened. The scales have one number,
    or one for each row of x and each column of the result.

    With `packed`, w holds the bytes of "int4", "mxfp4" or "mxfp8" elements, with the sum along its
    rows. So does x, if it is uint8. The scales of MX types are bytes, one for each 32 elements.
    """

    inputs = ("x", "w")
    optional = ("w_scale", "x_scale", "bias", "ends")
    dtype: Any = "float32"
    packed: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(dtype=canonical(self.dtype, allowed=(*FLOATS, "int32")))
        if self.packed not in ("", *BITS):
            raise unknown("packed", self.packed, BITS)
        if self.packed and not self.transpose_b:
            raise ArgumentError("packed needs transpose_b=True: w is [columns, the sum's bytes]")

    @property
    def label(self) -> str:
        return "QuantBatchMatmul"

    def _name(
        self, x: Any, w: Any, w_scale: Any, x_scale: Any, bias: Any, ends: Any, y: Any
    ) -> str:
        return "GroupedMatmul" if ends else "Weight" * (x.dtype in _WIDE) + self.label

    def _depth(self, x: Any) -> int:
        return int(x.shape[1]) * (8 // BITS[self.packed] if x.dtype == "uint8" else 1)

    def infer(self, *specs: Any) -> Sequence[TensorSpec]:
        x, w, w_scale, x_scale, bias, ends = (*specs, *[None] * 4)[:6]
        self._require_types(x, w, is_scaled=bool(w_scale or x_scale or bias))
        depth = self._depth(x) if len(x.shape) == 2 else 0
        multiple = MX_BLOCK if self.packed in MX_EXPONENTS else 2 if self.packed else 1
        if depth % multiple:
            raise ArgumentError(
                f"the sum has {depth} elements, but must be a multiple of {multiple}"
            )
        n = self._columns(x, w, ends, depth * BITS.get(self.packed, 8) // 8)
        rows, each = x.shape[0], (*w.shape[:-2], n)
        if self.packed in MX_EXPONENTS:
            _require_scales("w_scale", w_scale, (*each, depth // MX_BLOCK))
            _require_scales("x_scale", x_scale, (rows, depth // MX_BLOCK))
        else:
            _require_numbers("w_scale", w_scale, each)
            _require_numbers("x_scale", x_scale, (rows,))
        _require_numbers("bias", bias, each)
        return [TensorSpec((rows, n), self.dtype)]

    def _require_types(self, x: TensorSpec, w: TensorSpec, is_scaled: bool) -> None:
        narrow = ("int8", *(name for name, size in FLOATS.items() if size == 1))
        wanted = ("uint8",) if self.packed else narrow
        if w.dtype not in wanted:
            raise ArgumentError(f"w is {w.dtype}, but must be {' or '.join(wanted)}")
        widens = self.packed not in MX_EXPONENTS
        if x.dtype not in (allowed := (w.dtype, *_WIDE * widens)):
            raise ArgumentError(f"x is {x.dtype}, but must be one of {', '.join(allowed)}")
        is_whole = x.dtype == w.dtype and (w.dtype == "int8" or self.packed == "int4")
        if self.dtype == "int32" and (is_scaled or not is_whole):
            raise ArgumentError(
                "dtype is int32, which needs integer operands, and no scale or bias"
            )

    def gradient(self, call: Call) -> Sequence[Value | None]:
        raise ArgumentError("a quantised matmul has no gradient; capture with backward=False")

    def kernel(self, core: TileCore, *tensors: Any, m: int, n: int, k: int) -> None:
        x, w, w_scale, x_scale, bias, _, y = tensors
        is_mx = self.packed in MX_EXPONENTS
        for group, rows, cols in self._each_tile(core, x, y, m, n):
            total: Any = None
            for part in tiles_of(core, 0, self._depth(x), k):
                options: dict[str, Any] = {"transpose_b": self.transpose_b}
                a = core.load(x[rows, _divided(part, self._depth(x) // x.shape[1])])
                stored = _divided(part, 8 // BITS.get(self.packed, 8))
                b = core.load(self._weights(w, group, cols, stored))
                if x.dtype in _WIDE:
                    b = core.unpack(b, self.packed or w.dtype).to(x.dtype)
                    options["hf32"] = self.cube_math_type == "use_hf32"
                elif self.packed:
                    options["packed"] = self.packed
                if is_mx:
                    own = _divided(part, MX_BLOCK)
                    options["scales"] = map(
                        core.load, (x_scale[rows, own], w_scale[group, cols, own])
                    )
                total = core.matmul(a, b, total, **options)
            by_column = [
                None if own is None else core.load(own[group, cols] if own.size > 1 else own)
                for own in (None if is_mx else w_scale, bias)
            ]
            by_row = None if is_mx else x_scale
            _scale(
                core,
                y[rows, cols],
                total,
                by_row and by_row[rows if by_row.size > 1 else 0],
                *by_column,
            )

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor]:
        given = [
            tensor and library.plain(lowering, tensor) for tensor in (*tensors, *[None] * 4)[:6]
        ]
        (spec,) = self.infer(*(tensor and tensor.spec for tensor in given))
        x, w, *numbers, ends = given
        if x.is_empty or w.is_empty:
            zeros = library.fill(lowering, spec)
            return [library.add_bias(lowering, zeros, numbers[2], -1) if numbers[2] else zeros]
        math = "keep_dtype"
        if x.dtype in _WIDE:
            (x,), math = self._in_cube_type(lowering, x)
        elif (kind := self.packed or x.dtype) not in cube_types(lowering.chip):
            have = ", ".join(cube_types(lowering.chip))
            raise ArgumentError(f"the cube of {lowering.chip.name} takes {have}, not {kind}")
        w = library.in_rows(lowering, w) if self.packed else w
        (w, transposed), y = self._stored(lowering, w), lowering.new(spec)
        shapes = [(w.shape[0], spec.shape[1], -1), (spec.shape[0], -1), (w.shape[0], spec.shape[1])]
        if self.packed not in MX_EXPONENTS:
            shapes[0] = shapes[2]
        inputs = {"x": library.in_rows(lowering, x), "w": w}
        for name, tensor, shape in zip(self.optional, numbers, shapes, strict=False):
            inputs[name] = tensor and _shaped(library.dense(lowering, tensor), shape)
        inputs["ends"] = ends and library.dense(lowering, ends)
        op = self._with_nominal(x.shape[0], ends, transpose_b=transposed, cube_math_type=math)
        op._launch(lowering, inputs, {"y": y})
        return [y]


def _divided(part: slice, by: int) -> slice:
    first = divided(part.start, by)
    return slice(first, first + int(part.stop - part.start) // by)


def _shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    size = prod(tensor.shape)
    sizes = [size // prod(shape[:-1]) if n == -1 else n for n in shape]
    return tensor.view(sizes if size > 1 else [1] * len(shape))


def _strips(core: TileCore, target: Slice) -> Iterator[range]:
    return core.steps(target.shape[0], max(_STRIP // max(target.shape[1], 64), 1) * 2)


def _store(core: TileCore, target: Slice, total: Expr | None) -> None:
    """Zeros for a sum of nothing. What passes through UB goes in strips."""
    if total is not None and core.chip.has("fixpipe"):
        core.store(target, total)
        return
    for strip in _strips(core, target):
        core.store(target[strip], 0.0 if total is None else total[strip])


def _scale(core: TileCore, target: Slice, total: Expr, by_row: Any, *by_column: Any) -> None:
    scale, bias = by_column
    if (
        by_row is None
        and scale is None
        and bias is None
        and total.is_float == (target.dtype != "int32")
    ):
        _store(core, target, total)
        return
    for strip in _strips(core, target):
        values = total[strip].to("float32")
        values = values if scale is None else values * scale
        if by_row is not None:
            values = values * core.load(by_row[strip] if by_row.size > 1 else by_row)
        core.store(target[strip], values if bias is None else values + bias)


def _require_wide(**specs: TensorSpec) -> None:
    for name, spec in specs.items():
        if spec.dtype not in _WIDE:
            raise ArgumentError(f"{name} is {spec.dtype}, but must be one of {', '.join(_WIDE)}")


def _require_numbers(name: str, spec: TensorSpec | None, shape: Sequence[int]) -> None:
    if spec and (spec.dtype not in _WIDE or prod(spec.shape) not in (1, prod(shape))):
        raise ArgumentError(
            f"{name} is {spec.dtype} {spec.shape}, but must be one float, or {tuple(shape)} of them"
        )


def _require_scales(name: str, spec: TensorSpec | None, shape: Sequence[int]) -> None:
    if not spec or (spec.dtype, spec.shape) != ("uint8", tuple(shape)):
        found = f"{spec.dtype} {spec.shape}" if spec else "missing"
        raise ArgumentError(f"{name} is {found}, but an MX type needs uint8 {tuple(shape)}")
