"""The vector kernels as steps on tensors. A step with nothing to do launches nothing."""

from collections.abc import Callable, Sequence
from math import prod

from npusim.isa.dtypes import SIZES
from npusim.isa.program import Code
from npusim.isa.spec import ACTIVATION_FORMATS, BLOCK, TensorSpec, from_logical

from .graph import Graph, Tensor
from .loops import DoesNotFit
from .strides import dense_strides
from .vector import boxes
from .vector.cast import blocked_cast, flat_cast
from .vector.dilation import dilation
from .vector.reduce import reduce_sum
from .vector.relayout import relayout


def move(
    graph: Graph,
    name: str,
    src: Tensor,
    spec: TensorSpec,
    plan: Callable[[], tuple[boxes.Box, ...]],
) -> Tensor:
    dst = graph.new(spec)
    if not dst.is_empty:
        graph.launch(relayout(name, graph.chip, spec.dtype, plan()), src=src, dst=dst)
    return dst


def gather(
    graph: Graph,
    name: str,
    src: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> Tensor:
    """A dense tensor from a strided reading of a plain one."""
    spec = TensorSpec(tuple(shape), src.dtype)
    return move(
        graph, name, src, spec, lambda: boxes.strided(shape, strides, spec.itemsize, offset)
    )


def fresh(graph: Graph, name: str, tensor: Tensor, source: Tensor) -> Tensor:
    """`tensor`, copied if it is still `source`: an output is never an input."""
    if tensor.name != source.name:
        return tensor
    size = tensor.spec.itemsize
    return move(
        graph,
        name,
        tensor,
        tensor.spec,
        lambda: boxes.strided([tensor.spec.nbytes // size], [size], size),
    )


def fill(graph: Graph, spec: TensorSpec, value: float = 0.0) -> Tensor:
    dst = graph.new(spec)
    write_constant(graph, "Fill", dst, value)
    return dst


def write_constant(graph: Graph, name: str, dst: Tensor, value: float = 0.0) -> None:
    if not dst.is_empty:
        size = dst.spec.itemsize
        whole = (boxes.Box(0, None, ((dst.spec.nbytes // size, size, 0),)),)
        graph.launch(relayout(name, graph.chip, dst.dtype, whole, repr(value)), dst=dst)


def to_format(
    graph: Graph,
    src: Tensor,
    format: str | None,
    groups: int = 1,
    name: str = "TransData",
    c0: int | None = None,
) -> Tensor:
    """In `format`, where None is plain and channels first. C0 defaults to the type's own."""
    spec = from_logical(src.shape, src.dtype, format, groups, c0)
    if spec == src.spec or _is_dense(spec) and _is_dense(src.spec):
        return Tensor(src.name, spec)
    if spec.is_fractal and src.spec.is_fractal:
        src = to_format(graph, src, None)
    return move(graph, name, src, spec, lambda: boxes.between(src.spec, spec))


def _is_dense(spec: TensorSpec) -> bool:
    return spec.format in ("ND", "NCL", "NCHW", "NCDHW")


def plain(graph: Graph, src: Tensor) -> Tensor:
    """In any plain format."""
    return to_format(graph, src, None) if src.spec.is_fractal else src


def channels_first(graph: Graph, src: Tensor) -> Tensor:
    return to_format(graph, src, None, name="TransData" if src.spec.is_fractal else "Transpose")


def like(graph: Graph, src: Tensor, model: TensorSpec) -> Tensor:
    """In the format of `model`, then in its type."""
    if src.spec.format == model.format and src.spec.groups == model.groups:
        src = cast(graph, src, model.dtype)
        if src.spec.c0 == model.c0:
            return src
    name = "TransData" if src.spec.is_fractal or model.is_fractal else "Transpose"
    c0 = model.c0 if src.dtype == model.dtype else None
    return cast(graph, to_format(graph, src, model.format, model.groups, name, c0), model.dtype)


def cast(graph: Graph, src: Tensor, dtype: str) -> Tensor:
    old = src.spec
    if dtype == old.dtype:
        return src
    spec = TensorSpec(old.shape, dtype, old.format, groups=old.groups)
    reblocks = old.is_fractal and old.c0 != spec.c0
    if reblocks and (
        old.c0 * old.itemsize != BLOCK or old.groups > 1 or old.format == "FRACTAL_Z_C04"
    ):
        return to_format(graph, cast(graph, plain(graph, src), dtype), old.format, old.groups)
    dst = graph.new(spec)
    if dst.is_empty:
        return dst
    if reblocks:
        code = blocked_cast(graph.chip, old.dtype, dtype, *_around_channels(old))
    else:
        code = flat_cast(graph.chip, old.dtype, dtype, old.nbytes // SIZES[old.dtype])
    graph.launch(code, src=src, dst=dst)
    return dst


def _around_channels(spec: TensorSpec) -> tuple[int, int, int]:
    """A fractal tensor as [outer][channel blocks][inner][C0]: outer, channels and inner."""
    shape, storage = spec.shape, spec.storage_shape
    if spec.format == "FRACTAL_NZ":
        return prod(shape[:-2]), shape[-1], prod(storage[-3:-1])
    if spec.format in ACTIVATION_FORMATS.values():
        return prod(storage[:-4]), shape[1], prod(shape[-2:])
    return prod(shape[2:-2]), shape[1], prod(shape[-2:]) * prod(storage[1:3])


def transpose(graph: Graph, src: Tensor, perm: Sequence[int]) -> Tensor:
    shape, strides = src.spec.shape, dense_strides(src.spec.shape, src.spec.itemsize)
    return gather(graph, "Transpose", src, [shape[a] for a in perm], [strides[a] for a in perm])


def tile(graph: Graph, src: Tensor, reps: Sequence[int]) -> Tensor:
    shape, size = src.spec.shape, src.spec.itemsize
    counts = [n for pair in zip(reps, shape, strict=True) for n in pair]
    strides = [n for stride in dense_strides(shape, size) for n in (0, stride)]
    spec = TensorSpec([r * n for r, n in zip(reps, shape, strict=True)], src.dtype)
    return move(graph, "Tile", src, spec, lambda: boxes.strided(counts, strides, size))


def sum_over(graph: Graph, src: Tensor, axes: Sequence[int]) -> Tensor:
    """`axes` count through `spec.shape`. The result is plain."""
    spec = TensorSpec([n for a, n in enumerate(src.spec.shape) if a not in axes], src.dtype)
    if src.is_empty:
        return fill(graph, spec)
    rank = len(src.spec.shape)
    if src.spec.format in ACTIVATION_FORMATS.values() and set(axes) == set(range(rank)) - {1}:
        axes = [axis for axis in range(rank) if axis != rank - 3]  # all but C1 and C0
    else:
        src = plain(graph, src)
    dst = graph.new(spec)
    code = reduce_sum(
        graph.chip, src.dtype, src.spec.storage_shape, tuple(sorted(axes)), prod(spec.shape)
    )
    graph.launch(code, src=src, dst=dst)
    return dst


def plane_kernel(graph: Graph, model: Tensor, make: Callable[[str], Code]) -> tuple[str, Code]:
    """The format in which a kernel on planes runs for this input, and `make(format)`."""
    if graph.has("plain_layouts") and not model.spec.is_fractal:
        try:
            return model.spec.format, make(model.spec.format)
        except DoesNotFit:  # turning channels in UB takes room that a tiny one lacks
            pass
    format = ACTIVATION_FORMATS[len(model.shape)]
    return format, make(format)


def dilate(
    graph: Graph, src: Tensor, spacing: Sequence[int], before: Sequence[int], sizes: Sequence[int]
) -> Tensor:
    """Pixel i goes to i * spacing + before in an image of `sizes`. The format may change."""
    shape = (*src.shape[:2], *sizes)
    if src.is_empty or not prod(sizes):
        return fill(graph, from_logical(shape, src.dtype, src.spec.format))

    def make(format: str) -> Code:
        specs = from_logical(src.shape, src.dtype, format), from_logical(shape, src.dtype, format)
        return dilation(graph.chip, *specs, tuple(spacing), tuple(before))

    format, code = plane_kernel(graph, src, make)
    src, dst = to_format(graph, src, format), graph.new(from_logical(shape, src.dtype, format))
    graph.launch(code, src=src, dst=dst)
    return dst
