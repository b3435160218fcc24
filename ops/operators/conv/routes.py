"""The routes of a convolution's backward, in the vendor's order of priority."""

from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple, get_args

from npusim.base import limits
from npusim.base.errors import ArgumentError
from npusim.isa.chip import Route as ChipRoute
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import TensorSpec
from npusim.ops.kernels import library
from npusim.ops.kernels.lowering import Offer
from npusim.ops.kernels.tensor import Tensor

from . import gradients as g
from .case import ConvCase

Rule = tuple[str, Callable[[ConvCase], bool]]  # what must hold, in words and as a test


class Method(NamedTuple):
    """How a route gets one gradient, and the inputs that it needs in cube layout or only cast."""

    build: Callable[[ConvCase, TensorSpec], Tensor]
    laid_out: tuple[str, ...] = ()
    cast: tuple[str, ...] = ()
    when: tuple[Rule, ...] = ()
    first: bool = False  # whether it runs before the other gradient


class Route(NamedTuple):
    name: str
    rules: tuple[Rule, ...]
    dx: Method | None = None
    dw: Method | None = None


# The vendor's tuning for single shapes, as (dy, x).
C04_SHAPES = (((1024, 1024, 14, 14), (1024, 3, 224, 224)),)
NO_PRE_DILATION = (((8, 1280, 64, 64), (8, 3, 896, 896), (14, 14), (14, 14)),)  # kernel, stride
ONE_IMAGE_BYTES = 128 * 2**20

_NOT_TRANSPOSED: Rule = "not transposed", lambda c: not c.transposed
_ONE_GROUP: Rule = "groups 1", lambda c: c.shape.groups == 1
_NO_DILATION: Rule = "no dilation", lambda c: max(c.shape.dilation) == 1
_NO_PADDING: Rule = "no padding", lambda c: not any(c.shape.before + c.shape.after)
_CHANNELS_FIRST: Rule = "plain channels-first inputs", lambda c: c.channels_first
_TWO_D: Rule = "1-D or 2-D", lambda c: c.shape.rank == 2
_NOT_BF16: Rule = "not bfloat16", lambda c: c.types.stored != "bfloat16"
_WHOLE: Rule = "kernel size = input size", lambda c: c.shape.kernel == c.shape.input
_NO_8_BITS: Rule = "no 8-bit input", lambda c: all(SIZES[t.dtype] > 1 for t in c.given.values())
_16_BITS_GIVEN: Rule = "16 bits before any cast", lambda c: SIZES[c.types.promoted] == 2
_WIDE_X: Rule = "x not 8-bit", lambda c: SIZES[_type_of_x(c)] > 1
_MATMULABLE = (_NOT_TRANSPOSED, _ONE_GROUP, _NO_PADDING, _NO_DILATION, _CHANNELS_FIRST)
_PATCHES: tuple[Rule, ...] = (
    ("stride = kernel", lambda c: c.shape.stride == c.shape.kernel),
    (
        "input = output x kernel",
        lambda c: c.shape.input == tuple(map(int.__mul__, c.shape.output, c.shape.kernel)),
    ),
)


def _type_of_x(case: ConvCase) -> str:
    """Some of the vendor's rules look at x's own type, before any cast. dx alone has no x."""
    return case.given["x"].dtype if "x" in case.given else case.types.promoted


def _one_image_fits(case: ConvCase) -> bool:
    co, ci, pixels = case.shape.filters, case.shape.channels, prod(case.shape.output)
    return (co * ci + ci * pixels + pixels * co) * SIZES[_type_of_x(case)] <= ONE_IMAGE_BYTES


def _spread_fits(case: ConvCase) -> bool:
    spread = TensorSpec(
        (*case.shape.y[:2], *case.shape.unstrided_output), case.types.stored, "NC1HWC0"
    )
    return 2 * spread.nbytes <= case.lowering.chip.hbm.size


