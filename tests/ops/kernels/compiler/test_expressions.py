"""Random expressions on small integers, which every order of summing gets exactly right."""

from dataclasses import dataclass

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.isa.stream import Repeat
from npusim.ops.kernels.compiler.expr import where
from npusim.traces.kernel import as_dict
from tests import helpers as h
from tests.ops.operators import checking as c

FORMATS = {4: ["NHWC", "NC1HWC0", "NC1HWC0", "FRACTAL_Z"], 5: ["NDHWC", "NDC1HWC0"]}


@dataclass(frozen=True)
class Mixed(ops.VectorOp):
    """Two reductions in a row, one over other axes, broadcasts and a select."""

    inputs = ("a", "b", "c")
    outputs = ("full", "rows", "mask")
    axes: tuple

    def compute(self, a, b, c):
        below = a - a.max(self.axes)
        rows = (below * b).sum(self.axes)
        return where(below < c, c, below + rows + b.min()).to("float32"), rows.to("int32"), a > c


def case(seed):
    rng = np.random.default_rng(seed)
    chip = c.some_chip(rng)
    shape = c.some_shape(rng, int(rng.integers(1, 6)), 2000 if chip.ub.size < 5000 else 60_000, 0)
    shapes = shape, *(tuple(n if rng.random() < 0.6 else 1 for n in shape) for _ in range(2))
    arrays = [h.integers(rng, own, h.pick(rng, [*c.TYPES, "int32"]), 3) for own in shapes]
    choices = [None, None, *FORMATS.get(len(shape), []), *["FRACTAL_NZ"] * (len(shape) > 1)]
    axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.5)
    return chip, axes, arrays, [h.pick(rng, choices) for _ in arrays]


@pytest.mark.parametrize("seed", range(80))
def test_any_shape_type_and_layout_gives_numpys_result(seed):
    chip, axes, arrays, formats = case(seed)
    found, _ = h.run(Mixed(axes), *arrays, chip=chip, formats=formats)
    a, b, c = (array.astype("f4").astype("f8") for array in arrays)
    below = a - a.max(axes, keepdims=True)
    rows = (below * b).sum(axes, keepdims=True)
    expected = np.where(below < c, c, below + rows + b.min()), rows, a > c
    for actual, wanted in zip(found, expected, strict=True):
        h.assert_exact(actual, wanted)


@pytest.mark.parametrize("seed", range(24))
def test_loops_and_groups_of_cores_change_no_cycle(seed):
    chip, axes, arrays, formats = case(seed)
    specs = (h.to_storage(array, format)[1] for array, format in zip(arrays, formats, strict=True))
    program = npusim.lower(Mixed(axes), *specs, chip=chip)
    fast, slow = (npusim.run(p).kernels for p in (program, h.written_out(program)))
    assert list(map(as_dict, fast)) == list(map(as_dict, slow))


def test_a_stream_with_loops_does_not_grow_with_the_tensor():
    def length(items):
        return sum(length(item.body) if isinstance(item, Repeat) else 1 for item in items)

    small, large = (
        npusim.lower(ops.Softmax(), TensorSpec((rows, 500), "float16")).kernels[0].code
        for rows in (2**16, 2**22)
    )
    assert length(large.items(0)) < 2 * length(small.items(0))
    assert len(large.stream(0)) > 50 * len(small.stream(0))
