"""The replay command."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from npusim.base.csvfile import has_last_columns
from npusim.base.files import files_read, replacing
from npusim.base.folder import Folder
from npusim.frontends.replay import replaying, report
from npusim.frontends.replay.results import Replay

from . import options
from .terminal import say

_FILE = "replay.csv"


def replay(
    profiles: Annotated[
        list[str],
        Argument(
            metavar="PROFILE...",
            help="The profiler's kernel_details.csv or op_summary*.csv, or several slices.",
        ),
    ],
    target: options.ChipOptions,
    exact: options.Exact = False,
    all_cores: Annotated[
        bool, Option("--all-cores", help="Do not hold kernels to the profile's Block Dim.")
    ] = False,
    kernels: Annotated[bool, Option("--kernels", help="List each kernel too.")] = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Simulate the kernels of a profile, beside their measured times."""
    changed = {key.lower() for key in target.settings}
    free = [unit for unit in ("cube", "vector") if all_cores or f"{unit}.cores" in changed]
    with files_read() as sources:
        chip, profiled = target.load(), target.unchanged() if changed else None
    folder = Folder(out, [_FILE], [*sources, *map(Path, profiles)], _replays) if out else None
    with folder.claimed() if folder else nullcontext():
        each_kernel = bool(kernels or as_json or folder)
        result = replaying.replay(profiles, chip, free, exact, profiled, each_kernel)
        if folder:
            _save(result, folder.stage / _FILE)
            folder.commit()
    if as_json:
        for line in report.json_lines(result):
            say(line)
    else:
        for number, paragraph in enumerate(report.paragraphs(result, kernels)):
            say("\n" * bool(number) + paragraph)


def _save(result: Replay, path: Path) -> None:
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.writelines(report.csv_pieces(result))


def _replays(files: Sequence[Path]) -> list[Path]:
    """Those that we wrote. Earlier versions wrote only the first columns."""
    headers = report.COLUMNS, report.FIRST_COLUMNS
    return [file for file in files if any(has_last_columns(file, names) for names in headers)]
