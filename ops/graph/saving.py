"""Saved networks: JSON, which docs/networks.md describes. Reading one runs none of its content."""

import base64
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, TypeAdapter, ValidationError

from npusim.base import limits
from npusim.base.errors import ArgumentError, Error, shown, unknown, whole
from npusim.base.files import PathLike, read_bytes, write_text
from npusim.isa.dtypes import numpy_dtype
from npusim.isa.spec import BLOCK, TensorSpec

from ..operators.arguments import permutation
from ..operators.op import OPS, Op, input_specs, saved_name
from ..operators.quantised_linear import quant_named
from .anatomy import Anatomy
from .draft import Draft, Node
from .recipe import read_recipe
from .subgraph import Body, Subgraph, size_of

VERSION = 2
_READS = (1, 2)  # the second only adds keys and ops
_FORMAT = "npusim network"
_DEEPEST = 8  # lists and ops within an op's arguments


def save(draft: Draft, name: str, fractal: bool, fuse: bool, path: PathLike) -> None:
    given = (*draft.inputs, *draft.state, *draft.constants)
    head = {
        "format": _FORMAT,
        "version": VERSION,
        "name": name,
        "about": draft.about,
        "edges": draft.edges,
        "fractal": fractal,
        "fuse": fuse,
        "skipped": draft.skipped,
        "fused_optimizer": draft.fused_optimizer,
        "inputs": draft.inputs,
        "outputs": draft.outputs,
        "state": draft.state,
        "counters": draft.counters,
        "tensors": {name: _plain(draft.specs[name])["spec"] for name in given},
        "orders": draft.orders,
        "constants": {
            n: base64.b64encode(a.tobytes()).decode() for n, a in draft.constants.items()
        },
        "recipe": draft.recipe.changes(),
        "anatomy": draft.anatomy._asdict(),
    }
    calls = (node.op for node in draft.nodes if isinstance(node.op, Subgraph))
    bodies = {body: n for n, body in enumerate(dict.fromkeys(call.body for call in calls))}
    # A line for each key and for each node, so that it can be read and compared.
    lines = [f"{json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    if bodies:
        lines += ['"subgraphs": [', ",\n".join(map(_body_text, bodies)), "],"]
    write_text(path, "\n".join(["{", *lines, _nodes_text(draft.nodes, bodies) + "}\n"]))


def _nodes_text(nodes: Iterable[Node], bodies: Mapping[Body, int]) -> str:
    def op_of(op: Op) -> Any:
        if isinstance(op, Subgraph):
            return {"op": "Subgraph", "arguments": {"body": bodies[op.body], "number": op.number}}
        return _plain(op)

    entries = (
        op_of(node.op)
        | {"inputs": _plain(node.inputs), "outputs": node.outputs}
        | {"layer": node.layer, "phase": node.phase}
        for node in nodes
    )
    return "\n".join(['"nodes": [', ",\n".join(map(json.dumps, entries)), "]"])


def _body_text(body: Body) -> str:
    inputs = {name: _plain(body.specs[name])["spec"] for name in body.inputs}
    head = json.dumps({"name": body.name, "inputs": inputs, "outputs": body.outputs})
    return f"{head[:-1]}, {_nodes_text(body.nodes, {})}}}"


def _plain(value: Any) -> Any:
    if isinstance(value, Op):
        arguments = {f.name: _plain(getattr(value, f.name)) for f in fields(value)}  # type: ignore[arg-type]
        return {"op": saved_name(type(value)), "arguments": arguments}
    if isinstance(value, TensorSpec):
        spec: dict[str, Any] = {"shape": value.shape, "dtype": value.dtype, "format": value.format}
        spec |= {"groups": value.groups} if value.groups > 1 else {}
        return {"spec": spec | ({"c0": value.c0} if value.c0 * value.itemsize != BLOCK else {})}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}  # JSON has no such numbers
    if not isinstance(value, str | int | float | None):
        raise ArgumentError(f"an op has the argument {shown(value)}, which cannot be saved")
    return value


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _SavedNode(_Strict):
    op: str
    arguments: dict[str, Any] = {}
    inputs: list[Any]
    outputs: list[str | None]
    layer: str = ""
    phase: Literal["", "forward", "backward", "optimizer"] = ""


class _SavedBody(_Strict):
    name: str
    inputs: dict[str, dict[str, Any]]
    outputs: list[str]
    nodes: list[Any]


