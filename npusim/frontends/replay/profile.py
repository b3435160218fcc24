"""Reading the profiler's kernel_details.csv and op_summary*.csv, as a stream."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple

from npusim.base import limits
from npusim.base.csvfile import SUMS, column_name, stream_rows
from npusim.base.errors import ArgumentError, shown
from npusim.base.files import PathLike, as_path

from .cells import block_dim, decimal_mark, duration, is_missing, tensors
from .launch import AI_CORE, Launch, Stored

__all__ = ["Launch", "Part", "Stored", "read_profile", "read_profiles"]

_ALIASES = {
    "op_name": "name",
    "op_type": "type",
    "task_duration_us": "duration_us",
    "block_num": "block_dim",
    "task_type": "accelerator_core",
    "infer_id": "step_id",
}
_REQUIRED = {"type": "Type", "duration_us": "Duration(us)", "input_shapes": "Input Shapes"}
_INPUTS = ("input_shapes", "input_data_types", "input_formats")
_OUTPUTS = ("output_shapes", "output_data_types", "output_formats")
_MICRO = re.compile("[μµΜ]|¦Ì")  # the last is GBK's, read as Windows-1252
_SLICE = re.compile(r"(?i)(.*slice)_?(\d{1,9})")
_MOST_TITLES = 11  # rows above the header
_SAMPLE = 1000  # rows that show a table's decimal mark and its level of profiling
_NAMED = 5  # lines, in a warning
_LEVEL_1 = (
    "profile with profiler_level=Level1 and record_shapes=True in PyTorch, or with "
    "--task-time=l1 in msprof"
)


class Part(NamedTuple):
    """One step of one device, under one header. It has its own L2 and its own totals."""

    file: str  # of several slices, the first
    header_line: int
    device: str | None
    step: str | None


class _Record(NamedTuple):
    header_line: int
    line: int
    row: Mapping[str, str]


def read_profile(path: PathLike) -> Iterator[Launch]:
    """The tasks of one file in order, whatever their devices and steps."""
    return (launch for _, _, launch in read_profiles([path]))


def read_profiles(paths: Sequence[PathLike]) -> Iterator[tuple[str, Part, Launch]]:
    """Each task with its file and its part. A slice goes on where the one before it stopped."""
    for slices in _in_slices(paths):
        table: tuple[str, int] | None = None
        for path in slices:
            goes_on, count = table is not None, 0
            for header_line, records in groupby(_records(path), lambda r: r.header_line):
                if table is None or not goes_on:
                    table = path, header_line
                goes_on = False
                for row, launch in _launches(path, records):
                    count += 1
                    yield path, Part(*table, _id(row, "device_id"), _id(row, "step_id")), launch
            if not count:
                raise ArgumentError(f"{path} has a header but no kernel with a duration")


def _in_slices(paths: Sequence[PathLike]) -> list[list[str]]:
    """The files of each profile, by number: a shell puts slice_10 before slice_2."""
    profiles: dict[object, list[tuple[int, str]]] = {}
    seen = set()
    for path in map(as_path, paths):
        if path.absolute() in seen:
            raise ArgumentError(f"{path} is given twice; give each file once")
        seen.add(path.absolute())
        match = _SLICE.match(path.name)
        key, number = ((path.parent, match[1]), int(match[2])) if match else (path, 0)
        if any(number == own for own, _ in profiles.get(key, ())):  # another export
            key = path
        profiles.setdefault(key, []).append((number, str(path)))
    return [[path for _, path in sorted(slices)] for slices in profiles.values()]


def _id(row: Mapping[str, str], column: str) -> str | None:
    cell = row.get(column, "")
    return None if is_missing(cell) else cell.removesuffix(".0")


def _columns(cells: Sequence[str]) -> list[str]:
    names = [column_name(_MICRO.sub("u", cell)) for cell in cells]
    return [name if _ALIASES.get(name) in names else _ALIASES.get(name, name) for name in names]


def _records(path: str) -> Iterator[_Record]:
    """The rows below each header: files that were joined have several."""
    columns: list[str] = []
    line, header_line, titles, time_place = 1, 0, 0, 0
    for line, cells, is_comment in stream_rows(path, limits.PROFILE_FILE_BYTES):
        has_time = columns and time_place < len(cells) and cells[time_place][:1].isdigit()
        if not has_time:
            names = _columns(cells)
            missing = [title for name, title in _REQUIRED.items() if name not in names]
            if not missing:
                columns, header_line, time_place = names, line, names.index("duration_us")
                continue
            titles += not is_comment and not columns
            is_header = len(missing) < (len(_REQUIRED) - bool(columns)) or titles > _MOST_TITLES
            if is_header and not is_comment:
                raise ArgumentError(
                    f"{path}, line {line}: the header lacks {', '.join(missing)}; {_LEVEL_1}"
                )
        if is_comment or not columns:
            continue
        if len(cells) > len(columns):  # they may have slipped into each other's columns
            raise ArgumentError(
                f"{path}, line {line}: the row has {len(cells)} cells, but the header has "
                f"{len(columns)}; put shapes in quotes, and give each column a name"
            )
        row = dict(zip(columns, cells, strict=False))
        if _is_sum(row):
            warnings.warn(f"{path}, line {line} is a row of sums, and is left out", stacklevel=2)
        else:
            yield _Record(header_line, line, row)
    if not columns:
        raise ArgumentError(
            f"{path}, line {line}: there is no header with {', '.join(_REQUIRED.values())}"
        )


def _is_sum(row: Mapping[str, str]) -> bool:
    """A spreadsheet's, which has a word for it in some column and no shapes."""
    return (
        not row.get("input_shapes")
        and column_name(row.get("type", "")) in ("", *SUMS)
        and any(column_name(cell) in (*SUMS, "sum") for cell in row.values())
    )


