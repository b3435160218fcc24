"""The time: kernels one after another, with L2 carried from each to the next."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from npusim.base import limits
from npusim.base.caches import cached
from npusim.base.errors import ArgumentError
from npusim.isa.chip import Chip
from npusim.isa.code import Code, Kernel, Listing, lifetimes
from npusim.isa.links import Transfer, transfer_of
from npusim.isa.sections import Section
from npusim.isa.spec import TensorSpec
from npusim.traces.kernel import Events, KernelResult, launched_as

from .l2 import L2, Misses, Traffic
from .launch import KernelRun, KernelWork, Tensors, started_cold
from .transfers import time_transfer, transfer_events

_CROWDED = 0.02  # of the time
_MOST_WHOLE_TILES = 12_000  # which take a few seconds to compile and time
_MOST_DRIFTING_TILES = 3000  # of a core; over more, a sample was within 0.3%, as drift evens out
_KEPT: ContextVar[dict[Hashable, KernelRun] | None] = ContextVar("kept runs", default=None)


class _Timed(NamedTuple):
    traffic: list[Traffic]
    # By the misses and `exact`: with the kernel's code in L2, and without.
    results: dict[tuple[Misses, bool], tuple[KernelResult, KernelResult]]
    # Launches that repeat each other share one, on any stage, so a view records them once.
    replays: dict[Hashable, Callable[[Code], Events]]


@cached(1)
def _timings(chip: Chip) -> WeakKeyDictionary[Code, dict[Tensors, _Timed]]:
    """Equal code shares its times, for as long as anything holds it."""
    return WeakKeyDictionary()


@contextmanager
def keeping_runs() -> Iterator[None]:
    """For a run that will be traced: it records its instructions, and need not be timed again."""
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


def require_steps(program: Listing, whole: bool = True) -> None:
    """Without `whole`, a kernel that is timed by a sample may be of any length."""
    for code in (k.code for k in program.kernels if whole or not k.code.plan.is_sampled):
        for what, count, most in (
            ("tiles", code.tiles, limits.TILES_PER_CORE),
            ("mmads", code.mmads, limits.MMADS_PER_CORE),
        ):
            if count > most:
                raise ArgumentError(
                    f"{code.name} would take {count:,} {what} on a core; the limit is {most:,}. "
                    "Use a smaller batch, larger buffers or another route"
                )


def time_program(
    program: Listing, chip: Chip, warm: bool, kernel_done: Callable[[], None], exact: bool = False
) -> list[KernelResult]:
    """Each kernel once, in order."""
    return list(time_passes(program, chip, warm, kernel_done, exact)[0].values())


def time_passes(
    program: Listing,
    chip: Chip,
    warm: bool,
    kernel_done: Callable[[], None],
    exact: bool,
    micro_batches: int = 1,
) -> tuple[dict[int, KernelResult], dict[int, KernelResult]]:
    """By their places: the kernels of the first micro-batch, and with its L2, of all later ones."""
    l2 = L2(chip.l2.size)
    if warm:  # an allocator hands out recently used memory, so the outputs' lines are there too
        names = (name for name in (*program.input_names, *program.output_names) if name)
        l2.preload({name: program.tensors[name].nbytes for name in names})
    timer, lives = Timer(chip, exact), list(lifetimes(program))

    def timed(runs: Callable[[Section], bool]) -> dict[int, KernelResult]:
        results = {}
        for place, (kernel, _, dead) in enumerate(lives):
            if runs(kernel.section):
                results[place] = timer.time(kernel, program.tensors, l2)
                for name in dead:
                    l2.drop(name)
                kernel_done()
        return results

    if micro_batches == 1:
        return timed(lambda section: True), {}
    first = timed(lambda section: section.repeats or section.name == "before")
    return first, timed(lambda section: section.name != "before")


class Timer:
    """Times kernels on a chip. One that misses L2 as it did before is not timed again."""

    def __init__(self, chip: Chip, exact: bool = False) -> None:
        self.chip, self.exact = chip, exact
        self._work = lru_cache(maxsize=64)(partial(KernelWork, chip, whole=exact))

    def traffic(self, kernel: Kernel, specs: Mapping[str, TensorSpec]) -> dict[str, Traffic]:
        """By the program's names for the tensors."""
        names, tensors = _tensors(kernel, specs)
        return dict(zip(names, self._known(kernel.code, tensors).traffic, strict=True))

    def binary(self, kernel: Kernel, specs: Mapping[str, TensorSpec]) -> Hashable:
        return _binary(kernel, self.traffic(kernel, specs).values())

    def _known(self, code: Code, tensors: Tensors) -> _Timed:
        known = _timings(self.chip).setdefault(code, {})
        if tensors not in known:
            known[tensors] = _Timed(self._work(code, tensors).traffic, {}, {})
        return known[tensors]

    def time(self, kernel: Kernel, specs: Mapping[str, TensorSpec], l2: L2) -> KernelResult:
        if transfer := transfer_of(kernel):
            return self._transfer(kernel, transfer, l2)
        code, (names, tensors) = kernel.code, _tensors(kernel, specs)
        traffic, results, replays = self._known(code, tensors)
        cold = not l2.fetch(_binary(kernel, traffic))
        misses = l2.serve(dict(zip(names, traffic, strict=True)))
        if (misses, self.exact) not in results:
            warm = self._run(code, tensors, misses).summary()
            results[misses, self.exact] = warm, started_cold(warm, self.chip, code)
        result = results[misses, self.exact][cold]
        replay = partial(_events, self.chip, tensors, misses, result.launch_cycles, result.cycles)
        events = replays.setdefault((misses, self.exact, cold, kernel.route), replay)
        return launched_as(result, kernel, events)

    def _transfer(self, kernel: Kernel, transfer: Transfer, l2: L2) -> KernelResult:
        """What it writes goes to the HBM, past L2."""
        for local, name in kernel.tensors.items():
            if local.startswith("dst"):
                l2.drop(name)
        result = time_transfer(self.chip, transfer)
        return launched_as(result, kernel, _transfer_replay(self.chip, transfer))

    def _run(self, code: Code, tensors: Tensors, misses: Misses) -> KernelRun:
        work, kept = self._work(code, tensors), _KEPT.get()
        run = KernelRun(work, misses, self.exact, record=kept is not None and work.whole)
        if not self.exact and _is_better_whole(code, run):
            run = KernelRun(_whole_work(self.chip, code, tensors), misses, False)
        if kept is not None and run.work.whole:
            kept[self.chip, code, tensors, misses] = run
        return run


