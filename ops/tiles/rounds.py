"""A large tile kernel as rounds of a smaller one, so that it costs no more to compile and to time.

The cores meet before each round. From there on, one round is like the next to the cycle.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from npusim.isa.instructions import SyncAll
from npusim.isa.stream import Item, Repeat, Steps

from ..compiler.sections import only_meets
from ..loops import like_cores
from ..tensor import Tensor
from .compiling import Compiled
from .tracing import SUMS


class Rounds(NamedTuple):
    """Like rounds. `tensors` are those of the first, by their names in the code."""

    tensors: Mapping[str, Tensor]
    # From the innermost: its turns, and the elements by which each tensor moves on.
    loops: Sequence[tuple[int, Mapping[str, int]]] = ()

    @property
    def turns(self) -> int:
        return prod(turns for turns, _ in self.loops)

    def looped(self, items: Sequence[Item]) -> list[Item]:
        body: list[Item] = [SyncAll(), *items]
        for turns, steps in self.loops:
            body = [Repeat(tuple(body), turns, self._bytes(steps))]
        return body

    def _bytes(self, steps: Mapping[str, int]) -> Steps:
        moved = {}
        for name, elements in steps.items():
            tensor = self.tensors[name]
            moved[tensor.name] = elements * tensor.spec.itemsize
            moved[tensor.name + SUMS] = elements * 4
        return moved


def in_rounds(parts: Sequence[tuple[Rounds, Compiled]]) -> Compiled:
    """Each with the kernel of one of its rounds. The first gives the name and the tiling."""
    codes = [(rounds, compiled.code) for rounds, compiled in parts]
    cores = max(code.cores for _, code in codes)

    def items_of(core: int) -> list[Item]:
        items: list[Item] = []
        for rounds, code in codes:
            items += (
                rounds.looped(code.items(core)) if core < code.cores else only_meets(rounds.turns)
            )
        return items

    def origins(core: int) -> list[str]:
        lines: list[str] = []
        for rounds, code in codes:
            own = code.origins(core) if code.origins and core < code.cores else ()
            lines += ["between rounds", *own] * rounds.turns
        return lines

    first = parts[0][1]
    kinds = [code.first_alike() for _, code in codes]
    groups = like_cores(tuple(kind.get(core) for kind in kinds) for core in range(cores))
    code = replace(
        first.code,
        cores=cores,
        items=items_of,
        groups=groups.copy,
        origins=origins,
        macs=sum(rounds.turns * (code.macs or 0) for rounds, code in codes),
        tiles=sum(rounds.turns * code.tiles for rounds, code in codes),
        mmads=sum(rounds.turns * code.mmads for rounds, code in codes),
        syncs=True,
        meetings=sum(rounds.turns for rounds, _ in codes),
    )
    workspaces: dict[str, int] = {}
    for _, compiled in parts:
        for name, nbytes in compiled.workspaces.items():
            workspaces[name] = max(workspaces.get(name, 0), nbytes)
    indices = max(compiled.indices for _, compiled in parts)
    return Compiled(code, workspaces, indices, first.summed)
