"""Chip files: the TOML presets, and users' files that start from them."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, unknown
from npusim.base.files import PathLike, as_path, read_lines

from .chip import KEYS, Chip, chip_key, make_chip, parameters

VERSION = 1
_FOLDER = Path(__file__).parent / "presets"
PRESETS = tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))
_ENTRY = re.compile(r"""["']?([\w.]+)["']?\s*[=:;,\t]\s*(.*)""")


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
    lines = _lines(_FOLDER / f"{preset}.toml")
    found = (re.match(r"([\w.]+) = [^#]*#? ?(.*)", line) for line in lines)
    own = {match[1]: match[2] for match in found if match and match[1] in KEYS}
    if base and _preset(base).features != _preset(preset).features:  # another generation
        return dict.fromkeys(KEYS, f"assumed: as on {base}") | own
    return (sources(base) if base else {}) | own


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
        for key, (value, line) in entries.items():  # noqa: B007 (the error below reads `line`)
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
    if len(parents) > 16:
        raise ArgumentError(f"base {shown(base)} leads in a circle")
    return _read(path.parent / base, (*parents, path))


def _lines(path: Path) -> list[str]:
    # Every run reads a preset, and need not import the decoder for it.
    if path.parent == _FOLDER and path.is_file():
        return path.read_text("utf-8").splitlines()
    return read_lines(path, limits.CHIP_FILE_BYTES)


def _entries(path: Path) -> Iterator[tuple[str, Any, int]]:
    """(key, value, line number). Reading by line keeps the numbers that tomllib drops."""
    table, started = "", False
    numbered = enumerate(_lines(path), 1)
    for number, line in numbered:
        text = line.replace("\xa0", " ").strip().strip(";,\t ")
        if not text or text.startswith(("#", "```")):
            continue
        if header := re.fullmatch(r"\[\s*([\w.]+)\s*\]\s*(#.*)?", text):
            table = header[1].lower() + "."
        elif (entry := _ENTRY.fullmatch(text)) and (started or not _is_title(text, entry[1])):
            value = entry[2]
            if value.startswith("["):  # an array may run over several lines
                for _ in range(100):
                    if "]" in re.sub("#.*", "", value):
                        break
                    value += "\n" + next(numbered, (0, ""))[1]
            yield from _flatten(table + entry[1].lower(), _value(value), number)
        elif started or not _is_title(text, text.split()[0]):
            raise ArgumentError(f"{path}, line {number}: expected key = value, not {shown(text)}")
        else:
            continue
        started = True


def _is_title(text: str, word: str) -> bool:
    """Not if it starts like a key, or is one word and then a quantity."""
    keys = ("base", "name", "version", *KEYS, *(key.replace(".", "_") for key in KEYS))
    setting = re.match(
        r"""\S+\s*=|[\w"'-]+\s*[:;,\t]\s*["']?\d[\d._]* ?[\w/]*["']?\s*(#|$)""", text
    )
    return not ("." in word.strip(".") or word.lower() in keys or setting)


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # People leave the quotes off 1MiB, or get curly ones from a word processor.
        return text.partition("#")[0].strip(" \t;,“”‘’")


def _flatten(key: str, value: Any, line: int) -> Iterator[tuple[str, Any, int]]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _flatten(f"{key}.{inner.lower()}", item, line)
    else:
        yield key, value, line
