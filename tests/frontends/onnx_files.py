"""Small ONNX files for the tests, and their outputs: ours and the reference evaluator's."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import npusim


def written(folder, text, opset=17, **initializers):
    """A graph in ONNX's text form, as a file."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]>'
    model = onnx.parser.parse_model(head + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name)
        for name, array in initializers.items()
    )
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def stored(path):
    """The file's initializers and constants by name, from which `run` takes the weights."""
    graph = onnx.load(path).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    constants = (node for node in graph.node if node.op_type == "Constant")
    tensors |= {n.output[0]: a.t for n in constants for a in n.attribute if a.name == "value"}
    arrays = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in arrays:
            arrays[node.output[0]] = arrays[node.input[0]]
    return arrays


def outputs(path, feeds, **options):
    """By name."""
    network = npusim.load_network(path, **options)
    assert not network.skipped
    result = npusim.run(network, stored(path) | feeds)
    return dict(zip(network.outputs, result.outputs, strict=True))


def inferred(path, feeds, **options):
    return list(outputs(path, feeds, inference=True, **options).values())


def reference(path, feeds):
    return ReferenceEvaluator(onnx.load(path)).run(None, feeds)


def assert_as_reference(path, feeds, rtol=1e-5, atol=1e-6, **options):
    found = inferred(path, feeds, **options)
    for ours, theirs in zip(found, reference(path, feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol, atol, strict=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
