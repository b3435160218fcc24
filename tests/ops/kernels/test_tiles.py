"""The tile language: its numbers against PyTorch, its errors, and its ops among ours."""

import inspect
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from examples.layer_norm_backward import LayerNormBackward
from examples.linear_gelu import LinearGelu
from examples.softmax import Softmax
from npusim import TensorSpec, ops
from npusim.ops import maths
from npusim.ops.operators import norms
from tests.helpers import GENERATIONS, double, eager, integers, names, normal, pick, run


def half(*shape):
    return TensorSpec(shape, "float16")


def tile_op(kernel, inputs=("x",), outputs=None):
    """An op from a function. `outputs` has the spec of each."""
    body = {"kernel": lambda _, *given: kernel(*given), "inputs": inputs}
    if outputs:
        body |= {"outputs": tuple(outputs), "infer": lambda *_: list(outputs.values())}
    return type("Mine", (ops.TileOp,), body)()


def strictly(op, *arrays, chip, **tiling):
    outputs, result = run(op, *arrays, chip=eager(chip), tiling=tiling or None)
    assert len(result.kernels) == 1
    return [output.astype("f8") for output in outputs]


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("rows, cols", [(37, 131), (1, 1), (9, 1030)])
def test_the_examples_equal_pytorch(chip, rows, cols):
    rng = np.random.default_rng(0)
    x, dy, weight = (normal(rng, shape) for shape in ((rows, cols), (rows, cols), (cols,)))
    np.testing.assert_allclose(
        strictly(Softmax(), x, chip=chip, step=4)[0], double(x).softmax(1), 2e-3, 1e-6
    )

    w, bias = normal(rng, (70, cols)) / np.float16(8), normal(rng, (70,))
    expected = F.gelu(F.linear(*map(double, (x, w, bias))))
    np.testing.assert_allclose(
        strictly(LinearGelu(), x, w, bias, chip=chip)[0], expected, 3e-3, 3e-3
    )

    leaves = [double(a).requires_grad_() for a in (x, weight, weight)]
    y, mean, rstd = torch.native_layer_norm(leaves[0], (cols,), *leaves[1:], 1e-5)
    stats = [s.detach().numpy().astype("f4") for s in (mean, rstd)]
    found = strictly(LayerNormBackward(), dy, x, *stats, weight, chip=chip, step=4)
    for ours, theirs in zip(found, torch.autograd.grad(y, leaves, double(dy)), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-3)


@pytest.mark.parametrize("chip", GENERATIONS)
def test_the_examples_are_within_a_quarter_of_our_own_ops(chip):
    x, w, bias, stat = (
        half(2050, 1000),
        half(1500, 1000),
        half(1500),
        TensorSpec((2050, 1), "float32"),
    )

    def time(op, *specs, l2="cold"):
        return npusim.run(op, *specs, chip=chip, l2=l2).time_us

    assert time(Softmax(), x) < 1.25 * time(ops.Softmax(), x)
    ours = time(ops.MatMul(transpose_b=True), x, w, bias) + time(
        ops.Gelu(), half(2050, 1500), l2="warm"
    )
    assert time(LinearGelu(), x, w, bias) < 1.25 * ours
    ours = time(norms.LayerNormXBackprop(1), x, x, stat, stat, half(1000))
    ours += time(norms.LayerNormBetaGammaBackprop(1), x, x, stat, stat, l2="warm")
    assert time(LayerNormBackward(), x, x, stat, stat, half(1000)) < 1.25 * ours


