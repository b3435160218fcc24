"""An instruction's operands, and the values that each takes from Python or from assembly text."""

from collections.abc import Callable, Hashable
from dataclasses import Field, fields
from functools import cache
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError, shown, whole

from . import dtypes
from .instructions import MNEMONICS, Instruction
from .memory import Address
from .packing import BITS


@cache
def operands(mnemonic: str) -> dict[str, Field[Any]]:
    return {field.name: field for field in fields(MNEMONICS[mnemonic])}


@cache
def address_operands(mnemonic: str) -> tuple[str, ...]:
    return tuple(name for name, field in operands(mnemonic).items() if field.type is Address)


@cache
def text_defaults(mnemonic: str) -> list[tuple[str, object]]:
    """The value of each operand that assembly text leaves out. A flag's id never is."""
    return [(name, None if name == "id" else f.default) for name, f in operands(mnemonic).items()]


def convert(operand: Field[Any], value: Any) -> Any:
    """`value` as the operand's type, or an error that says what it takes."""
    name, kind = operand.name, operand.type
    if kind is int:
        return whole(name, value, None)
    if kind is Address and isinstance(value, Address):
        return Address(value.space, whole(f"the offset of {name}", value.offset, None))
    if kind is bool and isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    if kind is float and isinstance(value, Real):
        return float(value)
    if (
        kind is str
        and (name.endswith("dtype") or name == "atomic")
        and value not in ("", "hf32", *BITS)
    ):
        return dtypes.canonical(value, name)
    if kind is str and isinstance(value, str):
        return value.lower()
    wanted = {Address: "an address", bool: "true or false", float: "a number", str: "a name"}
    raise ArgumentError(f"{name} is {shown(value)}, but must be {wanted[kind]}")  # type: ignore[index]


@cache
def values_of(mnemonic: str) -> Callable[[Instruction], Hashable]:
    """Gets what is equal for instructions that do the same."""
    names = (
        f"{field.name}.{part}" if part else field.name
        for field in operands(mnemonic).values()
        for part in (("space", "offset") if field.type is Address else ("",))
    )
    return attrgetter("mnemonic", *names)


@cache
def shape_of(mnemonic: str) -> Callable[[Instruction], Hashable]:
    """Gets everything but the offsets: all that its cost, or its being legal, may depend on."""
    own = operands(mnemonic).values()
    return attrgetter(
        "mnemonic", *(f"{f.name}.space" if f.type is Address else f.name for f in own)
    )


@cache
def _all_of(mnemonic: str) -> Callable[[Instruction], Any]:
    return attrgetter(*operands(mnemonic))


def copied(instruction: Instruction) -> Instruction:
    """For one with several operands. Quicker than `dataclasses.replace`."""
    return type(instruction)(*_all_of(instruction.mnemonic)(instruction))


def forget_operands() -> None:
    """For a mnemonic that is given to another class."""
    for known in (operands, address_operands, values_of, shape_of, _all_of, text_defaults):
        known.cache_clear()
