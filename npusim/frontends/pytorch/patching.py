"""An attribute that is another for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {key: old for key, old in vars(owner).items() if key == name}
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before[name]) if before else delattr(owner, name)
