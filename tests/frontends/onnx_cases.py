"""ONNX's own backend cases, which its package generates, as files for `load_network`."""

import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import npusim

# The first of the inputs that set an op up. In a model these are constants.
SETTINGS = {
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Tile"], 1),
    **dict.fromkeys(["Pad", "CumSum", "CumProd", "TopK", "Resize", "Upsample", "Dropout"], 1),
    **dict.fromkeys(["OneHot", "CenterCropPad", "AffineGrid", "SplitToSequence"], 1),
    **dict.fromkeys(["ConstantOfShape", "Range", "Loop"], 0),
    **dict.fromkeys(["HannWindow", "HammingWindow", "BlackmanWindow"], 0),
    "MaxUnpool": 2,
}
# Cases with other random draws; a float outside an integer type, which ONNX leaves undefined; a
# number that only float64 or uint64 holds; and a window's overhang counted as padding, unlike in
# ONNX Runtime and in the undilated cases.
DEPARTURES = re.compile(
    "bernoulli|training_dropout|FLOAT(16)?_to_U?INT[24]|near_negative_one_float64"
    "|dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_numbers(value):
    value = as_array(value)
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUc"


def all_cases():
    """Those whose inputs and outputs are tensors of real numbers."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [c for c in found if all(is_numbers(v) for values in c.data_sets[0] for v in values)]


def loaded(case, folder):
    """The network, and the values of its inputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    names = [value.name for value in model.graph.input]
    values = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
    settings = {
        name
        for node in model.graph.node
        for name in node.input[SETTINGS.get(node.op_type, 1 if "Reduce" in node.op_type else 99) :]
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(values[name]), name)
        for name in names
        if name in settings
    )
    onnx.save(model, folder / "case.onnx")
    network = npusim.load_network(folder / "case.onnx", inference=True, cube_math_type="keep_dtype")
    return network, {
        name: np.asarray(values[name]).astype(spec.dtype) for name, spec in network.inputs.items()
    }


def expected(case):
    return [np.asarray(as_array(value)) for value in case.data_sets[0][1]]


def assert_numbers(case, network, values):
    for ours, theirs in zip(npusim.run(network, values).outputs, expected(case), strict=True):
        assert ours.shape == theirs.shape, case.name
        if theirs.dtype.name in (
            "float32",
            "float16",
            "bfloat16",
            "int8",
            "int32",
            "int64",
            "bool",
        ):
            assert ours.dtype == theirs.dtype, case.name
        if "float" not in theirs.dtype.name:
            np.testing.assert_array_equal(ours, theirs.astype(ours.dtype), case.name)
            continue
        tolerance = {"float16": 4e-3, "bfloat16": 2e-2}.get(theirs.dtype.name, 1e-4)
        ours, theirs = ours.astype(float), theirs.astype(float)
        np.testing.assert_allclose(ours, theirs, 10 * tolerance, tolerance / 10, err_msg=case.name)
