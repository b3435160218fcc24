"""QuantMatMul: a matmul on quantised weights, with its scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from npusim.base.errors import ArgumentError, unknown
from npusim.isa.chip import Chip, cube_types
from npusim.isa.dtypes import FLOATS, WIDE_FLOATS, canonical
from npusim.isa.packing import BITS, MX_BLOCK, MX_EXPONENTS
from npusim.isa.spec import TensorSpec

from ..kernels import library
from ..kernels.compiler.expr import Expr
from ..kernels.compiler.partition import evaluate, read
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..kernels.tiles.indices import divided
from ..kernels.tiles.slices import Slice
from ..kernels.tiles.tracing import TileCore
from .basic import Cast
from .grouped import ByRows, parts_of, store_product, strips_of
from .integer_terms import MOST_DEPTH, MOST_ROWS, TERMS
from .op import Call, Value
from .quantising import PackInt4

_PARTS_PER_SCALES = 4  # of a sum; MX scales are too few to be worth a load for each


@dataclass(frozen=True)
class QuantMatMul(ByRows):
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

    def _name(self, *tensors: Any) -> str:
        x, *_, ends, _ = tensors
        return "GroupedMatmul" if ends else "Weight" * (x.dtype in WIDE_FLOATS) + self.label

    @property
    def _is_mx(self) -> bool:
        return self.packed in MX_EXPONENTS

    @property
    def _in_byte(self) -> int:
        """The elements of w."""
        return 8 // BITS.get(self.packed, 8)

    def _depth(self, x: Any) -> int:
        return int(x.shape[1]) * (self._in_byte if x.dtype == "uint8" else 1)

    def infer(self, *specs: Any) -> Sequence[TensorSpec]:
        x, w, w_scale, x_scale, bias, ends = _all_six(specs)
        self._require_types(x, w, is_scaled=bool(w_scale or x_scale or bias))
        depth = self._depth(x) if len(x.shape) == 2 else 0
        if depth % (multiple := MX_BLOCK if self._is_mx else self._in_byte):
            raise ArgumentError(
                f"the sum has {depth} elements, but {self.packed} needs a multiple of {multiple}"
            )
        n = self._columns(x, w, ends, depth // self._in_byte)
        rows, each = x.shape[0], (*w.shape[:-2], n)
        if self._is_mx:
            _require_scales("w_scale", w_scale, (*each, depth // MX_BLOCK))
            _require_scales("x_scale", x_scale, (rows, depth // MX_BLOCK))
        else:
            _require_numbers("w_scale", w_scale, each)
            _require_numbers("x_scale", x_scale, (rows,))
        _require_numbers("bias", bias, each)
        return [TensorSpec((rows, n), self.dtype)]

    def _require_types(self, x: TensorSpec, w: TensorSpec, is_scaled: bool) -> None:
        narrow = ("int8", *(name for name, size in FLOATS.items() if size == 1))
        if w.dtype not in (wanted := ("uint8",) if self.packed else narrow):
            raise ArgumentError(f"w is {w.dtype}, but must be {' or '.join(wanted)}")
        if x.dtype not in (allowed := (w.dtype,) if self._is_mx else (w.dtype, *WIDE_FLOATS)):
            wants = "uint8, as MxQuant gives" if self._is_mx else f"one of {', '.join(allowed)}"
            raise ArgumentError(f"x is {x.dtype}, but must be {wants}")
        is_whole = x.dtype == w.dtype and (self.packed or w.dtype) in ("int8", "int4")
        if self.dtype == "int32" and (is_scaled or not is_whole):
            raise ArgumentError(
                "dtype is int32, which needs integer operands, and no scale or bias"
            )

    def gradient(self, call: Call) -> Sequence[Value | None]:
        raise ArgumentError("a quantised matmul has no gradient; capture with backward=False")

    def kernel(self, core: TileCore, *tensors: Any, m: int, n: int, k: int) -> None:
        x, w, w_scale, x_scale, bias, _, y = tensors
        for group, rows, cols in self._each_tile(core, x, y, m, n):
            operands = x[rows], w[group, cols] if self.transpose_b else w[group, :, cols]
            by_column, by_row, start = w_scale, x_scale, _of(bias, group, cols)
            if self._is_mx:
                total = self._sum(core, *operands, k, (x_scale[rows], w_scale[group, cols]))
                by_column = by_row = None
            else:
                total = self._sum(core, *operands, k)
            _store_scaled(
                core, y[rows, cols], total, _of(by_column, group, cols), _of(by_row, rows), start
            )

    def _sum(self, core: TileCore, x: Slice, w: Slice, k: int, scales: Sequence[Slice] = ()) -> Any:
        total, loaded = None, list[Expr]()
        in_x = self._depth(x) // x.shape[1]  # elements in each of its own
        options: dict[str, Any] = {"transpose_b": self.transpose_b}
        for a, part, run in parts_of(core, x, k // in_x, _PARTS_PER_SCALES if scales else 1):
            stored = _divided(part, self._in_byte // in_x)
            b = core.load(w[:, stored] if self.transpose_b else w[stored], buffers=2)
            if x.dtype in WIDE_FLOATS:
                b = core.unpack(b, self.packed or w.dtype).to(x.dtype)
                options["hf32"] = self.cube_math_type == "use_hf32"
            else:
                options["packed"] = self.packed
            first, stop = (int(at - run.start) * in_x // MX_BLOCK for at in (part.start, part.stop))
            if not first:
                loaded = [core.load(own[:, _divided(run, MX_BLOCK // in_x)]) for own in scales]
            total = core.matmul(a, b, total, scales=[s[:, first:stop] for s in loaded], **options)
        return total

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor]:
        given = [x and library.plain(lowering, x) for x in _all_six(tensors)]
        (spec,) = self.infer(*(tensor and tensor.spec for tensor in given))
        x, w, *numbers, ends = given
        numbers = [tensor and library.dense(lowering, tensor) for tensor in numbers]
        if x.is_empty or w.is_empty:
            zeros = library.fill(lowering, spec)
            return [library.add_bias(lowering, zeros, numbers[2], -1) if numbers[2] else zeros]
        if not ends and self._splits_rows(lowering.chip, x, w):
            return self._by_terms(lowering, x, w, numbers)
        math = "keep_dtype"
        if x.dtype in WIDE_FLOATS:
            (x,), math = self._in_cube_type(lowering, x)
        elif (kind := self.packed or x.dtype) not in (have := cube_types(lowering.chip)):
            name = lowering.chip.name
            raise ArgumentError(f"the cube of {name} takes {', '.join(have)}, not {kind}")
        w, transposed = self._stored(lowering, library.in_rows(lowering, w) if self.packed else w)
        (rows, n), y = spec.shape, lowering.new(spec)
        shapes = (w.shape[0], n, *[-1] * self._is_mx), (rows, -1), (w.shape[0], n)
        inputs = {"x": library.in_rows(lowering, x), "w": w}
        for name, tensor, shape in zip(self.optional, numbers, shapes, strict=False):
            inputs[name] = tensor and _shaped(tensor, shape)
        inputs["ends"] = ends and library.dense(lowering, ends)
        op = self._with_nominal(rows, ends, transpose_b=transposed, cube_math_type=math)
        op._launch(lowering, inputs, {"y": y})
        return [y]

    def _splits_rows(self, chip: Chip, x: Tensor, w: Tensor) -> bool:
        kind, (rows, depth) = self.packed or w.dtype, x.shape
        if x.dtype not in ("float16", "bfloat16") or kind not in TERMS or depth > MOST_DEPTH:
            return False
        if self.dtype == "float32" or chip.has("ub_to_l1") and chip.has("fixpipe"):
            return False  # the result shows the difference; or widened weights need not pass GM
        return kind in cube_types(chip) and rows * TERMS[kind].count <= MOST_ROWS

    def _by_terms(
        self, lowering: Lowering, x: Tensor, w: Tensor, numbers: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        terms, rows, name = TERMS[self.packed or w.dtype], x.shape[0], "Weight" + self.label
        split, unit = evaluate(lowering, name, terms.split(read(x)))
        split = library.dense(lowering, split)
        if self.packed:
            (packed,) = PackInt4()._lower(lowering, split)
            split = packed or split
        stacked = TensorSpec((terms.count * rows, split.shape[-1]), w.dtype)
        op = replace(self, dtype="int32", useful=1 / terms.count)
        (sums,) = op._lower(lowering, Tensor(split.name, stacked), w)
        y = terms.joined(read(sums.view((terms.count, rows, sums.shape[1]))), read(unit))
        shapes = (1, -1), (-1, 1), (1, -1)
        w_scale, x_scale, bias = (
            None
            if own is None
            else read(own).reshape([prod(own.shape) if n < 0 else n for n in shape])
            for own, shape in zip(numbers, shapes, strict=True)
        )
        for scale in (own for own in (w_scale, x_scale) if own is not None):
            y = y * scale
        return evaluate(lowering, name, [Cast(self.dtype).compute(y if bias is None else y + bias)])


def _all_six(inputs: Sequence[Any]) -> list[Any]:
    return [*inputs, *[None] * 4][:6]


def _divided(part: slice, by: int) -> slice:
    first = divided(part.start, by)
    return slice(first, first + int(part.stop - part.start) // by)


def _shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    size = prod(tensor.shape)
    sizes = [size // prod(shape[:-1]) if n == -1 else n for n in shape]
    return tensor.view(sizes if size > 1 else [1] * len(shape))


def _of(numbers: Slice | None, *place: Any) -> Slice | None:
    """A tile's own scales or biases. One number serves all."""
    return numbers[place] if numbers is not None and numbers.size > 1 else numbers


