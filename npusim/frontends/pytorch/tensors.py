"""Between torch's tensors and our specs and arrays."""

from typing import Any

import numpy as np
import torch

from npusim.isa.dtypes import SIZES, Array, numpy_dtype
from npusim.isa.spec import TensorSpec


def spec_of(tensor: Any) -> TensorSpec:
    """Of a type that the chips lack, only the size is kept."""
    name = str(tensor.dtype).removeprefix("torch.")
    stand_in = {1: "uint8", 2: "int16", 4: "int32"}.get(tensor.itemsize, "int64")
    dtype = name if name in SIZES else "float32" if name == "float64" else stand_in
    if tensor.layout != torch.strided:  # its values, and a word of index for each
        return TensorSpec((_values_in(tensor) * (1 + max(4 // SIZES[dtype], 1)),), dtype)
    return TensorSpec(tuple(tensor.shape), dtype)


def _values_in(sparse: Any) -> int:
    return int(sparse._nnz()) if not sparse.is_mkldnn else int(sparse.numel())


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
