"""Vector instructions of the user's own, for asking what the chip would gain by them."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from npusim.base import caches
from npusim.base.errors import ArgumentError, shown

from .chip import Chip, declare_key
from .dtypes import FLOATS, Array
from .instructions import MNEMONICS, arithmetic
from .instructions.base import Cost
from .instructions.vector import repeat_cost
from .operands import forget_operands

_MOST_CYCLES = 1e9  # as for a chip key


def _register(kind: Any) -> None:
    mnemonic = vars(kind).get("mnemonic")
    if not isinstance(mnemonic, str) or not re.fullmatch(r"v[a-z0-9_]+", mnemonic):
        raise ArgumentError(
            f"the mnemonic of {kind.__name__} is {shown(mnemonic)}, but must be v and then small "
            'letters, such as "vgelu"'
        )
    if mnemonic in MNEMONICS and not issubclass(MNEMONICS[mnemonic], _Own):
        raise ArgumentError(f"{mnemonic} is an instruction already; choose another mnemonic")
    if not callable(getattr(kind, "apply", None)) or kind.cycles_each is _Own.cycles_each:
        raise ArgumentError(f"{kind.__name__} needs apply(...) and cycles_each(self, chip)")
    sources = ("a", "b") if issubclass(kind, arithmetic.Binary) else ("src",)
    _require_takes(kind, "apply", sources)
    _require_takes(kind, "cycles_each", ("self", "chip"))
    if not isinstance(kind.chip_keys, Mapping):
        raise ArgumentError(
            f"chip_keys of {kind.__name__} is {shown(kind.chip_keys)}, but must be a dict of keys "
            'and their defaults, such as {"vector.gelu_cycles": 4}'
        )
    for key, default in kind.chip_keys.items():
        declare_key(key, default)
    MNEMONICS[mnemonic] = kind
    # A notebook may define it again, with other numbers or another cost.
    forget_operands()
    caches.clear()


def _require_takes(kind: type, name: str, arguments: tuple[str, ...]) -> None:
    function, wanted = getattr(kind, name), f"{name}({', '.join(arguments)})"
    if not callable(function):
        raise ArgumentError(
            f"{name} of {kind.__name__} is {shown(function)}, but must be a function, {wanted}"
        )
    if isinstance(function, np.ufunc):
        if function.nin != len(arguments):  # it would take a further one as its output
            raise ArgumentError(
                f"{name} of {kind.__name__} is np.{function.__name__}, but must be like {wanted}"
            )
        return
    try:
        signature = inspect.signature(function)
    except ValueError:  # it is written in C, and does not say
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ArgumentError(
            f"{name} of {kind.__name__} takes ({', '.join(signature.parameters)}), but must be "
            f"{wanted}"
        ) from None


def _applied(kind: Any, *sources: Array) -> Array:
    """On copies, as a float32 source is the buffer itself, which `apply` may write to."""
    shape, result = sources[0].shape, kind.apply(*(source.copy() for source in sources))
    is_array = isinstance(result, np.ndarray)
    if is_array and result.shape == shape and np.can_cast(result.dtype, float, "same_kind"):
        return result  # type: ignore[no-any-return]
    given = f"{result.dtype} of shape {result.shape}" if is_array else shown(result)
    raise ArgumentError(
        f"apply of {kind.__name__} gives {given}, but must give an array of real numbers with its "
        f"source's shape, {shape}"
    )


class _Own:
    types: ClassVar[tuple[str, ...]] = tuple(FLOATS)
    chip_keys: ClassVar[Mapping[str, float]] = {}  # new keys of every chip, with their defaults

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            _register(cls)

    def cycles_each(self, chip: Chip) -> float:
        """For 256 bytes."""
        raise NotImplementedError

    def cost(self: Any, chip: Chip) -> Cost:
        cycles = self.cycles_each(chip)
        is_number = isinstance(cycles, Real) and not isinstance(cycles, bool)
        if not is_number or not 0 <= cycles <= _MOST_CYCLES:
            raise ArgumentError(
                f"cycles_each of {type(self).__name__} gives {shown(cycles)}, but must give a "
                "number from 0 to 1e9"
            )
        return repeat_cost(self, chip, float(cycles))

    def _function(self) -> Callable[..., Any]:
        return partial(_applied, type(self))


class UnaryInstruction(_Own, arithmetic.Unary):
    """dst = apply(src), on float32 arrays. Give `mnemonic`, `apply` and `cycles_each`."""


class BinaryInstruction(_Own, arithmetic.Binary):
    """dst = apply(a, b), likewise."""
