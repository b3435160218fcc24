"""One ONNX node as the rules see it."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS, SIZES, numpy_dtype
from npusim.isa.spec import TensorSpec
from npusim.ops.op import Value
from npusim.ops.operators.basic import cast_to

from ..model import Mode, Model
from .tensors import Absent, Source, Weight, type_name

Rule = Callable[["Site"], Any]


class Context:
    """What the nodes of one reading share. `dtype` takes the place of the file's own float."""

    def __init__(self, source: Source, dtype: str | None, mode: Mode) -> None:
        self.source, self.dtype, self.mode = source, dtype, mode
        self.model, self.opset = Model(), source.opsets.get("", 1)
        self.draft = self.model.draft
        self.notes: dict[str, None] = {}
        self.made: dict[Any, Any] = {}  # a weight in a type, and a constant by its id

    def work_type(self, kind: int) -> str:
        name = type_name(kind)
        return self.dtype if self.dtype and name == self.source.float else name

    def master(self, weight: Weight, learnt: bool = True, dtype: str = "float32") -> Any:
        """The input that holds a weight: in float32 to train it, or else in `dtype`."""
        if weight.name not in self.draft.specs:
            held = dtype if self.mode == "inference" else "float32"
            self.draft.input(weight.name, TensorSpec(weight.shape, held))
            learnt = learnt and self.mode != "inference"
            (self.model.parameters if learnt else self.model.buffers).append(weight.name)
        return self.draft.value(weight.name)

    def value(self, entry: Any, dtype: str | None = None) -> Any:
        """A weight or a constant takes `dtype`, if both are floats."""
        if isinstance(entry, Value | None):
            return entry
        if isinstance(entry, Weight):
            kind = entry.kind
        else:
            kind = onnx.helper.np_dtype_to_tensor_dtype(entry.dtype)
        own = self.work_type(kind)
        dtype = dtype if dtype in FLOATS and own in FLOATS else own
        key = entry.name if isinstance(entry, Weight) else id(entry), dtype
        if key not in self.made:
            self.made[key] = entry, self._new(entry, str(dtype))
        return self.made[key][1]

    def _new(self, entry: Any, dtype: str) -> Any:
        if isinstance(entry, Absent):
            return self.draft.unknown_constant(TensorSpec(entry.shape, dtype))
        if isinstance(entry, Weight):
            return cast_to(self.master(entry, dtype=dtype), dtype)
        return self.draft.constant(np.asarray(within(entry, dtype), numpy_dtype(dtype)))


def within(values: Any, dtype: str) -> Any:
    """A mask's lowest float32 stays finite in a narrower type."""
    if dtype not in FLOATS or SIZES[dtype] == 4:
        return values
    most = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)  # type: ignore[no-untyped-call]
    wide = np.asarray(values, np.float64)
    return np.where(np.isfinite(wide), wide.clip(-most, most), wide)


class Site:
    """An input is a Value, a Weight, a constant's array, or None."""

    def __init__(self, context: Context, node: Any, inputs: Sequence[Any]) -> None:
        self.context, self.draft, self.opset = context, context.draft, context.opset
        self.kind, self.inputs, self.outputs = str(node.op_type), list(inputs), list(node.output)
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        found = self._attributes.get(name, default)
        return found.decode(errors="replace") if isinstance(found, bytes) else found

    def note(self, text: str) -> None:
        self.context.notes[text] = None

    def raw(self, place: int) -> Any:
        return self.inputs[place] if place < len(self.inputs) else None

    def x(self, place: int = 0, dtype: str | None = None) -> Any:
        return self.context.value(self.raw(place), dtype)

    def all(self) -> list[Any]:
        return [self.x(place) for place in range(len(self.inputs))]

    def operand(self, place: int) -> Any:
        """A constant scalar is a number, which the instructions take as it is."""
        entry = self.raw(place)
        if not isinstance(entry, np.ndarray) or entry.ndim:
            return self.x(place)
        dtype = self.context.work_type(onnx.helper.np_dtype_to_tensor_dtype(entry.dtype))
        return float(within(entry, dtype)) if dtype in FLOATS else entry.item()

    def numbers(self, place: int, attribute: str = "", default: Any = None) -> Any:
        """A list that later opsets take as an input, and earlier ones as an attribute."""
        entry = self.raw(place)
        if entry is None:
            found = self.get(attribute, default)
            return [found] if isinstance(found, int | float) else found
        if isinstance(entry, Absent):
            raise ArgumentError(
                f"it needs the values of {shown(entry.name)}, whose external data is not beside "
                "the file"
            )
        if not isinstance(entry, np.ndarray):
            raise ArgumentError(f"its input {place} must be a constant, but depends on the data")
        return entry.ravel().tolist()
