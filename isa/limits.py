"""What the hardware of each generation does not take, though the simulator runs it."""

from typing import Any

from .chip import Chip
from .dtypes import FLOATS, SIZES
from .instructions import Copy, Gather, Instruction, Mmad, Nd2Nz, Scatter, Vpack, Vunpack
from .instructions.arithmetic import Arithmetic
from .instructions.compare import Vcmp, Vselect
from .instructions.reduce import Vbrcb, Vreduce, Vsum
from .instructions.shuffle import ScalarTranspose, Vcast, Vtranspose
from .instructions.vector import MAX_REPEATS, VECTOR
from .spec import BLOCK, ceil_div

MAX_SIDE = 4095  # of an mmad
MAX_ND2NZ_STRIDE = 65535  # elements
_BLOCKS = VECTOR // BLOCK
_OF_FULL_VECTOR = ("vmaxs", "vmins", "vbrcb", "vshl", "vshr", "vgather", "vsort", "vmerge")
_TWO_IN_ONE = ("veq", "vgt", "vsel")
_ON_BITS = ("vand", "vor", "vnot")


def vector_types(chip: Chip) -> tuple[str, ...]:
    """Those that the vector unit does arithmetic in."""
    return (
        *("float16", "float32", "int32"),
        *("int16",) * chip.has("full_vector"),
        *("bfloat16",) * chip.has("vector_bf16"),
        *("int8", "int64") * chip.has("vector_integers"),
    )


def widest_transpose(chip: Chip) -> int:
    """In bytes of an element."""
    return 4 if chip.has("full_vector") else 2


def excess(x: Instruction, chip: Chip) -> str:
    """Why the hardware would not take the instruction, or nothing."""
    dtypes = [getattr(x, name, None) for name in ("dtype", "src_dtype", "atomic")]
    if "bfloat16" in dtypes and "bfloat16" not in chip.cube.dtypes:
        return f"{chip.name} has no bfloat16"
    if isinstance(x, Mmad) and max(x.m, x.n, x.k) > MAX_SIDE:
        return f"m, n and k are at most {MAX_SIDE:,}; cut the product into several"
    if why := lacking(x, chip):
        return why
    loops = [count for count in loops_of(x) if count > 1]
    if len(loops) > 1:
        return f"an instruction repeats over one loop, with {VECTOR} bytes to a repeat; use several"
    if loops and loops[0] > MAX_REPEATS:
        return f"an instruction repeats at most {MAX_REPEATS} times; use several"
    return ""


def lacking(x: Any, chip: Chip) -> str:
    """What it needs that this generation does not have, or nothing."""
    if x.reaches_gm:
        return _lacking_transfer(x, chip)
    return _lacking_in_vector(x, chip) if x.pipe == "vector" else ""


def _lacking_transfer(x: Any, chip: Chip) -> str:
    if type(x) is Nd2Nz and not chip.has("free_l1_loads"):
        if x.rows > 1 and abs(x.src_stride) > MAX_ND2NZ_STRIDE * SIZES[x.dtype]:
            return f"nd2nz takes rows at most {MAX_ND2NZ_STRIDE:,} elements apart; use copy"
    elif type(x) in (Copy, Gather, Scatter) and x.nbytes % BLOCK:
        ends = {x.src.memory, x.dst.memory}
        if ends == {"gm", "ub"} and chip.has("ragged_ub"):
            return ""
        if ends == {"gm", "l1"} and chip.has("free_l1_loads"):
            return ""
        return (
            f"from {x.src.memory} to {x.dst.memory}, {chip.name} copies only whole blocks of "
            f"{BLOCK} bytes; move the rest with {x.mnemonic}_tail"
        )
    return ""


def _lacking_in_vector(x: Any, chip: Chip) -> str:
    name, dtype, is_full = x.mnemonic, getattr(x, "dtype", ""), chip.has("full_vector")
    if name in _TWO_IN_ONE:
        return f"{name} is two instructions on the hardware; use vcmp, and then vselect"
    if name in _OF_FULL_VECTOR and not is_full:
        return f"{chip.name} has no {name} (the chip feature full_vector)"
    if name == "vtranspose" and SIZES[dtype] > widest_transpose(chip):
        return f"{chip.name} transposes no {dtype}; transpose the parts of its elements"
    if isinstance(x, Vcast) and {dtype, x.src_dtype} == {"float16", "bfloat16"}:
        direct = chip.has("vector_bf16")
        return "" if direct else "there is no cast between float16 and bfloat16; go through float32"
    if not isinstance(x, Arithmetic | Vcmp | Vselect | Vreduce | Vsum) or name in _ON_BITS:
        return ""
    if dtype not in vector_types(chip):
        return f"the vector unit computes in {', '.join(vector_types(chip))}; cast to float32 first"
    if isinstance(x, Vreduce) and x.op == "prod":
        return "no reduction multiplies; transpose, and multiply the rows"
    if isinstance(x, Vreduce) and (x.span == "block" or x.op != "sum"):
        folded = ("float16", "float32") if is_full else ("float16",)
        if dtype not in folded:
            return f"{chip.name} takes the {x.op} of a {x.span} only in {' or '.join(folded)}"
    if dtype in FLOATS or chip.has("vector_integers"):
        return ""
    if name == "vcmp" and not (is_full and dtype == "int32" and x.mode == "eq"):
        return f"{chip.name} compares only floats" + ", and int32 for equality" * is_full
    return f"{name} takes only floats on {chip.name}" if name in ("vselect", "vabs") else ""


def loops_of(x: Any) -> tuple[int, ...]:
    """The counts of the loops that the hardware would need for it."""
    repeats = getattr(x, "repeats", 1)
    if isinstance(x, Vcast):
        return (ceil_div(x.count * max(SIZES[x.dtype], SIZES[x.src_dtype]), VECTOR),)
    if isinstance(x, Vpack | Vunpack):
        return (ceil_div(x.count * SIZES[x.dtype], VECTOR),)
    if isinstance(x, Vreduce):
        return repeats, ceil_div(x.count * SIZES[x.dtype], VECTOR)
    if isinstance(x, Vsum):
        return x.rows, ceil_div(x.cols * SIZES[x.dtype], VECTOR)
    if isinstance(x, Vbrcb):
        return repeats, ceil_div(x.count, _BLOCKS)
    if isinstance(x, ScalarTranspose):
        return (1,)
    if isinstance(x, Vtranspose):
        return repeats, *(
            ceil_div(n, side) for n, side in zip((x.rows, x.cols), x.square, strict=True)
        )
    if x.pipe == "vector" and hasattr(x, "blocks"):
        return repeats, ceil_div(x.blocks, _BLOCKS)
    return (repeats,)
