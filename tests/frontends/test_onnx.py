"""Whole ONNX graphs: PyTorch's exports, and the ones that are easy to misread."""

# ruff: noqa: E501

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npusim
from tests.frontends import zoo

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def parsed(tmp_path, text, **options):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17, "other": 1]>' + text)
    onnx.save(model, tmp_path / "m.onnx")
    return npusim.load_network(tmp_path / "m.onnx", **options)


def exported(tmp_path, model, x, opset=17, dynamo=False, dynamic=True, **options):
    axes = {"dynamic_shapes": ({0: "N"},)} if dynamo else {"dynamic_axes": {"x": {0: "N"}}}
    torch.onnx.export(
        model,
        (x,),
        tmp_path / "m.onnx",
        input_names=["x"],
        opset_version=opset,
        dynamo=dynamo,
        verbose=False,
        **(axes if dynamic else {}) | options,
    )
    return tmp_path / "m.onnx"


def macs(network):
    return sum(kernel.macs for kernel in npusim.run(network).kernels)


class Reshaping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, 2)
        self.fc = nn.Linear(4 * 9 * 8, 5)

    def forward(self, x):
        x = F.interpolate(F.gelu(self.first(F.pad(x, (1, 1, 2, 1)))), scale_factor=2)
        x = self.second(F.interpolate(x, (19, 17), mode="bilinear"))
        return self.fc(x.view(x.size(0), -1))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


@pytest.mark.parametrize(
    "dynamo, opset, dynamic",
    [(False, 11, True), (False, 13, True), (False, 20, False), (True, 18, True), (True, 23, False)],
)
def test_an_export_gives_pytorchs_loss_and_gradients(tmp_path, dynamo, opset, dynamic):
    model, x, labels = Reshaping().eval(), torch.randn(3, 3, 8, 8), torch.tensor([0, 4, 2])
    path = exported(tmp_path, model, x[:2], opset, dynamo, dynamic)
    network = npusim.load_network(path, batch=3, step=True, cube_math_type="keep_dtype")
    result = npusim.run(network, {"x": x, "input1": labels} | model.state_dict())
    found, loss = (
        dict(zip(network.outputs, result.outputs, strict=True)),
        F.cross_entropy(model(x), labels),
    )
    loss.backward()
    np.testing.assert_allclose(found["loss"], loss.item(), 1e-5)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(found[f"grad.{name}"], parameter.grad, 1e-3, 1e-5)


@pytest.mark.parametrize(
    "name, dynamo, opset, own, dynamic",
    [
        ("vit", False, 14, 2, True),
        ("vit", False, 17, 1, False),
        ("vit", True, 23, 2, False),
        ("swin", False, 17, 2, False),
        ("bert", True, 18, 2, True),
        ("llama", True, 18, 1, False),
    ],
)
def test_an_exported_transformer_has_pytorchs_products(tmp_path, name, dynamo, opset, own, dynamic):
    model, inputs = zoo.build(name)
    model.config.use_cache = False
    model, x = Logits(model).eval(), next(iter(inputs.values()))
    path = exported(tmp_path, model, x[:own], opset, dynamo, dynamic)
    network = npusim.load_network(path, batch=6, step=True)
    assert not network.skipped
    if name == "llama":  # the export computes the scores that its mask hides, as this does
        next(model.children()).set_attn_implementation("eager")
    expected = macs(npusim.pytorch.capture(model, torch.cat([x] * 3)))
    assert macs(network) == pytest.approx(expected, rel=1e-3)  # rotary angles are folded


def test_resnet50s_step_is_the_same_from_each_front_end(tmp_path):
    model = zoo.LIBRARY["resnet"][0](zoo.LIBRARY["resnet"][1](num_labels=1000))
    x, labels = torch.empty(32, 3, 224, 224, dtype=torch.float16), torch.zeros(32, dtype=torch.long)
    options = {"export_params": False, "do_constant_folding": False}
    path = exported(tmp_path, Logits(model).eval(), torch.zeros(1, 3, 224, 224), **options)
    inputs = {"pixel_values": x, "labels": labels}
    with pytest.warns(match="the step trains them"):
        networks = [npusim.load_network(path, 32, "float16", step=True)]
    networks += [
        npusim.load_network("resnet50", 32, step=True),
        npusim.pytorch.capture(model.train(), inputs, optimizer="sgd", autocast="float16"),
    ]
    times = [npusim.run(network).time_us for network in networks]
    assert max(times) < 1.03 * min(times), times


