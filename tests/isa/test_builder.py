import numpy as np
import pytest

import npusim
from npusim import TensorSpec
from tests import helpers as h

SPEC = TensorSpec((16,), "float32")


@pytest.mark.parametrize(
    "words, misuse",
    [
        ("overflow", lambda b, core: core.alloc("ub", 2**20)),
        ("unknown buffer", lambda b, core: core.alloc("l3", 32)),
        ("has 8", lambda b, core: core.queue("ub", 32, "mte2", "vector", 9)),
        ("already a tensor", lambda b, core: (b.input("x", SPEC), b.output("x", SPEC))),
        ("names are letters", lambda b, core: b.input("ub", SPEC)),
        ("unknown unit", lambda b, core: b.kernel("k", "scalar")),
        ("only 24 cube cores", lambda b, core: [k.core() for k in [b.kernel("k", "cube")] * 25]),
        ("has no core", lambda b, core: (b.kernel("k", "cube"), b.build())),
        (
            r"line \d+: copy: .*nbytes",
            lambda b, core: core.copy(core.alloc("ub", 32), core.alloc("ub", 32)),
        ),
        ("dst is 0, but must be an address", lambda b, core: core.copy(0, 0, 32)),
    ],
)
def test_misuse_is_refused_at_once(words, misuse):
    builder = npusim.Builder()
    with pytest.raises(npusim.Error, match=words):
        misuse(builder, builder.kernel("k", "vector").core())


A, B = np.arange(-8, 8, dtype="f4"), np.array([3, 0, -1, 15] * 4, "f4")


@pytest.mark.parametrize(
    "mnemonic, expected",
    [
        ("vadd", A + B),
        ("vsub", A - B),
        ("vmul", A * B),
        ("vmax", np.maximum(A, B)),
        ("vmin", np.minimum(A, B)),
        ("veq", A == B),
        ("vgt", A > B),
        ("vsel", np.where(A, B, 0)),
        ("vgather", [-5, -8, 0, 7] * 4),
    ],
)
def test_vector_instructions_match_numpy(mnemonic, expected):
    builder = npusim.Builder()
    a, b, c = builder.input("a", SPEC), builder.input("b", SPEC), builder.output("c", SPEC)
    core = builder.kernel("k", "vector").core()
    ub = core.alloc("ub", 192)
    core.copy(ub, a, 64)
    core.copy(ub + 64, b, 64)
    core.barrier()
    getattr(core, mnemonic)(
        ub + 128, ub, ub + 64, np.float32, *((16, 16) if mnemonic == "vgather" else (2,))
    )
    core.barrier()
    core.copy(c, ub + 128, 64)
    h.assert_exact(npusim.run(builder.build(), A, B).outputs[0], expected)


@pytest.mark.parametrize("chip, drain", [("ascend950", "fixpipe"), ("ascend910a", "vdrain")])
def test_a_product_can_go_round_through_ub_and_l1(chip, drain):
    builder, spec = npusim.Builder(chip), TensorSpec((16, 16), "float16")
    a, c = builder.input("a", spec), builder.output("c", spec)
    core = builder.kernel("k", "cube").core()
    l1, l0a, l0b, l0c, ub = (core.alloc(name, 1024) for name in ("l1", "l0a", "l0b", "l0c", "ub"))
    square = [
        ("mmad", l0c, l0a, l0b, "float16", 16, 16, 16),
        (drain, ub, l0c, "float16", 16, 16, 64, 32),
    ]
    for mnemonic, *operands in (
        *(("copy", l0, a, 512) for l0 in (l0a, l0b)),
        *square,
        ("copy", l1, ub, 512),
        ("load2d", l0a, l1, "float16", 16, 16, 512),
        *square,
        ("copy", c, ub, 512),
    ):
        getattr(core, mnemonic)(*operands)
        core.barrier()
    x = h.integers(np.random.default_rng(0), (16, 16))
    h.assert_exact(
        npusim.run(builder.build(), x).outputs[0], h.double(x) @ h.double(x).T @ h.double(x).T
    )
    assert "ascend910b2 has no path" in "".join(
        map(str, npusim.check(builder.build(), "ascend910b2"))
    )
