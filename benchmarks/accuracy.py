"""Simulated against measured time for every row: python -m benchmarks.accuracy [PLOT.png]"""

import sys
from collections.abc import Sequence

from benchmarks.measured import Row, busy_us, error_text, rows
from npusim.traces import KernelResult
from npusim.traces.figures import new_figure, save_figure
from npusim.traces.tables import text_table

Pairs = Sequence[tuple[Row, KernelResult]]
PIPES = ("cube", "vector", "mte1", "mte2", "mte3", "fixpipe", "scalar")


def row_table(pairs: Pairs) -> str:
    table = [
        [
            row.chip.removeprefix("ascend"),
            row.kernel,
            " ".join("x".join(map(str, s.shape)) for s in row.specs[:2]),
        ]
        + [
            f"{kernel.cores}/{row.cores}",
            f"{kernel.time_us:.1f}/{row.time_us:.1f}",
            f"{kernel.time_us / row.time_us - 1:+.0%}",
        ]
        + [
            f"{busy_us(kernel, p):.1f}/{row.busy_us[p]:.1f}" if p in row.busy_us else ""
            for p in PIPES
        ]
        for row, kernel in pairs
    ]
    return text_table(
        ["chip", "kernel", "inputs", "cores", "time us", "error", *PIPES],
        table,
        ("chip", "kernel", "inputs"),
    )


def error_table(pairs: Pairs) -> str:
    table = []
    for field in ("chip", "kernel"):
        for name in sorted({getattr(row, field) for row, _ in pairs}):
            table.append(
                [name, *_errors([pair for pair in pairs if getattr(pair[0], field) == name])]
            )
    table.append(["all", *_errors(pairs)])
    return text_table(
        ["median / mean error", "rows", "cube kernels", "vector kernels", "cube busy time"],
        table,
        ("median / mean error",),
    )


def _errors(pairs: Pairs) -> list[str]:
    times = [
        [k.time_us / row.time_us - 1 for row, k in pairs if row.unit == unit]
        for unit in ("cube", "vector")
    ]
    busy = [
        busy_us(k, "cube") / row.busy_us["cube"] - 1 for row, k in pairs if "cube" in row.busy_us
    ]
    return [str(len(pairs)), *map(error_text, (*times, busy))]


def scatter(pairs: Pairs, path: str) -> None:
    figure = new_figure(path, 5.6, 5)
    axes = figure.subplots()
    ends = [1, 1000]
    axes.fill_between(ends, [0.8, 800], [1.2, 1200], color="#e8e8e8", label="within 20%")
    axes.plot(ends, ends, color="#777777", linewidth=0.8)
    for index, chip in enumerate(sorted({row.chip for row, _ in pairs})):
        for unit, marker in (("cube", "s"), ("vector", "o")):
            points = [
                (row.time_us, k.time_us) for row, k in pairs if (row.chip, row.unit) == (chip, unit)
            ]
            axes.scatter(
                *zip(*points, strict=True),
                s=22,
                c=f"C{index}",
                marker=marker,
                label=f"{chip}, {unit}",
            )
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="measured, µs",
        ylabel="simulated, µs",
        xlim=ends,
        ylim=ends,
    )
    axes.legend(fontsize=8)
    save_figure(figure, path)


def main() -> None:
    pairs, path = [(row, row.simulate()) for row in rows()], [*sys.argv[1:], "out/accuracy.png"][0]
    print(
        "Each cell is simulated/measured; pipes are busy times in us.",
        row_table(pairs),
        error_table(pairs),
        sep="\n\n",
    )
    scatter(pairs, path)
    print(f"\nwrote {path}")


if __name__ == "__main__":
    main()
