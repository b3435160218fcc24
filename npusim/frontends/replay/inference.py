"""From a profile's storage shapes to an op and its specs. What is not recorded is inferred."""

from collections.abc import Callable, Sequence
from itertools import product
from math import isqrt, prod
from typing import NamedTuple

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.isa.spec import N0, TensorSpec, ceil_div
from npusim.ops.arguments import brief
from npusim.ops.op import Op

from .profile import Launch, Stored

Sizes = tuple[int, ...]
_DTYPES = {
    "FLOAT": "float32",
    "FLOAT32": "float32",
    "FLOAT16": "float16",
    "BF16": "bfloat16",
    "BFLOAT16": "bfloat16",
}


class Guess(NamedTuple):
    op: Op
    specs: tuple[TensorSpec, ...]
    kernel: str  # the end of our kernel's name
    inferred: str = ""


def _dtype(tensor: Stored) -> str:
    name = _DTYPES.get(tensor.dtype.removeprefix("DT_"))
    if name is None:
        raise ArgumentError(f"{tensor.dtype} is not a type that we simulate")
    return name


def _format(tensor: Stored) -> str:
    return tensor.format.partition(":")[0].removeprefix("FORMAT_")


def _is_fractal(tensor: Stored) -> bool:
    return _format(tensor).startswith("FRACTAL") or _format(tensor).endswith("C0")


def _flat(tensor: Stored) -> TensorSpec:
    return TensorSpec(tensor.shape, _dtype(tensor), "ND")


def _sides(taps: int) -> tuple[int, int]:
    """The squarest kernel with so many taps."""
    rows = max(n for n in range(1, min(isqrt(taps), 255) + 1) if taps % n == 0)
    return rows, taps // rows


