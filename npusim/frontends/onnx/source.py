"""An ONNX model before it is walked: its inputs, its weights and its float type."""

from pathlib import Path
from typing import Any

from npusim.base.errors import ArgumentError, shown

from .flow import RECURRENT, Flow
from .tensors import dims_of, initializers, is_float, type_name
from .weights import Weights

# Ops whose result has its batch where this input has.
_KEEPING_AXES = {
    **dict.fromkeys(("Identity", "Cast", "Dropout", "Slice", "Split"), (0,)),
    "Gather": (1,),
}


class Source:
    """`data` are the inputs that are not weights, and `batch_axes` where each has its batch."""

    def __init__(self, model: Any, folder: Path) -> None:
        self.graph, self.folder = model.graph, folder
        self.opsets = {
            "" if entry.domain == "ai.onnx" else entry.domain: entry.version
            for entry in model.opset_import
        }
        self.declared = {v.name: v.type for v in (*self.graph.value_info, *self.graph.output)}
        self.flow = Flow(self.graph)
        self.weights = Weights(model, self.flow, folder)
        stored = {tensor.name for tensor in initializers(self.graph)}
        inputs = [value for value in self.graph.input if value.name not in stored]
        weights = {value.name for value in self.weights.inputs}
        self.data = [value for value in inputs if value.name not in weights and self._needed(value)]
        self.declared_inputs = {value.name: dims_of(value.type) for value in self.data}
        self.batch_axes = {value.name: self._batch_axis(value.name) for value in self.data}
        kinds = [value.type.tensor_type.elem_type for value in inputs]
        kinds += [tensor.kind for tensor in self.weights.stored.values()]
        self.float = next((type_name(kind) for kind in kinds if is_float(kind)), "float32")

    def _needed(self, value: Any) -> bool:
        """An input that nothing reads needs no size."""
        dims, is_read = dims_of(value.type), self.flow.is_read(value.name)
        if is_read and not value.type.HasField("tensor_type"):
            kind = (value.type.WhichOneof("value") or "no type").removesuffix("_type")
            raise ArgumentError(f"the input {shown(value.name)} is {kind}, but must be a tensor")
        return is_read or (dims is not None and not any(isinstance(n, str) for n in dims[1:]))

    def _batch_axis(self, name: str) -> int:
        """A recurrent layer takes time, or its directions, before the batch."""
        for node, place in self.flow.uses(name, _KEEPING_AXES):
            batch_first = any(a.name == "layout" and a.i for a in node.attribute)
            if node.op_type in RECURRENT and place in (0, 5, 6) and not batch_first:
                return 1
        return 0
