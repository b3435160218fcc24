from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.profiler import profile

import npusim
from npusim.frontends import builtin
from npusim.frontends.model import training_step
from npusim.ops.graph.network import network_of
from npusim.ops.graph.training import OPTIMISERS
from tests import helpers as h
from tests.ops.graph import references

THEIRS = {"sgd": partial(torch.optim.SGD, momentum=0.9), "adamw": torch.optim.AdamW}
MODELS = {
    "resnet18": (builtin.BUILT_IN["resnet18"], references.resnet18),
    "vit": (partial(builtin.vit, 8, 2, 48, 3), partial(references.vit, 3)),
}


def small(name, dtype, optimizer, compiled, batch=3, side=40):
    model = builtin.built_in(MODELS[name][0], batch, dtype, side)
    return network_of(training_step(model, OPTIMISERS[optimizer]), name, compiled, compiled)


def errors(network, found, expected):
    assert set(network.outputs) == set(expected)
    for name, array in zip(network.outputs, found, strict=True):
        wanted = expected[name].detach().numpy()
        yield name, np.linalg.norm(array - wanted) / (np.linalg.norm(wanted) + 1e-4)


@pytest.mark.parametrize(
    "name, chip, optimizer, compiled",
    [
        ("resnet18", "ascend910b2", "sgd", False),
        ("resnet18", "ascend910b2", "sgd", True),
        ("vit", "ascend910b2", "sgd", False),
        ("vit", "ascend950", "sgd", True),
        ("vit", "ascend910b2", "adamw", True),
    ],
)
def test_a_float32_step_gives_pytorchs_loss_gradients_and_weights(name, chip, optimizer, compiled):
    network = small(name, "float32", optimizer, compiled)
    values = references.random_values(network)
    result = npusim.run(network, values, chip=chip, check=name == "vit")
    expected = references.step(MODELS[name][1], values, THEIRS[optimizer])
    # Adam turns the rounding noise in a gradient that should be 0, the keys' bias, into a step.
    noisy = "in_proj_bias" if optimizer == "adamw" else "?"
    assert not [
        (n, e)
        for n, e in errors(network, result.outputs, expected)
        if not e < 1e-3 and noisy not in n
    ]
    assert result.cycles == npusim.run(network, chip=chip).cycles


@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_mixed_precision_step_is_as_close_as_float16_allows(chip, compiled):
    network = small("vit", "float16", "sgd", compiled)
    values = references.random_values(network)
    result = npusim.run(network, values, chip=chip, check=True)
    expected = references.step(MODELS["vit"][1], values, THEIRS["sgd"])
    assert max(error for _, error in errors(network, result.outputs, expected)) < 0.01
    assert {array.dtype.name for array in result.outputs} == {"float32"}


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("alexnet", 61_100_840),
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("mobilenet_v2", 3_504_872),
        ("vit_b16", 86_567_656),
    ],
)
@pytest.mark.parametrize("chip", h.GENERATIONS)
def test_each_built_in_trains_torchvisions_parameters_and_skips_nothing(name, parameters, chip):
    eager, compiled = (
        npusim.load_network(name, step=True, fuse=on, fractal=on) for on in (False, True)
    )
    grads = [spec for key, spec in eager.outputs.items() if key.startswith("grad.")]
    assert sum(np.prod(spec.shape) for spec in grads) == parameters
    slow, fast = (npusim.run(network, chip=chip) for network in (eager, compiled))
    assert not slow.skipped and not fast.skipped
    assert fast.cycles < slow.cycles and len(fast.kernels) < len(slow.kernels)
    assert [row["phase"] for row in slow.by("phase")].count("optimizer") == 1


def test_fractal_layouts_change_only_where_they_must():
    network = npusim.load_network("resnet18", step=True, fuse=True, fractal=True)
    assert Counter(h.names(npusim.run(network)))["TransData"] == 1  # of the images


def test_totals_add_up_and_come_costliest_first():
    result = npusim.run(small("vit", "float16", "sgd", False))
    for key in ("layer", "kernel", "phase", "bound"):
        rows = result.by(key)
        assert sum(row["kernels"] for row in rows) == len(result.kernels)
        assert sum(row["time_us"] for row in rows) == pytest.approx(result.time_us)
        assert [row["share"] for row in rows] == sorted((r["share"] for r in rows), reverse=True)
    with pytest.raises(npusim.Error, match="did you mean 'phase'"):
        result.by("phases")


def test_l2_carries_over_from_op_to_op():
    network = small("vit", "float16", "sgd", False)
    held, none = (
        npusim.run(network, chip=npusim.load_chip("ascend910b2").replace({"l2.size": size}))
        for size in ("192MiB", 0)
    )
    rates = [{k.l2_hit_rate for k in r.kernels if k.name == "Gelu"} for r in (held, none)]
    assert rates == [{1}, {0}]


@pytest.mark.parametrize("name, batch, side", [("resnet18", 16, 128), ("vit", 64, 64)])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_peak_memory_is_what_pytorchs_allocator_holds(name, batch, side, optimizer):
    network = small(name, "float32", optimizer, False, batch, side)
    values = references.random_values(network)
    with torch.backends.mkldnn.flags(enabled=False), profile(profile_memory=True) as recorded:
        state = [torch.zeros(spec.shape) for spec in network.state.values()]  # as from step two on
        references.step(MODELS[name][1], values, partial(torch.optim.SGD), torch.float32)
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    theirs = np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()
    assert state and npusim.run(network).peak_hbm_bytes == pytest.approx(theirs, rel=0.2)


def test_a_step_that_does_not_fit_is_refused_with_what_it_needs():
    network = small("vit", "float16", "sgd", False, 64)
    needed, chip = npusim.run(network).peak_hbm_bytes, npusim.load_chip("ascend910b2")
    assert npusim.run(network, chip=chip.replace({"hbm.size": needed, "hbm.usable": 1})).cycles
    with pytest.raises(npusim.Error, match=f"would take {needed:,} bytes"):
        npusim.run(network, chip=chip.replace({"hbm.size": needed}))


@pytest.mark.parametrize(
    "change, words",
    [
        ({"class_token": None}, "lack 'class_token'"),
        ({"input0": np.zeros(3, "f4")}, r"'input0' has shape \(3,\)"),
        ({"input1": np.full(3, 0.5)}, "int64 cannot hold"),
        ({"input1": "cat"}, "must be an array"),
        ({"input1": np.full(3, 1000)}, "layer 'loss': an index is 1000"),
    ],
)
def test_bad_values_are_refused(change, words):
    network = small("vit", "float16", "sgd", False)
    values = {
        k: v for k, v in (references.random_values(network) | change).items() if v is not None
    }
    with pytest.raises(npusim.Error, match=words):
        npusim.run(network, values)


def test_ops_that_are_timed_alone_run_with_numbers_too():
    a, spec = np.arange(6, dtype="f2").reshape(2, 3), npusim.TensorSpec((2, 3), "float16")
    network = npusim.Network([(npusim.ops.MatMul(transpose_b=True), [spec, spec])])
    assert list(network.inputs) == ["0.a", "0.b"] and list(network.outputs) == ["0.c"]
    (c,) = npusim.run(network, {"0.a": a, "0.b": torch.tensor(a), "unused": 1}).outputs
    assert (c == a @ a.T).all()
