"""The attention kernels of inference, whose heads, layout and lengths are not recorded."""

from math import gcd
from typing import NamedTuple

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.isa.spec import TensorSpec, ceil_div
from npusim.ops.kernels.tensor import Tensor
from npusim.ops.operators.attention import MOST_HEAD_SIZE

from .attention import is_causal
from .paging import Pages, pages_of
from .site import Rule, Site, by_name

_USUAL_SIZE = 128  # of a head, where the heads lie side by side in one axis
_MOST_HEADS = 128
_FEW_QUERIES = 8  # for which causality hides too few keys to save any work


class Heads(NamedTuple):
    batch: int
    number: int
    length: int
    size: int
    is_outer: bool = False  # whether the heads' axis is before the sequence's

    def tensor(self, site: Site, dtype: str) -> Tensor:
        """As [batch, heads, length, size]."""
        order = (0, 1, 2, 3) if self.is_outer else (0, 2, 1, 3)
        return site.lowering.new(TensorSpec([self[a] for a in order], dtype)).permuted(order)


def _attention(site: Site) -> None:
    query, key, value = site.inputs[:3]
    if key.type != query.type:
        raise ArgumentError(
            f"its queries are {query.type} and its keys {key.type}, but must be of one type"
        )
    pages = pages_of(site.inputs)
    q, k = _paged(site, pages) if pages else _unpaged(site)
    v = k._replace(size=k.size * value.size // key.size)
    masks = (t for t in site.inputs[3:5] if t.dtype.endswith(("BOOL", "INT8")) and t.shape[1:])
    causal = q.length > _FEW_QUERIES and any(map(is_causal, masks))
    site.notes.append(f"{q.number} heads of {q.size} on {k.number} KV heads" + ", causal" * causal)
    past = max(k.length - q.length, 0) * causal
    op = ops.Attention(causal, cube_math_type=site.math_type, past=past)
    op._lower(site.lowering, *(own.tensor(site, query.type) for own in (q, k, v)))


def _of_four_axes(shape: tuple[int, ...], is_outer: bool) -> Heads:
    batch, first, second, size = shape
    count, length = (first, second) if is_outer else (second, first)
    return Heads(batch, count, length, size, is_outer)


def _side_by_side(shape: tuple[int, ...], size: int) -> Heads:
    batch, length, width = shape
    return Heads(batch, width // size, length, size)


def _packed(shape: tuple[int, ...], sequences: int) -> Heads:
    tokens, count, size = shape
    sequences = min(sequences, tokens)
    return Heads(sequences, count, max(round(tokens / sequences), 1), size)


def _unpaged(site: Site) -> tuple[Heads, Heads]:
    """From BNSD, BSND, BSH or TND. Every key is read."""
    q, k = (t.shape for t in site.inputs[:2])
    if len(q) == 4:
        # Of the two axes that could be the heads, it is the one where there are fewer keys.
        axis = min((a for a in (1, 2) if q[a] % k[a] == 0), key=lambda a: k[a])
        return _of_four_axes(q, axis == 1), _of_four_axes(k, axis == 1)
    ends = [t.size for t in site.inputs[3:7] if t.dtype.endswith("INT64") and t.is_recorded]
    if ends and q[2] == k[2] <= MOST_HEAD_SIZE and q[1] % k[1] == 0:
        site.notes.append(f"{ends[0]} packed sequences, taken as equal")
        queries = _packed(q, ends[0])
        return queries, _packed(k, queries.batch)
    size = gcd(q[2], k[2], _USUAL_SIZE)
    return _side_by_side(q, size), _side_by_side(k, size)


def _paged(site: Site, pages: Pages) -> tuple[Heads, Heads]:
    """A sequence's blocks are timed as if they were adjacent."""
    shape, pool = (t.shape for t in site.inputs[:2])
    if len(pool) == 5:  # in fractals: [blocks, heads, size / 16, keys, 16]
        pool = *pool[:2], pool[3], pool[2] * pool[4]
    is_packed = len(shape) == 3 and shape[1] > 1 and shape[2] <= MOST_HEAD_SIZE
    if len(pool) == 4:
        k = _of_four_axes(pool, pool[1] <= pool[2])
    else:
        has_size = is_packed or len(shape) == 4
        k = _side_by_side(pool, shape[-1] if has_size else gcd(shape[2], pool[2], _USUAL_SIZE))
    if len(shape) == 4:
        q = _of_four_axes(shape, 1 < shape[1] <= _MOST_HEADS and shape[1] % k.number == 0)
    else:
        q = _packed(shape, pages.sequences) if is_packed else _side_by_side(shape, k.size)
    keys = max(pages.blocks, ceil_div(q.length, k.length)) * k.length
    site.notes.append(
        f"lengths are not recorded: {q.batch} sequences taken to have {keys:,} keys each, of at "
        f"most {max(pages.most * k.length, keys):,}"
    )
    return q, k._replace(batch=q.batch, length=keys)


TYPES = "fusedinferattentionscore increflashattention promptflashattention"
RULES: dict[str, Rule] = by_name({TYPES: _attention})
