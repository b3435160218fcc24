"""Between a user's arrays and the tensors of a network's program."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError, shown, unknown
from npusim.isa.dtypes import Array, numpy_dtype
from npusim.isa.layouts import pack, unpack
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.network import Network, require_computable
from npusim.ops.kernels.tensor import Tensor


def checked(network: Network, values: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs and the state, in their specs' types. State that has no value starts as zeros."""
    require_computable(network)
    if missing := [name for name in network.inputs if name not in values]:
        more = f" and {len(missing) - 3} more" * (len(missing) > 3)
        raise ArgumentError(
            f"the values lack {', '.join(map(shown, missing[:3]))}{more}; give one for each of "
            "network.inputs, or none for the timing alone"
        )
    specs = network._job.wholes.inputs | network.state
    for name in values.keys() - specs.keys() - network._job.wholes.outputs.keys():
        if str(name).startswith("optimizer."):
            raise unknown("state", name, network.state)
    _require_whole_step(network, values)
    if network._anatomy.chunks and values.get("attention_mask") is not None:
        _refuse_padding(values["attention_mask"], trains=bool(network._anatomy.gradients))
    given = {**network._defaults, **values}
    return {
        name: _array(name, given[name], spec)
        if name in given
        else np.zeros(spec.shape, numpy_dtype(spec.dtype))
        for name, spec in specs.items()
    }


def _require_whole_step(network: Network, values: Mapping[str, Any]) -> None:
    """To give one micro-batch, as to `capture`, is a likely mistake."""
    recipe = network._recipe
    for name in network._anatomy.data if recipe.batches > 1 else ():
        shape, spec = getattr(values.get(name), "shape", None), network.inputs.get(name)
        if spec and shape is not None and tuple(shape) != spec.shape:
            raise ArgumentError(
                f"{shown(name)} has shape {tuple(shape)}, but must have {spec.shape}: all "
                f"{recipe.batches:,} micro-batches (accumulate x dp), joined along its first axis"
            )


def _refuse_padding(mask: Any, trains: bool) -> None:
    """Causal attention never sees the padding at a row's end, but inference reads the end."""
    seen = np.atleast_1d(np.asarray(mask.tolist() if hasattr(mask, "tolist") else mask) != 0)
    if (seen[..., 1:] > seen[..., :-1]).any() if trains else not seen.all():
        advice = "pad on the right, with labels of -100" if trains else "give rows without padding"
        raise ArgumentError(
            "attention_mask hides tokens that a language model from a config would attend to; "
            + advice
        )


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
    dtype = numpy_dtype(tensor.dtype)  # an int64 tensor's buffer may be that of its two words
    size = dtype.itemsize
    strides = [step * size for step in tensor.steps]
    flat = np.ascontiguousarray(buffer).reshape(-1).view(np.uint8)
    return np.ndarray(tensor.spec.shape, dtype, flat, tensor.offset * size, strides)
