"""Memory-bound vector kernels against their bytes' time: python -m benchmarks.streaming [CHIP]"""

import sys

import npusim
from npusim import TensorSpec, ops
from npusim.ops.operators.batch_norm import BatchNormGrad
from npusim.ops.operators.norms import LayerNormBetaGammaBackprop, LayerNormXBackprop
from npusim.ops.operators.vector_op import Grad
from npusim.traces.tables import text_table

# Activations of ResNet-50, MobileNetV2 and ViT-B, at batches that make them 20 MB or more.
IMAGES = [
    (32, 64, 112, 112),
    (32, 256, 56, 56),
    (128, 24, 56, 56),
    (32, 512, 28, 28),
    (64, 1024, 14, 14),
    (128, 576, 14, 14),
    (128, 2048, 7, 7),
    (256, 960, 7, 7),
]


def _specs(dtype, *shapes, format=None):
    return [TensorSpec(shape, dtype, format) for shape in shapes]


def _gradient(op, spec, reads_y):
    return Grad(op, 0, (spec, spec)), [spec, *([spec, None] if reads_y else [None, spec])]


def cases():
    """(op, specs), each timed alone from a cold L2."""
    for shape in IMAGES:
        channels = _specs("float32", *[shape[1:2]] * 4)
        for format in (None, "NC1HWC0"):
            x = TensorSpec(shape, "float16", format)
            yield ops.BatchNorm(), [x, *channels]
            yield BatchNormGrad(), [x, x, *channels[:3]]
    for dtype in ("float16", "float32"):
        image, hidden = _specs(dtype, (32, 128, 56, 56), (2048, 3072))
        rows, scores = _specs(dtype, (12608, 768), (384, 197, 197))
        yield ops.Relu(), [image]
        yield ops.Add(), [image, image]
        yield ops.Gelu(), [hidden]
        yield ops.Softmax(), [scores]
        yield ops.LogSoftmax(), _specs(dtype, (8192, 1000))
        yield ops.LayerNorm(), [rows, *_specs("float32", (768,), (768,))]
        yield ops.RmsNorm(), [rows, *_specs("float32", (768,))]
        statistics = _specs("float32", (12608, 1), (12608, 1))
        yield LayerNormXBackprop(), [rows, rows, *statistics, *_specs("float32", (768,))]
        yield LayerNormBetaGammaBackprop(), [rows, rows, *statistics]
        yield _gradient(ops.Relu(), image, True)
        yield _gradient(ops.Gelu(), hidden, False)
        yield _gradient(ops.Softmax(), scores, True)
    weight, scalar = _specs("float32", (2304, 768), ())
    yield ops.Cast("float16"), _specs("float32", (4096, 1024))
    yield ops.ApplyMomentum(), [weight] * 3
    yield ops.ApplyAdamW(), [weight] * 4 + [scalar] * 3


def streaming_cycles(kernel):
    return kernel.cycles - kernel.launch_cycles


def ratios(op, specs, chip):
    """For each kernel of 20 MB or more: its bytes, and its time after the launch over theirs."""
    program = npusim.lower(op, *specs, chip=chip)
    per_cycle = program.chip.hbm.bandwidth / program.chip.clock_mhz / 1e6
    for kernel, timed in zip(program.kernels, npusim.run(program).kernels, strict=True):
        nbytes = sum(program.tensors[name].nbytes for name in set(kernel.tensors.values()))
        if nbytes >= 20e6:
            yield timed, nbytes, streaming_cycles(timed) * per_cycle / nbytes


def main(chip="ascend910b2"):
    rows = [
        [kernel.name, str(specs[0])[10:], f"{nbytes / 1e6:.0f}", f"{ratio:.2f}", kernel.bound]
        for op, specs in cases()
        for kernel, nbytes, ratio in ratios(op, specs, chip)
    ]
    print(
        text_table(["kernel", "input", "MB", "ratio", "bound"], rows, ("kernel", "input", "bound"))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
