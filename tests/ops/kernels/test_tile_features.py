"""Slices and transposes of tiles, rows by index, int8 products, indices and counted buffers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import npusim
from npusim import TensorSpec
from npusim.ops import TileOp, maths

CHIPS = ("ascend910a", "ascend910b2", "ascend950")
RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Written(TileOp):
    inputs = ("a",)
    optional = ("b", "c")
    body: Any
    result: TensorSpec

    def infer(self, *specs):
        return [self.result]

    def kernel(self, core, a, b, c, y):
        self.body(core, *(x for x in (a, b, c) if x is not None), y)


def check(body, arrays, expected, chip):
    op = Written(body, TensorSpec(expected.shape, expected.dtype))
    specs = [TensorSpec(array.shape, array.dtype) for array in arrays]
    program = npusim.lower(op, *specs, chip=chip, tiling={"cores": 3})
    assert npusim.check(program, strict=True) == []
    result = npusim.run(program, *arrays)
    np.testing.assert_array_equal(result.outputs[0], expected)
    return result


def whole(function):
    def body(core, *tensors):
        for _ in core.share(1):
            core.store(tensors[-1], function(core, *map(core.load, tensors[:-1])))

    return body


VIEWS = {
    "first columns": lambda x: x[:, :16],
    "later columns": lambda x: x[:, 32:39],
    "unaligned": lambda x: x[:, 3:30],
    "strided": lambda x: x[1::3, ::2],
    "rows": lambda x: x[5:-2],
    "one column": lambda x: x[:, -1:] + x[:, :1],
    "one row": lambda x: x[3:4] * x,
    "transposed": lambda x: x.T,
    "there and back": lambda x: (x.T[2:20] * 2).T,
    "of a comparison": lambda x: (x > 0)[:4, 1:].T * x[:39, :4],
}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_tile_is_sliced_and_transposed_as_an_array_is(name, dtype, chip):
    x, view = RNG.integers(-9, 9, (41, 40)).astype(dtype), VIEWS[name]
    check(whole(lambda _, tile: view(tile)), [x], view(x), chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_product_and_its_operands_are_too(chip):
    a, b = (RNG.integers(-3, 3, (n, 48)).astype("float16") for n in (33, 64))
    for view in (lambda p: p[:, 16:] + 1, lambda p: p[3:20, 5:9], lambda p: p.T):
        body = whole(lambda core, a, b, view=view: view(core.matmul(a, b.T)))
        check(body, [a, b], view(a @ b.T), chip)
    body = whole(lambda core, a, b: core.matmul(a[:, :16], b[:16]))
    check(body, [a, b], a[:, :16] @ b[:16], chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_argmax_and_round(chip):
    x = RNG.integers(-9, 9, (19, 300)).astype("float32") / 2
    check(whole(lambda _, tile: round(tile)), [x], x.round(), chip)
    x[3, 77] = x[3, 100] = np.nan
    for axis in (0, 1):
        expected = x.argmax(axis, keepdims=True).astype("int32")
        check(whole(lambda _, tile, axis=axis: tile.argmax(axis=axis)), [x], expected, chip)
    expected = x.argmin(1, keepdims=True).astype("int32")
    check(whole(lambda _, tile: tile.argmin(axis=-1)), [x], expected, chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_indices_are_made_on_the_chip(chip):
    def body(core, a, y):
        for rows, columns in core.share(a.shape, (5, 1000)):
            places = core.indices(rows, 0) * 7 + core.indices(columns, 1)
            core.store(y[rows, columns], core.load(a[rows, columns]) + places)

    a = RNG.integers(0, 9, (23, 2500)).astype("int32")
    expected = a + np.arange(23, dtype="int32")[:, None] * 7 + np.arange(2500, dtype="int32")
    assert check(body, [a], expected, chip).kernels[0].bytes["gm>ub"] == a.nbytes


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("transposed", [False, True])
def test_int8_products_are_exact_in_int32(chip, transposed):
    a, b = (RNG.integers(-128, 128, shape).astype("int8") for shape in ((50, 3000), (3000, 40)))
    a[0], b[:, 0] = -128, -127  # a sum that float32 cannot hold
    a[0, 0] = 1

    def body(core, a, b, y):
        for rows in core.share(50, 32):
            total = None
            for part in core.steps(3000, 512):
                right = core.load(b[:, part]).T if transposed else core.load(b[part])
                total = core.matmul(core.load(a[rows, part]), right, total)
            core.store(y[rows], total + 1 if transposed else total)

    expected = a.astype("int32") @ b.astype("int32") + int(transposed)
    check(body, [a, b.T.copy() if transposed else b], expected, chip)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("width", "kind"), [(32, "int32"), (21, "int64"), (1, "int64")])
def test_rows_are_loaded_and_stored_by_index(chip, width, kind):
    table = RNG.integers(-9, 9, (400, width)).astype("float16")
    index, unique = RNG.integers(0, 400, 300).astype(kind), RNG.permutation(400)[:300].astype(kind)

    def gather(core, table, index, y):
        for rows in core.share(300, 280):
            core.store(y[rows], core.load(table[core.load(index[rows])]) * 2)

    def scatter(core, x, index, y, add=False):
        for rows in core.share(300, 70):
            core.store(y[core.load(index[rows, None])], core.load(x[rows]), add=add)

    check(gather, [table, index], table[index] * 2, chip)
    placed, summed = np.zeros_like(table), np.zeros_like(table)
    placed[unique] = table[:300]
    np.add.at(summed, index, table[:300])
    check(scatter, [table[:300], unique], placed, chip)
    check(lambda *given: scatter(*given, add=True), [table[:300], index], summed, chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_picked_rows_go_to_the_cube_and_a_wrong_index_is_an_error(chip):
    table, w = (RNG.integers(-3, 3, (n, 32)).astype("float16") for n in (90, 16))
    index = RNG.integers(0, 90, 40).astype("int32")

    def body(core, table, index, w, y):
        for _ in core.share(1):
            rows = core.load(table[core.load(index), 16:])
            core.store(y, core.matmul(rows, core.load(w)))

    check(body, [table, index, w], table[index, 16:] @ w, chip)
    with pytest.raises(IndexError, match="an index is 90"):
        check(body, [table, np.full_like(index, 90), w], table[index], chip)
    computed = lambda core, table, index, y: core.load(table[core.load(index) + 1])  # noqa: E731
    with pytest.raises(npusim.Error, match=r"test_tile_features.py, line \d+: rows are picked"):
        check(computed, [table, index], table, chip)


class Buffered(TileOp):
    tunable = {"buffers": (3, 2, 1)}

    def kernel(self, core, x, y, buffers):
        for rows in core.share(x.shape[0], 2):
            tile = core.load(x[rows], buffers=buffers)
            core.store(y[rows], maths.exp(tile.to("float32")), buffers=buffers)


def test_a_tile_has_as_many_buffers_as_it_is_given():
    x, cycles = RNG.standard_normal((24, 2048)).astype("float16"), []
    for buffers in (1, 2, 3, 4):
        tiling = {"buffers": buffers, "cores": 1}
        copies = [
            s.text.split()
            for s in npusim.debug(Buffered(), x, tiling=tiling)
            if s.mnemonic == "copy"
        ]
        assert len({words[1] for words in copies if "ub[" in words[1]}) >= buffers
        result = npusim.run(Buffered(), x, tiling=tiling, check=True)
        np.testing.assert_allclose(result.outputs[0], np.exp(x.astype("float32")), rtol=1e-3)
        cycles.append((result.cycles, result.kernels[0].peak_buffers["ub"]))
    assert cycles[0][0] > cycles[1][0] >= cycles[2][0] * 0.99
    assert cycles[1][1] < cycles[2][1] < cycles[3][1]
    wide = TensorSpec((24, 8192), "float16")
    assert npusim.run(Buffered(), wide, tiling={"buffers": 2, "cores": 1}).cycles
    with pytest.raises(npusim.Error, match="use smaller tiles"):
        npusim.run(Buffered(), wide, tiling={"buffers": 5, "cores": 1})


AS_A_NUMBER = {
    "factor": lambda x, b: x * b,
    "divisor": lambda x, b: x / 2**b,
    "term": lambda x, b: x - b,
    "threshold": lambda x, b: x * (x > b),
    "bits": lambda x, b: x * ((b & 1) + (b >> 1) + (1 << b) + (b ^ 3 | 4)),
    "functions": lambda x, b: x + abs(b - 2) ** 2 + sum(divmod(b, 3)) + round(+b),
}


@pytest.mark.parametrize("use", AS_A_NUMBER)
def test_a_grids_index_is_a_number_like_any_other(use):
    x, function = RNG.integers(-4, 5, (7, 20)).astype("float32"), AS_A_NUMBER[use]

    def body(core, a, y):
        for b in core.grid(7):
            core.store(y[b], function(core.load(a[b]), b))

    check(body, [x], np.stack([function(x[b], b) for b in range(7)]), "ascend910b2")


def test_negative_symbolic_indices_count_from_the_end():
    x = RNG.integers(-4, 5, (4, 40, 20)).astype("float32")

    def body(core, a, y):
        for b in core.grid(4):
            for t in core.loop(40):
                core.store(y[b, t], core.load(a[b - 1, -1 - t, b - 20 : b - 4]))

    expected = np.stack([x[b - 1, ::-1, b - 20 : b - 4] for b in range(4)])
    check(body, [x], expected, "ascend910b2")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda core, a: core.laod(a), "core has no laod; core has share"),
        (lambda core, a: core.load(a).exp(), r"a tile has no exp; use maths.exp\(tile\)"),
        (lambda core, a: core.load(a).astype("float16"), r"use tile.to\(dtype\)"),
        (lambda core, a: core.load(a).var(1), "a tile has no var; a tile takes"),
        (lambda core, a: core.load(a) @ core.load(a), "use core.matmul"),
        (lambda core, a: core.load(a).sum(1, keepdims=True), "take only `axis`"),
        (lambda core, a: np.exp(core.load(a)), "use npusim.ops.maths"),
        (lambda core, a: float(core.load(a)), "not 'Expr'; a tile takes"),
        (lambda core, a: len(a), r"no len\(\); use .shape"),
        (lambda core, a: a[: a.size / 16], "must be a whole number"),
    ],
)
def test_a_habit_from_numpy_is_refused_at_its_line(mistake, words):
    op = Written(lambda core, a, y: mistake(core, a), TensorSpec((8, 8), "float32"))
    with pytest.raises(npusim.Error, match=rf"test_tile_features.py, line \d+: .*{words}"):
        npusim.run(op, op.result)


def test_a_kernels_other_errors_keep_their_type():
    op = Written(lambda core, a, y: a.shape.rows, TensorSpec((8, 8), "float32"))
    with pytest.raises(AttributeError, match="'tuple' object"):
        npusim.run(op, op.result)
