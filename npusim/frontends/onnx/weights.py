"""Which of an ONNX file's tensors are weights. The format does not say, so uses and names do."""

import re
from collections.abc import Iterator
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from npusim.base.errors import shown

from .flow import RECURRENT, Flow
from .tensors import (
    MOST_FOLDED,
    Absent,
    Frozen,
    Stored,
    Weight,
    constant_of,
    dims_of,
    filled,
    initializers,
    is_float,
)

_MASKED = 1000  # a mask adds minus this or more
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
_NORMS = tuple(f"{kind}Normalization" for kind in ("Layer", "Instance", "Group", "RMS"))
_WEIGHT_PLACES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", *_NORMS), (1, 2)),
    **dict.fromkeys(("MatMul", "PRelu"), (1,)),
    **dict.fromkeys(RECURRENT, (1, 2, 3, 7)),
    "BatchNormalization": (1, 2, 3, 4),
    "Gather": (0,),
}
_PASSING = dict.fromkeys(("Identity", "Transpose", "Cast"), (0,))
# What else a stored weight may go through on the way to its layer.
_PREPARING = {
    **_PASSING,
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten", "CastLike"), (0,)),
    **dict.fromkeys(("Slice", "Split", "QuantizeLinear", "DequantizeLinear"), (0,)),
    "Concat": range(64),
}
_INTEGER_PLACES = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (0, 1)),
    "QLinearMatMul": (0, 3),
    "QLinearConv": (3, 8),
}
# After input 0.
_NOT_LEARNT = ("Clip", "QuantizeLinear", "DequantizeLinear", "RotaryEmbedding", *_INTEGER_PLACES)
_NAMED_WEIGHT = re.compile(r".*\b(weight|bias|running_mean|running_var)|onnx::(Conv|MatMul)_\d+")
_FOLDED_BY_EXPORTER = re.compile(r"[a-z_]+_\d+|onnx::(Where|Add|Expand)_\d+|/.*_output_\d+")
_MADE_UP = re.compile(r"\d+|/.*|onnx::.*|[a-z_]+_\d+")
_TRACED_CONSTANT = re.compile(r"(/.*)?/Constant(_\d+)?_output_0")


