"""Reading CSV as spreadsheets and people save it."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from . import limits
from .errors import ArgumentError, shown
from .files import PathLike, as_path, read_lines, reason

_SEPARATORS = ",;\t|"
_CHUNK_BYTES = 2**20
_WIDE_ENCODINGS = {  # UTF-32's mark starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_MOST_AHEAD = 1000  # lines that are held while the sample is taken
_SAMPLE = 50  # the lines that decide the separator
_MOST_TITLES = 5
_WIDE_HEADER = 5  # separators
# A blank line, a code fence, Excel's hint of the separator, or the rule below a Markdown header.
_NO_CONTENT = re.compile(r'\s*($|"?(```|sep=.\W*$)|(?=.*---)[-|:+ ]*$)')
_COMMENT = re.compile(r"\s*#+ *")
# A name such as "#1 qkv", or a spreadsheet's #N/A or #REF!, which it saves without quotes.
_PERHAPS_NO_COMMENT = re.compile(r"\s*#(\d|N/A|[A-Z/0]+[!?])")

SUMS = ("total", "totals", "grand_total", "subtotal")  # what spreadsheets call a row of sums


class Row(NamedTuple):
    line: int  # where it starts
    cells: list[str]  # trimmed, without the empty ones at the end
    is_comment: bool = False  # its cells are what follows the #, where NumPy puts a header


def read_rows(path: PathLike, limit: int) -> Iterator[Row]:
    """Each row that has a cell."""
    lines = read_lines(path, limit)
    for number, line in enumerate(lines, 1):
        _require_short(path, number, line)
    return _rows(path, lines, _separator(lines))


def stream_rows(path: PathLike, limit: int) -> Iterator[Row]:
    """As `read_rows`, for a file that need not fit in memory."""
    lines = _stream_lines(path, limit)
    first = list(islice(lines, _MOST_AHEAD))
    return _rows(path, chain(first, lines), _separator(first))


def _require_short(path: PathLike, number: int, line: str) -> None:
    if len(line) > limits.LINE_CHARACTERS:
        raise ArgumentError(
            f"{path}, line {number}: the line has more than {limits.LINE_CHARACTERS:,} characters"
        )


def _chunks(path: PathLike, limit: int) -> Iterator[bytes]:
    file, size = as_path(path), 0
    try:
        stated = file.stat().st_size  # pipes and devices report none, so the read is bounded too
        with file.open("rb") as stream:
            while max(size, stated) <= limit and (chunk := stream.read(_CHUNK_BYTES)):
                size += len(chunk)
                yield chunk
    except OSError as error:
        raise ArgumentError(f"cannot read {file}: {reason(error)}") from None
    if max(size, stated) > limit:
        raise ArgumentError(
            f"{file} has {max(size, stated):,} bytes; the limit is {limit // limits.MIB:,} MiB"
        )


def _stream_lines(path: PathLike, limit: int) -> Iterator[str]:
    """Without a mark of UTF-16 or UTF-32, each line is in the first encoding that fits it."""
    chunks = _chunks(path, limit)
    first = next(chunks, b"")
    wide = next((name for name, marks in _WIDE_ENCODINGS.items() if first.startswith(marks)), None)
    texts = codecs.iterdecode(chain([first], chunks), wide or "latin-1", "replace")
    number, rest = 0, ""
    for text in chain(texts, ["\n"]):
        text = rest + text
        whole = text.rstrip("\r")  # their \n may be in the next chunk
        *lines, rest = (re.sub(r"\r+\n|\r", "\n", whole) if "\r" in whole else whole).split("\n")
        rest += text[len(whole) :]
        for line in lines:
            number += 1
            if not line.isascii():
                line = (line if wide else _decoded(line.encode("latin-1"))).lstrip("\ufeff")
            _require_text(path, number, line)
            yield line.rstrip("\x1a")
        _require_text(path, number + 1, rest)


def _require_text(path: PathLike, number: int, line: str) -> None:
    if "\0" in line:
        raise ArgumentError(f"{path}, line {number}: this is not text; save it as UTF-8 text")
    _require_short(path, number, line)


def _decoded(line: bytes) -> str:
    line = line.removeprefix(codecs.BOM_UTF8)
    for encoding in ("utf-8", "cp1252"):
        with suppress(UnicodeDecodeError):
            return line.decode(encoding)
    return line.decode("latin-1")


def _rows(path: PathLike, lines: Iterable[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line if _COMMENT.match(line) else " ".join(line.split()) for line in lines)
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if _NO_CONTENT.match(line):
            continue
        is_comment = bool(_COMMENT.match(line))
        try:
            rest = (following for _, following in numbered)
            cells = _comment(line, separator) if is_comment else _record(line, rest, separator)
        except ArgumentError as error:
            raise ArgumentError(f"{path}, line {number}: {error}") from None
        if not all(map(str.isascii, cells)):
            cells = [cell.replace("\u200b", "") for cell in cells]
        cells = list(map(str.strip, cells))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(number, cells, is_comment)


def _separator(lines: Iterable[str]) -> str:
    rows = (line for line in lines if not (_NO_CONTENT.match(line) or _COMMENT.match(line)))
    # Quoted cells may hold any separator, and a short row says little.
    sample = [re.sub(r'"[^"]*"', "x", line) for line in islice(rows, _SAMPLE)]
    # A wide header decides, as cells may hold lists that have more of another separator.
    for header, row in pairwise(sample[:_MOST_TITLES]):
        found = [s for s in _SEPARATORS if s in header]
        if len(found) == 1 and _WIDE_HEADER <= header.count(found[0]) == row.count(found[0]):
            return found[0]
    scores = {
        s: sum(len(re.findall(rf"[^{s}\s]\s*?[{s}]", line)) for line in sample) for s in _SEPARATORS
    }
    best = max(_SEPARATORS, key=scores.__getitem__)
    return best if scores[best] >= len(sample) else " "


def _comment(line: str, separator: str) -> list[str]:
    """A header that was given as text need not have the rows' separator."""
    text = _COMMENT.sub("", line, count=1).replace('"', "")
    found = (own for own in separator.strip(" ") + _SEPARATORS if own in text)
    cells = text.split(next(found, None))
    numbers = sum(whole_number(cell.strip()) is not None for cell in cells[1:])
    if numbers >= 3 and _PERHAPS_NO_COMMENT.match(line):
        raise ArgumentError(
            f"{shown(line)} could be a row or a comment; put its first cell in quotes, or a space "
            "after the #"
        )
    return cells


