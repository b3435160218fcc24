"""A replay as text, JSON and CSV. Each comes in pieces, as a profile may have millions of rows."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice

from npusim.base.text import printable
from npusim.traces.tables import csv_text, text_table

from .launch import AI_CPU, COMMUNICATION, DSA
from .results import Replay, Row

FIRST_COLUMNS = ("line", "name", "type", "inputs", "l2", "measured_us", "simulated_us", "inferred")
COLUMNS = (*FIRST_COLUMNS, "projected_us", "engine", "file", "part", "device", "step")
_BATCH = 10_000  # kernels in one piece
_LISTED = 20  # tuning candidates on the screen
_MOST_PARTS = 64  # on the screen
_ENGINES = {COMMUNICATION: "communication", AI_CPU: "AI CPU", DSA: "DSA"}
_LEFT = (
    *("type", "worth tuning", "kernel", "inputs", "L2", "inferred", "skipped", "reason"),
    *("other task", "engine", "profile"),
)


def _batches(result: Replay) -> Iterator[list[Row]]:
    rows = result.kernel_rows()
    return iter(lambda: list(islice(rows, _BATCH)), [])


def json_lines(result: Replay) -> Iterator[str]:
    """`result.to_dict()`, on one line unless it is long."""
    line = json.dumps(result.summary() | {"kernels": []}).removesuffix("]}")
    for number, batch in enumerate(_batches(result)):
        if number:
            yield line + ","
            line = ""
        line += json.dumps(batch)[1:-1]
    yield line + "]}"


def csv_pieces(result: Replay) -> Iterator[str]:
    header = csv_text(COLUMNS, ())
    yield header
    for batch in _batches(result):
        yield csv_text(COLUMNS, ([row[name] for name in COLUMNS] for row in batch))[len(header) :]


def paragraphs(result: Replay, each_kernel: bool = False) -> Iterator[str]:
    """The tables, then the totals."""
    data, projects = result.summary(), result.is_projection
    times = ["measured us", "simulated us", "error", *["projected us"] * projects]

    def cells(row: Row) -> list[str]:
        measured, simulated = row["measured_us"], row["simulated_us"]
        if simulated is None:
            return [f"{measured:,.2f}", *[""] * (len(times) - 1)]
        error = f"{simulated / measured - 1:+.0%}" if measured else ""
        projected = [f"{row['projected_us']:,.2f}"] * projects
        return [f"{measured:,.2f}", f"{simulated:,.2f}", error, *projected]

    yield from _table(
        ["type", "count", *times], [[r["type"], r["count"], *cells(r)] for r in data["types"]]
    )
    yield from _table(
        ["worth tuning", "inputs", "count", *times],
        [
            [r["type"], _short(r["inputs"]), r["count"], *cells(r)]
            for r in data["tuning_candidates"][:_LISTED]
        ],
    )
    for batch in _batches(result) if each_kernel else ():
        yield from _table(
            ["kernel", "inputs", "L2", *times, "inferred"],
            [[r["type"], _short(r["inputs"]), r["l2"], *cells(r), r["inferred"]] for r in batch],
        )
    yield from _table(
        ["skipped", "count", "measured us", "share", "reason"],
        [
            [r["type"], r["count"], f"{r['time_us']:,.2f}", f"{r['share']:.2%}", r["reason"]]
            for r in data["skipped"]
        ],
    )
    yield from _table(
        ["other task", "engine", "count", *times],
        [[r["type"], _engine(r["engine"]), r["count"], *cells(r)] for r in data["other_tasks"]],
    )
    parts = data["parts"] if len(data["parts"]) > 1 else []
    yield from _table(
        ["profile", "device", "step", "kernels", "replayed", *times, "other tasks us"],
        [
            [f"{r['file']}, line {r['header_line']}", r["device"] or "", r["step"] or ""]
            + [r["count"], f"{r['replayed_share']:.1%}", *cells(r)]
            + [f"{sum(r['other_us'].values()):,.2f}"]
            for r in parts[:_MOST_PARTS]
        ],
    )
    yield "\n".join(_totals(data, projects))


def text(result: Replay, each_kernel: bool = False) -> str:
    return "\n\n".join(paragraphs(result, each_kernel))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        yield text_table(header, (list(map(str, row)) for row in rows), _LEFT)


def _totals(data: Row, projects: bool) -> Iterator[str]:
    measured, parts = data["measured_us"], len(data["parts"])
    if parts > 1:
        shown = f" ({_MOST_PARTS} are listed; --json has all)" * (parts > _MOST_PARTS)
        yield f"the sum of {parts:,} parts, each a device's step replayed by itself{shown}:"
    whose = "AI cores'" if data["other_us"] else "profile's"
    yield (
        f"{data['count']} kernels replayed on {printable(data['chip'])}, "
        f"{data['replayed_share']:.1%} of the {whose} time: "
        f"measured {measured:,.1f} us, simulated {data['simulated_us']:,.1f} us"
    )
    if projects:
        change = f" ({data['projected_us'] / measured - 1:+.1%})" if measured else ""
        yield f"projected for the changed chip: {data['projected_us']:,.1f} us{change}"
    if data["other_us"]:
        others = (f"{_engine(name)} {time:,.1f} us" for name, time in data["other_us"].items())
        yield f"measured apart from the AI cores: {printable(', '.join(others))}"


def _engine(name: str) -> str:
    return _ENGINES.get(name, name.upper())


def _short(inputs: str) -> str:
    return inputs if len(inputs) <= 50 else f"{inputs[:47]}..."
