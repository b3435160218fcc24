"""A paged KV cache: a pool of blocks, of which a kernel touches only a few."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from npusim.isa.spec import TensorSpec
from npusim.ops.kernels.compiler.expr import as_index
from npusim.ops.kernels.compiler.partition import Target, write
from npusim.ops.kernels.compiler.sections import one_kernel

from .launch import Stored
from .site import Rule, Site, by_name


class Pages(NamedTuple):
    sequences: int
    most: int  # blocks that a sequence can have

    @property
    def blocks(self) -> int:
        """The geometric mean of 1 and the most, which is off by the least factor at worst.

        A server sizes the table for the longest sequence that it allows, not for those it has.
        """
        return round(sqrt(self.most))


def pages_of(inputs: Sequence[Stored]) -> Pages | None:
    """From an attention's inputs. Its block table is the only int32 matrix among them."""
    for table in inputs[3:]:
        if table.dtype.endswith("INT32") and len(table.shape) == 2 and table.size:
            sequences, width = table.shape
            pool = inputs[1].shape[0] if inputs[1].shape else 0
            return Pages(sequences, max(min(width, pool // sequences), 1))
    return None


def new_rows(inputs: Sequence[Stored]) -> list[Stored]:
    """Of a cache write: the keys, and the values if it has them. The slots lie among them."""
    tokens = slots_of(inputs).size
    given = [t for t in inputs if t.is_recorded and len(t.shape) > 1]
    # The pools are the larger half.
    rows = sorted(given, key=lambda t: t.size)[: len(given) // 2]
    return [t for t in rows if t.size % tokens == 0]


def slots_of(inputs: Sequence[Stored]) -> Stored:
    return next(t for t in inputs if t.dtype.endswith(("INT32", "INT64")) and t.is_recorded)


def _write_cache(site: Site) -> None:
    slots, pool = slots_of(site.inputs), max(t.size for t in site.inputs)
    site.notes.append(f"{slots.size} tokens, in place")
    with one_kernel(site.lowering, site.launch.type):
        for rows in new_rows(site.inputs):
            width = rows.size // slots.size
            cache = site.lowering.new(TensorSpec((pool // width, width), rows.type))
            target = Target(cache, 0, as_index(site.x(slots, (slots.size, 1))))
            write(site.lowering, site.launch.type, site.x(rows, (slots.size, width)), target)


WRITES = "scatterpakvcache reshapeandcache"
RULES: dict[str, Rule] = by_name({WRITES: _write_cache})
