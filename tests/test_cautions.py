import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from tests import helpers as h

pytestmark = pytest.mark.filterwarnings("error")


def db(dy):
    op = ops.ConvolutionBackward(output_mask=(False, False, True))
    w = np.ones((1, 1, 1, 1), dy.dtype)
    return npusim.run(op, dy, np.ones_like(dy), w, chip="ascend950").outputs[2].astype("f4")


@pytest.mark.parametrize("dtype, value", [("float8_e4m3fn", 1), ("hifloat8", 128)])
def test_an_8_bit_overflow_names_the_output_and_a_way_out_that_works(dtype, value):
    dy = np.full((2, 1, 16, 16), value, "f4").astype(h.numpy_dtype(dtype))
    with pytest.warns(match=f"in db, .*{dtype} overflows.*ReduceSum"):
        assert not np.isfinite(db(dy))
    wide = npusim.run(ops.ReduceSum((0, 2, 3), dtype="float32"), dy, chip="ascend950")
    assert wide.outputs[0] == 512 * value
    assert db(dy[:1]) == 256 * value


def test_a_nan_that_was_given_is_no_overflow():
    assert np.isnan(db(np.full((1, 1, 2, 2), np.nan, h.numpy_dtype("float8_e4m3fn"))))


def test_a_patch_embedding_warns_before_its_slow_numbers():
    op, shapes = ops.ConvolutionBackward(16), [(1, 768, 14, 14), (1, 3, 224, 224), (768, 3, 16, 16)]
    arrays = [np.ones(shape, "f2") for shape in shapes]
    assert "Dilation" in h.names(npusim.run(op, *(TensorSpec(s, "float16") for s in shapes)))
    with pytest.raises(UserWarning, match='route="plain"'):
        npusim.run(op, *arrays)
    assert (npusim.run(op, *arrays, route="plain").outputs[0] == 768).all()


def test_a_nan_that_an_op_asks_for_is_no_overflow():
    fill = ops.Fill((3,), float("nan"), "float8_e4m3fn")
    ones = np.ones(3, h.numpy_dtype("float8_e4m3fn"))
    for given in ([fill], [npusim.lower(fill, chip="ascend950")], [ops.Pad((1, 1), np.nan), ones]):
        assert np.isnan(npusim.run(*given, chip="ascend950").outputs[0].astype("f4")[0])
