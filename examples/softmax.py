"""Softmax along the rows of a matrix, in tiles."""

import numpy as np

import npusim
from npusim.ops import TileOp, maths


class Softmax(TileOp):
    tunable = {"step": (64, 32, 16, 8, 4, 2, 1)}

    def kernel(self, core, x, y, step):
        x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1])
        for rows in core.share(x.shape[0], step):
            tile = core.load(x[rows])
            e = maths.exp(tile - tile.max(axis=1))
            core.store(y[rows], e * (1 / e.sum(axis=1)))


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((1000, 333)).astype("float16")
    result = npusim.run(Softmax(), x)
    assert np.allclose(result.outputs[0].sum(axis=1, dtype="float32"), 1, atol=1e-3)
    print(result.explain())
