"""A folder that `run` writes into again: what an earlier run left must not pass for new."""

import json
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from npusim.base.errors import ArgumentError
from npusim.base.files import read_bytes, write_text
from npusim.base.limits import MIB

_LIST = ".npusim.json"  # the files that we wrote, so that they are told from the user's
_VERSION = 1


def tidy(
    folder: Path, written: Collection[str], outputs: Collection[str], inputs: Collection[Path]
) -> None:
    """Remove what earlier runs wrote and this one did not, if it is still as they left it.

    `outputs` are the files that this workload can give. One that stays is named in a warning.
    """
    listed = _listed(folder)
    stamps = {path.name: _stamp(path) for path in sorted(folder.iterdir())}
    old = [name for name in stamps if name not in written]
    ours = [name for name in old if stamps[name] and listed.get(name) == stamps[name]]
    # Runs that read each other's results share the folder, and the next may need any array.
    chained = any(path.parent == folder.resolve() for path in inputs)
    removed = [name for name in ours if not (chained and name.endswith(".npy"))]
    for name in removed:
        try:
            (folder / name).unlink()
        except OSError as error:
            raise ArgumentError(f"cannot remove {folder / name}: {error.strerror}") from None
    kept = {name: stamps[name] for name in (*ours, *written) if name not in removed}
    write_text(folder / _LIST, json.dumps({"version": _VERSION, "files": kept}) + "\n")
    if removed:
        warnings.warn(f"removed an earlier run's {', '.join(removed)} from {folder}", stacklevel=2)
    for name in old:
        stays = name in kept or name in outputs and name not in removed
        if stays and (folder / name).resolve() not in inputs:
            warnings.warn(f"{folder / name} is not from this run", stacklevel=2)


def _stamp(path: Path) -> list[int] | None:
    with suppress(OSError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns]
    return None


def _listed(folder: Path) -> dict[str, Any]:
    """Nothing, if the list is missing or damaged: then no file is known to be ours."""
    try:
        stored = json.loads(read_bytes(folder / _LIST, MIB))
        return dict(stored["files"]) if stored["version"] == _VERSION else {}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}
