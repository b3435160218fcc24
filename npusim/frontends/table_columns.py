"""What the columns of a layer table mean, from its header."""

import difflib
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from npusim.base.csvfile import column_name, whole_number
from npusim.base.errors import ArgumentError, shown, unknown

CONV = ("name", "height", "width", "kernel_h", "kernel_w", "channels", "filters", "stride")
GEMM = ("name", "m", "n", "k")
_EXTRA = (
    "op",
    "batch",
    "padding",
    "dilation",
    "groups",
    "type",
    "kernel",
    "output_padding",
    "bias",
    "dx",
    "version",
)
_ALIASES = {
    "layer": "name",
    "layer_name": "name",
    "ifmap_height": "height",
    "ifmap_width": "width",
    "filter_height": "kernel_h",
    "filter_width": "kernel_w",
    "kernel_size": "kernel",
    "in_channels": "channels",
    "num_filter": "filters",
    "num_filters": "filters",
    "out_channels": "filters",
    "strides": "stride",
    "batch_size": "batch",
    "pad": "padding",
    "dtype": "type",
}
_OF_SCALESIM = {"ifmap_height", "ifmap_width", "num_filter"}


_KNOWN = dict.fromkeys((*CONV, *GEMM, *_EXTRA))
# The titles of a first column that numbers the rows. That of "#" is empty.
_INDEX = ("", "no", "nr", "id", "idx", "index", "unnamed_0")
# A column of such a name would change the layers, so they are wrong without it.
_CHANGES_A_LAYER = re.compile(r"(^|_)(stride|pad|dilat|group|batch|repeat|ceil|transpos|depthwise)")
_UNREAD = "-"
_SPARSITY = "sparsity"
_DENSE = re.compile(r"(?i)(\d+) ?: ?\1|0(\.0*)?%?|-*|dense|none|no|false")


@dataclass
class Columns:
    names: Sequence[str]  # "" where the header has no name, and _UNREAD where it has none of ours
    ours: bool  # else the rows follow SCALE-Sim's rules
    _warned: set[object] = field(default_factory=set)

    def named(self, cells: Sequence[str], where: str) -> dict[str, str]:
        """The cells that are read, by column. Any other gets an error or a warning."""
        found = {}
        for index, cell in enumerate(cells):
            name = self.names[index] if index < len(self.names) else ""
            if name in _KNOWN:
                found[name] = cell
            elif name == _SPARSITY or re.fullmatch(r"\d+ ?: ?\d+", cell):
                if not _DENSE.fullmatch(cell):
                    self._warn(cell, f"{where}: a sparsity of {shown(cell)} is timed as dense")
            elif not name and cell.startswith("#"):  # a comment, to the end of the row
                break
            elif not name and cell:
                self._unnamed(index, cells, where)
        return found

    def _unnamed(self, index: int, cells: Sequence[str], where: str) -> None:
        what = f"cell {index + 1}, {shown(cells[index])}, has no column"
        is_number = bool(re.match(r"[-+(\[]?\d", cells[index]))
        if self.ours and index >= len(self.names):
            raise ArgumentError(
                f"{what}: the row has {len(cells)} cells, but the header has {len(self.names)}"
            )
        if self.ours and is_number:
            raise ArgumentError(f"{what}; name it in the header, or remove it")
        last = max(place for place, name in enumerate(self.names) if name in _KNOWN)
        if index != last + 1 or not is_number:
            self._warn(index, f"{where}: {what}, so no cell in that place is read")
        elif "m" in self.names:
            if whole_number(cells[index]) != 1:
                raise ArgumentError(
                    f"{what}. Some versions of SCALE-Sim read it as the batch; name it batch in a "
                    "header, or remove it"
                )
        elif whole_number(cells[index]) != whole_number(cells[self.names.index("stride")]):
            raise ArgumentError(
                f"{what}. Some versions of SCALE-Sim read it as the stride along the width; remove "
                "it, or write both strides in their one cell, as 2x1"
            )

    def _warn(self, subject: object, message: str) -> None:
        """Once, and not for each row."""
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(message, stacklevel=2)


def known_names(cells: Sequence[str]) -> int:
    return sum(name in _KNOWN for name in _names(cells))


def starts_like_a_header(cells: Sequence[str]) -> bool:
    return _names(cells)[0] in (*_KNOWN, *_INDEX)


def _names(header: Sequence[str]) -> list[str]:
    return [_ALIASES.get(name, name) for name in map(column_name, header)]