class _Saved(_Strict):
    format: str
    version: int
    name: str
    about: str = ""
    edges: bool = True
    fractal: bool = False
    fuse: bool = False
    fused_optimizer: bool = False
    skipped: dict[str, NonNegativeInt] = {}
    inputs: list[str]
    outputs: dict[str, str]
    state: dict[str, str] = {}
    counters: dict[str, float] = {}
    tensors: dict[str, dict[str, Any]]
    orders: dict[str, list[int]] = {}
    constants: dict[str, str] = {}
    recipe: dict[str, Any] = {}
    anatomy: dict[str, Any] | None = None
    subgraphs: list[_SavedBody] = []
    nodes: list[Any]


def read_json(path: PathLike) -> Any:
    data = read_bytes(path, limits.NETWORK_FILE_BYTES)
    with _at(str(path)):
        try:
            return json.loads(data)
        except json.JSONDecodeError as error:
            raise ArgumentError(f"line {error.lineno}: this is not JSON: {error.msg}") from None


def load(path: PathLike, tree: Any) -> tuple[Draft, str, bool, bool]:
    """From a file's JSON: the network, its name, and whether it is fractal and fused."""
    with _at(str(path)):
        if not isinstance(tree, dict) or tree.get("format") != _FORMAT:
            raise ArgumentError(
                f'this is no saved network, which has "format": "{_FORMAT}", '
                'and no config.json, which has "model_type"'
            )
        if tree.get("version") not in _READS:
            version = shown(tree.get("version"))
            hint = ", as a number without quotes" * isinstance(tree.get("version"), str)
            raise ArgumentError(f"version is {version}, but this npusim reads 1 and 2" + hint)
        saved = _Saved.model_validate(tree)
        if len(saved.nodes) > limits.NODES:
            raise ArgumentError(f"it has {len(saved.nodes):,} nodes; the limit is {limits.NODES:,}")
        return _draft(saved), saved.name, saved.fractal, saved.fuse


