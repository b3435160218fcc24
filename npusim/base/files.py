"""Reading text as people save it, and writing files whole or not at all."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import ArgumentError, shown

PathLike = str | os.PathLike[str]


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
        raise ArgumentError(f"path is {shown(path)}, but must be the name of a file")
    return Path(path)


def read_bytes(path: PathLike, limit: int) -> bytes:
    file = as_path(path)
    try:
        size = file.stat().st_size
        # Pipes and devices report no size, so the read is bounded too.
        if size <= limit:
            with file.open("rb") as stream:
                data = stream.read((size or limit) + 1)
            size = len(data)
    except OSError as error:
        raise ArgumentError(f"cannot read {file}: {error.strerror}") from None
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


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    target = as_path(path).resolve()
    temporary = target.parent / f".{uuid.uuid4().hex[:12]}{target.suffix}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            raise ArgumentError(f"cannot write {path}: it is not a regular file")
        yield temporary
        os.replace(temporary, target)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
