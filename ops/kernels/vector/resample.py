"""Resampling the planes of an image in one kernel: average pools, resizes, and their gradients.

It goes down and then across. Along each axis, the taps come as runs that one instruction can do.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core
from npusim.isa.dtypes import Array
from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, TensorSpec, ceil_div, logical_shape, round_up
from npusim.isa.stream import Offsets

from ..compiler.emit import Emitter
from ..legalise import legalised, scratch_bytes
from ..loops import DoesNotFit, balanced, chunk, chunks, landing
from ..usage import usage
from .planes import Patch, Planes
from .tiled import TiledKernel, fit_ub, worthwhile_cores

_LONGEST_PERIOD = 8  # outputs after which the taps repeat
_MOST_RUNS = 128  # along an axis
_FEW_ROWS, _WIDE = 4, 128  # a tile of fewer rows and more columns may be better cut across


class Run(NamedTuple):
    """y[first + i * step] += weight * x[source + i * source_step], for i in length"""

    first: int
    step: int
    source: int
    source_step: int
    length: int
    weight: float

    def within(self, outputs: range) -> "Run":
        part = landing(self.length, self.step, self.first, outputs)
        return self._replace(
            first=self.first + part.start * self.step,
            source=self.source + part.start * self.source_step,
            length=len(part),
        )


Runs = tuple[Run, ...]


def runs_of(places: Array, weights: Array) -> Runs | None:
    """From tables of [output][tap], with a weight of 0 for no tap. None if they are irregular."""
    periods = range(1, min(_LONGEST_PERIOD, len(places)) + 1)
    found = (_runs(places, weights.astype(np.float32), period) for period in periods)
    return min((runs for runs in found if runs is not None), key=len, default=None)


def _runs(places: Array, weights: Array, period: int) -> Runs | None:
    runs: list[Run] = []
    for tap, phase in np.ndindex(places.shape[1], period):
        own, shares, start = places[phase::period, tap], weights[phase::period, tap], 0
        steps = np.diff(own, append=own[-1] - 1)
        steps[np.diff(shares, append=0) != 0] = -1  # no instruction steps back
        while start < len(own):
            step = max(int(steps[start]), 0)
            same = (
                steps[start:] == step if shares[start] else np.diff(shares[start:], append=1) == 0
            )
            count = 1 + int(same.argmin())
            if weight := float(shares[start]):
                first = phase + start * period
                runs.append(Run(first, period, int(own[start]), step, count, weight))
            if len(runs) > _MOST_RUNS:
                return None
            start += count
    return tuple(runs)


@cached(256)
def resample(name: str, chip: Chip, x: TensorSpec, y: TensorSpec, axes: tuple[Runs, Runs]) -> Code:
    width = logical_shape(y)[3]
    kernel = _Resample(name, chip, x, y, axes, width, 1)
    rows, cols = kernel.tile
    if cols < width or rows < min(_FEW_ROWS, logical_shape(y)[2]) and cols > _WIDE:
        # A narrower tile has more rows, which share their sources. Whole blocks move faster.
        kernels = [kernel]
        for widest in sorted({cols // parts // y.c0 * y.c0 for parts in (1, 2, 4, 8)} - {0}):
            with suppress(DoesNotFit):
                kernels.append(_Resample(name, chip, x, y, axes, widest, x.c0))
        kernel = min(kernels, key=_Resample.cycles)
    return kernel.code(rows=kernel.tile[0], cols=kernel.tile[1])


class _Part(NamedTuple):
    """A tile along one axis. Its runs count from the first of its outputs and of its sources."""

    outputs: range
    sources: range
    runs: Runs


@cached(1024)
def _part(runs: Runs, outputs: range, size: int, multiple: int) -> _Part:
    """As far as the axis's `size` allows, it takes a `multiple` of sources."""
    inside = [own for run in runs if (own := run.within(outputs)).length]
    first = min((run.source for run in inside), default=0)
    last = max((run.source + (run.length - 1) * run.source_step for run in inside), default=0)
    count = min(round_up(last + 1 - first, multiple), size)
    first = min(first, size - count)
    moved = (r._replace(first=r.first - outputs.start, source=r.source - first) for r in inside)
    return _Part(outputs, range(first, first + count), tuple(moved))


