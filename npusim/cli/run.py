"""npusim run."""

import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

import npusim.running
from npusim.base.errors import ArgumentError, unknown
from npusim.base.files import write_text
from npusim.frontends.builtin import BUILT_IN
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.isa.layouts import unpack
from npusim.isa.program import Program
from npusim.ops.cube.plan import is_tuned
from npusim.ops.graph.network import Network
from npusim.ops.op import Op
from npusim.running import DEFAULT_CHIP, lower, of_op, timing_of
from npusim.traces import Result
from npusim.traces.tables import kernel_csv

from . import options, workloads
from .folder import tidy

_VIEWS = ("trace.json", "timeline.png", "report.html", "result.json", "kernels.csv")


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
        subject: Op | Program | Network = workloads.op_or_program(workload, arguments)
    else:
        if (
            workload.isidentifier()
            and workload.lower() not in BUILT_IN
            and not Path(workload[:255]).exists()
        ):
            raise unknown("workload", workload, [*BUILT_IN, *workloads.OPS])
        _refuse(kind, {"an input": inputs, "--numbers": numbers, "--strict": strict})
        subject = network.load(workload)
    chip = target.load(subject.chip if isinstance(subject, Program) else DEFAULT_CHIP)
    given = [workloads.read_input(word, network.dtype) for word in inputs or ()]

    def prepared(chip: Chip) -> Program | Network:
        if isinstance(subject, Op):
            return lower(
                subject, *(spec for spec, _ in given), chip=chip, route=route, tiling=wishes
            )
        return subject

    program = prepared(chip)
    arrays = []
    files = {
        Path(word[: word.lower().rindex(".npy") + 4]).resolve()
        for word, (_, array) in zip(inputs or (), given, strict=True)
        if array is not None
    }
    folder = out or (Path("out") if files else None)
    if isinstance(program, Program):
        if given and [spec.shape for spec, _ in given] != [spec.shape for spec in program.inputs]:
            raise ArgumentError(
                f"the inputs have shapes {[s.shape for s, _ in given]}, but the program takes "
                f"{[s.shape for s in program.inputs]}"
            )
        if folder:
            _protect_inputs(program, files, folder)
        arrays = workloads.input_arrays(
            program, [array for _, array in given] or [None] * len(program.inputs), numbers
        )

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

    result = simulate(program, chip, computes=numbers or bool(files))
    second = load_chip(compare) if compare else None
    other = simulate(prepared(second), second, computes=False) if second else None
    if isinstance(subject, Op):
        result, other = of_op(result, subject), other and of_op(other, subject)
    written = _save_views(result, other, out, full) if out else []
    notes = ["", result.compare(other)] if other else []
    if isinstance(program, Program):
        notes += _outputs(program, result, folder)
        for finding in npusim.running.check(program, chip, strict) if strict else ():
            print(finding, file=sys.stderr)
        if save_program:
            program.save(save_program)
    elif save_network:
        program.save(save_network)
    if folder:
        saved = _array_files(program.output_names) if isinstance(program, Program) else []
        possible = _array_files(subject.outputs) if isinstance(subject, Op) else []
        new = [*(_VIEWS if out else ()), *(saved if result.outputs else ())]
        tidy(folder, new, {*saved, *possible}, files)
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    tables = [result.table(by) for by, on in (("layer", layers), ("kernel", kernels)) if on]
    print(*[result.explain(), ""] * explain, *(tables or [str(result)]), *notes, *written, sep="\n")


def _refuse(kind: str, given: dict[str, object]) -> None:
    for name in (name for name, value in given.items() if value):
        raise ArgumentError(f"{name} does not apply to {kind}; leave it out")


def _array_files(names: Sequence[str | None]) -> list[str]:
    return [f"{name}.npy" for name in names if name]


def _protect_inputs(program: Program, sources: Collection[Path], out: Path) -> None:
    for name in filter(None, program.output_names):
        if (out / f"{name}.npy").resolve() in sources:
            raise ArgumentError(
                f"the output {out / name}.npy would replace an input; choose another --out"
            )


def _outputs(program: Program, result: Result, out: Path | None) -> list[str]:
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
            if out:
                workloads.save_array(out / f"{name}.npy", array)
                notes[-1] += f", in {out / name}.npy"
    return notes


def _save_views(
    result: Result, other: Result | None, out: Path, full: Sequence[str] | None
) -> list[str]:
    result.save_trace(out / "trace.json", "all" in (full or ()) or full or ())
    result.plot_timeline(out / "timeline.png")
    result.save_report(out / "report.html", other)
    write_text(out / "result.json", json.dumps(result.to_dict(), indent=1) + "\n")
    write_text(out / "kernels.csv", kernel_csv(result))
    return [f"wrote {', '.join(_VIEWS[:-1])} and {_VIEWS[-1]} in {out}"]
