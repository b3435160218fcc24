"""Whether more of a resource is ever slower: python -m benchmarks.ladders [DRAWS]"""

import sys
from itertools import product
from typing import Any

import numpy as np

import npusim
from npusim import Chip, TensorSpec, ops

KINDS = ("cube", "vector", "attention", "step")
LADDERS: dict[str, list[Any]] = {
    "cube.cores": [12, 24, 25, 40],
    "vector.cores": [24, 48, 49, 80],
    "l0a.size": ["32KiB", "64KiB", "96KiB", "128KiB"],
    "l0b.size": ["32KiB", "64KiB", "96KiB", "128KiB"],
    "l0c.size": ["64KiB", "128KiB", "192KiB", "256KiB"],
    "l1.size": ["256KiB", "512KiB", "768KiB", "1MiB"],
    "ub.size": ["128KiB", "192KiB", "256KiB", "512KiB"],
    "l2.size": ["1MiB", "16MiB", "192MiB"],
    "l2.read_bandwidth": ["1TB/s", "4TB/s", "8TB/s"],
    "hbm.bandwidth": ["400GB/s", "1.4TB/s", "3TB/s"],
    "clock_mhz": [1000, 1800, 2400],
    "cube.macs_16bit": [2048, 4096, 8192],
    "gm_to_ub.rate": [64, 128, 256],
}


def workload(kind: str, seed: int) -> tuple[Any, ...]:
    """The arguments of `run`."""
    rng = np.random.default_rng(seed)

    def size(*choices: int) -> int:
        return int(rng.choice(choices))

    def halves(*shapes: tuple[int, ...]) -> list[TensorSpec]:
        return [TensorSpec(shape, "float16") for shape in shapes]

    if kind == "step":
        return (npusim.load_network("alexnet", size(2, 4, 8), step=True),)
    if kind == "attention":
        shape = 1, size(8, 12), size(256, 512), size(64, 128)
        return ops.Attention(), *halves(shape, shape, shape)
    if kind == "vector":
        rows, width = size(1024, 2048), size(768, 1024)
        return ops.LayerNorm(), *halves((rows, width), (width,), (width,))
    m, k, n = (size(512, 1024, 2048) for _ in range(3))
    return ops.MatMul(), *halves((m, k), (k, n))


def chips_of(key: str) -> list[Chip]:
    return [npusim.load_chip("ascend910b2").replace({key: value}) for value in LADDERS[key]]


def worst_loss(kind: str, key: str, seed: int) -> float:
    """Of a rung against the fastest below it."""
    arguments = workload(kind, seed)
    times = [npusim.run(*arguments, chip=chip).time_us for chip in chips_of(key)]
    return float(max(times / np.minimum.accumulate(times))) - 1


def main(draws: int) -> None:
    losses = {
        (kind, key, seed): worst_loss(kind, key, seed)
        for key, kind in product(LADDERS, KINDS)
        for seed in range(100, 100 + (1 if kind == "step" else draws))
    }
    over = sorted((loss, case) for case, loss in losses.items() if loss > 0.02)
    print(f"{len(over)} of {len(losses)} ladders have a rung that is over 2% slower")
    for loss, case in reversed(over):
        print(f"{loss:.1%}", *case)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8)
