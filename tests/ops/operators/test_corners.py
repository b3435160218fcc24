"""Where the plain formula would be wrong, and mistakes in a user's own op."""

import numpy as np
import pytest
import torch

import npusim
from npusim import ops


def run(op, *arrays):
    return npusim.run(op, *arrays).outputs[0]


def own(formula):
    return type("Own", (ops.Elementwise,), {"formula": lambda self, x: formula(x)})()


@pytest.mark.parametrize(
    "op, reference",
    [
        (ops.Remainder(), torch.remainder),
        (ops.Remainder(trunc=True), torch.fmod),
        (ops.FloorDiv(), torch.floor_divide),
    ],
)
def test_remainders_of_floats_are_exact(op, reference):
    a, b = np.meshgrid(
        np.float32([1e9, 1, -1, 0, -7.5, 12345.678]), np.float32([7, 0.1, np.inf, -3, 0])
    )
    np.testing.assert_allclose(run(op, a, b), reference(torch.tensor(a), torch.tensor(b)), 2e-7)


def test_powers_of_integers_are_exact():
    a, b = np.int32([5, 7, -3, 2, -1, 1, 3]), np.int32([10, 9, 19, 30, 101, -4, 0])
    np.testing.assert_array_equal(run(ops.Pow(), a, b), torch.tensor(a) ** torch.tensor(b))


@pytest.mark.parametrize("x", [np.ones(5, bool), np.full(5, 100, np.int8)])
def test_a_sum_of_small_integers_is_int64(x):
    found = run(ops.ReduceSum(), x)
    assert found == x.sum() and found.dtype == np.int64


def test_equality_in_a_formula_compares_elements():
    x = np.float32([0, 1, 2])
    np.testing.assert_array_equal(run(own(lambda x: x * (x != 1) + (x == x * x)), x), [1, 1, 2])


@pytest.mark.parametrize(
    "op, words",
    [
        (own(lambda x: None), "Own gives None"),
        (own(lambda x: np.ones(3) * x), "must be an expression or a number"),
        (own(lambda x: x**2), "maths.power"),
        (own(lambda x: x.sum(9)), "axis is 9"),
    ],
)
def test_a_mistake_in_a_formula_is_named(op, words):
    with pytest.raises(npusim.Error, match=words):
        run(op, np.ones(3, "f"))


def test_an_optimiser_names_the_state_that_it_needs():
    with pytest.raises(npusim.Error, match="w, grad, momentum_buffer"):
        run(ops.ApplyMomentum(), np.ones(3, "f"), np.ones(3, "f"))
