"""Instructions that the compiler may not reach, by hand: their effects, limits and rates."""

import numpy as np
import pytest

import npusim
from npusim import TensorSpec
from npusim.isa.instructions import MNEMONICS
from npusim.isa.memory import Address

X = np.linspace(0.25, 16, 128, dtype="f4")
CHIP = npusim.load_chip("ascend910b2")


def computed(emit, x=X, count=None):
    """What `emit(core, dst, src)` leaves in a dst that starts as a copy of x."""
    builder = npusim.Builder()
    source = builder.input("x", TensorSpec(x.shape, x.dtype))
    target = builder.output("y", TensorSpec(x.shape, x.dtype))
    core = builder.kernel("Test", "vector").core()
    dst, src = (core.alloc("ub", x.nbytes) for _ in range(2))
    core.copy(src, source, x.nbytes)
    core.copy(dst, source, x.nbytes)
    core.barrier()
    emit(core, dst, src)
    core.barrier()
    core.copy(target, dst, x.nbytes)
    return npusim.run(builder.build(), x).outputs[0][:count]


def test_reciprocals_are_approximate():
    for mnemonic, exact in (("vrec", 1 / X), ("vrsqrt", X**-0.5)):
        y = computed(lambda core, dst, src, m=mnemonic: getattr(core, m)(dst, src, "float32", 16))
        assert 1e-5 < np.abs(y / exact - 1).max() < 1e-4


def test_activations_and_axpy():
    x = X - 8
    assert (computed(lambda c, d, s: c.vrelu(d, s, "float32", 16), x) == x.clip(0)).all()
    assert (
        computed(lambda c, d, s: c.vlrelu(d, s, 0.5, "float32", 16), x) == np.maximum(x, x / 2)
    ).all()
    assert (computed(lambda c, d, s: c.vaxpy(d, s, 2, "float32", 16), x) == 3 * x).all()


def test_a_mask_limits_every_repeat_and_leaves_the_rest():
    y = computed(
        lambda c, d, s: c.vmuls(d, s, 2, "float32", 8, 2, dst_step=256, src_step=256, mask=5)
    )
    assert (y == X * np.where(np.arange(128) % 64 < 5, 2, 1)).all()


def test_reductions_of_pairs_blocks_and_repeats():
    x = np.random.default_rng(0).permutation(128).astype("f4")
    for op, span, width in (("sum", "pair", 2), ("max", "block", 8), ("min", "repeat", 64)):
        y = computed(
            lambda c, d, s, a=(op, span): c.vreduce(d, s, *a, "float32", 128), x, 128 // width
        )
        assert (y == getattr(x.reshape(-1, width), op)(1)).all()
    y = computed(lambda c, d, s: c.vreduce(d, s, "max", "repeat", "float32", 50, index=True), x)
    assert (y[0], y.view("u4")[1]) == (x[:50].max(), x[:50].argmax())


def test_a_gather_by_byte_offsets():
    x = np.arange(64, dtype="i4")[::-1] * 4
    y = computed(lambda c, d, s: c.vgather(d, s, s, "int32", 64, 64, offsets=True), x.copy())
    assert (y == x[x // 4]).all()


def two_cores(emit):
    builder = npusim.Builder()
    x, y = (
        builder.input("x", TensorSpec((2, 8), "float32")),
        builder.output("y", TensorSpec((8,), "float32")),
    )
    kernel = builder.kernel("Meet", "vector")
    for index in range(2):
        core = kernel.core()
        ub = core.alloc("ub", 32)
        core.copy(ub, x + 32 * index, 32)
        core.barrier()
        emit(core, index, y, ub)
    return builder.build()


def largest(meet):
    def emit(core, index, y, ub):
        if index == 1:
            core.copy(y, ub, 32)
        if index in meet:
            core.sync_all()
        if index == 0:
            core.copy(y, ub, 32, atomic="float32", atomic_op="max")

    return two_cores(emit)


def test_cores_that_meet_see_each_others_results_and_keep_their_own_buffers():
    x = np.random.default_rng(0).standard_normal((2, 8)).astype("f4")
    assert (npusim.run(largest((0, 1)), x).outputs[0] == x.max(0)).all()
    assert "race" in [finding.kind for finding in npusim.check(largest(()))]
    assert "core 1 never comes to" in npusim.check(largest((0,)))[0].message


@pytest.mark.parametrize(
    "emit, words",
    [
        (lambda c, d, s: c.vadd(d, s, s, "float32", 16, mask=3), "with a mask has at most 8"),
        (lambda c, d, s: c.vexp(d, s, "float32", 8, mask=65), "0 to 64 elements"),
        (lambda c, d, s: c.vexp(d, s, "int32", 8), "vexp takes float16"),
        (lambda c, d, s: c.vand(d, s, s, "float32", 8), "vand takes int16, int32"),
        (lambda c, d, s: c.vreduce(d, s, "max", "pair", "float32", 8), "only be summed"),
    ],
)
def test_limits(emit, words):
    with pytest.raises(npusim.Error, match=words):
        computed(emit)


UB = Address("ub")
# Cycles for a repeat of float16 and of float32, from the vendor's msKPP microbenchmarks.
RATES = [
    *((name, (UB, UB), 4, 2) for name in ("vexp", "vln", "vsqrt")),
    *((name, (UB, UB), 1, 1) for name in ("vrec", "vrsqrt", "vabs", "vrelu")),
    *((name, (UB, UB, 1.0), 1, 1) for name in ("vadds", "vmuls", "vmaxs", "vmins", "vlrelu")),
    ("vdiv", (UB, UB, UB), 4, 4),
    ("vaxpy", (UB, UB, 1.0), 2, 2),
    ("vcmp", (UB, UB, UB, "lt"), 2, 2),
    ("vselect", (UB, UB, UB, UB), 2, 2),
]


@pytest.mark.parametrize("mnemonic, operands, half, single", RATES)
def test_published_rates(mnemonic, operands, half, single):
    costs = (MNEMONICS[mnemonic](*operands, t, 800).cost(CHIP) for t in ("float16", "float32"))
    assert [cost.cycles / 100 for cost in costs] == [half, single]


def test_a_kernel_counts_what_its_instructions_did():
    spec = TensorSpec((1024,), "float32")
    (kernel,) = npusim.run(npusim.ops.Add(), spec, spec).kernels
    assert kernel._activity == {
        ("bytes", "gm"): 3 * 4096,
        ("bytes", "ub"): 6 * 4096,
        ("vector", "float32"): 1024,
    }
