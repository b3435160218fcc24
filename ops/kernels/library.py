"""The vector kernels as functions on tensors. One with nothing to do launches nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap
from math import prod

from npusim.isa.code import Code
from npusim.isa.spec import ACTIVATION_FORMATS, TensorSpec, from_logical, round_up

from .compiler import joining
from .compiler.access import Access, Axis, access, has_strides
from .compiler.copying import Copy, launch_copies, launch_fill
from .compiler.dilation import launch_dilation
from .compiler.expr import Expr
from .compiler.formats import convert
from .compiler.partition import Target, can_pad, evaluate, read, write
from .compiler.sections import join_in_sequence
from .loops import DoesNotFit
from .lowering import Lowering
from .strides import dense_strides
from .tensor import Tensor
from .vector.cast_blocks import cast_blocks, pairs_blocks


def gather(
    lowering: Lowering,
    name: str,
    src: Tensor,
    spec: TensorSpec,
    axes: Iterable[tuple[int, int]],
    offset: int = 0,
) -> Tensor:
    """A tensor of `spec`, from a reading of src along axes of (size, stride in elements)."""
    dst, source = (
        lowering.new(spec),
        Access(src.name, src.dtype, tuple(starmap(Axis, axes)), offset),
    )
    if not dst.is_empty:
        dense = map(Axis, source.shape, dense_strides(source.shape, 1))
        target = Access(dst.name, dst.dtype, tuple(dense))
        launch_copies(lowering, name, dst, [Copy(target, source)])
    return dst


def fresh(lowering: Lowering, name: str, tensor: Tensor, source: Tensor) -> Tensor:
    """`tensor`, copied if it is still `source`: an output is never an input."""
    if tensor.name != source.name:
        return tensor
    return gather(lowering, name, tensor, tensor.spec, [(prod(tensor.spec.storage_shape), 1)])


def fill(lowering: Lowering, spec: TensorSpec, value: float = 0.0) -> Tensor:
    dst = lowering.new(spec)
    write_constant(lowering, "Fill", dst, value)
    return dst


def write_constant(lowering: Lowering, name: str, dst: Tensor, value: float = 0.0) -> None:
    if not dst.is_empty:
        launch_fill(lowering, name, dst, value)


def to_format(
    lowering: Lowering,
    src: Tensor,
    format: str | None,
    groups: int = 1,
    name: str = "TransData",
    c0: int | None = None,
) -> Tensor:
    """In `format`, where None is plain and channels first. C0 defaults to the type's own."""
    spec, src = from_logical(src.shape, src.dtype, format, groups, c0), dense(lowering, src)
    if spec == src.spec or _is_dense(spec) and _is_dense(src.spec):
        return Tensor(src.name, spec)
    if (src, spec) in lowering.converted:
        return lowering.converted[src, spec]
    source = to_format(lowering, src, None) if spec.is_fractal and src.spec.is_fractal else src

    def launch(
        lowering: Lowering, between: Callable[[Lowering, str, Tensor], Tensor] | None
    ) -> Tensor:
        if between is None:
            return _convert(lowering, name, source, spec)
        first = len(lowering.kernels)
        moved = _convert(lowering, name, between(lowering, name, source), spec)
        join_in_sequence(lowering, first)
        return moved

    ways = [
        None,
        *[_as_planes] * _has_ragged_pixels(source.spec, spec),
        *[_with_padding] * _has_ragged_rows(source.spec, spec),
    ]
    return lowering.remember(src, launch(lowering, lowering.fastest(ways, launch)))


def _as_planes(lowering: Lowering, name: str, src: Tensor) -> Tensor:
    return _convert(lowering, name, src, TensorSpec(src.shape, src.dtype))


