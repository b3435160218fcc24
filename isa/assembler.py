"""Assembly text as programs. docs/instructions.md describes the format."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field
from typing import Any

import numpy as np

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.base.files import PathLike, as_path, read_lines

from .builder import TENSOR_NAME, Builder, KernelBuilder
from .chipfile import PRESETS, load_chip
from .code import Kernel
from .disassembler import VERSION
from .dtypes import numpy_dtype
from .instructions import MNEMONICS, Instruction
from .links import collective_between, group_of
from .memory import BUFFERS, Address
from .operands import convert, operands
from .program import Program
from .spec import TensorSpec

_WORD = re.compile(r'\s*(?:([\w.]+)\s*=)?("(?:[^"\\]|\\.)*+"|[^\s"#=]*+)')
_ADDRESS = re.compile(rf"({TENSOR_NAME.pattern})(?:\[(.*)\])?")
_GROUP = {"ranks": "", "stride": "1", "chips": "0"}
Named = dict[str, str]


def load_program(path: PathLike) -> Program:
    """Read a program that `Program.save` wrote, or that a person did."""
    parser, number = _Parser(), 1
    name = as_path(path).name
    lines = read_lines(path, limits.PROGRAM_FILE_BYTES)
    try:
        for number, line in enumerate(lines, 1):
            parser.feed(line, f"{name}, line {number}")
        return parser.finish()
    except ArgumentError as error:
        if str(error).startswith(f"{name}, line "):  # of an earlier instruction
            raise
        raise ArgumentError(f"{path}, line {number}: {error}") from None


def _split(line: str) -> tuple[list[str], Named]:
    """A line's bare words and its key=value words, up to a comment."""
    if len(line) > limits.LINE_CHARACTERS:
        raise ArgumentError(f"the line has more than {limits.LINE_CHARACTERS:,} characters")
    line = (
        re.sub(r'("(?:[^"\\]|\\.)*+")|(?<==)\s+(?![\w.]++=)', r"\1", line) if "= " in line else line
    )
    bare: list[str] = []
    named: Named = {}
    at = 0
    while (word := _WORD.match(line, at)) and (word[1] or word[2]):
        if not word[1]:
            bare.append(word[2])
        elif word[1].lower() in named:
            raise ArgumentError(f"{word[1]} is given twice")
        else:
            named[word[1].lower()] = word[2]
        at = word.end()
    rest = line[at:].strip()
    if rest and not rest.startswith("#"):
        raise ArgumentError(f"cannot read {shown(rest)}; operands look like name=value")
    return bare, named


def _text(word: str) -> str:
    try:
        return str(json.loads(word)) if word.startswith('"') else word
    except ValueError:
        raise ArgumentError(f"{shown(word)} is not a valid quoted string") from None


def _number(word: str) -> Any:
    """The word as an int or a float if it is one, else as it is."""
    readers: tuple[Callable[[str], Any], ...] = (int, lambda text: int(text, 0), float)
    for read in readers:
        try:
            return read(word) if len(word) < 64 else word
        except ValueError:
            continue
    return word


def _expect(bare: list[str], count: int, named: Named, allowed: tuple[str, ...], form: str) -> None:
    if len(bare) != count:
        raise ArgumentError(f"expected `{form}`")
    for key in named:
        if key not in allowed:
            raise unknown("operand", key, allowed)


def _is_statement(words: list[str], directives: Iterable[str]) -> bool:
    """A title may well start with one of these words of plain English."""
    english = {"collective", "constant", "data", "gather", "loop", "scatter"}
    return words[0] in {*directives, *MNEMONICS} - english


