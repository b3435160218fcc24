"""The instruction set. An instruction is one class; defining it registers its mnemonic."""

from .arithmetic import Vadd, Veq, Vgt, Vmax, Vmul, Vsel, Vsub
from .base import MNEMONICS, PIPES, Cost, Instruction, Seat
from .compare import Vcmp, Vselect
from .control import AddBase, Control, EndLoop, Loop, ReadGroups, ScalarRead, SetBase
from .cube import Fixpipe, LoadBias, Mmad, Vdrain
from .indexed import Gather, Scatter
from .load import Load2d, Load3d
from .low_precision import FixpipeScaled, LoadScales, Vpack, Vunpack
from .random import RandomMask
from .reduce import Vbrcb, Vreduce, Vsum
from .shuffle import Vcast, Vtranspose
from .sort import Vmerge, Vsort
from .sync import Barrier, CrossFlag, Flag, SetCrossFlag, SetFlag, SyncAll, WaitCrossFlag, WaitFlag
from .transfer import Clear, Copy, Dn2Nz, Nd2Nz
from .vector import Vcopy, Vdup

__all__ = [
    "MNEMONICS", "PIPES", "AddBase", "Barrier", "Clear", "Control", "Copy", "Cost", "CrossFlag",
    "Dn2Nz", "EndLoop", "Fixpipe", "FixpipeScaled", "Flag", "Gather", "Instruction", "Load2d",
    "Load3d", "LoadBias", "LoadScales", "Loop", "Mmad", "Nd2Nz", "RandomMask", "ReadGroups",
    "ScalarRead", "Scatter", "Seat", "SetBase", "SetCrossFlag", "SetFlag", "SyncAll", "Vadd",
    "Vbrcb", "Vcast", "Vcmp", "Vcopy", "Vdrain", "Vdup", "Veq", "Vgt", "Vmax", "Vmerge", "Vmul",
    "Vpack", "Vreduce", "Vsel", "Vselect", "Vsort", "Vsub", "Vsum", "Vtranspose", "Vunpack",
    "WaitCrossFlag", "WaitFlag",
]  # fmt: skip
