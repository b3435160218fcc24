"""Vector instructions of the user's own, for asking what the chip would gain by them."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from npusim.base import caches
from npusim.base.errors import ArgumentError, shown

from .chip import Chip, declare_key
from .dtypes import FLOATS
from .instructions import MNEMONICS, arithmetic
from .operands import forget_operands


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
    for key, default in kind.chip_keys.items():
        declare_key(key, default)
    MNEMONICS[mnemonic] = kind
    # A notebook may define it again, with other numbers or another cost.
    forget_operands()
    caches.clear()


class _Own:
    types: ClassVar[tuple[str, ...]] = tuple(FLOATS)
    chip_keys: ClassVar[Mapping[str, float]] = {}  # new keys of every chip, with their defaults

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            _register(cls)

    def cycles_each(self, chip: Chip) -> float:
        """For 256 bytes."""
        raise NotImplementedError


class UnaryInstruction(_Own, arithmetic.Unary):
    """dst = apply(src), on float32 arrays. Give `mnemonic`, `apply` and `cycles_each`."""


class BinaryInstruction(_Own, arithmetic.Binary):
    """dst = apply(a, b), likewise."""
