"""Warnings for a run with numbers. Lowering cannot give them, as it serves timing-only runs too."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from itertools import pairwise
from math import isfinite

import numpy as np

from npusim.isa.dtypes import FLOATS, Array
from npusim.isa.program import Program
from npusim.traces import KernelResult

_SLOW_MACS = 10**10  # some seconds of the host's time
_MOSTLY_ZEROS = 0.85  # pre-dilation by a stride of 3 already wastes 8 parts in 9


def warn_if_slow(kernels: Sequence[KernelResult]) -> None:
    """Before the numbers are computed: the host multiplies a spread dy's zeros one by one."""
    for before, kernel in pairwise(kernels):
        wasteful = kernel._issued_macs > _SLOW_MACS and kernel.padding_share > _MOSTLY_ZEROS
        if wasteful and before.name == "Dilation":
            layer = f"layer {kernel.layer!r}: " if kernel.layer else ""
            warnings.warn(
                f"{layer}the numbers will be slow, as {kernel.name} multiplies "
                f"{kernel._issued_macs / kernel.macs:,.0f} times what it needs on a dilated dy; "
                'route="plain" (--route plain) computes the same gradient sooner, but times other '
                "kernels",
                stacklevel=2,
            )


def warn_of_overflow(
    program: Program, inputs: Sequence[Array], outputs: Sequence[Array | None]
) -> None:
    """The hardware overflows in silence, and an 8-bit float does so after a short sum."""
    made = (spec.dtype for name, spec in program.tensors.items() if name not in program.given)
    narrow = next((dtype for dtype in made if FLOATS.get(dtype) == 1), None)
    given = [*inputs, *program.constants.values()]
    if narrow is None or not given or not all(map(_is_finite, given)):
        return
    named = zip(program.output_names, outputs, strict=True)
    if spoilt := [name for name, array in named if name and not _is_finite(array)]:
        names = " and ".join(spoilt) if len(spoilt) <= 3 else f"{len(spoilt)} outputs"
        warnings.warn(
            f"there is NaN or inf in {names}, from finite inputs: {narrow} overflows on a large "
            "sum. Scale the inputs down, or give them as float16 or float32; "
            'ReduceSum(dtype="float32") of dy gives a wide db',
            stacklevel=2,
        )


def asks_for_nan(things: Iterable[object]) -> bool:
    """Whether one of these numbers, or an argument of one of these ops, is NaN or inf."""
    for thing in things:
        if isinstance(thing, float) and not isfinite(thing):
            return True
        own = fields(thing) if is_dataclass(thing) else ()
        if asks_for_nan(x for f in own if (x := getattr(thing, f.name)) is not f.default):
            return True
    return False


def _is_finite(array: Array | None) -> bool:
    return array is None or bool(np.isfinite(array).all())
