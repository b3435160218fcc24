"""Between torch's tensors and our specs and arrays."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch._subclasses.functional_tensor import disable_functional_mode

from npusim.isa.dtypes import SIZES, Array, numpy_dtype
from npusim.isa.spec import TensorSpec


def spec_of(tensor: Any) -> TensorSpec:
    """Of a type that the chips lack, only the size is kept."""
    name = str(tensor.dtype).removeprefix("torch.")
    stand_in = {1: "uint8", 2: "int16", 4: "int32"}.get(tensor.itemsize, "int64")
    dtype = name if name in SIZES else "float32" if name == "float64" else stand_in
    if tensor.layout != torch.strided:  # its values, and a word of index for each
        return TensorSpec((values_in(tensor) * (1 + max(4 // SIZES[dtype], 1)),), dtype)
    return TensorSpec(tuple(tensor.shape), dtype)


def local_of(tensor: Any) -> Any:
    """Of a DTensor, this rank's shard. Any other tensor is whole."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def is_sharded(thing: object) -> bool:
    """Whether it is a DTensor. There is none before its module, which is slow to load, is there."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(thing, module.DTensor)


def sharded_like(like: Any, local: Any) -> Any:
    """If `like` is a DTensor, one with its placements and this shard."""
    return type(like)(local, like._spec, requires_grad=False) if is_sharded(like) else local


def values_in(tensor: Any) -> int:
    """How many it stores."""
    if not is_sparse(tensor) or tensor.is_mkldnn:
        return int(tensor.numel())
    return int((tensor._values() if tensor.is_sparse else tensor.detach().values()).numel())


def is_dense(tensor: Any) -> bool:
    """Whether its elements lie without gaps or repeats, in any order of the axes."""
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return bool(tensor.permute(by_stride).is_contiguous())


def is_sparse(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(tensor.layout != torch.strided)


def stored_like(tensor: Any) -> Any:
    """For a sparse tensor, a dense one without values that has its bytes."""
    if not is_sparse(tensor):
        return tensor
    return torch.empty(spec_of(tensor).shape, dtype=tensor.dtype, device="meta")


def is_foreign(tensor: Any) -> bool:
    name = str(tensor.dtype).removeprefix("torch.")
    return name not in (*SIZES, "float64") or tensor.layout != torch.strided


def array_of(tensor: Any) -> Array:
    dtype, plain = spec_of(tensor).dtype, tensor.detach().cpu().resolve_neg()
    values = plain.float() if plain.is_floating_point() else plain
    return np.array(values.numpy(), numpy_dtype(dtype), order="C")


def tensor_of(array: Array) -> Any:
    bits = np.array(array, order="C").view(f"i{array.itemsize}")  # NumPy lacks some of the floats
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


@contextmanager
def outside() -> Iterator[None]:
    """Where real tensors can be looked at."""
    with torch._C.DisableTorchFunction(), disable_functional_mode(), unset_fake_temporarily():
        yield
