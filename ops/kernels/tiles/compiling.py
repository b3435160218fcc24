"""A tile kernel as the Code of all its cores."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypeVar

from npusim.isa.chip import Chip, vectors_per_cube
from npusim.isa.code import Code

from .assembling import Schedule
from .coverage import require_covered
from .estimate import Estimate, estimate
from .plan import Source, Teams, TilePlan
from .sampling import LEAST_CLIP
from .tasks import WORKSPACES
from .tracing import NeedsCube, Selection, Store, Trace, dealt, digest
from .translating import Translation, mixes_rows
from .vector_work import VectorCode

T = TypeVar("T")
_PROBED = 2  # items of a core's share that show whether the tiles fit


class Compiled(NamedTuple):
    code: Code
    workspaces: Mapping[str, int]  # their bytes
    summed: frozenset[str]  # the outputs that are added to
    scattered: frozenset[str]  # the others whose rows are picked by index


def team_sizes(chip: Chip) -> list[int]:
    """The vector cores to try beside each cube core.

    Where they are scarce, or some are left over, it may pay to leave cube cores idle.
    """
    usual = vectors_per_cube(chip)
    is_even = usual > 1 and chip.vector.cores % chip.cube.cores == 0
    is_fixed = chip.has("coupled") or usual == chip.vector.cores
    return [usual] if is_even or is_fixed else [usual, usual + 1]


class Compiler:
    """On `most` teams at most. A team that multiplies has `vectors` cores beside its cube core."""

    def __init__(self, source: Source, chip: Chip, most: int | None, vectors: int) -> None:
        self.chip, self._most, self._code = chip, most, VectorCode(chip)
        self._per_cube = vectors
        self.teams = Teams(source, chip, min(chip.vector.cores, most or chip.vector.cores), False)
        self._numbers = ""
        probed = Selection(most_items=_PROBED, most_iterations=LEAST_CLIP)
        self._probe = self._on_cube_if_needed(lambda: self.teams.trace(0, probed))

    def _on_cube_if_needed(self, work: Callable[[], T]) -> T:
        """Only tracing tells whether a kernel multiplies, and that changes its number of teams."""
        try:
            return work()
        except NeedsCube:
            chip = self.chip
            count = min(chip.cube.cores, chip.vector.cores // self._per_cube)
            count = min(count, self._most or count)
            self.teams = replace(self.teams, count=count, has_cube=True)
            return work()

    def _vectors(self, traces: Sequence[Trace]) -> int:
        alone = not self.teams.has_cube or "coupled" in self.chip.features
        return 1 if alone or any(map(mixes_rows, traces)) else self._per_cube

    def _translation(self, trace: Trace, vectors: int) -> Translation:
        return Translation(trace, self.chip, vectors, self._code)

    def estimate(self) -> Estimate:
        """Raises if the first tiles do not fit."""
        probe, teams = self._probe, self.teams.count
        schedule = Schedule(self._translation(probe, self._vectors([probe])).work, self.chip)
        items = max(probe.items, 1)
        probed = len(list(islice(dealt(items, 0, teams), _PROBED)))
        return estimate(schedule, probe.weights, probed, items, teams)

    def compile(self, name: str, teams: int, checks_stores: bool) -> Compiled:
        # A user's kernel has its stores checked and its MACs counted team by team.
        self.teams = replace(
            self.teams,
            count=teams,
            is_symbolic=self._probe.is_symbolic,
            shares_samples=not checks_stores,
        )
        return self._on_cube_if_needed(lambda: self._compile(name, checks_stores))

    def _traces(self, name: str, checks_stores: bool) -> tuple[list[str], dict[int, Trace]]:
        """Each team's signature, and the trace of the first that has each."""
        teams, stores = self.teams, list[Store]()
        by_work: dict[Hashable, str] = {}
        kinds: list[str] = []
        traces = {}
        for team in range(teams.count):
            outline = teams.outline(team) if teams.is_symbolic else None
            work: Hashable = team
            if outline and not outline.is_individual:
                work = tuple(item[1:] for item in outline.work(team))
            if work not in by_work and team not in teams.stand_ins:
                by_work[work] = digest([work])
            if work not in by_work:
                trace = teams.trace(team, teams.selection(team))
                by_work[work] = trace.signature()
                self._numbers = digest([self._numbers, *trace.numbers()])
                if by_work[work] not in kinds:
                    traces[team] = trace
            kinds.append(by_work[work])
            if checks_stores:
                stores += outline.stores(team) if outline else trace.stores
        if checks_stores:
            slices = teams.source.slices
            require_covered(
                name, stores, {s.whole.name: s.shape for s in slices if s and s.is_output}
            )
        return kinds, traces

    def _compile(self, name: str, checks_stores: bool) -> Compiled:
        chip, count = self.chip, min(self.teams.count, max(self._probe.items, 1))
        self.teams = replace(self.teams, count=count)
        if self.teams.is_symbolic and not self.teams.is_uniform:
            self.teams = replace(self.teams, is_symbolic=False)
        kinds, traces = self._traces(name, checks_stores)
        vectors, needs = self._vectors([self._probe, *traces.values()]), _Needs()
        translations = {team: self._translation(trace, vectors) for team, trace in traces.items()}
        sides = {task.side for own in translations.values() for task in own.tasks}
        is_mixed = len(sides) > 1 and "coupled" not in chip.features
        schedules = {team: Schedule(own.work, chip) for team, own in translations.items()}
        for team, schedule in schedules.items():
            needs.take(traces[team], translations[team], schedule, kinds.count(kinds[team]))
        samples = {
            (team, False): schedule.streams(is_mixed, traces[team].weights, needs.splits_evenly)
            for team, schedule in schedules.items()
        }
        if self.teams.clip:  # the whole kernel's tiles may not lie as tightly as a sample's
            needs.workspaces = {space: 2 * nbytes for space, nbytes in needs.workspaces.items()}
        plan = TilePlan(
            self.teams,
            vectors,
            is_mixed,
            workspaces=tuple(needs.workspaces.items()),
            kinds=tuple(kinds),
            numbers=self._numbers,
            splits_evenly=needs.splits_evenly,
        )
        plan.scheduled.update(samples)
        code = Code(
            name,
            "mix" if is_mixed else "cube" if "cube" in sides else "vector",
            count * plan.size,
            plan,
            macs=needs.macs,
            tiling=dict(self.teams.source.sizes) | {"cores": count},
            tiles=needs.tiles,
            mmads=needs.mmads,
            syncs=is_mixed,
            vectors=vectors if is_mixed else 0,
        )
        workspaces = {space: count * nbytes for space, nbytes in needs.workspaces.items()}
        return Compiled(code, workspaces, frozenset(needs.summed), frozenset(needs.scattered))


class _Needs:
    """What the teams come to, together."""

    def __init__(self) -> None:
        self.workspaces: dict[str, int] = {}  # bytes for each team
        self.summed: set[str] = set()
        self.scattered: set[str] = set()
        self.macs = self.tiles = self.mmads = 0
        self.splits_evenly = True  # and so a group's vector cores are equivalent

    def take(self, trace: Trace, translation: Translation, schedule: Schedule, teams: int) -> None:
        for space in set(WORKSPACES.values()) & set(schedule.placed.used):
            nbytes = schedule.placed.used[space]
            self.workspaces[space] = max(self.workspaces.get(space, 0), nbytes)
        self.workspaces = dict(sorted(self.workspaces.items()))
        self.summed |= {store.target.whole.name for store in trace.stores if store.adds}
        self.scattered |= {s.target.whole.name for s in trace.stores if s.picks and not s.adds}
        self.macs += translation.macs * teams
        self.tiles = max(self.tiles, trace.calls)
        self.mmads = max(self.mmads, translation.mmads)
        for node in trace.nodes:
            rows = node.shape[0] if node.rank == 2 else 1
            if rows % translation.work.cores and (
                rows > 1 or node.op in ("store", "matmul", "rows")
            ):
                self.splits_evenly = False
