"""The one pass that holds every generator's instructions to the limits of the chip.

It cuts an instruction that has too many loops, and rewrites one that the chip lacks into those
that it has. Some rewrites need scratch, which a generator leaves free at the top of UB.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS, SIZES
from npusim.isa.instructions import MNEMONICS, Instruction, Vcmp, Vselect
from npusim.isa.instructions.vector import VectorInstruction
from npusim.isa.limits import lacking, widest_transpose
from npusim.isa.operands import shape_of, values_of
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
_MOST_KEPT = 30_000  # instructions, of some 300 bytes each
_UB_SHARE = 16  # scratch takes this part of UB
_LEAST_SCRATCH, _MOST_SCRATCH = 256, 16 * 1024


def scratch_bytes(chip: Chip) -> int:
    return min(max(chip.ub.size // _UB_SHARE // BLOCK * BLOCK, _LEAST_SCRATCH), _MOST_SCRATCH)


def needs_scratch(chip: Chip, op: str, dtype: str) -> bool:
    """For a generator's `op` on `dtype`. That of a "select" is the type that it compares."""
    if op == "product" or op == "reduce" and dtype not in FLOATS:
        return True
    if op in ("select", "abs") and dtype not in FLOATS:
        return not chip.has("vector_integers")
    if op == "transpose":
        return SIZES[dtype] > widest_transpose(chip)
    return op in ("maxs", "mins", "shr", "spread", "reduce") and not chip.has("full_vector")


def legalised(items: Sequence[Any], chip: Chip, scratch: int = 0) -> list[Any]:
    """`scratch` bytes at the top of UB are free."""
    return legaliser(chip, scratch)(items)


def legaliser(chip: Chip, scratch: int) -> Callable[[Sequence[Any]], list[Any]]:
    """For the parts of one stream."""
    return partial(_shared(chip, scratch), done={})


@cached(4)
def _shared(chip: Chip, scratch: int) -> "_Legaliser":
    return _Legaliser(chip, scratch)


class _Legaliser:
    """Tiles repeat their instructions, so it remembers what it has made of each."""

    def __init__(self, chip: Chip, scratch: int) -> None:
        top = chip.ub.size // BLOCK * BLOCK
        self._chip, self._scratch = chip, Scratch(top - scratch, top)
        self._legal_shapes: set[Hashable] = set()
        self._rewritten: dict[Hashable, list[Instruction]] = {}
        self._kept = 0  # instructions among those

    def __call__(self, items: Sequence[Any], done: dict[Any, list[Instruction]]) -> list[Any]:
        """`done` has what has become of each instruction object, as a stream uses them again."""
        found: list[Item] = []
        start = 0
        for place in [at for at, item in enumerate(items) if type(item) in _LIMITED]:
            item, stop = items[place], place + 1
            if place < start:  # a select that went with its comparison
                continue
            if type(item) in NESTS:
                made = [item._replace(body=tuple(self(item.body, done)))]
            elif type(item) is Vcmp and stop < len(items) and type(items[stop]) is Vselect:
                together, stop = (item, items[stop]), stop + 1
                made = done.get(together) or done.setdefault(together, self._of(*together))
            elif (made := done.get(item) or done.setdefault(item, self._of(item)))[0] is item:
                continue
            found += items[start:place]
            found += made
            start = stop
        found += items[start:]
        return found

    def _of(self, *together: Any) -> list[Any]:
        x = together[0]
        shape = shape_of(x.mnemonic)(x)
        if shape in self._legal_shapes and len(together) == 1:
            return [x]
        if self._kept + len(self._legal_shapes) > _MOST_KEPT:
            self._legal_shapes, self._rewritten, self._kept = set(), {}, 0
        # The text of a value tells -0.0 from 0.0.
        key = *(values_of(y.mnemonic)(y) for y in together), repr(getattr(x, "value", 0))
        made = self._rewritten.get(key) or self._legal(together, self._scratch)
        if len(together) == 1 and made[0] is x:
            self._legal_shapes.add(shape)
        elif not x.reaches_gm and key not in self._rewritten:  # a loop changes its transfers
            self._rewritten[key] = made
            self._kept += len(made)
        return made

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
