"""ONNX's quantised ops, against its reference evaluator and its own cases."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import npusim
from npusim.fitting import programs_of
from tests.frontends.onnx_cases import all_cases, assert_numbers, loaded
from tests.frontends.onnx_files import assert_as_reference, inferred, normal, reference, written

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PAIRS = [("uint8", "uint8"), ("uint8", "int8"), ("int8", "uint8"), ("int8", "int8")]
QLINEAR = "x, xs, xz, w, ws, wz, ys, yz"


def whole(dtype, *shape, seed=0):
    span, rng = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(span.min, span.max, shape, dtype, endpoint=True))


def graph(folder, body, feeds, ends="y", opset=21, **constants):
    def declared(name, x):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
        return f"{kind.lower()}{list(x.shape) or ''} {name}"

    inputs = ", ".join(declared(*feed) for feed in feeds.items())
    results = ", ".join(f"float[] {name}" for name in ends.split())
    return written(folder, f"g ({inputs}) => ({results}) {{ {body} }}", opset, **constants)


def assert_exact(folder, body, feeds, ends="y", **constants):
    assert_as_reference(graph(folder, body, feeds, ends, **constants), feeds, 0, 0)


def test_onnxs_own_cases_give_their_numbers(tmp_path):
    names = "quantizelinear|qlinear|(conv|matmul)integer"
    cases = [c for c in all_cases() if re.search(names, c.name) and "expanded" not in c.name]
    assert len(cases) > 35
    for case in cases:
        assert_numbers(case, *loaded(case, tmp_path))


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("a, b", PAIRS)
def test_a_product_with_zero_points_is_exact(tmp_path, a, b, is_fed):
    feeds, zeros = {"x": whole(a, 2, 9, 70)}, {"p": whole(a, seed=1), "q": whole(b, 19)}
    feeds, zeros = (feeds | zeros, {}) if is_fed else (feeds, zeros)
    assert_exact(tmp_path, "y = MatMulInteger(x, w, p, q)", feeds, w=whole(b, 70, 19), **zeros)


@pytest.mark.parametrize("chip", ["ascend910a", "ascend910b2", "ascend950"])
def test_sums_past_float32s_whole_numbers_are_exact(tmp_path, chip):
    feeds = {"x": whole("uint8", 5, 3001) | 0xC0}
    constants = {"w": whole("uint8", 3001, 7) | 0xC0, "p": np.uint8(3), "q": np.uint8(1)}
    path = graph(tmp_path, "y = MatMulInteger(x, w, p, q)", feeds, **constants)
    (wanted,) = reference(path, feeds)
    assert wanted.min() > 2**26 and (wanted % 2).any()
    result = npusim.run(npusim.load_network(path, inference=True), feeds, chip=chip)
    np.testing.assert_array_equal(result.outputs[0], wanted, strict=True)


@pytest.mark.parametrize(
    "left, right",
    [((3, 5, 40), (3, 40, 6)), ((2, 1, 5, 8), (3, 8, 6)), ((8,), (2, 8, 6)), ((2, 5, 8), (8,))],
)
def test_products_broadcast_as_numpys(tmp_path, left, right):
    feeds = {"x": whole("uint8", *left), "w": whole("int8", *right)}
    assert_exact(tmp_path, "y = MatMulInteger(x, w, p, q)", feeds, p=np.uint8(7), q=np.int8(-9))


def test_a_vector_of_zero_points_goes_by_the_rows_of_a(tmp_path):
    """As the specification has it. The reference evaluator would take it along the columns."""
    x, w, p = whole("uint8", 6, 6), whole("int8", 6, 4), whole("uint8", 6)
    (y,) = inferred(graph(tmp_path, "y = MatMulInteger(x, w, p)", {"x": x}, w=w, p=p), {"x": x})
    np.testing.assert_array_equal(y, (x.astype(int) - p[:, None]) @ w)


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    "attributes, image, weight",
    [
        ("pads=[1,2,0,1], strides=[2,1]", (2, 3, 9, 8), (5, 3, 3, 2)),
        ("pads=[2,2,2,2], dilations=[2,2], group=2", (1, 4, 7, 7), (6, 2, 3, 3)),
        ("pads=[1,1,1,1], group=4", (2, 4, 5, 5), (4, 1, 3, 3)),
        ("pads=[1,1]", (2, 3, 11), (4, 3, 3)),
        ("pads=[0,1,0,1,0,1]", (1, 2, 4, 4, 4), (3, 2, 2, 2, 2)),
    ],
)
def test_a_convolution_pads_with_its_zero_point(tmp_path, attributes, image, weight, is_fed):
    feeds = {"x": whole("uint8", *image)}
    zeros = {"p": np.array(37, np.uint8), "q": whole("int8", *weight[: len(weight) == 4])}
    feeds, zeros = (feeds | zeros, {}) if is_fed else (feeds, zeros)
    body = f"y = ConvInteger<{attributes}>(x, w, p, q)"
    assert_exact(tmp_path, body, feeds, w=whole("int8", *weight), **zeros)


def test_a_convolutions_large_sums_are_exact(tmp_path):
    feeds, w = {"x": whole("uint8", 1, 129, 4, 4) | 0xC0}, whole("uint8", 2, 129, 3, 3) | 0xC0
    assert_exact(tmp_path, "y = ConvInteger(x, w)", feeds, w=w)


def qlinear(a, b, shape, channels):
    scales = {"xs": 0.021, "ws": np.linspace(0.011, 0.017, channels), "ys": 0.23}
    zeros = {"xz": whole(a, seed=1), "wz": whole(b, channels), "yz": whole(a, seed=2)}
    return {k: np.float32(v) for k, v in scales.items()} | zeros | {"w": whole(b, *shape)}


@pytest.mark.parametrize("a, b", PAIRS[1:3])
def test_qlinear_ops_scale_each_channel_and_saturate(tmp_path, a, b):
    body, feeds = f"y = QLinearMatMul({QLINEAR})", {"x": whole(a, 9, 40)}
    assert_exact(tmp_path, body, feeds, **qlinear(a, b, (40, 6), 6))
    body = f"y = QLinearConv<pads=[1,1,1,1], group=2>({QLINEAR}, bias)"
    feeds, bias = {"x": whole(a, 2, 4, 6, 6)}, whole("int16", 6).astype(np.int32)
    assert_exact(tmp_path, body, feeds, bias=bias, **qlinear(a, b, (6, 2, 3, 3), 6))


DYNAMIC = """q, s, z = DynamicQuantizeLinear(x)\n p = MatMulInteger(q, w, z)
    f = Cast<to=1>(p)\n y = Mul(f, s)"""


def test_a_dynamically_quantised_layer_runs_and_is_saved_without_its_weight(tmp_path):
    feeds, w = {"x": normal(7, 50)}, whole("int8", 50, 12)
    assert_exact(tmp_path, DYNAMIC, feeds, "y q z", w=w)
    network = npusim.load_network(tmp_path / "m.onnx", inference=True)
    network.save(tmp_path / "n.json")
    again = npusim.run(npusim.load_network(tmp_path / "n.json"), feeds | {"w": w})
    np.testing.assert_array_equal(again.outputs[0], reference(tmp_path / "m.onnx", feeds)[0])


def test_an_integer_layer_is_not_trained_and_not_timed_alone(tmp_path):
    path = graph(tmp_path, DYNAMIC, {"x": normal(7, 50)}, w=whole("int8", 50, 12))
    with pytest.warns(UserWarning, match="'w', are integers and not trained"):
        assert not npusim.run(npusim.load_network(path, step=True)).skipped
    with pytest.raises(npusim.Error, match="such as MatMulInteger.*inference=True"):
        npusim.load_network(path)


def test_a_step_trains_the_float_layers_after_an_integer_one(tmp_path):
    body = f"""g = MatMul(f, first)\n x = QuantizeLinear(g, xs, xz)\n q = QLinearMatMul({QLINEAR})
        d = DequantizeLinear(q, ys, yz)\n y = MatMul(d, last)"""
    feeds, floats = {"f": normal(4, 8)}, {"first": normal(8, 8), "last": normal(6, 3)}
    path = graph(tmp_path, body, feeds, **floats, **qlinear("uint8", "int8", (8, 6), 6))
    with pytest.warns(UserWarning, match="integers and not trained"):
        network = npusim.load_network(path, step=True)
    result = npusim.run(network, feeds | floats | {"input1": np.array([0, 1, 2, 0])})
    found = dict(zip(network.outputs, result.outputs, strict=True))
    assert found["grad.last"].any() and not np.any(found.get("grad.first", 0))


@pytest.mark.parametrize(
    "attributes, shape", [("axis=0", ()), ("axis=1", (10,)), ("axis=1, block_size=4", (3, 3, 5))]
)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_activations_are_quantised_by_tensor_axis_or_block(tmp_path, attributes, shape, dtype):
    body = (
        f"q = QuantizeLinear<{attributes}>(x, s, z)\n y = DequantizeLinear<{attributes}>(q, s, z)"
    )
    scales = np.asarray(abs(normal(*shape)) / 50 + 0.01, np.float32)
    assert_exact(tmp_path, body, {"x": normal(3, 10, 5)}, "y q", s=scales, z=whole(dtype, *shape))


def widest_copy(network, w):
    """The bytes of an element, among the tensors that are as large as the weight."""
    (program,) = programs_of(network, npusim.load_chip("ascend910b2"))
    specs = program.tensors.values()
    return max(spec.itemsize for spec in specs if np.prod(spec.shape) == w.size)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_integer_products_weight_stays_in_8_bits(tmp_path, dtype):
    w = whole(dtype, 96, 80)
    path = graph(tmp_path, "y = MatMulInteger(x, w)", {"x": whole("uint8", 16, 96)}, w=w)
    network = npusim.load_network(path, inference=True, dtype="float16")
    assert widest_copy(network, w) == 1
    assert sum(kernel.macs for kernel in npusim.run(network).kernels) == 16 * w.size


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("axis, product", [(1, "MatMul(x, d)"), (0, "Gemm<transB=1>(x, d, b)")])
def test_a_matmul_widens_a_dequantised_weight_itself(tmp_path, dtype, axis, product):
    w = (normal(48, 48) * 3).clip(-7, 7).astype(getattr(ml_dtypes, dtype, dtype))
    feeds, body = {"x": normal(5, 48)}, f"d = DequantizeLinear<axis={axis}>(w, s)\n y = {product}"
    path = graph(tmp_path, body, feeds, w=w, s=abs(normal(48)), b=normal(48, seed=1))
    assert_as_reference(path, feeds, atol=1e-4)
    assert widest_copy(npusim.load_network(path, inference=True), w) == 1


def test_scales_along_the_sum_are_applied_before_it(tmp_path):
    feeds, body = {"x": normal(5, 16)}, "d = DequantizeLinear<axis=0>(w, s)\n y = MatMul(x, d)"
    path = graph(tmp_path, body, feeds, w=whole("int8", 16, 16), s=abs(normal(16)))
    assert_as_reference(path, feeds, atol=1e-3)


@pytest.mark.parametrize("dtype, kind", [("float8_e4m3fn", 17), ("float8_e5m2", 19)])
def test_8_bit_floats_are_read_as_they_are(tmp_path, dtype, kind):
    feeds = {"x": normal(4, 8).astype(getattr(ml_dtypes, dtype))}
    body = f"f = Cast<to=1>(x)\n g = Mul(f, big)\n y = Cast<to={kind}>(g)"
    path = graph(tmp_path, body, feeds, big=np.float32(40000))
    assert npusim.load_network(path, inference=True).inputs["x"].dtype == dtype
    (ours,), (theirs,) = inferred(path, feeds), reference(path, feeds)
    assert ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    "body, words",
    [
        ("MatMulInteger(x, w)", "has 8 columns and .* 3 rows"),
        ("ConvInteger<group=2>(x, w)", r"w \(4, 2, 3, 3\), but with group 2"),
        ("ConvInteger(x, w, three)", r"input 2 has shape \(3,\), but must be one number"),
        ("ConvInteger(x, w, , three)", "one for each of 4 channels"),
        ("ConvInteger(x, w, signed)", "zero point is int8, but its tensor is uint8"),
        ("ConvInteger<dilations=[9,9]>(x, w)", r"must fit the padded \(8, 8\)"),
    ],
)
def test_a_bad_node_is_named(tmp_path, body, words):
    constants = {"w": whole("uint8", 4, 2, 3, 3), "three": whole("uint8", 3), "signed": np.int8(1)}
    path = graph(tmp_path, f"y = {body}", {"x": whole("uint8", 1, 2, 8, 8)}, **constants)
    with pytest.raises(npusim.Error, match=words):
        npusim.load_network(path, inference=True)
