"""Whether a kernel counts a `core.loop`'s iterations in Python, so that they may differ."""

import dis
import itertools
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from numbers import Number
from operator import length_hint
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from .tracing import run_kernel

Path = tuple[Hashable, ...]  # a function, its variable, and places within that
State = dict[Path, Any]

_LONGEST = 4  # of a path
_MOST_ITEMS = 64  # of one container
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")


class Iterations:
    """It calls `on_wrapped` unless a plain `for` takes it: `enumerate` and `zip` do not."""

    def __init__(self, indices: Iterator[Any], on_wrapped: Callable[[], None]) -> None:
        self._indices, self._on_wrapped = indices, on_wrapped

    def __iter__(self) -> Iterator[Any]:
        frame = sys._getframe(1)
        if frame.f_lasti not in _for_loops(frame.f_code):
            self._on_wrapped()
        return self._indices

    def __next__(self) -> Any:
        self._on_wrapped()
        return next(self._indices)


@lru_cache(256)
def _for_loops(code: CodeType) -> frozenset[int]:
    names = ("GET_ITER", "GET_YIELD_FROM_ITER")
    return frozenset(x.offset for x in dis.get_instructions(code) if x.opname in names)


@lru_cache(256)
def _collects(code: CodeType, offset: int) -> bool:
    """Whether the loop at `offset` is a comprehension, whose result grows in no variable."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    inlined = (
        a.opname in _COLLECTING and "JUMP" in b.opname and b.argval == offset for a, b in pairs
    )
    return code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>") or any(inlined)


def python_state(frame: FrameType | None) -> State:
    """The plain values that the kernel's frames can see, from this one outwards."""
    state: State = {}
    if frame and _collects(frame.f_code, frame.f_lasti):
        state[()] = object()  # equal to no other
    while frame and frame.f_code is not run_kernel.__code__:
        named = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
        for name, thing in (named | dict(frame.f_locals)).items():
            state.update(_plain(thing, (frame.f_code, name)))
        frame = frame.f_back
    return state


def agree(first: State, second: State) -> bool:
    """A number may give way to a tile, as the start of a running sum does."""
    return all(first[path] == second[path] for path in first.keys() & second.keys())


def _plain(thing: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Nothing for a tile, a slice of a tensor or a symbolic index."""
    is_ours = type(thing).__module__.startswith("npusim.")
    if is_ours or len(path) > _LONGEST or isinstance(thing, type | ModuleType | FunctionType):
        return
    if isinstance(thing, Number | str | range | np.bool_ | itertools.count):
        yield path, repr(thing)
    elif isinstance(thing, np.ndarray):
        yield path, thing.flat[:_MOST_ITEMS].tobytes()
    elif isinstance(thing, GeneratorType):
        yield from _plain(thing.gi_frame and dict(thing.gi_frame.f_locals), path)
    elif isinstance(thing, list | tuple | set | dict | deque):
        yield path, len(thing)
        items = thing.values() if isinstance(thing, dict) else thing
        for place, item in enumerate(itertools.islice(items, _MOST_ITEMS)):
            yield from _plain(item, (*path, place))
    elif isinstance(thing, Iterator):
        yield path, length_hint(thing)
    elif hasattr(thing, "__dict__"):
        yield from _plain(vars(thing), path)
