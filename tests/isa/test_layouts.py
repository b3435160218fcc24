"""Layouts against index formulas written from their definitions, one element at a time."""

from math import lcm

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, isa, ops
from tests import helpers as h


def up(a, b):
    return -(-a // b)


def activation(shape, c0, groups):
    n, c, *depth, height, width = shape
    return (n, *depth, up(c, c0), height, width, c0), lambda i, c, *p: (
        i,
        *p[:-2],
        c // c0,
        *p[-2:],
        c % c0,
    )


def nz(shape, c0, groups):
    *batch, m, n = shape
    return (*batch, up(n, c0), up(m, 16), 16, c0), lambda *i: (
        *i[:-2],
        i[-1] // c0,
        i[-2] // 16,
        i[-2] % 16,
        i[-1] % c0,
    )


def c04(shape, c0, groups):
    co, _, kh, kw = shape

    def place(o, c, y, x):
        k = (y * kw + x) * 4 + c
        return k // c0, o // 16, o % 16, k % c0

    return (up(kh * kw * 4, c0), up(co, 16), 16, c0), place


def weight(shape, c0, groups):
    co, ci, (kd, kh, kw) = shape[0] // groups, shape[1], (1, *shape[2:])[-3:]
    e = min(lcm(lcm(ci, c0) // ci, lcm(co, 16) // co), groups)
    c1 = up(e * ci, c0)

    def place(o, c, *tap):
        (z, y, x), group = (0, *tap)[-3:], o // co
        row, col = group % e * co + o % co, group % e * ci + c
        return (
            (((group // e * kd + z) * c1 + col // c0) * kh + y) * kw + x,
            row // 16,
            row % 16,
            col % c0,
        )

    return (up(groups, e) * kd * c1 * kh * kw, up(e * co, 16), 16, c0), place


@pytest.mark.parametrize("dtype, c0", [("float16", 16), ("float32", 8), ("float8_e4m3fn", 32)])
@pytest.mark.parametrize(
    "format, formula, shape, groups",
    [
        ("NC1HWC0", activation, (2, 35, 3, 4), 1),
        ("NDC1HWC0", activation, (2, 17, 2, 3, 2), 1),
        ("FRACTAL_NZ", nz, (2, 19, 35), 1),
        ("FRACTAL_Z_C04", c04, (18, 3, 3, 5), 1),
        ("FRACTAL_Z", weight, (18, 35, 2, 3), 1),
        ("FRACTAL_Z", weight, (40, 1, 3, 3), 40),
        ("FRACTAL_Z", weight, (20, 12, 1, 2), 5),
        ("FRACTAL_Z_3D", weight, (18, 17, 2, 1, 3), 1),
        ("FRACTAL_Z_3D", weight, (24, 8, 2, 2, 1), 3),
    ],
)
def test_pack_and_transdata_put_each_element_where_the_formula_says(
    format, formula, shape, groups, dtype, c0
):
    array, (stored, place) = (
        h.normal(np.random.default_rng(0), shape, dtype),
        formula(shape, c0, groups),
    )
    expected = np.zeros(stored, array.dtype)
    for index in np.ndindex(shape):
        expected[place(*index)] = array[index]
    spec = TensorSpec(shape, dtype, format, groups=groups)
    assert spec.storage_shape == stored
    h.assert_exact(isa.pack(array, spec), expected)
    h.assert_exact(isa.unpack(expected, spec), array)
    h.assert_exact(npusim.run(ops.TransData(format, groups), array).outputs[0], expected)


@pytest.mark.parametrize(
    "arguments, words",
    [
        (((2, -1), "float16"), "at least 0"),
        (((2, 1.5), "float16"), "whole number"),
        ((7, "float16"), "tuple"),
        (((1,) * 9, "float16"), "limit is 8"),
        (((2,), "float64"), "convert it"),
        (((2, 3), "float16", "NC1HWC0"), "needs 4 axes"),
        (((2, 3), "float16", "NZ"), "unknown format"),
        (((2, 5, 1, 1), "float16", "FRACTAL_Z_C04"), "up to 4"),
    ],
)
def test_a_bad_spec_is_refused(arguments, words):
    with pytest.raises(npusim.Error, match=words):
        TensorSpec(*arguments)


def test_int64_has_no_fractal_layout():
    with pytest.raises(npusim.Error, match="int64 has no fractal layout, such as NC1HWC0"):
        npusim.run(npusim.ops.TransData("NC1HWC0"), npusim.TensorSpec((1, 3, 4, 4), "int64"))
