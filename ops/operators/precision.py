"""cube_math_type: the type that the cube computes in."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from npusim.base.errors import ArgumentError, unknown
from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES, promote

_VENDORS = ("keep_dtype", "allow_fp32_down_precision", "use_fp16", "use_hf32")  # by their number
MATH_TYPES = (*_VENDORS, "torch_npu")
# The bytes of the types for which the vendor warns that a math type does nothing.
_NO_EFFECT = {
    "keep_dtype": (),
    "allow_fp32_down_precision": (1,),
    "use_fp16": (1,),
    "use_hf32": (1, 2),
}


class Precision(NamedTuple):
    promoted: str  # of the inputs
    stored: str  # what they are cast to
    cube: str  # `stored`, or hf32

    @property
    def math(self) -> str:
        """The math type for a kernel whose inputs are `stored` already."""
        return "use_hf32" if self.cube == "hf32" else "keep_dtype"


def math_type(value: object) -> str:
    """The name of a cube math type, given by name or by the vendor's number."""
    numbered = type(value) is int and 0 <= value < len(_VENDORS)
    name = _VENDORS[value] if numbered else str(value).lower()  # type: ignore[call-overload]
    if name not in MATH_TYPES:
        raise unknown("cube_math_type", value, MATH_TYPES)
    return str(name)


def precision(chip: Chip, dtypes: Sequence[str], mode: str, convolution: bool = False) -> Precision:
    have, promoted = chip.cube.dtypes, promote(*dtypes)
    if mode == "torch_npu":
        # It lowers float32 convolutions, and float32 matmuls only on a cube that must.
        lowers = promoted == "float32" and (convolution or "float32" not in have)
        mode = "allow_fp32_down_precision" if lowers else "keep_dtype"
    for dtype in dtypes:
        if SIZES[dtype] == 1 and (dtype not in have or "plain_layouts" not in chip.features):
            raise ArgumentError(
                f"the cube of {chip.name} does not take {dtype}; cast the inputs to float16, "
                "or use a chip with it and with plain layouts, such as ascend950"
            )
    if mode == "use_hf32" and "hf32" not in have:
        raise ArgumentError(
            f'{chip.name} has no HF32; use cube_math_type="allow_fp32_down_precision" or "use_fp16"'
        )
    cube = _cube_type(have, promoted, mode)
    if mode == "use_fp16" and "bfloat16" in dtypes:
        warnings.warn(
            "use_fp16 casts bfloat16 to float16, which overflows past 65504", stacklevel=2
        )
    if SIZES[promoted] in _NO_EFFECT[mode]:
        warnings.warn(
            f"cube_math_type {mode} has no effect on {promoted}; use keep_dtype", stacklevel=2
        )
    if cube not in have:
        lowered = _cube_type(have, promoted, "allow_fp32_down_precision") in have
        ways = '"allow_fp32_down_precision" or "use_fp16"' if lowered else '"use_fp16"'
        raise ArgumentError(
            f"the cube of {chip.name} takes {', '.join(have)}, not {cube}; use "
            f"cube_math_type={ways}, or cast the inputs"
        )
    return Precision(promoted, "float32" if cube == "hf32" else cube, cube)


def _cube_type(have: Sequence[str], promoted: str, mode: str) -> str:
    if mode == "keep_dtype" or SIZES[promoted] == 1:
        return promoted
    if mode == "use_fp16":
        return "float16"
    if promoted == "float32" and "hf32" in have:
        return "hf32"
    if mode == "allow_fp32_down_precision" and "float32" not in have:
        return "float16"
    return promoted
