"""A kernel's plan: the data from which each core's instructions follow when they are asked for."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from npusim.base.frozen import Frozen

from .dtypes import Array
from .instructions import Instruction
from .operands import values_of
from .stream import Item, Offsets


class Plan(Frozen):
    """Subclasses are frozen dataclasses, so a plan prints, compares, hashes and pickles."""

    def items(self, core: int) -> Sequence[Item]:
        """One core's stream, with its loops."""
        raise NotImplementedError

    def sample(self, core: int) -> Sequence[Item]:
        """What is timed unless the run is exact: the stream, or parts of it with their weights."""
        return self.items(core)

    @property
    def is_sampled(self) -> bool:
        """Whether the sample is less than the whole."""
        return False

    @property
    def drifts(self) -> bool:
        """Whether it is sampled, and the loops of its cores differ in length."""
        return False

    def transfers(self, core: int) -> Sequence[Item]:
        """A stream with all its transfers from and to GM, if the rest costs too much to emit."""
        return self.items(core)

    def signatures(self) -> Sequence[Hashable]:
        """One for each core. Cores whose streams differ only in GM offsets have the same one."""
        raise NotImplementedError

    def sample_signatures(self) -> Sequence[Hashable]:
        """Likewise for their samples, which more cores may share."""
        return self.signatures()

    def offsets(self, first: int, core: int) -> Offsets | None:
        """How far a core's addresses lie from an equivalent core's, if a tensor has one figure."""
        return None

    def for_values(self, gm: Mapping[str, Array]) -> tuple[Any, Mapping[str, int]] | None:
        """If its cores work out their tiles from values: its Code for these, and its workspaces."""
        return None

    def origins(self, core: int) -> Sequence[str] | None:
        """The line of the user's source that each instruction comes from."""
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Written(Plan):
    """Streams that a builder or assembly text has spelled out."""

    streams: Sequence[Sequence[Instruction]]
    lines: Sequence[Sequence[str]] = field(default=())

    def items(self, core: int) -> Sequence[Item]:
        return self.streams[core]

    def signatures(self) -> Sequence[Hashable]:
        return range(len(self.streams))

    def origins(self, core: int) -> Sequence[str] | None:
        return self.lines[core] if self.lines else None

    @cached_property
    def _values(self) -> list[list[Hashable]]:
        return [[values_of(x.mnemonic)(x) for x in stream] for stream in self.streams]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Written) and self._values == other._values

    def __hash__(self) -> int:
        return hash(tuple(map(len, self.streams)))

    def __repr__(self) -> str:
        return f"Written({sum(map(len, self.streams)):,} instructions)"
