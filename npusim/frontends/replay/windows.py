"""Convolutions and their layouts, whose kernel, stride and padding have to be inferred."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, permutations, product
from math import isqrt, prod
from typing import Any, NamedTuple

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.isa.spec import CHANNELS_LAST, N0, TensorSpec, ceil_div, from_logical, logical_shape
from npusim.ops.kernels.conv_shape import brief
from npusim.ops.kernels.strides import Sizes

from .launch import Stored
from .site import Rule, Site

_WEIGHT_AXES = {"HWCN": (3, 2, 0, 1), "DHWCN": (4, 3, 0, 1, 2)}


class _Convolution(NamedTuple):
    x: TensorSpec
    y: TensorSpec
    w: TensorSpec
    groups: int


def image(site: Site, tensor: Stored) -> TensorSpec:
    """A fractal one has the channels that a TransData showed, or else whole blocks."""
    if not tensor.is_fractal:
        return TensorSpec(
            tensor.shape, tensor.type, tensor.format if tensor.format in CHANNELS_LAST else None
        )
    if tensor.format == "NDC1HWC0":
        batch, depth, c1, height, width, c0 = tensor.shape
        whole, format = (batch, c1 * c0, depth, height, width), "NDC1HWC0"
    else:
        batch, c1, height, width, c0 = tensor.shape
        whole, format = (batch, c1 * c0, height, width), "NC1HWC0"  # type: ignore[assignment]
    return TensorSpec(site.logical.get((tensor.format, tensor.shape), whole), tensor.type, format)


def squarest(taps: int, rank: int = 2) -> Sizes:
    """The squarest kernel with so many taps."""
    if rank == 3:
        depth = max(n for n in range(1, min(round(taps ** (1 / 3)), 255) + 1) if taps % n == 0)
        return depth, *squarest(taps // depth)
    rows = max(n for n in range(1, min(isqrt(taps), 255) + 1) if taps % n == 0)
    return rows, taps // rows


def fit_window(sizes: Sizes, outputs: Sizes, kernel: Sizes, padded: bool) -> tuple[Sizes, Sizes]:
    """The least stride that gives the output size, and each end's padding.

    That is "same" padding if `padded` and it fits, and else the least. Windows that tile the input
    exactly are taken to do so.
    """
    strides, pads = [], []
    for size, out, k in zip(sizes, outputs, kernel, strict=True):
        totals = (k // 2 * 2, k - 1) * padded + (
            *range(0, min(k, 512), 2),
            *range(1, min(k, 512), 2),
        )
        patches = [(k, 0)] if out > 1 and size == out * k else []
        options = chain(patches, product(range(1, 65), totals))
        fit = next(((s, p) for s, p in options if (size + p - k) // s + 1 == out), None)
        if fit is None:
            raise ArgumentError("no stride and padding give its output size")
        strides.append(fit[0])
        pads += [fit[1] // 2, fit[1] - fit[1] // 2]
    return tuple(strides), tuple(pads)


def described(kernel: Sizes, stride: Sizes, pads: Sizes) -> str:
    padding = pads[::2] if pads[::2] == pads[1::2] else pads
    return f"kernel {'x'.join(map(str, kernel))}, stride {brief(stride)}, padding {brief(padding)}"


def _fitted(site: Site, x: Stored, y: Stored, w: Stored) -> _Convolution | None:
    """The convolution in which they have these roles, if there is one."""
    if any(t.format.startswith(("FRACTAL", *_WEIGHT_AXES)) for t in (x, y)) or "C1HWC0" in w.format:
        return None
    source, result = image(site, x), image(site, y)
    (batch, channels, *sizes), (images, filters, *made) = map(logical_shape, (source, result))
    if (
        batch != images
        or len(sizes) != len(made)
        or any(m > n + 2 for n, m in zip(sizes, made, strict=True))
    ):
        return None
    if w.is_fractal:
        c1 = ceil_div(channels, source.c0)
        if w.format.endswith("C04"):
            side = isqrt(w.shape[0] * w.shape[-1] // 4)
            source = TensorSpec((batch, min(channels, 4), *sizes), source.dtype, source.format)
            weight = TensorSpec(
                (filters, source.shape[1], side, side), source.dtype, "FRACTAL_Z_C04"
            )
            return _Convolution(source, result, weight, 1)
        groups = ceil_div(filters, w.shape[1] * N0)  # those that share a block count as one
        if (
            w.shape[0] % c1
            or channels % groups
            or filters % groups
            or w.shape[1] > ceil_div(filters, N0)
        ):
            return None
        known = site.logical.get((w.format, w.shape), ())[2:]
        taps = w.shape[0] // c1
        kernel = (
            known
            if len(known) == len(sizes) and prod(known) == taps
            else squarest(taps, len(sizes))
        )
        if len(kernel) == 2 and kernel[0] == 1 and sizes[0] - made[0] > sizes[1] - made[1]:
            kernel = kernel[::-1]
        shape = (filters, channels // groups, *kernel)
        return _Convolution(
            source, result, TensorSpec(shape, source.dtype, w.format, groups=groups), groups
        )
    if w.format in _WEIGHT_AXES:
        shape = tuple(w.shape[axis] for axis in _WEIGHT_AXES[w.format])
    else:
        shape = logical_shape(image(site, w))
    if shape[0] != filters or channels % shape[1] or filters % (channels // shape[1]):
        return None
    format = (
        None
        if source.is_fractal or w.format == "HWCN"
        else w.format
        if w.format in CHANNELS_LAST
        else None
    )
    return _Convolution(
        source, result, from_logical(shape, source.dtype, format), channels // shape[1]
    )


def _readings(
    site: Site, kind: str, inputs: Sequence[Stored], output: Stored
) -> Iterator[_Convolution]:
    """Frameworks differ in the order of the two large inputs."""
    for first, second in permutations([t for t in inputs if len(t.shape) >= 4][:2]):
        roles = {
            "": (first, output, second),
            "Input": (output, second, first),
            "Filter": (first, second, output),
        }
        if found := _fitted(site, *roles[kind]):
            yield found


def convolution(site: Site, kind: str, inputs: Sequence[Stored], output: Stored) -> None:
    """`kind` is "" for the forward pass, or "Input" or "Filter" for that gradient."""
    readings = list(_readings(site, kind, inputs, output))
    if not readings:
        raise ArgumentError("its shapes are not those of a convolution")
    x, y, w, groups = min(readings, key=lambda reading: reading.groups)
    y = TensorSpec(y.shape, x.dtype, y.format)
    (_, channels, *sizes), (_, filters, *made), kernel = (
        *map(logical_shape, (x, y)),
        logical_shape(w)[2:],
    )
    stride, pads = fit_window(tuple(sizes), tuple(made), kernel, True)
    blocks = f", {groups} {'blocks of ' * w.is_fractal}groups" if groups > 1 else ""
    site.notes.append(
        f"{channels} to {filters} channels, {described(kernel, stride, pads)}{blocks}"
    )
    arguments: Any = stride, pads, 1, groups, site.math_type
    site.lowering.routes = {"": "plain"}  # another route's kernels each have a row
    if kind:
        mask = kind == "Input", kind == "Filter", False
        op = replace(ops.ConvolutionBackward(*arguments), output_mask=mask)
        site.run(op, y, x, w, keep=f"Backprop{kind}")
    else:
        site.run(ops.Convolution(*arguments), x, w, keep=f"Conv{len(sizes)}D")


def dilation(site: Site) -> None:
    x, y = image(site, site.inputs[0]), image(site, site.outputs[0])
    pairs = list(zip(logical_shape(x)[2:], logical_shape(y)[2:], strict=True))
    steps = [max((m - 1) // max(n - 1, 1), 1) for n, m in pairs]
    pads = [end for (n, m), s in zip(pairs, steps, strict=True) for end in (0, m - 1 - (n - 1) * s)]
    site.notes.append(f"dilations {brief(tuple(steps))}")
    site.run(ops.Dilation(steps, pads), x, keep="Dilation")


def transdata(site: Site) -> None:
    source, target = site.inputs[0], site.outputs[0]
    fractal, plain = (source, target) if source.is_fractal else (target, source)
    format = plain.format if plain.format in CHANNELS_LAST else None
    shape = logical_shape(TensorSpec(plain.shape, plain.type, format))
    if plain.format in _WEIGHT_AXES:
        shape = tuple(plain.shape[axis] for axis in _WEIGHT_AXES[plain.format])
    if fractal.format == "FRACTAL_NZ" and len(shape) < 2:
        shape = (1, *shape)
    site.logical[fractal.format, fractal.shape] = shape
    blocked = "NC1HWC0" if fractal.format == "NC1HWC0_C04" else fractal.format
    if source is fractal:
        spec = TensorSpec(shape, source.type, blocked, groups=fractal.groups)
        op = ops.TransData(format or TensorSpec(shape, source.type).format, fractal.groups)
    else:
        spec, op = from_logical(shape, source.type, format), ops.TransData(blocked, fractal.groups)
    site.run(op, spec)


RULES: dict[str, Rule] = {"transdata": transdata, "dilation": dilation}
