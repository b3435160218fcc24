"""The commands that time a network in many ways."""

import json
import re
from contextlib import nullcontext
from typing import Annotated, Any

from typer import Argument, Option

from npusim.base.errors import ArgumentError, Error
from npusim.base.files import as_path, files_read
from npusim.base.folder import Folder
from npusim.studies.advice import advice_table
from npusim.studies.advice import advise as advise_on
from npusim.studies.folder import REPORT, Out
from npusim.studies.planning.search import plan as plan_for
from npusim.studies.sweeping import sweep as sweep_network

from . import options, workloads
from .external_data import external_data
from .terminal import say

Workload = Annotated[str, Argument(help="A built-in network, or a .csv, .onnx or .json file.")]


def sweep(
    workload: Annotated[
        list[str],
        Argument(help="A built-in network, or a .csv, .onnx or .json file; or several of them."),
    ],
    target: options.ChipOptions,
    network: options.NetworkOptions,
    study: options.StudyOptions,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B,...",
            help="A chip key, chip, or a network's option such as batch or tp, with its values.",
        ),
    ] = None,
    point: Annotated[
        list[str] | None,
        Option(metavar="'KEY=A KEY=B'", help="One point, in place of a grid. Give it for each."),
    ] = None,
    limit: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=MOST",
            help="The most area_mm2, time_us, energy_j, power_w or peak_hbm_bytes.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="Keep each point, the CSVs, the plots and report.html; run again to resume.",
        ),
    ] = None,
    trials: Annotated[
        int | None, Option(help="Search the grid with Optuna, and run at most so many points.")
    ] = None,
    seed: Annotated[int, Option(help="Of the search.")] = 0,
    sensitivity: Annotated[
        bool,
        Option("--sensitivity", help="Say which fitted or assumed values the answer rests on."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Time a network on many variants of a chip.

    npusim sweep resnet50 --batch 32 --vary l1.size=256KiB,512KiB,1MiB --out l1
    """
    if point and trials is not None:
        raise ArgumentError("--trials searches a grid; give --vary KEY=A,B,... in place of --point")
    values, fixed = _values(vary, point, target.settings)
    limits = {key: workloads.literal(n) for key, n in workloads.pairs("--limit", limit).items()}
    with files_read() as sources:
        loaded = {name: network.load(name) for name in workload}
        subject = loaded if len(loaded) > 1 else loaded[workload[0]]
        chip = target.unchanged().replace(fixed)
    folder = None
    if out:
        sources += (path for name in workload for path in external_data(name))
        folder = Out(as_path(out), plots=True, inputs=sources)
    with study.sweep_arguments() as arguments:
        arguments |= {"trials": trials, "seed": seed, "sensitivity": sensitivity}
        result = sweep_network(subject, values, chip=chip, out=folder, limits=limits, **arguments)
    say(_json(result.rows, result.rests_on) if as_json else result)
    if all(row["error"] for row in result.rows):
        raise Error(f"every point of the sweep failed; the first: {result.rows[0]['error']}")


def _json(rows: object, rests_on: object) -> str:
    doubts = {} if rests_on is None else {"rests_on": rests_on}
    return json.dumps({"version": 1, "rows": rows, **doubts}, default=lambda chip: chip.name)


def _values(
    vary: list[str] | None, points: list[str] | None, settings: dict[str, str]
) -> tuple[Any, dict[str, str]]:
    """The sweep's values, and the changes to the chip that they start from."""
    lists = {
        key: text
        for key, text in settings.items()
        if "," in text and key not in ("features", "routes", "cube.dtypes")
    }
    words = dict(lists)
    for word in vary or ():
        for key, text in workloads.pairs("--vary", [word]).items():
            words[key] = f"{words[key]},{text}" if key in words else text
    fixed = {key: text for key, text in settings.items() if key not in lists}
    if points and words:
        raise ArgumentError("give --vary for a grid or --point for a list, not both")
    if points:
        entries = (filter(None, re.split(r"[\s,]+(?=[\w.]+=)", own.strip())) for own in points)
        given = [workloads.pairs("--point", list(own)) for own in entries]
        listed = [{key: _value(key, word) for key, word in point.items()} for point in given]
        return [fixed | point if "chip" in point else point for point in listed], fixed
    if not words:
        raise ArgumentError("there is nothing to sweep; give --vary KEY=A,B,... or --point")
    values = {
        key: [_value(key, word.strip()) for word in text.split(",") if word.strip()]
        for key, text in words.items()
    }
    if "chip" in values:  # each chip takes the changes, so they are keys with one value
        return values | {key: [text] for key, text in fixed.items()}, {}
    return values, fixed


def _value(key: str, word: str) -> Any:
    if key.lower() == "layers":
        return workloads.blocks_from(word)
    if (
        key.lower() in ("clip_grad_norm", "imbalance")
        or word.lower() == "none"
        and key.lower() == "quant"
    ):
        return workloads.literal(word.title())
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    return int(word) if word.isdecimal() and len(word) < 20 else word


def advise(
    workload: Workload,
    target: options.ChipOptions,
    network: options.NetworkOptions,
    study: options.StudyOptions,
    sensitivity: Annotated[
        bool, Option(help="Say which fitted or assumed values the ranking rests on.")
    ] = True,
    as_json: options.Json = False,
) -> None:
    """Say what would help most: double each main resource in turn, and rank them.

    npusim advise resnet50 --batch 32 --step --fuse --fractal
    """
    subject = network.load(workload)
    chip = target.load()
    with study.sweep_arguments() as arguments:
        advice = advise_on(subject, chip, sensitivity=sensitivity, **arguments)
    say(_json(*advice) if as_json else advice_table(advice))


def plan(
    model: Annotated[str, Argument(help="A built-in language model, a config.json or its folder.")],
    target: options.ChipOptions,
    where: options.WorkerOptions,
    chips: Annotated[int, Option(help="How many there are.")],
    global_batch: Annotated[int, Option(help="The sequences of a whole step.")],
    seq: Annotated[int, Option(help="The tokens in each sequence.")],
    dtype: Annotated[str, Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    out: Annotated[str | None, Option(metavar="DIR", help="Write report.html into it.")] = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest ways to train a language model on so many chips.

    npusim plan llama2_70b --chips 64 --global-batch 512 --seq 4096
    """
    sizes: dict[str, Any] = {"chips": chips, "global_batch": global_batch, "seq": seq}
    with files_read() as sources:
        chip = target.load()
    folder = Folder(as_path(out), [REPORT], [*sources, as_path(model)]) if out else None
    with folder.claimed() if folder else nullcontext(), where.arguments() as arguments:
        found = plan_for(model, chip=chip, dtype=dtype, **sizes, **arguments)
        if folder:
            found.save_report(folder.stage / REPORT)
            folder.commit()
    say(
        json.dumps({"version": 1, "rows": found.rows, "left_out": found.left_out})
        if as_json
        else found
    )
    if not found.rows:
        raise Error(found._why_none())