@contextmanager
def _at(where: str) -> Iterator[None]:
    """Name the place in any refusal. Ops check what people pass them; a file may hold anything."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = shown(".".join(map(str, first["loc"])))
        raise ArgumentError(f"{where}: {key}: {first['msg'].lower()}") from None
    except Error as error:
        raise ArgumentError(f"{where}: {error}") from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        AssertionError,
        RecursionError,
        NotImplementedError,
    ) as error:
        raise ArgumentError(f"{where}: it is malformed: {shown(str(error))}") from None


def _draft(saved: _Saved) -> Draft:
    draft = Draft(saved.edges)
    draft.about = saved.about
    draft.skipped.update(saved.skipped)
    draft.counters, draft.fused_optimizer = saved.counters, saved.fused_optimizer
    if stray := saved.counters.keys() - saved.state.keys():
        raise ArgumentError(f'the counter {shown(min(stray))} is missing from "state"')
    # State that is also an input has no first step to start from: a run must give it.
    state = (name for name in saved.state if name not in saved.inputs)
    for name in (*saved.inputs, *state, *saved.constants):
        with _at(f"tensor {shown(name)}"):
            if name not in saved.tensors:
                raise ArgumentError('it is missing from "tensors"')
            spec = draft.tensor(TensorSpec(**saved.tensors[name]), name).spec
            if saved.edges and spec != TensorSpec(spec.shape, spec.dtype):
                raise ArgumentError(f"format is {spec.format}, but must be plain: leave it out")
            if name in saved.orders:
                draft.orders[name] = permutation("its order", saved.orders[name], spec.shape)
            if name in saved.constants:
                data = base64.b64decode(saved.constants[name], validate=True)
                array = np.frombuffer(data, numpy_dtype(spec.dtype))
                draft.constants[name] = array.reshape(spec.shape) if data else array
    draft.inputs = saved.inputs
    _add_all(draft, saved.nodes, list(map(_body, saved.subgraphs)))
    if size_of(draft.nodes) > limits.NODES:
        raise ArgumentError(f"it has {size_of(draft.nodes):,} ops; the limit is {limits.NODES:,}")
    for name, tensor in (*saved.outputs.items(), *saved.state.items()):
        if tensor not in draft.specs:
            raise ArgumentError(f"{shown(name)} is the tensor {shown(tensor)}, which no node gives")
    draft.outputs, draft.state = saved.outputs, saved.state
    with _at("recipe"):
        draft.recipe = read_recipe(saved.recipe)
    with _at("anatomy"):
        draft.anatomy = _anatomy(draft, saved.anatomy)
    return draft


def _anatomy(draft: Draft, saved: Mapping[str, Any] | None) -> Anatomy:
    if saved is None:  # version 1 tells these by their names alone
        data = (n for n in draft.inputs if re.fullmatch(r"input\d+", n) and draft.specs[n].shape)
        gradients = {
            n: draft.outputs[f"grad.{n}"] for n in draft.inputs if f"grad.{n}" in draft.outputs
        }
        changed = (n for n in draft.inputs if n in draft.outputs and n not in gradients)
        return Anatomy(
            tuple(data), gradients=gradients, carried={n: draft.outputs[n] for n in changed}
        )
    anatomy = TypeAdapter(Anatomy).validate_python(saved)
    for weight in anatomy.quantised.values():
        quant_named(weight.quant)
    for name in (
        *anatomy.data,
        *anatomy.gradients,
        *anatomy.carried,
        *anatomy.shardings,
        *anatomy.quantised,
        *anatomy.caches,
        *anatomy.tensors,
    ):
        if name not in draft.specs:
            raise ArgumentError(f"the network has no tensor {shown(name)}")
    return anatomy


def _body(saved: _SavedBody) -> Body:
    draft = Draft()
    with _at(f"subgraph {shown(saved.name)}"):
        for name, spec in saved.inputs.items():
            draft.tensor(TensorSpec(**spec), name)
        _add_all(draft, saved.nodes, ())
        for name in set(saved.outputs) - draft.specs.keys():
            raise ArgumentError(f"no node gives its output {shown(name)}")
    return Body(
        saved.name, tuple(saved.inputs), tuple(draft.nodes), tuple(saved.outputs), draft.specs
    )


def _add_all(draft: Draft, entries: Sequence[Any], bodies: Sequence[Body]) -> None:
    for number, entry in enumerate(entries):
        known = entry if isinstance(entry, dict) else {}
        with _at(
            f"node {number} ({shown(known.get('op'))} of layer {shown(known.get('layer', ''))})"
        ):
            _add(draft, _SavedNode.model_validate(entry), bodies)


def _add(draft: Draft, saved: _SavedNode, bodies: Sequence[Body]) -> None:
    if saved.op == "Subgraph":
        body = bodies[whole("body", saved.arguments.get("body"), 0, len(bodies) - 1)]
        op = Subgraph(body, saved.arguments.get("number", 0))
    else:
        op = _restored({"op": saved.op, "arguments": saved.arguments})
    inputs = _restored(saved.inputs)
    for name in inputs:
        if not isinstance(name, int | float | None) and (
            not isinstance(name, str) or name not in draft.specs
        ):
            raise ArgumentError(f"its input {shown(name)} is given by no earlier node")
    specs = [draft.specs[name] if isinstance(name, str) else name for name in inputs]
    if draft.edges:
        results = draft.infer(op, specs)
        if len(results) != len(saved.outputs):
            raise ArgumentError(f"it names {len(saved.outputs)} outputs, but has {len(results)}")
        for name, spec in zip(saved.outputs, results, strict=True):
            if name is not None and spec is None:
                raise ArgumentError(f"it does not give the output {shown(name)}")
            if name is not None and spec is not None:
                draft.tensor(spec, name)
    else:
        input_specs(op, specs)
    draft.nodes.append(Node(op, inputs, tuple(saved.outputs), saved.layer, saved.phase))


def _restored(value: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ArgumentError(f"its arguments are nested more than {_DEEPEST} deep")
    if isinstance(value, list):
        return tuple(_restored(item, depth + 1) for item in value)
    if not isinstance(value, dict):
        return value
    if "spec" in value:
        return TensorSpec(**value["spec"])
    if "float" in value:
        return float(value["float"])
    kind = value["op"]
    if "." in kind and kind not in OPS:
        raise ArgumentError(
            f"the op {shown(kind)} is not one of ours; load the network from Python, after "
            "importing or defining that class"
        )
    if "." not in kind and (kind not in OPS or kind.startswith(("_", "Fused", "Subgraph"))):
        raise unknown("op", kind, OPS)
    arguments = {name: _restored(item, depth + 1) for name, item in value["arguments"].items()}
    return OPS[kind](**arguments)
