"""y = x * x with bare flags, one of which is missing. The checker says which."""

import npusim
from npusim import TensorSpec


def build(fixed: bool = False) -> npusim.Program:
    builder, spec = npusim.Builder(), TensorSpec((1024,), "float16")
    x, y = builder.input("x", spec), builder.output("y", spec)
    core = builder.kernel("Square", "vector").core()
    ub = core.alloc("ub", spec.nbytes)
    core.copy(ub, x, spec.nbytes)
    core.set_flag("mte2", "vector", 0)
    core.wait_flag("mte2", "vector", 0)
    core.vmul(ub, ub, ub, "float16", blocks=64)
    if fixed:
        core.set_flag("vector", "mte3", 0)
        core.wait_flag("vector", "mte3", 0)
    core.copy(y, ub, spec.nbytes)
    return builder.build()


if __name__ == "__main__":
    for finding in npusim.check(build()):
        print(finding)
    print("with the flag:", npusim.check(build(fixed=True)))
