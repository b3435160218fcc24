"""LayerNorm's three gradients in one pass over x and dy. The cores add up their parts of two."""

import numpy as np

import npusim
from npusim.ops import TileOp


class LayerNormBackward(TileOp):
    inputs = ("dy", "x", "mean", "rstd", "weight")
    outputs = ("dx", "dweight", "dbias")
    tunable = {"step": (64, 32, 16, 8, 4, 2, 1)}

    def infer(self, dy, x, mean, rstd, weight):
        return [x, weight, weight]

    def kernel(self, core, dy, x, mean, rstd, weight, dx, dweight, dbias, step):
        scale, weight_sum, bias_sum = core.load(weight), 0.0, 0.0
        for rows in core.share(x.shape[0], step):
            g, values = core.load(dy[rows]), core.load(x[rows])
            centre, inverse = core.load(mean[rows]), core.load(rstd[rows])
            normal = (values - centre) * inverse
            weight_sum += (g * normal).sum(axis=0)
            bias_sum += g.sum(axis=0)
            h = g * scale
            core.store(
                dx[rows], (h - h.mean(axis=1) - normal * (h * normal).mean(axis=1)) * inverse
            )
        core.store(dweight, weight_sum, add=True)
        core.store(dbias, bias_sum, add=True)


if __name__ == "__main__":
    dy, x = np.random.default_rng(0).standard_normal((2, 1000, 333)).astype("float32")
    mean, rstd = x.mean(1, keepdims=True), 1 / x.std(1, keepdims=True)
    result = npusim.run(LayerNormBackward(), dy, x, mean, rstd, np.ones(333, "float32"))
    assert np.allclose(result.outputs[2], dy.sum(0), atol=1e-3)
    print(result.explain())
