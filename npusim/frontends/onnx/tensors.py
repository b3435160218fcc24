"""ONNX's types and stored tensors, and what stands for a tensor that is no network's value."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import SIZES, Array
from npusim.ops.kernels.strides import Sizes

from .axes import UNNAMED, Dims

MOST_FOLDED = 2**22  # elements of a constant that is worked out
UNREADABLE = "cannot be read; put it beside the model, whole, as a file and not a link"


class Weight(NamedTuple):
    name: str
    shape: Sizes
    kind: int  # ONNX's number for its type


class Frozen(Weight):
    """A weight that a step does not train."""


class Absent(Weight):
    """A constant without its values."""


class Unknown(NamedTuple):
    """A tensor without a shape, which matters only if something that is timed needs it."""

    cause: str


def numpy_name(kind: int) -> str:
    if kind not in onnx.helper.get_all_tensor_dtypes():
        raise ArgumentError(f"the type {shown(kind)} is none of ONNX's")
    return str(onnx.helper.tensor_dtype_to_np_dtype(kind).name)


def is_float(kind: int) -> bool:
    return bool(kind) and "float" in numpy_name(kind)


def is_native(kind: int) -> bool:
    return numpy_name(kind) in SIZES


def type_name(kind: int) -> str:
    """Of a type that the chips lack, the one that holds its values."""
    name = numpy_name(kind)
    if name in SIZES:
        return name
    if name in ("int2", "int4", "uint2", "uint4"):
        return name[:-1] + "8"
    return "float32" if "float" in name else "int64" if name in ("uint32", "uint64") else "int32"


def dims_of(value: Any) -> Dims | None:
    if not value.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or UNNAMED
        for dim in value.tensor_type.shape.dim
    ]


class Stored(NamedTuple):
    """An initializer, dense or sparse, or the value of a Constant node."""

    name: str
    proto: Any
    is_node: bool = False
    fill: Array | None = None  # the one value of a ConstantOfShape

    @property
    def shape(self) -> Sizes:
        return tuple(self.proto.dims)

    @property
    def kind(self) -> int:
        return int(getattr(self.proto, "values", self.proto).data_type)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.proto, onnx.SparseTensorProto)

    def values(self, folder: Path) -> Array | None:
        """None if they are external data that cannot be read."""
        if self.fill is not None:
            return np.broadcast_to(self.fill, self.shape)
        sparse = self.is_sparse
        parts = (self.proto.values, self.proto.indices) if sparse else (self.proto,)
        try:
            # Reading external data moves it into the tensor, so a copy takes it.
            arrays = [onnx.numpy_helper.to_array(_own(part), str(folder)) for part in parts]
            return self._dense(*arrays) if sparse else arrays[0]
        except (OSError, ValueError, IndexError, onnx.checker.ValidationError) as error:
            if any(map(onnx.external_data_helper.uses_external_data, parts)):
                return None
            raise ArgumentError(
                f"the tensor {shown(self.name)} is malformed: {shown(str(error))}"
            ) from None

    def _dense(self, values: Array, indices: Array) -> Array:
        if prod(self.shape) * values.itemsize > limits.ONNX_FILE_BYTES:
            raise ValueError(f"dense, its shape {self.shape} is past the limit for a file")
        dense = np.zeros(self.shape, values.dtype)
        if indices.ndim > 1:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), self.shape))
        dense.reshape(-1)[indices] = values
        return dense


def _own(tensor: Any) -> Any:
    external = onnx.external_data_helper.uses_external_data(tensor)
    return onnx.TensorProto.FromString(tensor.SerializeToString()) if external else tensor


def initializers(graph: Any) -> list[Stored]:
    dense = [Stored(tensor.name, tensor) for tensor in graph.initializer]
    return dense + [Stored(tensor.values.name, tensor) for tensor in graph.sparse_initializer]


def constant_of(node: Any) -> Stored | None:
    """What a Constant node holds, if that is numbers."""
    for attribute in node.attribute if node.op_type == "Constant" and node.output else ():
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name.startswith(("value_float", "value_int")):
            dtype = np.float32 if "float" in attribute.name else np.int64
            value = onnx.numpy_helper.from_array(np.array(value, dtype))
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return Stored(node.output[0], value, is_node=True)
    return None


def filled(node: Any, shape: Sequence[int]) -> Stored:
    """What a ConstantOfShape node gives."""
    given = (onnx.numpy_helper.to_array(a.t) for a in node.attribute if a.name == "value")
    fill = next(given, np.zeros(1, np.float32)).reshape(())
    proto = onnx.TensorProto(dims=shape, data_type=onnx.helper.np_dtype_to_tensor_dtype(fill.dtype))
    return Stored(node.output[0], proto, is_node=True, fill=fill)
