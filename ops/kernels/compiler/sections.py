"""Several kernels as the sections of one, such as the parts of a concatenation."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from npusim.isa.chip import vectors_per_cube
from npusim.isa.code import Code, Kernel, firsts_of
from npusim.isa.instructions import Barrier, SyncAll
from npusim.isa.plan import Plan
from npusim.isa.spec import round_up
from npusim.isa.stream import Item, prefixed

from ..lowering import Lowering


@contextmanager
def one_kernel(lowering: Lowering, name: str) -> Iterator[None]:
    """Join the kernels of that name which are launched inside. None may need another's result."""
    first = len(lowering.kernels)
    yield
    launched = lowering.kernels[first:]
    sections = [kernel for kernel in launched if kernel.name == name]
    if len(sections) > 1:
        lowering.kernels[first:] = [kernel for kernel in launched if kernel.name != name]
        code = _side_by_side(name, tuple(kernel.code for kernel in sections))
        lowering.launch_on(code, _tensors(sections))


def join_in_sequence(lowering: Lowering, first: int, main: int = 0, *, name: str = "") -> None:
    """Make the kernels from number `first` on one, with a barrier between the sections.

    Only section number `main` may use the cube. It gives the tiling, and by default the name.
    """
    sections, chip = lowering.kernels[first:], lowering.chip
    codes = tuple(kernel.code for kernel in sections)
    mixes = codes[main].unit != "vector" and "coupled" not in chip.features
    vectors = (codes[main].vectors or vectors_per_cube(chip)) if mixes else 0
    code = _in_sequence(name or codes[main].name, codes, main, vectors)
    if all(len(code.cores_of(unit)) <= getattr(chip, unit).cores for unit in ("cube", "vector")):
        del lowering.kernels[first:]
        lowering.launch_on(code, _tensors(sections))


def _tensors(sections: Sequence[Kernel]) -> dict[str, str]:
    return {
        _prefix(number) + local: name
        for number, kernel in enumerate(sections)
        for local, name in kernel.tensors.items()
    }


def _prefix(number: int) -> str:
    return f"s{number}."


@dataclass(frozen=True)
class SideBySide(Plan):
    """The sections' cores are dealt round the kernel's."""

    sections: tuple[Code, ...]

    @cached_property
    def work(self) -> list[list[tuple[int, int]]]:
        """For each core: the number of a section, and which of its cores."""
        cores, start = max(code.cores for code in self.sections), 0
        work: list[list[tuple[int, int]]] = [[] for _ in range(cores)]
        for number, code in enumerate(self.sections):
            for core in range(code.cores):
                work[(start + core) % cores].append((number, core))
            start += code.cores
        return work

    def items(self, core: int) -> list[Item]:
        items: list[Item] = []
        for number, own in self.work[core]:
            if items:  # the next section takes over UB and the flags
                items.append(Barrier())
            items += prefixed(self.sections[number].items(own), _prefix(number))
        return items

    def signatures(self) -> Sequence[Hashable]:
        firsts = [code.representatives for code in self.sections]
        return [tuple((n, firsts[n][own]) for n, own in mine) for mine in self.work]


def _side_by_side(name: str, codes: tuple[Code, ...]) -> Code:
    plan = SideBySide(codes)
    tiles = max(sum(codes[number].tiles for number, _ in mine) for mine in plan.work)
    return Code(name, "vector", len(plan.work), plan, tiling={"sections": len(codes)}, tiles=tiles)


@dataclass(frozen=True)
class InSequence(Plan):
    """With a sync_all between the sections. With `vectors`, a mix kernel with so many a group."""

    sections: tuple[Code, ...]
    vectors: int

    @cached_property
    def _seats(self) -> list[dict[int, int]]:
        """For each section, which of its cores each of the kernel's is."""
        return [{self._seat(c, core): core for core in range(c.cores)} for c in self.sections]

    def _seat(self, code: Code, core: int) -> int:
        vectors, size = self.vectors, 1 + self.vectors
        if not vectors or code.vectors:
            return core
        return core * size if code.unit == "cube" else core // vectors * size + 1 + core % vectors

    @property
    def cores(self) -> int:
        return round_up(max(map(max, self._seats)) + 1, 1 + self.vectors)

    def _joined(self, core: int, part: Callable[[Plan, int], Sequence[Item]]) -> list[Item]:
        items: list[Item] = []
        for number, (code, own) in enumerate(zip(self.sections, self._seats, strict=True)):
            items += [SyncAll()] * bool(number)
            if core in own:
                items += prefixed(part(code.plan, own[core]), _prefix(number))
            else:
                items += [SyncAll()] * code.barriers
        return items

    def items(self, core: int) -> list[Item]:
        return self._joined(core, lambda plan, own: plan.items(own))

    def sample(self, core: int) -> list[Item]:
        return self._joined(core, lambda plan, own: plan.sample(own))

    @property
    def is_sampled(self) -> bool:
        return any(code.plan.is_sampled for code in self.sections)

    @property
    def drifts(self) -> bool:
        return any(code.plan.drifts for code in self.sections)

    def transfers(self, core: int) -> list[Item]:
        return self._joined(core, lambda plan, own: plan.transfers(own))

    def signatures(self) -> Sequence[Hashable]:
        return self._signatures([code.representatives for code in self.sections])

    def sample_signatures(self) -> Sequence[Hashable]:
        return self._signatures([firsts_of(code.sample_groups) for code in self.sections])

    def _signatures(self, firsts: Sequence[Mapping[int, int]]) -> Sequence[Hashable]:
        pairs = list(zip(firsts, self._seats, strict=True))
        size, cores = 1 + self.vectors, range(self.cores)
        own = [tuple(first.get(seats.get(core, -1)) for first, seats in pairs) for core in cores]
        # A group waits for each other, so its cores are timed for another's only all together.
        groups = (tuple(own[core - core % size :][:size]) for core in cores)
        return [(core % size == 0, own[core], group) for core, group in enumerate(groups)]


def _in_sequence(name: str, codes: tuple[Code, ...], main: int, vectors: int) -> Code:
    plan, plain = InSequence(codes, vectors), not main and codes[0].unit == "vector"
    return Code(
        name,
        "mix" if vectors else codes[main].unit,
        plan.cores,
        plan,
        macs=codes[main].macs,
        tiling={**codes[main].tiling, **({"sections": len(codes)} if plain else {})},
        tiles=sum(code.tiles for code in codes),
        mmads=codes[main].mmads,
        syncs=True,
        barriers=len(codes) - 1 + sum(code.barriers for code in codes),
        vectors=vectors,
    )
