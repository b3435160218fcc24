"""ONNX's If, Loop and Scan. A network is a fixed list of ops, so loops are unrolled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.ops.operators.branches import CheckBranch
from npusim.ops.operators.op import Value

from ...shaping import reshape
from ..flow import RECURRENT, nodes_within
from ..site import Rule, Site
from ..tensors import Unknown, Weight
from . import integers
from .sequences import stacked, unstacked

_MOST_ITERATIONS = 4096
_HEAVY = (
    *("Conv", "ConvTranspose", "MaxPool", "Gemm", "MatMul", "Einsum", "Attention", *RECURRENT),
    *integers.RULES,
)


def branch(n: Site) -> Sequence[Any]:
    graphs = {name: n.get(f"{name}_branch") for name in ("then", "else")}
    if isinstance(n.raw(0), np.ndarray):
        return n.context.walk(graphs["then" if n.raw(0).all() else "else"])
    layers = {
        name: sum(node.op_type in _HEAVY for node in nodes_within(graph))
        for name, graph in graphs.items()
    }
    known = isinstance(n.raw(0), Value | Weight)
    # A gradient would go through the branch that is not taken too, where it may be a NaN.
    if known and not any(layers.values()) and n.context.mode == "inference":
        with n.context.undone_on_error(suppress=True):
            return _selected(n, *map(n.context.walk, graphs.values()))
    taken, other = sorted(graphs, key=lambda name: -layers[name])
    n.note(f"{n.where} depends on the data; its {taken} branch is taken")
    n.draft.skipped[f"If ({other} branch)"] += 1
    if known:
        CheckBranch(taken == "then", n.where)(n.x())
    return n.context.walk(graphs[taken])


def _selected(n: Site, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """Both branches are computed, and the condition picks one's results."""
    if any(isinstance(result, Unknown | list) for result in (*first, *second)):
        raise ArgumentError("its results are not all tensors of known shapes")
    pairs = [tuple(map(n.context.value, pair)) for pair in zip(first, second, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        raise ArgumentError("its branches give different shapes")
    return [ops.Where()(reshape(n.x(), ()), a, b) for a, b in pairs]


def _loop(n: Site) -> Sequence[Any]:
    body, carried = n.get("body"), n.inputs[2:]
    limit = None if n.raw(0) is None else n.numbers(0)[0]
    condition = np.array(True) if n.raw(1) is None else n.raw(1)
    gathered: list[list[Any]] = []
    while len(gathered) != limit and (n.raw(1) is None or _holds(condition)):
        _require_few(len(gathered) + 1)
        condition, *results = _iteration(n, body, [np.array(len(gathered)), condition, *carried])
        carried, rest = results[: len(carried)], results[len(carried) :]
        gathered.append(rest)
    return [*carried, *(stacked(n, parts, 0) for parts in zip(*gathered, strict=True))]


def _holds(condition: Any) -> bool:
    if not isinstance(condition, np.ndarray):
        raise ArgumentError("the number of its iterations depends on the data")
    return bool(condition.all())


def _require_few(iterations: int) -> None:
    if iterations > _MOST_ITERATIONS:
        raise ArgumentError(f"it has more than {_MOST_ITERATIONS:,} iterations")


def _iteration(n: Site, body: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    results = n.context.walk(body, inputs)
    for unknown in (result for result in results if isinstance(result, Unknown)):
        raise ArgumentError(unknown.cause)
    return results


def _scan(n: Site) -> Sequence[Any]:
    if n.opset < 9:
        raise ArgumentError("it is of opset 8, which scans each sample apart")
    body, count = n.get("body"), n.get("num_scan_inputs")
    carried: Sequence[Value | Weight] = n.inputs[:-count]
    scanned = []
    ways = zip(
        *(n.get(f"scan_input_{k}", [0] * count) for k in ("axes", "directions")), strict=True
    )
    for place, (axis, backwards) in enumerate(ways, len(carried)):
        _require_few(n.x(place).shape[axis])
        scanned.append(unstacked(n.x(place), axis)[:: -1 if backwards else 1])
    gathered = []
    for slices in zip(*scanned, strict=True):
        results = _iteration(n, body, [*carried, *slices])
        carried, rest = results[: len(carried)], results[len(carried) :]
        gathered.append(rest)
    outputs = list(zip(*gathered, strict=True))
    axes, directions = (
        n.get(f"scan_output_{k}", [0] * len(outputs)) for k in ("axes", "directions")
    )
    joined = (
        stacked(n, parts[:: -1 if backwards else 1], axis)
        for parts, axis, backwards in zip(outputs, axes, directions, strict=False)
    )
    return [*carried, *joined]


RULES: dict[str, Rule] = {"Loop": _loop, "Scan": _scan}
