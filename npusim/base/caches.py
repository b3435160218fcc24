"""The owner of all that lowering and timing remember from one run to the next.

Every table is keyed on content and has a bound. What depends on a chip is kept with that chip,
and only for the last few chips, so a sweep over any number of them takes no more memory.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from inspect import signature
from threading import Lock
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
CHIPS = 4  # whose tables are kept: the presets of a comparison, or a sweep's neighbours


class Caches:
    def __init__(self) -> None:
        self._common: list[Any] = []
        self._by_chip: OrderedDict[Hashable, dict[Any, Any]] = OrderedDict()
        self._last: tuple[Any, dict[Any, Any]] = None, {}
        self._lock = Lock()

    def cached(self, most: int) -> Callable[[F], F]:
        """Keep a function's last results. If it takes a `chip`, by position, with that chip."""

        def decorate(function: F) -> F:
            names = list(signature(function).parameters)
            if "chip" not in names:
                self._common.append(lru_cache(most)(function))
                return cast(F, self._common[-1])
            place = names.index("chip")

            @wraps(function)
            def call(*args: Any, **kwargs: Any) -> Any:
                tables = self._of(args[place])
                table = tables.get(function) or tables.setdefault(
                    function, lru_cache(most)(function)
                )
                return table(*args, **kwargs)

            return cast(F, call)

        return decorate

    def _of(self, chip: Hashable) -> dict[Any, Any]:
        last, tables = self._last
        if chip is not last:
            with self._lock:
                tables = self._by_chip.setdefault(chip, {})
                self._by_chip.move_to_end(chip)
                if len(self._by_chip) > CHIPS:
                    self._by_chip.popitem(last=False)
                self._last = chip, tables
        return tables

    def entries(self) -> int:
        tables = (*self._common, *(t for own in self._by_chip.values() for t in own.values()))
        return sum(table.cache_info().currsize for table in tables)

    def clear(self) -> None:
        self._by_chip.clear()
        self._last = None, {}
        for table in self._common:
            table.cache_clear()


_CACHES = Caches()
cached, clear, entries = _CACHES.cached, _CACHES.clear, _CACHES.entries
