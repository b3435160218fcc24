"""Every built-in step under the strict checker: python -m benchmarks.strict [PRESET ...]

Each distinct kernel is checked once, with the tensors that it only reads as its inputs.
"""

import sys
from itertools import product

import npusim
from npusim.frontends.builtin import BUILT_IN
from npusim.isa.chipfile import PRESETS
from npusim.isa.code import Kernel
from npusim.machine.timing import cycles_alone
from npusim.ops.graph.lower import lower_network

BATCH = 1


def findings(program: npusim.Program, kernel: Kernel) -> list[object]:
    """What it reads of a tensor that it also writes may have come from an earlier kernel."""
    tensors = {name: program.tensors[name] for name in kernel.tensors.values()}
    code = kernel.code
    stored = {
        kernel.tensors.get(region.start.space)
        for group in code.groups
        for x in set(code.stream(group[0]))
        for region in x.writes()
    }
    inputs = tuple(name for name in tensors if name not in stored)
    alone = npusim.Program(program.chip, tensors, inputs, (), (kernel,))
    return [
        finding
        for finding in npusim.check(alone, strict=True)
        if not any(f"of {name}, which nothing has" in finding.message for name in tensors)
    ]


def main(presets: list[str]) -> int:
    faults = 0
    for preset in presets or PRESETS:
        chip, seen = npusim.load_chip(preset), set()
        for name, fuse in product(BUILT_IN, (False, True)):
            network = npusim.load_network(name, BATCH, step=True, fuse=fuse)
            program = lower_network(network, chip, cycles_alone).program
            for kernel in program.kernels:
                for finding in () if kernel.code in seen else findings(program, kernel):
                    faults += 1
                    print(f"{preset} {name} {kernel.layer}: {finding}")
                seen.add(kernel.code)
        print(f"{preset}: {len(seen):,} distinct kernels", flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
