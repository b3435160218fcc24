"""Trains a small CNN for 20 steps wholly on the simulator, and again on PyTorch alone."""

from contextlib import nullcontext

import torch
from torch import nn

import npusim


def train(context) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4),
    )  # fmt: skip
    patterns, labels = torch.randn(4, 1, 12, 12), torch.arange(16) % 4
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(20):
        images = patterns[labels] + 0.5 * torch.randn(16, 1, 12, 12)
        optimizer.zero_grad()
        with context:
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    offloaded = npusim.pytorch.offload(chip="ascend910b2", step=True)
    print("step  simulated  PyTorch")
    for step, (ours, theirs) in enumerate(zip(train(offloaded), train(nullcontext()), strict=True)):
        print(f"{step:4}  {ours:9.5f}  {theirs:7.5f}")
    print(f"{offloaded.result.time_us / 20:.1f} us of simulated kernels a step")
