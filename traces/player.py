"""core.html: the data from which a page plays one core's part of a kernel."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError
from npusim.base.files import PathLike
from npusim.isa.chip import Chip, buffer_size
from npusim.isa.disassembler import instruction_text
from npusim.isa.dtypes import Array
from npusim.isa.instructions import Barrier, Instruction, Seat, WaitCrossFlag, WaitFlag
from npusim.isa.instructions.base import buffers_of
from npusim.isa.memory import Region

from .chips import chip_label
from .colours import PIPE_COLOURS
from .kernel import CoreEvents, KernelResult, launched
from .page import packed, save_page

VERSION = 1
MOST_INSTRUCTIONS = 4000
MOST_VALUES = 4_000_000  # of all the tiles on a page
LONGEST_SIDE = 128  # that is shown of a tile
_SCRIPTS = ("core-model", "core-diagram", "core-tile", "core-timeline", "core")


class Playback(NamedTuple):
    result: KernelResult
    chip: Chip
    times: Mapping[int, CoreEvents]  # by core: one, or a cube core and one of its vector cores
    # As each instruction executes: its core, its place there, and what it wrote, if anything.
    tiles: Iterable[tuple[int, int, tuple[Array, tuple[int, int] | None] | None]]


class _Entry(NamedTuple):
    start: int
    end: int
    core: int
    place: int
    instruction: Instruction


def save_player(playback: Playback, path: PathLike, first: int) -> str:
    """Gives the sentence with which the page says what it shows."""
    result, chip, kernel = playback.result, playback.chip, launched(playback.result)
    code, entries = kernel.code, _in_time(playback)
    if first >= max(len(entries), 1):
        raise ArgumentError(f"first is {first:,}, but there are {len(entries):,} instructions")
    window = _window(entries, first)
    before = _still_relevant(entries[:first], window[0].start) if window else []
    tiles, values = _tiles(playback, window)
    origins = {core: code.origins(core) for core in playback.times}
    seats = [Seat(code.unit_of(core)) for core in playback.times]
    buffers = dict.fromkeys(name for seat in seats for name in buffers_of(chip, seat))

    def described(entry: _Entry) -> dict[str, Any]:
        x, lines = entry.instruction, origins[entry.core]
        origin = lines[entry.place] if lines else ""
        return {
            "core": entry.core,
            "pipe": x.pipe,
            "name": x.mnemonic,
            "text": instruction_text(x, kernel.tensors),
            "start": entry.start,
            "end": entry.end,
            "awaits": _awaited(x),
            "origin": origin,
            "source": getattr(origin, "source", ""),
            "reads": [_span(region, kernel.tensors) for region in x.reads()],
            "writes": [_span(region, kernel.tensors) for region in _own_writes(entry, playback)],
            "tile": tiles.get((entry.core, entry.place)),
        }

    extent = _extent(first, len(window), len(entries))
    data = {
        "version": VERSION,
        "kernel": result.name,
        "layer": result.layer,
        "route": result.route,
        "chip": chip_label(chip),
        "cycles": result.cycles,
        "launch": result.launch_cycles,
        "cores": [{"id": core, "unit": code.unit_of(core)} for core in playback.times],
        "allCores": code.cores,
        "pipes": PIPE_COLOURS,
        "buffers": {name: buffer_size(chip, name) for name in buffers},
        "features": chip.features,
        "extent": extent,
        "first": first,
        "before": list(map(described, before)),
        "instructions": list(map(described, window)),
        "values": packed(values),
    }
    save_page(path, "core", _SCRIPTS, data)
    return extent


def _in_time(playback: Playback) -> list[_Entry]:
    """The instructions of the cores, in the order in which they start."""
    code = launched(playback.result).code
    entries = [
        _Entry(start, end, core, place, x)
        for core, own in playback.times.items()
        for place, (start, end, x) in enumerate(
            zip(own.start.tolist(), own.end.tolist(), code.stream(core), strict=True)
        )
    ]
    return sorted(entries, key=lambda entry: (entry.start, entry.core, entry.place))


def _window(entries: Sequence[_Entry], first: int) -> Sequence[_Entry]:
    """As many as a page holds. A tile is taken to be of 16-bit elements."""
    window, values = entries[first : first + MOST_INSTRUCTIONS], 0
    for count, entry in enumerate(window):
        for region in entry.instruction.writes()[:1]:
            values += min(region.runs * region.nbytes // 2, LONGEST_SIDE**2)
        if values > MOST_VALUES:
            return window[:count]
    return window


def _extent(first: int, count: int, total: int) -> str:
    if count == total:
        return f"All {total:,} instructions are shown."
    more = f" For the next, give --first {first + count}." * (first + count < total)
    return f"Instructions {first:,} to {first + count - 1:,} of {total:,} are shown.{more}"


def _still_relevant(entries: Sequence[_Entry], cycle: int) -> list[_Entry]:
    """Of those before the window: the last to write each place on the chip, and those running."""
    last: dict[tuple[str, int], _Entry] = {}
    for entry in entries:
        for region in entry.instruction.writes():
            if region.start.memory != "gm":
                last[region.start.memory, region.span[0]] = entry
    held = sorted(last.values(), key=lambda entry: entry[:4])[-MOST_INSTRUCTIONS:]
    running = [entry for entry in entries if entry.end > cycle]
    return sorted({entry[:4]: entry for entry in (*held, *running)}.values())


def _own_writes(entry: _Entry, playback: Playback) -> Sequence[Region]:
    """Without those of a fixpipe into the UB of a vector core that is not shown."""
    x, group = entry.instruction, launched(playback.result).code.group_of(entry.core)
    if len(group) > 1 and x.pipe == "fixpipe" and x.writes() and x.writes()[0].start.memory == "ub":
        return x.writes() if group[1 + getattr(x, "vector_core", 0)] in playback.times else ()
    return x.writes()


def _span(region: Region, names: Mapping[str, str]) -> list[Any]:
    """Its memory, its tensor's name, and its first byte and one past its last."""
    space = region.start.space
    return [region.start.memory, names.get(space, space), *region.span]


def _awaited(x: Instruction) -> str:
    if isinstance(x, WaitFlag):
        return x.src
    if isinstance(x, WaitCrossFlag):
        return "other cores"
    return "all pipes" if isinstance(x, Barrier) else ""


def _tiles(
    playback: Playback, window: Sequence[_Entry]
) -> tuple[dict[tuple[int, int], dict[str, Any]], bytes]:
    """Each tile's shape and its place among the values, which are float32. Equal ones share it."""
    wanted = {(entry.core, entry.place) for entry in window}
    tiles, places, count = {}, dict[bytes, int](), 0
    for core, place, tile in playback.tiles if wanted else ():
        if tile and (core, place) in wanted:
            values, fractal = tile
            shown = values[:LONGEST_SIDE, : LONGEST_SIDE**2 // min(len(values), LONGEST_SIDE)]
            raw = shown.astype("<f4").tobytes()
            if raw not in places:
                places[raw], count = count, count + shown.size
            tiles[core, place] = {
                "dtype": values.dtype.name,
                "shape": values.shape,
                "shown": shown.shape,
                "fractal": fractal,
                "at": places[raw],
            }
        wanted.discard((core, place))
        if not wanted:
            break
    return tiles, b"".join(places)