@cached(1024)
def _transfer_replay(chip: Chip, transfer: Transfer) -> Callable[[Code], Events]:
    return partial(transfer_events, time_transfer(chip, transfer))


@cached(2)
def _whole_work(chip: Chip, code: Code, tensors: Tensors) -> KernelWork:
    """Attention and its gradient are each timed with several states of L2."""
    return KernelWork(chip, code, tensors, whole=True)


def _binary(kernel: Kernel, traffic: Iterable[Traffic]) -> Hashable:
    """Equal for launches that run the same code, in a program that was saved and loaded too."""
    return kernel.name, kernel.cores, *sorted(use.size for use in traffic if use.touched)


def _is_better_whole(code: Code, run: KernelRun) -> bool:
    """Where cores crowd the memory, how they drift apart counts, which a sample misses."""
    if not code.plan.drifts or run.memory.crowded < _CROWDED * run.memory.now:
        return False
    return _kinds(code) > 1 and code.tiles <= _MOST_DRIFTING_TILES and not _is_long(code)


def _kinds(code: Code) -> int:
    """Of its cores, or of a mix kernel's groups."""
    return sum(code.group_of(group[0])[0] == group[0] for group in code.groups)


def _is_long(code: Code) -> bool:
    return code.plan.is_sampled and _kinds(code) * code.tiles > _MOST_WHOLE_TILES


def cycles_alone(
    chip: Chip, kernels: Sequence[Kernel], tensors: Mapping[str, TensorSpec], warm: Sequence[str]
) -> int:
    """For lowering, to choose between ways of doing the same work."""
    used = {name: tensors[name] for kernel in kernels for name in kernel.tensors.values()}
    listing = Listing(chip, used, tuple(name for name in warm if name in used), (), tuple(kernels))
    require_steps(listing, whole=False)
    return sum(result.cycles for result in time_program(listing, chip, True, lambda: None))


def _tensors(kernel: Kernel, specs: Mapping[str, TensorSpec]) -> tuple[list[str], Tensors]:
    aliases = defaultdict(list)
    for local, name in kernel.tensors.items():
        aliases[name].append(local)
    return list(aliases), tuple((tuple(own), specs[name].nbytes) for name, own in aliases.items())


def _events(
    chip: Chip,
    tensors: Tensors,
    misses: Misses,
    launch: int,
    cycles: int,
    code: Code,
    whole: bool = False,
) -> Events:
    """Unless its run was kept, a trace times the kernel, or its sample, again."""
    run = (_KEPT.get() or {}).get((chip, code, tensors, misses))
    if not run or not run.is_recorded:
        work = run.work if run else KernelWork(chip, code, tensors, whole or not _is_long(code))
        run = KernelRun(work, misses, exact=True, record=True)
    return run.events(launch, cycles)
