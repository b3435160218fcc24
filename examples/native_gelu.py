"""What would a GELU instruction save? The instruction, its chip key and a kernel that uses it."""

import numpy as np

import npusim
from npusim import TensorSpec, ops
from npusim.ops import TileOp, maths


class Vgelu(npusim.isa.UnaryInstruction):
    """dst = GELU(src), in its tanh form"""

    mnemonic = "vgelu"
    chip_keys = {"vector.gelu_cycles": 4}  # assumed: as long as a division

    def apply(src):
        return 0.5 * src * (1 + np.tanh(0.7978845608 * (src + 0.044715 * src**3)))

    def cycles_each(self, chip):
        return chip["vector.gelu_cycles"]


class NativeGelu(TileOp):
    tunable = {"step": (16, 8, 4, 2, 1)}

    def kernel(self, core, x, y, step):
        for rows in core.share(x.shape[0], step):
            core.store(y[rows], maths.apply(Vgelu, core.load(x[rows])))


if __name__ == "__main__":
    x = TensorSpec((8192, 1024), "float16")
    chip = npusim.load_chip("ascend910b2")
    built = npusim.run(ops.Gelu(approximate="tanh"), x, l2="warm")
    print(f"from exp and a division: {built.time_us:.1f} us")
    for cycles in (2, 4, 16):
        varied = chip.replace({"vector.gelu_cycles": cycles})
        native = npusim.run(NativeGelu(), x, chip=varied, l2="warm")
        print(f"vgelu in {cycles} cycles: {native.time_us:.1f} us")
