"""What a call can reach beside its arguments: attributes, closures and globals.

They give the tensors that it closes over their names, and are put back as they were afterwards.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .tensors import local_of

_DEEPEST = 6  # steps from a module or an argument
_MOST_ITEMS = 2000  # of one container that are looked into: it may be a whole data set
_PLAIN = (str, bytes, int, float, type(None), type, ModuleType, np.ndarray, torch.dtype)
_CONTAINERS = (dict, list, set, deque)
_OF_A_MODULE = ("_parameters", "_buffers", "_modules")
# Their objects, such as loggers and queues, count for themselves.
_STANDARD = sys.stdlib_module_names - {"__main__", "argparse", "types"}


class Place(NamedTuple):
    name: str
    holder: Any  # holder[key] is the thing, if it is a dict or a list
    key: Any
    of_model: bool = False  # it lies in the model's attributes
    kept: bool = False  # whatever the call changes in it is undone
    of_inputs: bool = False
    depth: int = 0
    watched: bool = True  # a Python number that changes in it may change the next step
    of_optimizer: bool = False  # its single numbers are traced


class _Watched(NamedTuple):
    place: Place
    holder: Any
    before: list[tuple[Any, Any]]


class Surroundings:
    """`modules` has each module that was found by its name, and `places` each tensor by its id."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], *others: Any) -> None:
        self.modules: dict[Any, Place] = {}
        self.places: dict[int, Place] = {}
        self.parameters: list[Any] = []
        self._undo: list[Callable[[], None]] = []
        self._watched: list[_Watched] = []
        self._cells: list[tuple[str, CellType, Any]] = []
        self._seen: dict[int, Any] = {}  # the thing keeps its id its own
        is_module = isinstance(model, torch.nn.Module)
        self._walk([(model, Place("", None, None, is_module, is_module))])
        self._walk((x, Place(name, None, None, False, True, True)) for name, x in inputs.items())
        self._walk((other, Place("", None, None)) for other in others)

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()
        for watched in self._watched:
            for key, old in _changed_in(watched):
                watched.holder[key] = old
        for _, cell, old in self._cells:
            cell.cell_contents = old

    def changed_numbers(self) -> list[str]:
        """The names of the Python numbers that are no longer as they were, and are not traced."""
        names = [name for name, cell, old in self._cells if _differs(old, cell.cell_contents)]
        for watched in self._watched:
            names += [_name(watched.place, key) for key, _ in _changed_in(watched)]
        return names

    def _walk(self, roots: Iterable[tuple[Any, Place]]) -> None:
        waiting = deque(roots)
        while waiting:
            thing, place = waiting.popleft()
            if isinstance(thing, _PLAIN) or id(thing) in self._seen or place.depth > _DEEPEST:
                continue
            self._seen[id(thing)] = thing
            waiting += self._visit(thing, place)

    def _visit(self, thing: Any, place: Place) -> Iterator[tuple[Any, Place]]:
        apart = Place("", None, None, depth=place.depth + 1, watched=place.watched)
        if isinstance(thing, torch.Tensor):
            self.places[id(thing)] = place
            if isinstance(thing, torch.nn.Parameter):
                self.parameters.append(thing)
            hooks = thing._backward_hooks or {}, thing._post_accumulate_grad_hooks or {}
            yield from ((hook, apart) for own in hooks for hook in own.values())
        elif isinstance(thing, torch.nn.Module):
            yield from self._visit_module(
                thing, place._replace(kept=True, depth=0, watched=True, of_optimizer=False)
            )
        elif isinstance(thing, FunctionType):
            yield from self._visit_function(thing, apart)
        elif isinstance(thing, MethodType | partial):
            bound = (
                [thing.func, *thing.args, thing.keywords]
                if isinstance(thing, partial)
                else [thing.__func__, thing.__self__]
            )
            yield from ((part, apart) for part in bound)
        elif isinstance(thing, random.Random):
            self._undo.append(partial(thing.setstate, thing.getstate()))
        elif isinstance(thing, np.random.Generator | np.random.RandomState):
            bits = thing._bit_generator  # type: ignore[union-attr]
            self._undo.append(partial(setattr, bits, "state", bits.state))
        elif isinstance(thing, (*_CONTAINERS, tuple)):
            yield from self._items(thing, place)
        elif hasattr(thing, "__dict__"):
            yield from self._visit_object(thing, place)

    def _visit_object(self, thing: Any, place: Place) -> Iterator[tuple[Any, Place]]:
        is_optimizer = isinstance(thing, torch.optim.Optimizer)
        # Another object may be a logger or a queue, whose changes are not ours to undo.
        kept = place.of_inputs or is_optimizer or isinstance(thing, LRScheduler)
        is_standard = type(thing).__module__.partition(".")[0] in _STANDARD
        # ExponentialLR's next rate follows from the last one, whatever its count of steps.
        watched = place.watched and not is_standard and type(thing) is not ExponentialLR
        place = place._replace(kept=kept, watched=watched, of_optimizer=is_optimizer)
        yield from self._items(vars(thing), place)
        if is_optimizer:
            for hooks in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
                yield from ((hook, Place("", None, None)) for hook in hooks.values())

    def _visit_module(self, module: Any, place: Place) -> Iterator[tuple[Any, Place]]:
        self.modules[module] = place
        for own in _OF_A_MODULE:
            yield from self._items(vars(module)[own], place, None)
        for thing, inner in self._items(vars(module), place, None):
            if inner.key not in _OF_A_MODULE:
                yield thing, inner
        yield type(module).forward, Place("", None, None)

    def _visit_function(self, function: Any, place: Place) -> Iterator[tuple[Any, Place]]:
        if (function.__module__ or "").partition(".")[0] in ("torch", "npusim"):
            yield getattr(function, "__wrapped__", None), place
            return
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # a cell is empty until its variable is set
                self._undo.append(partial(_restore_cell, cell, cell.cell_contents))
                if place.watched and _is_number(cell.cell_contents):
                    self._cells.append((name, cell, cell.cell_contents))
                yield cell.cell_contents, place._replace(name=name)
        yield function.__defaults__, place
        space = function.__globals__
        self._keep(space, place)
        for name in _names_in(function.__code__):
            yield space.get(name), place._replace(name=name)

    def _items(
        self, holder: Any, place: Place, most: int | None = _MOST_ITEMS
    ) -> Iterator[tuple[Any, Place]]:
        self._keep(holder, place)
        for key, thing in islice(_entries(holder), most):
            if not isinstance(thing, _PLAIN):
                name = _name(place, key)
                yield (
                    thing,
                    place._replace(name=name, holder=holder, key=key, depth=place.depth + 1),
                )

    def _keep(self, holder: Any, place: Place) -> None:
        if isinstance(holder, _CONTAINERS) and -id(holder) not in self._seen:
            self._seen[-id(holder)] = holder
            before = list(_entries(holder))
            self._undo.append(partial(_restore, holder, before, place.kept))
            if place.watched and not place.of_inputs and not isinstance(holder, set):
                self._watched.append(_Watched(place, holder, before))


