"""Whole steps as we lower them, beside measured and published ones: python -m benchmarks.steps"""

import torch
from torch import nn

import npusim
from benchmarks.measured import WORKLOADS, profile_us

PUBLISHED = {32: 1787, 256: 2115}  # ResNet-50's images a second on a 910, by batch: MindSpore's
# Read from the profiles: DDP's Mul and TensorMove of each gradient, in the backward pass; and the
# kernels from one block's attention to the next one's, forward (2,085) and backward (4,941).
DDP_US = {"alexnet_910a": 485, "alexnet_910b2": 828}
QWEN3_BLOCK_US = 7026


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


class Qwen3Block(nn.Module):
    """Of Qwen3-0.6B, with q, k and v in one matrix, and the gate and up too, as it was run."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(n) for n in (1024, 128, 128, 1024))
        self.qkv, self.out = nn.Linear(1024, 4096, False), nn.Linear(2048, 1024, False)
        self.up, self.down = nn.Linear(1024, 6144, False), nn.Linear(3072, 1024, False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def turned(heads: torch.Tensor) -> torch.Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        heads = self.qkv(self.norms[0](x)).unflatten(-1, (32, 128)).transpose(1, 2)
        q, k, v = heads.split([16, 8, 8], 1)
        q, k = turned(self.norms[1](q)), turned(self.norms[2](k))
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[3](x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


def qwen3_block() -> npusim.Network:
    with torch.device("meta"):
        block = Qwen3Block().bfloat16()
        x = torch.empty(1, 4096, 1024, dtype=torch.bfloat16, requires_grad=True)
        angles = torch.empty(2, 4096, 128, dtype=torch.bfloat16)
    return npusim.pytorch.capture(block, [x, *angles])


def captured_us(name: str) -> tuple[float, float]:
    """Ours, and the profile's: a step of AlexNet, or one block of Qwen3 forward and backward."""
    (workload,) = (workload for workload in WORKLOADS if workload.name == name)
    if name == "llm_910b4":
        return npusim.run(qwen3_block(), chip=workload.chip()).time_us, QWEN3_BLOCK_US
    ours = npusim.run(alexnet_step(), chip=workload.chip()).time_us
    return ours, profile_us(workload) - DDP_US[name]


def main() -> None:
    workloads = {workload.name: workload for workload in WORKLOADS}
    for name in (*DDP_US, "llm_910b4"):
        ours, measured = captured_us(name)
        print(f"{name}: {ours:,.0f} us; measured {measured:,.0f} ({ours / measured - 1:+.0%})")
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