_MATMUL_DX = Method(g.matmul_dx, cast=("dy", "w"))
_MATMUL_DW = Method(g.matmul_dw, cast=("dy", "x"))
_PATCHES_DW = Method(g.patches_dw, ("dy",), ("x",))
_EMPTY = Method(lambda case, model: library.fill(case.lowering, model))

ROUTES = (
    Route(
        "empty",
        (("dy, x or w has no elements", lambda c: any(t.is_empty for t in c.given.values())),),
        _EMPTY,
        _EMPTY,
    ),
    Route(
        "1d_as_matmul",
        (("1-D", lambda c: c.rank == 1), *_MATMULABLE, _NO_8_BITS, _WHOLE),
        _MATMUL_DX,
        _MATMUL_DW,
    ),
    Route("1d_as_2d", (("1-D", lambda c: c.rank == 1),)),
    Route("2d_as_3d", (_TWO_D,)),
    Route(
        "1x1_batch_1",
        (
            *_MATMULABLE,
            _WIDE_X,
            ("kernel and stride 1", lambda c: max(c.shape.kernel + c.shape.stride) == 1),
            ("batch 1", lambda c: c.shape.batch == 1),
            ("more than one pixel", lambda c: prod(c.shape.output) > 1),
            ("dy, x and w within 128 MiB", _one_image_fits),
        ),
        Method(g.one_image_dx, cast=("dy", "w")),
    ),
    Route("kernel_is_feature_map", (*_MATMULABLE, _NO_8_BITS, _WHOLE), _MATMUL_DX, _MATMUL_DW),
    Route(
        "stride_is_kernel",
        (
            *_MATMULABLE,
            _NO_8_BITS,
            *_PATCHES,
            (
                "stride_h > 2 or unlike stride_w",
                lambda c: c.shape.stride[-2:] not in ((1, 1), (2, 2)),
            ),
        ),
        Method(g.patches_dx, cast=("dy", "w")),
    ),
    Route(
        "patches_as_1x1",
        (
            *_MATMULABLE,
            _WIDE_X,
            *_PATCHES,
            ("stride_h and stride_w >= 8", lambda c: min(c.shape.stride[-2:]) >= 8),
        ),
        dw=_PATCHES_DW,
    ),
    Route(
        "c04",
        (
            _NOT_TRANSPOSED,
            _ONE_GROUP,
            _NO_DILATION,
            ("float16 or bfloat16", lambda c: c.types.stored in ("float16", "bfloat16")),
            (
                "dy 1024x1024x14x14 with x 1024x3x224x224",
                lambda c: (c.shape.y, c.shape.x) in C04_SHAPES,
            ),
            ("a chip with nd2nz", lambda c: c.lowering.has("nd2nz")),
        ),
        Method(g.c04_dx, ("dy",), ("w",)),
        _PATCHES_DW._replace(
            when=(*_PATCHES, _NO_PADDING, _CHANNELS_FIRST, _16_BITS_GIVEN), first=True
        ),
    ),
    Route(
        "pre_dilation",
        (
            _NOT_TRANSPOSED,
            _TWO_D,
            _NOT_BF16,
            ("a kernel side > 1", lambda c: max(c.shape.kernel) > 1),
            ("a stride > 2", lambda c: max(c.shape.stride) > 2),
            ("the spread dy within half the HBM", _spread_fits),
            (
                "not dy 8x1280x64x64 with x 8x3x896x896, a 14x14 kernel and stride 14",
                lambda c: (
                    (c.shape.y, c.shape.x, c.shape.kernel, c.shape.stride) not in NO_PRE_DILATION
                ),
            ),
        ),
        Method(g.pre_dilation_dx, ("dy", "w")),
    ),
    Route(
        "post_dilation",
        (
            _NOT_TRANSPOSED,
            _TWO_D,
            _NOT_BF16,
            ("a 1x1 kernel", lambda c: max(c.shape.kernel) == 1),
            ("a stride > 1", lambda c: max(c.shape.stride) > 1),
        ),
        Method(g.post_dilation_dx, ("dy", "w")),
    ),
    Route(
        "transposed",
        (("transposed", lambda c: c.transposed),),
        Method(g.transposed_dx, ("dy", "w")),
        Method(g.transposed_dw, ("dy", "x")),
    ),
    Route(
        "plain",
        (_NOT_TRANSPOSED,),
        Method(g.plain_dx, ("dy", "w")),
        Method(g.plain_dw, ("dy", "x")),
    ),
    Route(
        "composed",
        (_NOT_TRANSPOSED,),
        Method(g.composed_dx, ("dy",), ("w",)),
        Method(g.composed_dw, cast=("dy", "x")),
    ),
)
_BY_NAME = {route.name: route for route in ROUTES}


