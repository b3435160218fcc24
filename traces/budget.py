"""Sharing a file's size limit among the parts that go into it."""

from collections.abc import Iterable
from math import inf


def allowance(sizes: Iterable[int], budget: int) -> float:
    """The most that any one part may take for all to fit. Small parts pass on what they spare."""
    ordered = sorted(sizes)
    for done, size in enumerate(ordered):
        if size * (len(ordered) - done) > budget:
            return max(0, budget / (len(ordered) - done))
        budget -= size
    return inf
