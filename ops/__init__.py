"""The operators, and their lowering to programs. Lowering sees shapes, never values."""

from .basic import Cast, Dilation, Fill, ReduceSum, Tile, TransData, Transpose
from .conv.operators import (
    Conv2DBackpropFilter,
    Conv2DBackpropInput,
    Convolution,
    ConvolutionBackward,
)
from .conv.tbc import ConvTbcBackward
from .matmul import MatMul
from .pooling import MaxPool, MaxPoolGrad, MaxPoolGradWithMask

__all__ = [
    "Cast",
    "Conv2DBackpropFilter",
    "Conv2DBackpropInput",
    "ConvTbcBackward",
    "Convolution",
    "ConvolutionBackward",
    "Dilation",
    "Fill",
    "MatMul",
    "MaxPool",
    "MaxPoolGrad",
    "MaxPoolGradWithMask",
    "ReduceSum",
    "Tile",
    "TransData",
    "Transpose",
]
