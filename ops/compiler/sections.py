"""Several vector kernels as the sections of one, such as the parts of a concatenation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache

from npusim.isa.code import Code, Kernel
from npusim.isa.instructions import Barrier, SyncAll
from npusim.isa.stream import Item, prefixed, unrolled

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
        code = _joined(name, tuple(kernel.code for kernel in sections), False)
        lowering.launch_on(code, _tensors(sections))


def join_in_turn(lowering: Lowering, first: int) -> None:
    """Make the kernels from number `first` on one, whose cores meet between the sections."""
    sections = lowering.kernels[first:]
    del lowering.kernels[first:]
    code = _joined(sections[0].name, tuple(kernel.code for kernel in sections), True)
    lowering.launch_on(code, _tensors(sections))


def _tensors(sections: Sequence[Kernel]) -> dict[str, str]:
    return {
        f"s{number}.{local}": name
        for number, kernel in enumerate(sections)
        for local, name in kernel.tensors.items()
    }


@lru_cache(maxsize=512)
def _joined(name: str, codes: tuple[Code, ...], meet: bool) -> Code:
    cores, start = max(code.cores for code in codes), 0
    work: list[list[tuple[int, int]]] = [[] for _ in range(cores)]  # (section, its core)
    for number, code in enumerate(codes):
        for core in range(code.cores):
            work[(start + core) % cores].append((number, core))
        start += 0 if meet else code.cores

    def looped(core: int) -> list[Item]:
        items: list[Item] = []
        own = dict(work[core])
        for number, code in enumerate(codes):
            if meet and number:
                items.append(SyncAll())
            elif items and number in own:  # the next section takes over UB and the flags
                items.append(Barrier())
            if number in own:
                items += prefixed((code.looped or code.stream)(own[number]), f"s{number}.")
        return items

    @cache
    def groups() -> list[list[int]]:
        kinds = [{c: group[0] for group in code.groups() for c in group} for code in codes]
        return like_cores(tuple((n, kinds[n][own]) for n, own in mine) for mine in work)

    return Code(
        name,
        "vector",
        cores,
        stream=lambda core: unrolled(looped(core)),
        groups=groups,
        tiling={**(codes[0].tiling if meet else {}), "sections": len(codes)},
        syncs=meet,
        tiles=max(sum(codes[number].tiles for number, _ in mine) for mine in work),
        looped=looped,
    )
