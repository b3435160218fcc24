"""A hunt for cliffs: python -m benchmarks.cliffs [NAME ...] [--draws 2000] [--seed 0] [--chip C]

Each draw is a call on 1 KB to 1 GB, half of them with a ragged or short last axis, and a third
with their gradient. Its bound is the longer of its bytes' time in HBM and its MACs' on the cubes.
It is ranked by its time over that, less a launch and a cold start of all cores for each kernel.
"""

import argparse
import random
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import npusim
from benchmarks.cliff_calls import CALLS, Call
from npusim.isa.chip import launch_cycles, macs_per_cycle
from npusim.traces.tables import text_table

MOST, MOST_FOR_SORTS = 4, 30  # times the bound
_EVEN_SIDES = (32, 64, 128, 256, 1024, 4096)
_AWKWARD_SIDES = (1, 2, 3, 5, 7, 13, 35, 55, 197, 1000, 4097)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Draw(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: Any
    backward: bool


class Outcome(NamedTuple):
    draw: Draw
    time_us: float
    kernels: int
    ratio: float
    refusal: str = ""

    @property
    def is_cliff(self) -> bool:
        most = MOST_FOR_SORTS if CALLS[self.draw.name].sorts else MOST
        return bool(self.refusal) or self.ratio > most


def draws(count: int, seed: int, names: Sequence[str] = ()) -> list[Draw]:
    """The calls take turns."""
    names, generator, found = names or list(CALLS), random.Random(seed), []
    for number in range(count):
        name = names[number % len(names)]
        dtype = CALLS[name].dtype or generator.choice(_DTYPES)
        elements = 10 ** generator.uniform(3, 9) / dtype.itemsize
        sides = generator.choice((_EVEN_SIDES, _AWKWARD_SIDES))
        shape = [generator.choice([side for side in sides if 4 * side <= elements])]
        for most in (generator.choice((14, 64, 256)), generator.choice((3, 16, 64)), 2**31):
            shape.insert(0, max(2, min(most, round(elements / prod(shape)))))
        found.append(Draw(name, tuple(shape), dtype, generator.random() < 1 / 3))
    return found


def _with_gradients(call: Call, count: int, *tensors: Any) -> Any:
    """The last of the tensors is the first result's gradient."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors[:count]]
    with torch.enable_grad():
        results = tree_leaves(call.function(*inputs))
        floats = [x for x in inputs if x.requires_grad]
        return results, torch.autograd.grad(results[0], floats, tensors[-1], materialize_grads=True)


def network_of(draw: Draw) -> npusim.Network:
    call, x = CALLS[draw.name], torch.empty(draw.shape, dtype=draw.dtype, device="meta")
    function, inputs = call.function, [x, *call.more(x)]
    if draw.backward and x.is_floating_point():
        y = tree_leaves(function(*inputs))[0]
        dy = torch.empty(y.shape, dtype=y.dtype, device="meta")
        with suppress(RuntimeError):  # it has no gradient
            _with_gradients(call, len(inputs), *inputs, dy)
            function, inputs = partial(_with_gradients, call, len(inputs)), [*inputs, dy]
    return npusim.pytorch.capture(function, inputs, backward=False)


def outcome(chip_name: str, draw: Draw) -> Outcome:
    chip = npusim.load_chip(chip_name).replace({"hbm.size": "1024GiB"})
    try:
        with warnings.catch_warnings(action="ignore"):
            network = network_of(draw)
            result = npusim.run(network, chip=chip, l2="cold")
    except npusim.Error as error:
        return Outcome(draw, 0, 0, float("inf"), str(error))
    nbytes = sum(spec.nbytes for spec in (*network.inputs.values(), *network.outputs.values()))
    rate = macs_per_cycle(chip, str(draw.dtype).removeprefix("torch.")) * chip.cube.cores
    macs = sum(kernel.macs for kernel in result.kernels)
    bound_us = max(nbytes / chip.hbm.bandwidth * 1e6, macs / rate / chip.clock_mhz)
    starts = len(result.kernels) * launch_cycles(chip, "vector", chip.vector.cores)
    ratio = max(result.cycles - starts, 0) / chip.clock_mhz / bound_us
    return Outcome(draw, result.time_us, len(result.kernels), ratio)


def report(outcomes: Sequence[Outcome]) -> str:
    """The worst draw of each call that has a cliff."""
    by_name = defaultdict(list)
    for own in sorted(outcomes, key=lambda own: -own.ratio):
        by_name[own.draw.name].append(own)
    rows = []
    for name, own in by_name.items():
        if cliffs := [each for each in own if each.is_cliff]:
            (_, shape, dtype, backward), time_us, kernels, ratio, refusal = cliffs[0]
            about = f"{'x'.join(map(str, shape))} {str(dtype)[6:]}" + ", backward" * backward
            figures = f"{time_us:,.0f}", str(kernels), refusal[:60] or f"{ratio:,.1f}"
            rows.append([name, f"{len(cliffs)} of {len(own)}", about, *figures])
    header = ["call", "cliffs", "the worst", "us", "kernels", "times the bound"]
    within = 1 - sum(own.is_cliff for own in outcomes) / len(outcomes)
    table = text_table(header, rows, ("call", "the worst"))
    return f"{table}\n{within:.1%} of {len(outcomes):,} draws are within their bounds"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chip", default="ascend910b2")
    given = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        chosen = draws(given.draws, given.seed, given.names)
        print(report(list(pool.map(partial(outcome, given.chip), chosen, chunksize=8))))


if __name__ == "__main__":
    main()