class _Parser:
    def __init__(self) -> None:
        self.builder = Builder()
        self.versioned = False
        self.titled = False
        self.kernel: KernelBuilder | None = None
        self.seen: dict[str, Instruction] = {}  # most lines repeat, flags above all
        self.constants: dict[str, bytearray] = {}
        self.directives: dict[str, Callable[[list[str], Named], None]] = {
            "chip": self._chip,
            "param": self._param,
            "input": self._tensor,
            "output": self._tensor,
            "workspace": self._tensor,
            "constant": self._tensor,
            "data": self._data,
            "kernel": self._kernel,
            "collective": self._collective,
            "tiling": self._tiling,
            "core": self._core,
        }

    def feed(self, line: str, origin: str) -> None:
        if not self.versioned:
            self._version(line)
            return
        instruction = self.seen.get(line)
        if instruction is None:
            bare, named = _split(line)
            if not bare and not named:
                return
            word = bare[0].lower() if bare else line.strip()
            if word in self.directives:
                self.directives[word](bare, named)
                return
            if word not in MNEMONICS:
                raise unknown("instruction", word, [*MNEMONICS, *self.directives])
            instruction = self.seen[line] = self._instruction(MNEMONICS[word], bare[1:], named)
        if not self.kernel or not self.kernel.cores:
            raise ArgumentError("an instruction needs a `kernel` line and a `core` line before it")
        self.kernel.cores[-1].stream.append(instruction)
        self.kernel.cores[-1].origins.append(origin)

    def finish(self) -> Program:
        if not self.versioned:
            raise ArgumentError(f"a program starts with `npusim {VERSION}`, but there is none")
        for name, data in self.constants.items():
            spec = self.builder._tensors[name]
            if len(data) != spec.nbytes:
                raise ArgumentError(f"{name} has {len(data)} bytes of data, not {spec.nbytes}")
            self.builder._constants[name] = np.frombuffer(data, numpy_dtype(spec.dtype))
        return self.builder.build()

    def _version(self, line: str) -> None:
        words = line.partition("#")[0].lower().split()
        if len(words) == 2 and words[0] == "npusim" and words[1].isdigit():
            if words[1] != str(VERSION):
                raise ArgumentError(
                    f"version is {shown(words[1])}, but this npusim reads {VERSION}"
                )
            self.versioned = True
        elif words and (self.titled or _is_statement(words, self.directives)):
            raise ArgumentError(f"a program starts with `npusim {VERSION}`, not {shown(line)}")
        elif words:
            self.titled = True

    def _before_kernels(self, word: str) -> None:
        if self.builder._kernels:
            raise ArgumentError(f"`{word}` must come before the first kernel")

    def _chip(self, bare: list[str], named: Named) -> None:
        _expect(bare, 2, named, ("name",), "chip PRESET")
        self._before_kernels("chip")
        if bare[1].lower() not in PRESETS:
            raise unknown("chip", bare[1], PRESETS)
        chip = load_chip(bare[1])
        if "name" in named:
            chip = chip.model_copy(update={"name": _text(named["name"]), "base": chip.name})
        self.builder.chip = chip

    def _param(self, bare: list[str], named: Named) -> None:
        _expect(bare, 1, {}, (), "param KEY=VALUE")
        self._before_kernels("param")
        changes = {key: _number(_text(value)) for key, value in named.items()}
        self.builder.chip = self.builder.chip.replace(changes)

    def _tensor(self, bare: list[str], named: Named) -> None:
        role = bare[0].lower()
        form = f"{role} NAME shape=2,3 dtype=float16"
        _expect(bare, 2, named, ("shape", "dtype", "format", "groups", "c0"), form)
        if (role, bare[1].lower(), named) == ("output", "none", {}):
            self.builder._outputs.append(None)
            return
        if "shape" not in named or "dtype" not in named:
            raise ArgumentError(f"expected `{form}`")
        shape = [_number(size) for size in named["shape"].split(",")] if named["shape"] else []
        extra = {key: _number(named[key]) for key in ("groups", "c0") if key in named}
        spec = TensorSpec(shape, named["dtype"], named.get("format"), **extra)
        getattr(self.builder, "workspace" if role == "constant" else role)(bare[1], spec)
        if role == "constant":
            self.constants[bare[1]] = bytearray()

    def _data(self, bare: list[str], named: Named) -> None:
        _expect(bare, 2, named, (), "data HEXADECIMAL")
        if not self.constants or not re.fullmatch(r"([0-9a-fA-F]{2})+", bare[1]):
            raise ArgumentError("`data` follows a `constant` line, and has two hex digits a byte")
        next(reversed(self.constants.values())).extend(bytes.fromhex(bare[1]))

    def _kernel(self, bare: list[str], named: Named) -> None:
        allowed = "unit", "vectors", "layer", "route", "macs"
        _expect(bare, 2, named, allowed, "kernel NAME unit=cube|vector|mix")
        if self.kernel and not self.kernel.cores:
            raise ArgumentError(f"kernel {shown(self.kernel.name)} has no `core` line")
        self.kernel = self.builder.kernel(_text(bare[1]), named.get("unit", "").lower())
        self.kernel.layer = _text(named.get("layer", ""))
        self.kernel.route = _text(named.get("route", "")) or None
        if "vectors" in named:
            if not self.kernel.vectors:
                raise ArgumentError("vectors goes with unit=mix alone")
            self.kernel.vectors = whole("vectors", _number(named["vectors"]), 1, limits.CORES)
        if "macs" in named:
            self.kernel.macs = whole("macs", _number(named["macs"]), 0, 2**80)

    def _collective(self, bare: list[str], named: Named) -> None:
        form = "collective KIND ranks=N src=TENSOR dst=TENSOR"
        _expect(bare, 2, named, ("ranks", "src", "dst", "stride", "chips", "layer"), form)
        if not named.keys() >= {"ranks", "src", "dst"}:
            raise ArgumentError(f"expected `{form}`")
        group = group_of(*(_number(named.get(key, default)) for key, default in _GROUP.items()))
        for name in (named["src"], named["dst"]):
            if name not in self.builder._tensors:
                raise unknown("tensor", name, self.builder._tensors)
        ends = {f"{end}0": named[end] for end in ("src", "dst")}
        transfer = collective_between(
            bare[1].lower(), group, *map(self.builder._tensors.get, ends.values())
        )
        self.builder._kernels.append(Kernel(transfer.code, ends, _text(named.get("layer", ""))))
        self.kernel = None

    def _current(self, word: str) -> KernelBuilder:
        if not self.kernel:
            raise ArgumentError(f"`{word}` needs a `kernel` line before it")
        return self.kernel

    def _tiling(self, bare: list[str], named: Named) -> None:
        _expect(bare, 1, {}, (), "tiling KEY=VALUE ...")
        for key, word in named.items():
            number = _number(word)
            self._current("tiling").tiling[key] = number if type(number) is int else _text(word)

    def _core(self, bare: list[str], named: Named) -> None:
        _expect(bare, 2, named, (), "core NUMBER")
        kernel = self._current("core")
        if _number(bare[1]) != len(kernel.cores):
            raise ArgumentError(f"core is {shown(bare[1])}, but the next is {len(kernel.cores)}")
        kernel.core()

    def _instruction(self, kind: type[Instruction], bare: list[str], named: Named) -> Instruction:
        known = operands(kind.mnemonic)
        if len(bare) > len(known) or any(name in named for name in list(known)[: len(bare)]):
            raise ArgumentError(
                f"too many operands; {kind.mnemonic} takes {', '.join(known) or 'none'}"
            )
        values = {}
        for name, word in (dict(zip(known, bare, strict=False)) | named).items():
            if name not in known:
                raise unknown(f"operand of {kind.mnemonic}", name, known)
            values[name] = convert(known[name], self._value(known[name], word))
        if missing := [n for n, f in known.items() if f.default is MISSING and n not in values]:
            raise ArgumentError(f"{kind.mnemonic} needs {', '.join(missing)}")
        return kind(**values)

    def _value(self, operand: Field[Any], word: str) -> Any:
        if operand.type is Address and (match := _ADDRESS.fullmatch(word)):
            space = match[1].lower() if match[1].lower() in BUFFERS else match[1]
            if space not in BUFFERS and space not in self.builder._tensors:
                raise unknown("tensor", space, [*self.builder._tensors, *BUFFERS])
            return Address(space, _number(match[2] or "0"))
        if operand.type is str:
            return word.lower()
        return {"true": True, "false": False}.get(word.lower(), _number(word))
