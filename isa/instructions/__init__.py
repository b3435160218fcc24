"""The instruction set. An instruction is one class; defining it registers its mnemonic."""

from .base import MNEMONICS, PIPES, Cost, Instruction
from .cube import Fixpipe, Mmad, Vdrain
from .load import Load2d, Load3d
from .shuffle import Vcast, Vsum, Vtranspose
from .sync import Barrier, Flag, SetFlag, WaitFlag
from .transfer import Clear, Copy, Dn2Nz, Nd2Nz
from .vector import Vadd, Vcopy, Vdup, Veq, Vgt, Vmax, Vmul, Vsel

__all__ = [
    "MNEMONICS", "PIPES", "Barrier", "Clear", "Copy", "Cost", "Dn2Nz", "Fixpipe", "Flag",
    "Instruction", "Load2d", "Load3d", "Mmad", "Nd2Nz", "SetFlag", "Vadd", "Vcast", "Vcopy",
    "Vdrain", "Vdup", "Veq", "Vgt", "Vmax", "Vmul", "Vsel", "Vsum", "Vtranspose", "WaitFlag",
]  # fmt: skip
