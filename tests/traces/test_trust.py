"""How much of a result is in kinds of kernel that silicon has checked."""

import pytest

import npusim
from npusim import TensorSpec, ops

X = TensorSpec((256, 256), "float16")


def test_a_kind_is_unchecked_where_its_generation_never_measured_it():
    assert npusim.run(ops.MatMul(), X, X).unchecked == {}
    for op, chip in (ops.MatMul(), "ascend950"), (ops.Remainder(), "ascend910b2"):
        result = npusim.run(op, X, X, chip=chip)
        assert result.unchecked == result.to_dict()["unchecked"] == {op.label: result.time_us}


def test_a_kernel_of_ones_own_is_unchecked_whatever_its_name():
    builder = npusim.Builder(npusim.load_chip("ascend910b2"))
    x, core = builder.input("x", X), builder.kernel("Add", "vector").core()
    core.copy(core.alloc("ub", 512), x, 512)
    assert list(npusim.run(builder.build()).unchecked) == ["Add"]


@pytest.mark.parametrize("fuse", [False, True])
def test_the_summary_gives_the_share_that_is_checked(fuse):
    result = npusim.run(npusim.load_network("resnet18", 2, step=True, fuse=fuse))
    share = 1 - sum(result.unchecked.values()) / result.time_us
    assert 0.5 < share < 1
    assert f"checked: {share:.0%} of the time is in kinds of kernel measured on" in str(result)
