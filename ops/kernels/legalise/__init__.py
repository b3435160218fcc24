"""The one pass that holds every generator's instructions to the limits of the chip.

It cuts an instruction that has too many loops, and rewrites one that the chip lacks into those
that it has. Some rewrites need scratch, which a generator leaves free at the top of UB.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.instructions import MNEMONICS, Instruction, Vcmp, Vselect
from npusim.isa.instructions.vector import VectorInstruction
from npusim.isa.limits import lacking, widest_transpose
from npusim.isa.spec import BLOCK
from npusim.isa.stream import NESTS, Item

from . import lanes, transfers, vectors
from .cutting import Scratch, cut

_RULES = transfers.RULES | vectors.RULES | lanes.RULES
# The rest, such as flags and the cube's, are the same on every chip.
_LIMITED = frozenset(
    kind
    for name, kind in MNEMONICS.items()
    if name in _RULES or issubclass(kind, VectorInstruction)
).union(NESTS)
_UB_SHARE = 16  # scratch takes this part of UB
_LEAST_SCRATCH, _MOST_SCRATCH = 256, 16 * 1024


def scratch_bytes(chip: Chip) -> int:
    return min(max(chip.ub.size // _UB_SHARE // BLOCK * BLOCK, _LEAST_SCRATCH), _MOST_SCRATCH)


def needs_scratch(chip: Chip, op: str, dtype: str) -> bool:
    """For a generator's `op` on `dtype`. That of a "select" is the type that it compares."""
    if op == "reduce" and dtype not in FLOATS:
        return True
    if op in ("select", "abs") and dtype not in FLOATS:
        return not chip.has("vector_integers")
    if op == "transpose":
        return SIZES[dtype] > widest_transpose(chip)
    return op in ("maxs", "mins", "shr", "spread", "reduce") and not chip.has("full_vector")


def legalised(items: Sequence[Any], chip: Chip, scratch: int = 0) -> list[Any]:
    return Legaliser(chip, scratch)(items)


class Legaliser:
    """`scratch` bytes at the top of UB are free."""

    def __init__(self, chip: Chip, scratch: int) -> None:
        top = chip.ub.size // BLOCK * BLOCK
        self._chip, self._scratch = chip, Scratch(top - scratch, top)
        self._done: dict[Any, list[Instruction]] = {}  # a stream uses the same objects again

    def __call__(self, items: Sequence[Any]) -> list[Any]:
        found: list[Item] = []
        start = 0
        for place in [at for at, item in enumerate(items) if type(item) in _LIMITED]:
            if place < start:  # a select that went with its comparison
                continue
            found += items[start:place]
            item, start = items[place], place + 1
            if type(item) in NESTS:
                found.append(item._replace(body=tuple(self(item.body))))
                continue
            together: Any = (item,)
            if type(item) is Vcmp and start < len(items) and type(items[start]) is Vselect:
                together, start = (item, items[start]), start + 1
            if together not in self._done:
                self._done[together] = self._legal(together, self._scratch)
            found += self._done[together]
        found += items[start:]
        return found

    def _legal(self, together: Sequence[Any], scratch: Scratch) -> list[Instruction]:
        chip, x = self._chip, together[0]
        if len(together) == 2:
            return self._all(vectors.choice(x, together[1], chip, scratch), scratch)
        if not lacking(x, chip) or x.mnemonic not in _RULES:
            return cut(x)
        scratch = scratch.rest()
        return self._all(_RULES[x.mnemonic](x, chip, scratch), scratch)

    def _all(self, made: Iterable[Any], scratch: Scratch) -> list[Instruction]:
        """What a rule makes may need rules too, which take the scratch that it has left."""
        return [part for x in made for part in self._legal((x,), scratch)]
