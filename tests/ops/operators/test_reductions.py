import numpy as np
import pytest
import torch

from npusim import ops
from tests import helpers as h
from tests.ops.operators import checking as c

REDUCTIONS = {
    ops.ReduceSum: torch.sum,
    ops.ReduceMean: torch.mean,
    ops.ReduceVariance: torch.var,
    ops.ReduceMax: torch.amax,
    ops.ReduceMin: torch.amin,
    ops.ReduceAny: torch.any,
    ops.ReduceAll: torch.all,
}
pytestmark = pytest.mark.filterwarnings("ignore:var\\(\\)")


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.parametrize("kind", REDUCTIONS)
def test_a_reduction_and_its_gradient(kind, seed):
    rng = np.random.default_rng([seed, *kind.__name__.encode()])
    empty = 0 if kind in (ops.ReduceMax, ops.ReduceMin) else 0.1
    shape, keep = c.some_shape(rng, int(rng.integers(1, 6)), 4000, empty), bool(seed % 2)
    axes = [axis for axis in range(len(shape)) if rng.random() < 0.5] or [-1]
    x = c.values(rng, shape, h.pick(rng, c.TYPES), special=seed % 4 == 0)
    logical = kind in (ops.ReduceAny, ops.ReduceAll)
    x = np.round(x).astype(x.dtype) if logical or seed % 3 == 0 else x  # ties, and zeros
    gradients = [] if logical or seed % 4 == 0 else None
    c.check(
        rng, kind(axes, keep), lambda x: REDUCTIONS[kind](x, axes, keepdim=keep), [x], gradients, 8
    )


@pytest.mark.parametrize("seed", range(16))
def test_the_place_of_the_first_extreme(seed):
    rng = np.random.default_rng(seed)
    shape = c.some_shape(rng, int(rng.integers(1, 5)), 4000, 0)
    axis = h.pick(rng, [None, *range(len(shape))])
    x = np.round(c.values(rng, shape, "float32", special=0.4)) + np.float32(0)
    kind, reference = h.pick(rng, [(ops.ArgMax, torch.argmax), (ops.ArgMin, torch.argmin)])
    c.check(rng, kind(axis), lambda x: reference(x, axis), [x], [], dtype="int64")


@pytest.mark.parametrize("seed", range(16))
def test_running_sums(seed):
    rng = np.random.default_rng(seed)
    shape = c.some_shape(rng, int(rng.integers(1, 4)), 1200)
    axis = int(rng.integers(len(shape)))
    x = c.values(rng, shape, h.pick(rng, c.TYPES), special=0.3)
    x = rng.integers(-9, 9, shape) if seed % 5 == 0 else x
    c.check(rng, ops.CumSum(axis), lambda x: x.cumsum(axis), [x], slack=8)


def test_integer_sums_are_exact():
    x = np.full((3, 5000), 100_001, np.int32)
    (total,), _ = h.run(ops.ReduceSum(1, dtype="int64"), x)
    assert total.tolist() == [500_005_000] * 3
