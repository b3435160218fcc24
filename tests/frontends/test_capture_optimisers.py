"""An optimiser instance's own step, against PyTorch's over several steps."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn, optim
from transformers.optimization import Adafactor

import npusim
from npusim.pytorch import capture


class Own(optim.Optimizer):
    """Counts in Python, takes a branch on the count, and keeps its state in a list."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                sums = self.state[p].setdefault("sums", [torch.zeros_like(p)])
                sums[0] += p.grad
                if group["count"] % 3 == 0:
                    p.sub_(sums[0], alpha=min(group["lr"] / math.sqrt(group["count"]), 0.05))


def with_groups(parameters):
    first, *rest = parameters
    groups = [{"params": [first], "decoupled_weight_decay": False, "lr": 0.03}, {"params": rest}]
    return optim.AdamW(groups, lr=0.01, weight_decay=0.5, amsgrad=True)


def with_clipping(parameters):
    parameters = list(parameters)
    optimiser = optim.SGD(parameters, lr=0.5)

    def clip(*_):
        nn.utils.clip_grad_norm_(parameters, 0.01)

    optimiser.register_step_pre_hook(clip)
    return optimiser


def with_schedule(parameters):
    optimiser = optim.Adam(parameters, lr=0.1, foreach=True)
    optimiser.schedule = optim.lr_scheduler.LambdaLR(optimiser, lambda step: 0.5)
    return optimiser


OPTIMISERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, 0.9, dampening=0.5, weight_decay=0.1),
    "nesterov": lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True, maximize=True),
    "fused": lambda p: optim.AdamW(p, 0.01, fused=True),
    "groups": with_groups,
    "clipping": with_clipping,
    "schedule": with_schedule,
    "rmsprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    "adagrad": lambda p: optim.Adagrad(p, lr_decay=0.1),
    "asgd": lambda p: optim.ASGD(p, t0=2),
    "library": Adafactor,
    "own": Own,
    **{
        kind.__name__: kind
        for kind in (optim.Adadelta, optim.Adamax, optim.NAdam, optim.Rprop, optim.Adafactor)
    },
    "radam": lambda p: optim.RAdam(p, 0.05),
}


def small():
    torch.manual_seed(0)
    return nn.Linear(4, 3), torch.randn(5, 4)


def loss(y):
    return y.sin().sum()


def take_step(model, optimiser, x):
    optimiser.zero_grad()
    loss(model(x)).backward()
    optimiser.step()


def run_step(network, values):
    result = npusim.run(network, values)
    return values | dict(zip(network.outputs, result.outputs, strict=True)) | result.state


