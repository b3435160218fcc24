"""Runs an op and its gradient as a checked network, and holds both against PyTorch's autograd."""

import numpy as np
import torch

import npusim
from npusim import TensorSpec, ops
from npusim.isa.dtypes import FLOATS, numpy_dtype
from npusim.ops.graph.backward import add_backward
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.network import network_of
from tests import helpers as h

TYPES = ["float32", "float32", "float16", "bfloat16"]
SPECIAL = [np.inf, -np.inf, np.nan, 0.0]


def some_chip(rng):
    return h.pick(rng, [npusim.load_chip, h.eager, h.tiny])(h.pick(rng, h.GENERATIONS))


def some_shape(rng, rank=None, most=1500, empty=0.06):
    rank = int(rng.integers(0, 5)) if rank is None else rank
    while True:
        shape = [int(n) for n in rng.choice([1, 2, 3, 5, 7, 16, 17, 40, 197, 1100], rank)]
        if np.prod(shape) <= most:
            break
    if rank and rng.random() < empty:
        shape[rng.integers(rank)] = 0
    return tuple(shape)


def broadcastable(rng, shape):
    return tuple(n if rng.random() < 0.6 else 1 for n in shape)[rng.integers(len(shape) + 1) :]


def values(rng, shape, dtype, scale=2.0, special=0.0):
    array = np.array(rng.standard_normal(shape) * scale, np.float32)
    if rng.random() < special:
        array = np.where(rng.random(shape) < 0.1, rng.choice(SPECIAL, shape), array)
    return array.astype(np.float32).astype(numpy_dtype(dtype))


def _laid_out(rng, draft, name, array, fractals):
    """An input in some layout: dense in any order of its axes, or fractal."""
    value, rank = draft.input(name, TensorSpec(array.shape, array.dtype)), array.ndim
    fractal = {4: ["NC1HWC0"] * 3 + ["FRACTAL_Z"], 5: ["NDC1HWC0"]}.get(rank, []) + ["FRACTAL_NZ"]
    if rng.random() < 0.35 and fractals and rank > 1 and array.itemsize < 8:
        return ops.TransData(h.pick(rng, fractal))(value)
    if rng.random() < 0.3:
        draft.orders[name] = tuple(rng.permutation(rank).tolist())
    return value


def _torch(array, gradient):
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.name not in FLOATS:
        return torch.from_numpy(array.copy())
    return h.double(array).requires_grad_(gradient)


def assert_close(actual, expected, slack=1.0, saturates=False):
    """Within a few roundings of the element, or of the tensor's typical size."""
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    if actual.dtype.name not in FLOATS:
        return np.testing.assert_array_equal(actual, expected)
    rounding = slack * {"float32": 4e-6, "float16": 3e-3, "bfloat16": 2.4e-2}[actual.dtype.name]
    with np.errstate(over="ignore", invalid="ignore"):
        got, wanted = (a.astype("f4").astype(actual.dtype).astype("f8") for a in (actual, expected))
    if saturates and actual.dtype.itemsize < 4:
        largest = 65504 if actual.dtype.name == "float16" else 3.38e38
        got, wanted = got.clip(-largest, largest), wanted.clip(-largest, largest)
    sizes = np.abs(expected[np.isfinite(expected)])
    typical = max(1.0, np.median(sizes)) if sizes.size else 1.0
    np.testing.assert_allclose(got, wanted, rtol=rounding, atol=rounding * typical)


def check(
    rng, op, reference, arrays, gradients=None, slack=1.0, chip=None, dtype=None, layouts=True
):
    """`gradients` are the places of the inputs that get one: by default, every float array's."""
    chip, draft = chip or some_chip(rng), Draft()
    tensors = {f"x{i}": a for i, a in enumerate(arrays) if isinstance(a, np.ndarray)}
    if "saturate" in chip.features and not all(np.isfinite(a).all() for a in tensors.values()):
        chip = chip.replace({"features": [f for f in chip.features if f != "saturate"]})
    if gradients is None:
        gradients = [i for i, a in enumerate(arrays) if getattr(a, "dtype", 0) != 0]
        gradients = [i for i in gradients if arrays[i].dtype.name in FLOATS]
    inputs = [
        _laid_out(rng, draft, f"x{i}", a, layouts) if f"x{i}" in tensors else a
        for i, a in enumerate(arrays)
    ]
    leaves = [_torch(array, i in gradients) for i, array in enumerate(arrays)]
    wanted = reference(*leaves)
    wanted = list(wanted) if isinstance(wanted, tuple | list) else [wanted]
    results = draft.apply(op, *inputs)
    assert dtype in (None, results[0].dtype)
    pairs = [(v, w) for v, w in zip(results, wanted, strict=False) if w is not None]
    draft.outputs = {f"y{i}": value.name for i, (value, _) in enumerate(pairs)}
    wanted = [w for _, w in pairs]
    if gradients:
        tensors["dy"] = values(rng, results[0].shape, results[0].dtype, 1)
        seed = draft.input("dy", TensorSpec(results[0].shape, results[0].dtype))
        found = add_backward(draft, {"y0": seed}, [inputs[i].name for i in gradients])
        assert [v.dtype for v in found.values()] == [inputs[i].dtype for i in gradients]
        draft.outputs |= {f"d{name}": value.name for name, value in found.items()}
        needed = [leaves[i] for i in gradients]
        wanted += torch.autograd.grad(wanted[0], needed, h.double(tensors["dy"]))
    network = network_of(draft, "test", fractal=rng.random() < 0.5, fuse=rng.random() < 0.3)
    result = npusim.run(network, tensors, chip=chip, check=True)
    # A gradient is no better than the roundings of what it was computed from.
    narrowest = max(h.ROUNDING.get(a.dtype.name, 0) for a in result.outputs)
    for actual, expected in zip(result.outputs, wanted, strict=True):
        coarser = narrowest / max(h.ROUNDING.get(actual.dtype.name, 1), 7e-7)
        assert_close(actual, expected, slack * max(coarser, 1), "saturate" in chip.features)
    return result
