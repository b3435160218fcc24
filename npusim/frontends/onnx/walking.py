"""An ONNX graph node by node: constants are folded, and the rest become our ops."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import onnx

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.alone import HEAVY
from npusim.ops.operators.op import Value
from npusim.ops.operators.skipped import Skipped

from ..model import Mode, Model
from . import folding, stand_ins
from .axes import Axes
from .functions import definition
from .rebatching import Rebatch
from .rules import RULES, casts, control, integers
from .site import Context, Invalid, Site
from .source import Source
from .tensors import Unknown, Weight, constant_of, initializers, is_native

_FREE = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_TIMED = ("Conv", "ConvTranspose", "MaxPool", "Gemm", "MatMul")
_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError)


class Walk(Context):
    """`before` is the walk at the file's own batch, if this is another."""

    def __init__(
        self,
        source: Source,
        axes: Axes,
        batch: int,
        dtype: str | None,
        mode: Mode,
        before: Any = None,
    ) -> None:
        super().__init__(source, dtype, mode)
        self.axes, self.batch = axes, batch
        self._rebatch = before and Rebatch(before.tensors, before.batch, batch)
        self.tensors: dict[str, Any] = {"": None}
        self._left_out = ""  # why the first op that we lack is not read
        self._defining = 0  # how many ops' definitions the walk is in
        shapes = axes.shapes(batch)
        for value in source.data:
            kind = value.type.tensor_type.elem_type
            spec = TensorSpec(shapes[value.name], self.work_type(kind))
            self.tensors[value.name] = self.draft.input(value.name, spec)
            if not is_native(kind):
                self.emulate(value.name, self.tensors[value.name], kind)
        self.tensors |= {weight.name: weight for weight in source.weights.inputs}
        self._results = self.walk(source.graph)

    def finished(self) -> Model:
        results = self._results
        heavy = any(isinstance(node.op, HEAVY) for node in self.draft.nodes)
        for value, result in zip(self.source.graph.output, results, strict=True):
            if isinstance(result, Unknown) and (self.mode != "alone" or not heavy):
                raise ArgumentError(result.cause)
            if result is None and self.mode == "inference":
                raise ArgumentError(f"no node gives the output {shown(value.name)}")
        if self._left_out and not heavy and self.mode == "alone":
            raise ArgumentError(f"{self._left_out}, and nothing else is left to simulate")
        integer = next((kind for kind in integers.RULES if kind in self.model.light), None)
        if integer and not heavy and self.mode == "alone":
            raise ArgumentError(
                f"its layers are integer ones, such as {integer}, which are not timed alone; "
                "load it with inference=True (--inference)"
            )
        tensors = [x for result in results for x in (result if type(result) is list else [result])]
        if self.mode == "inference":
            self.model.results = list(map(self.value, tensors))
        else:
            self.model.results = [x for x in tensors if isinstance(x, Value) and x.dtype in FLOATS]
        if self.mode == "step" and not self.model.results:
            raise ArgumentError("no output is a float that depends on the data, to take a loss of")
        if self.mode == "step":
            self.notes |= dict.fromkeys(self.source.weights.untrained(bool(self.model.parameters)))
        self.model.batch, self.model.about = self.batch, f"batch {self.batch}"
        return self.model

    def walk(self, graph: Any, inputs: Sequence[Any] = ()) -> Sequence[Any]:
        self.tensors |= {value.name: x for value, x in zip(graph.input, inputs, strict=False)}
        self.tensors |= {t.name: self.source.weights.entry(t) for t in initializers(graph)}
        outer = self.draft.layer
        for index, node in enumerate(graph.node):
            self.draft.layer = name = _layer_name(node, index)
            where = f"node {shown(str(node.name) or name)} ({node.op_type})"
            try:
                self._read(node, where)
            except _MALFORMED as error:
                kind = Invalid if isinstance(error, Invalid) else ArgumentError
                raise kind(f"{where}: {_reason(error)}") from None
        self.draft.layer = outer
        return [self.tensors.get(value.name) for value in graph.output]

    def _read(self, node: Any, where: str) -> None:
        if missing := [name for name in node.input if name not in self.tensors]:
            raise Invalid(f"no earlier node gives {shown(missing[0])}")
        site = Site(self, node, [self.tensors[name] for name in node.input], where)
        found = dict(zip(node.output, self._results_of(node, site), strict=False))
        self.tensors |= {name: entry for name, entry in found.items() if name}

    def _results_of(self, node: Any, site: Site) -> Sequence[Any]:
        kind, standard = site.kind, node.domain in ("", "ai.onnx")
        unknown = next((entry for entry in site.inputs if isinstance(entry, Unknown)), None)
        if standard and kind == "If":
            return control.branch(site)
        if unknown and standard and kind in _TIMED:
            raise ArgumentError(f"its input has no known shape, because {unknown.cause}")
        if standard and not unknown and (known := self._known(node, site)):
            return known
        first = len(self.draft.nodes)
        found = [unknown] * len(node.output) if unknown else self._applied(node, site)
        timed = any(isinstance(made.op, HEAVY) for made in self.draft.nodes[first:])
        if not timed and kind not in _FREE and self.source.flow.live.intersection(node.output):
            self.model.light[kind] += 1
        return found

    def _known(self, node: Any, site: Site) -> Sequence[Any]:
        """The results of a node that is no work for the chip."""
        x, weights = site.raw(0), self.source.weights
        if site.kind in ("Shape", "Size"):
            shape = x.shape[site.get("start", 0) : site.get("end")]
            return [np.array(shape if site.kind == "Shape" else prod(shape), np.int64)]
        if stored := constant_of(node):
            return [stored.values(self.source.folder) if self._defining else weights.entry(stored)]
        if site.kind == "ConstantOfShape" and node.output[0] in weights.stored:
            return [weights.entry(weights.stored[node.output[0]])]
        if site.kind == "Identity":
            if node.input[0] in self.emulated:
                self.emulated[node.output[0]] = self.emulated[node.input[0]]
            return [weights.copy(x, node.output[0]) if type(x) is Weight else x]
        inputs = site.inputs
        if site.kind == "CastLike" and site.is_constant(0):  # it needs only the other's type
            inputs = [x, np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(site.file_type(1)))]
        if not folding.is_foldable(node, inputs):
            return ()
        return folding.folded(node, Site(self, node, inputs, site.where), self._inferred(node))

    def _applied(self, node: Any, site: Site) -> Sequence[Any]:
        kind = site.kind
        if node.domain not in ("", "ai.onnx"):
            why = f"it is of the domain {shown(node.domain)}; export with ONNX's own ops"
        elif kind in RULES or (body := self._definition(node)):
            try:
                with self.undone_on_error():
                    return self._by_rule(node, site) if kind in RULES else self._by(body, node)
            except _MALFORMED as error:
                if kind in _TIMED or self._defining or isinstance(error, Invalid):
                    raise
                why = _reason(error)
                if self._is_invalid(node):
                    return self._unknown(node, f"{site.where}: {why}")
                site.note(f"{site.where} has a stand-in kernel, and no values: {why}")
        else:
            why = "we lack it"
        if self._defining:
            raise ArgumentError(f"it is made of {kind}, which we lack")
        return self._stand_in(node, site, f"{site.where} is not read: {why}")

    def _by_rule(self, node: Any, site: Site) -> Sequence[Any]:
        if self._rebatch:
            self._rebatch.adjust(site, node.input)
        found = RULES[site.kind](site)
        found = [found] if isinstance(found, Value) else list(found)
        if any(node.output[len(found) :]):
            raise ArgumentError("it has outputs that we lack")
        if site.kind not in casts.RULES and all(map(self._is_native, node.input)):
            return found
        for name, described in self._inferred(node).items():
            kind, place = described.tensor_type.elem_type, site.outputs.index(name)
            if kind and not is_native(kind) and isinstance(found[place], Value):
                self.emulate(name, found[place], kind)
                if site.kind in casts.OVERFLOWING:
                    found[place] = casts.wrapped(found[place], kind)
        return found

    def _is_native(self, name: str) -> bool:
        """Whether the chips have the type that a tensor has in the file."""
        entry = self.tensors[name]
        if isinstance(entry, Weight | np.ndarray):
            return is_native(self.file_type(name, entry))
        return name not in self.emulated

    def _definition(self, node: Any) -> list[Any]:
        return definition(node, self.opset, [self._type(name) for name in node.input])

    def _by(self, body: Sequence[Any], node: Any) -> Sequence[Any]:
        """By the simpler ops that ONNX defines the node with, which count as the one op."""
        light = self.model.light.copy()
        self._defining += 1
        try:
            for inner in body:
                self._read(inner, node.op_type)
        finally:
            self._defining -= 1
        self.model.light = light
        return [self.tensors.get(name) for name in node.output]

    def _is_invalid(self, node: Any) -> bool:
        """Whether ONNX refuses it too: then the fault is the file's, or that of its sizes."""
        try:
            self._infer(node)
        except Exception as error:
            return isinstance(error, onnx.shape_inference.InferenceError)
        return False

    def _unknown(self, node: Any, cause: str) -> Sequence[Any]:
        self._left_out = self._left_out or cause
        return [Unknown(cause)] * len(node.output)

    def _stand_in(self, node: Any, site: Site, cause: str) -> Sequence[Any]:
        self._left_out = self._left_out or cause
        inferred = self._inferred(node)
        specs = [
            stand_ins.result_spec(self, self.axes, self.batch, name, inferred.get(name))
            for name in filter(None, node.output)
        ]
        if not all(specs):
            return self._unknown(node, f"{cause}; the shape of its result is not known")
        given = [self.value(e) for e in site.inputs if isinstance(e, Value | Weight)]
        op = Skipped(site.kind, tuple(specs), stand_ins.macs(site, specs))
        made = iter(self.draft.apply(op, *given, None))
        return [next(made) if name else None for name in node.output]

    def _infer(self, node: Any) -> dict[str, Any]:
        inputs = [self.tensors[name] for name in node.input]
        return folding.inferred(node, inputs, list(map(self._type, node.input)), self.source.opsets)

    def _inferred(self, node: Any) -> dict[str, Any]:
        with suppress(Exception):  # an op without a schema, or inputs that it does not take
            return self._infer(node)
        return {}

    def _type(self, name: str) -> Any:
        entry = self.tensors[name]
        if not isinstance(entry, Value | Weight | np.ndarray):
            return onnx.TypeProto()
        return onnx.helper.make_tensor_type_proto(self.file_type(name, entry), entry.shape)


def _reason(error: Exception) -> str:
    return (
        str(error) if isinstance(error, ArgumentError) else "its inputs or attributes are malformed"
    )


def _layer_name(node: Any, index: int) -> str:
    """PyTorch's module name, where its exporters left it."""
    if scoped := re.fullmatch(r"/(.+)/\w+", str(node.name)):
        parts = scoped[1].split("/")
        pairs = zip(parts, [*parts[1:], ""], strict=True)
        return ".".join(part for part, inner in pairs if not inner.startswith(part + "."))
    weight = str(node.input[1]) if len(node.input) > 1 else ""
    if re.fullmatch(r"(node_.*)?", str(node.name)) and weight.endswith(".weight"):
        return weight.removesuffix(".weight")
    scopes = [entry.value for entry in node.metadata_props if entry.key.endswith("name_scopes")]
    modules = re.findall(r"'([^']+)'", "".join(scopes))[:-1]
    return modules[-1] if modules else str(node.name) or f"{node.op_type}_{index}"
