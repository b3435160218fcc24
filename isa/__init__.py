"""The contract between lowering and the machine: types, layouts, chips, instructions, programs."""

from .builder import Builder
from .chip import Chip
from .custom import BinaryInstruction, UnaryInstruction
from .layouts import pack, unpack
from .program import Program
from .spec import TensorSpec

__all__ = [
    "BinaryInstruction",
    "Builder",
    "Chip",
    "Program",
    "TensorSpec",
    "UnaryInstruction",
    "pack",
    "unpack",
]
