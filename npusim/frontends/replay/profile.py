"""Reading the profiler's kernel_details.csv and op_summary*.csv."""

import re
import warnings
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from npusim.base import limits
from npusim.base.csvfile import SUMS, column_name, read_rows, whole_number
from npusim.base.errors import ArgumentError, shown
from npusim.base.files import PathLike
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import TensorSpec

_ALIASES = {
    "op_name": "name",
    "op_type": "type",
    "task_duration_us": "duration_us",
    "block_num": "block_dim",
}
_DTYPES = {name.upper(): name for name in SIZES} | {
    "FLOAT": "float32",
    "BF16": "bfloat16",
    "UINT16": "int16",
    "UINT32": "int32",
    "UINT64": "int64",
}
_REQUIRED = {"type": "Type", "duration_us": "Duration(us)", "input_shapes": "Input Shapes"}
_MOST_TITLES = 11  # rows above the header


class Stored(NamedTuple):
    """A tensor as the profile records it."""

    shape: tuple[int, ...]  # of its storage
    dtype: str
    format: str  # without what follows a colon
    groups: int = 1  # that, for FRACTAL_Z

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def type(self) -> str:
        """Ours of that size, which is all that the time depends on."""
        name = self.dtype.removeprefix("DT_")
        if name not in _DTYPES:
            raise ArgumentError(f"{self.dtype} is not a type that we simulate")
        return _DTYPES[name]

    @property
    def nbytes(self) -> int:
        return self.size * SIZES.get(_DTYPES.get(self.dtype.removeprefix("DT_"), ""), 0)

    @property
    def is_float(self) -> bool:
        return "FLOAT" in self.dtype or "BF16" in self.dtype

    @property
    def is_fractal(self) -> bool:
        return self.format.startswith("FRACTAL") or "C0" in self.format

    @property
    def spec(self) -> TensorSpec:
        """Its storage, as a plain tensor."""
        return TensorSpec(self.shape, self.type, "ND")


class Launch(NamedTuple):
    line: int
    name: str
    type: str
    time_us: float
    cores: int
    hf32: bool
    inputs: tuple[Stored, ...]
    outputs: tuple[Stored, ...]


def read_profile(path: PathLike) -> Iterator[Launch]:
    columns: list[str] = []
    line, titles = 1, 0
    for line, cells, is_comment in read_rows(path, limits.PROFILE_FILE_BYTES):
        if columns and is_comment:
            continue
        if columns:
            if len(cells) > len(columns):  # they may have slipped into each other's columns
                raise ArgumentError(
                    f"{path}, line {line}: the row has {len(cells)} cells, but the header has "
                    f"{len(columns)}; put shapes in quotes, and give each column a name"
                )
            row = dict(zip(columns, cells, strict=False))
            if _is_sum(row):
                warnings.warn(
                    f"{path}, line {line} is a row of sums, and is left out", stacklevel=2
                )
                continue
            try:
                yield _launch(line, row)
            except ArgumentError as error:
                raise ArgumentError(f"{path}, line {line}: {error}") from None
            continue
        names = [_ALIASES.get(name, name) for name in map(column_name, cells)]
        missing = [title for name, title in _REQUIRED.items() if name not in names]
        titles += not is_comment
        if not missing:
            columns = names
        elif not is_comment and (len(missing) < len(_REQUIRED) or titles > _MOST_TITLES):
            raise ArgumentError(
                f"{path}, line {line}: the header lacks {', '.join(missing)}; profile with shapes "
                "recorded"
            )
    if not columns:
        raise ArgumentError(
            f"{path}, line {line}: there is no header with {', '.join(_REQUIRED.values())}"
        )


def _is_sum(row: Mapping[str, str]) -> bool:
    """A spreadsheet's, which has a word for it in some column and no shapes."""
    words = set(map(column_name, row.values()))
    return (
        bool(words & {*SUMS, "sum"})
        and not row.get("input_shapes")
        and (column_name(row.get("type", "")) in ("", *SUMS))
    )


def _launch(line: int, row: Mapping[str, str]) -> Launch:
    duration = row.get("duration_us", "")
    digits = re.sub(r"[\s']", "", duration)
    if "," in digits and "." in digits:  # the first of the two groups the thousands
        digits = digits.replace(min(",.", key=digits.index), "")
    if not re.fullmatch(r"\d{1,15}([.,]\d*)?([eE][+-]?\d\d?)?", digits):
        raise ArgumentError(
            f"the duration is {shown(duration)}, but must be a number of microseconds"
        )
    hf32 = row.get("hf32_eligible", "").lower() in ("yes", "true", "1")
    return Launch(
        line,
        name=row.get("name", ""),
        type=row.get("type", ""),
        time_us=float(digits.replace(",", ".")),
        cores=_cores(row.get("block_dim", "")),
        hf32=hf32,
        inputs=_tensors(row, "input"),
        outputs=_tensors(row, "output"),
    )


def _cores(cell: str) -> int:
    """0 where the profiler does not tell."""
    cores = 0 if cell.upper() in ("", "N/A") else whole_number(cell)
    if cores is None or cores < 0:
        raise ArgumentError(f"the Block Dim is {shown(cell)}, but must be a whole number or N/A")
    return cores


def _tensors(row: Mapping[str, str], side: str) -> tuple[Stored, ...]:
    shapes, dtypes, formats = (
        row.get(f"{side}_{part}", "").strip("\"' ").upper().split(";")
        for part in ("shapes", "data_types", "formats")
    )
    if not all(re.fullmatch(r"[\d, ]{0,200}", shape) for shape in shapes):
        return ()  # N/A, or dynamic
    found = []
    for shape, dtype, format in zip(shapes, dtypes, formats, strict=False):
        name, _, suffix = format.strip().removeprefix("FORMAT_").partition(":")
        groups = (
            int(suffix)
            if name.startswith("FRACTAL_Z") and re.fullmatch(r"[1-9]\d{0,8}", suffix)
            else 1
        )
        found.append(
            Stored(tuple(map(int, re.findall(r"\d+", shape))), dtype.strip(), name, groups)
        )
    return (
        () if all(t.dtype.removeprefix("DT_") in ("", "UNDEFINED") for t in found) else tuple(found)
    )
