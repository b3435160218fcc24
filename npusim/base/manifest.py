"""A folder's .npusim.json: the files that we wrote there, so that they are told from the user's."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .files import read_bytes, write_text
from .limits import MIB

MANIFEST = ".npusim.json"
VERSION = 1

Stamp = list[Any]  # a file's size, its time in ns and, if the manifest has it, its SHA-256


def stamp_of(path: Path) -> Stamp:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, digest]


def is_unchanged(path: Path, stamp: Stamp) -> bool:
    """By its content where that is known, as a copy of the folder has other times."""
    status = path.stat()
    if stamp[:1] != [status.st_size]:
        return False
    if stamp[2:]:
        return stamp[2:] == stamp_of(path)[2:]
    # The size says little of an array: any other of its shape has the same.
    return path.suffix != ".npy" or stamp[1:] == [status.st_mtime_ns]


def read_manifest(folder: Path) -> dict[str, Stamp]:
    """Nothing, if it is missing or damaged: then no file is known to be ours."""
    try:
        stored = json.loads(read_bytes(folder / MANIFEST, MIB))
        files = stored["files"] if stored["version"] == VERSION else {}
        return {name: list(stamp) for name, stamp in files.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def write_manifest(folder: Path, stamps: Mapping[str, Stamp]) -> None:
    write_text(folder / MANIFEST, json.dumps({"version": VERSION, "files": stamps}) + "\n")