def _record(line: str, rest: Iterable[str], separator: str) -> list[str]:
    """A cell in quotes may go on into the `rest`, but must not swallow rows."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for own in chain([line], rest):
            taken.append(own + "\n")
            yield taken[-1]

    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
    with suppress(csv.Error):
        cells = next(csv.reader(lines(), **dialect))
        if "\n" not in "".join(cells):
            return cells
        wrapped = [cell for cell in cells if "\n" in cell]
        next(csv.reader(taken, strict=True, **dialect))
        if not any(re.search(rf"([{separator}] *\d+ *){{3}}", cell) for cell in wrapped):
            return cells
    raise ArgumentError(f"a quote in {shown(line)} is not closed; close it, or remove it")


def has_last_columns(path: Path, names: Sequence[str]) -> bool:
    """Whether its header ends in these, as one that we wrote does."""
    with path.open("rb") as file:
        header = file.readline(limits.LINE_CHARACTERS)
    return header.rstrip().endswith(",".join(names).encode())


def column_name(header: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", header.lower()).strip("_")


def whole_number(cell: str) -> int | None:
    """The whole number in a cell, such as 1024, 1024.0, 1,024 or 1.024E+03, or None.

    1.000 is none: it is one or a thousand, by the locale.
    """
    if re.fullmatch(r"\d(\.\d{1,20})?[eE]\+?\d\d?", cell) and float(cell).is_integer():
        return int(float(cell))
    match = re.fullmatch(
        r"'?([+-]?(?:\d{1,15}|\d{1,3}(?:[, \xa0\u202f']\d{3}){1,4}))(?:[.,](?!000$)0+)?", cell
    )
    return int(re.sub(r"[^\d-]", "", match[1])) if match else None
