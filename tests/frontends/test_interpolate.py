"""`F.interpolate` where PyTorch's kernels ignore the scale, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim.pytorch import capture


class Resized(torch.nn.Module):
    def __init__(self, x, **options):
        super().__init__()
        self.x, self.options = torch.nn.Parameter(x), options

    def forward(self, weights):
        return (F.interpolate(self.x, **self.options) * weights).sum()


@pytest.mark.parametrize(
    "shape, scale, mode",
    [
        ((1, 1, 4, 4), 1.2, "nearest"),
        ((1, 1, 4, 4), 2.2, "nearest"),
        ((1, 1, 4, 4), 1.2, "bilinear"),
        ((1, 1, 4, 4), (1.2, 2.2), "bilinear"),
        ((1, 1, 4, 4), 1.2, "bicubic"),
        ((1, 1, 4, 4), (1.2, 2.2), "bicubic"),
        ((1, 1, 4, 4), (1.2, 2.2), "nearest-exact"),
        ((1, 1, 4, 80), (2.2, 2.01), "nearest"),
        ((1, 2, 4), 1.2, "nearest"),
        ((1, 2, 4), 2.2, "nearest"),
        ((1, 2, 4), 1.2, "linear"),
        ((1, 1, 4, 4, 3), (1.2, 2.2, 1.5), "nearest"),
        ((1, 1, 4, 4, 3), (1.2, 2.2, 1.5), "trilinear"),
    ],
)
def test_a_scale_that_keeps_or_doubles_the_size(shape, scale, mode):
    x = torch.arange(float(np.prod(shape))).reshape(shape)
    model = Resized(x, scale_factor=scale, mode=mode)
    y = F.interpolate(x, scale_factor=scale, mode=mode)
    forward = capture(lambda x: F.interpolate(x, scale_factor=scale, mode=mode), x, backward=False)
    np.testing.assert_allclose(npusim.run(forward, {"input0": x}).outputs[0], y, 1e-5, 1e-5)
    weights = torch.rand(y.shape, generator=torch.Generator().manual_seed(0))
    step = capture(model, weights)
    found = npusim.run(step, {"x": x, "input0": weights}).outputs
    model(weights).backward()
    gradient = found[list(step.outputs).index("grad.x")]
    np.testing.assert_allclose(gradient, model.x.grad, 1e-5, 1e-5)
