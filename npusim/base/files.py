"""Reading text as people save it, and writing files whole or not at all."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from .errors import ArgumentError, shown

PathLike = str | os.PathLike[str]

_read: ContextVar[tuple[list[Path], ...]] = ContextVar("files_read", default=())


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
        raise ArgumentError(f"path is {shown(path)}, but must be the name of a file")
    return Path(path)


def reason(error: OSError) -> str:
    """Libraries raise some without the system's words."""
    return error.strerror or str(error)


@contextmanager
def files_read() -> Iterator[list[Path]]:
    """Lists the files that are read in the block, with those that they name, such as a base."""
    files: list[Path] = []
    token = _read.set((*_read.get(), files))
    try:
        yield files
    finally:
        _read.reset(token)


def read_bytes(path: PathLike, limit: int) -> bytes:
    file = as_path(path)
    for files in _read.get():
        files.append(file)
    try:
        size = file.stat().st_size
        # Pipes and devices report no size, so the read is bounded too.
        if size <= limit:
            with file.open("rb") as stream:
                data = stream.read((size or limit) + 1)
            size = len(data)
    except OSError as error:
        raise ArgumentError(f"cannot read {file}: {reason(error)}") from None
    if size > limit:
        raise ArgumentError(f"{file} has {size:,} bytes; the limit is {limit // 2**20} MiB")
    return data


def read_lines(path: PathLike, limit: int) -> list[str]:
    """The lines of a text file in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    from bs4.dammit import UnicodeDammit  # slow to import

    # A byte-order mark, else the first that fits. Latin-1 fits all, so nothing is left to a guess.
    encodings = ["utf-8", "cp1252", "latin-1"]
    text = UnicodeDammit(read_bytes(path, limit), user_encodings=encodings).unicode_markup or ""
    lines = re.split(r"\r*\n|\r", text.lstrip("\ufeff").rstrip("\x1a"))
    if "\0" in text:
        number = next(i for i, line in enumerate(lines, 1) if "\0" in line)
        raise ArgumentError(f"{path}, line {number}: this is not text; save it as UTF-8 text")
    return lines


def real(path: PathLike) -> Path:
    """Without links. `Path.resolve` would raise a RuntimeError for a circle of them."""
    return Path(os.path.realpath(as_path(path)))


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether it is one of them under any name: a link, or another letter case."""
    for file in files:
        with suppress(OSError):
            if path.samefile(file):
                return True
    return False


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Name `path` and the reason in whatever the system refuses."""
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {reason(error)}") from None


def _require_regular(path: PathLike) -> None:
    try:
        os.stat(path)
    except FileNotFoundError:
        return
    if not os.path.isfile(path):
        raise ArgumentError(f"cannot write {path}: it is not a regular file")


def require_writable(path: PathLike) -> None:
    """Refuse now what `replacing` would refuse after a long run. It changes nothing."""
    target = real(path)
    with writing(path):
        _require_regular(path)
        nearest = next(folder for folder in target.parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def copy_access(old: Path, new: Path) -> None:
    """Whoever could read the old file can read the new one, and nobody else."""
    status = old.stat()
    if hasattr(os, "chown"):
        for owner in (status.st_uid, -1):  # only root may give a file away
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
    shutil.copymode(old, new)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    target = real(path)
    temporary = target.parent / f".{uuid.uuid4().hex[:12]}{target.suffix}"
    try:
        with writing(path):
            _require_regular(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                temporary.touch(0o600)  # the old file may be private
            yield temporary
            if target.exists():
                copy_access(target, temporary)
            os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