@pytest.mark.parametrize("first", ["", "float t, "])
def test_every_input_has_its_layers(tmp_path, first):
    text = f"""g ({first}float[1,2,8,8] a, float[1,3,8,8] b, float[4,2,3,3] u, float[4,3,3,3] v) => (float[] y) {{
        p = Conv(a, u)
        q = Conv(b, v)
        y = Add(p, q) }}"""
    assert [layer.specs[1].shape for layer in parsed(tmp_path, text, batch=5).layers] == [
        (5, 3, 8, 8),
        (5, 2, 8, 8),
    ]


def test_a_branch_on_the_data_is_taken_and_said(tmp_path):
    text = """g (float[N,2,8,8] x, bool c, float[2,2,3,3] w) => (float[] y) {
        p = Conv(x, w)
        q = If(c) <then_branch = t () => (float[] r) { r = Relu(p) }, else_branch = e () => (float[] s) { s = Neg(p) }>
        y = Conv(q, w) }"""
    with pytest.warns(match="its then branch is taken"):
        network = parsed(tmp_path, text)
    assert len(network.layers) == 2 and network.skipped == {"Relu": 1, "If (else branch)": 1}


@pytest.mark.parametrize("size", ["N", "1"])
def test_a_product_of_the_batch_with_itself(tmp_path, size):
    text = f"g (float[{size},16] x) => (float[] y) {{ t = Transpose(x)\n y = MatMul(x, t) }}"
    assert parsed(tmp_path, text, batch=8, forward=True).layers[0].specs == (
        npusim.TensorSpec((8, 16), "float32"),
        npusim.TensorSpec((16, 8), "float32"),
    )


def test_gemm_turns_the_last_two_axes(tmp_path):
    text = "g (float[2,8,5] x, float[8,3] w) => (float[] y) { y = Gemm<transA=1>(x, w) }"
    assert parsed(tmp_path, text, forward=True).outputs["0.c"].shape == (2, 5, 3)


def test_a_shape_in_external_data(tmp_path):
    text = """g (float[N,4,4] x, float[16,3] w) => (float[] y) <int64[2] s = {-1, 16}, float[N,-1] r> {
        r = Reshape(x, s)
        y = MatMul(r, w) }"""
    expected, model = parsed(tmp_path, text, batch=2), onnx.load(tmp_path / "m.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.array([-1, 16]), "s"))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    assert npusim.load_network(tmp_path / "m.onnx", batch=2).layers == expected.layers
    (tmp_path / "data").unlink()
    with pytest.raises(npusim.Error, match="values of 's', whose external data"):
        npusim.load_network(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "body, words",
    [
        ("p = other.FusedConv(x, w)\n y = Conv(p, w)", "FusedConv.* domain 'other'"),
        (
            "y = QLinearConv(x, x, x, w, x, x, x, x)",
            "QLinearConv.*float32, but must be int8 or uint8",
        ),
        ("y = Conv(x, nothing)", "Conv_0.*no earlier node gives 'nothing'"),
        ("y = Conv<strides=[1]>(x, w)", "Conv_0.*malformed"),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(tmp_path, body, words):
    with pytest.raises(npusim.Error, match=words):
        parsed(tmp_path, f"g (float[1,2,8,8] x, float[2,2,3,3] w) => (float[] y) {{ {body} }}")


def test_an_op_that_we_lack_has_a_stand_in_both_ways(tmp_path):
    text = "g (float[1,2,8,8] x, float[2,2,3,3] w) => (float[1,2,6,6] y) { p = Conv(x, w)\n y = other.Warp(p) }"
    result = npusim.run(parsed(tmp_path, text, step=True))
    assert result.skipped == {"Warp": 1, "WarpGrad": 1}
    assert 0 < result.skipped_us < result.time_us


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn = nn.Embedding(50, 16), nn.LSTM(16, 16, batch_first=True)

    def forward(self, x):
        return F.linear(self.rnn(self.table(x))[0], self.table.weight)


@pytest.mark.parametrize("dynamo", [False, True])
def test_tied_and_folded_weights_are_trained_once(tmp_path, dynamo):
    model = Tied().eval()
    path = exported(tmp_path, model, torch.zeros(2, 5, dtype=torch.long), 18, dynamo, False)
    network = npusim.load_network(path, batch=3, step=True)
    sizes = [np.prod(s.shape) for name, s in network.outputs.items() if name.startswith("grad.")]
    assert sum(sizes) == sum(parameter.numel() for parameter in model.parameters())
    assert not network.skipped


@pytest.mark.parametrize("index", [3, -4])
def test_a_constant_index_out_of_range_is_refused(tmp_path, index):
    text = f"""g (float[3, 4, 4] x) => (float[4, 4] y) <int64 i = {{{index}}}> {{
        row = Gather(x, i)
        y = MatMul(row, row)
    }}"""
    with pytest.raises(
        npusim.Error, match=f"Gather.*the index is {index}, but must be from -3 to 2"
    ):
        parsed(tmp_path, text, step=True)
