"""c = a @ b.T in three steps, each faster than the last: serial, double-buffered, many cores."""

import numpy as np

import npusim
from npusim import TensorSpec

M, N, K = 1024, 512, 1024
TILE, K_L1, K_L0 = 128, 256, 128  # a tile of c is TILE x TILE; the sum is cut twice
PITCH = TILE * 32  # bytes from one block of 16 columns to the next
STEPS = {"serial": (1, 1), "double-buffered": (2, 1), "many cores": (2, 16)}


def emit_tiles(core, tiles, depth, a, b, c) -> None:
    panel = TILE * K_L1 * 2
    l1 = core.queue("l1", 2 * panel, "mte2", "mte1", depth)
    l0a = core.queue("l0a", TILE * K_L0 * 2, "mte1", "cube", depth)
    l0b = core.queue("l0b", TILE * K_L0 * 2, "mte1", "cube", depth)
    l0c = core.queue("l0c", TILE * TILE * 4, "cube", "fixpipe", depth)
    for row, col in tiles:
        with l0c.write() as acc:
            for k in range(0, K, K_L1):
                with l1.write() as panels:
                    for dst, src in ((panels, a + row * K * 2), (panels + panel, b + col * K * 2)):
                        core.nd2nz(dst, src + k * 2, "float16", TILE, K_L1, K * 2, PITCH)
                with l1.read() as panels:
                    for step in range(0, K_L1, K_L0):
                        for queue, src in ((l0a, panels), (l0b, panels + panel)):
                            with queue.write() as dst:
                                core.load2d(
                                    dst, src + step // 16 * PITCH, "float16", TILE, K_L0, PITCH
                                )
                        with l0a.read() as x, l0b.read() as y:
                            core.mmad(
                                acc, x, y, "float16", TILE, TILE, K_L0, accumulate=k + step > 0
                            )
        with l0c.read() as acc:
            dst = c + (row * N + col) * 2
            core.fixpipe(dst, acc, "float16", TILE, TILE, src_stride=TILE * 4, dst_stride=N * 2)


def build(depth: int, cores: int) -> npusim.Program:
    builder = npusim.Builder("ascend910b2")
    a = builder.input("a", TensorSpec((M, K), "float16"))
    b = builder.input("b", TensorSpec((N, K), "float16"))
    c = builder.output("c", TensorSpec((M, N), "float16"))
    kernel = builder.kernel("MatMul", "cube")
    tiles = [(row, col) for row in range(0, M, TILE) for col in range(0, N, TILE)]
    for index in range(cores):
        emit_tiles(kernel.core(), tiles[index::cores], depth, a, b, c)
    return builder.build()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (rows, K)).astype("float16") for rows in (M, N))
    for name, (depth, cores) in STEPS.items():
        result = npusim.run(build(depth, cores), a, b)
        assert np.array_equal(result.outputs[0], a.astype("float32") @ b.T.astype("float32"))
        print(f"{name}: {result.time_us:.1f} us, bound by {result.kernels[0].bound}")
