"""What the columns of a layer table mean, from its header."""

import difflib
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from npusim.base.csvfile import column_name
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


class Columns(NamedTuple):
    names: Sequence[str]
    ours: bool  # else the rows follow SCALE-Sim's rules


def is_header(cells: Sequence[str], numbers_below: int) -> bool:
    """Whether these cells are the header, so that the row below is a layer however bad it is."""
    known = sum(name in (*CONV, *GEMM, *_EXTRA, *_ALIASES) for name in map(column_name, cells))
    return known >= 3 or (len(cells) >= 4 and numbers_below > 0)


def columns_of(header: Sequence[str], row: Sequence[str], numbers: int) -> Columns:
    """`row` is the first layer's, which has so many `numbers`."""
    written = list(map(column_name, header))
    names = [_ALIASES.get(name, name) for name in written]
    extra = set(names) & set(_EXTRA)
    # Some of SCALE-Sim's own tables end with a batch size.
    trailing = written[len(CONV) :] if _OF_SCALESIM & set(written) else []
    if extra and not (extra == {"batch"} and "batch_size" in trailing):
        return Columns(_checked(header, names), True)
    for kind in (CONV, GEMM):
        if all(names.count(name) == 1 for name in kind[1:]):
            first = names[0] if names[0] in kind else "name"
            return Columns(_noted(header, [first, *names[1:]], kind), False)
    order = GEMM if len(header or row) < len(CONV) - 1 and numbers < 5 else CONV
    for title, name, expected in zip(header[1:], names[1:], order[1:], strict=False):
        if name != expected and name in (*CONV, *GEMM):
            warnings.warn(
                f"the column {shown(title)} is read as {expected}, by its position, as SCALE-Sim "
                f"does; to be read by name, the header must have each of {', '.join(order[1:])}",
                stacklevel=2,
            )
    return Columns(_noted(header, [*order, *names[len(order) :]], order), False)


def _noted(header: Sequence[str], names: Sequence[str], used: Sequence[str]) -> list[str]:
    """The columns that are read, and a word about the rest."""
    read = [name if name in (*used, "batch") else "" for name in names]
    unread = [title for title, name in zip(header, read, strict=False) if title and not name]
    if unread := [title for title in unread if column_name(title) != "sparsity"]:
        warnings.warn(
            f"as in SCALE-Sim, these columns are not read: {shown(', '.join(unread))}", stacklevel=2
        )
    if read[1 : len(used)] != list(used[1:]):
        warnings.warn(
            f"the columns are read by their names; SCALE-Sim would take them as {', '.join(used)}",
            stacklevel=2,
        )
    return read


def _checked(header: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    known = dict.fromkeys((*CONV, *GEMM, *_EXTRA))
    for index, name in enumerate(names):
        if name and name not in known:
            if difflib.get_close_matches(name[:80], known, cutoff=0.7):
                raise unknown("column", header[index], known)
            warnings.warn(
                f"the column {shown(header[index])} is not one of ours, and is ignored",
                stacklevel=2,
            )
        if name and name in names[:index]:
            raise ArgumentError(f"the column {name} is there twice")
    return names
