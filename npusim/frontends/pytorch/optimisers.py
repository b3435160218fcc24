"""The trace of a torch.optim instance's own `step`, with its hooks, groups and state.

A step may go several ways: the first makes the state, and RAdam's sixth starts to rectify. Each
way is traced, and the host chooses between them when the network is lowered.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from npusim import ops
from npusim.base.errors import ArgumentError, shown
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.host import number_of, worked_out
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.checks import CheckValue
from npusim.ops.operators.host import Choose, HasState
from npusim.ops.operators.op import Value

from ..shaping import source
from . import aten
from .host_numbers import HostNumbers, taking_tensors
from .optimiser_state import Slot, all_of, slots_of
from .proxies import Proxies, functional, is_real
from .recording import Recorder
from .surroundings import Surroundings
from .tensors import array_of, local_of, outside, sharded_like, spec_of

_STEPS_AHEAD = 16  # that are followed on the host, to find the other ways that a step can go


class _Way(NamedTuple):
    conditions: list[Value]
    outputs: dict[str, Value]  # the tensors that it changes, and the gradients
    state: dict[str, Value]
    nodes: slice
    only_branches: bool


class _Moves(Exception):
    """These numbers of the optimiser's change from step to step, and so must be traced."""


def require_traceable(optimizer: Any) -> None:
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ArgumentError(
            f"optimizer is {name}, which runs the model again as often as its values say; time a "
            "real run with offload(step=True)"
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ArgumentError(
            f"optimizer is {name}, but the chips have no sparse gradients; use Adam"
        )


class OptimiserTrace:
    def __init__(
        self, optimizer: Any, recorder: Recorder, proxies: Proxies, gradients: Mapping[str, Any]
    ) -> None:
        self._optimizer, self._recorder, self._proxies = optimizer, recorder, proxies
        self._draft = recorder.draft
        self._names = {id(proxy.real): proxy.name for proxy in reversed(proxies.all)}
        self._gradients = {name: proxies.fake(tensor) for name, tensor in gradients.items()}
        self._start = {proxy.name: proxies.fake(proxy.traced) for proxy in proxies.all}
        self._fakes: dict[str, Any] = {}  # of the state as a step finds it, by its name
        self._slots: dict[str, str] = {}  # the state in each slot
        self._clocks: dict[Any, str] = {}

    def trace(self) -> dict[str, Value]:
        """The new parameters and the gradients. The state goes into the draft."""
        self._prepare()
        first, moving = len(self._draft.nodes), set[str]()
        with outside():
            around = Surroundings(None, {}, self._optimizer)
        while True:
            try:
                outputs = self._joined(self._ways(moving))
                break
            except _Moves as moves:
                moving.update(moves.args)
                around.restore()
                del self._draft.nodes[first:]
        self._name_layers(first)
        return outputs

    def _prepare(self) -> None:
        groups = [group for own in all_of(self._optimizer) for group in own.param_groups]
        self._draft.fused_optimizer = all(group.get("fused") for group in groups)
        for group in groups:
            # They pick the host's implementation, and each gives the same result.
            group.update({k: False for k in ("foreach", "fused", "capturable") if k in group})
            for tensor in group["params"]:
                if id(tensor) not in self._names:
                    self._names[id(tensor)] = self._unused(tensor)

    def _unused(self, tensor: Any) -> str:
        if not self._proxies.can_reach(tensor):
            with outside():
                shape = tuple(tensor.shape)
            raise ArgumentError(
                f"the optimizer has a parameter of shape {shown(shape)} that is not the model's; "
                "give it model.parameters()"
            )
        return self._proxies.of(tensor).name

    def _ways(self, moving: set[str]) -> list[_Way]:
        """From the step that the optimiser would take next."""
        draft, self._slots = self._draft, {}
        draft.counters = {}
        present = self._carry(moving, None)
        first, host = self._step(draft.counters)
        made = self._carry(moving, host)
        first.state.update(self._state_of(self._slots))
        counters = _counters_after(first, host.number)
        if not made:
            return self._later_ways([first], counters) if present else [first]
        draft.counters = counters  # so that it is timed as the steps that follow
        ways = self._later_ways([], counters)
        has_state = source(draft, HasState(tuple(made)))
        first.conditions.append(ops.Compare("eq")(has_state, False))
        for way in ways:
            way.conditions.append(has_state)
        return [first, *ways]

    def _later_ways(self, ways: list[_Way], counters: dict[str, float]) -> list[_Way]:
        for _ in range(_STEPS_AHEAD):
            if (found := self._follow(ways, counters)) is not None:
                counters = found
                continue
            if ways and not ways[-1].only_branches:  # each step would be a way of its own
                break
            way, host = self._step(counters)
            if ways and self._has_more_tensors():
                del self._draft.nodes[way.nodes]
                break
            ways.append(way)
            counters = _counters_after(way, host.number)
        return ways

    def _follow(self, ways: list[_Way], counters: Mapping[str, float]) -> dict[str, float] | None:
        """The next counters, if one of these ways is right for a step with these."""
        for way in ways:
            number = self._numbers(way, counters)
            if all(map(number, way.conditions)):
                return _counters_after(way, number)
        return None

    def _numbers(self, way: _Way, counters: Mapping[str, float]) -> Callable[[Value], float | None]:
        known = worked_out(self._draft, self._draft.nodes[way.nodes], counters)[0]
        return lambda value: number_of(self._draft, known, value.name)

    def _has_more_tensors(self) -> bool:
        slots = slots_of(self._optimizer, self._names)
        return any(torch.is_tensor(s.value) and n not in self._slots for n, s in slots.items())

    def _carry(self, moving: set[str], host: HostNumbers | None) -> list[str]:
        """Make state of what the optimiser has, or of what the step of `host` has made."""
        names, is_given = [], host is None
        for place, slot in slots_of(self._optimizer, self._names).items():
            if place in self._slots or not (torch.is_tensor(slot.value) or place in moving):
                continue
            number, name = self._number(slot.value, host), place
            if slot.key == "step" and number is not None:  # equal counts are kept once
                name = f"optimizer.step{len(self._clocks) or ''}"
                name = self._clocks.setdefault((is_given, number), name)
            if name not in self._fakes:
                self._fakes[name] = self._declare(name, slot.value, is_given)
            if number is not None and is_given:
                self._draft.counters[name] = number
            self._slots[place] = name
            names.append(name)
        return list(dict.fromkeys(names))

    def _number(self, value: Any, host: HostNumbers | None) -> float | None:
        if not torch.is_tensor(value):
            return float(value)
        if host:
            return None if value.ndim else host.number(self._proxies.value(value))
        with outside():
            return None if value.ndim or value.is_meta else float(value)

    def _declare(self, name: str, value: Any, is_given: bool) -> Any:
        draft = self._draft
        like = value if not torch.is_tensor(value) or is_real(value) else self._proxies.fake(value)
        with outside():
            like = local_of(like)
            like = like if torch.is_tensor(like) else torch.tensor(float(like), device="cpu")
            if not is_given:
                if order := aten.memory_order(like):
                    draft.orders[name] = order
                return self._recorder.fake(like, draft.tensor(spec_of(like), name))
            if not like.is_meta:
                draft.defaults[name] = array_of(like)
            return self._recorder.input(name, like)

    def _step(self, counters: Mapping[str, float]) -> tuple[_Way, HostNumbers]:
        draft, proxies, first = self._draft, self._proxies, len(self._draft.nodes)
        before = self._reset()
        host = HostNumbers(draft, proxies, counters)
        with ExitStack() as stack:
            for own in all_of(self._optimizer):
                stack.enter_context(taking_tensors(own))
            with host:
                self._optimizer.step()
        after = slots_of(self._optimizer, self._names)
        moved = [
            place
            for place, slot in before.items()
            if place not in self._slots and place in after and _differs(slot, after[place])
        ]
        if moved:
            raise _Moves(*moved)
        outputs = proxies.changed()
        for proxy in proxies.all:
            if proxy.name in self._gradients and proxy.traced.grad is not None:
                outputs[f"grad.{proxy.name}"] = proxies.value(proxy.traced.grad)
        state = self._state_of(self._slots)
        return _Way(
            host.conditions, outputs, state, slice(first, len(draft.nodes)), host.only_branches
        ), host

    def _reset(self) -> dict[str, Slot]:
        """Everything as the backward pass left it, and the state as a run gives it."""
        for proxy in self._proxies.all:
            start = self._start.get(proxy.name, proxy.fake)
            if self._proxies.fake(proxy.traced) is not start:
                with torch.no_grad():
                    proxy.traced.copy_(sharded_like(proxy.real, functional(start)))
            if proxy.name in self._gradients:
                gradient = functional(self._gradients[proxy.name])
                proxy.traced.grad = sharded_like(proxy.real, gradient)
        slots = slots_of(self._optimizer, self._names)
        for place in self._slots.keys() & slots.keys():
            holder, key, old = slots[place]
            holder[key] = sharded_like(old, functional(self._fakes[self._slots[place]]))
        return slots

    def _state_of(self, places: Mapping[str, str]) -> dict[str, Value]:
        slots, state = slots_of(self._optimizer, self._names), dict[str, Value]()
        for place, name in places.items():
            held = slots[place].value if place in slots else self._fakes[name]
            value = (
                self._proxies.value(held)
                if torch.is_tensor(held)
                else self._draft.constant(np.array(held, np.float32))
            )
            if value.name != name or name not in state:  # a clock stands for idle parameters too
                state[name] = self._fitted(name, value)
        return state

    def _fitted(self, name: str, value: Value) -> Any:
        spec: TensorSpec = self._draft.specs[name]
        if value.shape != spec.shape:
            raise ArgumentError(
                f"the optimiser's step changes the shape of {shown(name)}, from {spec.shape} to "
                f"{value.shape}; time a real run with offload(step=True)"
            )
        return cast_to(value, spec.dtype)

    def _joined(self, ways: list[_Way]) -> dict[str, Value]:
        draft = self._draft
        taken = [reduce(ops.Bitwise("and"), way.conditions) for way in ways if way.conditions]
        if taken:
            check = CheckValue(True, "the optimiser's test of the number of its step")
            draft.apply(check, reduce(ops.Bitwise("or"), taken))

        def chosen(values: list[Value]) -> Value:
            found = values[-1]
            for condition, value in reversed(list(zip(taken, values[:-1], strict=False))):
                found = found if value == found else Choose()(condition, value, found)
            return found

        def start(name: str) -> Any:
            own = self._gradients.get(name.removeprefix("grad."))
            return self._recorder.value(own) if name not in draft.specs else draft.value(name)

        for name in dict.fromkeys(self._slots.values()):
            new = chosen([way.state.get(name) or start(name) for way in ways])
            if new.name != name or name not in draft.inputs:
                draft.state[name] = new.name
        counted = _counters_after(ways[-1], self._numbers(ways[-1], draft.counters))
        draft.counters = {
            name: n for name, n in draft.counters.items() if name in counted.keys() & draft.state
        }
        names = dict.fromkeys(name for way in ways for name in way.outputs)
        return {
            name: chosen([way.outputs.get(name) or start(name) for way in ways]) for name in names
        }

    def _name_layers(self, first: int) -> None:
        """A node that works on one parameter's tensors belongs to that parameter's layer."""
        owners = {self._recorder.value(self._start[name]).name: name for name in self._gradients}
        owners |= {self._recorder.value(fake).name: name for name, fake in self._gradients.items()}
        for state in self._fakes:
            if (name := state.removeprefix("optimizer.").rpartition(".")[0]) in self._gradients:
                owners[state] = name
        nodes = self._draft.nodes
        for number, node in enumerate(nodes[first:], first):
            own = {owners[name] for name in node.reads if name in owners}
            if len(own) == 1:
                owners |= dict.fromkeys(node.writes, name := own.pop())
                nodes[number] = node._replace(layer=name.rpartition(".")[0] or name)


def _counters_after(way: _Way, number: Callable[[Value], float | None]) -> dict[str, float]:
    """The state that the host works out by itself."""
    found = {name: number(value) for name, value in way.state.items() if not value.shape}
    return {name: value for name, value in found.items() if value is not None}


def _differs(before: Slot, after: Slot) -> bool:
    return bool(torch.is_tensor(after.value) or before.value != after.value)