@pytest.mark.parametrize(
    "name, before", [*((name, 0) for name in OPTIMISERS), ("sgd", 1), ("groups", 2), ("own", 2)]
)
def test_steps_follow_pytorchs(name, before):
    model, x = small()
    optimiser = OPTIMISERS[name](model.parameters())
    for _ in range(before):
        take_step(model, optimiser, x)
    state = copy.deepcopy(optimiser.state_dict())
    network = capture(model, x, loss=loss, optimizer=optimiser)
    torch.testing.assert_close(optimiser.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert optimiser.state_dict()["param_groups"] == state["param_groups"]
    assert not network.skipped and npusim.run(network).cycles
    values = copy.deepcopy(model.state_dict()) | {"input0": x}
    for _ in range(7 if name in ("radam", "own", "asgd") else 3):
        values = run_step(network, values)
        take_step(model, optimiser, x)
        for key, expected in model.state_dict().items():
            np.testing.assert_allclose(values[key], expected, rtol=2e-4, atol=2e-6)


def test_state_that_it_has_is_kept():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimiser, x = optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.ones(1)
    model(x).sum().backward()
    optimiser.step()
    network = capture(model, x, optimizer=optimiser)
    assert run_step(network, model.state_dict() | {"input0": x})["weight"] == pytest.approx(0.71)


def test_state_of_another_name_is_refused():
    model, x = small()
    network = capture(model, x, optimizer=optim.SGD(model.parameters(), 0.1, 0.9))
    values = model.state_dict() | {"input0": x, "optimizer.weight.momentum": torch.ones(3, 4)}
    with pytest.raises(npusim.Error, match="optimizer.weight.momentum'.*momentum_buffer"):
        npusim.run(network, values)


def test_its_passes_are_kernels_of_their_own_unless_they_are_fused():
    model, x = nn.Linear(64, 64, bias=False), torch.ones(2, 64)

    def kernels(optimizer, **options):
        result = npusim.run(capture(nn.Sequential(model), x, optimizer=optimizer, **options))
        return [k for k in result.kernels if k.phase == "optimizer" and k.layer == "0"]

    assert len(kernels(optim.AdamW(model.parameters()))) == 8
    assert len(kernels(optim.AdamW(model.parameters(), fused=True))) == 1
    assert len(kernels(optim.AdamW(model.parameters()), fuse=True)) == len(kernels("adamw")) == 1


def test_a_saved_step_goes_on_and_holds_no_state(tmp_path):
    model, x = small()
    optimiser = optim.RAdam(model.parameters(), 0.05)
    take_step(model, optimiser, x)
    network = capture(model, x, loss=loss, optimizer=optimiser)
    network.save(tmp_path / "step.json")
    loaded, values = npusim.load_network(tmp_path / "step.json"), model.state_dict() | {"input0": x}
    assert npusim.run(loaded).cycles == npusim.run(network).cycles
    assert loaded.inputs.keys() - network.inputs.keys() == network.state.keys()
    values = run_step(network, values)
    np.testing.assert_equal(run_step(loaded, values)["weight"], run_step(network, values)["weight"])


@pytest.mark.parametrize(
    "make, words",
    [
        (optim.LBFGS, "LBFGS.*offload"),
        (optim.SparseAdam, "SparseAdam.*use Adam"),
        (lambda _: optim.SGD(nn.Linear(2, 2).parameters()), r"shape \(2, 2\).*not the model's"),
    ],
)
def test_one_that_cannot_be_traced_is_refused(make, words):
    model, x = small()
    with pytest.raises(npusim.Error, match=words):
        capture(model, x, optimizer=make(model.parameters()))


def scheduled(kind, *arguments):
    model, x = small()
    optimiser = optim.SGD(model.parameters(), 0.1)
    scheduler = kind(optimiser, *arguments)
    optimiser.register_step_post_hook(lambda *_: scheduler.step())
    before = copy.deepcopy(scheduler.state_dict())
    network = capture(model, x, loss=loss, optimizer=optimiser)
    assert scheduler.state_dict() == before
    values = copy.deepcopy(model.state_dict()) | {"input0": x}
    while True:
        values = run_step(network, values)
        take_step(model, optimiser, x)
        np.testing.assert_allclose(values["weight"], model.weight.detach(), rtol=2e-4)
        yield


@pytest.mark.parametrize(
    "kind, argument",
    [
        (optim.lr_scheduler.StepLR, 2),
        (optim.lr_scheduler.MultiStepLR, [40]),
        (optim.lr_scheduler.CosineAnnealingLR, 5),
        (optim.lr_scheduler.LambdaLR, lambda step: 1 / (step + 1)),
    ],
)
def test_a_hooks_scheduler_is_left_as_it_was_and_allows_one_step(kind, argument):
    steps = scheduled(kind, argument)
    next(steps)
    with pytest.raises(npusim.Error, match="Python number 'scheduler.*only its first step"):
        next(steps)


def test_a_hooks_exponential_schedule_is_followed():
    steps = scheduled(optim.lr_scheduler.ExponentialLR, 0.5)
    for _ in range(3):
        next(steps)


def test_a_hooks_own_counter_is_left_as_it_was_and_allows_one_step():
    def count(*_):
        nonlocal calls
        calls += 1

    (model, x), calls = small(), 0
    optimiser = optim.Adam(model.parameters())
    optimiser.register_step_pre_hook(count)
    network = capture(model, x, optimizer=optimiser)
    values = run_step(network, model.state_dict() | {"input0": x})
    assert calls == 0
    with pytest.raises(npusim.Error, match="Python number 'calls'"):
        run_step(network, values)