def _with_padding(lowering: Lowering, name: str, src: Tensor) -> Tensor:
    """A plain view, whose rows still have the fractals' padding between them."""
    *rows, columns = src.shape
    shape = (*rows, round_up(columns, src.spec.c0))
    whole = src._replace(spec=TensorSpec(shape, src.dtype, "FRACTAL_NZ", c0=src.spec.c0))
    return _convert(lowering, name, whole, TensorSpec(shape, src.dtype)).sliced(
        len(rows), range(columns)
    )


def _has_ragged_rows(src: TensorSpec, dst: TensorSpec) -> bool:
    """Short rows that end inside a fractal are each a ragged burst. Plain ones can be packed."""
    is_short = src.format == "FRACTAL_NZ" and src.shape[-1] < 16 * src.c0
    return bool(is_short and _is_dense(dst) and src.nbytes and src.shape[-1] % src.c0)


def _convert(lowering: Lowering, name: str, src: Tensor, spec: TensorSpec) -> Tensor:
    dst = lowering.new(spec)
    if not dst.is_empty:
        convert(lowering, name, src, dst)
    return dst


def _has_ragged_pixels(src: TensorSpec, dst: TensorSpec) -> bool:
    """Channels last, a ragged block of channels is a short burst a pixel. In planes it is whole."""
    if {src.format, dst.format} not in ({"NHWC", "NC1HWC0"}, {"NDHWC", "NDC1HWC0"}):
        return False
    fractal = dst if dst.is_fractal else src
    return bool(fractal.nbytes and fractal.shape[1] % fractal.c0)


def _is_dense(spec: TensorSpec) -> bool:
    return spec.format in ("ND", "NCL", "NCHW", "NCDHW")


def plain(lowering: Lowering, src: Tensor) -> Tensor:
    """In any plain format."""
    return to_format(lowering, src, None) if src.spec.is_fractal else src


def channels_first(lowering: Lowering, src: Tensor) -> Tensor:
    return to_format(lowering, src, None, name="TransData" if src.spec.is_fractal else "Transpose")


def converted_like(lowering: Lowering, src: Tensor, model: TensorSpec) -> Tensor:
    """In the format of `model`, then in its type."""
    if src.spec.format == model.format and src.spec.groups == model.groups:
        src = cast(lowering, src, model.dtype)
        if src.spec.c0 == model.c0:
            return src
    name = "TransData" if src.spec.is_fractal or model.is_fractal else "Transpose"
    c0 = model.c0 if src.dtype == model.dtype else None
    return cast(
        lowering, to_format(lowering, src, model.format, model.groups, name, c0), model.dtype
    )


def result(lowering: Lowering, src: Tensor, model: TensorSpec) -> Tensor:
    """What a cube or pooling op gives: like the model, but for what the network can spare."""
    if lowering.fuse and src.dtype == "float32":
        c0 = model.c0 if model.is_fractal else None
        model = TensorSpec(model.shape, "float32", model.format, groups=model.groups, c0=c0)
    if lowering.fractal and src.spec.format in (*ACTIVATION_FORMATS.values(), "FRACTAL_NZ"):
        return cast(lowering, src, model.dtype)
    return converted_like(lowering, src, model)


def cast(
    lowering: Lowering, src: Tensor, dtype: str, convert: Callable[[Expr], Expr] | None = None
) -> Tensor:
    """By the hardware's own conversion, unless `convert` gives another."""
    old = src.spec
    if dtype == old.dtype:
        return src
    convert = convert or partial(Expr.to, dtype=dtype)
    if src.strides is not None:
        return evaluate(lowering, "Cast", [convert(read(src))])[0]
    spec = TensorSpec(old.shape, dtype, old.format, groups=old.groups)
    if not old.is_fractal or old.c0 == spec.c0:  # the padding is zero in any type
        dst, flat = lowering.new(spec), (prod(spec.storage_shape),)
        write(lowering, "Cast", convert(read(src.view(flat))), Target(dst.view(flat)))
        return dst
    if has_strides(old) and can_pad(access(src)):
        dst = lowering.new(spec)
        with suppress(DoesNotFit):
            if pairs_blocks(old, spec):
                lowering.launch(cast_blocks(lowering.chip, old, spec), x=src, y=dst)
            else:
                write(lowering, "Cast", convert(read(src)), Target(dst))
            return dst
    converted = cast(lowering, plain(lowering, src), dtype, convert)
    return to_format(lowering, converted, old.format, old.groups)


