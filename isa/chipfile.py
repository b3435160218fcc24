"""Chip files: the TOML presets, and users' files that start from them."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from os.path import realpath
from pathlib import Path
from typing import Any

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, unknown
from npusim.base.files import PathLike, as_path, read_lines

from .chip import DEFAULT_SOURCES, KEYS, Chip, chip_key, is_dropped, make_chip, parameters

VERSION = 1
_FOLDER = Path(__file__).parent / "presets"
PRESETS = tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))
_ENTRY = re.compile(r"""["']?([\w.]+)["']?\s*[=:;,\t]\s*(.*)""")
_KEY_WORDS = {word for key in ("base", "name", "version", *KEYS) for word in re.split("[._]", key)}
_ARRAY_LINES = 100


def load_chip(chip: PathLike | Chip) -> Chip:
    """A preset by name, or the chip that a TOML file describes."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, str) and chip.strip().lower() in PRESETS:
        return _preset(chip.strip().lower())
    if isinstance(chip, str) and not re.search(r"[./\\]", chip) and not _is_file(chip):
        raise unknown("chip", chip, [*PRESETS, "or the path of a chip file"])
    return _read(as_path(chip), ())


def _is_file(name: str) -> bool:
    return len(name) < 256 and Path(name).is_file()


def sources(preset: str) -> dict[str, str]:
    """Where each value of a preset comes from: the comment that ends its line."""
    base = _preset(preset).base
    lines = read_lines(_FOLDER / f"{preset}.toml", limits.CHIP_FILE_BYTES)
    found = (re.match(r"([\w.]+) = [^#]*#? ?(.*)", line) for line in lines)
    own = {match[1]: match[2] for match in found if match and match[1] in KEYS}
    if base and _preset(base).features != _preset(preset).features:  # another generation
        return dict.fromkeys(KEYS, f"assumed: as on {base}") | own
    return (sources(base) if base else DEFAULT_SOURCES) | own


@cache
def _preset(name: str) -> Chip:
    return _read(_FOLDER / f"{name}.toml", ())


def _read(path: Path, parents: tuple[Path, ...]) -> Chip:
    entries: dict[str, tuple[Any, int]] = {}
    for key, value, line in _entries(path):
        if key in entries:
            raise ArgumentError(f"{path}, line {line}: {key} is also on line {entries[key][1]}")
        entries[key] = value, line
    version, line = entries.pop("version", (VERSION, 1))
    name = str(entries.pop("name", (path.stem,))[0])
    lines = {key: line for key, (_, line) in entries.items()}
    try:
        if str(version).strip() not in (str(VERSION), f"{VERSION}.0"):
            raise ArgumentError(f"version is {shown(version)}, but this npusim reads {VERSION}")
        values: dict[str, Any] = {}
        preset = None
        if "base" in entries:
            base, line = entries.pop("base")
            parent = _base(str(base), path, parents)
            values = parameters(parent)
            preset = str(base).lower() if str(base).lower() in PRESETS else parent.base
        for key, (value, line) in entries.items():
            if not is_dropped(key, f"{path}, line {line}: "):
                values[chip_key(key)] = value
    except ArgumentError as error:
        raise ArgumentError(f"{path}, line {line}: {error}") from None
    try:
        return make_chip(name, preset, values)
    except ArgumentError as error:
        raise ArgumentError(
            f"{path}, line {lines.get(str(error).split()[0], 1)}: {error}"
        ) from None


def _base(base: str, path: Path, parents: tuple[Path, ...]) -> Chip:
    if not base.lower().endswith(".toml"):
        if base.lower() not in PRESETS:
            raise unknown("base", base, [*PRESETS, "or a .toml file"])
        return _preset(base.lower())
    if "\0" not in base and realpath(path.parent / base) in map(realpath, (*parents, path)):
        raise ArgumentError(f"base {shown(base)} leads in a circle")
    if len(parents) > 16:
        raise ArgumentError(f"base {shown(base)} leads through more than 16 files")
    return _read(path.parent / base, (*parents, path))


def _entries(path: Path) -> Iterator[tuple[str, Any, int]]:
    """(key, value, line number). Reading by line keeps the numbers that tomllib drops."""
    table, started = "", False
    numbered = enumerate(read_lines(path, limits.CHIP_FILE_BYTES), 1)
    for number, line in numbered:
        text = line.replace("\xa0", " ").strip().strip(";,\t ")
        if not text or text.startswith(("#", "```")):
            continue
        try:
            if re.match(r"\s*;[^=;]*=", line):  # a comment in an INI file, or an empty cell
                raise ArgumentError(f"{shown(line)} starts with ;. Remove it, or write # instead")
            if header := re.fullmatch(r"\[\s*([\w.]+)\s*\]\s*(#.*)?", text):
                table = header[1].lower() + "."
            elif not started and _is_title(text):
                continue
            elif entry := _ENTRY.fullmatch(text):
                value = _array(entry[2], numbered) if entry[2].startswith("[") else entry[2]
                yield from _flatten(table + entry[1].lower(), _value(value), number)
            else:
                raise ArgumentError(f"expected key = value, not {shown(text)}")
        except ArgumentError as error:
            raise ArgumentError(f"{path}, line {number}: {error}") from None
        started = True


def _is_title(text: str) -> bool:
    """Not if it could be a setting, however badly written."""
    first = re.split(r"[\s:;,]", text)[0].strip("\"'").lower()
    if "=" in text or first in ("base", "name", "version") or re.search(r"\w\.[a-z]", first):
        return False
    if re.match(r"""[\w"'-]+\s*[:;,\t]\s*["']?\d[\d._]* ?[\w/]*["']?\s*(#|$)""", text):
        return False  # one word, and then a quantity
    subject, *value = re.split(r"\s*[:;,\t]|\s+(?=\d)", text.lower(), maxsplit=1)
    words = re.findall(r"[a-z0-9]+", subject)
    return not (first in KEYS or value and words and _KEY_WORDS.issuperset(words))


def _array(first: str, rest: Iterator[tuple[int, str]]) -> str:
    """On one line, though it may run over several."""
    text = ""
    for line in chain([first], (line for _, line in islice(rest, _ARRAY_LINES))):
        text += line.partition("#")[0] + " "
        if "]" in text:
            return text
    raise ArgumentError(f"the list {shown(first)} lacks its ]")


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # People leave the quotes off 1MiB, or get curly ones from a word processor.
        bare = text.partition("#")[0].strip(" \t;,“”‘’")
    if "=" in bare:
        raise ArgumentError(f"the value is {shown(bare)}, but a line has one key = value")
    return bare


def _flatten(key: str, value: Any, line: int) -> Iterator[tuple[str, Any, int]]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _flatten(f"{key}.{inner.lower()}", item, line)
    else:
        yield key, value, line
