"""The command's entry point, and its smaller subcommands."""

import gc
import json
import re
import sys
import warnings
from itertools import pairwise
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import npusim.running
from npusim.base.collector import fewer_collections
from npusim.base.errors import Error
from npusim.base.files import reason
from npusim.base.units import size_text
from npusim.fitting import NoRoom
from npusim.isa.area import areas
from npusim.isa.assembler import load_program
from npusim.isa.chip import parameters
from npusim.isa.chipfile import PRESETS, load_chip, sources
from npusim.traces.tables import text_table
from npusim.version import VERSION

from . import options
from .debug import debug
from .groups import with_groups
from .replay import replay
from .run import run
from .studies import advise, plan, sweep
from .terminal import drop_unwritten_output, say, tell

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """--recompute may come without its number, which typer has no way to say."""
        words = list(args)
        for place, (word, following) in enumerate(pairwise([*args, ""])):
            if word == "--recompute" and not re.fullmatch(
                r"-?[\d.]+|true|false", following.lower()
            ):
                words[place] += "=true"
        return super().parse_args(ctx, words)


for command in (run, debug, sweep, advise, plan, replay):
    app.command(cls=_Command)(with_groups(command))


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
    except NoRoom as error:
        _fail(error.with_flags or str(error))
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
