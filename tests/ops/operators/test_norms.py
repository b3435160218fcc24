import numpy as np
import pytest
import torch
import torch.nn.functional as F

from npusim import ops
from tests import helpers as h
from tests.ops.operators import checking as c


def parameters(rng, shape, dtype, count):
    kind = h.pick(rng, [dtype, "float32"])
    return [c.values(rng, shape, kind, 1) if rng.random() < 0.8 else None for _ in range(count)]


def image(rng, least=8):
    while True:
        shape = c.some_shape(rng, int(rng.integers(2, 6)), 4000, 0)
        if np.prod(shape) >= least * shape[1]:
            return shape


@pytest.mark.parametrize("seed", range(30))
def test_layer_and_rms_norm(seed):
    rng = np.random.default_rng(seed)
    shape = (*c.some_shape(rng, int(rng.integers(0, 3)), 40), h.pick(rng, [5, 17, 64, 197]))
    rank, dtype = int(rng.integers(1, len(shape) + 1)), h.pick(rng, c.TYPES)
    rank = rank if all(shape) else 1
    x, scales = c.values(rng, shape, dtype), parameters(rng, shape[-rank:], dtype, 2)
    if seed % 2:
        op, reference = ops.LayerNorm(rank), lambda x, *p: F.layer_norm(x, shape[-rank:], *p)
    else:
        op, scales = ops.RmsNorm(rank), scales[:1]
        reference = lambda x, w: F.rms_norm(x, shape[-rank:], w, 1e-6)  # noqa: E731
    c.check(rng, op, reference, [x, *scales], slack=8, dtype=dtype)


@pytest.mark.parametrize("seed", range(30))
def test_batch_norm(seed):
    rng = np.random.default_rng(seed)
    shape, dtype, training = image(rng), h.pick(rng, c.TYPES), seed % 4 > 0
    running = [np.abs(c.values(rng, shape[1:2], "float32")) + np.float32(0.5) for _ in range(2)]
    arrays = [c.values(rng, shape, dtype), *parameters(rng, shape[1:2], dtype, 2), *running]

    def reference(x, weight, bias, mean, variance):
        y = F.batch_norm(x, mean, variance, weight, bias, training, 0.3)
        return (y, None, None, mean, variance) if training else y

    gradients = [i for i in range(3) if arrays[i] is not None]
    c.check(rng, ops.BatchNorm(training, 0.3), reference, arrays, gradients, 16, dtype=dtype)


def test_a_large_mean_does_not_cancel_the_variance():
    rng = np.random.default_rng(0)
    x = c.values(rng, (8, 3, 20, 20), "float32", 1) + np.float32(3000)
    (_, _, rstd, _, _), _ = h.run(ops.BatchNorm(), x)
    np.testing.assert_allclose(rstd, h.double(x).var((0, 2, 3), correction=0).rsqrt(), rtol=2e-5)


@pytest.mark.parametrize("seed", range(16))
def test_group_norm(seed):
    rng = np.random.default_rng(seed)
    groups, dtype = h.pick(rng, [1, 2, 8]), h.pick(rng, c.TYPES)
    shape = (
        h.pick(rng, [1, 3]),
        groups * h.pick(rng, [3, 4]),
        *c.some_shape(rng, seed % 3, 200, 0),
    )
    arrays = [c.values(rng, shape, dtype), *(c.values(rng, shape[1:2], dtype, 1) for _ in range(2))]
    c.check(rng, ops.GroupNorm(groups), lambda x, *p: F.group_norm(x, groups, *p), arrays, slack=16)


@pytest.mark.parametrize(
    "op, reference",
    [
        (ops.LayerNorm(), lambda x: F.layer_norm(x, x.shape[-1:])),
        (ops.RmsNorm(), lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6)),
        (ops.GroupNorm(2), lambda x: F.group_norm(x, 2)),
        (ops.BatchNorm(), lambda x: F.batch_norm(x, None, None, training=True)),
        (ops.Softmax(), lambda x: x.softmax(-1)),
        (ops.LogSoftmax(), lambda x: x.log_softmax(-1)),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
class TestRows:
    def test_larger_than_ub(self, op, reference):
        rng = np.random.default_rng(0)
        x = c.values(rng, (2, 2, 70_001), "float32")
        for cores in (1, 48):
            chip = h.eager("ascend910b2").replace({"vector.cores": cores})
            c.check(rng, op, reference, [x], slack=16, chip=chip)

    def test_an_infinity_or_a_nan_spoils_only_its_own(self, op, reference):
        rng = np.random.default_rng(0)
        x = c.values(rng, (3, 4, 20), "float32")
        x[0, 0, 0], x[1, 1, 5], x[2, 0, 7] = np.inf, np.nan, -np.inf
        c.check(rng, op, reference, [x], [], slack=4)

    def test_of_an_empty_batch(self, op, reference):
        x = np.zeros((0, 4, 20), np.float16)
        c.check(np.random.default_rng(0), op, torch.clone, [x])
