"""ONNX's own backend cases, which its package generates, for each op that we read."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import npusim
from npusim.frontends.onnx.axes import Axes
from npusim.frontends.onnx.tensors import Source
from npusim.frontends.onnx.walking import RULES, Walk
from npusim.ops.graph.network import network_of
from npusim.ops.op import Value

# The inputs that set an op up, by place. In a model these are constants.
SETTINGS = {
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Tile"], 1),
    **dict.fromkeys(["Pad", "Trilu", "CumSum", "TopK", "Resize", "Upsample", "Dropout"], 1),
    **{name: 1 for name in RULES if name.startswith("Reduce")},
    **dict.fromkeys(["ConstantOfShape", "Range"], 0),
}
TYPES = {"float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = collect_testcases()
    return [
        case
        for case in found
        if len(case.model.graph.node) == 1
        and not case.name.endswith("expanded")
        and case.model.graph.node[0].op_type in RULES
        and all(
            np.shape(array)[:1] != (0,)
            for array in case.data_sets[0][0][:1]
            if hasattr(array, "shape")
        )  # 0: the batch
        and all(
            isinstance(array, np.ndarray | np.generic) and array.dtype.name in TYPES
            for arrays in case.data_sets[0]
            for array in arrays
        )
    ]


def read(case):
    """The walk, and the values of the inputs that stay inputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (node,) = model.graph.node
    values = dict(zip([v.name for v in model.graph.input], case.data_sets[0][0], strict=True))
    for name in filter(None, node.input[SETTINGS.get(node.op_type, 99) :]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values[name]), name))
    source = Source(model, Path())
    axes = Axes(source.declared_inputs, {})
    return Walk(source, axes, axes.own_batch or 1, None, "alone"), values


def test_every_case_gives_its_shapes(cases):
    assert len(cases) > 700
    for case in cases:
        walk, _ = read(case)
        shapes = [walk.tensors[value.name].shape for value in case.model.graph.output]
        assert shapes == [array.shape for array in case.data_sets[0][1]], case.name


def numbers(case):
    """Our outputs beside the case's, or None if the reader has said that it departs from it."""
    walk, values = read(case)
    outputs = {value.name: walk.tensors[value.name] for value in case.model.graph.output}
    computed = all(isinstance(value, Value) for value in outputs.values())
    if (
        walk.notes
        or not computed
        or any(type(n.op).__name__ == "Skipped" for n in walk.draft.nodes)
    ):
        return None
    walk.draft.outputs = {f"our.{name}": value.name for name, value in outputs.items()}
    result = npusim.run(network_of(walk.draft, case.name, False, False), values)
    return zip(result.outputs, case.data_sets[0][1], strict=True)


def test_a_sample_of_the_cases_gives_their_numbers(cases):
    # Dropout draws other masks, and a running variance is PyTorch's unbiased one.
    compared = 0
    for case in (case for case in cases[::3] if "training" not in case.name):
        for ours, theirs in numbers(case) or ():
            assert ours.dtype == theirs.dtype, case.name
            np.testing.assert_allclose(ours, theirs, 1e-2, 1e-4, err_msg=case.name)
            compared += 1
    assert compared > 200
