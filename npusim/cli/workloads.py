"""From the words on a command line to chips, ops, programs and their inputs."""

import ast
import inspect
import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from math import prod, sqrt
from pathlib import Path
from typing import Any

import numpy as np

from npusim import ops
from npusim.base.errors import ArgumentError, shown, unknown
from npusim.isa.assembler import load_program
from npusim.isa.dtypes import FLOATS, SIZES, Array, canonical, numpy_dtype
from npusim.isa.layouts import pack
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec
from npusim.machine.executor import require_host_bytes, require_host_memory
from npusim.ops.graph.choices import GRADIENTS
from npusim.ops.graph.network import Network
from npusim.ops.kernels.cube.tiling import is_tuned
from npusim.ops.operators.grouped import even_ends
from npusim.ops.operators.op import Op

OPS: dict[str, Any] = {
    name.lower(): kind for name in ops.__all__ if is_dataclass(kind := getattr(ops, name))
}
_SHAPE = r"\d{1,18}([x,]\d{1,18})*"
_WITH_NUMBER = ("dp", "tp", "pp", "ep", "zero", "virtual_stages")


def pairs(option: str, words: Sequence[str] | None) -> dict[str, str]:
    found = {}
    for word in words or ():
        key, equals, value = word.partition("=")
        if not equals or not key.strip():
            raise ArgumentError(f"{option} is {shown(word)}, but must be KEY=VALUE")
        found[key.strip()] = value.strip()
    return found


def sizes_from(words: Sequence[str] | None) -> dict[str, int | tuple[int, ...]]:
    """A number for an axis, or a shape for an input."""
    sizes: dict[str, int | tuple[int, ...]] = {}
    for word in words or ():
        name, _, text = (part.strip() for part in word.rpartition("="))  # names may hold a =
        if not name or not re.fullmatch(_SHAPE, text.lower()):
            raise ArgumentError(
                f"--size is {shown(word)}, but must be like sequence=128 or image=1x3x224x224"
            )
        size = int(text) if text.isdecimal() else tuple(map(int, re.findall(r"\d+", text)))
        if sizes.setdefault(name, size) != size:
            raise ArgumentError(f"--size gives {shown(name)} two sizes; give one")
    return sizes


def parallel_from(words: Sequence[str] | None) -> dict[str, Any]:
    """`tp=2,pp=2,layers=14,18`. A key by itself, as `sequence_parallel`, is true."""
    found: dict[str, Any] = {}
    entries = (
        x for word in words or () for x in re.split(r"[\s,;]+(?=[a-z])(?<!=\s)", word.lower())
    )
    for entry in filter(None, (entry.strip(" ,;") for entry in entries)):
        key, equals, text = (part.strip() for part in entry.partition("="))
        key = key.replace("-", "_")
        if key in found:
            raise ArgumentError(f"--parallel gives {shown(key)} twice; give it once")
        if key in _WITH_NUMBER and not text:
            raise ArgumentError(f"--parallel gives {key} no value; write it as {key}=2")
        found[key] = blocks_from(text) if key == "layers" else literal(text) if equals else True
    return found


def norm_from(text: str) -> Any:
    """`none` takes a saved step's clipping away."""
    return None if text.strip().lower() == "none" else literal(text.strip())


def blocks_from(text: str) -> list[Any]:
    """Of each stage: 14,18 or 14+18."""
    return list(map(literal, re.findall(r"[^\s,+:()[\]]+", text)))


def literal(text: str) -> Any:
    """A number, a boolean or a tuple such as 2,1, if the text is one; else the text."""
    try:
        return ast.literal_eval(re.sub(r"\b(true|false)\b", lambda m: m[0].title(), text[:1000]))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return float(text) if text.lower() in ("inf", "-inf", "nan") else text


def is_program(workload: str) -> bool:
    return Path(workload).suffix.lower() == ".npu"


def op_or_program(workload: str, arguments: Sequence[str] | None) -> Op | Program:
    if is_program(workload):
        return load_program(workload)
    kind = OPS[workload.lower()]
    values = {k.lower(): literal(v) for k, v in pairs("--arg", arguments).items()}
    known = inspect.signature(kind).parameters
    for name in values.keys() - known.keys():
        raise unknown(f"argument of {kind.__name__}", name, known)
    if missing := [
        name for name, p in known.items() if p.default is p.empty and name not in values
    ]:
        raise ArgumentError(f"{kind.__name__} needs --arg {missing[0]}=VALUE")
    op: Op = kind(**values)
    return op


