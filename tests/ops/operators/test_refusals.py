"""Bad input gets one line that says what to change."""

import sys

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops, run
from npusim.ops import ConvolutionBackward as Backward


def specs(dtype="float16", shapes=((2, 4, 4, 4), (2, 3, 6, 6), (4, 3, 3, 3))):
    return [TensorSpec(shape, dtype) for shape in shapes]


def arrays(dtype):
    return [np.zeros(spec.shape, dtype) for spec in specs()]


DY, X, W = specs()
REFUSALS = [
    (
        r"dy has shape \(2, 4, 4, 4\), but .* stride 2 and padding 0 give \(2, 4, 2, 2\)",
        lambda: run(Backward(2), DY, X, W),
    ),
    ("has 4 channels, but w", lambda: run(Backward(), DY, DY, W)),
    ("groups is 2, but must divide", lambda: run(Backward(groups=2), DY, X, W)),
    ("too small", lambda: run(Backward(dilation=3), DY, X, W)),
    (r"stride is \(1, 2, 3\), but a 2-D input", lambda: run(Backward((1, 2, 3)), DY, X, W)),
    (r"padding is \(1, 2, 3\)", lambda: run(Backward(padding=(1, 2, 3)), DY, X, W)),
    ("stride is 0", lambda: Backward(0)),
    ("stride is 1.5", lambda: Backward(1.5)),
    ("padding is -1", lambda: Backward(padding=-1)),
    ("three booleans", lambda: Backward(output_mask=(True,))),
    ("transposed is 'yes'", lambda: Backward(transposed="yes")),
    ("unless transposed", lambda: Backward(output_padding=1)),
    ("less than the stride", lambda: run(Backward(transposed=True, output_padding=1), X, DY, W)),
    ("did you mean 'use_fp16'", lambda: Backward(cube_math_type="fp16")),
    ("dtype of dy is 'float64'.*convert", lambda: run(Backward(), *arrays("f8"))),
    ("dtype of dy is 'int32'.*convert", lambda: run(Backward(), *arrays("i4"))),
    ("x is a list", lambda: run(Backward(), DY, [1], W)),
    ("takes 3 inputs", lambda: run(Backward(), DY, X)),
    ("mix arrays and TensorSpecs", lambda: run(Backward(), *arrays("f2")[:2], W)),
    (
        "but the program takes float16",
        lambda: run(npusim.lower(Backward(), DY, X, W), *arrays("f4")),
    ),
    ("must be an op", lambda: run(Backward, DY, X, W)),
    ("unknown chip 'ascend910'", lambda: run(Backward(), DY, X, W, chip="ascend910")),
    ("did you mean 'l1.size'", lambda: npusim.load_chip("ascend950").replace({"l1.sise": 1})),
    ("unknown l2 state", lambda: run(Backward(), DY, X, W, l2="hot")),
    ("HBM.*smaller batch", lambda: run(ops.Cast("float32"), TensorSpec((2**40,), "float16"))),
    (
        "on a core; the limit",
        lambda: run(ops.MatMul(), *specs(shapes=[(65536, 65536)] * 2), tiling={"m": 16, "n": 16}),
    ),
    ("allow_fp32_down_precision", lambda: run(Backward(), *specs("float32"), chip="ascend910a")),
    ("not bfloat16.*use_fp16", lambda: run(Backward(), *specs("bfloat16"), chip="ascend910a")),
    (
        "no HF32.*use_fp16",
        lambda: run(Backward(cube_math_type="use_hf32"), DY, X, W, chip="ascend910a"),
    ),
    (
        "no 3-D.*ascend910b2",
        lambda: run(Backward(), *specs(shapes=[(1, 1, 1, 1, 1)] * 3), chip="ascend910a"),
    ),
    ("float16.*ascend950", lambda: run(Backward(), *specs("float8_e4m3fn"))),
    ("it needs: a stride > 2", lambda: run(Backward(), DY, X, W, route="pre_dilation")),
    ("did you mean 'composed'", lambda: run(Backward(), DY, X, W, route="compose")),
    ("has no routes", lambda: run(ops.MatMul(), X, X, route="plain")),
    ("unknown tiling key", lambda: run(ops.MatMul(), X, X, tiling={"z": 1})),
    (
        "does not fit",
        lambda: run(
            ops.MatMul(), *specs(shapes=[(99, 99999), (99999, 99)]), tiling={"resident": "a"}
        ),
    ),
    ("check the shapes", lambda: run(ops.MatMul(), X, DY)),
    ("each once", lambda: run(ops.ReduceSum((1, 1)), X)),
    ("name all 4 axes", lambda: run(ops.Transpose((1, 0)), X)),
    ("crop less", lambda: run(ops.Dilation(1, -4), X)),
    ("less than the kernel", lambda: run(ops.MaxPool(2, padding=2), X)),
    ("mask has shape", lambda: run(ops.MaxPoolGradWithMask(8, 2), DY, DY)),
]


@pytest.mark.parametrize("words, call", REFUSALS, ids=[words for words, _ in REFUSALS])
def test_refusal(words, call):
    with pytest.raises(npusim.Error, match=words) as caught:
        call()
    assert isinstance(caught.value, ValueError) and "\n" not in str(caught.value)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(npusim.Error, match=r"pip install \"\.\[torch\]\""):
        npusim.pytorch.offload()
