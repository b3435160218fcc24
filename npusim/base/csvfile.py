"""Reading CSV as spreadsheets and people save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import limits
from .errors import ArgumentError
from .files import PathLike, read_lines

_SEPARATORS = ",;\t|"

SUMS = ("total", "totals", "grand_total", "subtotal")  # what spreadsheets call a row of sums


def read_rows(path: PathLike, limit: int) -> Iterator[tuple[int, list[str]]]:
    """Each row but blanks, comments and code fences, with its line number and trimmed cells."""
    lines = read_lines(path, limit)
    for number, line in enumerate(lines, 1):
        if len(line) > limits.LINE_CHARACTERS:
            raise ArgumentError(
                f"{path}, line {number}: the line has more than {limits.LINE_CHARACTERS:,} "
                "characters"
            )
    lines = ["" if re.match(r'\s*"?(#|```|sep=.\W*$)', line) else line for line in lines]
    # Quoted cells may hold any separator, and a short row says little.
    sample = [re.sub(r'"[^"]*"', "x", line) for line in lines if line.strip()][:50]
    scores = {
        s: sum(len(re.findall(rf"[^{s}\s]\s*?[{s}]", line)) for line in sample) for s in _SEPARATORS
    }
    separator = max(_SEPARATORS, key=scores.__getitem__)
    if scores[separator] < len(sample):
        separator, lines = " ", [" ".join(line.split()) for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.replace("\u200b", "").strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise ArgumentError(f"{path}, line {reader.line_num}: {error}; check the quotes") from None


def has_last_columns(path: Path, names: Sequence[str]) -> bool:
    """Whether its header ends in these, as one that we wrote does."""
    with path.open("rb") as file:
        header = file.readline(limits.LINE_CHARACTERS)
    return header.rstrip().endswith(",".join(names).encode())


def column_name(header: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", header.lower()).strip("_")


def whole_number(cell: str) -> int | None:
    """The whole number in a cell, such as 1024, 1024.0, 1,024 or 1.024E+03, or None."""
    if re.fullmatch(r"\d(\.\d{1,15})?[eE]\+?\d\d?", cell) and float(cell).is_integer():
        return int(float(cell))
    match = re.fullmatch(
        r"'?([+-]?(?:\d{1,15}|\d{1,3}(?:[, \xa0\u202f']\d{3}){1,4}))(?:[.,]0{1,2})?", cell
    )
    return int(re.sub(r"[^\d-]", "", match[1])) if match else None