def _stride_and_padding(
    sizes: Sizes, outputs: Sizes, kernel: Sizes, likely: Callable[[int], int]
) -> tuple[Sizes, Sizes]:
    """The least stride that gives the output size, with the `likely` padding or else the least."""
    found = []
    for size, out, k in zip(sizes, outputs, kernel, strict=True):
        options = product(range(1, 65), (likely(k), *range(min(k, 512) // 2 + 1)))
        fit = next(((s, p) for s, p in options if (size + 2 * p - k) // s + 1 == out), None)
        if fit is None:
            raise ArgumentError("no stride and padding give its output size")
        found.append(fit)
    return tuple(s for s, _ in found), tuple(p for _, p in found)


class Inference:
    """Remembers each TransData, whose plain side shows the channels that a fractal shape pads."""

    def __init__(self) -> None:
        self._logical: dict[tuple[str, Sizes], Sizes] = {}

    def guess(self, launch: Launch) -> Guess:
        kind = launch.type.lower().removesuffix("v2").removesuffix("v3")
        rules: dict[str, Callable[[Launch], Guess]] = {
            "transdata": self._transdata,
            "cast": _cast,
            "transpose": _transpose,
            "reducesum": _reduce_sum,
            "tile": _tile,
            "fill": _fill,
            "matmul": _matmul,
            "batchmatmul": _matmul,
            "conv2d": self._conv,
            "conv2dbackpropinput": self._conv,
            "conv2dbackpropfilter": self._conv,
            "maxpoolwithargmaxv1": self._pool,
            "maxpoolgradwithargmaxv1": self._pool,
        }
        rule = rules.get(kind) or rules.get(kind.removesuffix("d"))
        if rule is None:
            raise ArgumentError("not a kernel that we simulate")
        if not launch.inputs or not launch.outputs:
            raise ArgumentError("its shapes are not recorded")
        try:
            return rule(launch)
        except ArgumentError:
            raise
        except (ValueError, IndexError, ZeroDivisionError):
            raise ArgumentError("its shapes are not in a form that we know") from None

    def _transdata(self, launch: Launch) -> Guess:
        source, target = launch.inputs[0], launch.outputs[0]
        fractal, plain = (source, target) if _is_fractal(source) else (target, source)
        shape = (
            (plain.shape[0], plain.shape[3], *plain.shape[1:3])
            if _format(plain) == "NHWC"
            else plain.shape
        )
        self._logical[_format(fractal), fractal.shape] = shape
        suffix = fractal.format.partition(":")[2]
        groups = int(suffix or 1) if _format(fractal) == "FRACTAL_Z" else 1
        spec = TensorSpec(
            shape if source is fractal else source.shape,
            _dtype(source),
            _format(source),
            groups=groups,
        )
        return Guess(ops.TransData(_format(target), groups), (spec,), "TransData")

    def _image(self, tensor: Stored) -> TensorSpec:
        if _format(tensor) != "NC1HWC0":
            raise ArgumentError(f"we replay it in NC1HWC0, not in {tensor.format}")
        batch, c1, height, width, c0 = tensor.shape
        shape = self._logical.get(("NC1HWC0", tensor.shape), (batch, c1 * c0, height, width))
        return TensorSpec(shape, _dtype(tensor), "NC1HWC0")

    def _conv(self, launch: Launch) -> Guess:
        kind = launch.type.lower()
        tensors = [t for t in (*launch.inputs, launch.outputs[0]) if len(t.shape) >= 4]
        (weight,) = (t for t in tensors if _format(t) == "FRACTAL_Z")
        first, second = (t for t in tensors if t is not weight)
        stored = (second, first) if "input" in kind else (first, second)
        if "filter" in kind and not self._filter_order_fits(*stored, weight):
            stored = second, first
        x, y = map(self._image, stored)
        taps, groups = (
            weight.shape[0] // stored[0].shape[1],
            ceil_div(y.shape[1], weight.shape[1] * N0),
        )
        known = self._logical.get(("FRACTAL_Z", weight.shape), ())
        kernel = known[2:] if len(known) == 4 and prod(known[2:]) == taps else _sides(taps)
        stride, padding = _stride_and_padding(x.shape[2:], y.shape[2:], kernel, lambda k: k // 2)
        w = TensorSpec((y.shape[1], x.shape[1] // groups, *kernel), x.dtype, "FRACTAL_Z")
        arguments = (
            stride,
            padding,
            1,
            groups,
            "allow_fp32_down_precision" if launch.hf32 else "keep_dtype",
        )
        inferred = (
            f"{x.shape[1]} to {y.shape[1]} channels, kernel {kernel[0]}x{kernel[1]}, stride "
            f"{brief(stride)}, "
            f"padding {brief(padding)}" + (f", {groups} blocks of groups" if groups > 1 else "")
        )
        if "input" in kind:
            return Guess(
                ops.Conv2DBackpropInput(x.shape[2:], *arguments), (y, w), "BackpropInput", inferred
            )
        if "filter" in kind:
            return Guess(
                ops.Conv2DBackpropFilter(kernel, *arguments), (y, x), "BackpropFilter", inferred
            )
        return Guess(ops.Convolution(*arguments), (x, w), "Conv2D", inferred)

    @staticmethod
    def _filter_order_fits(x: Stored, dy: Stored, weight: Stored) -> bool:
        """Frameworks differ in whether x or dy comes first."""
        return (
            weight.shape[0] % x.shape[1] == 0
            and x.shape[2] >= dy.shape[2]
            and dy.shape[1] * dy.shape[4] > (weight.shape[1] - 1) * N0
        )

    def _pool(self, launch: Launch) -> Guess:
        backward = "grad" in launch.type.lower()
        y, mask = launch.inputs[1:3] if backward else launch.outputs[:2]
        x, kernel = self._image(launch.inputs[0]), _sides(mask.shape[2])
        stride, (top, left) = _stride_and_padding(x.shape[2:], y.shape[2:4], kernel, lambda k: 0)
        window = kernel, stride, (top, top, left, left)
        op: Op = ops.MaxPoolGradWithMask(x.shape[2:], *window) if backward else ops.MaxPool(*window)
        specs = tuple(ops.MaxPool(*window).infer(x)) if backward else (x,)
        inferred = (
            f"{x.shape[1]} channels, kernel {kernel[0]}x{kernel[1]}, stride {brief(stride)}, "
            f"padding {brief((top, left))}"
        )
        return Guess(
            op,
            specs,
            "WithMask" if backward else "MaxPool",
            inferred,
        )


def _cast(launch: Launch) -> Guess:
    return Guess(ops.Cast(_dtype(launch.outputs[0])), (_flat(launch.inputs[0]),), "Cast")


def _fill(launch: Launch) -> Guess:
    return Guess(ops.Fill(launch.outputs[0].shape, 0, _dtype(launch.outputs[0])), (), "Fill")


def _tile(launch: Launch) -> Guess:
    source, target = launch.inputs[0], launch.outputs[0].shape
    reps = [
        n // m
        for n, m in zip(
            target, (1,) * (len(target) - len(source.shape)) + source.shape, strict=True
        )
    ]
    return Guess(ops.Tile(reps), (_flat(source),), "Tile", f"reps {tuple(reps)}")


def _transpose(launch: Launch) -> Guess:
    source, perm = launch.inputs[0], list[int]()
    for size in launch.outputs[0].shape:
        perm.append(
            min(axis for axis, n in enumerate(source.shape) if n == size and axis not in perm)
        )
    return Guess(ops.Transpose(perm), (_flat(source),), "Transpose", f"perm {tuple(perm)}")


def _reduce_sum(launch: Launch) -> Guess:
    source, target = launch.inputs[0], launch.outputs[0].shape
    if len(target) == len(source.shape):
        axes = [
            axis for axis, (n, m) in enumerate(zip(source.shape, target, strict=True)) if n != m
        ]
    else:  # a bias gradient keeps axis 1, so look there first
        kept: list[int] = []
        for size in (n for n in target if n > 1):
            kept.append(
                min(
                    (a for a, n in enumerate(source.shape) if n == size and a not in kept),
                    key=lambda a: a == 0,
                )
            )
        axes = [axis for axis in range(len(source.shape)) if axis not in kept]
    return Guess(ops.ReduceSum(axes), (_flat(source),), "ReduceSum", f"axes {tuple(axes)}")


def _matrix(tensor: Stored) -> TensorSpec:
    if _format(tensor) != "FRACTAL_NZ":
        return _flat(tensor)
    *batch, n1, m1, m0, c0 = tensor.shape
    return TensorSpec((*batch, m1 * m0, n1 * c0), _dtype(tensor), "FRACTAL_NZ")


def _matmul(launch: Launch) -> Guess:
    a, b, c = map(_matrix, (*launch.inputs[:2], launch.outputs[0]))

    def sides(spec: TensorSpec, turned: bool) -> Sequence[int]:
        return spec.shape[-2:][:: -1 if turned else 1]

    for turned in ((False, False), (False, True), (True, False), (True, True)):
        (m, k), (other, n) = sides(a, turned[0]), sides(b, turned[1])
        if k == other and (m, n) == c.shape[-2:]:
            op = ops.MatMul(*turned, "allow_fp32_down_precision" if launch.hf32 else "keep_dtype")
            words = " and ".join(name for name, turn in zip("ab", turned, strict=True) if turn)
            return Guess(op, (a, b), "MatMul", f"{words or 'neither'} transposed")
    raise ArgumentError("its shapes do not multiply")
