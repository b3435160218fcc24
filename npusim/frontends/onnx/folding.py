"""What ONNX's own package works out for a node: its results' shapes, and constant results."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from .flow import RECURRENT
from .rules.views import slices
from .site import Site
from .tensors import MOST_FOLDED, dims_of

# Random ops; loops; and those where the reference evaluator departs from the specification, for
# older opsets or rarer attributes.
_NEVER_FOLDED = {
    *("Bernoulli", "Dropout", "Multinomial", "Loop", "Scan", "Attention", *RECURRENT),
    *("Resize", "Upsample", "Softmax", "LogSoftmax", "Hardmax", "LRN", "MaxPool"),
    "GroupNormalization",
}
# The reference evaluator keeps their partial results in a 16-bit float, which they can overflow.
_ACCUMULATING = re.compile(r"Reduce.*|Cum.*|.*Normalization|.*Pool|Gemm|Mean|Sum")


def inferred(
    node: Any, inputs: Sequence[Any], types: Sequence[Any], opsets: Mapping[str, int]
) -> dict[str, Any]:
    """The types of its results by name, where ONNX knows them. Raises if it refuses the node."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    schema = onnx.defs.get_schema(node.op_type, opsets[domain], domain)
    given = {name: kind for name, kind in zip(node.input, types, strict=True) if name}
    data = {
        name: onnx.numpy_helper.from_array(entry, name)
        for name, entry in zip(node.input, inputs, strict=True)
        if isinstance(entry, np.ndarray) and entry.size < 64
    }
    return dict(onnx.shape_inference.infer_node_outputs(schema, node, given, data))


def is_foldable(node: Any, inputs: Sequence[Any]) -> bool:
    if node.op_type in _NEVER_FOLDED or node.op_type.startswith("Random"):
        return False
    entries = [part for entry in inputs for part in (entry if type(entry) is list else [entry])]
    if not all(isinstance(entry, np.ndarray | None) for entry in entries):
        return False
    narrow = any(entry is not None and "float16" in entry.dtype.name for entry in entries)
    return not (narrow and _ACCUMULATING.fullmatch(node.op_type))


def folded(node: Any, site: Site, results: Mapping[str, Any]) -> Sequence[Any]:
    """Of constants, given its results' types. Nothing if the rules must have their turn."""
    shapes = (dims_of(result) or () for result in results.values())
    if any(prod(n for n in dims if isinstance(n, int)) > MOST_FOLDED for dims in shapes):
        return ()
    with suppress(Exception), np.errstate(all="ignore"):
        if site.kind == "Slice":  # the reference evaluator does not clamp a start as it should
            x = site.raw(0)
            for axis, part in slices(site, x.shape):
                x = x.take(np.arange(part.start, part.stop, part.step), axis)
            return [x]
        feeds = {name: entry for name, entry in zip(node.input, site.inputs, strict=True) if name}
        ends = [[onnx.ValueInfoProto(name=n) for n in names] for names in (feeds, node.output)]
        graph = onnx.helper.make_graph([node], "fold", *ends)  # a bare node has no opset
        found = ReferenceEvaluator(graph, opsets={"": site.opset}).run(None, feeds)
        return [result if isinstance(result, list) else np.asarray(result) for result in found]
    return ()
