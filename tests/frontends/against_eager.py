"""One call, captured and run with numbers, beside PyTorch's own."""

import torch
from torch.utils._pytree import tree_leaves

import npusim
from npusim.frontends.pytorch.tensors import tensor_of


def simulated(function, *inputs, chip=None, **options):
    network = npusim.pytorch.capture(function, inputs, **{"backward": False} | options)
    result = npusim.run(network, {f"input{n}": x for n, x in enumerate(inputs)}, chip=chip)
    return dict(zip(network.outputs, map(tensor_of, result.outputs), strict=True))


def _loss(outputs):
    floats = [y for y in tree_leaves(outputs) if y.requires_grad]
    return sum((y * (torch.arange(y.numel()) % 5 - 1.5).reshape(y.shape)).sum() for y in floats)


def assert_as_eager(function, *inputs, exact=False, chip=None):
    """Its results, and the gradients of the inputs that require one."""
    own = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    results = tree_leaves(function(*own))
    wanted = {f"output{n}": y.detach() for n, y in enumerate(results)}
    found = simulated(function, *inputs, chip=chip, cube_math_type="keep_dtype")
    if any(x.requires_grad for x in inputs):
        _loss(results).backward()
        wanted |= {f"grad.input{n}": x.grad for n, x in enumerate(own) if x.requires_grad}
        found |= simulated(
            function, *inputs, chip=chip, backward=True, loss=_loss, cube_math_type="keep_dtype"
        )
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    found = {name: found[name] for name in wanted}
    torch.testing.assert_close(found, wanted, equal_nan=True, **tolerances)
