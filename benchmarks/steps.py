"""Whole steps as we lower them, beside measured and published ones: python -m benchmarks.steps"""

import torch
from torch import nn

import npusim
from benchmarks.measured import WORKLOADS, profile_us

PUBLISHED = {32: 1787, 256: 2115}  # ResNet-50's images a second on a 910, by batch: MindSpore's


def alexnet() -> nn.Module:
    def conv(*sizes: int, **window: int) -> list[nn.Module]:
        return [nn.Conv2d(*sizes, **window), nn.ReLU(True)]

    def dense(*sizes: int) -> list[nn.Module]:
        return [nn.Dropout(), nn.Linear(*sizes), nn.ReLU(True)]

    pool = nn.MaxPool2d(3, 2)
    features = [*conv(3, 64, 11, stride=4, padding=2), pool, *conv(64, 192, 5, padding=2), pool]
    for sizes in ((192, 384), (384, 256), (256, 256)):
        features += conv(*sizes, 3, padding=1)
    features += [pool, nn.AdaptiveAvgPool2d(6), nn.Flatten()]
    return nn.Sequential(*features, *dense(9216, 4096), *dense(4096, 4096), nn.Linear(4096, 1000))


def alexnet_step() -> npusim.Network:
    with torch.device("meta"):
        model, images = alexnet(), torch.empty(32, 3, 224, 224)
    labels = torch.zeros(32, dtype=torch.long)
    return npusim.pytorch.capture(
        model,
        images,
        loss=lambda scores: nn.functional.cross_entropy(scores, labels.to(scores.device)),
        optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4),
        cube_math_type="allow_fp32_down_precision",
    )


def main() -> None:
    workloads, step = {workload.name: workload for workload in WORKLOADS}, alexnet_step()
    for name in ("alexnet_910a", "alexnet_910b2"):
        ours = npusim.run(step, chip=workloads[name].chip()).time_us
        print(f"{name}: {ours:,.0f} us; measured {profile_us(workloads[name]):,.0f}")
    profile = workloads["resnet50_910_30core"]
    cases = [(profile.chip(), 32, 32e6 / profile_us(profile))]
    cases += [(npusim.load_chip("ascend910a"), *pair) for pair in PUBLISHED.items()]
    for chip, batch, theirs in cases:
        step = npusim.load_network("resnet50", batch, step=True, fuse=True, fractal=True)
        ours = batch * 1e6 / npusim.run(step, chip=chip).time_us
        print(
            f"resnet50, batch {batch}, {chip.cube.cores} cores: {ours:,.0f}/s; theirs {theirs:,.0f}"
        )


if __name__ == "__main__":
    main()