def _store_scaled(
    core: TileCore, target: Slice, total: Expr, by_column: Any, by_row: Any, bias: Any
) -> None:
    is_as_summed = total.is_float == (target.dtype != "int32")
    if is_as_summed and by_column is None and by_row is None and bias is None:
        store_product(core, target, total)
        return
    scale, start = (None if own is None else core.load(own) for own in (by_column, bias))
    for strip in strips_of(core, target):
        values = total[strip].to("float32")
        values = values if scale is None else values * scale
        values = (
            values
            if by_row is None
            else values * core.load(by_row[strip] if by_row.size > 1 else by_row)
        )
        values = values if start is None else values + start
        core.store(target[strip], Cast(target.dtype).compute(values))


def _require_numbers(name: str, spec: TensorSpec | None, shape: Sequence[int]) -> None:
    if spec and (spec.dtype not in WIDE_FLOATS or prod(spec.shape) not in (1, prod(shape))):
        raise ArgumentError(
            f"{name} is {spec.dtype} {spec.shape}, but must be one float, or {tuple(shape)} of them"
        )


def _require_scales(name: str, spec: TensorSpec | None, shape: Sequence[int]) -> None:
    if not spec or (spec.dtype, spec.shape) != ("uint8", tuple(shape)):
        found = f"{spec.dtype} {spec.shape}" if spec else "missing"
        raise ArgumentError(f"{name} is {found}, but an MX type needs uint8 {tuple(shape)}")
