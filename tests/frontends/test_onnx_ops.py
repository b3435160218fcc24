"""Single ONNX ops where a plain reading goes wrong, against ONNX's reference or its specification."""

# ruff: noqa: E501

import numpy as np
import onnx
import pytest

import npusim
from tests.frontends.onnx_files import assert_as_reference, inferred, normal, written

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:there is NaN or inf")
TYPES = {"float32": "float", "float64": "double"}


def f16(*values):
    return np.array(values, np.float16)


def f32(*values):
    return np.array(values, np.float32)


def graph(folder, body, feeds, opset=18, ends="y", **constants):
    declared = (
        f"{TYPES.get(x.dtype.name, x.dtype.name)}{list(x.shape) or ''} {name}"
        for name, x in feeds.items()
    )
    results = ", ".join(f"float[] {name}" for name in ends.split())
    return written(
        folder, f"g ({', '.join(declared)}) => ({results}) {{ {body} }}", opset, **constants
    )


RAMP = f32(0, 1, 2, 3).reshape(1, 1, 1, 4)
BACK = {"s": [-10], "e": [-100], "a": [0], "d": [-1]}


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    "body, opset, x, constants, expected",
    [
        ("y = ReduceL2(x)", 18, f16(300, 400), {}, [500]),
        ("y = ReduceLogSum(x)", 18, f16(60000, 60000), {}, [np.log(120000)]),
        ("y = ReduceLogSumExp(x)", 18, f16(1000, 1000), {}, [1000.5]),
        ("y = ReduceProd(x)", 18, f16(300, 1 / 256, 400, 1 / 256), {}, [1.831]),
        ("y = Mean(x, x)", 18, f16(60000), {}, [60000]),
        ("y = Cast<to=4>(x)", 18, np.array([-1, 70000]), {}, [65535, 4464]),
        ("u = Cast<to=4>(x)\n y = Add(u, u)", 18, np.array([40000]), {}, [14464]),
        ("y = Cast<to=12>(x)", 18, np.array([-1, 2**32 + 5]), {}, [2**32 - 1, 5]),
        ("y = Cast<to=17>(x)", 19, f32(1000, -np.inf), {}, [448, -448]),
        ("y = Cast<to=17, saturate=0>(x)", 19, f32(1000, 3), {}, [np.nan, 3]),
        ("y = Cast<to=19>(x)", 19, f32(3.3), {}, [3.5]),
        ("y = Gemm<beta=0.0>(x, x, c)", 18, f32([2]), {"c": f32(np.inf)}, [[4]]),
        ("y = Gemm<alpha=0.125>(x, x)", 18, f16([400]), {}, [[20000]]),
        ("y = CumSum<exclusive=1>(x, a)", 18, f32(1, 1e8, 1), {"a": 0}, [0, 1, 1e8]),
        ("y = CumSum<exclusive=1, reverse=1>(x, a)", 18, f32(np.inf, 1, 2), {"a": 0}, [3, 2, 0]),
        ("y = Slice(x, s, e, a, d)", 18, f32(1, 2, 3, 4), BACK, [1]),
        ("y = Resize(x, s)", 10, RAMP, {"s": f32(1, 1, 1, 0.6)}, [[[[0, 2]]]]),
        ('y = Resize<axes=[2, 3], mode="linear">(x, , s)', 18, RAMP, {"s": f32(1, 1.6)}, [[[[0, 0.4375, 1.0625, 1.6875, 2.3125, 2.9375]]]]),
        ("y = Add<broadcast=1, axis=0>(x, b)", 6, f32([0, 0], [0, 0]), {"b": f32(1, 2)}, [[1, 1], [2, 2]]),
    ],
)  # fmt: skip
def test_the_specifications_values(tmp_path, body, opset, x, constants, expected, folded):
    if folded:  # a constant x, as a PyTorch export has one
        body = body.replace("(x", "(k").replace(", x", ", k")
        path = graph(tmp_path, "k = Constant<value_int=0>()\n" + body, {"x": x}, opset, **constants)
        model = onnx.load(path)
        model.graph.node[0].CopyFrom(
            onnx.helper.make_node("Constant", [], ["k"], value=onnx.numpy_helper.from_array(x))
        )
        onnx.save(model, path)
    else:
        path = graph(tmp_path, body, {"x": x}, opset, **constants)
    (y,) = inferred(path, {"x": x})
    np.testing.assert_allclose(
        y.astype(float), np.array(expected, float), 1e-3 if x.itemsize == 2 else 1e-7, strict=True
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "attributes",
    [
        "exclude_outside=0",
        'coordinate_transformation_mode="asymmetric", nearest_mode="ceil"',
        'coordinate_transformation_mode="align_corners", nearest_mode="round_prefer_ceil"',
        'coordinate_transformation_mode="half_pixel_symmetric", cubic_coeff_a=-0.5',
        'coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0',
    ],
)
def test_a_resize_takes_the_files_own_samples(tmp_path, mode, attributes):
    feeds, roi = {"x": normal(1, 4, 5, 3)}, f32(0, -0.25, 0.125, 0, 1, 1, 0.75, 1)
    body = f'y = Resize<mode="{mode}", {attributes}>(x, roi, s)'
    path = graph(tmp_path, body, feeds, 19, roi=roi, s=f32(1, 2, 0.75, 1))
    assert_as_reference(path, feeds, atol=1e-5)


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("kj,ji", [(2, 3), (3, 4)]),
        ("...j,jk->...k", [(2, 5, 3), (3, 4)]),
        ("...ij,...jk", [(2, 1, 2, 3), (5, 3, 4)]),
        ("ij,jk->i", [(2, 3), (3, 4)]),
        ("ij->ji", [(2, 3)]),
        ("iji->j", [(3, 2, 3)]),
        ("i,j->ij", [(2,), (3,)]),
        ("i,i", [(3,), (3,)]),
        ("bi,oij,bj->bo", [(2, 3), (5, 3, 4), (2, 4)]),
    ],
)
def test_einsum(tmp_path, equation, shapes):
    feeds = {f"x{place}": normal(*shape, seed=place) for place, shape in enumerate(shapes)}
    path = graph(tmp_path, f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    np.testing.assert_allclose(
        inferred(path, feeds)[0], np.einsum(equation, *feeds.values()), 1e-5, 1e-5, strict=True
    )


QKV = {"q": normal(2, 4, 3, 8), "k": normal(2, 2, 6, 8), "v": normal(2, 2, 6, 8, seed=1)}
IMAGE = {"x": normal(2, 6, 5, 4)}


@pytest.mark.parametrize(
    "body, opset, feeds, ends",
    [
        ("y = Attention(q, k, v, m)", 24, QKV | {"m": normal(3, 1)}, "y"),
        ("y = Attention(q, k, v, m)", 24, QKV | {"m": normal(3, 4) > -1}, "y"),
        ("y = Attention<is_causal=1>(q, k, v, , , , n)", 24, QKV | {"n": np.array([4, 6])}, "y"),
        ("y, a, b = Attention<is_causal=1>(q, k, v, , v, k)", 23, QKV, "y a b"),
        ("y = Attention<softcap=2.0>(q, k, v)", 23, QKV, "y"),
        ("y = GroupNormalization<num_groups=3>(x, s, b)", 18, IMAGE | {"s": normal(3), "b": normal(3, seed=1)}, "y"),
        ("y = LayerNormalization(x, s)", 18, IMAGE | {"s": normal(5, 4)}, "y"),
        ("y, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)", 18, IMAGE, "y i"),
        ("y = RotaryEmbedding<interleaved=1, rotary_embedding_dim=4>(q, c, s)", 23, {"q": QKV["q"], "c": normal(2, 3, 2), "s": normal(2, 3, 2, seed=1)}, "y"),
        ("y = ReduceLogSumExp<axes=[1]>(x)", 13, IMAGE, "y"),
        ("y = LRN<size=4, alpha=0.5>(x)", 18, {"x": normal(6, 6, 2, 2)}, "y"),
        ('y = ScatterElements<axis=1, reduction="max">(x, i, u)', 18, {"x": normal(2, 3), "i": np.array([[0, -3]]), "u": f32([5, 4])}, "y"),
        ("y = GatherElements<axis=1>(x, i)", 18, {"x": normal(2, 3), "i": np.array([[-1], [1]])}, "y"),
    ],
)  # fmt: skip
def test_an_op_gives_the_references_values(tmp_path, body, opset, feeds, ends):
    assert_as_reference(graph(tmp_path, body, feeds, opset, ends), feeds, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "body, constants, words",
    [
        ('y = Einsum<equation="ij,jk->iz">(x, x)', {}, "equation is 'ij,jk->iz'"),
        ('y = Resize<mode="area">(x, , s)', {"s": f32(1, 2)}, "mode.*area"),
        ("y = Resize(x, , s)", {"s": f32(1, 0)}, "scales is .* 2 positive numbers"),
        ("y = Softmax<axis=2>(x)", {}, "axis is 2, but must be from -2 to 1"),
        ("y = Gather(x, i)", {"i": [0, 3]}, "an index is 3, but must be"),
        ("y = Add(x, b)", {"b": normal(4)}, r"Add.*\(4,\)"),
        ("y = Reshape(x, s)", {"s": [2, -1]}, "Reshape.*9 elements"),
    ],
)
def test_a_node_that_breaks_onnxs_rules_is_refused(tmp_path, body, constants, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.load_network(graph(tmp_path, body, {"x": normal(3, 3)}, **constants), inference=True)


def test_a_function_takes_its_attributes_default(tmp_path):
    text = """g (float[2] x) => (float[] y, float[] z) { y = other.Leak(x)\n z = other.Leak<slope=0.25>(x) }
    <domain: "other", opset_import: ["": 17]>
    Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    np.testing.assert_array_equal(
        inferred(written(tmp_path, text), {"x": f32(-4, 1)}), [[-2, 1], [-1, 1]]
    )


def test_a_loop_is_unrolled(tmp_path):
    body = """y, z = Loop<body = b (int64 i, bool c, float[2,2] h) => (bool d, float[2,2] g, float[2,2] o) {
        d = Identity(c)\n g = MatMul(h, w)\n o = Relu(g) }>(n, t, x)"""
    feeds = {"x": normal(2, 2)}
    path = graph(tmp_path, body, feeds, ends="y z", n=3, t=True, w=normal(2, 2, seed=1))
    y, z = inferred(path, feeds)
    steps = [feeds["x"] @ np.linalg.matrix_power(normal(2, 2, seed=1), k) for k in (1, 2, 3)]
    np.testing.assert_allclose([y, *z], [steps[-1], *np.maximum(steps, 0)], 1e-5)


def test_a_branch_on_the_data_is_right_or_an_error(tmp_path):
    def with_branch(first):
        body = f"y = If(c) <then_branch = t () => (float[] r) {{ r = {first} }}, else_branch = e () => (float[] r) {{ r = Neg(x) }}>"
        return graph(tmp_path, body, feeds)

    feeds = {"x": normal(2, 2), "c": np.array(False)}
    assert_as_reference(with_branch("Relu(x)"), feeds)
    with pytest.warns(match="its then branch is taken"):
        npusim.load_network(with_branch("MatMul(x, x)"), inference=True).save(tmp_path / "n.json")
    network = npusim.load_network(tmp_path / "n.json")
    (y,) = npusim.run(network, feeds | {"c": np.array(True)}).outputs
    np.testing.assert_allclose(y, feeds["x"] @ feeds["x"], 1e-5)
    with pytest.raises(npusim.Error, match="only the branch of node .*If.* for True"):
        npusim.run(network, feeds)


def test_a_stand_in_does_the_macs_of_its_op(tmp_path):
    feeds = {"x": normal(1, 8, 6, 6), "w": normal(4, 8, 3, 3), "o": normal(1, 18, 4, 4)}
    result = npusim.run(
        npusim.load_network(graph(tmp_path, "y = DeformConv(x, w, o)", feeds, 19), inference=True)
    )
    assert result.skipped == {"DeformConv": 1}
    assert sum(kernel.macs for kernel in result.kernels) == 4 * 16 * 8 * 9


def test_bfloat16_is_read_as_it_is(tmp_path):
    network = npusim.load_network(
        written(tmp_path, "g (bfloat16[2,2] x) => (bfloat16[] y) { y = MatMul(x, x) }"),
        inference=True,
    )
    assert network.outputs["output0"].dtype == "bfloat16"


def test_a_uint64_is_exact_or_an_error(tmp_path):
    feeds = {"x": np.array([2**62, 3], np.uint64)}
    path = graph(tmp_path, "y = ReduceMax(x)", feeds)
    assert inferred(path, feeds)[0] == 2**62
    with pytest.raises(npusim.Error, match=f"a uint64 is {2**63}"):
        inferred(path, {"x": feeds["x"] * 2})
