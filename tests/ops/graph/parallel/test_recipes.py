"""Accumulation, clipping, master weights and replicas on any step, against PyTorch's own loop."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import npusim
from tests.frontends.language.small import CHIP, our_step
from tests.frontends.onnx_files import normal, stored, written

OPTIMISERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "amsgrad": partial(torch.optim.Adam, lr=0.01, amsgrad=True),
    "rmsprop": partial(torch.optim.RMSprop, momentum=0.5, centered=True),
}


class Net(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.out = nn.Conv2d(2, 3, 3, bias=not norm), nn.Linear(12, 5)
        self.norm = nn.BatchNorm2d(3) if norm else nn.Identity()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, labels):
        hidden = self.norm(self.conv(x)).tanh().flatten(1)
        return nn.functional.cross_entropy(self.out(hidden) * self.scale, labels)


def data(batches, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(4 * batches, 2, 4, 4, generator=generator).to(dtype)
    return x, torch.randint(5, (4 * batches,), generator=generator)


def captured(model, optimizer, inputs=None, **options):
    own = (
        optimizer
        if optimizer in ("sgd", "adamw", None)
        else OPTIMISERS[optimizer](model.parameters())
    )
    inputs = inputs or data(1, model.scale.dtype)
    return npusim.pytorch.capture(
        model, inputs, optimizer=own, cube_math_type="keep_dtype", **options
    )


def their_step(model, optimizer, x, labels, clip=None):
    model.zero_grad()
    losses = [
        model(*pair) / (len(x) // 4) for pair in zip(x.split(4), labels.split(4), strict=True)
    ]
    sum(losses).backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    found = {f"grad.{name}": weight.grad.clone() for name, weight in model.named_parameters()}
    optimizer.step()
    return found | {"loss": sum(losses).detach()} | copy.deepcopy(model.state_dict())


def assert_close(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        np.testing.assert_allclose(ours[name], wanted, rtol=2e-4, atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    "optimizer, accumulate, clip, parallel",
    [
        ("sgd", 3, None, {}),
        ("adamw", 1, 0.1, {}),
        ("nesterov", 2, 0.1, {"dp": 2}),
        ("adamw", 1, None, {"dp": 3, "overlap": False}),
        ("amsgrad", 1, 0.1, {"dp": 3, "zero": 1}),
        ("nesterov", 2, None, {"dp": 2, "zero": 2}),
        ("rmsprop", 1, 0.1, {"dp": 2, "zero": 2, "overlap": False}),
        ("adamw", 3, 0.1, {"dp": 2, "zero": 3}),
        ("amsgrad", 1, None, {"dp": 4, "zero": 3, "overlap": False}),
    ],
)
def test_two_steps_are_pytorchs_on_the_whole_batch(optimizer, accumulate, clip, parallel):
    model, (x, labels) = Net(), data(accumulate * parallel.get("dp", 1))
    network = captured(
        model, optimizer, accumulate=accumulate, clip_grad_norm=clip, parallel=parallel
    )
    assert network.inputs["input0"].shape == x.shape
    values = {"input0": x, "input1": labels} | copy.deepcopy(model.state_dict())
    theirs = OPTIMISERS[optimizer](model.parameters())
    for _ in range(2):
        outputs, state = our_step(network, values)
        assert_close(outputs, their_step(model, theirs, x, labels, clip))
        values |= outputs | state


@pytest.mark.parametrize("compiled", [False, True])
def test_running_statistics_go_from_one_micro_batch_to_the_next(compiled):
    model, (x, labels) = Net(norm=True), data(3)
    network = captured(model, "sgd", accumulate=3, fuse=compiled, fractal=compiled)
    outputs, _ = our_step(network, {"input0": x, "input1": labels} | model.state_dict())
    assert_close(outputs, their_step(model, OPTIMISERS["sgd"](model.parameters()), x, labels))
    assert outputs["norm.num_batches_tracked"] == 3


def test_the_gradient_of_an_input_has_every_sample_and_is_not_clipped():
    model, (x, labels) = Net(), data(4)
    first = x[:4].clone().requires_grad_(), labels[:4]
    network = captured(model, None, first, accumulate=2, clip_grad_norm=0.01, parallel={"dp": 2})
    outputs, _ = our_step(network, {"input0": x, "input1": labels} | model.state_dict())
    (wanted,) = torch.autograd.grad(model(x.requires_grad_(), labels), x)
    np.testing.assert_allclose(outputs["grad.input0"], wanted, atol=1e-6)


@pytest.mark.parametrize("optimizer, parallel", [("adamw", {}), ("amsgrad", {"dp": 2, "zero": 1})])
def test_master_weights_keep_what_16_bits_would_lose(optimizer, parallel):
    model, (x, labels) = Net().bfloat16(), data(parallel.get("dp", 1), torch.bfloat16)
    network = captured(model, optimizer, master_weights=True, parallel=parallel)
    masters = {name: weight.detach().float() for name, weight in model.named_parameters()}
    values = {"input0": x, "input1": labels} | model.state_dict()
    theirs = OPTIMISERS[optimizer](list(masters.values()))
    for _ in range(2):
        outputs, state = our_step(network, values)
        for name, master in masters.items():
            master.grad = torch.tensor(outputs[f"grad.{name}"].astype("float32"))
        theirs.step()
        for name, master in masters.items():
            np.testing.assert_allclose(state[f"optimizer.{name}.master"], master, atol=1e-6)
            assert (
                outputs[name] == state[f"optimizer.{name}.master"].astype(outputs[name].dtype)
            ).all()
        values |= outputs | state
    assert {x.dtype.name for x in state.values()} == {"float32"}


def test_weights_are_cast_once_and_gradients_add_up_in_float32():
    network = captured(Net().half(), None, accumulate=2)
    assert network.outputs["grad.out.weight"].dtype == "float32"

    def weight_casts(accumulate):
        model = nn.Sequential(nn.Linear(64, 48))
        step = npusim.pytorch.capture(
            model, torch.ones(8, 64).half(), autocast="float16", accumulate=accumulate
        )
        return sum(
            (k.name, k.phase, k.layer) == ("Cast", "forward", "0") for k in npusim.run(step).kernels
        )

    assert weight_casts(5) == weight_casts(1) == 2


def test_each_micro_batch_and_replica_drops_out_other_elements():
    x = torch.ones(1, 256, requires_grad=True)
    network = npusim.pytorch.capture(nn.Dropout(0.5), x, accumulate=2, parallel={"dp": 2})
    values = {"input0": np.ones((4, 256), "float32")}
    first, state = our_step(network, values)
    masks = np.concatenate(
        [first["grad.input0"], our_step(network, values | state)[0]["grad.input0"]]
    )
    assert len({row.tobytes() for row in masks}) == 8


def test_an_onnx_step_and_a_saved_one_take_a_recipe(tmp_path):
    text = (
        "g (float[batch, 6] x) => (float[] y) { h = MatMul(x, a)  r = Tanh(h)  y = MatMul(r, b) }"
    )
    path = written(tmp_path, text, a=normal(6, 7), b=normal(7, 3))
    load = partial(npusim.load_network, path, dtype="float32", step=True)
    values = stored(path) | {"x": normal(8, 6), "input1": np.arange(8) % 3}
    whole, _ = our_step(load(8), values)
    recipe = {"accumulate": 2, "parallel": {"dp": 2, "zero": 3}}
    load(2, **recipe).save(tmp_path / "split.json")
    load(2).save(tmp_path / "plain.json")
    saved = (
        npusim.load_network(tmp_path / "split.json"),
        npusim.load_network(tmp_path / "plain.json", **recipe),
    )
    for network in (load(2, **recipe), *saved):
        assert_close(our_step(network, values)[0], whole)
        assert npusim.run(network, chip=CHIP).chips == 2


def test_checkpointing_takes_time_and_adds_nothing_to_the_models_macs():
    model, x = (
        nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))),
        torch.ones(512, 256, requires_grad=True),
    )
    checkpointed = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False)
    plain, again = (
        npusim.run(npusim.pytorch.capture(f, x, autocast="float16")) for f in (model, checkpointed)
    )
    assert sum(k.macs for k in again.kernels) > sum(k.macs for k in plain.kernels)
    for result in (plain, again):
        assert result.mfu * result.cycles * 24 * 4096 == pytest.approx(3 * 3 * 512 * 256 * 256)
        assert (
            result.samples_per_s == pytest.approx(512e6 / result.time_us)
            and not result.tokens_per_s
        )


def with_adafactor():
    model = Net()
    optimizer = torch.optim.Adafactor(model.parameters())
    return npusim.pytorch.capture(
        model, data(1), optimizer=optimizer, parallel={"dp": 2, "zero": 1}
    )


@pytest.mark.parametrize(
    "message, call",
    [
        (
            "accumulate is 0, but must be a whole number from 1 to 16,384",
            lambda: captured(Net(), None, accumulate=0),
        ),
        ("clip_grad_norm is -1", lambda: captured(Net(), None, clip_grad_norm=-1)),
        (
            "accumulate needs a training step",
            lambda: captured(Net(), None, accumulate=2, backward=False),
        ),
        ("accumulate needs a training step", lambda: npusim.load_network("alexnet", accumulate=2)),
        ("tp is laid out for a language model", lambda: captured(Net(), None, parallel={"tp": 2})),
        ("parallel is 4", lambda: captured(Net(), None, parallel=4)),
        ("seq is for a language model", lambda: npusim.load_network("alexnet", step=True, seq=8)),
        ("element by element", with_adafactor),
    ],
)
def test_refusals(message, call):
    with pytest.raises(npusim.Error, match=message):
        call()
