"""From each stage's program and its kernels' times to the schedule of a whole step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import sub
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.code import Listing
from npusim.isa.links import chips_of, transfer_of
from npusim.isa.sections import Pipeline, Section
from npusim.traces.kernel import COMPUTE, KernelResult, moved
from npusim.traces.schedule import Held, Pass, Pattern, Schedule

from .holding import Change, Curve, Event, Holdings
from .schedule import Task, run_streams
from .streams import Streams

Mail = dict[tuple[str, int], Task]  # the sends, by their tag and micro-batch


class Timed(NamedTuple):
    """A stage's program, with its kernels' results by their places. Memory needs none."""

    program: Listing
    first: dict[int, KernelResult] = {}  # for the first micro-batch
    later: dict[int, KernelResult] = {}


class Placement:
    def __init__(self, stages: Sequence[Timed], pipeline: Pipeline, chip: Chip) -> None:
        if pipeline.stages == 1:  # a program may have collectives of its own
            pipeline = pipeline._replace(width=max(pipeline.width, chips_of(stages[0].program)))
        self._chip, self._pipeline = chip, pipeline
        mail: Mail = defaultdict(lambda: Task(0))
        self._stages = [_Stage(own, n, pipeline, chip, mail) for n, own in enumerate(stages)]
        self._join_collectives()
        run_streams({(s.rank, n): own for s in self._stages for n, own in s.streams.tasks.items()})

    def _join_collectives(self) -> None:
        """One whose ranks lie in several stages starts when the last of them is ready."""
        members = defaultdict(list)
        for stage in self._stages:
            for tag, task in stage.joint.items():
                members[tag].append(task)
        for tasks in members.values():
            after = [other for task in tasks for other in task.after]
            launched = max(task.launched for task in tasks)
            for task in tasks:
                task.after, task.launched = after, launched

    def held(self) -> list[Held]:
        """By the fullest chip, at its peak."""
        return max(
            (stage.held() for stage in self._stages), key=lambda own: sum(x.bytes for x in own)
        )

    def schedule(self) -> Schedule:
        stages = self._stages
        ends = (own[-1].end for stage in stages for own in stage.streams.tasks.values() if own)
        return Schedule(
            self._chip.clock_mhz,
            cycles=round(max(ends, default=0)),
            placed=[kernel for stage in stages for kernel in stage.kernels()],
            passes=[own for stage in stages for own in stage.passes()],
            ranks=[stage.rank for stage in stages],
            width=self._pipeline.width,
            busy=[stage.busy() for stage in stages],
            ops=max(stage.streams.ops for stage in stages),
            held=self.held(),
        )


class _Launch(NamedTuple):
    place: int
    micro_batch: int
    result: KernelResult | None
    task: Task


class _Repeat(NamedTuple):
    body: "_Body"
    section: Section
    micro_batch: int
    host: float
    task: Task


class _Stage:
    """The tasks of its first rank."""

    def __init__(self, timed: Timed, stage: int, pipeline: Pipeline, chip: Chip, mail: Mail):
        self.rank, self.streams = stage * pipeline.width, Streams(chip)
        self.joint: dict[str, Task] = {}  # its collectives with other stages, by their tags
        self._timed, self._chip, self._mail = timed, chip, mail
        self._last = pipeline.micro_batches - 1
        self._launches: list[_Launch] = []
        self._repeats: list[_Repeat] = []
        self._spans: list[tuple[Section, int, list[Task]]] = []
        self._bodies: dict[Section, tuple[list[str], list[_Body]]] = {}
        self._places: dict[Section, list[int]] = defaultdict(list)
        for place, kernel in enumerate(timed.program.kernels):
            self._places[kernel.section.whole].append(place)
        for section, micro_batch in pipeline.order(stage):
            if section in self._places:
                is_between = section.repeats and 0 < micro_batch < self._last
                (self._repeat if is_between else self._launch)(section, micro_batch)

    def _launch(self, section: Section, micro_batch: int) -> None:
        kernels, streams = self._timed.program.kernels, self.streams
        results = self._timed.later if micro_batch else self._timed.first
        before = len(streams.tasks[COMPUTE])
        streams.next_pass()
        for place in self._places[section]:
            kernel, transfer = kernels[place], transfer_of(kernels[place])
            if kernel.section.last_only and micro_batch < self._last:
                continue
            task = self._mail[transfer.tag, micro_batch] if transfer and transfer.route else None
            if task and transfer and transfer.kind == "receive":
                streams.arriving.append(task)
                continue
            task = streams.add(kernel, results.get(place), task)
            self._launches.append(_Launch(place, micro_batch, results.get(place), task))
            if transfer and transfer.tag and not transfer.route:
                task.after += streams.tasks[transfer.stream][-2:-1]
                self.joint[transfer.tag] = task
        if section.repeats and (computed := streams.tasks[COMPUTE][before:]):
            self._spans.append((section, micro_batch, computed))

    def _repeat(self, section: Section, micro_batch: int) -> None:
        if section not in self._bodies:
            self._bodies[section] = self._parts(section)
        received, bodies = self._bodies[section]
        self.streams.arriving += [self._mail[tag, micro_batch] for tag in received]
        for body in bodies:
            task = self._mail[body.tag, micro_batch] if body.tag else Task(0)
            task.cycles, task.hbm_share = body.cycles, body.hbm_share
            self._repeats.append(_Repeat(body, section, micro_batch, self.streams.host, task))
            self.streams.add_whole(body.stream, task, body.ops, body.lag)

    def _parts(self, section: Section) -> tuple[list[str], list["_Body"]]:
        """The tags that a pass receives; then its work, and each of its sends."""
        kernels, received, work, sends = self._timed.program.kernels, [], [], []
        for place in self._places[section]:
            transfer = transfer_of(kernels[place])
            if transfer and transfer.kind == "receive":
                received.append(transfer.tag)
            elif transfer and transfer.kind == "send":
                sends.append(_Body(self._timed, [place], self._chip, transfer.stream, transfer.tag))
            elif kernels[place].section.repeats:
                work.append(place)
        return received, [_Body(self._timed, work, self._chip), *sends] if work else sends

    def busy(self) -> tuple[float, float]:
        """A repeated pass counts as compute to the streams, but has transfers and gaps inside."""
        compute, communication = self.streams.busy()
        for repeat in self._repeats:
            if repeat.body.stream == COMPUTE:
                compute -= repeat.body.cycles - repeat.body.compute
                communication += repeat.body.communication
        return compute, communication

    @cached_property
    def _holdings(self) -> Holdings:
        return Holdings(self._timed.program, {own.place: own.task.end for own in self._launches})

    @cached_property
    def _curve(self) -> Curve:
        holdings, kernels = self._holdings, self._timed.program.kernels
        events: list[Event] = [(-1, 1, holdings.given, None)]
        for place, micro_batch, _, task in self._launches:
            is_once = not kernels[place].section.repeats
            taken = holdings.taken(place, is_once or not micro_batch)
            released = holdings.released(place, is_once or micro_batch == self._last)
            events += [(task.start, 1, taken, task), (task.end, 0, released, None)]
        for repeat in self._repeats:
            rise, fall = repeat.body.changes(holdings)
            events += [(repeat.task.start, 1, rise, repeat.task), (repeat.task.end, 0, fall, None)]
        return Curve(events)

    def held(self) -> list[Held]:
        return self._holdings.held_after(self._curve.changes[: self._curve.to_peak])

    def kernels(self) -> Iterator[KernelResult]:
        levels, mhz = self._curve.levels, self._chip.clock_mhz
        for _, micro_batch, result, task in sorted(self._launches, key=lambda own: own.task.start):
            assert result
            at = task.start, task.launched, levels[task]
            yield moved(result, mhz, *at, rank=self.rank, micro_batch=micro_batch)

    def passes(self) -> Iterator[Pass]:
        for section, micro_batch, tasks in self._spans:
            yield Pass(self.rank, COMPUTE, section, micro_batch, tasks[0].start, tasks[-1].end)
        for body, section, micro_batch, host, task in self._repeats:
            rise, _ = body.changes(self._holdings)
            before = list(map(sub, self._curve.levels[task], rise.nbytes))
            yield Pass(
                self.rank,
                body.stream,
                section,
                micro_batch,
                task.start,
                task.end,
                pattern=body.pattern(self.rank),
                host=host,
                held=before,
            )


class _Body:
    """Kernels that are scheduled once, and then repeated as one task."""

    def __init__(
        self, timed: Timed, places: Sequence[int], chip: Chip, stream: str = COMPUTE, tag: str = ""
    ) -> None:
        self.stream, self.tag = stream, tag
        self._timed, self._places, self._chip = timed, places, chip
        streams, self._tasks = self._scheduled(has_host=False)
        self._hosted = self._scheduled(has_host=True)[1] if chip.host.op_us else self._tasks
        self.cycles, self.ops = max(task.end for task in self._tasks), streams.ops
        self.lag = max(task.end for task in self._hosted) if chip.host.op_us else 0
        self.compute, self.communication = streams.busy()
        self.hbm_share = sum(t.hbm_share * t.cycles for t in self._tasks) / self.cycles
        self._curve: Curve | None = None
        self._changes: tuple[Change, Change] | None = None
        self._pattern: Pattern | None = None

    def _scheduled(self, has_host: bool) -> tuple[Streams, list[Task]]:
        streams, kernels = Streams(self._chip, has_host), self._timed.program.kernels
        tasks = [streams.add(kernels[at], self._timed.later.get(at)) for at in self._places]
        run_streams({(0, name): own for name, own in streams.tasks.items()})
        return streams, tasks

    def changes(self, holdings: Holdings) -> tuple[Change, Change]:
        """In what is held: up to its own peak, and from there on."""
        if self._changes is None:
            events: list[Event] = []
            for place, task in zip(self._places, self._tasks, strict=True):
                events.append((task.start, 1, holdings.taken(place, False), task))
                events.append((task.end, 0, holdings.released(place, False), None))
            self._curve = curve = Curve(events)
            rise, fall = curve.changes[: curve.to_peak], curve.changes[curve.to_peak :]
            self._changes = holdings.joined(rise), holdings.joined(fall)
        return self._changes

    def pattern(self, rank: int) -> Pattern:
        if self._pattern is None:
            assert self._curve
            mhz, levels, kernels, lags = self._chip.clock_mhz, self._curve.levels, [], []
            rows = zip(self._places, self._tasks, self._hosted, strict=True)
            for place, task, hosted in sorted(rows, key=lambda row: row[1].start):
                at = task.start, hosted.launched, levels[task]
                kernels.append(moved(self._timed.later[place], mhz, *at, rank=rank))
                lags.append(hosted.start)
            self._pattern = Pattern(kernels, lags)
        return self._pattern


def in_sequence(
    chip: Chip, ops: Sequence[Sequence[KernelResult]], held: Sequence[Held] = ()
) -> Schedule:
    """Of ops that were each timed alone, and so share nothing but the host."""
    op_cycles, launching = chip.host.op_us * chip.clock_mhz, list(filter(None, ops))
    launches = [
        (kernel, Task(kernel.cycles, launched=number * op_cycles))
        for number, kernels in enumerate(launching, 1)
        for kernel in kernels
    ]
    run_streams({(0, COMPUTE): [task for _, task in launches]})
    placed = [moved(k, chip.clock_mhz, t.start, t.launched, k._holding) for k, t in launches]
    compute = sum(kernel.cycles for kernel in placed if kernel.stream == COMPUTE)
    return Schedule(
        chip.clock_mhz,
        cycles=round(launches[-1][1].end) if launches else 0,
        placed=placed,
        width=max((kernel.tiling["ranks"] for kernel in placed if not kernel.cores), default=1),
        busy=[(compute, sum(kernel.cycles for kernel in placed) - compute)],
        ops=len(launching),
        held=held,
    )
