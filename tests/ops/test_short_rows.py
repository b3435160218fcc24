"""Copies, lookups, scatters and sorts within short rows, which take no burst for each element."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import ops
from npusim.ops.operators.sorting import Sort
from tests import helpers as h
from tests.frontends.against_eager import assert_as_eager
from tests.ops.operators import checking as c
from tests.ops.test_cliffs import CHIP, SMALL_UB, bytes_us, empty, gradient_of, randn, timed

SEEDS = range(8)
TYPES = ["float16", "bfloat16", "float32", "int16", "int32", "int64", "uint8"]


def some_rows(rng, dtype=None, lengths=(1, 2, 3, 5, 8, 13, 35)):
    """With the axis of the short rows."""
    shape = [h.pick(rng, [2, 7]), h.pick(rng, [19, 45]), h.pick(rng, [1, 3])]
    axis = h.pick(rng, [3, 3, 2, 0])
    shape.insert(axis, h.pick(rng, lengths))
    dtype = dtype or h.pick(rng, TYPES)
    x = c.values(rng, shape, "float32", 30, special="float" in dtype)
    return (x if "float" in dtype else x.astype(int)).astype(c.numpy_dtype(dtype)), axis


def assert_exact(rng, op, reference, *arrays):
    chip = h.pick(rng, [*map(npusim.load_chip, h.GENERATIONS), SMALL_UB, h.eager("ascend950")])
    c.check(rng, op, reference, arrays, gradients=[], slack=0, chip=chip)


def resized(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


@pytest.mark.parametrize("seed", SEEDS)
def test_copies_by_gathers_are_exact(seed, monkeypatch):
    monkeypatch.setattr("npusim.ops.kernels.lowering.Lowering.fastest", lambda _, ways, f: ways[-1])
    rng = np.random.default_rng(seed)
    x, axis = some_rows(rng, h.pick(rng, TYPES[:-1]))  # bytes are not gathered
    pads = [0, 0, 0, 0, 2, 0, 1, int(rng.integers(-1, 3))]
    assert_exact(rng, ops.Pad(pads, 7), lambda x: F.pad(x, pads[6:] + pads[4:6], value=7), x)
    assert_exact(rng, ops.Roll(2, axis), lambda x: x.roll(2, axis), x)
    assert_exact(rng, ops.Contiguous((0, 1, 3, 2)), lambda x: x, x)
    part = np.flip(x.take(range(0, x.shape[axis], 2), axis)).copy()
    op = ops.SliceScatter(axis, step=2)
    assert_exact(rng, op, lambda x, part: x.slice_scatter(part, axis, step=2), x, part)


@pytest.mark.parametrize("seed", SEEDS)
def test_lookups_are_exact(seed):
    rng = np.random.default_rng(seed)
    x, axis = some_rows(rng)
    size, kind = x.shape[axis], h.pick(rng, ["int32", "int64"])
    index = rng.integers(-size, size, resized(x, axis, h.pick(rng, [1, 9]))).astype(kind)
    assert_exact(rng, ops.Gather(axis), lambda x, at: x.gather(axis, at.long() % size), x, index)
    some = index.ravel()[:11]
    assert_exact(rng, ops.IndexSelect(axis), lambda x, at: x.index_select(axis, at % size), x, some)
    table = x.reshape(size, -1)[:, :3].copy()
    assert_exact(rng, ops.Embedding(), lambda w, at: F.embedding(at, w), table, index % size)


@pytest.mark.parametrize("seed", SEEDS)
def test_scatters_add_up_or_keep_the_last(seed):
    rng = np.random.default_rng(seed)
    x, axis = some_rows(rng)
    size = x.shape[axis]
    index = rng.integers(-size, size, resized(x, axis, h.pick(rng, [1, 6])))
    source = rng.choice(x.ravel(), index.shape)
    put = lambda x, at, source: x.scatter(axis, at % size, source)  # noqa: E731
    assert_exact(rng, ops.Scatter(axis), put, x, index, source)
    add = lambda x, at, source: x.scatter_add(axis, at % size, source)  # noqa: E731
    c.check(rng, ops.Scatter(axis, True), add, [x, index, source], gradients=[], slack=4)


@pytest.mark.parametrize("op", [ops.Gather(1), ops.Scatter(1)], ids=repr)
def test_an_index_out_of_range_is_still_an_error(op):
    x, index = np.zeros((300, 5), np.float32), np.zeros((300, 5), np.int64)
    index[7, 2] = 5
    with pytest.raises(npusim.Error, match="an index is 5, but must be from -5 to 4"):
        npusim.run(op, *(x, index, x)[: len(op.inputs)])


@pytest.mark.parametrize("seed", SEEDS)
def test_tiny_rows_are_sorted_stably(seed):
    rng, descending = np.random.default_rng(seed), bool(seed % 2)
    x, axis = some_rows(rng, lengths=(1, 2, 3, 8))
    x, count = np.moveaxis(x, axis, -1).copy(), int(rng.integers(1, x.shape[axis] + 1))
    x[..., 0] = x[..., -1]

    def first(x):
        return [y[..., :count] for y in x.sort(stable=True, descending=descending)]

    assert_exact(rng, Sort(descending, count), first, x)


@pytest.mark.parametrize("shape, axis", [((9, 70), 1), ((2, 40, 300), 1), ((50, 3, 7), 1)])
def test_a_sorts_gradient_goes_back_to_each_place(shape, axis):
    assert_as_eager(lambda x: x.sort(dim=axis, stable=True), randn(*shape, grad=True), exact=True)


@pytest.mark.parametrize("chip", h.GENERATIONS[1:])
def test_slices_of_short_rows_are_packed_before_they_are_computed_on(chip):
    def function(x):
        return x[..., :2] * x[..., 3:], x.mT[:, 1:4].amax(1)

    assert_as_eager(function, randn(3, 700, 5), exact=True, chip=chip)


X, INDEX = empty(2**18, 7), empty(2**18, 7, dtype=torch.int64)
CALLS = {
    "slice": (lambda x: x[:, :4].contiguous(), [X], 2),
    "add": (lambda x: x[:, :3] + x[:, 4:], [X], 6),
    "roll": (lambda x: x.roll(1, -1), [X], 3),
    "gather": (lambda x, at: x.gather(1, at), [X, INDEX], 2),
    "scatter": (lambda x, at: x.scatter_add(1, at, x), [X, INDEX], 8),
    "sort": (gradient_of(lambda x: x.sort(1)[0]), [empty(2**12, 500)] * 2, 80),
}


@pytest.mark.parametrize("name", CALLS)
def test_short_rows_take_a_few_times_their_bytes(name):
    function, inputs, most = CALLS[name]
    assert timed(function, *inputs, chip=CHIP).time_us < 12 + most * bytes_us(*inputs)


def test_places_are_transposed_before_they_are_widened_to_int64():
    x = empty(2**21, 7)
    assert timed(lambda x: x.argmax(1), x).time_us < 12 + 4 * bytes_us(x)
    for chip in h.GENERATIONS:
        assert_as_eager(lambda x: x.max(1), randn(3000, 7, grad=True), exact=True, chip=chip)