@cached(1024)
def _firsts(runs: Runs, outputs: int) -> frozenset[int]:
    """The runs that write each output for the first time, so that it need not be cleared.

    None if some run has both new outputs and others.
    """
    written, found = np.zeros(outputs, bool), set()
    for number, run in enumerate(runs):
        own = written[run.first :: run.step][: run.length]
        if not own.any():
            own[:] = True
            found.add(number)
        elif not own.all():
            return frozenset()
    return frozenset(found if written.all() else ())


def _only_picks(runs: Runs, outputs: int) -> bool:
    """Whether each output is one input, as it is."""
    written = np.concatenate([[], *(r.first + r.step * np.arange(r.length) for r in runs)])
    once = np.array_equal(np.sort(written), np.arange(outputs))
    return once and all(run.weight == 1 for run in runs)


class _Resample(TiledKernel):
    def __init__(
        self,
        name: str,
        chip: Chip,
        x: TensorSpec,
        y: TensorSpec,
        axes: tuple[Runs, Runs],
        widest: int,
        multiple: int,
    ) -> None:
        """A tile has at most `widest` columns, and loads a `multiple` of columns."""
        self.name, self.chip, self.axes, self.extents = name, chip, axes, logical_shape(y)[2:]
        self.x, self.y = self.tensors = Planes("x", x), Planes("y", y)
        self.picks = list(map(_only_picks, axes, self.extents))
        self.widens = x.dtype != "float32" and not all(self.picks)
        self.pixel = x.c0 * 4 if self.widens else BLOCK  # its bytes, as it is computed
        taps = sum(
            run.length / n for runs, n in zip(axes, self.extents, strict=True) for run in runs
        )
        computing = taps * y.nbytes * self.pixel / BLOCK / chip.vector.binary_rate
        # Lanes past the last channel take as long as the others.
        computing *= self.x.c1 * x.c0 / self.x.channels if not x.is_fractal else 1
        self.cores = worthwhile_cores(chip, computing + (x.nbytes + y.nbytes) / chip.gm_to_ub.rate)
        height, strips = self.extents[0], self.x.count * ceil_div(self.extents[1], widest)
        sizes = [balanced(height, height * strips // self.cores), widest]
        self.scratch = scratch_bytes(chip)
        self.sizes, self.multiples = logical_shape(x)[2:], (1, multiple)
        self.tile, self.depth = fit_ub(name, chip, sizes, self._footprint)
        self.grid = [self.x.count, *map(ceil_div, self.extents, self.tile)]

    def cycles(self) -> float:
        """Of a core, from the busiest pipe of a tile in the middle."""
        core = Core(self.chip)
        self.start(core)(*((count - 1) // 2 for count in self.grid))
        used = usage(legalised(core.stream, self.chip, self.scratch), self.chip)
        return max(used.issue, *used.pipes.values()) * ceil_div(prod(self.grid), self.cores)

    def _reach(self, tile: Sequence[int]) -> list[int]:
        """The most sources that a tile has, along each axis."""
        return [
            max(len(self._part(axis, part).sources) for part in chunks(self.extents[axis], n))
            for axis, n in enumerate(tile)
        ]

    def _buffers(self, tile: Sequence[int]) -> tuple[list[int], list[int]]:
        """The bytes of a load and a store; and of two buffers that the stages write in turn."""
        x, y, reach, wide = self.x, self.y, self._reach(tile), self.pixel * self.widens
        between = tile[0] * reach[1] * self.pixel
        transposed = max(x.scratch_bytes(*reach), y.scratch_bytes(*tile))
        if self.widens:
            spare = [max(transposed, between), max(prod(reach), prod(tile)) * wide]
        else:
            spare = [transposed, between]
        return [x.buffer_bytes(*reach), y.buffer_bytes(*tile)], spare

    def _footprint(self, tile: Sequence[int], depth: int) -> int:
        queued, others = self._buffers(tile)
        return depth * sum(queued) + sum(others) + self.scratch

    def _part(self, axis: int, outputs: range) -> _Part:
        return _part(self.axes[axis], outputs, self.sizes[axis], self.multiples[axis])

    def _parts(self, place: Sequence[int]) -> list[_Part]:
        return list(map(self._part, (0, 1), map(chunk, self.extents, self.tile, place)))

    def signature(self, *place: int) -> Hashable:
        parts = self._parts(place[1:])
        return self.x.lanes(place[0]), *(
            (len(part.outputs), len(part.sources), part.runs) for part in parts
        )

    def corners(self, *place: int) -> Offsets:
        down, across = self._parts(place[1:])
        return {
            "x": self.x.offset(place[0], down.sources.start, across.sources.start),
            "y": self.y.offset(place[0], down.outputs.start, across.outputs.start),
        }

    def _along(
        self, axis: int, part: _Part, dst: Address, src: Address, rows: int, nbytes: int
    ) -> list[Instruction]:
        """From [rows][sources][nbytes] to [rows][outputs][nbytes]."""
        emit, found = Emitter(self.chip), []
        pitches = len(part.outputs) * nbytes, len(part.sources) * nbytes
        firsts = _firsts(part.runs, len(part.outputs))
        if not firsts:
            found += emit.fill(dst, 0, "float32", [(rows * pitches[0] // BLOCK, (BLOCK,))])
        for number, run in enumerate(part.runs):
            ends = dst + run.first * nbytes, src + run.source * nbytes
            loops = [
                (nbytes // BLOCK, (BLOCK, BLOCK)),
                (run.length, (run.step * nbytes, run.source_step * nbytes)),
                (rows, pitches),
            ]
            if self.picks[axis]:
                found += emit.copy(*ends, loops)
            else:
                op = "muls" if number in firsts else "axpy"
                found += emit.arithmetic(op, "float32", ends, loops, run.weight)
        return found

    def start(self, core: Core) -> Callable[..., None]:
        x, y, dtype, cast = self.x, self.y, self.x.spec.dtype, Emitter(self.chip).cast
        (loaded, stored), others = self._buffers(self.tile)
        loads = core.queue("ub", loaded, "mte2", "vector", self.depth)
        stores = core.queue("ub", stored, "vector", "mte3", self.depth)
        scratch, wide = (core.alloc("ub", n) for n in others)
        between = scratch if self.widens else wide

        def emit(plane: int, *place: int) -> None:
            down, across = self._parts(place)
            reach = Patch(plane, down.sources, across.sources)
            tile = Patch(plane, down.outputs, across.outputs)
            with loads.write() as buffer:
                x.load(core, buffer, reach)
            with loads.read() as buffer:
                pixels = x.pixels_of(core, buffer, scratch, reach)
                if self.widens:
                    core.stream += cast(wide, pixels, "float32", dtype, reach.pixels * x.c0)
                pixels, row = wide if self.widens else pixels, len(reach.cols) * self.pixel
                core.stream += self._along(0, down, between, pixels, 1, row)
            with stores.write() as buffer:
                pixels = y.pixels_for(buffer, scratch)
                sums = wide if self.widens else pixels
                core.stream += self._along(1, across, sums, between, len(tile.rows), self.pixel)
                if self.widens:
                    core.stream += cast(pixels, sums, dtype, "float32", tile.pixels * y.c0)
                y.settle(core, buffer, scratch, tile)
            with stores.read() as buffer:
                y.store(core, buffer, tile)

        return emit
