"""`debug`: one core's instructions as they execute, with their times and what they wrote."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.base.files import PathLike
from npusim.isa.chip import Chip, buffer_size
from npusim.isa.disassembler import instruction_text
from npusim.isa.dtypes import SIZES, Array, canonical, numpy_dtype
from npusim.isa.instructions import Seat
from npusim.isa.instructions.base import buffers_of
from npusim.isa.memory import BUFFERS
from npusim.isa.program import Program
from npusim.machine.stepping import Executed, Stepper
from npusim.network_runs import programs_alone, values_in, with_values
from npusim.ops.graph.network import Network, choices_for
from npusim.ops.operators.op import Op
from npusim.program_runs import Options, arrays_for, read_options, require_runnable, verify_inputs
from npusim.running import chip_for, lower_problem, problem_of
from npusim.traces.player import Playback, save_player

Stage = tuple[Program, Sequence[Array] | None]


@dataclass(frozen=True, eq=False)
class Stop:
    """An instruction that has just executed. Its cycles count from the kernel's launch."""

    mnemonic: str
    text: str
    pipe: str
    start: int
    end: int
    origin: str | None = field(repr=False)  # the line of source that it comes from
    wrote: Array | None = field(repr=False)
    _memory: Callable[[object], Array] = field(repr=False)

    def read(self, memory: str, offset: int, count: int, dtype: Any) -> Array:
        """`count` elements from byte `offset` of a buffer or a tensor, as at this stop."""
        raw, dtype = self._memory(memory), canonical(dtype)
        start = whole("offset", offset, 0, raw.size)
        stop = start + whole("count", count, 0, (raw.size - start) // SIZES[dtype]) * SIZES[dtype]
        return raw[start:stop].copy().view(numpy_dtype(dtype))


class Stops(Iterator[Stop]):
    def __init__(self, start: Callable[[], Stepper], core: int) -> None:
        self._start, self._core = start, core
        self._stops = self._each()

    def __next__(self) -> Stop:
        return next(self._stops)

    def _each(self) -> Iterator[Stop]:
        stepper, core = self._start(), self._core
        times, stream = stepper.times(core), stepper.code.stream(core)
        origins = stepper.code.origins(core)
        for step in stepper.steps([core]):
            x, place = stream[step.place], step.place
            yield Stop(
                mnemonic=x.mnemonic,
                text=instruction_text(x, stepper.kernel.tensors),
                pipe=x.pipe,
                start=int(times.start[place]),
                end=int(times.end[place]),
                origin=origins[place] if origins else None,
                wrote=step.tile.values if step.tile else None,
                _memory=partial(_memory, stepper, step),
            )

    def save(self, path: PathLike, first: int = 0) -> str:
        """Write a page that plays the kernel, from instruction `first` on. Says what it shows."""
        stepper = self._start()
        group = stepper.code.group_of(self._core)
        # Of a mix kernel, the cube core is shown together with one of its vector cores.
        cores = [group[0], max(self._core, group[1])] if len(group) > 1 else [self._core]
        playback = Playback(
            stepper.result,
            stepper.chip,
            times={core: stepper.times(core) for core in cores},
            tiles=((step.core, step.place, step.tile) for step in stepper.steps(cores)),
        )
        return save_player(playback, path, whole("first", first))


def _memory(stepper: Stepper, step: Executed, name: object) -> Array:
    code, chip = stepper.code, stepper.chip
    buffers = buffers_of(chip, Seat(code.unit_of(step.core), code.vectors))
    if isinstance(name, str) and name in stepper.gm:
        return step.moment.memory(stepper.gm[name])
    if isinstance(name, str) and name.lower() in BUFFERS and name.lower() not in buffers:
        raise ArgumentError(
            f"core {step.core} is a {code.unit_of(step.core)} core, which has no {name.lower()}; "
            f"it has {', '.join(buffers)}"
        )
    if not isinstance(name, str) or name.lower() not in buffers:
        raise unknown("memory", name, [*buffers, *dict.fromkeys(stepper.kernel.tensors.values())])
    return step.moment.memory(step.memories.spaces[name.lower()])[: buffer_size(chip, name.lower())]


def debug(
    workload: Op | Program | Network,
    *inputs: Any,
    kernel: int | str = 0,
    core: int = 0,
    chip: PathLike | Chip | None = None,
    l2: str = "cold",
    route: object = None,
    tiling: object = None,
    check: bool | None = None,
    exact: bool = False,
) -> Stops:
    """A `Stop` for each instruction of one core of one kernel, in the order of its stream.

    It takes what `run` takes, with arrays. `kernel` is a place in `result.kernels`, or a name.
    """
    options, target = read_options(l2, check, exact), chip_for(workload, chip, route, tiling)
    stages = _stages(workload, inputs, target, options, route, tiling)
    (program, arrays), number = _find(list(stages), kernel)
    if arrays is None:
        raise ArgumentError("debug shows values, so it needs arrays for the inputs, not specs")
    require_runnable(program, target, options, numbers=True)
    if not program.kernels[number].cores:
        name = program.kernels[number].name
        raise ArgumentError(
            f"kernel is {shown(kernel)}, but {name} runs on the links, not on a core"
        )
    core = whole("core", core, 0, program.kernels[number].cores - 1)
    arrays = [array.copy() for array in arrays]  # they are read only when the first stop is taken
    return Stops(partial(Stepper, program, target, arrays, number, options.warm, exact), core)


def _stages(
    workload: Any,
    inputs: Sequence[Any],
    chip: Chip,
    options: Options,
    route: object,
    tiling: object,
) -> Iterator[Stage]:
    """The programs that run one after another, each with its inputs."""
    if isinstance(workload, Program):
        yield workload, arrays_for(workload, inputs)
    elif isinstance(workload, Op):
        l2 = "warm" if options.warm else "cold"
        problem = problem_of(workload, inputs, chip, route, tiling, l2, options.exact)
        program = lower_problem(problem)
        arrays = arrays_for(program, [value for value in inputs if value is not None])
        if arrays is not None:
            verify_inputs(workload, problem.specs, inputs)
        yield program, arrays
    elif workload._edges:
        choices = choices_for(workload, route, tiling)
        if workload._recipe.chips > 1:
            raise ArgumentError(
                f"debug follows one chip, but the network has {workload._recipe.chips:,}; leave "
                "parallel out"
            )
        ranks = with_values(workload, values_in(inputs) or {}, chip, choices)
        choices.require_followed(ranks.lowered[0].program.kernels)
        yield ranks.lowered[0].program, ranks.inputs[0]
    else:
        choices = choices_for(workload, route, tiling)
        yield from programs_alone(workload, values_in(inputs) or {}, chip, options, choices)


def _find(stages: Sequence[Stage], kernel: object) -> tuple[Stage, int]:
    """The stage that has the kernel, and its number there."""
    places = [(stage, n) for stage in stages for n in range(len(stage[0].kernels))]
    names = [stage[0].kernels[n].name for stage, n in places]
    if not places:
        raise ArgumentError(f"kernel is {shown(kernel)}, but nothing here launches a kernel")
    if isinstance(kernel, str):
        if kernel not in names:
            raise unknown("kernel", kernel, dict.fromkeys(names))
        return places[names.index(kernel)]
    return places[whole("kernel", kernel, -len(places), len(places) - 1)]
