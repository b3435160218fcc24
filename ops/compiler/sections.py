"""Several kernels as the sections of one, such as the parts of a concatenation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache

from npusim.isa.chip import vectors_per_cube
from npusim.isa.code import Code, Kernel
from npusim.isa.instructions import Barrier, SyncAll
from npusim.isa.spec import round_up
from npusim.isa.stream import Item, Repeat, prefixed

from ..loops import like_cores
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


def join_in_turn(lowering: Lowering, first: int, main: int = 0) -> None:
    """Make the kernels from number `first` on one, whose cores meet between the sections.

    Only section number `main` may use the cube. It gives the kernel its name and its tiling.
    """
    sections, chip = lowering.kernels[first:], lowering.chip
    codes = tuple(kernel.code for kernel in sections)
    mixes = codes[main].unit != "vector" and "coupled" not in chip.features
    vectors = (codes[main].vectors or vectors_per_cube(chip)) if mixes else 0
    code = _in_turn(codes, main, vectors)
    if all(len(code.cores_of(unit)) <= getattr(chip, unit).cores for unit in ("cube", "vector")):
        del lowering.kernels[first:]
        lowering.launch_on(code, _tensors(sections))


def _tensors(sections: Sequence[Kernel]) -> dict[str, str]:
    return {
        f"s{number}.{local}": name
        for number, kernel in enumerate(sections)
        for local, name in kernel.tensors.items()
    }


def _items(code: Code, core: int, number: int) -> list[Item]:
    return prefixed(code.items(core), f"s{number}.")


def only_meets(times: int) -> list[Item]:
    """The stream of a core that has no work while the others meet so many times."""
    return [Repeat((SyncAll(),), times, {})] if times else []


@lru_cache(maxsize=512)
def _side_by_side(name: str, codes: tuple[Code, ...]) -> Code:
    cores, start = max(code.cores for code in codes), 0
    work: list[list[tuple[int, int]]] = [[] for _ in range(cores)]  # (section, its core)
    for number, code in enumerate(codes):
        for core in range(code.cores):
            work[(start + core) % cores].append((number, core))
        start += code.cores

    def items_of(core: int) -> list[Item]:
        items: list[Item] = []
        for number, own in work[core]:
            if items:  # the next section takes over UB and the flags
                items.append(Barrier())
            items += _items(codes[number], own, number)
        return items

    @cache
    def groups() -> list[list[int]]:
        kinds = list(map(Code.first_alike, codes))
        return like_cores(tuple((n, kinds[n][own]) for n, own in mine) for mine in work)

    return Code(
        name,
        "vector",
        cores,
        items_of,
        groups,
        tiling={"sections": len(codes)},
        tiles=max(sum(codes[number].tiles for number, _ in mine) for mine in work),
    )


@lru_cache(maxsize=128)
def _in_turn(codes: tuple[Code, ...], main: int, vectors: int) -> Code:
    """With `vectors`, a mix kernel that has so many in a group."""
    size, plain = 1 + vectors, not main and codes[0].unit == "vector"

    def seat(code: Code, core: int) -> int:
        if not vectors or code.vectors:
            return core
        return core * size if code.unit == "cube" else core // vectors * size + 1 + core % vectors

    seats = [{seat(code, core): core for core in range(code.cores)} for code in codes]
    cores = round_up(max(map(max, seats)) + 1, size)

    def items_of(core: int) -> list[Item]:
        items: list[Item] = []
        for number, (code, own) in enumerate(zip(codes, seats, strict=True)):
            items += [SyncAll()] * bool(number)
            items += _items(code, own[core], number) if core in own else only_meets(code.meetings)
        return items

    @cache
    def groups() -> list[list[int]]:
        kinds = list(zip(map(Code.first_alike, codes), seats, strict=True))
        return like_cores(
            (core % size == 0, *(kind[own[core]] if core in own else None for kind, own in kinds))
            for core in range(cores)
        )

    return Code(
        codes[main].name,
        "mix" if vectors else codes[main].unit,
        cores,
        items_of,
        groups,
        macs=codes[main].macs,
        tiling={**codes[main].tiling, **({"sections": len(codes)} if plain else {})},
        tiles=sum(code.tiles for code in codes),
        mmads=codes[main].mmads,
        syncs=True,
        meetings=len(codes) - 1 + sum(code.meetings for code in codes),
        vectors=vectors,
    )
