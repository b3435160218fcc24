"""Matmuls on quantised operands or by groups of rows, and the kernel that quantises for them."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import FLOATS
from npusim.isa.packing import BITS, MX_BLOCK, MX_EXPONENTS
from npusim.isa.spec import TensorSpec
from npusim.ops.kernels.compiler.partition import evaluate
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.matmul import multiply

from .launch import Stored
from .routing import busy_groups, routed_rows
from .site import Rule, Site, by_name

_MOST_PADDING = 64  # of a side in FRACTAL_NZ
_INT4_IN_INT32 = 8


class Places(NamedTuple):
    """Of a matmul's optional inputs. It may have its weights' scale in either of two."""

    w_scale: Sequence[int]
    x_scale: Sequence[int] = ()
    bias: Sequence[int] = ()
    offset: Sequence[int] = ()


class Product(NamedTuple):
    """[rows, k] by a [k, n] matrix for each group."""

    rows: int
    k: int
    n: int
    groups: int
    is_transposed: bool


def _given(site: Site, places: Sequence[int]) -> Stored | None:
    found = (t for place in places for t in site.inputs[place : place + 1])
    return next((t for t in found if t.is_recorded), None)


def weight_shape(w: Stored) -> tuple[int, ...]:
    """As matrices, with the padding of FRACTAL_NZ."""
    if w.format != "FRACTAL_NZ" or len(w.shape) < 4:
        return w.shape
    *batch, n1, m1, m0, c0 = w.shape
    return *batch, m1 * m0, n1 * c0


def _per_element(tensor: Stored) -> int:
    """PyTorch hands int4 over packed in int32."""
    return _INT4_IN_INT32 if tensor.dtype.endswith("INT32") else 1


def _product(site: Site) -> Product:
    x, w, y = *site.inputs[:2], site.outputs[0]
    *batch, height, width = weight_shape(w)
    sides, n = (height, width * _per_element(w)), y.shape[-1]
    rows = y.size // n
    k = weight_shape(x)[-1] * _per_element(x) if x.is_fractal else x.size * _per_element(x) // rows
    spare = _MOST_PADDING if w.is_fractal else 1
    fits = [
        is_transposed
        for is_transposed, wanted in ((False, (k, n)), (True, (n, k)))
        if all(0 <= side - own < spare for side, own in zip(sides, wanted, strict=True))
    ]
    if not fits or y.is_fractal:
        raise ArgumentError(f"x {x.shape} and w {w.shape} do not multiply to a plain {y.shape}")
    is_transposed = fits[0]
    site.notes.append("b transposed" if is_transposed else "neither transposed")
    site.notes += ["FRACTAL_NZ is read as plain"] * w.is_fractal
    return Product(rows, k, n, prod(batch), is_transposed)


def _packing(site: Site, scale: Stored | None) -> str:
    w = site.inputs[1]
    if scale and "E8M0" in scale.dtype:
        return "mxfp4" if "FLOAT4" in w.dtype else "mxfp8"
    return "int4" if w.dtype.endswith(("INT4", "INT32")) else ""


def _new(site: Site, dtype: str, *shape: int) -> Tensor:
    return site.lowering.new(TensorSpec(shape, dtype))


def _operands(site: Site, p: Product, packed: str = "") -> tuple[Tensor, Tensor]:
    """Packed weights have their sum along the rows, whichever way the profile has them."""
    x, w = site.inputs[:2]
    if not packed:
        sides = (p.n, p.k) if p.is_transposed else (p.k, p.n)
        return _new(site, x.type, p.rows, p.k), _new(site, w.type, p.groups, *sides)
    nbytes = p.k * BITS[packed] // 8
    is_packed = packed in MX_EXPONENTS or x.dtype.endswith(("INT4", "INT32"))
    left = _new(site, "uint8", p.rows, nbytes) if is_packed else _new(site, x.type, p.rows, p.k)
    return left, _new(site, "uint8", p.groups, p.n, nbytes)


def _matrix(w: Tensor) -> Tensor:
    return w.view(w.shape[1:])


def _quantised(site: Site, places: Places, p: Product) -> None:
    w_scale, x_scale, bias, offset = (_given(site, own) for own in places)
    packed, dtype = _packing(site, w_scale), site.outputs[0].type
    x, w = _operands(site, p, packed)
    site.notes += ["its offsets are left out"] * bool(offset)
    is_plain = x.dtype == w.dtype == "int8" and p.groups == 1 and not x_scale
    if is_plain and dtype in ("float16", "int8", "int32") and site.lowering.has("fixpipe"):
        site.notes += ["scaled by fixpipe"] * (dtype != "int32")
        multiply(site.lowering, x, _matrix(w), (False, p.is_transposed), "int8", dtype)
        return
    each = (p.groups, p.n) if p.groups > 1 else (p.n,)
    if packed in MX_EXPONENTS:
        blocks = p.k // MX_BLOCK
        scales = [_new(site, "uint8", *shape, blocks) for shape in (each, (p.rows,))]
    else:
        if w_scale and len(w_scale.shape) > len(each) and w_scale.shape[len(each) - 1] > 1:
            site.notes.append("scales for blocks are taken as one for each column")
        scales = [_numbers(site, w_scale, each), _numbers(site, x_scale, (p.rows,))]  # type: ignore[list-item]
    numbers = [None] * 3 if dtype == "int32" else [*scales, _numbers(site, bias, each)]
    op = ops.QuantMatMul(
        transpose_b=p.is_transposed or bool(packed),
        dtype=dtype,
        packed=packed,
        cube_math_type=site.math_type,
    )
    if p.groups > 1:
        op._lower(site.lowering, x, w, *numbers, _new(site, "int32", p.groups))
    else:
        op._lower(site.lowering, x, _matrix(w), *numbers)


def _numbers(site: Site, given: Stored | None, shape: Sequence[int]) -> Tensor | None:
    """Scales for fixpipe are recorded as uint64, and a bias may be int32: both count as float32."""
    if given is None:
        return None
    dtype = given.type if given.type in FLOATS else "float32"
    return _new(site, dtype, *(shape if given.size > 1 else (1,)))


def _matmul(places: Places, site: Site) -> None:
    _quantised(site, places, _product(site))


def _grouped(site: Site) -> None:
    """Empty groups and unused rows cost nothing, so they are left out."""
    if len(site.outputs[0].shape) == 3:
        _weight_gradient(site)
        return
    if len(site.outputs) > 1 or len(weight_shape(site.inputs[1])) != 3:
        raise ArgumentError("it has a list of tensors, but we need one x and one w of three axes")
    whole = _product(site)
    rows = routed_rows(whole.rows, whole.groups, site.launch.routing)
    p = whole._replace(rows=rows, groups=busy_groups(rows, whole.groups))
    site.notes.append(
        f"group sizes are not recorded: {rows:,} of {whole.rows:,} rows"
        + ", going by the router," * (rows < whole.rows)
        + f" taken to be spread over {p.groups} of {whole.groups} groups"
    )
    if not site.inputs[1].dtype.endswith(("FLOAT", "FLOAT16", "BF16")):
        _quantised(site, Places(w_scale=(3, 5), x_scale=(8,), bias=(2,), offset=(4, 6)), p)
        return
    site.notes += ["its bias is left out"] * bool(_given(site, (2,)))
    op = ops.GroupedMatMul(p.is_transposed, cube_math_type=site.math_type)
    op._lower(site.lowering, *_operands(site, p), _new(site, "int32", p.groups))


def _weight_gradient(site: Site) -> None:
    """The groups divide the sum, and each gives a matrix."""
    x, (groups, k, n) = site.inputs[0], site.outputs[0].shape
    rows = x.size // k
    if site.inputs[1].size != rows * n:
        raise ArgumentError("its shapes do not multiply")
    site.notes.append(f"group sizes are not recorded: {groups} equal groups along the sum")
    operands = (_new(site, x.type, rows, width) for width in (k, n))
    op = ops.GroupedOuter(cube_math_type=site.math_type)
    op._lower(site.lowering, *operands, _new(site, "int32", groups))


def _dynamic_quant(site: Site) -> None:
    """A second input smooths the columns."""
    x = site.rows(0)
    if smooth := _given(site, (1,)):
        x = x * site.x(smooth, (x.shape[1],))
    evaluate(site.lowering, site.launch.type, ops.DynamicQuant(site.outputs[0].type).compute(x))


_V3 = Places(w_scale=(2,), offset=(3,), bias=(4,), x_scale=(5,))
_V4 = Places(bias=(2,), x_scale=(3,), w_scale=(4,), offset=(6, 7, 8))
ON_CUBE: dict[str, Rule] = by_name(
    {
        "quantbatchmatmul": partial(_matmul, Places(w_scale=(2,), bias=(3,))),
        "quantbatchmatmulv3": partial(_matmul, _V3),
        "quantbatchmatmulv4": partial(_matmul, _V4),
        "weightquantbatchmatmulv2": partial(_matmul, Places(w_scale=(2,), offset=(3,), bias=(6,))),
        "groupedmatmul": _grouped,
    }
)
RULES: dict[str, Rule] = ON_CUBE | {"dynamicquant": _dynamic_quant}
