import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import ops
from tests import helpers as h
from tests.ops.operators import checking as c


def tensor(rng, least=1, empty=0.06):
    shape = c.some_shape(rng, int(rng.integers(least, 5)), empty=empty)
    return c.values(rng, shape, h.pick(rng, c.TYPES), special=0.3)


@pytest.mark.parametrize("seed", range(70))
def test_views_and_their_gradients(seed):
    rng = np.random.default_rng(seed)
    x = tensor(rng)
    axis, order = int(rng.integers(x.ndim)), rng.permutation(x.ndim).tolist()
    size, wider = x.shape[axis], (2, *(3 if n == 1 else n for n in x.shape))
    start, stop, step = (
        int(rng.integers(-3, 3)),
        h.pick(rng, [None, -1, 9]),
        int(rng.integers(1, 4)),
    )
    part = (*[slice(None)] * axis, slice(start, stop, step))
    op, reference = [
        (ops.Reshape(x.shape[::-1]), lambda x: x.reshape(x.shape[::-1])),
        (ops.Permute(order), lambda x: x.permute(order)),
        (ops.Expand(wider), lambda x: x.expand(wider)),
        (ops.Slice(axis, start, stop, step), lambda x: x[part]),
        (
            ops.Split((size // 3, size - size // 3), axis),
            lambda x: x.tensor_split([size // 3], axis),
        ),
        (ops.Roll(start, axis), lambda x: x.roll(start, axis)),
        (ops.Contiguous(order), torch.clone),
    ][seed % 7]
    c.check(rng, op, reference, [x], slack=4)


@pytest.mark.parametrize("seed", range(16))
def test_concat_is_one_kernel(seed):
    rng = np.random.default_rng(seed)
    first = tensor(rng)
    axis = int(rng.integers(first.ndim))
    shapes = [(*first.shape[:axis], n, *first.shape[axis + 1 :]) for n in (1, 0, 3)]
    parts = [first, *(c.values(rng, shape, h.pick(rng, c.TYPES)) for shape in shapes)]
    result = c.check(rng, ops.Concat(axis), lambda *parts: torch.cat(parts, axis), parts)
    assert h.names(result).count("Concat") == (result.outputs[0].size > 0)


@pytest.mark.parametrize("seed", range(16))
def test_constant_padding_and_cropping(seed):
    rng = np.random.default_rng(seed)
    x = tensor(rng, empty=0)
    pads = np.array([rng.integers(-(n > 2), 3, 2) for n in x.shape])
    op = ops.Pad(pads.ravel(), -1.5)
    c.check(rng, op, lambda x: F.pad(x, pads[::-1].ravel().tolist(), value=-1.5), [x])


@pytest.mark.parametrize("seed", range(12))
def test_slice_scatter(seed):
    rng = np.random.default_rng(seed)
    base = tensor(rng)
    axis, start, step = int(rng.integers(base.ndim)), int(rng.integers(2)), int(rng.integers(1, 4))
    part = c.values(
        rng, base[(*[slice(None)] * axis, slice(start, None, step))].shape, base.dtype.name
    )
    op = ops.SliceScatter(axis, start, None, step)
    c.check(
        rng, op, lambda base, part: base.slice_scatter(part, axis, start, None, step), [base, part]
    )


def test_a_copy_keeps_every_bit_of_an_int64():
    a = np.random.default_rng(0).integers(-(2**62), 2**62, (19, 40))
    (b,), _ = h.run(ops.Permute((1, 0)), a)
    assert (b == a.T).all()


@pytest.mark.parametrize("seed", range(48))
def test_resampling(seed):
    rng = np.random.default_rng(seed)
    rank = 2 if seed % 8 in (3, 4, 5) else int(rng.integers(1, 4))
    sizes = rng.integers(4, {1: 90, 2: 13, 3: 7}[rank], rank).tolist()
    x = c.values(
        rng, (h.pick(rng, [0, 1, 2, 2, 2]), h.pick(rng, [1, 3, 18]), *sizes), h.pick(rng, c.TYPES)
    )
    out = [h.pick(rng, [1, n // 2, n, 2 * n, n + 3]) for n in sizes]
    kernel, stride = (rng.integers(1, 4, rank).tolist() for _ in range(2))
    window = kernel, stride, [k // 2 * (seed % 3 > 0) for k in kernel], seed % 5 == 0, seed % 7 < 4
    corners, pads = bool(rng.integers(2)), rng.integers(0, 4, (rank, 2))
    ours, theirs = h.pick(rng, [("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular")])
    op, reference = [
        (ops.AvgPool(*window), lambda x: getattr(F, f"avg_pool{rank}d")(x, *window)),
        (ops.AdaptiveAvgPool(out), lambda x: getattr(F, f"adaptive_avg_pool{rank}d")(x, out)),
        (ops.Resize(out), lambda x: F.interpolate(x, out)),
        (ops.Resize(out, "nearest-exact"), lambda x: F.interpolate(x, out, mode="nearest-exact")),
        (
            ops.Resize(out, "linear", corners),
            lambda x: F.interpolate(x, out, None, "bilinear", corners),
        ),
        (
            ops.Resize(out, "cubic", corners),
            lambda x: F.interpolate(x, out, None, "bicubic", corners),
        ),
        (
            ops.MirrorPad([0] * 4 + pads.ravel().tolist(), ours),
            lambda x: F.pad(x, pads[::-1].ravel().tolist(), theirs),
        ),
        (ops.Flip((1, -1)), lambda x: x.flip(1, -1)),
    ][seed % 8]
    c.check(rng, op, reference, [x], slack=8)


@pytest.mark.parametrize("seed", range(40))
def test_indexing(seed):
    rng = np.random.default_rng(seed)
    x = c.values(rng, c.some_shape(rng, int(rng.integers(1, 4)), 600, 0), h.pick(rng, c.TYPES))
    axis = int(rng.integers(x.ndim))
    index = rng.integers(0, x.shape[axis], [min(n, h.pick(rng, [0, 3, 9, 9, 40])) for n in x.shape])
    rows = np.asarray(rng.integers(0, x.shape[axis], h.pick(rng, [(), (7,), (2, 5)])))
    table, source = c.values(rng, (11, 70), x.dtype.name), c.values(rng, index.shape, x.dtype.name)
    distinct = np.argsort(rng.random(x.shape), axis)[tuple(map(slice, index.shape))]
    op, reference, arrays = [
        (ops.Gather(axis), lambda x, i: x.gather(axis, i), [x, index]),
        (ops.IndexSelect(axis), lambda x, i: x[(*[slice(None)] * axis, i)], [x, rows]),
        (ops.Embedding(0), lambda w, i: F.embedding(i, w, 0), [table, np.asarray(rows % 11, "i4")]),
        (ops.Scatter(axis, True), lambda x, i, s: x.scatter_add(axis, i, s), [x, index, source]),
        (ops.Scatter(axis), lambda x, i, s: x.scatter(axis, i, s), [x, distinct, source]),
    ][seed % 5]
    c.check(rng, op, reference, arrays, slack=4)


@pytest.mark.parametrize("index", [-1, -10, 10, 2**32 + 1, -(2**32)])
def test_an_embedding_refuses_an_index_that_is_no_row(tmp_path, index):
    table, indices = np.zeros((10, 4), "f2"), np.array([1, index])
    specs = (npusim.TensorSpec(a.shape, a.dtype) for a in (table, indices))
    npusim.lower(ops.Embedding(), *specs).save(tmp_path / "rows.npu")
    for workload in ops.Embedding(), npusim.load_program(tmp_path / "rows.npu"):
        with pytest.raises(npusim.Error, match=f"an index is {index}, but must be from 0 to 9$"):
            npusim.run(workload, table, indices)


def test_an_embedding_counts_from_the_end_if_asked_to():
    table, indices = np.arange(40, dtype="f2").reshape(10, 4), np.array([1, -1, -10])
    (rows,), _ = h.run(ops.Embedding(from_end=True), table, indices)
    h.assert_exact(rows, table[indices])


def test_the_time_of_a_gather_does_not_depend_on_its_indices():
    table = np.zeros((500, 64), np.float16)
    same, apart = (
        npusim.run(ops.Embedding(), table, i) for i in (np.zeros(99, int), np.arange(99))
    )
    assert same.cycles == apart.cycles


@pytest.mark.parametrize("arguments", [(0, 0), (0, 5), (3, 70_000, 1), (9, -9, -2), (0.5, 3, 0.25)])
def test_ranges(arguments):
    expected = torch.arange(*arguments).numpy()
    (found,), _ = h.run(ops.Arange(*(*arguments, 1)[:3], expected.dtype))
    assert found.dtype == expected.dtype and (found == expected).all()


def test_a_program_with_constants_saves_and_loads(tmp_path):
    x = np.arange(12, dtype="f4").reshape(1, 1, 12)
    npusim.lower(ops.Flip(2), npusim.TensorSpec(x.shape, "float32")).save(tmp_path / "flip.npu")
    assert (
        npusim.run(npusim.load_program(tmp_path / "flip.npu"), x).outputs[0] == x[..., ::-1]
    ).all()