def random_maths(rng, tiles):
    """Whole numbers stay whole and small, so that any order of work gives the same."""
    for _ in range(rng.integers(2, 7)):
        a, b = pick(rng, tiles), pick(rng, tiles)
        lib, axis = np if isinstance(a, np.ndarray) else maths, int(rng.integers(2))
        keep = {"keepdims": True} if lib is np else {}
        tiles.append(
            pick(
                rng,
                [
                    lambda a=a, b=b: a - b,
                    lambda a=a, b=b, lib=lib: lib.minimum(a, b) * 2,
                    lambda a=a, b=b, lib=lib: lib.where(a > b, a, 1.0),
                    lambda a=a, axis=axis, keep=keep: a.max(axis=axis, **keep),
                    lambda a=a, axis=axis, keep=keep: a.sum(axis=axis, **keep),
                    lambda a=a: 3 - abs(a),
                ],
            )()
        )
    return tiles[-1] + tiles[0] + tiles[-2]


@pytest.mark.parametrize("seed", range(36))
def test_random_kernels_equal_numpy(seed):
    """Products either way round, fed by maths and feeding it, on ragged tiles."""
    rng = np.random.default_rng(seed)
    m, n, k = (int(pick(rng, [1, 2, 17, 40, 75])) for _ in "mnk")
    steps, turn = (
        [int(pick(rng, [1, 16, 33] if size < 20 else [16, 33])) for size in (m, n, k)],
        seed // 3 % 2,
    )
    a, b = integers(rng, (k, m) if turn else (m, k)), integers(rng, (k, n))
    row, column = (
        integers(rng, (n,), "float32"),
        integers(rng, (m, 2), pick(rng, ["float16", "int32"])),
    )

    def kernel(core, a, b, row, column, y, total):
        for rows, cols in core.share((m, n), steps[:2]):
            product = None
            for part in core.steps(k, steps[2]):
                left = core.load(a[part, rows] if turn else a[rows, part])
                left = (left + 1).to("float16") if seed % 4 < 2 else left
                product = core.matmul(left, core.load(b[part, cols]), product, transpose_a=turn)
            tiles = [product, core.load(row[cols]), core.load(column[rows, 1:]).to("float32")]
            core.store(y[rows, cols], random_maths(np.random.default_rng(seed), tiles))
            core.store(total[rows], product.sum(axis=1), add=True)

    outputs = {"y": TensorSpec((m, n), "float32"), "total": half(m)}
    op = tile_op(kernel, ("a", "b", "row", "column"), outputs)
    y, total = strictly(op, a, b, row, column, chip=GENERATIONS[seed % 3], cores=2)
    product = ((a.T if turn else a).astype("f8") + (seed % 4 < 2)) @ b
    np.testing.assert_array_equal(total, product.sum(1).astype("f2"))
    for i, j in np.ndindex(-(-m // steps[0]), -(-n // steps[1])):
        rows, cols = (
            slice(at * step, at * step + step) for at, step in zip((i, j), steps, strict=False)
        )
        tiles = [product[rows, cols], row[None, cols], column[rows, 1:].astype("f8")]
        np.testing.assert_allclose(
            y[rows, cols], random_maths(np.random.default_rng(seed), tiles), 1e-6
        )


@pytest.mark.parametrize("chip", GENERATIONS)
def test_a_recurrence_through_both_units_and_many_products_in_flight(chip):
    def kernel(core, x, y):
        state = weight = core.load(x)
        products = [core.matmul(weight, weight) for _ in range(20)]
        for _ in core.steps(12, 1):
            state = maths.clamp(core.matmul(state, weight), -1.0, 1.0).to("float16")
        core.store(y, sum(products, state))

    x = state = integers(np.random.default_rng(0), (16, 16), most=1)
    for _ in range(12):
        state = np.clip(state @ x, -1, 1)
    np.testing.assert_array_equal(strictly(tile_op(kernel), x, chip=chip)[0], state + 20 * (x @ x))


def test_the_cube_and_the_vector_cores_work_at_the_same_time():
    specs = half(2048, 512), half(512, 512), half(512)
    (kernel,) = npusim.run(LinearGelu(), *specs, tiling={"cores": 1}).kernels
    assert kernel.unit == "mix"
    assert kernel.cycles < 0.75 * (kernel.busy["mte2"] + kernel.busy["vector"])


def wrong_shape(core, x, y):
    core.store(y[0:8], core.load(x[0:8]) + core.load(x[0:4]))  # here


def spills(core, x, y):
    core.store(y[0:4], core.load(x[0:8]))  # here


def mixed_types(core, x, y):
    tile = core.load(x[0:64])
    core.store(y[0:64], core.matmul(tile * 2, tile))  # here


def inner_sizes(core, x, y):
    core.store(y[0:8], core.matmul(core.load(x[0:8]), core.load(x[0:8])))  # here


def still_in_gm(core, x, y):
    core.store(y, maths.exp(x[0:8]))  # here


def added_in_gm(core, x, y):
    core.store(y, core.load(x[0:8]) + x[0:8])  # here


def writes_an_input(core, x, y):
    core.store(x[0:8], core.load(x[0:8]))  # here


def reads_an_output(core, x, y):
    core.store(y[0:8], core.load(y[0:8]))  # here


def too_large(core, x, y):
    tile = core.load(x)  # here
    core.store(y, tile + 1)


def too_large_a_product(core, x, y):
    product = core.matmul(core.load(x[0:1024]), core.load(x[0:64]))  # here
    core.store(y[0:1024], product)


def past_the_end(core, x, y):
    core.load(x[5000:5008])  # here


def stored_twice(core, x, y):
    for rows in core.share(4096, 64):
        core.store(y[0:64], core.load(x[rows]))  # here


def leaves_a_gap(core, x, y):
    for rows in core.share(4000, 64):
        core.store(y[rows], core.load(x[rows]))  # here


def branches(core, x, y):
    if core.load(x[0:8]).max() > 0:  # here
        pass


def reshaped(core, x, y):
    for rows in core.share(4096, 64):
        core.store(y[rows], core.load(x[rows]).reshape((32, 128)).reshape((64, 64)))  # here


@pytest.mark.parametrize(
    "kernel, words",
    [
        (wrong_shape, "(8, 64) and (4, 64) do not broadcast"),
        (spills, "the tile has shape (8, 64), but <y[0:4, 0:64] in GM> has (4, 64)"),
        (mixed_types, "a is float32 and b is float16"),
        (inner_sizes, "gives 64 columns and b (8, 64) gives 8 rows"),
        (still_in_gm, "in GM> is not a tile"),
        (added_in_gm, "<x[0:8, 0:64] in GM>"),
        (writes_an_input, "read-only"),
        (reads_an_output, "cannot be loaded"),
        (too_large, "524,288 bytes of ub, but ascend910b2 has 196,608"),
        (too_large_a_product, "262,144 bytes of l0c"),
        (past_the_end, "leaves nothing"),
        (stored_twice, "stored twice"),
        (leaves_a_gap, "no store reaches element [4000, 0] of y"),
        (branches, "use where"),
        (reshaped, "only a tensor in GM"),
    ],
)
def test_a_mistake_is_an_error_at_the_users_line(kernel, words):
    lines, first = inspect.getsourcelines(kernel)
    number = first + next(at for at, line in enumerate(lines) if "# here" in line)
    with pytest.raises(npusim.Error) as caught:
        npusim.run(tile_op(kernel), half(4096, 64))
    assert str(caught.value).startswith(f"test_tiles.py, line {number}: ")
    assert words in str(caught.value)


def test_sizes_can_be_given_reported_and_tuned():
    x = half(700, 500)
    default, tuned = (npusim.run(Softmax(), x, tiling=t).kernels[0] for t in (None, "tuned"))
    assert tuned.cycles <= default.cycles
    assert npusim.run(Softmax(), x, tiling=default.tiling).cycles == default.cycles
    given = npusim.run(Softmax(), x, tiling={"step": 3, "cores": 5}).kernels[0]
    assert given.tiling == {"step": 3, "cores": 5} and given.cores == 5
    with pytest.raises(npusim.Error, match="step, cores"):
        npusim.run(Softmax(), x, tiling={"rows": 3})


@torch.library.custom_op("npusim_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
    return x * by


scaled.register_fake(lambda x, by: torch.empty_like(x))
scaled.register_autograd(
    lambda ctx, dy: (scaled(dy, ctx.by), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]),
)


@dataclass(frozen=True)
class Scaled(ops.TileOp):
    by: float

    def kernel(self, core, x, y):
        for rows in core.share(x.shape[0], 4):
            core.store(y[rows], core.load(x[rows]) * self.by)


def test_a_bound_op_is_captured_forward_and_backward_and_saved(tmp_path):
    x = torch.randn(6, 10, requires_grad=True)

    def captured():
        return npusim.pytorch.capture(lambda x: scaled(x, 3.0).square(), x)

    assert captured().skipped == {"npusim_tests.scaled": 2}
    npusim.pytorch.bind(scaled, Scaled)
    captured().save(tmp_path / "step.json")
    result = npusim.run(npusim.load_network(tmp_path / "step.json"), {"input0": x})
    assert [k.phase for k in result.kernels if k.name == "Scaled"] == ["forward", "backward"]
    np.testing.assert_allclose(result.outputs[1], 18 * x.detach(), 1e-6)
    npusim.pytorch.bind("npusim_tests::scaled", Scaled(3.0))
    with pytest.raises(npusim.Error, match="also takes by"):
        captured()
    npusim.pytorch.bind(torch.ops.npusim_tests.scaled, None)
    assert captured().skipped


def test_it_stands_in_for_ours_in_a_network_and_a_sweep():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(8, 20), torch.nn.Softmax(-1)),
        torch.randn(3, 5, 8),
    )
    ours = npusim.pytorch.capture(model, x, loss=lambda y: y.square().sum())
    theirs = ours.replace({ops.Softmax: lambda op: Softmax()})
    results = [npusim.run(net, {**model.state_dict(), "input0": x}) for net in (ours, theirs)]
    assert names(results[0]) == names(results[1])
    assert [k.layer for k in results[1].kernels if "step" in k.tiling] == ["1"]
    for a, b in zip(*(result.outputs for result in results), strict=True):
        np.testing.assert_allclose(a, b, 1e-5, 1e-7)
    rows = npusim.sweep(theirs, {"vector.cores": [48]}, workers=1).rows
    assert rows[0]["cycles"] == results[1].cycles
    with pytest.raises(npusim.Error, match="gives float32 .3, 5, 1. as output 0"):
        ours.replace({"Softmax": ops.ReduceSum((2,), keepdims=True)})
    with pytest.raises(npusim.Error, match="Gelu"):
        ours.replace({ops.Gelu: Softmax()})


@pytest.mark.parametrize(
    "body, message",
    [
        ({"optional": ("x",)}, "names the input x twice"),
        ({"outputs": "out"}, "outputs of Mine is 'out', but must be a tuple"),
        ({"kernel": lambda core, x, y: None}, r"must take \(self, core, x, y\)"),
        ({"tunable": {"step": (1,)}}, r"must take \(self, core, x, y, step\)"),
        ({"kernel": lambda _, core, x, y: core.load(x).to("half-ish")}, r"line \d+: .*'half-ish'"),
    ],
)
def test_a_wrong_declaration_says_what_is_wanted(body, message):
    copy = {"kernel": lambda _, core, x, y: core.store(y, core.load(x))}
    with pytest.raises(npusim.Error, match=message):
        npusim.lower(type("Mine", (ops.TileOp,), copy | body)(), half(4, 16))


def test_an_op_of_the_running_script_loads_again(tmp_path):
    op = type("Scripted", (Softmax,), {"__module__": "__main__"})()
    npusim.Network([("own", op, [half(4, 16)])]).save(tmp_path / "own.json")
    assert names(npusim.run(npusim.load_network(tmp_path / "own.json"))) == ["Scripted"]
