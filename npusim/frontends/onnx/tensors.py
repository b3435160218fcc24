"""What each tensor that an ONNX graph starts from is: data, a weight or a constant."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from npusim.isa.dtypes import SIZES
from npusim.ops.strides import Sizes

from .axes import UNNAMED, Dims

MOST_FOLDED = 2**22  # elements of a constant that is read or worked out
_MASKED = 1000  # a mask adds minus this or more
_WEIGHT_PLACES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (1, 2)),
    **dict.fromkeys(("MatMul", "PRelu", "RMSNormalization"), (1,)),
    **{f"{kind}Normalization": (1, 2) for kind in ("Layer", "Instance", "Group")},
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    "BatchNormalization": (1, 2, 3, 4),
    "Gather": (0,),
}
_SETTINGS = ("Resize", "Upsample", "Clip", "Pad", "Dropout")  # whose later inputs are not learnt
_NAMED_WEIGHT = re.compile(r".*\b(weight|bias|running_mean|running_var)|onnx::(Conv|MatMul)_\d+")
_FOLDED_BY_EXPORTER = re.compile(r"[a-z_]+_\d+|onnx::(Where|Add|Expand)_\d+|/.*_output_\d+")


class Weight(NamedTuple):
    name: str
    shape: Sizes
    kind: int  # ONNX's number for its type


class Unknown(NamedTuple):
    """A tensor without a shape, which matters only if something that is timed needs it."""

    cause: str


def type_name(kind: int) -> str:
    """Of a type that the chips lack, the nearest."""
    name = onnx.helper.tensor_dtype_to_np_dtype(kind).name
    return name if name in SIZES else "float32" if "float" in name else "int32"


def dims_of(value: Any) -> Dims | None:
    if not value.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or UNNAMED
        for dim in value.tensor_type.shape.dim
    ]


def nodes_within(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_within(attribute.g)


class Source:
    def __init__(self, model: Any, folder: Path) -> None:
        self.graph, self._folder = model.graph, folder
        self.opsets = {
            "" if entry.domain == "ai.onnx" else entry.domain: entry.version
            for entry in model.opset_import
        }
        self.declared = {v.name: v.type for v in (*self.graph.value_info, *self.graph.output)}
        self.frozen: dict[str, None] = {}  # float initializers that are taken for constants
        self._users = defaultdict(list)
        for node in nodes_within(self.graph):
            for place, name in enumerate(node.input):
                self._users[name].append((node, place))
        self._initializers = stored = {tensor.name: tensor for tensor in self.graph.initializer}
        gathered = (node.input[0] for node in self.graph.node if node.op_type == "Gather")
        self._tables = [stored[name] for name in gathered if name in stored]
        inputs = [value for value in self.graph.input if value.name not in stored]
        self.weights = [value for value in inputs[1:] if self._is_weight_input(value)]
        names = {value.name for value in self.weights}
        self.data = [value for value in inputs if value.name not in names]
        self.declared_inputs = {value.name: dims_of(value.type) for value in self.data}
        for name, dims in list(self.declared_inputs.items()):
            is_open = dims is None or any(isinstance(size, str) for size in dims[1:])
            if is_open and not self.is_read(name):
                del self.declared_inputs[name]  # nothing reads it, so it needs no size
        kinds = [value.type.tensor_type.elem_type for value in inputs]
        kinds += [tensor.data_type for tensor in self.graph.initializer]
        self.float = next((type_name(k) for k in kinds if k and "float" in type_name(k)), "float32")

    def is_read(self, name: str) -> bool:
        ends = (value.name for value in self.graph.output)
        return bool(name) and (bool(self._users[name]) or name in ends)

    def _as_weight(self, name: str, depth: int = 0) -> list[bool]:
        """For each use, whether it is one in a weight's place."""
        uses = []
        for node, place in self._users[name]:
            if node.op_type in ("Identity", "Transpose", "Cast") and node.output and depth < 4:
                uses += self._as_weight(node.output[0], depth + 1)
            else:
                uses.append(place in _WEIGHT_PLACES.get(node.op_type, ()))
        return uses

    def _is_weight_input(self, value: Any) -> bool:
        """An export without parameters has its weights as inputs."""
        dims, kind = dims_of(value.type), value.type.tensor_type.elem_type
        if not dims or any(isinstance(n, str) for n in dims) or "float" not in type_name(kind):
            return False
        batched = len(dims) > 2 and any(n.op_type == "MatMul" for n, _ in self._users[value.name])
        uses = self._as_weight(value.name)
        return bool(_NAMED_WEIGHT.fullmatch(value.name) or uses and all(uses) and not batched)

    def stored(self, tensor: Any, learnt: bool = True) -> Any:
        """An initializer as a weight, or else as its values."""
        shape, uses = tuple(tensor.dims), self._users[tensor.name]
        weight, size = Weight(tensor.name, shape, tensor.data_type), prod(shape)
        if learnt and "float" in type_name(tensor.data_type) and size:
            if any(self._as_weight(tensor.name)) or size > MOST_FOLDED:
                return weight
            if size > 1 and not all(node.op_type in _SETTINGS and place for node, place in uses):
                if not _FOLDED_BY_EXPORTER.fullmatch(tensor.name) or self._is_bias(tensor):
                    return weight
                self.frozen[tensor.name] = None
        values = self._values(tensor) if size <= MOST_FOLDED else None
        return Absent(*weight) if values is None else values

    def _values(self, tensor: Any) -> Any:
        try:
            return onnx.numpy_helper.to_array(tensor, str(self._folder))
        except (OSError, ValueError, onnx.checker.ValidationError):
            return None  # its external data is not there, which is said if the values are needed

    def _is_bias(self, tensor: Any) -> bool:
        """Or a scale: a vector that is added or multiplied, and has no mask's huge values."""
        applied = all(node.op_type in ("Add", "Mul") for node, _ in self._users[tensor.name])
        if not applied or max(tensor.dims) < prod(tensor.dims):
            return False
        values = self._values(tensor)
        return values is None or float(abs(values).max()) < _MASKED

    def tied_to(self, weight: Weight) -> Weight | None:
        """The embedding table that a weight is a transposed copy of, as exporters leave a head."""
        tensors = self._initializers
        for table in self._tables if weight.name in tensors else ():
            if tuple(table.dims) == weight.shape[::-1] and table.name != weight.name:
                own, other = self._values(tensors[weight.name]), self._values(table)
                if (
                    own is not None
                    and other is not None
                    and own.any()
                    and np.array_equal(own.T, other)
                ):
                    return Weight(table.name, tuple(table.dims), table.data_type)
        return None


class Absent(Weight):
    """A constant without its values."""
