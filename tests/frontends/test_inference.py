"""`inference=True`: the forward pass alone, in evaluation mode."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim.frontends import builtin
from npusim.frontends.loading import varied
from npusim.frontends.model import inference_pass
from npusim.ops.graph.network import network_of
from tests.frontends import models
from tests.frontends.onnx_files import assert_as_reference, inferred, normal, written
from tests.ops.graph.references import random_values


@pytest.mark.parametrize("compiled", [False, True])
def test_resnet18_gives_pytorchs_scores_in_evaluation_mode(compiled):
    model = builtin.built_in(builtin.BUILT_IN["resnet18"], 2, "float32", 32, "inference")
    network = network_of(inference_pass(model), "resnet18", compiled, compiled)
    values, theirs = random_values(network), models.resnet18().eval()
    tensors = {name: torch.tensor(array) for name, array in values.items()}
    images = tensors.pop("input0")
    theirs.load_state_dict(tensors)
    (scores,) = npusim.run(network, values).outputs
    np.testing.assert_allclose(scores, theirs(images).detach(), 1e-4, 1e-4)


@pytest.mark.parametrize("name", builtin.BUILT_IN)
def test_a_built_in_has_only_its_forward_pass_and_casts_no_weight(name):
    network = varied(npusim.load_network(name, inference=True), {"batch": 2})
    assert network.outputs == {"output0": npusim.TensorSpec((2, 1000), "float16")}
    assert {node.phase for node in network.nodes} == {"forward"}
    assert not network.state and not network.skipped
    labels = [node.op.label for node in network.nodes]
    assert labels.count("Cast") == 1 and "Dropout" not in labels  # that of the images


def test_a_table_gives_an_output_for_each_run_of_layers(tmp_path):
    rows = "name,op,m,n,k,type\n" + "".join(
        f"{name},linear,1,{n},{k},float32\n"
        for name, n, k in (("a", 5, 4), ("b", 3, 5), ("c", 2, 7))
    )
    (tmp_path / "t.csv").write_text(rows)
    with pytest.warns(match="1 of the layers do not fit"):
        network = npusim.load_network(tmp_path / "t.csv", inference=True, fuse=True)
    values = {name: torch.tensor(array) for name, array in random_values(network).items()}
    first = F.linear(F.linear(values["input0"], values["a.weight"]), values["b.weight"])
    second = F.linear(values["input1"], values["c.weight"])
    assert list(network.outputs) == ["output0", "output1"]
    for ours, theirs in zip(npusim.run(network, values).outputs, (first, second), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_every_output_of_an_onnx_file_is_given_in_order(tmp_path):
    text = """g (float[2,3] x) => (int64[] best, float[] y, int64[] shape, float[] x, float[] y) {
        y = MatMul(x, w)
        best = ArgMax<axis=1>(y)
        shape = Shape(y) }"""
    assert_as_reference(written(tmp_path, text, w=normal(3, 4)), {"x": normal(2, 3)})


def test_an_export_in_training_mode_is_evaluated(tmp_path):
    text = """g (float[4,3] x) => (float[] y) <float p = {0.5}, bool on = {1}> {
        z, new_mean, new_var = BatchNormalization<training_mode=1>(x, scale, shift, mean, var)
        y = Dropout(z, p, on) }"""
    x, (scale, shift, mean, var) = normal(4, 3), abs(normal(4, 3, seed=1))
    path = written(tmp_path, text, scale=scale, shift=shift, mean=mean, var=var)
    expected = (x - mean) / np.sqrt(var + 1e-5) * scale + shift
    np.testing.assert_allclose(inferred(path, {"x": x})[0], expected, 1e-5)


def test_a_saved_inference_opens_as_one(tmp_path):
    network = npusim.load_network("alexnet", inference=True)
    network.save(tmp_path / "n.json")
    assert npusim.load_network(tmp_path / "n.json", inference=True).layers == network.layers
    npusim.load_network("alexnet", step=True).save(tmp_path / "n.json")
    with pytest.raises(npusim.Error, match="inference cannot change a saved network"):
        npusim.load_network(tmp_path / "n.json", inference=True)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"step": True}, "step and inference"),
        ({"optimizer": "adamw"}, "optimizer needs a step"),
        ({"forward": True}, "forward is only for"),
        ({"sizes": {"length": 4}}, "ONNX file"),
    ],
)
def test_options_that_conflict_are_refused(options, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.load_network("alexnet", inference=True, **options)
