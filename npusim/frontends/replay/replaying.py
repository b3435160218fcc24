"""Simulating each known kernel of a profile, beside its measured time."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from npusim.base.errors import Error
from npusim.base.files import PathLike
from npusim.isa.chip import Chip
from npusim.machine.timing import Timer
from npusim.progress import progress

from .footprints import touched
from .history import Warmth, with_warmth
from .launch import AI_CORE, DSA, Launch
from .profile import Part, read_profiles
from .rebuilding import unit_of
from .results import Replay, Simulated
from .simulating import Rebuilder, timed

_WINDOW = 40_000  # rows that are simulated at a time, so that memory does not grow with the file
_MARGIN = 2_000  # rows on each side of those, which only tell what L2 holds
_REMEMBERED = 2**16  # times, each of a kernel in one state of L2

Task = tuple[str, Part, Launch]  # with its file


class _Model:
    """One chip, which times a kernel only once for each state of L2."""

    def __init__(self, chip: Chip, all_cores: Collection[str], exact: bool) -> None:
        self.chip = chip
        self._rebuilder, self._timer = Rebuilder(chip, all_cores), Timer(chip, exact)
        self._remembered = lru_cache(_REMEMBERED)(self._simulate)

    def simulate(self, launch: Launch, warmth: Warmth) -> Simulated | str:
        """Or why it cannot be."""
        return self._remembered(Launch(0, "", launch.type, 0, *launch[4:]), warmth)

    def _simulate(self, launch: Launch, warmth: Warmth) -> Simulated | str:
        try:
            rebuilt = self._rebuilder.of(launch)
            kernels = timed(launch, rebuilt, warmth, self._timer)
        except Error as error:
            return str(error)
        return Simulated(
            type=launch.type,
            engine=launch.engine,
            unit=unit_of(launch.type),
            inputs=", ".join("x".join(map(str, t.shape)) for t in launch.inputs if t.shape),
            l2=_state(launch, warmth),
            time_us=sum(kernel.time_us for kernel in kernels),
            inferred=rebuilt.inferred,
        )


def replay(
    paths: PathLike | Sequence[PathLike],
    chip: Chip,
    all_cores: Collection[str] = (),
    exact: bool = False,
    profiled: Chip | None = None,
    each_kernel: bool = True,
) -> Replay:
    """A kernel gets the cores that it had in the profile, unless its unit is in `all_cores`.

    If `chip` is a changed one, `profiled` is the one that was measured. Without `each_kernel`,
    only totals are kept.
    """
    result = Replay(chip, profiled is not None, each_kernel)
    # Both chips get their cores by the same rule, so that their ratio is the change's alone.
    models = [_Model(own, all_cores, exact) for own in (chip, profiled) if own is not None]
    tasks = read_profiles([paths] if isinstance(paths, str | os.PathLike) else paths)
    for window, own in _windows(tasks):
        states = [_with_warmth(window, model.chip) for model in models]
        with progress("replay", len(own)) as advance:
            for place in own:
                _, part, launch = window[place]
                if launch.engine in (AI_CORE, DSA):
                    pairs = zip(models, states, strict=True)
                    _add(result, window[place], [m.simulate(*state[place]) for m, state in pairs])
                else:
                    result.add_unsimulated(part, launch)
                advance()
    return result


def _add(result: Replay, task: Task, outcomes: Sequence[Simulated | str]) -> None:
    (file, part, launch), ours, profiled = task, outcomes[0], outcomes[-1]
    if isinstance(ours, str):
        result.add_unsimulated(part, launch, ours)
    elif isinstance(profiled, str):
        result.add_unsimulated(part, launch, f"on the profiled chip, {profiled}")
    else:
        ratio = ours.time_us / profiled.time_us if profiled.time_us else 1.0
        result.add(file, part, launch, ours, launch.time_us * ratio)


def _windows(tasks: Iterator[Task]) -> Iterator[tuple[list[Task], range]]:
    """Overlapping runs of tasks, each with the places of those that are its own."""
    window, start = list(islice(tasks, _WINDOW + _MARGIN)), 0
    while following := list(islice(tasks, _WINDOW)):
        yield window, range(start, len(window) - _MARGIN)
        window, start = window[-2 * _MARGIN :] + following, _MARGIN
    yield window, range(start, len(window))


def _with_warmth(tasks: Sequence[Task], chip: Chip) -> list[tuple[Launch, Warmth]]:
    """In the tasks' order, though each part has an L2 of its own."""
    launches = defaultdict(list)
    for _, part, launch in tasks:
        launches[part].append(launch)
    states = {part: iter(with_warmth(own, chip)) for part, own in launches.items()}
    return [next(states[part]) for _, part, _ in tasks]


def _state(launch: Launch, warmth: Warmth) -> str:
    """Warm if most of the inputs' bytes are in L2."""
    pairs = zip(touched(launch).inputs, warmth.held, strict=True)
    return "warm" if sum(tensor.nbytes * (share - 0.5) for tensor, share in pairs) >= 0 else "cold"
