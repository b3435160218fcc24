"""Sweep: the rows of a sweep, as a table, CSV and plots."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError
from npusim.base.files import PathLike, write_text
from npusim.isa.chip import Chip
from npusim.traces.tables import csv_text, text_table

from .store import OUTCOME


@dataclass(frozen=True)
class Sweep:
    """`rows` are dicts of the swept keys, cycles, time_us and error; the last key runs fastest."""

    keys: tuple[str, ...]
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        cells = [
            [_label(row[key]) for key in self.keys]
            + (
                ["", "", row["error"]]
                if row["error"]
                else [f"{row['cycles']:,}", f"{row['time_us']:,.2f}", ""]
            )
            for row in self.rows
        ]
        return text_table([*self.keys, *OUTCOME], cells, (*self.keys, "error"))

    def save_csv(self, path: PathLike) -> None:
        header = [*self.keys, *OUTCOME]
        cells = (
            [v if isinstance(v := row[key], int | float | None) else _label(v) for key in header]
            for row in self.rows
        )
        write_text(path, csv_text(header, cells))

    def plot(self, path: PathLike) -> None:
        """Draw time as a line for one swept key, or as a heat map for two."""
        from npusim.traces.figures import literal, new_figure, save_figure

        axes = {
            key: list(dict.fromkeys(_label(row[key]) for row in self.rows)) for key in self.keys
        }
        keys = self._varying_keys() or [self.keys[0]]
        if len(keys) > 2:
            raise ArgumentError(f"a plot shows one or two keys, but {len(keys)} vary; use save_csv")
        times = np.full([len(axes[key]) for key in keys], np.nan)
        for row in self.rows:
            times[tuple(axes[key].index(_label(row[key])) for key in keys)] = (
                row["time_us"] or np.nan
            )
        figure = new_figure(path, 6.4, 3.8)
        plot = figure.subplots()
        if len(keys) == 1:
            plot.plot(times, marker="o", clip_on=False)
            plot.set(ylabel="time, µs", ylim=(0, 1.1 * np.nanmax([1e-3, *times])))
            plot.grid(alpha=0.3)
        else:
            image = plot.imshow(times, cmap="YlOrRd", aspect="auto", origin="lower", alpha=0.75)
            figure.colorbar(image, label="time, µs")
            plot.set_yticks(*_ticks([literal(label) for label in axes[keys[0]]]))
            plot.set_ylabel(keys[0])
            for (y, x), time in np.ndenumerate(times if times.size <= 100 else []):
                plot.text(
                    x,
                    y,
                    "error" if np.isnan(time) else f"{time:,.0f}",
                    ha="center",
                    va="center",
                    fontsize=9,
                )
        plot.set_xticks(*_ticks([literal(label) for label in axes[keys[-1]]]))
        plot.set_xlabel(keys[-1])
        save_figure(figure, path)

    def _varying_keys(self) -> list[str]:
        return [key for key in self.keys if len({_label(row[key]) for row in self.rows}) > 1]


def _label(value: object) -> str:
    return value.name if isinstance(value, Chip) else str(value)


def _ticks(labels: list[str]) -> tuple[range, list[str]]:
    step = len(labels) // 10 + 1
    return range(0, len(labels), step), labels[::step]
