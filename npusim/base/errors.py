"""The errors that npusim raises on purpose, and helpers that word them."""

import difflib
import importlib
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class Error(Exception):
    """Every refusal. The message says what to change."""


class ArgumentError(Error, ValueError):
    """A refusal of an argument, or of the content of a file."""


class OutOfRangeError(ArgumentError, IndexError):
    """An index among the values of a run lies outside its axis."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


def shown(value: object) -> str:
    """A user's value, short and on one line."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def unknown(kind: str, value: object, allowed: Iterable[str]) -> ArgumentError:
    """The error for a name that is not among `allowed`, with the nearest one suggested."""
    names = list(allowed)
    near = difflib.get_close_matches(str(value)[:80].lower(), names, n=1)
    advice = [f"did you mean {near[0]!r}?"] if near else []
    if len(names) <= 16 or not near:
        advice.append(f"allowed: {', '.join(names[:80]) or 'none'}")
    return ArgumentError(f"unknown {kind} {shown(value)}; {' '.join(advice)}")


@contextmanager
def in_layer(name: object) -> Iterator[None]:
    """Name the layer in any refusal raised inside."""
    try:
        yield
    except Error as error:
        if name == "":
            raise
        raise type(error)(f"layer {shown(name)}: {error}") from None


def whole(name: str, value: Any, least: int | None = 0, most: int | None = None) -> int:
    """`value` as an int, refused unless it is a whole number in range."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    low, high = -(2**48) if least is None else least, 2**48 if most is None else most
    if number is not None and low <= number <= high:
        return number
    if least is not None and (number is None or number < low) and most is None:
        bounds = f" of at least {low}"
    else:
        bounds = f" from {low:,} to {high:,}"
    raise ArgumentError(f"{name} is {shown(value)}, but must be a whole number{bounds}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a heavy dependency late, naming its install command if it is missing."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs the {module} package: run `pip install {module}`, "
            f'or `pip install ".[{extra}]"` in a clone of npusim'
        ) from error