def columns_of(header: Sequence[str], row: Sequence[str], numbers: int) -> Columns:
    """`row` is the first layer's, which has so many `numbers`."""
    names = _names(header)
    if names and _lacks_first_title(names, row):
        return columns_of(["", *header], row, numbers)
    if names[1:] and names[0] in _INDEX:
        if "name" in names:
            rest = columns_of(header[1:], row[1:], numbers - 1)
            return Columns([_UNREAD, *rest.names], rest.ours)
        names[0] = "name"
    if names and re.search(r"_(name|layer)$", names[0]) and "name" not in names:
        names[0] = "name"
    written = list(map(column_name, header))
    extra = set(names) & set(_EXTRA)
    # Some of SCALE-Sim's own tables end with a batch size.
    trailing = written[len(CONV) :] if _OF_SCALESIM & set(written) else []
    if extra and not (extra == {"batch"} and "batch_size" in trailing):
        return Columns(_ours(header, names), True)
    for kind in (CONV, GEMM):
        if all(names.count(name) == 1 for name in kind[1:]):
            return Columns(_by_name(header, names, kind), False)
    order = GEMM if len(header or row) < len(CONV) - 1 and numbers < 5 else CONV
    return Columns(_by_position(header, names, order), False)


def _lacks_first_title(names: Sequence[str], row: Sequence[str]) -> bool:
    """As R writes a header, or if that title was a # before a space."""
    if len(row) != len(names) + 1:
        return False
    first, second = (whole_number(cell) is not None for cell in row[:2])
    if names[0] == "name":
        return first and not second
    return not first and names[0] in (*CONV[1:], *GEMM[1:])


def _ours(header: Sequence[str], names: Sequence[str]) -> list[str]:
    for title, name in zip(header, names, strict=True):
        if name not in _KNOWN and difflib.get_close_matches(name[:80], _KNOWN, cutoff=0.7):
            raise unknown("column", title, _KNOWN)
    return _read(header, [name if name in _KNOWN else "" for name in names])


def _by_name(header: Sequence[str], names: Sequence[str], kind: Sequence[str]) -> list[str]:
    if "name" not in names and names[0] not in kind:
        names = ["name", *names[1:]]
    if list(names[1 : len(kind)]) != list(kind[1:]):
        warnings.warn(
            f"the columns are read by their names; SCALE-Sim would take them as {', '.join(kind)}",
            stacklevel=2,
        )
    # Of two columns that could be the name, such as "Layer" and "Name", it is the last.
    read = [name if name in (*kind, "batch") else "" for name in names]
    read = ["" if n == "name" and n in read[place + 1 :] else n for place, n in enumerate(read)]
    return _read(header, read)


def _by_position(header: Sequence[str], names: Sequence[str], order: Sequence[str]) -> list[str]:
    if header and not known_names(header):
        warnings.warn(
            f"{shown(', '.join(header))} is taken as the header, but has none of our names; the "
            f"columns are read by position, as {', '.join(order)}",
            stacklevel=2,
        )
    for title, name, expected in zip(header[1:], names[1:], order[1:], strict=False):
        if name != expected and name in (*CONV, *GEMM):
            warnings.warn(
                f"the column {shown(title)} is read as {expected}, by its position, as SCALE-Sim "
                f"does; to be read by name, the header must have each of {', '.join(order[1:])}",
                stacklevel=2,
            )
    later = (name if name == "batch" else "" for name in names[len(order) :])
    return _read(header, [*order, *later])


def _read(header: Sequence[str], names: Sequence[str]) -> list[str]:
    """`names` is empty for each column that is not read. Those with a title are reported."""
    for place, name in enumerate(names):
        if name and name in names[:place]:
            raise ArgumentError(f"the column {name} is there twice")
    unread = {place: title for place, title in enumerate(header) if title and not names[place]}
    for title, name in zip(unread.values(), _names(list(unread.values())), strict=True):
        if name == "stride":
            raise ArgumentError(
                f"the column {shown(title)} is not where a stride is read; remove it, or add a "
                "column op, so that all are read by name"
            )
        if _CHANGES_A_LAYER.search(name):
            raise unknown("column", title, _KNOWN)
    marks = {p: _SPARSITY if column_name(t) == _SPARSITY else _UNREAD for p, t in unread.items()}
    if titles := [title for place, title in unread.items() if marks[place] == _UNREAD]:
        warnings.warn(f"these columns are not read: {shown(', '.join(titles))}", stacklevel=2)
    return [marks.get(place, name) for place, name in enumerate(names)]
