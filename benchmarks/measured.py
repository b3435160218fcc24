"""The kernels and calls measured on silicon, and running them on the simulator."""

import csv
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import npusim
from npusim import Chip
from npusim.frontends.replay.history import Warmth
from npusim.frontends.replay.launch import Launch, Stored
from npusim.frontends.replay.rebuilding import unit_of
from npusim.frontends.replay.simulating import Rebuilder, Rebuilt, timed
from npusim.isa.chip import launch_cycles
from npusim.isa.instructions import PIPES
from npusim.machine.timing import Timer, cycles_alone, time_program
from npusim.ops.graph.lower import lower_network
from npusim.traces import KernelResult

FOLDER = Path(__file__).parent / "silicon"
_WARM_WEIGHTS = 32 * 2**20  # the `linear` calls rotate over six copies, which L2 then holds
_30_CORES = {
    "clock_mhz": 900,
    "cube.cores": 30,
    "vector.cores": 30,
    "l2.read_bandwidth": "2970GB/s",
    "l2.write_bandwidth": "2322GB/s",
}
_CUBE_CALLS = ("conv2d", "conv3d_weight", "matmul", "linear", "attention")
_STREAMS = ("gelu", "maximum", "sigmoid")
_OTHERS = ("conv2d", "conv3d_weight", "matmul", "attention", "softmax", "rms_norm", "permute")
Changes = Mapping[str, float]


class Workload(NamedTuple):
    """A profile, the calls of one source on one chip, or the single kernels of one chip."""

    name: str
    generation: str
    preset: str
    changes: Mapping[str, Any] = {}
    calls: Sequence[str] = ()
    taken_from: str = ""  # for single kernels, the profile that they are left out with

    @property
    def is_step(self) -> bool:
        return not self.calls and not self.taken_from

    @property
    def source(self) -> str:
        return self.taken_from or self.name

    def chip(self, changes: Changes | None = None) -> Chip:
        return npusim.load_chip(self.preset).replace({**self.changes, **(changes or {})})


WORKLOADS = (
    Workload("alexnet_910a", "910A", "ascend910a"),
    Workload("resnet50_910_30core", "910A", "ascend910a", _30_CORES),
    Workload("vit_910_30core", "910A", "ascend910a", _30_CORES),
    Workload("deepfm_910_30core", "910A", "ascend910a", _30_CORES),
    Workload("kernels_910a", "910A", "ascend910a", taken_from="alexnet_910a"),
    Workload("alexnet_910b2", "910B", "ascend910b2"),
    Workload("llm_910b4", "910B", "ascend910b4"),
    Workload("llm_last_stage_910b4", "910B", "ascend910b4"),
    Workload("decode_layer_910b2", "910B", "ascend910b2"),
    Workload("kernels_910b2", "910B", "ascend910b2", taken_from="alexnet_910b2"),
    Workload("kernels_910b4", "910B", "ascend910b4", taken_from="llm_910b4"),
    Workload("calls_910b2", "910B", "ascend910b2", calls=(*_STREAMS, *_OTHERS)),
    Workload("linear_910b2", "910B", "ascend910b2", calls=("linear",)),
    # The 950 has one source, so its two kinds of call take turns at being left out.
    Workload("streams_950", "950", "ascend950", calls=_STREAMS),
    Workload("others_950", "950", "ascend950", calls=_OTHERS),
)


class Case(NamedTuple):
    """A distinct kernel or a call, lowered. `run` times it on a chip with the same buffers."""

    kind: str
    about: str
    unit: str
    time_us: float
    count: int
    total_us: float
    busy_us: Mapping[str, float]  # of each pipe, and of the "launch", where they were measured
    nbytes: int  # of its inputs and outputs
    run: Callable[[Chip], list[KernelResult]]
    cores: int = 0  # that a profile's kernel was launched on

    def simulated(self, chip: Chip) -> dict[str, float]:
        """Its "time", and all that `busy_us` may have. A cold start counts as time in the core."""
        kernels = self.run(chip)
        cycles = {pipe: sum(kernel.busy[pipe] for kernel in kernels) for pipe in PIPES}
        cycles["scalar"] -= sum(kernel._setup_cycles for kernel in kernels)  # mostly its stalls
        cycles["time"] = sum(kernel.cycles for kernel in kernels)
        cycles["launch"] = launch_cycles(chip, self.unit, self.cores, cold=False)
        return {key: count / chip.clock_mhz for key, count in cycles.items()}


