"""Which of an ONNX file's tensors a step trains, and that a saved network holds none of them."""

import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import npusim
from tests.frontends.onnx_files import (
    assert_as_reference,
    inferred,
    normal,
    outputs,
    stored,
    written,
)

CONVS = "g (float[2,2,6,6] x) => (float[] y) { p = Conv(x, first)\n y = Conv(p, second) }"
WEIGHTS = {"first": normal(3, 2, 3, 3), "second": normal(4, 3, 3, 3)}
TIED = "g (int64[2,3] x) => (float[] y) { e = Gather(table, x)\n y = MatMul(e, head) }"


def rewritten(path, kind):
    """With its initializers as Constant nodes, or as sparse ones."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if kind == "nodes":
            model.graph.node.insert(
                0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            )
            continue
        flat = onnx.numpy_helper.to_array(tensor).ravel()
        values = onnx.numpy_helper.from_array(flat, tensor.name)
        places = onnx.numpy_helper.from_array(np.arange(flat.size))
        model.graph.sparse_initializer.append(
            onnx.helper.make_sparse_tensor(values, places, tensor.dims)
        )
    model.graph.ClearField("initializer")
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("kind", ["nodes", "sparse"])
def test_weights_that_are_no_plain_initializers_are_trained(tmp_path, kind):
    path = rewritten(written(tmp_path, CONVS, **WEIGHTS), kind)
    x, labels = normal(2, 2, 6, 6), np.arange(8).reshape(2, 2, 2) % 4
    network = npusim.load_network(path, step=True, cube_math_type="keep_dtype")
    found = dict(
        zip(network.outputs, npusim.run(network, {"x": x, "input1": labels}).outputs, strict=True)
    )
    first, second = (torch.tensor(w, requires_grad=True) for w in WEIGHTS.values())
    F.cross_entropy(
        F.conv2d(F.conv2d(torch.tensor(x), first), second), torch.tensor(labels)
    ).backward()
    np.testing.assert_allclose(found["grad.first"], first.grad, 1e-3, 1e-5)
    np.testing.assert_allclose(found["grad.second"], second.grad, 1e-3, 1e-5)


@pytest.mark.filterwarnings("ignore:.*not trained")
@pytest.mark.parametrize("mode", ["step", "inference"])
@pytest.mark.parametrize("kind", ["initializers", "nodes", "sparse"])
def test_a_saved_network_holds_no_weights(tmp_path, kind, mode):
    text = """g (float[2,4] x) => (float[] y) {
        t = Transpose(w)\n p = MatMul(x, t)\n b = Add(p, bias)\n f = Mul(b, val_7)
        d = DequantizeLinear(q, scale)\n y = MatMul(f, d) }"""
    weights = {
        "w": normal(3, 4),
        "bias": normal(3),
        "val_7": normal(2, 3),
        "q": np.arange(15, dtype=np.int8).reshape(3, 5),
    }
    path = written(tmp_path, text, scale=np.float32(0.5), **weights)
    path = path if kind == "initializers" else rewritten(path, kind)
    network = npusim.load_network(path, **{mode: True})
    network.save(tmp_path / "n.json")
    tree = json.loads((tmp_path / "n.json").read_text())
    assert all(np.prod(tree["tensors"][name]["shape"]) == 1 for name in tree["constants"])
    values = weights | {"x": normal(2, 4), "input1": np.array([0, 4])}
    again = npusim.run(npusim.load_network(tmp_path / "n.json"), values)
    own = npusim.run(network, {name: values[name] for name in network.inputs})
    np.testing.assert_array_equal(again.outputs[0], own.outputs[0])


@pytest.mark.parametrize("shape", [(2, 1), (2,), (2, 1, 1, 1)])
def test_an_output_of_one_channel_is_a_logit(tmp_path, shape):
    text = "g (float[2,3] x) => (float[] y) { p = MatMul(x, w)\n y = Reshape(p, s) }"
    x, w, labels = normal(2, 3), normal(3, 1), np.array([0, 1])
    path = written(tmp_path, text, w=w, s=np.array(shape))
    found = outputs(path, {"x": x, "input1": labels.reshape(shape[:1] + shape[2:])}, step=True)
    weight = torch.tensor(w, requires_grad=True)
    loss = F.binary_cross_entropy_with_logits(
        (torch.tensor(x) @ weight)[:, 0], torch.tensor(labels).float()
    )
    loss.backward()
    np.testing.assert_allclose(found["loss"], loss.item(), 1e-5)
    np.testing.assert_allclose(found["grad.w"], weight.grad, 1e-4)


@pytest.mark.parametrize("fault", ["missing", "link"])
def test_a_tied_embedding_is_never_untied_in_silence(tmp_path, fault):
    path = written(tmp_path, TIED, table=normal(7, 4), head=normal(7, 4).T)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)

    def gradients():
        return [name for name in npusim.load_network(path, step=True).outputs if "grad." in name]

    assert gradients() == ["grad.table"]
    (tmp_path / "data").rename(tmp_path / "moved")
    if fault == "link":
        (tmp_path / "data").symlink_to(tmp_path / "moved")
    with pytest.raises(npusim.Error, match="whether 'head' is tied to the embedding 'table'"):
        gradients()
    with pytest.warns(match="taken for two weights"):
        npusim.load_network(path, inference=True)


def test_a_head_that_may_be_tied_is_named_in_an_export_without_parameters(tmp_path):
    path = written(tmp_path, TIED.replace("x) =>", "x, float[7,4] table, float[4,7] head) =>"))
    with pytest.warns(match="whether 'head' is tied to the embedding 'table'"):
        npusim.load_network(path, step=True)


def test_float32_convolutions_run_as_torch_npu_runs_them(tmp_path):
    path = written(tmp_path, CONVS, **WEIGHTS)
    feeds = {"x": normal(2, 2, 6, 6)}
    default, lowered, kept = (
        inferred(path, feeds, **options)[0]
        for options in ({}, {"cube_math_type": "use_hf32"}, {"cube_math_type": "keep_dtype"})
    )
    assert np.array_equal(default, lowered) and not np.array_equal(default, kept)
    assert npusim.run(npusim.load_network(path, step=True), chip="ascend910a").time_us > 0
    npusim.load_network(path, inference=True, cube_math_type="keep_dtype").save(tmp_path / "n.json")
    saved = npusim.run(npusim.load_network(tmp_path / "n.json"), stored(path) | feeds)
    np.testing.assert_array_equal(saved.outputs[0], kept)


def test_weights_that_are_worked_out_or_stripped_are_trained(tmp_path):
    text = """g (float[2,2,6,6] x) => (float[] y) {
        n = ReduceL2(v)\n first = Div(v, n)\n p = Conv(x, first)
        second = ConstantOfShape<value = float[1] {0.5}>(shape)\n y = Conv(p, second) }"""
    path = rewritten(written(tmp_path, text, v=WEIGHTS["first"], shape=[4, 3, 3, 3]), "nodes")
    assert {"grad.v", "grad.second"} <= npusim.load_network(path, step=True).outputs.keys()
    assert_as_reference(path, {"x": normal(2, 2, 6, 6)}, 1e-4, cube_math_type="keep_dtype")


def test_a_step_without_weights_says_so(tmp_path):
    with pytest.warns(match="no backward pass"):
        npusim.load_network(
            written(tmp_path, "g (float[2,2] x) => (float[] y) { y = MatMul(x, x) }"), step=True
        )
