import numpy as np
import pytest

import npusim
from npusim import ops
from tests import helpers as h
from tests.ops.operators import checking as c


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 1])
def test_dropout_keeps_its_share_and_scales_it(p):
    x = np.ones((300, 333), np.float32)
    (y, mask), _ = h.run(ops.Dropout(p, seed=3), x)
    assert abs(mask.mean() - (1 - p)) <= 4 * (p * (1 - p) / x.size) ** 0.5
    np.testing.assert_allclose(y, mask / (1 - p) if p < 1 else 0, rtol=1e-6)


def test_the_mask_depends_on_the_seed_and_not_on_the_chip():
    x = np.ones((3, 1000), np.float16)
    masks = [h.run(ops.Dropout(seed=1), x, chip=h.tiny(name))[0][1] for name in h.GENERATIONS]
    assert (masks[0] == masks[1]).all() and (masks[0] == masks[2]).all()
    assert 0.45 < (masks[0] == h.run(ops.Dropout(seed=2), x)[0][1]).mean() < 0.55


def test_neighbours_rows_and_seeds_are_uncorrelated():
    first, second = (npusim.run(ops.Random((512, 256), seed=s)).outputs[0] for s in (0, 1))
    pairs = [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]
    pairs += [(first[:, lag:], first[:, :-lag]) for lag in (1, 2, 16)]
    assert all(abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.012 for a, b in pairs)
    counts = np.histogram(first, 64, (0, 1))[0]
    assert counts.sum() == first.size and ((counts - 2048) ** 2 / 2048).sum() < 110  # chi-squared


def test_normal_numbers():
    (z,) = npusim.run(ops.Random(100_000, "normal")).outputs
    assert abs(z.mean()) < 0.013 and abs(z.std() - 1) < 0.01 and abs((z**4).mean() - 3) < 0.13


@pytest.mark.parametrize("shared", [(), (1, 2, 3)])
def test_the_gradient_goes_through_the_same_mask(shared):
    rng, op = np.random.default_rng(0), ops.Dropout(0.25, 7, shared)
    x = c.values(rng, (9, 20, 3, 5), "float16")
    mask = npusim.run(op, x).outputs[1]
    assert mask.shape == ((9, 1, 1, 1) if shared else x.shape)
    c.check(rng, op, lambda x: x * h.double(mask) / 0.75, [x])
