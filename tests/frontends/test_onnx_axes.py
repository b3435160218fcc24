"""`sizes`, and the batch, for an ONNX file's open axes."""

import pickle

import pytest

import npusim
from npusim.frontends.loading import varied
from tests.frontends.onnx_files import assert_as_reference, normal, written

TWO = """g (float[batch, sequence, 2] x, float[batch, sequence, 1] mask) => (float[] y) {
    p = MatMul(x, w)
    y = Mul(p, mask) }"""


def shapes(network):
    return [spec.shape for name, spec in network.inputs.items() if name != "w"]


def with_inputs(folder, *declared):
    """A file that gives each input back."""
    inputs = ", ".join(f"float{dims} x{i}" for i, dims in enumerate(declared))
    ends = ", ".join(f"float[] y{i}" for i in range(len(declared)))
    nodes = "\n".join(f"y{i} = Relu(x{i})" for i in range(len(declared)))
    return written(folder, f"g ({inputs}) => ({ends}) {{ {nodes} }}")


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 3, "sizes": {"sequence": 5}},
        {"sizes": {"batch": 3, "sequence": 5}},
        {"sizes": {"x": (3, 5, 2)}},
        {"batch": 3, "sizes": {"mask": [3, 5, 1], "sequence": 5}},
    ],
)
def test_sizes_set_named_axes_and_survive_a_reload(tmp_path, options):
    path = written(tmp_path, TWO, w=normal(2, 4))
    assert_as_reference(path, {"x": normal(3, 5, 2), "mask": normal(3, 5, 1)}, **options)
    network = pickle.loads(pickle.dumps(npusim.load_network(path, inference=True, **options)))
    other = varied(varied(network, {"batch": 7}), {"dtype": "float16"})
    assert shapes(other) == [(7, 5, 2), (7, 5, 1)]
    assert other.outputs == {"output0": npusim.TensorSpec((7, 5, 4), "float16")}


@pytest.mark.parametrize(
    "declared, options, expected",
    [
        (["[length, batch, 2]"], {"batch": 3, "sizes": {"length": 5}}, [(5, 3, 2)]),
        (["[unk__1, 2]", "[unk__2, 4]", "[?, 1]"], {"batch": 3}, [(3, 2), (3, 4), (3, 1)]),
        (["[N, 2]", "[boxes, 4]"], {"sizes": {"boxes": 9}}, [(1, 2), (9, 4)]),
        (["[1, ?, ?]"], {"sizes": {"x0": (2, 4, 5)}}, [(2, 4, 5)]),
        (["[]"], {"sizes": {"x0": (2, 4)}}, [(2, 4)]),
        (['[N, "past + new"]', "[N, past]"], {"sizes": {"past": 0, "new": 2}}, [(1, 2), (1, 0)]),
    ],
)
def test_the_shapes_that_open_axes_take(tmp_path, declared, options, expected):
    path = with_inputs(tmp_path, *declared)
    assert shapes(npusim.load_network(path, inference=True, **options)) == expected


def test_another_first_axis_is_taken_for_the_batch_with_a_warning(tmp_path):
    with pytest.warns(match="'M' of the input 'x1' is taken for the batch"):
        network = npusim.load_network(with_inputs(tmp_path, "[N, 2]", "[M, 4]"), 3, inference=True)
    assert shapes(network) == [(3, 2), (3, 4)]


@pytest.mark.parametrize(
    "options, words",
    [
        ({}, r"'x' is \[batch, sequence, 2\].*sizes=\{'sequence': \.\.\.\}"),
        ({"sizes": {"sequenc": 5}}, "did you mean 'sequence'"),
        ({"sizes": {"sequence": -1}}, r"sizes\['sequence'\] is -1"),
        ({"sizes": {"sequence": (1, 2)}}, r"sizes\['sequence'\] is \(1, 2\)"),
        ({"sizes": {"sequence": 5, "batch": 0}}, "the batch in sizes is 0"),
        ({"sizes": [5]}, "must be a dict"),
        ({"sizes": {"x": (3, 5)}}, r"the file has \[batch, sequence, 2\]"),
        ({"sizes": {"x": (3, 5, 4)}}, "the file fixes it"),
        ({"sizes": {"x": (3, 5, 2), "sequence": 6}}, "also sets 'sequence' to 6"),
        ({"batch": 2, "sizes": {"x": (3, 5, 2)}}, "batch is 2, but sizes sets the batch to 3"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(tmp_path, options, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.load_network(written(tmp_path, TWO, w=normal(2, 4)), step=True, **options)


@pytest.mark.parametrize(
    "declared, words",
    [
        (["[N, length]", "[length]"], r"\{'length': \.\.\.\}"),
        (["[length, batch, 2]"], r"\{'length': \.\.\.\}"),
        (["[N, ?, width]"], r"\{'x0': \(\.\.\.\), 'width': \.\.\.\}"),
    ],
)
def test_each_open_axis_is_listed(tmp_path, declared, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.load_network(with_inputs(tmp_path, *declared), inference=True)
