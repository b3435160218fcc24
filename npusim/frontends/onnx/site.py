"""One ONNX node as the rules see it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS, SIZES, numpy_dtype
from npusim.isa.spec import TensorSpec
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.formats import CheckUnsigned
from npusim.ops.operators.op import Value

from ..model import Mode, Model
from .source import Source
from .tensors import UNREADABLE, Absent, Frozen, Weight, type_name

Rule = Callable[["Site"], Any]


class Invalid(ArgumentError):
    """A node that breaks ONNX's rules. One that a rule refuses in another way is only skipped."""


class Context:
    """What the nodes of one reading share. `dtype` takes the place of the file's own float."""

    def __init__(self, source: Source, dtype: str | None, mode: Mode) -> None:
        self.source, self.dtype, self.mode = source, dtype, mode
        self.model, self.opset = Model(), source.opsets.get("", 1)
        self.draft = self.model.draft
        self.notes: dict[str, None] = {}
        self.made: dict[Any, Any] = {}  # a weight in a type, and a constant by its id
        self.emulated: dict[str, int] = {}  # by ONNX's names, the types that the chips lack
        self.unrounded: dict[str, Value] = {}  # for a quantised value, the same as floats
        # For a matrix that was dequantised without a zero point: its 8 bits, and their scales.
        self.quantised: dict[str, tuple[Value, Value]] = {}

    def walk(self, graph: Any, inputs: Sequence[Any] = ()) -> Sequence[Any]:
        """A subgraph's outputs."""
        raise NotImplementedError

    @contextmanager
    def undone_on_error(self, suppress: bool = False) -> Iterator[None]:
        """Leave no op of a node that turns out not to be readable."""
        nodes, made, light = len(self.draft.nodes), len(self.made), self.model.light.copy()
        try:
            yield
        except ArgumentError as error:
            del self.draft.nodes[nodes:]
            self.made, self.model.light = dict(list(self.made.items())[:made]), light
            if not suppress or isinstance(error, Invalid):
                raise

    def work_type(self, kind: int) -> str:
        name = type_name(kind)
        return self.dtype if self.dtype and name == self.source.float else name

    def file_type(self, name: str, entry: Any) -> int:
        """ONNX's number for the type that a tensor has in the file."""
        if isinstance(entry, Weight):
            return entry.kind
        if not isinstance(entry, Value):
            return int(onnx.helper.np_dtype_to_tensor_dtype(entry.dtype))
        dtype = numpy_dtype(self.source.float if entry.dtype == self.dtype else entry.dtype)
        return self.emulated.get(name) or int(onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def emulate(self, name: str, value: Value, kind: int) -> None:
        """Note that a value stands for a tensor of a type that the chips lack."""
        self.emulated[name] = kind
        if kind == onnx.TensorProto.UINT64:
            CheckUnsigned()(value)

    def type_of(self, entry: Any) -> str:
        """The type that it has in the network."""
        return (
            entry.dtype if isinstance(entry, Value) else self.work_type(self.file_type("", entry))
        )

    def master(self, weight: Weight, learnt: bool = True, dtype: str = "float32") -> Any:
        """The input that holds a weight: in float32 to train it, or else in `dtype`."""
        if weight.name not in self.draft.specs:
            held = dtype if self.mode == "inference" or dtype not in FLOATS else "float32"
            self.draft.input(weight.name, TensorSpec(weight.shape, held))
            if (values := self.source.weights.default(weight)) is not None:
                values = within(values, held) if type(weight) is Frozen else values
                self.draft.defaults[weight.name] = values.astype(numpy_dtype(held), copy=False)
            learnt = learnt and self.mode != "inference" and type(weight) is not Frozen
            (self.model.parameters if learnt else self.model.buffers).append(weight.name)
        return self.draft.value(weight.name)

    def value(self, entry: Any, dtype: str | None = None) -> Any:
        """A weight or a constant takes `dtype`, if both are floats."""
        if isinstance(entry, Value | None):
            return entry
        own = self.type_of(entry)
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
        if entry.dtype.kind in "OUSc":
            raise ArgumentError(
                f"a constant is {entry.dtype}, but the chips hold only real numbers"
            )
        if entry.dtype == np.uint64:
            CheckUnsigned().verify(entry.astype(np.int64))
        return self.draft.constant(np.asarray(within(entry, dtype)).astype(numpy_dtype(dtype)))


def within(values: Any, dtype: str) -> Any:
    """A mask's lowest float32 stays finite in a narrower type."""
    if dtype not in FLOATS or SIZES[dtype] == 4:
        return values
    most = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)  # type: ignore[no-untyped-call]
    wide = np.asarray(values, np.float64)
    return np.where(np.isfinite(wide), wide.clip(-most, most), wide)