def _name(place: Place, key: Any) -> str:
    own = key if isinstance(key, str | int) else "item"
    return f"{place.name}.{own}" if place.name else str(own)


def _is_number(thing: Any) -> bool:
    """Or a tuple of them, such as Adam's betas."""
    parts = thing if isinstance(thing, tuple) and thing else (thing,)
    return all(isinstance(part, Number) for part in parts)


def _differs(old: Any, new: Any) -> bool:
    return old is not new and not (_is_number(new) and np.array_equal(old, new))


def _changed_in(watched: _Watched) -> Iterator[tuple[Any, Any]]:
    """The key and the old value of each number that has changed."""
    place, holder, entries = watched
    if not isinstance(holder, dict) and len(holder) != len(entries):  # a log, not a counter
        return
    before = dict(entries)
    for key, new in _entries(holder):
        old = before.get(key)
        if old is new or place.of_optimizer and not isinstance(old, tuple):
            continue
        # A module may make its counter in its first call.
        is_made = old is None and place.kept and isinstance(new, Number)
        if is_made or _is_number(old) and _differs(old, new):
            yield key, old


def _entries(holder: Any) -> Iterable[tuple[Any, Any]]:
    return list(dict.items(holder)) if isinstance(holder, dict) else enumerate(list(holder))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _restore(holder: Any, before: list[tuple[Any, Any]], always: bool) -> None:
    now, old = list(_entries(holder)), {id(thing) for _, thing in before}
    same = len(now) == len(before) and all(a[1] is b[1] for a, b in zip(now, before, strict=True))
    if same or not always and not any(_is_traced(x) for _, x in now if id(x) not in old):
        return
    things = [thing for _, thing in before]
    if isinstance(holder, dict):  # not emptied first: it may be the globals of running code
        for key in holder.keys() - dict(before).keys():
            holder.pop(key)
        holder.update(before)
    else:
        holder.clear()
        holder.update(things) if isinstance(holder, set) else holder.extend(things)


def _restore_cell(cell: CellType, before: Any) -> None:
    if cell.cell_contents is not before and _is_traced(cell.cell_contents):
        cell.cell_contents = before


def _is_traced(thing: Any, depth: int = 0) -> bool:
    if isinstance(thing, (torch.Tensor, *_PLAIN)) or depth > _DEEPEST:
        return isinstance(local_of(thing), FunctionalTensor)
    holder = thing if isinstance(thing, (*_CONTAINERS, tuple)) else getattr(thing, "__dict__", {})
    return any(_is_traced(inner, depth + 1) for _, inner in islice(_entries(holder), _MOST_ITEMS))
