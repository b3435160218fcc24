"""c = a + b on one vector core, with queues that set and wait for the flags."""

import numpy as np

import npusim
from npusim import TensorSpec

COUNT, TILE = 65536, 8192  # elements


def build() -> npusim.Program:
    builder, spec = npusim.Builder("ascend910b2"), TensorSpec((COUNT,), "float16")
    a, b, c = builder.input("a", spec), builder.input("b", spec), builder.output("c", spec)
    core, nbytes = builder.kernel("Add", "vector").core(), TILE * 2
    operands = core.queue("ub", 2 * nbytes, producer="mte2", consumer="vector")
    sums = core.queue("ub", nbytes, producer="vector", consumer="mte3")
    for offset in range(0, spec.nbytes, nbytes):
        with operands.write() as ub:
            core.copy(ub, a + offset, nbytes)
            core.copy(ub + nbytes, b + offset, nbytes)
        with operands.read() as ub, sums.write() as total:
            core.vadd(total, ub, ub + nbytes, "float16", blocks=nbytes // 32)
        with sums.read() as total:
            core.copy(c + offset, total, nbytes)
    return builder.build()


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, COUNT)).astype("float16")
    result = npusim.run(build(), a, b)
    assert np.array_equal(result.outputs[0], a + b)
    print(result.explain())
