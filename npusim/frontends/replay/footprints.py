"""What L2 sees of tensors that a kernel touches only in part: a KV cache, or experts' weights."""

from contextlib import suppress
from functools import lru_cache

from . import inference_attention, paging
from .launch import Launch, Stored
from .quantised import weight_shape
from .routing import busy_groups, is_grouped, routed_rows


@lru_cache(maxsize=4096)
def _is_among(kind: str, names: str) -> bool:
    return kind.lower().startswith(tuple(names.split()))


def touched(launch: Launch) -> Launch:
    """With such tensors cut to that part. Each keeps its place."""
    # Shapes that make no sense are reported when the kernel is rebuilt.
    with suppress(ValueError, IndexError, ZeroDivisionError, StopIteration):
        if _is_among(launch.type, paging.WRITES):
            return _cache_write(launch)
        if _is_among(launch.type, inference_attention.TYPES):
            return _attention(launch)
        if is_grouped(launch):
            return _grouped(launch)
    return launch


def _first(tensor: Stored, count: int) -> Stored:
    return tensor._replace(shape=(min(count, tensor.shape[0]), *tensor.shape[1:]))


def _cache_write(launch: Launch) -> Launch:
    rows = paging.new_rows(launch.inputs)
    largest = max(t.size for t in rows)
    inputs = tuple(_first(t, 0) if t.size > largest else t for t in launch.inputs)
    return launch._replace(inputs=inputs, outputs=tuple(rows))


def _attention(launch: Launch) -> Launch:
    q, k, v, *others = launch.inputs
    if pages := paging.pages_of(launch.inputs):
        k, v = (_first(pool, pages.sequences * pages.blocks) for pool in (k, v))
    return launch._replace(inputs=(q, k, v, *others))


def _grouped(launch: Launch) -> Launch:
    x, w, *others = launch.inputs
    groups, _, _ = weight_shape(w)
    rows = routed_rows(x.shape[0], groups, launch.routing)
    return launch._replace(inputs=(x, _first(w, busy_groups(rows, groups)), *others))
