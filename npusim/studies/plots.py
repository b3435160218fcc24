"""The pictures of a sweep. An axis has a label for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npusim.base.errors import Error
from npusim.base.figures import finished, literal, new_figure
from npusim.base.files import PathLike
from npusim.isa.chip import chip_keys
from npusim.isa.chipfile import load_chip
from npusim.running import DEFAULT_CHIP

from .points import key_name

Axes = Mapping[str, Sequence[str]]
_NAMED = 12  # points; of more, only the fastest on the front
_LOG_SPAN = 8  # the largest value over the least, from which an axis is logarithmic


def _number(key: str, label: str) -> float | None:
    try:
        name = key_name(key)
        return float(
            load_chip(DEFAULT_CHIP).replace({name: label})[name] if name in chip_keys() else label
        )
    except (Error, TypeError, ValueError):
        return None


def line(path: PathLike | None, axes: Axes, times: Sequence[float]) -> Any:
    """Numbers get a true axis; names are evenly spaced, and not joined."""
    ((key, labels),), figure = axes.items(), new_figure(path, 6.4, 3.8)
    plot, points = figure.subplots(), dict(zip(labels, times, strict=True))
    numbers = {x: label for label in points if (x := _number(key, label)) is not None}
    names = dict(sorted(numbers.items())) or dict(enumerate(points))
    places = list(names)
    style = "o-" if numbers else "o"
    plot.plot(places, [points[label] for label in names.values()], style, clip_on=False)
    if numbers and 0 < places[0] * _LOG_SPAN <= places[-1]:
        plot.set_xscale("log")
        plot.minorticks_off()
    plot.set_xticks(*_ticks(places, list(names.values())))
    plot.set(xlabel=key, ylabel="time, µs", ylim=(0, 1.1 * np.nanmax([1e-3, *times])))
    plot.margins(x=0.1)
    plot.grid(alpha=0.3)
    return finished(figure, path)


def heat_map(path: PathLike | None, axes: Axes, times: Sequence[float]) -> Any:
    down, across = (
        {label: i for i, label in enumerate(dict.fromkeys(own))} for own in axes.values()
    )
    grid = np.full((len(down), len(across)), np.nan)
    cells = {(down[y], across[x]): time for y, x, time in zip(*axes.values(), times, strict=True)}
    figure = new_figure(path, 6.4, 3.8)
    plot = figure.subplots()
    for (y, x), time in cells.items():
        grid[y, x] = time
        if grid.size <= 100:
            text = "error" if np.isnan(time) else f"{time:,.0f}"
            plot.text(x, y, text, ha="center", va="center", fontsize=9)
    known = [time for time in times if not np.isnan(time)] or [1]
    least = min(*known, 0.9 * max(known))  # so that noise does not take the whole scale
    image = plot.imshow(grid, vmin=least, cmap="YlOrRd", aspect="auto", origin="lower", alpha=0.75)
    figure.colorbar(image, label="time, µs")
    plot.set_yticks(*_ticks(list(down.values()), list(down)))
    plot.set_xticks(*_ticks(list(across.values()), list(across)))
    plot.set(ylabel=list(axes)[0], xlabel=list(axes)[1])
    return finished(figure, path)


def pareto(path: PathLike | None, rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> Any:
    timed = [row for row in rows if row["time_us"]]
    pairs = ((row, name) for row, name in zip(rows, names, strict=True) if row["time_us"])
    named = sorted(pairs, key=lambda pair: (not pair[0]["pareto"], pair[0]["time_us"]))
    if len(named) > _NAMED:
        named = [(row, name) for row, name in named[:_NAMED] if row["pareto"]]
    figure = new_figure(path, 8.4, 3.8 + 0.17 * len(named))
    kinds = {
        "over a limit": ([r for r in timed if r["error"]], "x", "#999999"),
        "beaten": ([r for r in timed if not r["error"] and not r["pareto"]], "o", "#bbbbbb"),
        "on the Pareto front": ([r for r in timed if r["pareto"]], "o", "C0"),
    }
    titles = {"energy_j": "energy, J", "area_mm2": "area, mm²"}
    for plot, aim in zip(figure.subplots(1, 2, sharey=True), titles, strict=True):
        for kind, (own, marker, colour) in kinds.items():
            if own:
                xs, ys = ([row[name] for row in own] for name in (aim, "time_us"))
                plot.scatter(xs, ys, marker=marker, c=colour, label=kind)
        for number, (row, _) in enumerate(named, 1):
            place = row[aim], row["time_us"]
            plot.annotate(str(number), place, (4, 4), textcoords="offset points", fontsize=8)
        plot.set_xlabel(titles[aim])
        plot.locator_params(axis="x", nbins=5)
        plot.margins(0.1)
        plot.grid(alpha=0.3)
    figure.axes[0].set_ylabel("time, µs")
    if timed:
        figure.axes[0].legend(fontsize=8)
    key = "\n".join(f"{n}: {literal(name, 130)}" for n, (_, name) in enumerate(named, 1))
    figure.supxlabel(key, x=0.02, ha="left", multialignment="left", fontsize=8)
    return finished(figure, path)


def _ticks(places: Sequence[float], labels: Sequence[str]) -> tuple[Sequence[float], list[str]]:
    step = len(labels) // 10 + 1
    return places[::step], [literal(label).replace(" with ", "\n") for label in labels[::step]]
