"""The command's entry point, and its smaller subcommands."""

import json
import os
import sys
import warnings
from contextlib import nullcontext
from typing import Annotated

import typer
from typer import Argument, Option

import npusim.running
from npusim.base.errors import ArgumentError, Error
from npusim.base.files import write_text
from npusim.frontends.loading import load_network
from npusim.frontends.replay.replaying import replay as replay_profile
from npusim.isa.assembler import load_program
from npusim.isa.chip import parameters
from npusim.isa.chipfile import PRESETS, load_chip, sources
from npusim.running import DEFAULT_CHIP
from npusim.studies.executors import dask_cluster
from npusim.studies.sweeping import sweep as sweep_network
from npusim.traces.tables import size_text, text_table
from npusim.version import VERSION

from . import options, workloads
from .run import run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"npusim {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate an Ascend-style cube/vector accelerator: the numbers and the timing."""


@app.command()
def sweep(
    workload: Annotated[str, Argument(help="A built-in network, or a .csv, .onnx or .json file.")],
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,...", help="A chip key, chip, batch or dtype, with its values."),
    ] = None,
    chip: options.Chip = None,
    changes: options.Changes = None,
    batch: options.Batch = None,
    dtype: options.Dtype = None,
    out: Annotated[
        str | None,
        Option(
            metavar="DIR", help="Keep each point, the CSV and the plot here; run again to resume."
        ),
    ] = None,
    as_json: options.Json = False,
    l2: options.L2 = "cold",
    forward: options.Forward = False,
    fractal: options.Fractal = False,
    no_input_grad: options.NoInputGrad = False,
    step: options.Step = False,
    optimizer: options.Optimizer = "sgd",
    fuse: options.Fuse = False,
    workers: Annotated[
        int | None, Option(help="Local processes. Default: one for each CPU.")
    ] = None,
    dask: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
    ] = None,
    tiling: Annotated[
        str | None,
        Option(metavar="tuned", help="Time each kernel's best tilings, for the fastest."),
    ] = None,
) -> None:
    """Time a network on many variants of a chip.

    npusim sweep resnet50 --batch 32 --vary l1.size=256KiB,512KiB,1MiB --out l1
    """
    settings = workloads.pairs("--set", changes)
    lists = {
        key: text
        for key, text in settings.items()
        if "," in text and key not in ("features", "routes", "cube.dtypes")
    }
    words = workloads.pairs("--vary", vary) | lists
    if not words:
        raise ArgumentError("there is nothing to sweep; give --vary KEY=A,B,...")
    values = {
        key: [_sweep_value(word.strip()) for word in text.split(",") if word.strip()]
        for key, text in words.items()
    }
    fixed = {key: text for key, text in settings.items() if key not in lists}
    if fixed and "chip" in values:  # each chip takes the changes, so they are keys with one value
        values, fixed = values | {key: [text] for key, text in fixed.items()}, {}
    network = load_network(
        workload,
        batch,
        dtype,
        forward=forward,
        input_grad=not no_input_grad,
        fractal=fractal,
        step=step,
        optimizer=optimizer,
        fuse=fuse,
    )
    target = load_chip(chip or DEFAULT_CHIP).replace(fixed)
    with dask_cluster(dask) if dask else nullcontext() as executor:
        result = sweep_network(
            network,
            values,
            chip=target,
            l2=l2,
            executor=executor,
            workers=workers,
            out=out,
            tiling=tiling,
        )
    if out and len(result._varying_keys()) <= 2:
        result.plot(os.path.join(out, "sweep.png"))
    print(json.dumps({"version": 1, "rows": result.rows}) if as_json else result)


def _sweep_value(word: str) -> int | str:
    return int(word) if word.isdecimal() and len(word) < 20 else word


@app.command()
def replay(
    profile: Annotated[str, Argument(help="The profiler's kernel_details.csv or op_summary*.csv.")],
    chip: options.Chip = None,
    changes: options.Changes = None,
    all_cores: Annotated[
        bool, Option("--all-cores", help="Do not hold kernels to the profile's Block Dim.")
    ] = False,
    kernels: Annotated[bool, Option("--kernels", help="List each kernel too.")] = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Simulate the kernels of a profile, beside their measured times."""
    changed = {key.lower() for key in workloads.pairs("--set", changes)}
    free = [unit for unit in ("cube", "vector") if all_cores or f"{unit}.cores" in changed]
    result = replay_profile(profile, workloads.chip_from(chip or DEFAULT_CHIP, changes), free)
    if out:
        write_text(out / "replay.csv", result.csv())
    print(json.dumps(result.to_dict()) if as_json else result.text(kernels))


@app.command()
def check(
    program: Annotated[str, Argument(help="A .npu file.")],
    chip: options.Chip = None,
    changes: options.Changes = None,
    strict: options.Strict = False,
) -> None:
    """Look for races, deadlock, overflow and other faults in a program."""
    loaded = load_program(program)
    target = workloads.chip_from(chip or loaded.chip, changes)
    findings = npusim.running.check(loaded, target, strict)
    print("\n".join(map(str, findings)) or f"{program}: no faults found")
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
        print(text_table(header, rows, ("chip", "cube types")))
        return
    chip = load_chip(name)
    preset = name.lower() if name.lower() in PRESETS else chip.base
    inherited, notes = (parameters(load_chip(preset)), sources(preset)) if preset else ({}, {})
    for key, value in parameters(chip).items():
        text = json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
        print(f"{key} = {text}  # {notes[key] if inherited.get(key) == value else 'your file'}")


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="npusim")
    except Error as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit(
            "error: this computer ran out of memory; use a smaller batch, or time without numbers"
        )
    except KeyboardInterrupt:
        sys.exit(130)
