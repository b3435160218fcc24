"""The hardware's limits on one instruction, and how one that passes them is cut up."""

from collections.abc import Iterable, Iterator
from typing import Any

from .chip import Chip
from .dtypes import SIZES
from .instructions import Instruction, Mmad, Vbrcb, Vcast, Vcmp, Vreduce, Vselect, Vsum, Vtranspose
from .instructions.arithmetic import Arithmetic
from .instructions.vector import MAX_REPEATS, VECTOR
from .operands import copied
from .spec import BLOCK, ceil_div

MAX_SIDE = 4095  # of an mmad
_COMPUTED = ("float16", "float32", "int16", "int32")
_BLOCKS = VECTOR // BLOCK


def vector_types(chip: Chip) -> tuple[str, ...]:
    """Those that the vector unit does arithmetic in."""
    return (*_COMPUTED, "bfloat16") if "vector_bf16" in chip.features else _COMPUTED


def excess(x: Instruction, chip: Chip) -> str:
    """Why the hardware would not take the instruction, or nothing."""
    dtypes = [getattr(x, name, None) for name in ("dtype", "src_dtype", "atomic")]
    if "bfloat16" in dtypes and "bfloat16" not in chip.cube.dtypes:
        return f"{chip.name} has no bfloat16"
    computes = isinstance(x, Arithmetic | Vcmp | Vselect | Vreduce | Vsum)
    if computes and dtypes[0] not in vector_types(chip):
        return f"the vector unit computes in {', '.join(vector_types(chip))}; cast to float32 first"
    between = isinstance(x, Vcast) and {x.dtype, x.src_dtype} == {"float16", "bfloat16"}
    if between and "vector_bf16" not in chip.features:
        return "there is no cast between float16 and bfloat16; go through float32"
    if isinstance(x, Mmad) and max(x.m, x.n, x.k) > MAX_SIDE:
        return f"m, n and k are at most {MAX_SIDE:,}; cut the product into several"
    loops = [count for count in _loops(x) if count > 1]
    if len(loops) > 1:
        return f"an instruction repeats over one loop, with {VECTOR} bytes to a repeat; use several"
    if loops and loops[0] > MAX_REPEATS:
        return f"an instruction repeats at most {MAX_REPEATS} times; use several"
    return ""


def _loops(x: Any) -> tuple[int, ...]:
    """The counts of the loops that the hardware would need for it."""
    repeats = getattr(x, "repeats", 1)
    if isinstance(x, Vcast):
        return (ceil_div(x.count * max(SIZES[x.dtype], SIZES[x.src_dtype]), VECTOR),)
    if isinstance(x, Vreduce):
        return repeats, ceil_div(x.count * SIZES[x.dtype], VECTOR)
    if isinstance(x, Vsum):
        return x.rows, ceil_div(x.cols * SIZES[x.dtype], VECTOR)
    if isinstance(x, Vbrcb):
        return repeats, ceil_div(x.count, _BLOCKS)
    if isinstance(x, Vtranspose):
        return repeats, *(
            ceil_div(n, side) for n, side in zip((x.rows, x.cols), x.square, strict=True)
        )
    if x.pipe == "vector" and hasattr(x, "blocks"):
        return repeats, ceil_div(x.blocks, _BLOCKS)
    return (repeats,)


def within_limits(x: Any) -> list[Instruction]:
    """The same work as instructions of one loop each: the longest. For any but a reduction."""
    loops = _loops(x)
    if max(loops) <= MAX_REPEATS and sum(count > 1 for count in loops) <= 1:
        return [x]
    kept = loops.index(max(loops))
    pieces = [x]
    for number, (size, unit, moves) in enumerate(_axes(x)):
        most = unit * (MAX_REPEATS if number == kept else 1)
        pieces = [part for piece in pieces for part in _cut(piece, size, most, moves)]
    return pieces


def all_within_limits(stream: Iterable[Instruction]) -> list[Instruction]:
    return [part for instruction in stream for part in within_limits(instruction)]


def _axes(x: Any) -> list[tuple[str, int, dict[str, int]]]:
    """For each loop: its operand, what one turn takes of that, and each address's bytes a unit."""
    if isinstance(x, Vcast):
        sizes = {"dst": SIZES[x.dtype], "src": SIZES[x.src_dtype]}
        return [("count", VECTOR // max(sizes.values()), sizes)]
    names = [name for name in ("dst", "src", "a", "b", "index") if hasattr(x, name)]
    axes = [("repeats", 1, {name: getattr(x, f"{name}_step") for name in names})]
    if isinstance(x, Vtranspose):
        size, (rows, cols) = SIZES[x.dtype], x.square
        axes.append(("rows", rows, {"dst": size, "src": x.src_stride}))
        axes.append(("cols", cols, {"dst": x.dst_stride, "src": size}))
    elif x.pipe == "vector" and hasattr(x, "blocks"):
        axes.append(("blocks", _BLOCKS, {name: getattr(x, f"{name}_stride") for name in names}))
    return axes


def _cut(x: Any, size: str, most: int, moves: dict[str, int]) -> Iterator[Any]:
    total = getattr(x, size)
    if total <= most:
        yield x
        return
    for start in range(0, total, most):
        part = copied(x)
        setattr(part, size, min(most, total - start))
        for name, nbytes in moves.items():
            setattr(part, name, getattr(x, name) + start * nbytes)
        yield part
