"""Functions as the nodes that they stand for: a model's own, and those that define ONNX's ops."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import onnx

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown

from .flow import subgraphs
from .tensors import initializers

_DEEPEST = 64  # calls within calls


def inline_functions(model: Any) -> None:
    """Unlike onnx's inliner, this gives an attribute that a call leaves out its default."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    calls = count()

    def inlined(nodes: Sequence[Any], depth: int) -> Iterator[Any]:
        for node in nodes:
            function = functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                for graph in subgraphs(node):
                    _set_nodes(graph, list(inlined(graph.node, depth)))
                yield node
                continue
            number = next(calls)
            if depth >= _DEEPEST or number >= limits.NODES:
                raise ArgumentError(
                    f"calls of the function {shown(node.op_type)} are nested more than {_DEEPEST} "
                    f"deep, or number more than {limits.NODES:,}"
                )
            body = body_of(node, function, function.attribute_proto, f"__{number + 1}")
            yield from inlined(body, depth + 1)

    _set_nodes(model.graph, list(inlined(model.graph.node, 0)))
    imported = {entry.domain for entry in model.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if entry.domain not in imported:
            imported.add(entry.domain)
            model.opset_import.append(entry)


def separate_scopes(graph: Any) -> None:
    """Rename the tensors of a subgraph whose names another graph has too, as two branches may."""
    taken, numbers = set[str](), count(1)

    def visit(graph: Any) -> None:
        own = {value.name for value in (*graph.input, *initializers(graph))}
        own |= {name for node in graph.node for name in node.output if name}
        if names := {name: f"{name}__{next(numbers)}" for name in sorted(own & taken)}:
            _bind(graph, names, {}, "")
        taken.update(own, names.values())
        for node in graph.node:
            for inner in subgraphs(node):
                visit(inner)

    visit(graph)


def _set_nodes(graph: Any, nodes: Sequence[Any]) -> None:
    replacement = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(replacement.node)


def definition(node: Any, opset: int, types: Sequence[Any]) -> list[Any]:
    """The simpler ops by which ONNX defines a node whose inputs have these types, if it does."""
    with suppress(
        onnx.defs.SchemaError, onnx.shape_inference.InferenceError, ValueError, RuntimeError
    ):
        schema, text = onnx.defs.get_schema(node.op_type, opset), b""
        if versions := [v for v in schema.function_opset_versions if v <= opset]:
            text = schema.get_function_with_opset_version(max(versions))
        elif versions := [
            v for v in schema.context_dependent_function_opset_versions if v <= opset
        ]:
            given = [kind.SerializeToString() for kind in types]
            text = schema.get_context_dependent_function_with_opset_version(
                max(versions), node.SerializeToString(), given
            )
        if text:
            defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
            function = onnx.FunctionProto.FromString(text)
            return body_of(node, function, defaults, f"__{node.output[0]}")
    return []


def body_of(call: Any, function: Any, defaults: Sequence[Any], suffix: str) -> list[Any]:
    """The function's nodes on the call's tensors. Its own tensors' names get `suffix`."""
    attributes = {attribute.name: attribute for attribute in (*defaults, *call.attribute)}
    names = dict.fromkeys(("", *function.input), "")
    names |= dict(zip(function.input, call.input, strict=False))
    body, copies = onnx.GraphProto(node=function.node), []
    for own, given in zip(function.output, call.output, strict=False):
        if given and own in names:
            copies.append(onnx.helper.make_node("Identity", [names[own]], [given]))
        elif given:
            names[own] = given
    _bind(body, names, attributes, suffix)
    return [*body.node, *copies]


def _bind(graph: Any, names: Mapping[str, str], attributes: Mapping[str, Any], suffix: str) -> None:
    def renamed(name: str) -> str:
        return names.get(name, name + suffix)

    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
        value.name = renamed(value.name)
    for node in graph.node:
        node.input[:] = list(map(renamed, node.input))
        node.output[:] = list(map(renamed, node.output))
        for inner in subgraphs(node):
            _bind(inner, names, attributes, suffix)
        for attribute in [a for a in node.attribute if a.ref_attr_name]:
            name, given = attribute.name, attributes.get(attribute.ref_attr_name)
            if given is None:
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(given)
                attribute.name = name
