"""The host's random numbers during a capture: always the same, and put back afterwards."""

import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from .known import RANDOM_BRANCH
from .patching import patched


@contextmanager
def middling_draws() -> Iterator[None]:
    """One uniform number, as for layer drop, is the middle of its range. Others have one seed."""
    numpy: Any = np.random
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.set_state, numpy.get_state())
        random.seed(0)
        numpy.seed(0)
        for module, name in ((random, "random"), (numpy, "random"), (numpy, "rand")):
            stack.enter_context(patched(module, name, _middle(getattr(module, name), 0)))
        for module in (random, numpy):
            stack.enter_context(patched(module, "uniform", _middle(module.uniform, 2)))
        start = _position()
        yield
        if _position() != start:
            warnings.warn(RANDOM_BRANCH, stacklevel=2)


def _position() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def _middle(draw: Any, bounds: int) -> Any:
    def middling(*args: Any, **kwargs: Any) -> Any:
        found = draw(*args, **kwargs)
        if not isinstance(found, float) or kwargs:
            return found
        given = args[:bounds]
        return sum([*given, *[0, 1][len(given) :]]) / 2

    return middling
