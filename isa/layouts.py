"""Fractal layouts on the host, for users and tests. Programs convert with TransData instead."""

from collections.abc import Iterator
from math import prod

import numpy as np

from npusim.base.errors import ArgumentError

from .dtypes import Array, canonical, numpy_dtype
from .spec import ACTIVATION_FORMATS, N0, WEIGHT_FORMATS, TensorSpec, packing


def pack(array: Array, spec: TensorSpec) -> Array:
    """The array of shape `spec.shape` in the spec's storage layout and type, padded with zeros."""
    array = np.asarray(array)
    if array.shape != spec.shape:
        raise ArgumentError(f"the array has shape {array.shape}, but {spec} needs {spec.shape}")
    storage = np.zeros(spec.storage_shape, numpy_dtype(spec.dtype))
    for stored, logical in _matching_views(storage, np.ascontiguousarray(array), spec):
        stored[...] = logical
    return storage


def unpack(array: Array, spec: TensorSpec) -> Array:
    """The inverse of `pack`."""
    array = np.asarray(array)
    canonical(array.dtype, "the array's dtype")
    if spec.is_fractal and array.ndim and array.shape[-1] in (8, 16, 32):
        spec = TensorSpec(
            spec.shape, spec.dtype, spec.format, groups=spec.groups, c0=array.shape[-1]
        )
    if array.shape != spec.storage_shape:
        raise ArgumentError(
            f"the array has shape {array.shape}, but {spec} is stored as {spec.storage_shape}"
        )
    result = np.empty(spec.shape, array.dtype)
    for stored, logical in _matching_views(np.ascontiguousarray(array), result, spec):
        logical[...] = stored
    return result


def _matching_views(
    storage: Array, array: Array, spec: TensorSpec
) -> Iterator[tuple[Array, Array]]:
    """Pairs of views, of the storage and of the logical array, that hold the same elements."""
    c0 = spec.c0
    if not array.size:
        return
    if spec.format in ACTIVATION_FORMATS.values():
        channels_last, blocks = np.moveaxis(array, 1, -1), np.moveaxis(storage, -4, 0)
        for c1, block in enumerate(blocks):
            part = channels_last[..., c1 * c0 : (c1 + 1) * c0]
            yield block[..., : part.shape[-1]], part
    elif spec.format == "FRACTAL_NZ":
        rows = storage.reshape(*storage.shape[:-3], -1, c0)[..., : spec.shape[-2], :]
        for c1, block in enumerate(np.moveaxis(rows, -3, 0)):
            part = array[..., c1 * c0 : (c1 + 1) * c0]
            yield block[..., : part.shape[-1]], part
    elif spec.format == "FRACTAL_Z_C04":
        co, ci = spec.shape[:2]
        slots = storage.reshape(len(storage), -1, c0 // 4, 4)
        for tap in range(prod(spec.shape[2:])):
            k1, slot = divmod(tap, c0 // 4)
            yield slots[k1, :co, slot, :ci], array.reshape(co, ci, -1)[..., tap]
    elif spec.format in WEIGHT_FORMATS.values():
        yield from _weight_views(storage, array, spec)
    else:
        yield storage.reshape(-1), array.reshape(-1)


def _weight_views(storage: Array, array: Array, spec: TensorSpec) -> Iterator[tuple[Array, Array]]:
    e, blocks, c1, n1 = packing(spec)
    co, ci, taps = spec.shape[0] // spec.groups, spec.shape[1], prod(spec.shape[-2:])
    matrix = storage.reshape(blocks, -1, c1, taps, n1 * N0, spec.c0)
    weight = array.reshape(spec.groups, co, ci, -1, taps)
    for slot in range(e):
        part = weight[slot::e]
        for channel in range(ci):
            outer, inner = divmod(slot * ci + channel, spec.c0)
            stored = matrix[: len(part), :, outer, :, slot * co : (slot + 1) * co, inner]
            yield stored, np.moveaxis(part[:, :, channel], 1, -1)
