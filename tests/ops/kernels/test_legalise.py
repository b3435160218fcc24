"""What the pass makes of an instruction has the same effect, and is within the chip's limits."""

import numpy as np
import pytest

import npusim
from npusim.isa.instructions import MNEMONICS as I
from npusim.isa.instructions import Seat
from npusim.isa.limits import excess
from npusim.isa.memory import Address, Memories
from npusim.ops.kernels.legalise import legalised, scratch_bytes
from tests import helpers as h

PART = 24 * 1024  # bytes of UB for each operand
DST, A, B, X, BITS = (Address("ub", n * PART) for n in range(5))
GM = Address("t")


def sweep(rng, operands):
    """Blocks, repeats, and each operand's stride and step. A source may be broadcast."""
    blocks, repeats = h.pick(rng, [(1, 1), (3, 7), (8, 40), (11, 5), (300, 1), (1, 300)])
    strides = [32, *(h.pick(rng, [0, 32, 64]) for _ in range(operands - 1))]
    return blocks, repeats, strides, [blocks * stride for stride in strides]


def elementwise(rng, name, dtype, *scalar):
    sources = (A, B) if name in ("veq", "vsel") else (A,)
    blocks, repeats, strides, steps = sweep(rng, 1 + len(sources))
    return [I[name](DST, *sources, *scalar, dtype, blocks, repeats, *strides, *steps)]


def choice(rng, compared, chosen):
    blocks, repeats, (to, a, b, x), (down, a_step, b_step, x_step) = sweep(rng, 4)
    mode = h.pick(rng, ["eq", "ne", "lt", "le", "gt", "ge"])
    return [
        I["vcmp"](BITS, A, B, mode, compared, blocks, repeats, a, b, a_step, b_step),
        I["vselect"](DST, BITS, X, A, chosen, blocks, repeats, to, x, a, down, x_step, a_step),
    ]


def transpose(rng):
    rows, cols, repeats = (h.pick(rng, n) for n in ([1, 5, 8, 24], [1, 9, 16, 19], [1, 3]))
    dtype, steps = h.pick(rng, ["float32", "int64"]), (192 * cols, 224 * rows)
    return [I["vtranspose"](DST, A, dtype, rows, cols, 192, 224, repeats, *steps)]


def reduction(rng, dtype):
    op, span = h.pick(
        rng, [("max", "repeat"), ("min", "repeat"), ("sum", "block"), ("max", "block")]
    )
    count, repeats = h.pick(rng, [(5, 3), (8, 70), (500, 1), *[(37, 20)] * (span == "repeat")])
    return [I["vreduce"](DST, A, op, span, dtype, count, repeats, 256)]


def copy(rng, dst, src):
    strides = [128 if end.memory != "gm" else 102 for end in (dst, src)]
    return [I["copy"](dst, src, h.pick(rng, [2, 32, 70]), h.pick(rng, [1, 9]), *strides)]


CASES = {
    "vmaxs": lambda rng: elementwise(rng, "vmaxs", "float32", h.pick(rng, [0.0, -2.0])),
    "vmins": lambda rng: elementwise(rng, "vmins", "int32", 3.0),
    "vabs": lambda rng: elementwise(rng, "vabs", "int32"),
    "vshl": lambda rng: elementwise(rng, "vshl", "int32", float(h.pick(rng, [0, 5, 31]))),
    "vshr": lambda rng: elementwise(rng, "vshr", "int32", float(h.pick(rng, [0, 1, 7, 8, 31]))),
    "veq": lambda rng: elementwise(rng, "veq", h.pick(rng, ["float16", "float32"])),
    "vsel": lambda rng: elementwise(rng, "vsel", h.pick(rng, ["float16", "float32"])),
    "integer choice": lambda rng: choice(rng, "int32", h.pick(rng, ["int32", "float32"])),
    "float choice": lambda rng: choice(rng, "float32", "int32"),
    "vtranspose": transpose,
    "vbrcb": lambda rng: [I["vbrcb"](DST, A, "int32", h.pick(rng, [1, 8, 300]))],
    "float reduction": lambda rng: reduction(rng, "float32"),
    "integer reduction": lambda rng: reduction(rng, "int32"),
    "load": lambda rng: copy(rng, h.pick(rng, [DST, Address("l1")]), GM + 6),
    "store": lambda rng: copy(rng, GM + 6, A),
    "nd2nz": lambda rng: [
        I["nd2nz"](Address("l1"), GM, "float16", 3, h.pick(rng, [16, 40]), 140_000, 96)
    ],
}


def effect(stream, chip, dtype):
    """Small whole numbers, so that sums are exact and some are equal; and some extremes."""
    rng, memories = np.random.default_rng(0), Memories(chip)
    values = rng.integers(-3, 4, 4 * PART // np.dtype(dtype).itemsize).astype(dtype)
    if "int" in dtype:
        values[::3] = rng.integers(-(2**31), 2**31, len(values[::3]))
    else:
        values[::7] = np.nan
    memories.spaces["ub"][: 4 * PART] = values.view(np.uint8)
    memories.spaces["t"] = rng.integers(0, 256, 300_000, np.uint8)
    with np.errstate(all="ignore"):
        for x in stream:
            x.execute(memories)
    return (
        memories.spaces["ub"][: 4 * PART].view(dtype),
        memories.spaces["l1"][:4096],
        memories.spaces["t"],
    )


@pytest.mark.parametrize("scratch", ["least", "usual"])
@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_has_the_same_effect_and_is_legal(name, chip, scratch):
    chip, rng = npusim.load_chip(chip), np.random.default_rng(1)
    for _ in range(12 if name != "nd2nz" or chip.has("nd2nz") else 0):
        stream = CASES[name](rng)
        legal = legalised(stream, chip, 256 if scratch == "least" else scratch_bytes(chip))
        for x in legal:
            x.validate(
                chip,
                Seat("cube" if x.dst.memory == "l1" else "vector"),
                {"t": 300_000},
            )
            assert not excess(x, chip)
        dtype = getattr(stream[0], "dtype", "int32")
        np.testing.assert_equal(effect(legal, chip, dtype), effect(stream, chip, dtype))