class Weights:
    def __init__(self, model: Any, flow: Flow, folder: Path) -> None:
        self._flow, self._folder = flow, folder
        self._from_pytorch = model.producer_name == "pytorch"
        listed = [tensor for graph in flow.graphs for tensor in initializers(graph)]
        names = {tensor.name for tensor in listed}
        inputs = [value for value in model.graph.input if value.name not in names]
        self.inputs = [_as_weight(value) for value in inputs[1:] if self._is_weight_input(value)]
        constants = list(filter(None, map(constant_of, flow.nodes)))
        self.stored = {tensor.name: tensor for tensor in (*listed, *constants)}
        if not self._from_pytorch:
            self.stored |= {tensor.name: tensor for tensor in self._placeholders()}
        self._has_own = bool(self.inputs) or any(map(self._in_a_layer, listed))
        # Some converters write no initializers, and keep every weight in a Constant node.
        self._in_nodes = not self._has_own and any(map(self._is_node_weight, constants))
        # PyTorch's newer exporter marks its parameters; the older one stores nothing else.
        self._marks = {
            value.name: entry.value
            for value in (*model.graph.value_info, *model.graph.input)
            for entry in value.metadata_props
            if entry.key.endswith("InputSpec.kind")
        }
        self._traced = self._from_pytorch and not model.graph.metadata_props
        self._folded: dict[str, None] = {}
        self._quantised: dict[str, None] = {}

    def _placeholders(self) -> Iterator[Stored]:
        """Tools strip a model of its weights by putting a ConstantOfShape in the place of each."""
        for node in (node for node in self._flow.nodes if node.op_type == "ConstantOfShape"):
            sizes = self.stored.get(node.input[0])
            shape = sizes and sizes.values(self._folder)
            if shape is not None and shape.size:
                tensor = filled(node, shape.tolist())
                if self._in_a_layer(tensor) and self._is_applied(tensor):
                    yield tensor

    def entry(self, tensor: Stored) -> Any:
        """A stored tensor as a weight, or else as its values."""
        role = self._role(tensor) if tensor.name not in self._flow.settings else None
        values = None if role else tensor.values(self._folder)
        if values is not None:
            return values
        if role is Frozen:
            (self._folded if is_float(tensor.kind) else self._quantised)[tensor.name] = None
        return (role or Absent)(tensor.name, tensor.shape, tensor.kind)

    def default(self, weight: Weight) -> Any:
        """The values of one that is not among the model's parameters, so that a run has them."""
        tensor = self.stored.get(weight.name)
        if tensor is None or not (tensor.is_node or tensor.is_sparse or type(weight) is Frozen):
            return None
        return tensor.values(self._folder)

    def untrained(self, trains_any: bool) -> Iterator[str]:
        """What a step says of the weights that it does not train."""
        if not (trains_any or self._folded or self._quantised):
            yield "no tensor of it looks like a weight, so the step has no backward pass"
        if self._folded:
            yield (
                f"{len(self._folded)} tensors that the exporter folded, such as "
                f"{shown(next(iter(self._folded)))}, are taken for constants and not trained; to "
                "keep the model's own parameters, export without constant folding "
                "(optimize=False, or do_constant_folding=False)"
            )
        if self._quantised:
            yield (
                f"{len(self._quantised)} weights, such as {shown(next(iter(self._quantised)))}, "
                "are integers and not trained; to train them, export before quantising"
            )

    def copy(self, weight: Weight, name: str) -> Weight:
        """The result of an Identity. PyTorch stores equal parameters once, and copies them so."""
        is_own = _NAMED_WEIGHT.fullmatch(name) or (self._traced and not name.startswith("/"))
        stored = self.stored.get(weight.name)
        return weight._replace(name=name) if is_own and not (stored and stored.is_node) else weight

    def _role(self, tensor: Stored) -> type[Weight] | None:
        name, size = tensor.name, prod(tensor.shape)
        uses = self._flow.uses(name, _PREPARING)
        is_operand = any(at in _INTEGER_PLACES.get(node.op_type, ()) for node, at in uses)
        if is_operand and size > 1 and not is_float(tensor.kind):
            return Frozen
        if not size or (uses and all(node.op_type in _NOT_LEARNT and at for node, at in uses)):
            return None
        if not is_float(tensor.kind):
            return Frozen if self._is_quantised(tensor) else None
        if self._is_idle(tensor):
            return None
        if tensor.is_node:
            if self._is_node_weight(tensor):
                return Weight
            if not self._in_nodes and self._is_applied(tensor):
                return Frozen
            if not self._in_nodes:
                return Weight if self._follows_product(tensor) else None
        elif self._in_a_layer(tensor) or self._marks.get(name) == "PARAMETER":
            return Weight
        if size == 1:
            own = self._traced and not tensor.is_node and not _MADE_UP.fullmatch(name)
            named = own or _NAMED_WEIGHT.fullmatch(name)
            return Weight if named or self._follows_product(tensor) else None
        if not tensor.is_node and not _FOLDED_BY_EXPORTER.fullmatch(name):
            return Weight
        if self._is_mask(tensor):
            return None
        if size > MOST_FOLDED or self._is_vector(tensor):
            return Weight
        if tensor.is_node and not _FOLDED_BY_EXPORTER.fullmatch(name):
            return Weight
        return Frozen

    def _is_weight_input(self, value: Any) -> bool:
        """An export without parameters has its weights as inputs."""
        dims, kind = dims_of(value.type), value.type.tensor_type.elem_type
        if not dims or any(isinstance(size, str) for size in dims) or not is_float(kind):
            return False
        uses = self._flow.uses(value.name, _PASSING)
        batched = len(dims) > 2 and any(node.op_type == "MatMul" for node, _ in uses)
        placed = bool(uses) and all(_is_weights_place(*use) for use in uses)
        return bool(_NAMED_WEIGHT.fullmatch(value.name)) or (placed and not batched)

    def _in_a_layer(self, tensor: Stored) -> bool:
        uses = self._flow.uses(tensor.name, _PREPARING)
        return is_float(tensor.kind) and any(
            _is_weights_place(node, place) or (node.op_type == "Einsum" and place)
            for node, place in uses
        )

    def _is_node_weight(self, tensor: Stored) -> bool:
        return (
            is_float(tensor.kind)
            and self._is_applied(tensor)
            and not self._is_traced_constant(tensor)
        )

    def _is_applied(self, tensor: Stored) -> bool:
        """Whether it is applied to the data as a layer's weight is."""
        derived = self._flow.uses_of_derived(tensor.name) if prod(tensor.shape) > 1 else []
        for node, place in (*self._flow.uses(tensor.name, _PREPARING), *derived):
            if node.op_type == "Gather":
                if place == 0 and len(tensor.shape) > 1:
                    return True
            elif self._flow.live.intersection(node.input) and (
                _is_weights_place(node, place) or node.op_type in _PRODUCTS
            ):
                return True
        return False

    def _is_traced_constant(self, tensor: Stored) -> bool:
        """Beside its parameters, PyTorch writes such nodes for the model's other tensors."""
        return self._has_own and bool(_TRACED_CONSTANT.fullmatch(tensor.name))

    def _is_quantised(self, tensor: Stored) -> bool:
        """Whether integers are a layer's weight. One that is cast to a float is no less so."""
        if prod(tensor.shape) == 1:
            return False
        direct = self._flow.uses(tensor.name, _PASSING)
        if any(node.op_type == "DequantizeLinear" and not place for node, place in direct):
            return True
        return any(
            node.op_type in _PRODUCTS and place and node.input[0] in self._flow.live
            for node, place in direct
        )

    def _is_idle(self, tensor: Stored) -> bool:
        """What an exporter fills in: a norm's scale of 1 and bias of 0, or a first state of 0."""
        uses = self._flow.uses(tensor.name, {"Expand": (0,), "Slice": (0,), **_PASSING})
        made_up = _FOLDED_BY_EXPORTER.fullmatch(tensor.name)
        fillers = {(kind, 1): 1 for kind in _NORMS} | {(kind, 2): 0 for kind in _NORMS}
        fillers |= {(kind, place): 0 for kind in RECURRENT for place in (5, 6)}
        wanted = {fillers.get((node.op_type, place)) for node, place in uses}
        stateful = tensor.is_node and all(node.op_type in RECURRENT for node, _ in uses)
        if len(wanted) != 1 or None in wanted or not (stateful or made_up and self._from_pytorch):
            return False
        values = tensor.values(self._folder)
        return values is not None and bool((values == wanted.pop()).all())

    def _follows_product(self, tensor: Stored) -> bool:
        """Whether it is a bias: a vector that is added to a product with a weight."""
        if not tensor.shape or not self._is_vector(tensor) or self._is_traced_constant(tensor):
            return False
        makers = [
            self._flow.makers.get(node.input[1 - place])
            for node, place in self._flow.uses(tensor.name, _PREPARING)
            if node.op_type == "Add" and len(node.input) == 2
        ]
        return not self._is_mask(tensor) and any(
            maker.op_type in _PRODUCTS and not self._flow.live.issuperset(maker.input)
            for maker in filter(None, makers)
        )

    def _is_vector(self, tensor: Stored) -> bool:
        """A bias or a scale: it has one long axis, and is only added or multiplied."""
        uses = self._flow.uses(tensor.name, _PREPARING)
        applied = all(node.op_type in ("Add", "Mul") for node, _ in uses)
        return applied and max(tensor.shape, default=1) == prod(tensor.shape)

    def _is_mask(self, tensor: Stored) -> bool:
        values = tensor.values(self._folder)
        if values is None:
            return False
        masked = values.astype(np.float32) <= -_MASKED
        return bool(masked.any() and (masked | (values == 0)).all())

    def ties(self, weight: Weight) -> Iterator[tuple[Weight, bool | None]]:
        """Exporters leave a tied head as a transposed copy of an embedding table.

        Each table of that shape, and whether the weight is its copy: None without their values.
        """
        for table in self._tables:
            if table.shape == weight.shape[::-1] and table.name != weight.name:
                stored = (self.stored.get(tensor.name) for tensor in (weight, table))
                own: Any
                other: Any
                own, other = (tensor and tensor.values(self._folder) for tensor in stored)
                known = own is not None and other is not None
                yield table, bool(own.any() and np.array_equal(own.T, other)) if known else None

    @cached_property
    def _tables(self) -> list[Weight]:
        """The embeddings that the data looks up."""
        tensors = {name: Weight(name, t.shape, t.kind) for name, t in self.stored.items()}
        tensors |= {weight.name: weight for weight in self.inputs}
        lookups = (node.input for node in self._flow.nodes if node.op_type == "Gather")
        names = (given[0] for given in lookups if self._flow.live.intersection(given[1:]))
        return [tensors[name] for name in names if name in tensors and is_float(tensors[name].kind)]


def _as_weight(value: Any) -> Weight:
    dims: Any = dims_of(value.type)
    return Weight(value.name, tuple(dims), value.type.tensor_type.elem_type)


def _is_weights_place(node: Any, place: int) -> bool:
    return place in _WEIGHT_PLACES.get(node.op_type, ())
