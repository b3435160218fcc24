"""ONNX's LSTM, GRU and RNN, unrolled over time as PyTorch's are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from npusim import ops
from npusim.base.errors import shown
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Value
from npusim.ops.operators.special import Elu

from ...shaping import expand, positions, reshape, source, swap
from ..site import Invalid, Rule, Site
from .sequences import stacked, unstacked

Activation = Callable[[Value], Any]


def _affine(x: Value, alpha: float, beta: float) -> Any:
    return ops.Add()(ops.Mul()(x, alpha), beta)


# Each takes x, and as many of alpha and beta as it has defaults for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    **{
        name.lower(): (getattr(ops, name)(), ()) for name in ("Relu", "Tanh", "Sigmoid", "Softplus")
    },
    "affine": (_affine, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: ops.LeakyRelu(a)(x), (0.01,)),
    "thresholdedrelu": (lambda x, a: ops.Where()(ops.Compare("gt")(x, a), x, 0.0), (1.0,)),
    "scaledtanh": (lambda x, a, b: ops.Mul()(ops.Tanh()(ops.Mul()(x, b)), a), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: ops.Clamp(0, 1)(_affine(x, a, b)), (0.2, 0.5)),
    "elu": (lambda x, a: Elu(a)(x), (1.0,)),
    "softsign": (lambda x: ops.Div()(x, ops.Add()(ops.Abs()(x), 1)), ()),
}


class _Cell(NamedTuple):
    """What one direction applies at each time."""

    n: Site
    weight: Value
    bias: Any
    peepholes: Sequence[Any]
    activations: Sequence[Activation]

    def gate(self, place: int, x: Value) -> Any:
        limit = self.n.get("clip")
        return self.activations[place](x if limit is None else ops.Clamp(-limit, limit)(x))

    def product(self, h: Value, rows: slice = slice(None)) -> Any:
        weight, bias = (
            x if x is None or rows == slice(None) else ops.Slice(0, rows.start, rows.stop)(x)
            for x in (self.weight, self.bias)
        )
        return ops.MatMul(transpose_b=True)(h, weight, bias)


def _parts(x: Value, count: int) -> Any:
    return ops.Split([x.shape[-1] // count] * count, -1)(x)


def _rnn(cell: _Cell, x: Value, h: Value) -> list[Any]:
    return [cell.gate(0, ops.Add()(x, cell.product(h)))]


def _gru(cell: _Cell, x: Value, h: Value) -> list[Any]:
    size, reset_last = h.shape[1], cell.n.get("linear_before_reset")
    x_update, x_reset, x_new = _parts(x, 3)
    own = _parts(cell.product(h), 3) if reset_last else _parts(cell.product(h, slice(2 * size)), 2)
    update, reset = (
        cell.gate(0, ops.Add()(a, b)) for a, b in ((x_update, own[0]), (x_reset, own[1]))
    )
    if reset_last:
        recalled = ops.Mul()(reset, own[2])
    else:
        recalled = cell.product(ops.Mul()(reset, h), slice(2 * size, None))
    new = cell.gate(1, ops.Add()(x_new, recalled))
    return [ops.Add()(new, ops.Mul()(update, ops.Sub()(h, new)))]


def _lstm(cell: _Cell, x: Value, h: Value, c: Value) -> list[Any]:
    sums = _parts(ops.Add()(x, cell.product(h)), 4)  # input, output, forget, and the new values

    def gate(place: int, seen: Value) -> Any:
        peep = ops.Mul()(seen, cell.peepholes[place]) if cell.peepholes else None
        return cell.gate(0, ops.Add()(sums[place], peep) if peep else sums[place])

    admit = gate(0, c)
    keep = ops.Sub()(1.0, admit) if cell.n.get("input_forget") else gate(2, c)
    c = ops.Add()(ops.Mul()(keep, c), ops.Mul()(admit, cell.gate(1, sums[3])))
    return [ops.Mul()(gate(1, c), cell.activations[2](c)), c]


# One time step, the number of its gates, and its default activations.
_KINDS: dict[str, tuple[Callable[..., list[Any]], int, tuple[bytes, ...]]] = {
    "RNN": (_rnn, 1, (b"Tanh",)),
    "GRU": (_gru, 3, (b"Sigmoid", b"Tanh")),
    "LSTM": (_lstm, 4, (b"Sigmoid", b"Tanh", b"Tanh")),
}


def _activations(n: Site, directions: int) -> list[list[Activation]]:
    """Of each direction. Those that take an alpha or a beta use up the node's in turn."""
    defaults = _KINDS[n.kind][2]
    names = [name.decode(errors="replace") for name in n.get("activations", defaults * directions)]
    if len(names) < len(defaults) * directions or {*map(str.lower, names)} - {*_ACTIVATIONS}:
        raise Invalid(
            f"activations is {shown(names)}, but must be {len(defaults) * directions} of "
            f"{', '.join(_ACTIVATIONS)}"
        )
    given = [iter(n.get(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def bound(name: str) -> Activation:
        function, own = _ACTIVATIONS[name.lower()]
        arguments = list(map(next, given, own))
        return lambda x: function(x, *arguments)

    return [
        list(map(bound, names[d * len(defaults) :][: len(defaults)])) for d in range(directions)
    ]


def _require_shapes(n: Site, directions: int, batch: int, features: int) -> int:
    """Gives the size of the hidden state."""
    size: int = n.get("hidden_size") or n.raw(2).shape[-1]
    rows = _KINDS[n.kind][1] * size
    state = (batch, directions, size) if n.get("layout") else (directions, batch, size)
    wanted = {
        1: ("W", (directions, rows, features)),
        2: ("R", (directions, rows, size)),
        3: ("B", (directions, 2 * rows)),
        4: ("sequence_lens", (batch,)),
        5: ("initial_h", state),
        6: ("initial_c", state),
        7: ("P", (directions, 3 * size)),
    }
    for place, (name, shape) in wanted.items():
        found = shape if n.raw(place) is None else n.raw(place).shape
        # One sample's state or length serves all: an export at a batch of 1 leaves them so.
        shared = place in (4, 5, 6) and len(found) == len(shape)
        if found != shape and not (
            shared and all(a in (1, b) for a, b in zip(found, shape, strict=True))
        ):
            raise Invalid(f"{name} has shape {found}, but must have {shape}")
    return size


def _recurrent(n: Site) -> Any:
    way = n.choice("direction", ("forward", "reverse", "bidirectional"))
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[way]
    directions, batch_first = len(backwards), bool(n.get("layout"))

    def outer(x: Value) -> Any:
        return swap(x, 0, 1) if batch_first else x

    x = outer(n.for_cube())
    length, batch, features = x.shape
    size = _require_shapes(n, directions, batch, features)
    starts = [
        unstacked(expand(outer(given), (directions, batch, size)), 0)
        if (given := n.like(place, x))
        else [source(n.draft, ops.Fill((batch, size), 0, x.dtype))] * directions
        for place in (5, 6)[: 1 + (n.kind == "LSTM")]
    ]
    weights: list[Any] = [
        unstacked(given, 0) if (given := n.like(place, x)) else [None] * directions
        for place in (1, 2, 3, 7)
    ]
    rows, running = reshape(x, (length * batch, features)), _running(n, length)
    sequences, ends = [], []
    for d, activations in enumerate(_activations(n, directions)):
        weight, recurrence, bias, peepholes = (each[d] for each in weights)
        biases = _parts(bias, 2) if bias else (None, None)
        # The inputs of all times go through one product.
        inputs = ops.MatMul(transpose_b=True)(rows, weight, biases[0])
        times = list(zip(ops.Split([batch] * length)(inputs), running, strict=True))
        cell = _Cell(
            n, recurrence, biases[1], _parts(peepholes, 3) if peepholes else (), activations
        )
        order = -1 if backwards[d] else 1
        outputs, state = _unrolled(cell, times[::order], [start[d] for start in starts])
        sequences.append(outputs[::order])
        ends.append(state)
    n.context.model.light[f"{n.kind} gates"] += 1
    y = ops.Concat(0)(*(h for time in zip(*sequences, strict=True) for h in time))
    y = reshape(y, (length, directions, batch, size))
    last = (outer(stacked(n, state, 0)) for state in zip(*ends, strict=True))
    return ops.Permute((2, 0, 1, 3))(y) if batch_first else y, *last


def _running(n: Site, length: int) -> Sequence[Any]:
    """For each time, which samples have not ended. None if all have the full length."""
    if n.raw(4) is None or (n.is_constant(4) and set(n.numbers(4)) == {length}):
        return [None] * length
    lengths = reshape(cast_to(n.x(4), "int64"), (*n.raw(4).shape, 1))
    return unstacked(ops.Compare("lt")(positions(n.draft, (length, 1, 1), 0), lengths), 0)


def _unrolled(
    cell: _Cell, times: Sequence[tuple[Value, Any]], state: list[Any]
) -> tuple[list[Any], list[Any]]:
    """A sample that has ended keeps its state, and gives zeros."""
    outputs = []
    for x, running in times:
        new = _KINDS[cell.n.kind][0](cell, x, *state)
        outputs.append(ops.Where()(running, new[0], 0.0) if running else new[0])
        state = [
            ops.Where()(running, a, b) if running else a for a, b in zip(new, state, strict=True)
        ]
    return outputs, state


RULES: dict[str, Rule] = dict.fromkeys(_KINDS, _recurrent)
