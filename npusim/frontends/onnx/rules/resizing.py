"""ONNX's Resize and Upsample."""

from fractions import Fraction
from typing import Any

import numpy as np

from npusim import ops
from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.interpolation import Interpolate
from npusim.ops.operators.op import Value

from ..site import Invalid, Rule, Site


def _as_written(scale: float) -> Fraction:
    """A file holds 0.6 as 0.60000002, which would move a sample that falls on a pixel off it."""
    simple = Fraction(scale).limit_denominator(4096)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _targets(n: Site, old: list[int], early: bool) -> list[tuple[int, Fraction]]:
    """The new size and the scale of each axis that the node names."""
    scales, sizes = n.numbers(1 if early else 2, "scales"), n.numbers(3)
    name, given = ("sizes", sizes) if sizes else ("scales", scales or [])
    if len(given) != len(old) or not all(0 < number < 2**31 for number in given):
        raise Invalid(f"{name} is {shown(given)}, but must be {len(old)} positive numbers")
    if not sizes:
        exact = list(map(_as_written, scales))
        return [(int(size * scale), scale) for size, scale in zip(old, exact, strict=True)]
    ratios = [Fraction(new, size) for new, size in zip(sizes, old, strict=True)]
    policy = n.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    ratio = (min if policy == "not_larger" else max)(ratios)
    return [(int(size * ratio + Fraction(1, 2)), ratio) for size in old]


def _interpolation(n: Site, x: Value) -> Interpolate:
    rank, early = len(x.shape), n.kind == "Upsample" or n.opset < 11
    axes = [n.within("an axis", axis, rank) for axis in n.get("axes", range(rank))]
    named = dict(zip(axes, _targets(n, [x.shape[axis] for axis in axes], early), strict=True))
    targets = [named.get(axis, (size, Fraction(1))) for axis, size in enumerate(x.shape)]
    coordinates = "asymmetric" if early else n.get("coordinate_transformation_mode", "half_pixel")
    roi = n.numbers(1) if coordinates == "tf_crop_and_resize" else None
    regions = dict(zip(axes, zip(roi, roi[len(axes) :], strict=False), strict=True)) if roi else {}
    rounding, mode = n.get("nearest_mode", "round_prefer_floor"), n.get("mode", "nearest")
    try:
        return Interpolate(
            shape=tuple(size for size, _ in targets),
            scales=[scale.as_integer_ratio() for _, scale in targets],
            # Before opset 11 nothing says how to round, and runtimes round up to shrink.
            roundings=[("ceil" if s < 1 else "floor") if early else rounding for _, s in targets],
            regions=[regions.get(axis, (0, 1)) for axis in range(rank)],
            mode="linear" if mode == "bilinear" else mode,
            coordinates=coordinates,
            cubic_coefficient=n.get("cubic_coeff_a", -0.75),
            antialias=bool(n.get("antialias")),
            exclude_outside=bool(n.get("exclude_outside")),
        )
    except ArgumentError as error:
        raise Invalid(str(error)) from None


def _resize(n: Site) -> Any:
    x = n.x()
    op = _interpolation(n, x)
    if not (axes := op.axes(x.shape)):
        return x
    rounds = x.dtype not in FLOATS and op.mode != "nearest"
    y = op(cast_to(x, "float32") if rounds else x)
    for axis in axes if (fill := n.get("extrapolation_value", 0.0)) else ():
        outside = op.outside(axis, x.shape[axis]).reshape(-1, *[1] * len(x.shape[axis + 1 :]))
        y = ops.Where()(n.draft.constant(outside), fill, y) if outside.any() else y
    if rounds:
        limits = np.iinfo(x.dtype)
        y = ops.Clamp(float(limits.min), float(limits.max))(ops.Round()(y))
    return cast_to(y, x.dtype)


RULES: dict[str, Rule] = {"Resize": _resize, "Upsample": _resize}
