"""Python's cycle collector, which took up to half of a large run: it scans every instruction."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS = 500_000  # new ones between two collections; some tens of megabytes


@contextmanager
def fewer_collections() -> Iterator[None]:
    before, *older = gc.get_threshold()
    if not 0 < before < _OBJECTS:  # it is off, or an outer call has seen to it
        yield
        return
    gc.set_threshold(_OBJECTS, *older)
    try:
        yield
    finally:
        gc.set_threshold(before, *older)
