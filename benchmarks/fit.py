"""Reproduces the fitted chip parameters: python -m benchmarks.fit [--folds N]

Coordinate descent over a fixed ladder of values for each parameter, from the middle of each, on
the absolute error of the kernels' times plus that of their pipes' busy times. With --folds, it also
fits N times with every Nth row left out, and reports the error on the rows left out.
"""

import argparse
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

import npusim
from benchmarks.measured import busy_us, error_text, rows

B = ("ascend910b2", "ascend910b4")


class Parameter(NamedTuple):
    key: str
    chips: tuple[str, ...]  # the first one's preset holds the value
    units: tuple[str, ...]  # the kinds of kernel that it affects
    ladder: tuple[float, ...]


_LAUNCH = (25, 50, 75, 100, 150, 200, 250, 300, 350)
_ISSUE = (10, 20, 30, 40, 50, 60, 80, 100)
_STARTUP = (0, 15, 30, 45, 60, 80, 100)
GENERATIONS = {
    "910B": (
        # Under 345: a MatMul on 16 cores takes only 6.3 us longer than its busiest pipe.
        Parameter("launch.cube_core_ns", B, ("cube",), _LAUNCH[:-1]),
        Parameter("launch.vector_core_ns", B[:1], ("vector",), _LAUNCH),
        Parameter("launch.vector_core_ns", B[1:], ("vector",), _LAUNCH),
        Parameter("scalar.issue_cycles", B, ("cube", "vector"), _ISSUE),
        Parameter("mte.ragged_burst_cycles", B, ("vector",), (5, 10, 15, 20, 25, 30, 40, 50, 60)),
        Parameter("mte.load3d_stride_cycles", B, ("cube",), (0, 0.5, 1, 1.5, 2, 2.5, 3, 4)),
        Parameter("mte.transpose_startup", B, ("cube",), _STARTUP),
        Parameter("hbm.cube_core_rate", B, ("cube",), (14, 16, 18, 20, 22, 24, 28, 32)),
    ),
    "910A": (
        Parameter("launch.cube_core_ns", ("ascend910a",), ("cube",), _LAUNCH),
        Parameter("launch.vector_core_ns", ("ascend910a",), ("vector",), _LAUNCH),
        Parameter("scalar.issue_cycles", ("ascend910a",), ("cube", "vector"), _ISSUE),
        Parameter("mte.load3d_cycles", ("ascend910a",), ("cube",), (0, 2, 4, 6, 8, 12, 16, 20, 24)),
        Parameter("mte.transpose_startup", ("ascend910a",), ("cube",), _STARTUP),
        Parameter("gm_to_l1.rate", ("ascend910a",), ("cube",), (24, 32, 48, 64, 110, 166)),
    ),
}
ROWS = rows()
Values = Mapping[Parameter, float]


@cache
def _errors(index: int, changes: tuple[tuple[str, float], ...]) -> tuple[float, float]:
    row = ROWS[index]
    kernel = row.simulate(dict(changes))
    pipes = [abs(busy_us(kernel, pipe) - busy) for pipe, busy in row.busy_us.items()]
    return kernel.time_us / row.time_us - 1, float(np.mean(pipes or 0)) / row.time_us


def errors(index: int, values: Values) -> tuple[float, float]:
    """Of the time, and of the pipes' busy times as a share of it."""
    row = ROWS[index]
    return _errors(
        index,
        tuple((p.key, v) for p, v in values.items() if row.chip in p.chips and row.unit in p.units),
    )


def fit(parameters: Sequence[Parameter], indices: Sequence[int]) -> Values:
    def loss(values: Values) -> float:
        return float(np.abs([errors(index, values) for index in indices]).sum())

    values = {p: p.ladder[(len(p.ladder) - 1) // 2] for p in parameters}
    while True:
        before = values
        for p in parameters:
            values = min(({**values, p: value} for value in (values[p], *p.ladder)), key=loss)
        if values == before:
            return values


def fit_generation(name: str, folds: int) -> tuple[Values, dict[int, float], dict[int, float]]:
    """The values, and by row the error when fitted on and when left out."""
    parameters = GENERATIONS[name]
    own = [i for i, row in enumerate(ROWS) if any(row.chip in p.chips for p in parameters)]
    values, left_out = fit(parameters, own), {}
    for fold in range(folds):
        without = fit(parameters, [i for i in own if i not in own[fold::folds]])
        left_out |= {i: errors(i, without)[0] for i in own[fold::folds]}
    return values, {i: errors(i, values)[0] for i in own}, left_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=0)
    folds = parser.parse_args().folds
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(fit_generation, GENERATIONS, [folds] * len(GENERATIONS)))
    for p, value in (item for values, _, _ in results for item in values.items()):
        preset = npusim.load_chip(p.chips[0])[p.key]
        print(
            f"{p.chips[0]}: {p.key} = {value:g}"
            + ("" if value == preset else f"  (the preset has {preset:g})")
        )
    for column, title in [(1, "fitted on"), (2, "left out")][: 2 if folds else 1]:
        found = {i: e for result in results for i, e in result[column].items()}
        for unit in ("cube", "vector"):
            text = error_text([e for i, e in found.items() if ROWS[i].unit == unit])
            print(f"{unit} kernels, rows {title}: median / mean error {text}")


if __name__ == "__main__":
    main()
