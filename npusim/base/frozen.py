"""Values that keep what they have worked out, and yet compare and pickle by what defines them."""

from dataclasses import fields
from typing import Any, Self


class Frozen:
    """For a frozen dataclass with cached properties. A copy works them out again."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]


class ByArguments:
    """All in it follows from the arguments that it was made with, which are given by position."""

    _arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Self:
        made = super().__new__(cls)
        made._arguments = arguments
        return made

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other._arguments == self._arguments

    def __hash__(self) -> int:
        return hash(self._arguments)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self._arguments

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arguments))})"
