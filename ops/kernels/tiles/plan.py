"""The plan of a tile kernel: its op and sizes, from which each core's stream is traced."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from npusim.base.frozen import Frozen
from npusim.isa.chip import Chip
from npusim.isa.dtypes import Array
from npusim.isa.instructions import ReadGroups
from npusim.isa.memory import Address
from npusim.isa.plan import Plan
from npusim.isa.stream import Item, scaled, shifted

from ..tensor import Tensor
from . import sampling
from .assembling import Schedule, Streams
from .outline import Outline
from .slices import Slice
from .tracing import Selection, TileCore, Trace
from .translating import Translation
from .vector_work import VectorCode


class Source(NamedTuple):
    """An op's kernel with its arguments."""

    op: Any
    tensors: tuple[tuple[Tensor, bool] | None, ...]  # each with whether it is an output
    sizes: tuple[tuple[str, int], ...]

    @property
    def slices(self) -> list[Slice | None]:
        return [own and Slice.of(*own) for own in self.tensors]

    @property
    def steering(self) -> Tensor | None:
        """The input from whose values the cores work out their tiles."""
        tensors = (own[0] for own in self.tensors if own)
        return next((tensor for tensor in tensors if tensor.name == self.op._steered_by), None)

    def run(self, core: TileCore) -> None:
        self.op.kernel(core, *self.slices, **dict(self.sizes))


@dataclass(frozen=True)
class Teams(Frozen):
    """A kernel on so many teams. A team is one core, or a group of a mix kernel."""

    source: Source
    chip: Chip
    count: int
    has_cube: bool
    is_symbolic: bool = False  # whether it has a `grid` or a `loop`, and a sample can stand for it
    shares_samples: bool = False  # whether a team's sample may stand for teams with other work

    def trace(self, team: int, selection: Selection) -> Trace:
        return Trace(
            self.source.run, TileCore(self.chip, team, self.count, self.has_cube, selection)
        )

    def outline(self, team: int) -> Outline:
        if not team or not self._first.is_individual:
            return self._first
        return Outline(self.source.run, self.chip, team, self.count, self.has_cube)

    @property
    def is_uniform(self) -> bool:
        return all(self.outline(team).is_uniform for team in range(self.count))

    @cached_property
    def _first(self) -> Outline:
        return Outline(self.source.run, self.chip, 0, self.count, self.has_cube)

    @cached_property
    def clip(self) -> int | None:
        """The iterations that a sample keeps of a loop, unless the kernel is timed whole."""
        if not self.is_symbolic:
            return None
        work = self._first.work(0)
        total = sampling.iterations(work) + self._first.other_iterations * max(len(work), 1)
        return sampling.clip_for(work) if total > sampling.WHOLE_UP_TO else None

    def selection(self, team: int) -> Selection:
        if self.clip is None:
            return Selection()
        return sampling.sample_of(self.outline(team).work(team), self.clip, self._staggers[team])

    @cached_property
    def stand_ins(self) -> Sequence[int]:
        """For each team, the one whose sample is timed in its place."""
        if not self.shares_samples or self.clip is None or self._first.is_individual:
            return range(self.count)
        return sampling.stand_ins([self._first.work(team) for team in range(self.count)])

    @cached_property
    def _staggers(self) -> dict[int, int]:
        """The same number for teams whose loops are equally long."""
        seen: dict[Hashable, int] = {}
        works = {team: self.outline(team).work(team) for team in self.stand_ins}
        return {t: seen.setdefault(tuple(x.counts for x in w), len(seen)) for t, w in works.items()}


@dataclass(frozen=True)
class TilePlan(Plan):
    teams: Teams
    vectors: int  # the cores that split a tile's rows
    is_mixed: bool
    workspaces: tuple[tuple[str, int], ...]  # bytes for each team
    kinds: tuple[str, ...]  # the signature of each team's trace
    numbers: str  # a digest of their offsets and scalars, which a kernel may take from anywhere
    splits_evenly: bool  # and so a group's vector cores are equivalent

    @property
    def size(self) -> int:
        """The cores of a team."""
        return 1 + self.vectors if self.is_mixed else 1

    @cached_property
    def scheduled(self) -> dict[tuple[int, bool], Streams]:
        """By team, and whether it is the whole. It keeps the samples, and the last other one."""
        return {}

    @cached_property
    def _code(self) -> VectorCode:
        return VectorCode(self.teams.chip)

    def _streams(self, team: int, whole: bool) -> Streams:
        teams, known = self.teams, self.scheduled
        key = team, whole and teams.clip is not None
        if key not in known:
            for old in [(t, w) for t, w in known if w or self.kinds.index(self.kinds[t]) != t]:
                del known[old]
            trace = teams.trace(team, Selection() if whole else teams.selection(team))
            work = Translation(trace, teams.chip, self.vectors, self._code).work
            schedule = Schedule(work, teams.chip, dict(self.workspaces))
            known[key] = schedule.streams(self.is_mixed, trace.weights)
        return known[key]

    def _items(self, core: int, whole: bool) -> Sequence[Item]:
        team, member = divmod(core, self.size)
        offsets = scaled(dict(self.workspaces), team)
        return [*self._preamble, *shifted(self._streams(team, whole).items[member], offsets)]

    @cached_property
    def _preamble(self) -> list[Item]:
        source = self.teams.source
        if not (ends := source.steering):
            return []
        at = Address(ends.name, ends.offset * ends.spec.itemsize)
        return [
            ReadGroups(at, ends.dtype, ends.shape[0], ReadGroups.digest_of(source.op._steering))
        ]

    def for_values(self, gm: Mapping[str, Array]) -> tuple[Any, Mapping[str, int]] | None:
        source = self.teams.source
        if not (ends := source.steering):
            return None
        values = gm[ends.name].view(ends.dtype)[ends.offset :][: ends.shape[0]].tolist()
        found: tuple[Any, Mapping[str, int]] = source.op._compiled_for(values, source, self.teams)
        return found

    def items(self, core: int) -> Sequence[Item]:
        return self._items(core, True)

    def sample(self, core: int) -> Sequence[Item]:
        """Of a sampled kernel, equivalent teams share one, which spares compiling it again."""
        team, member = divmod(core, self.size)
        first = (
            self.kinds.index(self.kinds[self.teams.stand_ins[team]]) if self.is_sampled else team
        )
        return self._items(first * self.size + member, False)

    @property
    def is_sampled(self) -> bool:
        return self.teams.clip is not None

    @cached_property
    def drifts(self) -> bool:
        works = (self.teams.outline(team).work(team) for team in range(self.teams.count))
        return self.is_sampled and len({item.counts for work in works for item in work}) > 1

    def transfers(self, core: int) -> Sequence[Item]:
        team, member = divmod(core, self.size)
        return () if member else self.teams.outline(team).transfers(team)

    def origins(self, core: int) -> Sequence[str]:
        own = self._streams(core // self.size, True).origins[core % self.size]
        return [*own[:1] * len(self._preamble), *own]

    def signatures(self) -> Sequence[Hashable]:
        members = [min(member, 1) if self.splits_evenly else member for member in range(self.size)]
        return [(kind, member) for kind in self.kinds for member in members]

    def sample_signatures(self) -> Sequence[Hashable]:
        own, size = self.signatures(), self.size
        return [
            own[team * size + member] for team in self.teams.stand_ins for member in range(size)
        ]
