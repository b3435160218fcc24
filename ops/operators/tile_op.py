"""TileOp: an op whose kernel is written in tiles. docs/kernels.md teaches it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from itertools import groupby, product
from math import inf, prod
from typing import Any, ClassVar

from npusim.base.caches import cached
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.memory import ALIGNMENT
from npusim.isa.spec import TensorSpec

from ..kernels import library
from ..kernels.compiler.partition import Target, read, write
from ..kernels.compiler.sections import join_in_sequence
from ..kernels.loops import DoesNotFit
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from ..kernels.tiles.compiling import Compiled, Compiler, team_sizes
from ..kernels.tiles.estimate import Estimate
from ..kernels.tiles.plan import Source, Teams
from ..kernels.tiles.tracing import SUMS, TileCore
from .checks import CheckInt32
from .op import Check, Op, input_names, output_names

Tensors = Mapping[str, Tensor | None]
Sizes = dict[str, int]
_TIMED = 4  # of the sizes with the best estimates, under tiling="tuned"
_KEPT = 24


@dataclass(frozen=True)
class TileOp(Op):
    """`kernel(core, *inputs, *outputs, **sizes)` says what one core does, in tiles.

    `tunable` names the sizes, each with the values that it may take. Those that are estimated
    to be fastest are used, unless `tiling` gives others.
    """

    inputs: ClassVar[tuple[str, ...]] = ("x",)
    outputs: ClassVar[tuple[str, ...]] = ("y",)
    tunable: ClassVar[Mapping[str, Sequence[int]]] = {}
    _checks_stores: ClassVar[bool] = True  # that they write each element once
    # An input whose values decide the tiles. The op holds those that it is timed for.
    _steered_by: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls):
            raise ArgumentError(
                f"{cls.__name__} has an __init__; make its arguments the fields of a "
                "@dataclass(frozen=True)"
            )
        for side in ("inputs", "optional", "outputs"):
            names = getattr(cls, side)
            if not isinstance(names, tuple | list) or not all(isinstance(n, str) for n in names):
                raise ArgumentError(
                    f"{side} of {cls.__name__} is {shown(names)}, but must be a tuple of names, "
                    'such as ("x",)'
                )
        names = [*cls.inputs, *cls.optional]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ArgumentError(
                f"{cls.__name__} names the input {twice[0]} twice; `optional` has further inputs, "
                "which follow those in `inputs`"
            )

    def kernel(self, core: TileCore, *tensors: Any, **sizes: Any) -> None:
        raise ArgumentError(f"{type(self).__name__} has no `kernel`; give it one")

    def infer(self, *specs: Any) -> Sequence[TensorSpec | None]:
        """By default, each output is like the first input."""
        return [TensorSpec(specs[0].shape, specs[0].dtype)] * len(self.outputs)

    def requires(self, *specs: Any) -> Mapping[int, Check]:
        wide = (place for place, spec in enumerate(specs) if spec and spec.dtype == "int64")
        return dict.fromkeys(wide, CheckInt32())

    def read_tiling(self, tiling: object) -> Sizes:
        keys = (*self.tunable, "cores")
        if not isinstance(tiling, Mapping):
            raise ArgumentError(
                f'tiling is {shown(tiling)}, but must be "tuned" or a dict with {", ".join(keys)}'
            )
        for key in tiling:
            if key not in keys:
                raise unknown("tiling key", key, keys)
        return {key: whole(f"tiling {key}", value, 1) for key, value in tiling.items()}

    def _useful(self, macs: int, *tensors: Any) -> int:
        """Of all the kernel's MACs."""
        return macs

    def _suits(self, sizes: Sizes, *tensors: Any) -> bool:
        """Whether these sizes are worth an estimate."""
        return True

    def _name(self, *tensors: Any) -> str:
        """The kernel's."""
        return self.label

    def _steered(self, values: Sequence[int]) -> "TileOp":
        raise NotImplementedError

    def _compiled_for(
        self, values: Sequence[int], timed: Source, teams: Teams
    ) -> tuple[Code, Mapping[str, int]]:
        """For other values of `_steered_by`: with the same sizes, if its tiles then still fit."""
        op, lowering = self._steered(values), Lowering(teams.chip)
        source, lowering.sizes = timed._replace(op=op), dict(timed.sizes) | {"cores": teams.count}
        try:
            found = op._best(lowering, source, {})
        except DoesNotFit:
            lowering.sizes = {"cores": teams.count}
            found = op._best(lowering, source, {})
        return found.code, found.workspaces

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor | None]:
        names = (
            *input_names(self, len(tensors)),
            *self.optional[len(tensors) - len(self.inputs) :],
        )
        given = [t and library.channels_first(lowering, t) for t in tensors]
        given = [t and t.view(t.shape) for t in given] + [None] * (len(names) - len(given))
        specs = self.infer(*(t and t.spec for t in given[: len(tensors)]))
        if not isinstance(specs, Sequence) or not all(s is None or _is_plain(s) for s in specs):
            raise ArgumentError(
                f"infer of {self.label} gives {shown(specs)}, but must give a list with a plain "
                "TensorSpec for each output"
            )
        self._require_signature((*names, *output_names(self, len(specs))))
        results = [lowering.new(TensorSpec(s.shape, s.dtype)) if s else None for s in specs]
        outputs = dict(zip(output_names(self, len(results)), results, strict=True))
        self._launch(lowering, dict(zip(names, given, strict=True)), outputs)
        return results

    def _require_signature(self, tensors: Sequence[str]) -> None:
        try:
            signature(self.kernel).bind("core", *tensors, **self.tunable)
        except TypeError:
            wanted = ", ".join(("self", "core", *tensors, *self.tunable))
            raise ArgumentError(
                f"the kernel of {self.label} must take ({wanted}): its inputs, an output for each "
                "spec that `infer` gives, and its tunable sizes"
            ) from None

    def _launch(self, lowering: Lowering, inputs: Tensors, outputs: Tensors) -> None:
        if all(tensor is None or tensor.is_empty for tensor in outputs.values()):
            return
        if twice := set(inputs) & set(outputs):
            raise ArgumentError(f"{self.label} has an input and an output named {twice.pop()}")
        tensors = {name: t for name, t in {**inputs, **outputs}.items() if t}
        local = {name: tensor._replace(name=_local(name)) for name, tensor in tensors.items()}
        key = self, tuple(local.items()), tuple(lowering.sizes.items()), lowering.tuned
        compiled = lowering.compiled if self._checks_stores else _ours(lowering.chip)
        if key not in compiled:
            given = tuple(
                (local[n], n in outputs) if n in local else None for n in (*inputs, *outputs)
            )
            source = Source(self, given, ())
            best = self._best(lowering, source, tensors)
            code = replace(best.code, macs=self._useful(best.code.macs or 0, *source.slices))
            if compiled is not lowering.compiled and len(compiled) >= _KEPT:
                compiled.pop(next(iter(compiled)), None)
            compiled[key] = best._replace(code=code)
        self._start(lowering, compiled[key], tensors)

    def _start(self, lowering: Lowering, compiled: Compiled, tensors: Mapping[str, Tensor]) -> None:
        """What is added to or scattered is zeroed before, and sums rounded after, in one launch."""
        first, casts, zeroed = len(lowering.kernels), [], compiled.summed | compiled.scattered
        given = {_local(name): tensor for name, tensor in tensors.items()}
        for name in sorted(zeroed):
            output = given[name]
            flat = total = Tensor(output.name, TensorSpec((prod(output.shape),), output.dtype))
            if name in compiled.summed and output.dtype != "float32":
                total = given[name + SUMS] = lowering.new(TensorSpec(flat.shape, "float32"))
                casts.append((read(total).to(output.dtype), Target(flat)))
                del given[name]
            library.write_constant(lowering, self.label, total)
        for name, nbytes in compiled.workspaces.items():
            given[name] = lowering.new(TensorSpec((nbytes,), "uint8"))
        lowering.launch(compiled.code, **given)
        for cast, target in casts:
            write(lowering, self.label, cast, target)
        if zeroed:
            join_in_sequence(lowering, first, len(zeroed))

    def _choices(self, asked: Sizes) -> Iterator[list[Sizes]]:
        """The sizes that give equally large tiles, from the largest down."""
        for name, values in self.tunable.items():
            if not isinstance(values, Sequence) or not values or name == "cores":
                raise ArgumentError(
                    f"tunable has {name}: {shown(values)}, but takes a tuple of sizes for each "
                    'name but "cores"'
                )
        choices = ([asked[name]] if name in asked else own for name, own in self.tunable.items())
        for _, same in groupby(sorted(product(*choices), key=prod, reverse=True), prod):
            yield [dict(zip(self.tunable, sizes, strict=True)) for sizes in same]

    def _best(self, lowering: Lowering, source: Source, tensors: Mapping[str, Tensor]) -> Compiled:
        made: list[Compiled] = []
        for vectors in team_sizes(lowering.chip):
            if not made or made[0].code.unit == "mix":
                made += self._likeliest(lowering, source, vectors)
        return lowering.fastest(made, lambda trial, compiled: self._start(trial, compiled, tensors))

    def _likeliest(self, lowering: Lowering, source: Source, vectors: int) -> list[Compiled]:
        """Tiles shrink for as long as that is estimated to help."""
        cores, refusals = lowering.sizes.get("cores"), []
        fitting: list[tuple[Estimate, Compiler]] = []
        for equally_large in self._choices(lowering.sizes):
            before = min((estimate.cycles for estimate, _ in fitting), default=inf)
            first = len(fitting)
            for sizes in equally_large:
                if not self._suits(sizes, *source.slices) and not lowering.sizes.keys() & sizes:
                    continue
                try:
                    sized = source._replace(sizes=tuple(sizes.items()))
                    compiler = Compiler(sized, lowering.chip, cores, vectors)
                    fitting.append((compiler.estimate(), compiler))
                except DoesNotFit as error:
                    refusals.append(error)
            if min((estimate.cycles for estimate, _ in fitting[first:]), default=0) > before:
                break
        made, name = list[Compiled](), self._name(*source.slices)
        for estimate, compiler in sorted(fitting, key=lambda fit: fit[0]):
            if len(made) < (_TIMED if lowering.tuned else 1):
                teams = compiler.teams.count if cores else estimate.teams
                try:
                    made.append(compiler.compile(name, teams, self._checks_stores))
                except DoesNotFit as error:  # later tiles may need more than the first
                    refusals.append(error)
        if not made:
            raise refusals[-1]
        return made


@cached(1)
def _ours(chip: Chip) -> dict[Hashable, Compiled]:
    """The last few, for a pipeline's stages and a plan's splits. A user may edit a kernel."""
    return {}


def _local(name: str) -> str:
    """A tensor's name in the code, which must not be that of a buffer."""
    return f"{name}_" if name in ALIGNMENT else name


def _is_plain(spec: object) -> bool:
    return isinstance(spec, TensorSpec) and not spec.is_fractal
