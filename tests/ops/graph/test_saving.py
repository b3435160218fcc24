import copy
import json
from pathlib import Path

import numpy as np
import pytest

import npusim
from tests import helpers as h
from tests.ops.graph import references
from tests.ops.graph.test_step import small

STORED = Path(__file__).parent / "stored" / "network_v1.json"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_saved_step_gives_the_same_numbers_and_cycles(tmp_path, compiled):
    network = small("vit", "float16", "adamw", compiled)
    network.save(tmp_path / "step.json")
    loaded, values = npusim.load_network(tmp_path / "step.json"), references.random_values(network)
    assert (loaded.inputs, loaded.outputs) == (network.inputs, network.outputs)
    before, after = npusim.run(network, values), npusim.run(loaded, values)
    assert before.to_dict() == after.to_dict()
    assert [a.tobytes() for a in before.outputs] == [a.tobytes() for a in after.outputs]


def test_ops_that_are_timed_alone_save_too(tmp_path):
    network = npusim.load_network("alexnet", forward=True)
    network.save(tmp_path / "alone.json")
    loaded = npusim.load_network(tmp_path / "alone.json")
    assert loaded.layers == network.layers and loaded.skipped == network.skipped


def test_version_1_opens_and_computes():
    network = npusim.load_network(STORED)
    x, w = np.arange(6, dtype="f4").reshape(2, 3) - 2, np.eye(3, dtype="f4")
    (y,) = npusim.run(network, {"x": x, "w": w}).outputs
    assert y.tolist() == [[-np.inf, -np.inf, 3], [2, 4, 6]]


def broken(tmp_path, change):
    tree = json.loads(STORED.read_text())
    change(tree)
    (tmp_path / "broken.json").write_text(json.dumps(tree))
    return tmp_path / "broken.json"


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda t: t.update(version=3), "version is 3, but this npusim reads 1 and 2"),
        (lambda t: t.update(version="1"), "as a number without quotes"),
        (lambda t: t.pop("format"), "no saved network"),
        (lambda t: t.pop("inputs"), "'inputs': field required"),
        (lambda t: t["nodes"][0].update(op="MatMull"), "node 0 .*did you mean 'MatMul'"),
        (lambda t: t["nodes"][0].update(op="os.system"), "node 0 .*is not one of ours"),
        (lambda t: t["nodes"].reverse(), "node 0 .*given by no earlier node"),
        (lambda t: t["tensors"]["w"].update(shape=[4, 4]), "node 0 .*layer 'fc'.*must be equal"),
        (lambda t: t["nodes"][1]["arguments"].update(mode="xx"), "node 1 .*unknown mode"),
        (lambda t: t["outputs"].update(y="z"), "which no node gives"),
    ],
)
def test_a_broken_file_names_its_fault(tmp_path, change, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.load_network(broken(tmp_path, change))


def test_a_saved_network_keeps_its_batch():
    with pytest.raises(npusim.Error, match="batch cannot change a saved network"):
        npusim.load_network(STORED, batch=4)


def places(tree):
    for key in (
        range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ()
    ):
        yield tree, key
        yield from places(tree[key])


@pytest.mark.parametrize("seed", range(8))
def test_any_damage_gives_a_network_that_runs_or_an_error(tmp_path, seed):
    rng, refused = np.random.default_rng(seed), 0
    small("vit", "float16", "adamw", False).save(tmp_path / "whole.json")
    whole = json.loads((STORED if seed % 2 else tmp_path / "whole.json").read_text())
    junk = [None, -1, 0, 1, 2**70, 0.5, "", "x", "%5", [], [[]], [0, 1], {}, {"op": "Op"}, True]
    for _ in range(60 if seed % 2 else 12):
        tree = copy.deepcopy(whole)
        spots = list(places(tree))
        holder, key = spots[rng.integers(len(spots))]
        holder[key] = junk[rng.integers(len(junk))]
        (tmp_path / "damaged.json").write_text(json.dumps(tree))
        try:
            npusim.run(npusim.load_network(tmp_path / "damaged.json"))
        except npusim.Error:
            refused += 1
    assert refused > 5


def mutated(rng, text):
    """The file with a byte changed or its end lost, or a part removed, moved or made extreme."""
    tree, way = json.loads(text), rng.integers(5)
    if way == 0:
        data = bytearray(text.encode())
        data[rng.integers(len(data))] = rng.integers(256)
        return data[: h.pick(rng, [len(data), rng.integers(len(data))])]
    spots = list(places(tree))
    (holder, key), (other, its_key) = h.pick(rng, spots), h.pick(rng, spots)
    if way == 1:
        del holder[key]
    elif way == 2:
        holder[key] = copy.deepcopy(other[its_key])
    elif way == 3:
        h.pick(rng, tree["nodes"]).update(op=h.pick(rng, npusim.ops.__all__), arguments={})
    else:
        holder[key] = h.pick(rng, [10**400, float("nan"), "\ud800", [10**9] * 9, {"spec": {}}])
    return json.dumps(tree).encode()


@pytest.mark.parametrize("seed", range(3))
def test_the_reader_gives_only_our_errors(tmp_path, seed):
    rng, refused, text = np.random.default_rng(seed), 0, STORED.read_text()
    for _ in range(300):
        (tmp_path / "damaged.json").write_bytes(mutated(rng, text))
        try:
            npusim.load_network(tmp_path / "damaged.json")
        except npusim.Error as error:
            assert "damaged.json" in str(error)
            refused += 1
    assert refused > 150


def test_too_many_nodes_and_too_large_a_file_are_refused_unread(tmp_path):
    many = broken(tmp_path, lambda tree: tree.update(nodes=[0] * 300_001))
    with pytest.raises(npusim.Error, match="300,001 nodes; the limit is 300,000"):
        npusim.load_network(many)
    with many.open("ab") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(npusim.Error, match="256 MiB"):
        npusim.load_network(many)
