"""Which rows of a layer table are layers, and which are headers, titles and comments."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from npusim.base import limits
from npusim.base.csvfile import Row, read_rows, whole_number
from npusim.base.errors import ArgumentError, shown
from npusim.base.files import PathLike
from npusim.isa.disassembler import VERSION

from .table_columns import CONV, GEMM, Columns, columns_of, known_names, starts_like_a_header

OPS = ("conv", "conv_transpose", "maxpool", "linear")
# What people and programs write in a cell that has no value.
PLACEHOLDER = re.compile(r"(?i)[-–—?]+|#?n/?a|nan|none|null|tbd")
_NUMBER = re.compile(r"['(\[]?[-+]?\d[-+\d.,'xe\s]*[)\]]?", re.IGNORECASE)
# By one of its first rows. A file with an unknown suffix is taken for a table.
_SAVED = {
    ("{",): "network or a config, whose name must end in .json",
    ("npusim", str(VERSION)): "program, whose name must end in .npu",
}


class LayerRow(NamedTuple):
    line: int
    cells: dict[str, str]  # by column
    columns: Columns


@contextmanager
def on_line(path: PathLike, line: int) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{path}, line {line}: {error}") from None


def layer_rows(path: PathLike) -> Iterator[LayerRow]:
    """A header holds until the next one, so that tables can be joined."""
    rows = _counted_rows(path)
    columns: Columns | None = None
    above: list[Row] = []  # since the last layer
    is_headed = False  # there is a header above, so a row is a layer however bad it is
    for row in rows:
        if not _is_layer(row, is_headed or bool(columns)):
            if columns and not is_headed and not row.is_comment and _is_header(row):
                raise ArgumentError(
                    f"{path}, line {row.line}: this header is below a layer; put it first, or a # "
                    "before each title"
                )
            above.append(row)
            is_headed = is_headed or _is_header(row)
            continue
        width = len(row.cells)
        header = _later_header(above, width) if columns else _first_header(path, above, width)
        if header or not columns:
            with on_line(path, (header or row).line):
                columns = columns_of(header.cells if header else [], row.cells, _numbers(row))
        with on_line(path, row.line):
            cells = columns.named(row.cells, f"{path}, line {row.line}")
        yield LayerRow(row.line, cells, columns)
        above, is_headed = [], is_headed or bool(header)
    if not columns:
        _first_header(path, above, 0)  # names a layer that passed for a title
        raise ArgumentError(
            f"{path}, line {rows[-1].line if rows else 1}: there is no layer; a row is "
            f"{', '.join(CONV)}, or {', '.join(GEMM)}"
        )


def _counted_rows(path: PathLike) -> list[Row]:
    """Layers are counted first, as making one takes many times as long as reading its row."""
    rows = []
    layers = 0
    for row in read_rows(path, limits.TABLE_FILE_BYTES):
        rows.append(row)
        if len(rows) <= 2 and (saved := _SAVED.get(tuple(filter(None, row.cells)))):
            raise ArgumentError(f"{path} is a saved {saved}; rename it")
        layers += not row.is_comment and any(whole_number(cell) is not None for cell in row.cells)
        if layers > limits.LAYERS:
            raise ArgumentError(
                f"{path}, line {row.line}: a table has at most {limits.LAYERS:,} layers; split it"
            )
    return rows


def _numbers(row: Row) -> int:
    """After the name."""
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in row.cells[1:])


def _is_header(row: Row) -> bool:
    """By its names. A comment may be prose that has some of them."""
    known = known_names(row.cells)
    is_prose = row.is_comment and 2 * known <= sum(map(bool, row.cells))
    return known >= 3 and _numbers(row) < 3 and not is_prose


def _is_layer(row: Row, expected: bool) -> bool:
    """Where none is `expected` yet, it takes numbers to tell a layer from a title."""
    if row.is_comment:
        return False
    if _is_header(row):  # or a layer such as qkv,M,N,K
        return expected and not starts_like_a_header(row.cells)
    first, *others = filter(None, row.cells)
    if first.startswith("#") and not _numbers(row):  # a comment that a spreadsheet has quoted
        return False
    if not others:  # the name of a section, unless its separators were not understood
        words = re.sub(r"\b\d\d?:\d\d(:\d\d)?\b(?!:)", "", first)  # less the time of day
        is_joined = bool(re.search(r"([|:;,，、\s]+\d+){3}", words))
        is_value = bool(_NUMBER.fullmatch(first)) or first.lower() in OPS and row.cells[0] != first
        return is_joined or expected and is_value
    return expected or _numbers(row) >= 3


def _first_header(path: PathLike, above: Sequence[Row], width: int) -> Row | None:
    """Among the rows `above` the first layer, of `width` cells. No other may be a bad layer."""
    plain = [row for row in above if not row.is_comment]
    comments = [row for row in above if row.is_comment]
    named = [row for row in (*comments, *plain) if _is_header(row)]
    # A header in other words is known by its shape.
    shaped = [row for row in comments if len(row.cells) == width and _has_titles(row)]
    shaped += [row for row in plain if len(row.cells) >= 4 and not _has_value(row)]
    header = next(reversed(named or shaped), None)
    for row in plain:
        if row is header or not _has_value(row):
            continue
        text = shown(", ".join(row.cells))
        if len(row.cells) >= 3 and (header is None or header.line < row.line):
            raise ArgumentError(
                f"{path}, line {row.line}: {text} lacks some of a layer's numbers; fill them in, "
                "or put a # before it if it is a title"
            )
        warnings.warn(f"{path}, line {row.line}: {text} is taken as a title", stacklevel=2)
    return header


def _has_titles(row: Row) -> bool:
    return known_names(row.cells) >= 2 and not _has_value(row)


def _has_value(row: Row) -> bool:
    return any(whole_number(c) is not None or PLACEHOLDER.fullmatch(c) for c in row.cells[1:])


def _later_header(above: Sequence[Row], width: int) -> Row | None:
    """A comment may be a legend of only some columns."""
    headers = (row for row in reversed(above) if _is_header(row))
    return next((r for r in headers if not r.is_comment or len(r.cells) >= width), None)
