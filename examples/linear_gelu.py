"""gelu(x @ w.T + bias) as one kernel: GELU works on a tile while the cube does the next."""

import numpy as np

import npusim
from npusim import TensorSpec
from npusim.ops import TileOp, maths


class LinearGelu(TileOp):
    inputs = ("x", "w", "bias")
    tunable = {"m": (256, 128, 64), "n": (256, 128, 64), "k": (512, 256, 128)}

    def infer(self, x, w, bias):
        return [TensorSpec((x.shape[0], w.shape[0]), x.dtype)]

    def kernel(self, core, x, w, bias, y, m, n, k):
        for rows, cols in core.share(y.shape, (m, n)):
            total = None
            for part in core.steps(x.shape[1], k):
                a, b = core.load(x[rows, part]), core.load(w[cols, part])
                total = core.matmul(a, b, total, transpose_b=True)
            row = core.load(bias[cols])
            for strip in core.steps(len(rows), 32):  # all of it would not fit in UB
                h = (total[strip].to(y.dtype) + row).to(y.dtype)
                core.store(y[rows, cols][strip], maths.gelu(h))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    shapes = (500, 300), (700, 300), (700,)
    x, w, bias = (rng.normal(0, 0.2, shape).astype("float16") for shape in shapes)
    result = npusim.run(LinearGelu(), x, w, bias)
    h = x.astype("float32") @ w.T.astype("float32") + bias
    assert np.allclose(result.outputs[0], h / (1 + np.exp(-1.702 * h)), atol=0.03)
    print(result.explain())
