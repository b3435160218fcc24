"""npusim run."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

import npusim.running
from npusim.base.errors import ArgumentError, unknown
from npusim.base.files import files_read
from npusim.base.folder import Folder
from npusim.frontends.builtin import BUILT_IN
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.layouts import unpack
from npusim.isa.program import Program
from npusim.machine.timing import keeping_runs
from npusim.ops.graph.network import Network
from npusim.ops.kernels.cube.tiling import is_tuned
from npusim.ops.operators.op import Op
from npusim.running import DEFAULT_CHIP, lower, of_op, timing_of
from npusim.traces import Result

from . import options, outputs, workloads
from .external_data import external_data
from .terminal import say, tell


def run(
    workload: Annotated[
        str,
        Argument(help="A built-in network, a .csv, .onnx, .json or .npu file, or an op's name."),
    ],
    target: options.ChipOptions,
    network: options.NetworkOptions,
    inputs: Annotated[
        list[str] | None,
        Argument(help="For an op or a program: shapes such as 8x64x56x56, or .npy files."),
    ] = None,
    out: options.Out = None,
    as_json: options.Json = False,
    l2: options.L2 = "cold",
    exact: options.Exact = False,
    arguments: Annotated[
        list[str] | None,
        Option("--arg", metavar="KEY=VALUE", help="An op's argument, such as stride=2."),
    ] = None,
    route: Annotated[str | None, Option(help="Force a route of an op.")] = None,
    tiling: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE", help="Bound an op's tiles, such as m=128 or dw.n=64; or tuned."
        ),
    ] = None,
    numbers: Annotated[bool, Option("--numbers", help="Compute on seeded random inputs.")] = False,
    no_check: Annotated[
        bool, Option("--no-check", help="Run a program even if it has races.")
    ] = False,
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
    is_op, is_program = workload.lower() in workloads.OPS, workloads.is_program(workload)
    kind = "an op" if is_op else "a program" if is_program else "a network"
    wishes = workloads.tiling_from(tiling)
    if not is_op:
        _refuse(
            kind,
            {
                "--arg": arguments,
                "--route": route,
                "--tiling": tiling and (is_program or not is_tuned(wishes)),
                "--save-program": save_program,
            },
        )
    if is_op or is_program:
        _refuse(kind, network.given() | {"--layers": layers, "--save-network": save_network})
    else:
        _require_known(workload)
        _refuse(kind, {"an input": inputs, "--numbers": numbers, "--strict": strict})
    with files_read() as sources:
        subject: Op | Program | Network = (
            workloads.op_or_program(workload, arguments)
            if is_op or is_program
            else network.load(workload)
        )
        chip = target.load(subject.chip if isinstance(subject, Program) else DEFAULT_CHIP)
        second = load_chip(compare) if compare else None
    given = [workloads.read_input(word, network.dtype) for word in inputs or ()]
    files = [
        workloads.file_of(word)
        for word, (_, array) in zip(inputs or (), given, strict=True)
        if array is not None
    ]
    save = save_program or save_network
    sources += files + (external_data(workload) if out or save else [])

    def prepared(chip: Chip) -> Program | Network:
        if isinstance(subject, Op):
            return lower(
                subject, *(spec for spec, _ in given), chip=chip, route=route, tiling=wishes
            )
        return subject

    program = prepared(chip)
    arrays = []
    names = [*outputs.VIEWS] if out else []
    if isinstance(program, Program):
        if given and [spec.shape for spec, _ in given] != [spec.shape for spec in program.inputs]:
            raise ArgumentError(
                f"the inputs have shapes {[s.shape for s, _ in given]}, but the program takes "
                f"{[s.shape for s in program.inputs]}"
            )
        arrays = workloads.input_arrays(
            program, [array for _, array in given] or [None] * len(program.inputs), numbers
        )
        names += outputs.array_files(program.output_names) if numbers or files else []
    folder = Folder(out or Path("out"), names, sources) if out or files else None

    def simulate(program: Program | Network, chip: Chip, computes: bool) -> Result:
        check = False if no_check else None
        if isinstance(program, Program) and not computes:
            return timing_of(program, chip, l2, check, exact)
        return npusim.running.run(
            program,
            *(arrays if computes else ()),
            chip=chip,
            l2=l2,
            check=check,
            tiling=None if is_op else wishes,
            exact=exact,
        )

    with folder.claimed() if folder else nullcontext(), keeping_runs() if out else nullcontext():
        if save:
            flag = "--save-program" if save_program else "--save-network"
            outputs.require_savable(flag, save, sources, folder)
        if out and full:
            _require_layers(full, program)
        result = simulate(program, chip, computes=numbers or bool(files))
        other = simulate(prepared(second), second, computes=False) if second else None
        if isinstance(subject, Op):
            result, other = of_op(result, subject), other and of_op(other, subject)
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
            outputs.deliver(folder, named=bool(out), possible=_possible_arrays(subject))
    if as_json:
        say(json.dumps(result.to_dict()))
        return
    tables = [result.table(by) for by, on in (("layer", layers), ("kernel", kernels)) if on]
    say(*([result.explain(), ""] if explain else []), *(tables or [str(result)]), *notes)


def _refuse(kind: str, given: dict[str, object]) -> None:
    for name in (name for name, value in given.items() if value):
        raise ArgumentError(f"{name} does not apply to {kind}; leave it out")


def _require_known(workload: str) -> None:
    is_name = workload.isidentifier() and not os.path.exists(workload)
    if is_name and workload.lower() not in BUILT_IN:
        raise unknown("workload", workload, [*BUILT_IN, *workloads.OPS])


def _require_layers(names: Sequence[str], program: Program | Network) -> None:
    parts = program.kernels if isinstance(program, Program) else program.nodes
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
