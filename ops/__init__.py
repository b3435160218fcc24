"""The operators, and their lowering to programs. Lowering sees shapes, never values."""

from .kernels.compiler import maths
from .operators.activations import (
    Gelu,
    HardSigmoid,
    HardSwish,
    HardTanh,
    LeakyRelu,
    Relu,
    Sigmoid,
    Silu,
    Softplus,
    Tanh,
)
from .operators.arithmetic import (
    Abs,
    Add,
    Atan,
    Bitwise,
    Clamp,
    Compare,
    Cos,
    Div,
    Erf,
    Exp,
    Expm1,
    FloorDiv,
    Log,
    Log1p,
    Maximum,
    Minimum,
    Mul,
    Neg,
    Not,
    Pow,
    Remainder,
    Round,
    Rsqrt,
    Sign,
    Sin,
    Sqrt,
    Sub,
    Where,
)
from .operators.attention import Attention, AttentionGrad
from .operators.basic import Cast, Dilation, Fill, Tile, TransData, Transpose
from .operators.batch_norm import BatchNorm
from .operators.collectives import AllGather, AllReduce, AllToAll, ReduceScatter
from .operators.conv.backward import Conv2DBackpropFilter, Conv2DBackpropInput, ConvolutionBackward
from .operators.conv.forward import Convolution, ConvolutionTranspose
from .operators.conv.tbc import ConvTbcBackward
from .operators.copies import (
    Concat,
    Contiguous,
    Expand,
    Pad,
    Permute,
    Reshape,
    Roll,
    Slice,
    SliceScatter,
    Split,
)
from .operators.grouped import GroupedMatMul, GroupedOuter
from .operators.indexing import Arange, Embedding, Gather, IndexSelect, Scatter
from .operators.losses import (
    BinaryCrossEntropy,
    CrossEntropy,
    LogSoftmax,
    MseLoss,
    NllLoss,
    Softmax,
)
from .operators.matmul import IntMatMul, MatMul
from .operators.norms import GroupNorm, LayerNorm, RmsNorm
from .operators.op import Op
from .operators.optimisers import ApplyAdam, ApplyAdamW, ApplyMomentum, ApplyRMSProp, ClipGradNorm
from .operators.pooling import MaxPool, MaxPoolGrad, MaxPoolGradWithMask
from .operators.quant_matmul import QuantMatMul
from .operators.quantising import DynamicQuant, MxQuant
from .operators.random import Dropout, Random
from .operators.reductions import (
    ArgMax,
    ArgMin,
    CumSum,
    ReduceAll,
    ReduceAny,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceSum,
    ReduceVariance,
)
from .operators.resampling import AdaptiveAvgPool, AvgPool, Flip, MirrorPad, Resize
from .operators.tile_op import TileOp
from .operators.vector_op import Elementwise, VectorOp

__all__ = [
    "Abs", "AdaptiveAvgPool", "Add", "AllGather", "AllReduce", "AllToAll",
    "ApplyAdam", "ApplyAdamW", "ApplyMomentum", "ApplyRMSProp",
    "Arange", "ArgMax", "ArgMin", "Atan", "Attention", "AttentionGrad", "AvgPool", "BatchNorm",
    "BinaryCrossEntropy", "Bitwise",
    "Cast", "Clamp", "ClipGradNorm", "Compare", "Concat", "Contiguous", "Conv2DBackpropFilter",
    "Conv2DBackpropInput", "ConvTbcBackward", "Convolution", "ConvolutionBackward",
    "ConvolutionTranspose", "Cos", "CrossEntropy", "CumSum", "Dilation", "Div", "Dropout",
    "DynamicQuant", "GroupedMatMul", "GroupedOuter", "IntMatMul", "MxQuant", "QuantMatMul",
    "Elementwise", "Embedding", "Erf", "Exp", "Expand", "Expm1", "Fill", "Flip", "FloorDiv",
    "Gather", "Gelu", "GroupNorm", "HardSigmoid", "HardSwish", "HardTanh", "IndexSelect",
    "LayerNorm", "LeakyRelu", "Log", "Log1p", "LogSoftmax", "MatMul", "MaxPool", "MaxPoolGrad",
    "MaxPoolGradWithMask", "Maximum", "Minimum", "MirrorPad", "MseLoss", "Mul", "Neg", "NllLoss",
    "Not", "Op", "Pad", "Permute", "Pow", "Random", "ReduceAll", "ReduceAny", "ReduceMax",
    "ReduceMean", "ReduceMin", "ReduceScatter", "ReduceSum",
    "ReduceVariance", "Relu", "Remainder", "Reshape",
    "Resize", "RmsNorm", "Roll", "Round", "Rsqrt", "Scatter", "Sigmoid", "Sign", "Silu", "Sin",
    "Slice", "SliceScatter", "Softmax", "Softplus", "Split", "Sqrt", "Sub", "Tanh", "Tile",
    "TileOp", "TransData", "Transpose", "VectorOp", "Where", "maths",
]  # fmt: skip