class Site:
    """An input is a Value, a Weight, a constant's array, a list for a sequence, or None."""

    def __init__(self, context: Context, node: Any, inputs: Sequence[Any], where: str) -> None:
        self.context, self.draft, self.opset = context, context.draft, context.opset
        self.kind, self.inputs, self.outputs = str(node.op_type), list(inputs), list(node.output)
        self.where, self._names = where, list(node.input)
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def get(self, name: str, default: Any = None) -> Any:
        found = self._attributes.get(name, default)
        return found.decode(errors="replace") if isinstance(found, bytes) else found

    def choice(self, name: str, allowed: Sequence[str]) -> str:
        """An attribute that is one of some words. The first is its default."""
        found: str = self.get(name, allowed[0])
        if found not in allowed:
            raise Invalid(f"{name} is {shown(found)}, but must be one of {', '.join(allowed)}")
        return found

    def axis(self, default: int) -> int:
        """The attribute `axis` of the first input, counted from 0."""
        return self.within("axis", self.get("axis", default), len(self.raw(0).shape))

    def within(self, name: str, place: int, size: int) -> int:
        """A place that may count from the end, counted from 0."""
        if not -size <= place < size:
            raise Invalid(f"{name} is {place}, but must be from {-size} to {size - 1}")
        return place % size

    def note(self, text: str) -> None:
        self.context.notes[text] = None

    def wanted(self, place: int) -> bool:
        """Whether an output is read. One within the definition of an op counts as read."""
        flow, name = self.context.source.flow, "".join(self.outputs[place : place + 1])
        return bool(name) and (flow.is_read(name) or name not in flow.makers)

    def raw(self, place: int) -> Any:
        return self.inputs[place] if place < len(self.inputs) else None

    def is_constant(self, place: int) -> bool:
        return isinstance(self.raw(place), np.ndarray)

    def file_type(self, place: int) -> int:
        return self.context.file_type(self._names[place], self.inputs[place])

    def x(self, place: int = 0, dtype: str | None = None) -> Any:
        return self.context.value(self.raw(place), dtype)

    def all(self) -> list[Any]:
        return [self.x(place) for place in range(len(self.inputs))]

    def for_cube(self, place: int = 0) -> Any:
        x = self.x(place)
        if x.dtype not in FLOATS and not self.context.dtype:
            raise ArgumentError(
                f"it is {x.dtype}, which the cube lacks; give dtype, such as float16"
            )
        return cast_to(x, self.context.dtype or x.dtype)

    def like(self, place: int, model: Value) -> Any:
        """An input in the type of another, or None if it is left out."""
        x = self.x(place, model.dtype)
        return x and cast_to(x, model.dtype)

    def operand(self, place: int) -> Any:
        """A constant scalar is a number, which the instructions take as it is."""
        entry = self.raw(place)
        if not isinstance(entry, np.ndarray) or entry.ndim:
            return self.x(place)
        dtype = self.context.type_of(entry)
        return float(within(entry, dtype)) if dtype in FLOATS else entry.item()

    def numbers(self, place: int, attribute: str = "", default: Any = None) -> Any:
        """A list that later opsets take as an input, and earlier ones as an attribute."""
        entry = self.raw(place)
        if entry is None:
            found = self.get(attribute, default)
            return [found] if isinstance(found, int | float) else found
        if isinstance(entry, Absent):
            raise ArgumentError(
                f"it needs the values of {shown(entry.name)}, whose external data {UNREADABLE}"
            )
        if not isinstance(entry, np.ndarray):
            raise ArgumentError(f"its input {place} must be a constant, but depends on the data")
        return entry.ravel().tolist()


def widened(x: Value) -> Any:
    """For a formula of several ops, whose partial results a narrow float might not hold."""
    return cast_to(x, "float32") if x.dtype in FLOATS else x
