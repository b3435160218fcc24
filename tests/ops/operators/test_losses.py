import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import ops
from tests import helpers as h
from tests.ops.operators import checking as c

REDUCTIONS = ["mean", "sum", "none"]


@pytest.mark.parametrize("seed", range(36))
def test_softmax_on_any_axis(seed):
    rng = np.random.default_rng(seed)
    shape = c.some_shape(rng, int(rng.integers(1, 5)), 4000)
    axis, x = int(rng.integers(len(shape))), c.values(rng, shape, h.pick(rng, c.TYPES))
    kind, reference = [(ops.Softmax, F.softmax), (ops.LogSoftmax, F.log_softmax)][seed % 2]
    c.check(rng, kind(axis), lambda x: reference(x, axis), [x], slack=8)


def test_a_safe_softmax_gives_a_masked_row_zeros():
    x = np.array([[-np.inf] * 3, [0, -np.inf, 0]], np.float32)
    assert npusim.run(ops.Softmax(safe=True), x).outputs[0].tolist() == [[0, 0, 0], [0.5, 0, 0.5]]


@pytest.mark.parametrize("seed", range(30))
def test_cross_entropy_and_nll(seed):
    rng = np.random.default_rng(seed)
    classes, dtype = h.pick(rng, [2, 10, 300]), h.pick(rng, c.TYPES)
    batch = h.pick(rng, [(), (0,), (7,), (7,), (40,), (2, 5, 3)])
    x = c.values(rng, (*batch[:1], classes, *batch[1:]), dtype)
    target = np.where(rng.random(batch) < 0.2 * bool(batch), -100, rng.integers(0, classes, batch))
    weight = np.abs(c.values(rng, (classes,), dtype)) if seed % 3 == 0 else None
    options = {"reduction": h.pick(rng, REDUCTIONS), "label_smoothing": h.pick(rng, [0.0, 0.1])}
    op, reference = ops.CrossEntropy(**options), F.cross_entropy
    if seed % 4 == 0:
        del options["label_smoothing"]
        op, reference = ops.NllLoss(**options), F.nll_loss
    c.check(rng, op, lambda *given: reference(*given, **options), [x, target, weight], [0], 8)


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(npusim.Error, match=f"an index is {label}, but must be from 0 to 4"):
        npusim.run(ops.CrossEntropy(), np.zeros((2, 5), "f4"), np.array([0, label]))


@pytest.mark.parametrize("seed", range(24))
def test_pointwise_losses(seed):
    rng = np.random.default_rng(seed)
    shape, dtype, reduction = c.some_shape(rng), h.pick(rng, c.TYPES), h.pick(rng, REDUCTIONS)
    x, target = (c.values(rng, shape, dtype, 1) for _ in range(2))
    chances = [np.asarray(1 / (1 + np.exp(a.astype("f4")))).astype(a.dtype) for a in (x, target)]
    op, reference, arrays = [
        (ops.MseLoss(reduction), F.mse_loss, [x, target]),
        (ops.BinaryCrossEntropy(reduction), F.binary_cross_entropy, chances),
        (
            ops.BinaryCrossEntropy(reduction, True),
            F.binary_cross_entropy_with_logits,
            [x, chances[1]],
        ),
    ][seed % 3]
    c.check(rng, op, lambda *given: reference(*given, reduction=reduction), arrays, slack=8)


def test_certain_and_wrong_costs_100():
    x, target = np.array([0, 1, 0, 1], "f4"), np.array([1, 0, 0, 1], "f4")
    (loss,) = npusim.run(ops.BinaryCrossEntropy("none"), x, target).outputs
    assert (
        loss.tolist()
        == F.binary_cross_entropy(*map(torch.tensor, (x, target)), reduction="none").tolist()
    )
