"""The options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from npusim.frontends.loading import load_network
from npusim.isa.chip import Chip
from npusim.isa.chipfile import load_chip
from npusim.ops.graph.network import Network
from npusim.ops.operators.quantised_linear import QUANTS
from npusim.running import DEFAULT_CHIP
from npusim.studies.executors import dask_cluster

from .workloads import literal, norm_from, pairs, parallel_from, route_from, sizes_from, tiling_from

Out = Annotated[Path | None, Option(metavar="DIR", help="Write the results into this folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
L2 = Annotated[str, Option("--l2", help="cold, or warm to start each op with its tensors in L2.")]
Exact = Annotated[
    bool, Option("--exact", help="Time every loop iteration. Slower; cycles move by up to 1%.")
]
Route = Annotated[
    list[str] | None,
    Option(
        metavar="[KEY=]NAME",
        help="Force a convolution's route, such as plain, fastest, dx=plain or conv1=fastest.",
    ),
]
Tiling = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE", help="Bound the tiles, such as m=128, dw.n=64 or conv1.m=64; or tuned."
    ),
]
Strict = Annotated[
    bool, Option("--strict", help="Also list what the simulator runs but the hardware would not.")
]


@dataclass(frozen=True)
class ChipOptions:
    chip: Annotated[
        str | None,
        Option("--chip", help="A preset or a chip file. Default: ascend910b2, or a program's own."),
    ] = None
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a chip key, such as l1.size=1MiB."),
    ] = None

    @property
    def settings(self) -> dict[str, str]:
        return pairs("--set", self.changes)

    def unchanged(self, default: str | Chip = DEFAULT_CHIP) -> Chip:
        return load_chip(self.chip or default)

    def load(self, default: str | Chip = DEFAULT_CHIP) -> Chip:
        chip = self.unchanged(default)
        return chip.replace(self.settings) if self.changes else chip


@dataclass(frozen=True)
class NetworkOptions:
    batch: Annotated[
        int | None, Option(help="A network's batch size. Default: the file's own, or 1.")
    ] = None
    dtype: Annotated[
        str | None, Option(help="float16, bfloat16, float32, float8_e4m3fn or hifloat8.")
    ] = None
    forward: Annotated[bool, Option("--forward", help="Add a network's forward pass.")] = False
    fractal: Annotated[
        bool, Option("--fractal", help="Keep tensors in fractal layouts between layers.")
    ] = False
    no_input_grad: Annotated[
        bool, Option("--no-input-grad", help="Leave out the gradient of the first layer's input.")
    ] = False
    step: Annotated[
        bool,
        Option("--step", help="Time a whole training step: forward, loss, backward, optimiser."),
    ] = False
    inference: Annotated[
        bool, Option("--inference", help="Time the forward pass alone, in evaluation mode.")
    ] = False
    size: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=N",
            help="Set an ONNX file's named axis, or an input's shape, such as image=1x3x224x224.",
        ),
    ] = None
    optimizer: Annotated[
        str, Option(help="A step's optimiser: sgd (with momentum), adamw or none.")
    ] = "sgd"
    fuse: Annotated[
        bool, Option("--fuse", help="Join the vector ops of a step or of inference.")
    ] = False
    cube_math_type: Annotated[
        str, Option(help="How a network's cube ops take float32, such as keep_dtype or use_hf32.")
    ] = "torch_npu"
    accumulate: Annotated[
        int | None,
        Option(help="The micro-batches in a step, each of --batch. Default: a saved step's, or 1."),
    ] = None
    clip_grad_norm: Annotated[
        str | None, Option(metavar="NORM", help="Scale the gradients down to this norm; or none.")
    ] = None
    master_weights: Annotated[
        bool, Option("--master-weights", help="Keep float32 copies of a saved step's weights.")
    ] = False
    parallel: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE,...", help="Split over chips, such as tp=2,pp=2,dp=4,zero=1."),
    ] = None
    seq: Annotated[int | None, Option(help="A language model's tokens in each sequence.")] = None
    recompute: Annotated[
        str | None,
        Option(metavar="[N]", help="Recompute a language model's blocks: all, or N on each stage."),
    ] = None
    context: Annotated[int, Option(help="For --inference, the tokens in the cache already.")] = 0
    quant: Annotated[str | None, Option(help=f"For --inference, {', '.join(QUANTS)} or none.")] = (
        None
    )
    imbalance: Annotated[float, Option(help="The busiest expert's load over the mean.")] = 1.0

    def given(self) -> dict[str, object]:
        """Whether each flag was given, but for --dtype, which an op takes too."""
        return {
            f"--{name.replace('_', '-')}": value != getattr(NetworkOptions, name)
            for name, value in vars(self).items()
            if name != "dtype"
        }

    def load(self, workload: str) -> Network:
        return load_network(
            workload,
            self.batch,
            self.dtype,
            forward=self.forward,
            input_grad=not self.no_input_grad,
            fractal=self.fractal,
            step=self.step,
            optimizer=self.optimizer,
            fuse=self.fuse,
            inference=self.inference,
            sizes=sizes_from(self.size),
            cube_math_type=self.cube_math_type,
            accumulate=... if self.accumulate is None else self.accumulate,
            clip_grad_norm=... if self.clip_grad_norm is None else norm_from(self.clip_grad_norm),
            master_weights=self.master_weights or ...,
            parallel=parallel_from(self.parallel),
            seq=self.seq,
            context=self.context,
            quant=None if str(self.quant).lower() == "none" else self.quant,
            imbalance=self.imbalance,
            recompute=literal(self.recompute) if self.recompute else False,
        )


@dataclass(frozen=True)
class WorkerOptions:
    workers: Annotated[int | None, Option(help="Local processes. Default: one for each CPU.")] = (
        None
    )
    dask: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
    ] = None

    @contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """They hold while the cluster, if there is one, is connected."""
        with dask_cluster(self.dask) if self.dask else nullcontext() as executor:
            yield {"workers": self.workers, "executor": executor}


@dataclass(frozen=True)
class StudyOptions(WorkerOptions):
    l2: L2 = "cold"
    exact: Exact = False
    route: Route = None
    tiling: Tiling = None

    @contextmanager
    def sweep_arguments(self) -> Iterator[dict[str, Any]]:
        with self.arguments() as where:
            choices = {"route": route_from(self.route), "tiling": tiling_from(self.tiling)}
            yield {"l2": self.l2, "exact": self.exact} | choices | where