def dense(lowering: Lowering, src: Tensor) -> Tensor:
    """A view as a tensor of its own."""
    if src.strides is None:
        return src
    if (src, src.spec) not in lowering.converted:
        result = lowering.new(src.spec)
        joining.copy(lowering, "Contiguous", src, result)
        return lowering.remember(src, result)
    return lowering.converted[src, src.spec]


def in_rows(lowering: Lowering, tensor: Tensor) -> Tensor:
    """With the elements of each row adjacent."""
    adjacent = tensor.steps[-1] == 1 or tensor.shape[-1] == 1
    return tensor if adjacent else dense(lowering, tensor)


def add_bias(lowering: Lowering, src: Tensor, bias: Tensor, axis: int) -> Tensor:
    """For a bias that the cube kernel cannot take."""
    values = read(plain(lowering, src).logical())
    row = read(bias).reshape((*bias.shape, *[1] * (values.rank - 1 - axis % values.rank)))
    total = lowering.new(TensorSpec(values.shape, src.dtype))
    write(lowering, "BiasAdd", (values + row).to(src.dtype), Target(total))
    return total


def transpose(lowering: Lowering, src: Tensor, perm: Sequence[int]) -> Tensor:
    view = src.permuted(perm)
    axes = zip(view.spec.shape, view.steps, strict=True)
    return gather(lowering, "Transpose", src, view.spec, axes, view.offset)


def tile(lowering: Lowering, src: Tensor, reps: Sequence[int]) -> Tensor:
    shape = src.spec.shape
    pairs = zip(reps, shape, src.steps, strict=True)
    axes = [axis for times, size, step in pairs for axis in ((times, 0), (size, step))]
    spec = TensorSpec([r * n for r, n in zip(reps, shape, strict=True)], src.dtype)
    return gather(lowering, "Tile", src, spec, axes, src.offset)


def sum_over(lowering: Lowering, src: Tensor, axes: Sequence[int]) -> Tensor:
    """`axes` count through `spec.shape`. The result is plain."""
    spec = TensorSpec([n for a, n in enumerate(src.spec.shape) if a not in axes], src.dtype)
    if src.is_empty:
        return fill(lowering, spec)
    sums, dst = read(src).sum(axes).to(src.dtype), lowering.new(spec)
    write(lowering, "ReduceSum", sums.reshape(spec.shape), Target(dst))
    return dst


def plane_kernel(
    lowering: Lowering, model: Tensor, make: Callable[[str], Code]
) -> tuple[str, Code]:
    """The format in which a kernel on planes runs for this input, and `make(format)`."""
    if lowering.has("plain_layouts") and not model.spec.is_fractal:
        try:
            return model.spec.format, make(model.spec.format)
        except DoesNotFit:  # transposing channels in UB takes room that a tiny one lacks
            pass
    format = ACTIVATION_FORMATS[len(model.shape)]
    return format, make(format)


def dilate(
    lowering: Lowering,
    src: Tensor,
    spacing: Sequence[int],
    before: Sequence[int],
    sizes: Sequence[int],
) -> Tensor:
    """Pixel i goes to i * spacing + before in an image of `sizes`. The format may change."""
    shape = (*src.shape[:2], *sizes)
    if src.is_empty or not prod(sizes):
        return fill(lowering, from_logical(shape, src.dtype, src.spec.format))

    keeps = lowering.has("plain_layouts") and not src.spec.is_fractal
    format = src.spec.format if keeps else ACTIVATION_FORMATS[len(shape)]
    src = to_format(lowering, src, format)
    dst = lowering.new(from_logical(shape, src.dtype, format))
    launch_dilation(lowering, src, dst, spacing, before)
    return dst