def _objection(case: ConvCase, route: Route) -> str | None:
    chip = case.lowering.chip
    if route.name in get_args(ChipRoute) and route.name not in chip.routes:
        return f"it is not among the routes of {chip.name} ({', '.join(chip.routes) or 'none'})"
    return next((f"it needs: {words}" for words, holds in route.rules if not holds(case)), None)


def _offers(case: ConvCase, route: Route, gradient: str) -> bool:
    way: Method | None = getattr(route, gradient)
    if way is None or _objection(case, route):
        return False
    return all(holds(case) for _, holds in way.when)


def _offer(case: ConvCase, gradient: str, special: bool) -> Offer:
    names = [route.name for route in ROUTES if _offers(case, route, gradient)]
    if names[0] == "empty":
        names = names[:1]
    usual = "transposed" if case.transposed else "plain"
    default = usual if usual in names and not special else names[0]
    routes = case.lowering.routes
    forced = routes.get(gradient, routes.get(""))
    if forced is None:
        return Offer(names, default)
    if forced in names:
        return Offer(names, forced)
    if not case.lowering.insists:
        return Offer(names, default)
    objection = _objection(case, _BY_NAME[forced])
    if not objection and gradient in routes and "empty" not in names:
        objection = f"it gives no {gradient} here"
    if objection:
        raise ArgumentError(
            f"route {forced!r} does not apply to x {case.shape.x} with {case.shape.describe()}: "
            f"{objection}. For {gradient}, these do: {', '.join(names)}"
        )
    return Offer(names, usual if usual in names else names[0])


def lower_gradients(
    case: ConvCase, wanted: Mapping[str, TensorSpec], special: bool = True
) -> dict[str, Tensor]:
    """Each of "dx" and "dw" in `wanted`, in the format and type given there.

    Without `special`, only a forced route replaces the plain kernel.
    """
    lowering = case.lowering
    if "dx" in wanted:
        _require_stride(case)
    if lowering.insists and lowering.routes and wanted.keys().isdisjoint(lowering.routes):
        for gradient in lowering.routes.keys() - {""}:
            raise ArgumentError(f"route is given for {gradient}, which is not computed here")
    lowering.offers = {gradient: _offer(case, gradient, special) for gradient in wanted}
    taken = {gradient: offer.taken for gradient, offer in lowering.offers.items()}
    ways: dict[str, Method] = {key: getattr(_BY_NAME[name], key) for key, name in taken.items()}
    for name in case.given:
        users = {taken[key] for key, way in ways.items() if name in (*way.laid_out, *way.cast)}
        with lowering.on_route(min(users) if len(users) == 1 else None):
            if any(name in way.laid_out for way in ways.values()):
                case.operand(name)
            elif users:
                case.cast(name)
    found = {}
    for name in sorted(wanted, key=lambda name: not ways[name].first):
        with lowering.part(name, case.deterministic), lowering.on_route(taken[name]):
            model = wanted[name]
            found[name] = library.result(lowering, ways[name].build(case, model), model)
    return found


def _require_stride(case: ConvCase) -> None:
    """Whichever route is taken, so that what is refused does not depend on the chip."""
    sizes = case.shape.output if case.transposed else case.shape.input
    for stride, size in zip(case.shape.stride, sizes, strict=True):
        if min(stride, size) > limits.STRIDE:
            raise ArgumentError(
                f"stride is {stride:,} on an input of {size:,}, but the limit for an input "
                f"gradient is {limits.STRIDE:,}"
            )
