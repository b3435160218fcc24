"""npusim debug."""

from itertools import islice
from typing import Annotated, Any

from typer import Option

import npusim.debugging
from npusim.base.errors import ArgumentError, whole
from npusim.base.folder import Folder
from npusim.isa.program import Program
from npusim.traces.tables import text_table

from . import options, workloads
from .external_data import external_data
from .subject import Inputs, RunOptions, Workload, load_subject
from .terminal import say

_PAGE = "core.html"
_MOST_LINES = 200


def debug(
    workload: Workload,
    target: options.ChipOptions,
    network: options.NetworkOptions,
    how: RunOptions,
    inputs: Inputs = None,
    kernel: Annotated[
        str, Option(metavar="N|NAME", help="The kernel, by its place from 0 or by its name.")
    ] = "0",
    core: Annotated[int, Option(help="The core of that kernel, from 0.")] = 0,
    first: Annotated[int, Option(help="The first instruction to show, from 0.")] = 0,
    out: options.Out = None,
) -> None:
    """List one core's instructions, or with --out write core.html, which plays them.

    Shapes stand for seeded random values.

    npusim debug MatMul 64x128 128x64 --out core
    """
    subject = load_subject(workload, inputs, target, network, how)
    prepared = subject.prepared(subject.chip)
    arguments: dict[str, Any] = {"l2": how.l2, "check": how.check, "exact": how.exact}
    values: list[Any]
    if isinstance(prepared, Program):
        values = subject.arrays(prepared, numbers=True)
    else:
        values, arguments = [workloads.random_values(prepared)], arguments | subject.choices
    place = workloads.literal(kernel)
    stops = npusim.debugging.debug(
        prepared, *values, kernel=place, core=core, chip=subject.chip, **arguments
    )
    if out:
        folder = Folder(out, [_PAGE], subject.sources + external_data(workload))
        with folder.claimed():
            extent = stops.save(folder.stage / _PAGE, first)
            folder.commit()
        say(f"wrote {out / _PAGE}. {extent}")
        return
    shown = list(islice(enumerate(stops), whole("first", first), first + _MOST_LINES + 1))
    if first and not shown:
        raise ArgumentError(f"first is {first:,}, but this core has no instruction that late")
    rows = [[str(n), f"{s.start:,}", f"{s.end:,}", s.pipe, s.text] for n, s in shown[:_MOST_LINES]]
    say(text_table(["", "start", "end", "pipe", "instruction"], rows, ("pipe", "instruction")))
    if len(shown) > _MOST_LINES:
        say(f"for the next, give --first {first + _MOST_LINES}")
