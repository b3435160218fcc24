"""The command's entry point, and its smaller subcommands."""

import gc
import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

import npusim.running
from npusim.base.collector import fewer_collections
from npusim.base.csvfile import has_last_columns
from npusim.base.errors import Error
from npusim.base.files import files_read, reason, write_text
from npusim.base.folder import Folder
from npusim.frontends.replay.replaying import COLUMNS
from npusim.frontends.replay.replaying import replay as replay_profile
from npusim.isa.assembler import load_program
from npusim.isa.chip import areas, parameters
from npusim.isa.chipfile import PRESETS, load_chip, sources
from npusim.traces.tables import size_text, text_table
from npusim.version import VERSION

from . import options
from .groups import with_groups
from .run import run
from .studies import advise, sweep
from .terminal import drop_unwritten_output, say, tell

_REPLAY_FILE = "replay.csv"

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, sweep, advise):
    app.command()(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"npusim {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate an Ascend-style cube/vector accelerator: the numbers and the timing."""


@app.command()
@with_groups
def replay(
    profile: Annotated[str, Argument(help="The profiler's kernel_details.csv or op_summary*.csv.")],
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
        chip = target.load()
    folder = Folder(out, [_REPLAY_FILE], [*sources, Path(profile)], _replays) if out else None
    with folder.claimed() if folder else nullcontext():
        result = replay_profile(profile, chip, free, exact)
        if folder:
            write_text(folder.stage / _REPLAY_FILE, result.csv())
            folder.commit()
    say(json.dumps(result.to_dict()) if as_json else result.text(kernels))


def _replays(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if has_last_columns(file, COLUMNS)]


@app.command()
@with_groups
def check(
    program: Annotated[str, Argument(help="A .npu file.")],
    target: options.ChipOptions,
    strict: options.Strict = False,
) -> None:
    """Look for races, deadlock, overflow and other faults in a program."""
    loaded = load_program(program)
    findings = npusim.running.check(loaded, target.load(loaded.chip), strict)
    say("\n".join(map(str, findings)) or f"{program}: no faults found")
    raise typer.Exit(1 if findings else 0)


@app.command()
def chips(
    name: Annotated[str | None, Argument(help="A preset or a chip file, to list its keys.")] = None,
) -> None:
    """List the presets, or every key of one chip with its source."""
    if name is None:
        header = [
            "chip",
            "cube cores",
            "vector cores",
            "MHz",
            "L1",
            "UB",
            "L2",
            "HBM",
            "GB/s",
            "cube types",
        ]
        rows = [
            [c.name, str(c.cube.cores), str(c.vector.cores), f"{c.clock_mhz:g}"]
            + [size_text(part.size) for part in (c.l1, c.ub, c.l2, c.hbm)]
            + [f"{c.hbm.bandwidth / 1e9:.0f}", " ".join(c.cube.dtypes)]
            for c in map(load_chip, PRESETS)
        ]
        say(text_table(header, rows, ("chip", "cube types")))
        return
    chip = load_chip(name)
    preset = name.lower() if name.lower() in PRESETS else chip.base
    inherited, notes = (parameters(load_chip(preset)), sources(preset)) if preset else ({}, {})
    for key, value in parameters(chip).items():
        text = json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
        say(f"{key} = {text}  # {notes[key] if inherited.get(key) == value else 'your file'}")
    parts = ", ".join(f"{part} {area:.0f}" for part, area in areas(chip).items())
    say(f"# area: {chip.area_mm2:.0f} mm2 ({parts})")


@fewer_collections()
def main() -> None:
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="npusim")
    except Error as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {reason(error)}" if error.filename else reason(error))
    except MemoryError:
        _fail("this computer ran out of memory; use a smaller batch, or time without numbers")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # the process ends, so a last search for cycles would be wasted


def _fail(message: str) -> NoReturn:
    drop_unwritten_output()
    tell(f"error: {message}")
    sys.exit(1)
