"""A program in the making: its tensors, and the kernels launched on them so far."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from typing import Any, NamedTuple, TypeVar

from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip
from npusim.isa.code import Code, Kernel, require_fits
from npusim.isa.dtypes import Array
from npusim.isa.sections import Section
from npusim.isa.spec import TensorSpec

from .cube.tiling import TilingRequest
from .strides import Sizes
from .tensor import Tensor

# Times kernels on these tensors, some of them in L2. The machine is above the ops: it is handed in.
CostFunction = Callable[[Chip, Sequence[Kernel], Mapping[str, TensorSpec], Sequence[str]], int]
T = TypeVar("T")
_TIMED = 8
_RECENT = 8  # kernels whose tensors are taken to be in L2, as far as they fit


class Offer(NamedTuple):
    """The routes that apply to one gradient of a convolution."""

    routes: Sequence[str]
    taken: str


class Lowering:
    """With `fractal`, results stay in the cube's layouts, and each tensor is converted only once.

    With `fuse`, an op may leave its last cast to the kernel that reads the result.
    """

    def __init__(
        self,
        chip: Chip,
        cost_function: CostFunction | None = None,
        fractal: bool = False,
        fuse: bool = False,
    ) -> None:
        self.chip, self._cost_function = chip, cost_function
        self.fractal, self.fuse = fractal, fuse
        self.routes: Mapping[str, str] = {}  # that are forced: by gradient, or under "" for both
        self.insists = True  # whether a forced route that does not apply is an error
        self.offers: dict[str, Offer] = {}  # by gradient, for the last convolution
        self.route: str | None = None  # that the kernels being launched belong to
        self.request = TilingRequest()  # for the tiles of the cube kernels being lowered
        self.request_for: Mapping[str, TilingRequest] = {}  # "dx" and "dw", if they have their own
        self.sizes: dict[str, int] = {}  # for those of a tile kernel
        self.tuned = False  # whether the best tilings are timed, to keep the fastest
        self.compiled: dict[Hashable, Any] = {}  # tile kernels, which layers repeat
        self.chosen: dict[Hashable, int] = {}  # the fastest ways, likewise
        self.tensors: dict[str, TensorSpec] = {}
        self.kernels: list[Kernel] = []
        self.constants: dict[str, Array] = {}
        self.converted: dict[tuple[Tensor, TensorSpec], Tensor] = {}
        self.refuses_early = True  # a network goes on, so as to say what all of it needs
        self.layer = self.phase = ""  # of the op being lowered
        self.section, self.op, self.recomputes = Section(), 0, False  # likewise, as in Kernel
        self.chips = 0  # of the whole job
        self.searches = 0  # that `fastest` has made
        self.spare = ""  # the buffer of an input of that op which nothing will read again
        self.reused: set[str] = set()  # the buffers that have been updated in place
        self._tables: dict[tuple[Sizes, str, bytes], Tensor] = {}

    def trial(self) -> "Lowering":
        """One with the same tensors and no kernels, to try something out on."""
        trial = Lowering(self.chip, self._cost_function, self.fractal, self.fuse)
        trial.tensors, trial.refuses_early = dict(self.tensors), False
        return trial

    def cycles(self, kernels: Sequence[Kernel], warm: Sequence[str] = ()) -> int:
        """What the kernels take by themselves, with only the `warm` tensors in L2."""
        assert self._cost_function is not None
        return self._cost_function(self.chip, kernels, self.tensors, warm)

    @property
    def candidates(self) -> int:
        """How many of a cube kernel's tilings are timed."""
        return _TIMED if self.tuned else 1

    def fastest(self, ways: Sequence[T], launch: Callable[["Lowering", T], object]) -> T:
        """Of several ways to the same result, which `launch` adds to a lowering.

        One that is refused comes last, so its error is only seen if no way is left.
        """
        recent = self.kernels[: -_RECENT - 1 : -1]

        def cycles(way: T) -> float:
            trial = self.trial()
            try:
                launch(trial, way)
                return trial.cycles(trial.kernels, [n for k in recent for n in k.tensors.values()])
            except ArgumentError:
                return inf

        if len(ways) == 1 or not self._cost_function:
            return ways[0]
        self.searches += 1
        return min(ways, key=cycles)

    @contextmanager
    def part(self, name: str, deterministic: bool) -> Iterator[None]:
        common, self.request = self.request, self.request_for.get(name, self.request)
        if deterministic:  # one core adds up each sum, always in the same order
            self.request = self.request._replace(split_k=1)
        yield
        self.request = common

    @contextmanager
    def on_route(self, name: str | None) -> Iterator[None]:
        before, self.route = self.route, name
        yield
        self.route = before

    def has(self, feature: str) -> bool:
        return feature in self.chip.features

    def new(self, spec: TensorSpec, name: str = "") -> Tensor:
        if self.refuses_early or spec.nbytes > 2**50:
            require_fits(f"{name or 'a tensor'} of shape {spec.shape}", spec.nbytes, self.chip)
        name = name or f"t{len(self.tensors)}"
        self.tensors[name] = spec
        return Tensor(name, spec)

    def overwritten(self, tensor: Tensor) -> Tensor | None:
        """The tensor, if the op may update it in place, which it then must."""
        if tensor.name != self.spare or not tensor.fills(self.tensors[tensor.name]):
            return None
        self.reused.add(tensor.name)
        pairs = self.converted.items()
        self.converted = {k: new for k, new in pairs if tensor.name not in (k[0].name, new.name)}
        return tensor

    def launch(self, code: Code, **tensors: Tensor) -> None:
        self.launch_on(code, {local: tensor.name for local, tensor in tensors.items()})

    def launch_on(self, code: Code, names: Mapping[str, str]) -> None:
        about = self.layer, self.phase, self.route, self.section, self.op, self.recomputes
        self.kernels.append(Kernel(code, names, *about))

    def remember(self, source: Tensor, converted: Tensor) -> Tensor:
        if self.fractal:
            self.converted[source, converted.spec] = converted
        return converted

    def table(self, values: Array) -> Tensor:
        """A constant that depends on shapes alone, such as the places that a resize reads."""
        key = values.shape, values.dtype.name, values.tobytes()
        if key not in self._tables:
            self._tables[key] = self.new(TensorSpec(values.shape, values.dtype))
            self.constants[self._tables[key].name] = values
        return self._tables[key]

    def regroup(self, weight: Tensor, groups: int) -> Tensor:
        """A FRACTAL_Z input whose spec does not give its groups has those of the op."""
        old = weight.spec
        if old.groups not in (1, groups):
            raise ArgumentError(
                f"{weight.name} is packed for {old.groups} groups, but groups is {groups}"
            )
        if old.format == "FRACTAL_Z_C04" and groups > 1:
            raise ArgumentError(
                f"{weight.name} is FRACTAL_Z_C04, which has no groups; use FRACTAL_Z"
            )
        spec = TensorSpec(old.shape, old.dtype, old.format, groups=groups, c0=old.c0)
        if spec != old:
            self.tensors[weight.name] = spec
        return Tensor(weight.name, spec)
