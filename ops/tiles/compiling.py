"""A tile kernel as the Code of all its cores."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from npusim.isa.chip import Chip, vectors_per_cube
from npusim.isa.code import Code
from npusim.isa.stream import Item, scaled, shifted

from ..loops import like_cores
from ..strides import Sizes
from .assembling import Schedule, Streams
from .coverage import require_covered
from .estimate import Estimate, estimate
from .tasks import WORKSPACES
from .tracing import INDICES, Load, NeedsCube, Store, TileCore, Trace, dealt
from .translating import Translation, sums_down
from .vector_work import VectorCode

T = TypeVar("T")
_PROBED = 2  # items of a core's share that show whether the tiles fit


class Compiled(NamedTuple):
    code: Code
    workspaces: Mapping[str, int]  # their bytes
    indices: int  # the length of the table of them
    summed: frozenset[str]  # the outputs that are added to


class Compiler:
    """`kernel` is a function of the core alone. A team is one core, or a group of a mix kernel."""

    def __init__(self, kernel: Callable[[TileCore], object], chip: Chip, most: int | None) -> None:
        self.kernel, self.chip, self._code = kernel, chip, VectorCode(chip)
        self.has_cube, self.teams = False, min(chip.vector.cores, most or chip.vector.cores)
        self._most = most
        self._probe = self._on_cube_if_needed(lambda: self._trace(0, _PROBED))

    def _on_cube_if_needed(self, work: Callable[[], T]) -> T:
        """Only tracing tells whether a kernel multiplies, and that changes its number of teams."""
        try:
            return work()
        except NeedsCube:
            chip, self.has_cube = self.chip, True
            self.teams = min(chip.cube.cores, chip.vector.cores, self._most or chip.cube.cores)
            return work()

    def _trace(self, team: int, most_items: int | None = None) -> Trace:
        return Trace(self.kernel, TileCore(self.chip, team, self.teams, self.has_cube, most_items))

    def _vectors(self, traces: Sequence[Trace]) -> int:
        alone = not self.has_cube or "coupled" in self.chip.features
        return 1 if alone or any(map(sums_down, traces)) else vectors_per_cube(self.chip)

    def _schedule(self, trace: Trace, vectors: int) -> tuple[Translation, Schedule]:
        translation = Translation(trace, self.chip, vectors, self._code)
        return translation, Schedule(translation.work, self.chip)

    def estimate(self) -> Estimate:
        """Raises if the first tiles do not fit."""
        _, schedule = self._schedule(self._probe, self._vectors([self._probe]))
        items = max(self._probe.items, 1)
        probed = len(list(islice(dealt(items, 0, self.teams), _PROBED)))
        return estimate(schedule, probed, items, self.teams)

    def compile(
        self,
        name: str,
        tiling: Mapping[str, Any],
        outputs: Mapping[str, Sizes],
        likeness: Callable[[TileCore], Hashable] | None,
    ) -> Compiled:
        """With `likeness`, which says what teams are alike, the stores are not checked."""
        return self._on_cube_if_needed(lambda: self._compile(name, tiling, outputs, likeness))

    def _kinds(
        self, name: str, outputs: Mapping[str, Sizes]
    ) -> tuple[list[Hashable], dict[int, Trace]]:
        """Each team's kind, and the trace of the first of each kind."""
        stores: list[Store] = []
        firsts: dict[Hashable, int] = {}
        kinds: list[Hashable] = []
        traces = {}
        for team in range(self.teams):
            trace = self._trace(team)
            stores += trace.stores
            kinds.append(firsts.setdefault(trace.signature(), team))
            if kinds[-1] == team:
                traces[team] = trace
        require_covered(name, stores, outputs)
        return kinds, traces

    def _compile(
        self,
        name: str,
        tiling: Mapping[str, Any],
        outputs: Mapping[str, Sizes],
        likeness: Callable[[TileCore], Hashable] | None,
    ) -> Compiled:
        chip, teams = self.chip, min(self.teams, max(self._probe.items, 1))
        self.teams = teams
        traces: dict[int, Trace] = {}
        if likeness:
            kinds = [likeness(TileCore(chip, team, teams, True)) for team in range(teams)]
        else:
            kinds, traces = self._kinds(name, outputs)
        vectors = self._vectors([self._probe, *traces.values()])
        needs = _Needs()
        for trace in traces.values() or [self._probe]:
            needs.sides |= self._sides(trace, vectors)
        is_mixed = len(needs.sides) > 1 and "coupled" not in chip.features
        alike, kept = like_cores(kinds), {}
        for first, *others in alike:
            trace = traces.pop(first) if first in traces else self._trace(first)
            translation, schedule = self._schedule(trace, vectors)
            needs.take(trace, translation, schedule, 1 + len(others))
            kept[first] = schedule.streams(is_mixed)

        @lru_cache(maxsize=1)
        def streams(team: int) -> Streams:
            return kept.get(team) or self._schedule(self._trace(team), vectors)[1].streams(is_mixed)

        size = 1 + vectors if is_mixed else 1

        def items_of(core: int) -> Sequence[Item]:
            team, member = divmod(core, size)
            return shifted(streams(team).instructions[member], scaled(needs.workspaces, team))

        members = [[0], [*range(1, size)]] if needs.splits_evenly else [[m] for m in range(size)]
        groups = [
            [t * size + m for t in own for m in same] for own in alike for same in members if same
        ]
        code = Code(
            name,
            "mix" if is_mixed else "cube" if "cube" in needs.sides else "vector",
            teams * size,
            items_of,
            lambda: groups,
            macs=needs.macs,
            tiling={**tiling, "cores": teams},
            tiles=needs.tiles,
            mmads=needs.mmads,
            origins=lambda core: streams(core // size).origins[core % size],
            syncs=is_mixed,
            vectors=vectors if is_mixed else 0,
        )
        workspaces = {space: teams * nbytes for space, nbytes in needs.workspaces.items()}
        return Compiled(code, workspaces, needs.indices, frozenset(needs.summed))

    def _sides(self, trace: Trace, vectors: int) -> set[str]:
        if not self.has_cube:
            return {"vector"}
        return {task.side for task in Translation(trace, self.chip, vectors, self._code).tasks}


class _Needs:
    """What the teams come to, together."""

    def __init__(self) -> None:
        self.sides: set[str] = set()
        self.workspaces: dict[str, int] = {}  # bytes for each team
        self.summed: set[str] = set()
        self.indices = self.macs = self.tiles = self.mmads = 0
        self.splits_evenly = True  # and so a group's vector cores are alike

    def take(self, trace: Trace, translation: Translation, schedule: Schedule, teams: int) -> None:
        for space in set(WORKSPACES.values()) & set(schedule.placed.used):
            nbytes = schedule.placed.used[space]
            self.workspaces[space] = max(self.workspaces.get(space, 0), nbytes)
        self.workspaces = dict(sorted(self.workspaces.items()))
        self.summed |= {store.target.whole.name for store in trace.stores if store.adds}
        self.macs += translation.macs * teams
        self.tiles = max(self.tiles, trace.calls)
        self.mmads = max(self.mmads, translation.mmads)
        for node in trace.nodes:
            if isinstance(node.detail, Load) and node.detail.window.name == INDICES:
                self.indices = max(self.indices, node.size)
            rows = node.shape[0] if node.rank == 2 else 1
            if rows % translation.work.cores and (
                rows > 1 or node.op in ("store", "matmul", "rows")
            ):
                self.splits_evenly = False
