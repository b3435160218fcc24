"""The files that `npusim run` writes."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError
from npusim.base.files import is_among, real, replacing, require_writable, write_text
from npusim.base.folder import RESERVED, Folder
from npusim.isa.dtypes import Array
from npusim.traces import Result
from npusim.traces.kernel import recording_once
from npusim.traces.tables import kernel_csv

from .terminal import tell

VIEWS = ("trace.json", "timeline.png", "report.html", "result.json", "kernels.csv")


def array_files(names: Sequence[str | None]) -> list[str]:
    return [f"{name}.npy" for name in names if name]


def require_savable(flag: str, path: Path, inputs: Collection[Path], folder: Folder | None) -> None:
    if is_among(path, inputs):
        raise ArgumentError(f"{flag} {path} would replace an input; choose another name")
    taken = [real(folder.path / name) for name in (*folder.names, *RESERVED)] if folder else []
    if any(real(path).is_relative_to(own) for own in taken):
        raise ArgumentError(f"{flag} {path} is also among the results; choose another name")
    require_writable(path)


def save_views(
    result: Result, other: Result | None, folder: Path, full: Sequence[str] | None
) -> None:
    result = replace(result, _schedule=result._schedule.with_kernels(recording_once()))
    result.save_trace(folder / "trace.json", "all" in (full or ()) or full or ())
    result.plot_timeline(folder / "timeline.png")
    result.save_report(folder / "report.html", other)
    write_text(folder / "result.json", json.dumps(result.to_dict(), indent=1) + "\n")
    write_text(folder / "kernels.csv", kernel_csv(result))


def save_array(path: Path, array: Array) -> None:
    """.npy has no name for bfloat16 and the 8-bit types; float32 holds them exactly."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        # Given the file itself, NumPy writes past Python and loses the reason for a failure.
        stream: Any = SimpleNamespace(write=file.write)
        np.save(stream, array if hasattr(np, array.dtype.name) else array.astype(np.float32))


def deliver(folder: Folder, named: bool, possible: Collection[str]) -> None:
    """Commit the files. What an earlier run left must not pass for new: it goes, or is named.

    Nothing goes from a folder that the user has not `named`. `possible` are the arrays that this
    workload can give.
    """

    def is_older(name: str) -> bool:
        is_runs = name in VIEWS or name.endswith(".npy")
        return is_runs and name not in folder.names

    def is_input(name: str) -> bool:
        return is_among(folder.path / name, folder.inputs)

    earlier = [name for name in folder.ours(is_older) if not is_input(name)]
    # Runs that read each other's results share the folder, and the next may need any array.
    arrays = (path for path in folder.inputs if path.suffix.lower() == ".npy")
    chained = any(real(folder.path) in (real(path).parent, real(path.parent)) for path in arrays)
    stale = [name for name in earlier if named and not (chained and name.endswith(".npy"))]
    folder.commit(stale)
    if stale:
        tell(f"removed an earlier run's {', '.join(stale)} from {folder.path}")
    for name in sorted({*earlier, *possible}):
        if is_older(name) and (folder.path / name).exists() and not is_input(name):
            tell(f"{folder.path / name} is not from this run")
