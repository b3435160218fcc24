"""The contract between lowering and the machine: types, layouts, chips, instructions, programs."""

from .builder import Builder
from .chip import Chip
from .layouts import pack, unpack
from .program import Program
from .spec import TensorSpec

__all__ = ["Builder", "Chip", "Program", "TensorSpec", "pack", "unpack"]
