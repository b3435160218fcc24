"""An ONNX graph node by node: constants are folded, and the rest become our ops."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import FLOATS, numpy_dtype
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.alone import HEAVY
from npusim.ops.op import Value
from npusim.ops.operators.skipped import Skipped

from ..model import Mode, Model
from . import layers, rules
from .axes import Axes
from .rebatching import Rebatch
from .site import Context, Site
from .tensors import MOST_FOLDED, Source, Unknown, Weight, dims_of, nodes_within

RULES = rules.RULES | layers.RULES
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
        self._live = {value.name for value in source.data}  # what depends on the data
        self._left_out = ""  # why the first op that we lack is not read
        shapes = axes.shapes(batch)
        for value in (value for value in source.data if value.name in shapes):
            spec = TensorSpec(shapes[value.name], self.work_type(value.type.tensor_type.elem_type))
            self.tensors[value.name] = self.draft.input(value.name, spec)
        for value in source.weights:
            dims: Any = tuple(dims_of(value.type) or ())
            self.tensors[value.name] = Weight(value.name, dims, value.type.tensor_type.elem_type)
        self._walk(source.graph)

    def finished(self) -> Model:
        results = [self.tensors.get(value.name) for value in self.source.graph.output]
        heavy = any(isinstance(node.op, HEAVY) for node in self.draft.nodes)
        for value, result in zip(self.source.graph.output, results, strict=True):
            if isinstance(result, Unknown) and (self.mode != "alone" or not heavy):
                raise ArgumentError(result.cause)
            if result is None and self.mode == "inference":
                raise ArgumentError(f"no node gives the output {shown(value.name)}")
        if self._left_out and not heavy and self.mode == "alone":
            raise ArgumentError(f"{self._left_out}, and nothing else is left to simulate")
        self.model.results = [r for r in results if isinstance(r, Value) and r.dtype in FLOATS]
        if self.mode == "inference":
            listed = (result if type(result) is list else [result] for result in results)
            self.model.results = [self.value(entry) for entries in listed for entry in entries]
        if self.mode == "step" and not self.model.results:
            raise ArgumentError("no output is a float that depends on the data, to take a loss of")
        if self.mode == "step" and (frozen := list(self.source.frozen)):
            self.notes[
                f"{len(frozen)} initializers that the exporter folded, such as {shown(frozen[0])}, "
                "are taken for constants and not trained; to keep the model's own parameters, "
                "export without constant folding (optimize=False, or do_constant_folding=False)"
            ] = None
        self.model.about = f"batch {self.batch}"
        return self.model

    def _walk(self, graph: Any) -> None:
        self.tensors |= {tensor.name: self.source.stored(tensor) for tensor in graph.initializer}
        for index, node in enumerate(graph.node):
            self.draft.layer = name = _layer_name(node, index)
            where = f"node {shown(str(node.name) or name)} ({node.op_type})"
            if missing := [tensor for tensor in node.input if tensor not in self.tensors]:
                raise ArgumentError(f"{where}: no earlier node gives {shown(missing[0])}")
            try:
                found = self._node(node, where)
            except _MALFORMED as error:
                raise ArgumentError(f"{where}: {_reason(error)}") from None
            self.tensors |= {k: v for k, v in zip(node.output, found, strict=False) if k}

    def _node(self, node: Any, where: str) -> Sequence[Any]:
        kind, inputs = str(node.op_type), [self.tensors[name] for name in node.input]
        standard = node.domain in ("", "ai.onnx")
        if self._live.intersection(node.input) or kind == "If":
            self._live.update(node.output)
        unknown = next((entry for entry in inputs if isinstance(entry, Unknown)), None)
        if standard and kind == "If":
            return self._branch(Site(self, node, inputs), where)
        if unknown and standard and kind in _TIMED:
            raise ArgumentError(f"its input has no known shape, because {unknown.cause}")
        if standard and not unknown and (known := self._known(node, inputs)):
            return known
        first = len(self.draft.nodes)
        found = [unknown] * len(node.output) if unknown else self._apply(node, inputs, where)
        timed = any(isinstance(made.op, HEAVY) for made in self.draft.nodes[first:])
        if not timed and kind not in _FREE and self._live.intersection(node.output):
            self.model.light[kind] += 1
        return found

    def _apply(self, node: Any, inputs: list[Any], where: str) -> Sequence[Any]:
        kind, site = str(node.op_type), Site(self, node, inputs)
        if node.domain not in ("", "ai.onnx"):
            why = f"it is of the domain {shown(node.domain)}; export with ONNX's own ops"
        elif kind not in RULES:
            quantised = kind.startswith("QLinear") or kind.endswith("Integer")
            why = "the cube takes floats; export before quantising" if quantised else "we lack it"
        else:
            try:
                if self._rebatch:
                    self._rebatch.adjust(site, node.input)
                found = RULES[kind](site)
                found = [found] if isinstance(found, Value) else list(found)
                if not any(node.output[len(found) :]):
                    return found
                why = "it has outputs that we lack"
            except _MALFORMED as error:
                if kind in _TIMED:
                    raise
                why = _reason(error)
                self.notes[f"{where} is not simulated: {why}"] = None
        return self._skip(node, inputs, f"{where} is not read: {why}")

    def _skip(self, node: Any, inputs: Sequence[Any], cause: str) -> Sequence[Any]:
        self._left_out = self._left_out or cause
        inferred = self._inferred(node, inputs)
        specs = [self._spec(name, inferred.get(name)) for name in filter(None, node.output)]
        if not all(specs):
            return [Unknown(f"{cause}; the shape of its result is not known")] * len(node.output)
        given = [self.value(e) for e in inputs if isinstance(e, Value | Weight)]
        made = iter(self.draft.apply(Skipped(str(node.op_type), tuple(specs)), *given, None))
        return [next(made) if name else None for name in node.output]

    def _spec(self, name: str, inferred: Any) -> Any:
        """By ONNX's inference, or else as the file declares it."""
        for described in filter(None, (inferred, self.source.declared.get(name))):
            dims, kind = dims_of(described), described.tensor_type.elem_type
            if dims and described is not inferred:
                own = self.axes.own_batch
                if isinstance(dims[0], str):
                    dims[0] = self.batch if inferred is None else dims[0]
                elif own and dims[0] % own == 0:
                    dims[0] = dims[0] // own * self.batch
            shape: Any = [self.axes.size_of(size, self.batch) for size in dims or ()]
            if kind and dims is not None and None not in shape:
                return TensorSpec(shape, self.work_type(kind))
        return None

    def _inferred(self, node: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        given = {name: entry for name, entry in zip(node.input, inputs, strict=True) if name}
        with suppress(Exception):  # an op without a schema, or one that it does not take
            types = {name: self._type(entry) for name, entry in given.items()}
            data = {
                name: onnx.numpy_helper.from_array(entry, name)
                for name, entry in given.items()
                if isinstance(entry, np.ndarray) and entry.size < 64
            }
            schema = onnx.defs.get_schema(
                node.op_type, self.source.opsets[node.domain], node.domain
            )
            return dict(onnx.shape_inference.infer_node_outputs(schema, node, types, data))
        return {}

    def _type(self, entry: Any) -> Any:
        if isinstance(entry, Weight):
            return onnx.helper.make_tensor_type_proto(entry.kind, entry.shape)
        dtype = entry.dtype
        if isinstance(entry, Value):
            dtype = numpy_dtype(self.source.float if dtype == self.dtype else dtype)
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return onnx.helper.make_tensor_type_proto(kind, entry.shape)

    def _known(self, node: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results of a node that is no work for the chip."""
        kind, site = node.op_type, Site(self, node, inputs)
        if kind in ("Shape", "Size"):
            self._live.difference_update(node.output)
            shape = inputs[0].shape[site.get("start", 0) : site.get("end")]
            return [np.array(shape if kind == "Shape" else prod(shape), np.int64)]
        if kind == "Constant" and site.get("value"):
            return [self.source.stored(site.get("value"), learnt=False)]
        if kind == "Identity" and type(inputs[0]) is Weight:
            return [inputs[0]._replace(name=node.output[0])]  # exporters store equal weights once
        if kind == "Identity":
            return inputs
        constant = all(isinstance(entry, np.ndarray | None) for entry in inputs)
        if not constant or kind.startswith(("Random", "Bernoulli", "Dropout", "Loop", "Scan")):
            return ()
        shapes = [dims_of(found) for found in self._inferred(node, inputs).values()]
        sizes = [prod(size for size in dims or () if isinstance(size, int)) for dims in shapes]
        if max(sizes, default=0) > MOST_FOLDED:
            return ()
        with suppress(Exception), np.errstate(all="ignore"):  # then the rules have their turn
            feeds = {name: self.tensors[name] for name in node.input if name}
            ends = [[onnx.ValueInfoProto(name=n) for n in names] for names in (feeds, node.output)]
            graph = onnx.helper.make_graph(
                [node], "fold", ends[0], ends[1]
            )  # a bare node has no opset
            results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, feeds)
            return [r if isinstance(r, list) else np.asarray(r) for r in results]
        return ()

    def _branch(self, site: Site, where: str) -> Sequence[Any]:
        """A condition that depends on the data takes the branch with more to time."""
        branches = {name: site.get(f"{name}_branch") for name in ("then", "else")}
        if isinstance(site.raw(0), np.ndarray):
            taken = "then" if site.raw(0).all() else "else"
        else:
            taken, other = sorted(
                branches,
                key=lambda name: -sum(n.op_type in _TIMED for n in nodes_within(branches[name])),
            )
            site.note(f"{where} depends on the data; its {taken} branch is taken")
            self.draft.skipped[f"If ({other} branch)"] += 1
        self._walk(branches[taken])
        return [self.tensors[value.name] for value in branches[taken].output]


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
