import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.network import network_of
from npusim.ops.graph.training import finish_step
from tests import helpers as h
from tests.ops.operators import checking as c

SGD, ADAM = (ops.ApplyMomentum, torch.optim.SGD), (ops.ApplyAdam, torch.optim.Adam)
RMSPROP = ops.ApplyRMSProp, torch.optim.RMSprop
CASES = [
    (*SGD, {"momentum": 0}),
    (*SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    (*SGD, {"momentum": 0.5, "dampening": 0.3, "maximize": True}),
    (*ADAM, {}),
    (*ADAM, {"weight_decay": 0.1, "amsgrad": True}),
    (ops.ApplyAdamW, torch.optim.AdamW, {}),
    (*RMSPROP, {}),
    (*RMSPROP, {"centered": True, "momentum": 0.9, "weight_decay": 0.1}),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ours, theirs, options", CASES)
def test_three_steps_give_pytorchs_weights(ours, theirs, options, seed):
    rng, draft = np.random.default_rng(seed), Draft()
    shape, chip = c.some_shape(rng), c.some_chip(rng)
    _, grad = (draft.input(name, TensorSpec(shape, "float32")) for name in ("w", "g"))
    finish_step(draft, {"w": grad}, {"w": ours(lr=0.1, **options)}, [])
    network, values = (
        network_of(draft, "update", fuse=seed == 1),
        {"w": c.values(rng, shape, "float32")},
    )
    weight = h.double(values["w"]).requires_grad_()
    optimiser = theirs([weight], lr=0.1, **options)
    for _ in range(3):
        values["g"] = c.values(rng, shape, "float32")
        weight.grad = h.double(values["g"])
        optimiser.step()
        result = npusim.run(network, values, chip=chip, check=True)
        values = dict(zip(network.outputs, result.outputs, strict=True)) | result.state
        c.assert_close(values["w"], weight)


@pytest.mark.parametrize("max_norm", [0.5, 1e4])
def test_clipping(max_norm):
    rng = np.random.default_rng(0)
    grads = [c.values(rng, shape, "float32") for shape in ((40, 17), (), (0,), (3000,))]

    def reference(*grads):
        weights = [torch.zeros_like(grad) for grad in grads]
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        return torch.nn.utils.clip_grad_norm_(weights, max_norm), *grads

    c.check(rng, ops.ClipGradNorm(max_norm), reference, grads, [])