def _launches(path: str, records: Iterator[_Record]) -> Iterator[tuple[Mapping[str, str], Launch]]:
    """Of the rows below one header."""
    sample = list(islice(records, _SAMPLE))
    mark = _decimal_mark(path, sample)
    untimed: list[int] = []
    untimed_count, first, has_types, has_shapes = 0, 0, False, False
    for place, (_, line, row) in enumerate(chain(sample, records)):
        if is_missing(row.get("duration_us", "")):
            untimed_count += 1
            untimed += [line] * (len(untimed) < _NAMED)
            continue
        try:
            launch = _launch(line, row, mark)
        except ArgumentError as error:
            raise ArgumentError(f"{path}, line {line}: {error}") from None
        if not has_shapes and launch.engine == AI_CORE:
            first, has_types = first or line, has_types or bool(launch.type)
            has_shapes = bool(launch.outputs) or not is_missing(row.get("input_shapes", ""))
            if place >= _SAMPLE and not has_types and not has_shapes:
                break
        yield row, launch
    if first and not has_shapes:
        what = "shapes" if has_types else "types and shapes"
        raise ArgumentError(
            f"{path}, line {first}: the kernels' {what} are all N/A, as at level 0; {_LEVEL_1}"
        )
    if untimed:
        warnings.warn(f"{path}: {_untimed_text(untimed, untimed_count)}", stacklevel=2)


def _untimed_text(lines: Iterable[int], count: int) -> str:
    named = ", ".join(map(str, lines)) + ", ..." * (count > _NAMED)
    if count == 1:
        return f"line {named} has no duration (N/A), and is left out"
    return f"{count:,} rows have no duration (N/A), and are left out: lines {named}"


def _decimal_mark(path: str, sample: Sequence[_Record]) -> str:
    mark, doubtful = decimal_mark(record.row.get("duration_us", "") for record in sample)
    if doubtful:
        warnings.warn(
            f"{path}: the durations do not show whether a comma is the decimal mark; "
            f"{shown(doubtful)} is read as {duration(doubtful, mark):g} us",
            stacklevel=2,
        )
    return mark


def _launch(line: int, row: Mapping[str, str], mark: str) -> Launch:
    kind, core = row.get("type", ""), row.get("accelerator_core", "")
    return Launch(
        line,
        name=sys.intern(row.get("name", "")),
        type="" if is_missing(kind) else kind,
        time_us=duration(row["duration_us"], mark),
        cores=block_dim(row.get("block_dim", "")),
        hf32=row.get("hf32_eligible", "").lower() in ("yes", "true", "1"),
        inputs=tensors(*[row.get(column, "") for column in _INPUTS]),
        outputs=tensors(*[row.get(column, "") for column in _OUTPUTS]),
        core="" if is_missing(core) else core.upper(),
    )
