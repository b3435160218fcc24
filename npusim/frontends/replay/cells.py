"""The values in a profile's cells: durations, core counts and tensors."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from npusim.base.csvfile import whole_number
from npusim.base.errors import ArgumentError, shown

from .launch import Stored

# The profiler writes N/A, which spreadsheets and pandas turn into the others.
_MISSING = frozenset(("", "N/A", "NA", "#N/A", "NAN", "NULL", "NONE", "-"))
_PLAIN = re.compile(r"\d{1,15}(\.\d*)?([eE][+-]?\d\d?)?")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # a fraction or thousands, by the locale
_GROUPED = {
    mark: re.compile(rf"[1-9]\d{{0,2}}([{mark}]\d{{2,3}})*[{mark}]\d{{3}}") for mark in ",."
}
_OTHER_MARK = {".": ",", ",": "."}
_CLEAR_VOTES = 10  # of a number such as 10.5, against one of a number such as 1,313


def is_missing(cell: str) -> bool:
    return cell.upper() in _MISSING


def _digits(cell: str) -> str:
    return re.sub(r"[\s']", "", cell)


def _own_mark(digits: str) -> str:
    """The decimal mark of a number, going by itself alone: the last, unless that is repeated."""
    last = max(".,", key=digits.rfind)
    return _OTHER_MARK[last] if digits.count(last) > 1 else last


def decimal_mark(cells: Iterable[str]) -> tuple[str, str]:
    """The one that a column uses; and if that is a guess, a cell that could be read either way."""
    votes, whole, clear, doubtful = Counter[str](), 0, False, ""
    for digits in map(_digits, cells):
        if _EITHER.fullmatch(digits):
            votes[_own_mark(digits)] += 1
            doubtful = doubtful or digits * ("," in digits)
        elif "." in digits or "," in digits:
            votes[_own_mark(digits)] += _CLEAR_VOTES
            clear = True
        else:
            whole += digits.isdigit()
    # Among whole numbers, commas are more likely to group thousands.
    mark = "," if votes[","] > votes["."] + (0 if clear else whole) else "."
    return mark, "" if clear or votes["."] > votes[","] else doubtful


def duration(cell: str, mark: str) -> float:
    """`mark` is the column's decimal mark, which decides what 1,313 and 1.313 are."""
    if mark == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    digits = _digits(cell)
    mark = mark if _EITHER.fullmatch(digits) else _own_mark(digits)
    whole, point, fraction = digits.partition(mark)
    if _GROUPED[_OTHER_MARK[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER_MARK[mark], "")
    number = whole + "." * len(point) + fraction
    if not _PLAIN.fullmatch(number):
        raise ArgumentError(
            f"the duration is {shown(cell)}, but must be a number of microseconds, or N/A"
        )
    return float(number)


@lru_cache(maxsize=256)
def block_dim(cell: str) -> int:
    """0 where the profiler does not tell."""
    cores = 0 if is_missing(cell) else whole_number(cell)
    if cores is None or cores < 0:
        raise ArgumentError(f"the Block Dim is {shown(cell)}, but must be a whole number or N/A")
    return cores


@lru_cache(maxsize=4096)  # a profile repeats its kernels, so their rows share these
def tensors(*cells: str) -> tuple[Stored, ...]:
    """From the cells of their shapes, their types and their formats."""
    shapes, dtypes, formats = (cell.strip("\"' ").upper().split(";") for cell in cells)
    if not all(re.fullmatch(r"[\d, ]{0,200}", shape) for shape in shapes):
        return ()  # N/A, or dynamic
    found = tuple(map(_stored, shapes, dtypes, formats))
    return found if any(t.is_given and not is_missing(t.dtype) for t in found) else ()


def _stored(shape: str, dtype: str, format: str) -> Stored:
    name, _, suffix = format.strip().removeprefix("FORMAT_").partition(":")
    name = re.sub(r"^FRACTAL_NZ_C0_\d+$", "FRACTAL_NZ", name)  # the shape has C0 too
    has_groups = name.startswith("FRACTAL_Z") and re.fullmatch(r"[1-9]\d{0,8}", suffix)
    sizes = tuple(map(int, re.findall(r"\d+", shape)))
    return Stored(sizes, dtype.strip(), name, int(suffix) if has_groups else 1)
