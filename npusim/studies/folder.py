"""The tables and plots in a sweep's folder."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from npusim.base.csvfile import has_last_columns
from npusim.base.files import is_among
from npusim.base.folder import Folder

from .result import TOTAL_COLUMNS, Sweep

_ROWS = "sweep.csv"
_TOTALS = {"sweep_by_layer.csv": "layer", "sweep_by_kernel.csv": "kernel"}
_TIMES, _FRONT = "sweep.png", "pareto.png"
_WORKLOADS = "sweep_by_workload.csv"
REPORT = "report.html"
_FILES = (_ROWS, *_TOTALS, _WORKLOADS, _TIMES, _FRONT)


class Out(NamedTuple):
    """A sweep's `out`, with what the command adds to it."""

    path: Path
    plots: bool = False
    inputs: Collection[Path] = ()


def folder_for(sweep: Sweep, out: Out, inputs: Collection[Path], workloads: int) -> Folder:
    """The sweep's rows need only their keys yet."""
    names = [_ROWS, *_TOTALS]
    if workloads > 1:
        names.append(_WORKLOADS)
    if out.plots:
        names += [_FRONT, REPORT]
    if out.plots and sweep.keys and len(sweep._varying_keys()) <= 2:
        names.append(_TIMES)
    return Folder(out.path, names, [*out.inputs, *inputs], _of_a_sweep)


def deliver(sweep: Sweep, folder: Folder) -> None:
    sweep.save_csv(folder.stage / _ROWS)
    for name, key in _TOTALS.items():
        sweep._save_totals(folder.stage / name, key)
    if _WORKLOADS in folder.names:
        sweep._save_totals(folder.stage / _WORKLOADS, "workload")
    views = {_TIMES: sweep.plot, _FRONT: sweep.plot_pareto, REPORT: sweep.save_report}
    for name, save in views.items():
        if name in folder.names:
            save(folder.stage / name)
    # An earlier sweep's plots and page would pass for this one's.
    earlier = [name for name in folder.ours(_FILES.__contains__) if name not in folder.names]
    if _FRONT in earlier:
        earlier += folder.ours(REPORT.__eq__)
    folder.commit([name for name in earlier if not is_among(folder.path / name, folder.inputs)])


def _of_a_sweep(files: Sequence[Path]) -> list[Path]:
    """A sweep's folder without a manifest is known by its points and its tables' headers."""
    tables = [file for file in files if _is_our_table(file)]
    if not tables or not (tables[0].parent / "points").is_dir():
        return []
    return tables + [file for file in files if file.name in (_TIMES, _FRONT) and _is_plot(file)]


def _is_plot(file: Path) -> bool:
    with file.open("rb") as picture:
        return b"Software\0Matplotlib" in picture.read(256)


def _is_our_table(file: Path) -> bool:
    if file.name in _TOTALS:
        return has_last_columns(file, (_TOTALS[file.name], *TOTAL_COLUMNS))
    last = ("area_mm2", "peak_hbm_bytes", "pareto")
    endings = (last, (*last, "skipped_us"), (*last, "skipped_us", "power_w"))
    return file.name == _ROWS and any(has_last_columns(file, ending) for ending in endings)
