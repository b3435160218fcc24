"""What `tiling="tuned"` gains on the built-ins: python -m benchmarks.tuning [CHIP]"""

import sys
from statistics import geometric_mean

import npusim
from npusim.frontends.builtin import BUILT_IN


def ratios(name: str, chip: str) -> list[float]:
    """Default over tuned cycles, for each distinct cube kernel of the backward pass."""
    network = npusim.load_network(name, 32)
    default, tuned = (
        [k.cycles for k in npusim.run(network, chip=chip, tiling=tiling).kernels if k.macs]
        for tiling in (None, "tuned")
    )
    return [a / b for a, b in set(zip(default, tuned, strict=True))]


def main(chip: str = "ascend910b2") -> None:
    found = {name: ratios(name, chip) for name in BUILT_IN}
    for name, own in (found | {"all": sum(found.values(), [])}).items():
        print(f"{name}: {len(own)} kernels, mean {geometric_mean(own):.3f}, most {max(own):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