def _rows(name: str) -> list[dict[str, str]]:
    with (FOLDER / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def profile_us(workload: Workload) -> float:
    return sum(float(row["total_us"]) for row in _rows(workload.name))


def cases(workload: Workload, changes: Changes | None = None) -> list[Case]:
    make = _calls if workload.calls else _singles if workload.taken_from else _kernels
    return list(make(workload, workload.chip(changes)))


def _tensors(text: str) -> tuple[Stored, ...]:
    words = (tensor.split(" ") for tensor in text.split(";") if tensor)
    return tuple(
        Stored(tuple(int(n) for n in shape.split("x") if n), dtype, format, *map(int, groups))
        for shape, dtype, format, *groups in words
    )


def _kernels(workload: Workload, chip: Chip) -> Iterator[Case]:
    rebuilder = Rebuilder(chip)
    for row in _rows(workload.name):
        tensors = _tensors(row["inputs"]), _tensors(row["outputs"])
        launch = Launch(0, "", row["type"], 0, int(row["cores"]), row["hf32"] == "1", *tensors)
        held = tuple(map(float, row["held"].split()))
        warmth = Warmth(held, float(row["dirty"]), row["has_code"] == "1")
        with suppress(npusim.Error):
            yield Case(
                kind=row["type"],
                about=" ".join("x".join(map(str, t.shape)) for t in (*tensors[0], *tensors[1])[:3]),
                unit=unit_of(row["type"]),
                time_us=float(row["time_us"]),
                count=int(row["count"]),
                total_us=float(row["total_us"]),
                busy_us={pipe: float(row[pipe]) for pipe in (*PIPES, "launch") if row[pipe]},
                nbytes=sum(t.nbytes for side in tensors for t in side),
                run=partial(_replayed, launch, rebuilder.of(launch), warmth),
                cores=rebuilder.of(launch).cores,
            )


def _replayed(launch: Launch, rebuilt: Rebuilt, warmth: Warmth, chip: Chip) -> list[KernelResult]:
    return timed(launch, rebuilt, warmth, Timer(chip))


def _calls(workload: Workload, chip: Chip) -> Iterator[Case]:
    for row in _rows("calls"):
        if row["chip"] == workload.preset and row["call"] in workload.calls:
            network = _network(row["call"], row["args"], row["dtype"], row["shapes"])
            program = lower_network(network, chip, cycles_alone).program
            weight = list(network.inputs.values())[-1]
            warm = row["call"] == "linear" and weight.nbytes <= _WARM_WEIGHTS
            yield Case(
                kind=row["call"],
                about=f"{row['dtype']} {row['shapes']}",
                unit="cube" if row["call"] in _CUBE_CALLS else "vector",
                time_us=float(row["time_us"]),
                count=1,
                total_us=float(row["time_us"]),
                busy_us={},
                nbytes=sum(s.nbytes for s in (*network.inputs.values(), *network.outputs.values())),
                run=partial(_called, program, warm),
            )


def _singles(workload: Workload, chip: Chip) -> Iterator[Case]:
    """Each is our op, on at most the cores that the vendor's kernel had."""
    for row in (row for row in _rows("kernels") if row["chip"] == workload.preset):
        op = getattr(npusim.ops, row["op"])(**json.loads(row["args"]))
        specs = [npusim.TensorSpec(*spec) for spec in json.loads(row["inputs"])]
        unit = "cube" if row["op"].startswith(("Conv", "MatMul")) else "vector"
        program = npusim.lower(op, *specs, chip=chip.replace({f"{unit}.cores": row["cores"]}))
        own = tuple(k for k in program.kernels if (k.code.unit == "vector") == (unit == "vector"))
        yield Case(
            kind=row["op"],
            about=" ".join("x".join(map(str, spec.shape)) for spec in specs),
            unit=unit,
            time_us=float(row["time_us"]),
            count=1,
            total_us=float(row["time_us"]),
            busy_us={},
            nbytes=sum(spec.nbytes for spec in (*specs, *filter(None, program.outputs))),
            run=partial(_called, replace(program, kernels=own), row["l2"] == "warm"),
        )


def _called(program: Any, warm: bool, chip: Chip) -> list[KernelResult]:
    return time_program(program, chip, warm, lambda: None)


@cache
def _network(call: str, args: str, dtype: str, shapes: str) -> npusim.Network:
    import torch
    import torch.nn.functional as F

    given = json.loads(args)
    functions: dict[str, Callable[..., Any]] = {
        "conv3d_weight": lambda x, dy: torch.nn.grad.conv3d_weight(x, grad_output=dy, **given),
        "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight),
        "permute": lambda x: x.permute(given["dims"]).contiguous(),
        "attention": lambda *qkv: F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)),
    }
    function = functions.get(call) or partial(
        getattr(F, call, None) or getattr(torch, call), **given
    )
    inputs = [
        torch.empty(s, dtype=getattr(torch, dtype), device="meta") for s in json.loads(shapes)
    ]
    math = "allow_fp32_down_precision" if call == "conv2d" else "keep_dtype"
    return npusim.pytorch.capture(function, inputs, backward=False, cube_math_type=math)
