"""A cycle-approximate simulator of an Ascend-style accelerator: the numbers and the timing."""

from npusim import isa, ops, pytorch
from npusim.base.errors import Error
from npusim.debugging import debug
from npusim.frontends.loading import load_network
from npusim.isa import Builder, Chip, Program, TensorSpec
from npusim.isa.assembler import load_program
from npusim.isa.chipfile import load_chip
from npusim.ops.graph.network import Network
from npusim.running import check, lower, run
from npusim.studies.planning.search import plan
from npusim.studies.sweeping import sweep
from npusim.traces import Result
from npusim.version import VERSION

__version__ = VERSION
__all__ = [
    "Builder",
    "Chip",
    "Error",
    "Network",
    "Program",
    "Result",
    "TensorSpec",
    "check",
    "debug",
    "isa",
    "load_chip",
    "load_network",
    "load_program",
    "lower",
    "ops",
    "plan",
    "pytorch",
    "run",
    "sweep",
]
