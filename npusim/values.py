"""Between a user's arrays and the tensors of a network's program."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import Array, numpy_dtype
from npusim.isa.layouts import pack, unpack
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.network import Network, require_computable
from npusim.ops.tensor import Tensor


def checked(network: Network, values: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs and the optimiser's state, which starts as zeros, in their specs' types."""
    require_computable(network)
    if missing := [name for name in network.inputs if name not in values]:
        more = f" and {len(missing) - 3} more" * (len(missing) > 3)
        raise ArgumentError(
            f"the values lack {', '.join(map(shown, missing[:3]))}{more}; give one for each of "
            "network.inputs, or none for the timing alone"
        )
    return {
        name: _array(name, values[name], spec)
        if name in values
        else np.zeros(spec.shape, numpy_dtype(spec.dtype))
        for name, spec in (network.inputs | network.state).items()
    }


def _array(name: str, value: Any, spec: TensorSpec) -> Array:
    if hasattr(value, "detach"):  # a torch tensor; NumPy lacks some of its floats
        if value.is_meta:
            raise ArgumentError(f"{shown(name)} is on the meta device, and so has no values")
        value = value.detach().cpu().resolve_neg()
        value = (
            value.float() if value.is_floating_point() and value.itemsize < 4 else value
        ).numpy()
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic | int | float) else None
    if array is None or array.dtype.kind not in "fiubV" or array.dtype.names:
        raise ArgumentError(f"{shown(name)} is {shown(value)}, but must be an array or a tensor")
    if array.shape != spec.shape:
        raise ArgumentError(f"{shown(name)} has shape {array.shape}, but must have {spec.shape}")
    with np.errstate(all="ignore"):
        converted = array.astype(numpy_dtype(spec.dtype), copy=False)
        back = converted.astype(array.dtype, copy=False)
        if converted is not array and not ((back == array) | (array != array)).all():
            raise ArgumentError(
                f"{shown(name)} is {array.dtype.name}, with values that {spec.dtype} cannot hold "
                f"exactly; convert it to {spec.dtype}"
            )
    if spec.dtype == "int64" and (converted != converted.astype(np.int32)).any():
        warnings.warn(
            f"{shown(name)} has values past int32, in which the vector unit computes: "
            "arithmetic on them wraps",
            stacklevel=2,
        )
    return converted


def stored(array: Array, tensor: Tensor) -> Array:
    """The buffer of a tensor that has these values."""
    if tensor.spec.is_fractal:
        return pack(array, tensor.spec)
    if tensor.strides is None:
        return array
    buffer = np.empty(array.shape, array.dtype)
    _view(buffer, tensor)[...] = array
    return buffer


def fetched(buffer: Array, tensor: Tensor) -> Array:
    """The inverse of `stored`."""
    if tensor.spec.is_fractal:
        return unpack(buffer, tensor.spec)
    view = _view(buffer, tensor)
    return view if view.flags.c_contiguous and view.flags.writeable else view.copy()


def _view(buffer: Array, tensor: Tensor) -> Array:
    size = buffer.itemsize
    strides = [step * size for step in tensor.steps]
    flat = buffer.reshape(-1).view(np.uint8)
    return np.ndarray(tensor.spec.shape, buffer.dtype, flat, tensor.offset * size, strides)
