"""npusim run."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

import npusim.running
from npusim.base.errors import ArgumentError, unknown
from npusim.base.files import files_read
from npusim.base.folder import Folder
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.dtypes import Array
from npusim.isa.layouts import unpack
from npusim.isa.program import Program
from npusim.machine.timing import keeping_runs
from npusim.ops.graph.network import Network
from npusim.ops.operators.op import Op
from npusim.running import of_op, timing_of
from npusim.traces import Result
from npusim.traces.routes import routes_table

from . import options, outputs
from .external_data import external_data
from .subject import Inputs, RunOptions, Subject, Workload, kind_of, load_subject, refuse
from .terminal import say, tell


def run(
    workload: Workload,
    target: options.ChipOptions,
    network: options.NetworkOptions,
    how: RunOptions,
    inputs: Inputs = None,
    out: options.Out = None,
    as_json: options.Json = False,
    numbers: Annotated[bool, Option("--numbers", help="Compute on seeded random inputs.")] = False,
    strict: options.Strict = False,
    save_program: Annotated[
        Path | None, Option(metavar="FILE.npu", help="Save an op's assembly text.")
    ] = None,
    save_network: Annotated[
        Path | None, Option(metavar="FILE.json", help="Save a network, to load it again.")
    ] = None,
    kernels: Annotated[bool, Option("--kernels", help="List each kernel of a network.")] = False,
    layers: Annotated[bool, Option("--layers", help="List each layer of a network.")] = False,
    explain: Annotated[
        bool, Option("--explain", help="Say why each kernel takes as long as it does.")
    ] = False,
    routes: Annotated[
        bool, Option("--routes", help="Time each route that applies to a convolution's backward.")
    ] = False,
    full: Annotated[
        list[str] | None, Option(metavar="LAYER", help="Trace this layer in full, or all.")
    ] = None,
    compare: Annotated[
        str | None,
        Option(metavar="CHIP", help="Also run on this chip, side by side in the report."),
    ] = None,
) -> None:
    """Simulate a network, an op or a program.

    npusim run resnet50 --batch 32 --step

    npusim run ConvolutionBackward dy.npy x.npy w.npy --arg stride=2 --arg padding=1 --out grads
    """
    kind = kind_of(workload)
    if kind != "an op":
        refuse(kind, {"--save-program": save_program})
    if kind == "a network":
        refuse(kind, {"--numbers": numbers, "--strict": strict})
    else:
        refuse(kind, {"--layers": layers, "--save-network": save_network})
    refuse("--json", {"--routes": routes and as_json})
    subject = load_subject(workload, inputs, target, network, how)
    save, chip = save_program or save_network, subject.chip
    with files_read() as sources:
        second = load_chip(compare) if compare else None
    sources += subject.sources + (external_data(workload) if out or save else [])
    program, computes = subject.prepared(chip), numbers or bool(subject.files)
    arrays = subject.arrays(program, numbers) if isinstance(program, Program) else []
    names = [*outputs.VIEWS] if out else []
    if isinstance(program, Program) and computes:
        names += outputs.array_files(program.output_names)
    folder = Folder(out or Path("out"), names, sources) if out or subject.files else None
    with folder.claimed() if folder else nullcontext(), keeping_runs() if out else nullcontext():
        if save:
            flag = "--save-program" if save_program else "--save-network"
            outputs.require_savable(flag, save, sources, folder)
        if out and full:
            _require_layers(full, program)
        result = _simulated(subject, program, chip, arrays if computes else None)
        other = _simulated(subject, subject.prepared(second), second, None) if second else None
        if routes and not result._routes:
            raise ArgumentError("--routes needs a convolution's backward, but there is none here")
        notes = ["", result.compare(other)] if other else []
        if isinstance(program, Program):
            notes += _arrays(program, result, folder)
            for finding in npusim.running.check(program, chip, strict) if strict else ():
                tell(finding)
        if folder and out:
            outputs.save_views(result, other, folder.stage, full)
            notes.append(f"wrote {', '.join(outputs.VIEWS[:-1])} and {outputs.VIEWS[-1]} in {out}")
        if save:
            program.save(save)
        if folder:
            outputs.deliver(folder, named=bool(out), possible=_possible_arrays(subject.workload))
    if as_json:
        say(json.dumps(result.to_dict()))
        return
    tables = [result.table(by) for by, on in (("layer", layers), ("kernel", kernels)) if on]
    if routes and result._routes:
        notes += ["", routes_table(result._routes())]
    say(*([result.explain(), ""] if explain else []), *(tables or [str(result)]), *notes)


def _simulated(
    subject: Subject, program: Program | Network, chip: Chip, arrays: Sequence[Array] | None
) -> Result:
    how = subject.how
    given: dict[str, Any] = {"chip": chip, "l2": how.l2, "check": how.check, "exact": how.exact}
    if isinstance(program, Network):
        return npusim.running.run(program, **given, **subject.choices)
    if arrays is None:
        result = timing_of(program, **given)
    else:
        result = npusim.running.run(program, *arrays, **given)
    return of_op(result, subject.problem(chip)) if isinstance(subject.workload, Op) else result


def _require_layers(names: Sequence[str], program: Program | Network) -> None:
    stages = () if isinstance(program, Program) else program._job.stages
    parts = (
        program.kernels if isinstance(program, Program) else [n for s in stages for n in s.nodes]
    )
    layers = dict.fromkeys(part.layer for part in parts)
    for name in names:
        if name not in (*layers, "all"):
            raise unknown("layer", name, layers)


def _possible_arrays(subject: Op | Program | Network) -> list[str]:
    if isinstance(subject, Network):
        return []
    return outputs.array_files(subject.outputs if isinstance(subject, Op) else subject.output_names)


def _arrays(program: Program, result: Result, folder: Folder | None) -> list[str]:
    """Save each output, and say what it is."""
    if result.outputs is None and not program.input_names:
        return ["timed only; add --numbers for the values"]
    notes = []
    for name, spec, stored in zip(
        program.output_names, program.outputs, result.outputs or (), strict=False
    ):
        if name and spec and stored is not None:
            array = unpack(stored, spec) if spec.is_fractal else stored
            largest = np.abs(array.astype(np.float32)).max(initial=0)
            notes.append(f"{name}: {spec.dtype} {spec.shape}, largest magnitude {largest:.4g}")
            if folder:
                outputs.save_array(folder.stage / f"{name}.npy", array)
                notes[-1] += f", in {folder.path / name}.npy"
    return notes