def read_input(word: str, dtype: str | None) -> tuple[TensorSpec, Array | None]:
    """SHAPE or FILE.npy, then [:FORMAT][:TYPE]. A file holds the logical array."""
    own = word.rpartition(":")[2].lower()
    if own in SIZES:
        word, dtype = word.rpartition(":")[0], own
    source, format = (
        (match[1], match[2]) if (match := re.fullmatch(r"(.+):(\w+)", word)) else (word, None)
    )
    if re.fullmatch(_SHAPE, source.lower()):
        return TensorSpec(
            [int(n) for n in re.split("[x,]", source.lower())], dtype or "float16", format
        ), None
    if not source.lower().endswith(".npy"):
        raise ArgumentError(
            f"the input {shown(word)} is neither a shape such as 8x64x56x56 nor a .npy file"
        )
    try:
        array = np.lib.format.open_memmap(
            source, mode="r"
        )  # nothing is read before it is known to fit
    except Exception as error:  # a damaged header fails in many ways
        raise ArgumentError(
            f"cannot read {source} as a .npy file of numbers: "
            f"{getattr(error, 'strerror', None) or shown(str(error))}"
        ) from None
    if array.dtype.kind not in "fiub":
        raise ArgumentError(
            f"{source} holds {array.dtype}; save it as float16 or float32, and give --dtype"
        )
    if dtype is None and array.dtype.name not in SIZES:
        raise ArgumentError(
            f"{source} holds {array.dtype.name}, which the chips do not have; give --dtype "
            "float16 or float32"
        )
    return TensorSpec(array.shape, dtype or array.dtype.name, format), array


def file_of(word: str) -> Path:
    """Of an input that is a file: without its format and type."""
    return Path(word[: word.lower().rindex(".npy") + 4])


def input_arrays(program: Program, given: Sequence[Array | None], numbers: bool) -> list[Array]:
    """The files' values, with seeded random ones for the rest; none for a timing-only run."""
    if not numbers and all(array is None for array in given):
        return []
    if not numbers and any(array is None for array in given):
        raise ArgumentError(
            "some inputs are files and some are shapes; give all as files, or add --numbers"
        )
    require_host_memory(program)
    rng, arrays = np.random.default_rng(0), []
    for name, spec, array in zip(program.input_names, program.inputs, given, strict=True):
        if array is None and name == "ends" and len(spec.shape) == 1 and program.inputs[0].shape:
            # Those of groups must rise, and even ones are what the timing takes.
            array = np.array(even_ends(program.inputs[0].shape[0], spec.shape[0]))
        values = _random(rng, spec) if array is None else array
        with np.errstate(over="ignore"):
            arrays.append(
                pack(values, spec)
                if spec.is_fractal
                else np.asarray(values, numpy_dtype(canonical(spec.dtype)))
            )
    return arrays


def _random(rng: np.random.Generator, spec: TensorSpec) -> Array:
    """Integers are 0 or 1, so that they are fit indices."""
    values = np.asarray(rng.standard_normal(spec.shape, np.float32))
    return values if spec.dtype in FLOATS else values > 0


def random_values(network: Network) -> dict[str, Array]:
    """Seeded. Weights are scaled by their fan-in, and variances are positive."""
    require_host_bytes(sum(spec.nbytes for spec in network.inputs.values()))
    rng, values = np.random.default_rng(0), {}
    for name, spec in network.inputs.items():
        array = _random(rng, spec)
        if name.endswith("weight") and spec.dtype in FLOATS:
            array = array / sqrt(max(prod(spec.shape[1:]), 1))
        values[name] = np.asarray(abs(array) if "var" in name else array, numpy_dtype(spec.dtype))
    return values


def tiling_from(words: Sequence[str] | None) -> object:
    """`dx.m=128` is the key m under dx, and `conv1.dx.m=128` is that for one layer."""
    if not words or len(words) == 1 and is_tuned(words[0]):
        return words[0] if words else None
    for word in words:
        if "=" not in word or word.lower().startswith(("dx=", "dw=")):
            raise ArgumentError(
                f"--tiling is {shown(word)}, but must be KEY=VALUE, such as m=128, dw.m=64 or "
                "conv1.m=64; or tuned, by itself"
            )
    tiling: dict[str, Any] = {}
    for key, value in pairs("--tiling", words).items():
        part, _, own = key.rpartition(".")
        path = [key] if is_tuned(value) else [*_layer_and_gradient(part), own]
        _put("--tiling", tiling, path, literal(value))
    return tiling


def route_from(words: Sequence[str] | None) -> object:
    """`dx=plain` is for one gradient, and `conv1=plain` or `conv1.dx=plain` for one layer."""
    if not words or len(words) == 1 and "=" not in words[0]:
        return words[0] if words else None
    route: dict[str, Any] = {}
    for key, name in pairs("--route", words).items():
        _put("--route", route, _layer_and_gradient(key), name)
    return route


def _layer_and_gradient(key: str) -> list[str]:
    """Either may be missing."""
    layer, _, last = key.rpartition(".")
    return list(filter(None, (layer, last) if last in GRADIENTS else (key,)))


def _put(option: str, tree: dict[str, Any], path: Sequence[str], value: Any) -> None:
    *outer, last = path
    for key in outer:
        tree = tree.setdefault(key, {})
        if not isinstance(tree, dict):
            break
    if not isinstance(tree, dict) or last in tree:
        raise ArgumentError(
            f"{option} is given for {shown(path[0])} as a whole and in part; give one"
        )
    tree[last] = value
