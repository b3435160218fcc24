"""ConvTbcBackward: a 1-D convolution with time first, by way of ConvolutionBackward."""

from collections.abc import Sequence
from dataclasses import dataclass

from npusim.base.errors import ArgumentError, whole
from npusim.ops.kernels import library
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.tensor import Tensor

from ..op import FloatOp
from ..precision import math_type
from .backward import ConvolutionBackward


@dataclass(frozen=True)
class ConvTbcBackward(FloatOp):
    """The gradients of torch.conv_tbc: x is [time, batch, Ci] and w is [kernel, Ci, Co]."""

    inputs = ("dy", "x", "w")
    outputs = ("dx", "dw", "db")
    _routed = True
    pad: int = 0
    cube_math_type: str | int = "keep_dtype"

    def __post_init__(self) -> None:
        self._set(pad=whole("pad", self.pad), cube_math_type=math_type(self.cube_math_type))

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor | None]:
        for name, tensor in zip(self.inputs, tensors, strict=True):
            if len(tensor.shape) != 3:
                raise ArgumentError(f"{name} has shape {tensor.spec.shape}, but must have 3 axes")
        dy, x, w = (library.plain(lowering, tensor) for tensor in tensors)
        expected = (x.shape[0] + 2 * self.pad - w.shape[0] + 1, x.shape[1], w.shape[2])
        if x.shape[2] != w.shape[1]:
            raise ArgumentError(
                f"x {x.shape} has {x.shape[2]} channels, but w {w.shape} takes {w.shape[1]}"
            )
        if dy.shape != expected:
            raise ArgumentError(
                f"dy has shape {dy.shape}, but x {x.shape} and w {w.shape} with pad {self.pad} "
                f"give {expected}"
            )
        if any(tensor.is_empty for tensor in tensors):
            db = library.sum_over(lowering, dy, (0, 1))
            return (
                library.fill(lowering, tensors[1].spec),
                library.fill(lowering, tensors[2].spec),
                db,
            )
        if lowering.has("plain_layouts") and lowering.has(
            "conv3d"
        ):  # time is H, and the batch is W
            views = [t.view((1, 1, *t.shape), "NDHWC") for t in (dy, x)] + [
                w.view((1, w.shape[0], 1, *w.shape[1:]), "DHWCN")
            ]
            dx, dw, bias = ConvolutionBackward(
                padding=(0, self.pad, 0), cube_math_type=self.cube_math_type
            )._lower(lowering, *views)
            assert dx and dw
            dx, dw = dx.view(x.shape), dw.view(w.shape)
        else:
            views = [
                library.transpose(lowering, t, perm)
                for t, perm in ((dy, (1, 2, 0)), (x, (1, 2, 0)), (w, (2, 1, 0)))
            ]
            dx, dw, bias = ConvolutionBackward(
                padding=self.pad, cube_math_type=self.cube_math_type
            )._lower(lowering, *views)
            assert dx and dw
            dx = library.transpose(lowering, dx, (2, 0, 1))
            dw = library.transpose(lowering, dw, (2, 1, 0))
        return (
            library.converted_like(lowering, dx, tensors[1].spec),
            library.converted_like(lowering, dw, tensors[2].spec),
            bias,
        )
