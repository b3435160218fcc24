"""How a program was lowered, so that a copy in another process can lower it again."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from npusim.isa.code import Code, Kernel, Listing


class Recipe:
    def __init__(self, lower: Callable[[], Listing]) -> None:
        self._lower = lower

    def attached(self, kernels: Iterable[Kernel]) -> tuple[Kernel, ...]:
        """The kernels that `lower` gives, each knowing the way to its code."""
        return tuple(
            replace(kernel, remake=partial(self._code, place))
            for place, kernel in enumerate(kernels)
        )

    @cached_property
    def _program(self) -> Listing:
        return self._lower()

    def _code(self, place: int) -> Code:
        return self._program.kernels[place].code

    def __getstate__(self) -> dict[str, Any]:
        return {"_lower": self._lower}
