"""`core.grid` and `core.loop`, their samples, and the rolling of `share` and `steps`."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.isa.stream import Repeat
from npusim.ops import TileOp
from npusim.ops.kernels.tiles import compiling
from npusim.ops.kernels.tiles.tracing import TileCore
from tests import helpers as h


@dataclass(frozen=True)
class Decay(TileOp):
    """y[n, t] = 0.9 y[n, t - 1] + x[n, t]"""

    symbolic: bool = True

    def kernel(self, core, x, y):
        rows = core.grid(x.shape[0]) if self.symbolic else (r.start for r in core.share(x.shape[0]))
        for n in rows:
            state = 0.0
            for t in core.loop(x.shape[1]) if self.symbolic else core.steps(x.shape[1], 1):
                state = state * 0.9 + core.load(x[n, t])
                core.store(y[n, t], state)


class LowerTriangle(TileOp):
    """Row block b of y is the product of x's first b + 1 blocks of columns with w's rows."""

    inputs = ("x", "w")

    def infer(self, x, w):
        return [TensorSpec((x.shape[0], w.shape[1]), "float32")]

    def kernel(self, core, x, w, y):
        for block in core.grid(-(-x.shape[0] // 16)):
            rows, total = slice(block * 16, block * 16 + 16), None
            for at in core.loop(block + 1):
                part = slice(at * 16, at * 16 + 16)
                total = core.matmul(core.load(x[rows, part]), core.load(w[part]), total)
            core.store(y[rows], total * 2)


def few_cores(chip, cores=2):
    chip = npusim.load_chip(chip)
    return chip.replace({"cube.cores": cores, "vector.cores": cores * (2 - chip.has("coupled"))})


@pytest.mark.parametrize("symbolic", [True, False])
def test_a_loop_carries_its_tiles(symbolic):
    x = np.random.default_rng(0).standard_normal((3, 150, 40), np.float32)
    expected = x.copy()
    for t in range(1, 150):
        expected[:, t] += 0.9 * expected[:, t - 1]
    result = npusim.run(Decay(symbolic), x, chip=few_cores("ascend910b2", 1), check=True)
    np.testing.assert_allclose(result.outputs[0], expected, atol=1e-5)


def test_a_long_loop_is_traced_a_few_times_only(monkeypatch):
    calls, load = [], TileCore.load
    monkeypatch.setattr(TileCore, "load", lambda *given: calls.append(1) or load(*given))

    class Counting(TileOp):
        def infer(self, x):
            return [TensorSpec(x.shape[1:], x.dtype)]

        def kernel(self, core, x, y):
            for _ in core.grid(1):
                state = 0.0
                for t in core.loop(x.shape[0]):
                    state = state * 0.9 + core.load(x[t])
                core.store(y, state)

    (kernel,) = npusim.run(Counting(), TensorSpec((1_000_000, 64), "float32")).kernels
    assert len(calls) < 100 and kernel.bytes["gm>ub"] == 256_000_000


def test_concrete_ranges_are_rolled_after_tracing():
    program = npusim.lower(Decay(False), TensorSpec((1, 400, 64), "float32"))
    items = program.kernels[0].code.items(0)
    assert any(isinstance(item, Repeat) for item in items) and len(items) < 400
    assert npusim.run(program, exact=True).cycles == npusim.run(h.written_out(program)).cycles


@pytest.mark.parametrize("chip", h.GENERATIONS)
def test_a_trip_count_follows_the_grids_index(chip):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, shape).astype("float16") for shape in ((410, 416), (416, 32)))
    seen = np.arange(416) // 16 <= np.arange(410)[:, None] // 16
    program = npusim.lower(
        LowerTriangle(), *(TensorSpec(a.shape, a.dtype) for a in (x, w)), chip=few_cores(chip)
    )
    result, exact = npusim.run(program, x, w, check=True), npusim.run(program, exact=True)
    np.testing.assert_array_equal(result.outputs[0], 2 * (x * seen).astype("float32") @ w)
    assert program.kernels[0].code.plan.is_sampled
    assert result.kernels[0].bytes == exact.kernels[0].bytes
    assert result.kernels[0].macs == seen.sum() * 32
    assert result.cycles == pytest.approx(exact.cycles, rel=0.01)


def misuse(body):
    class Wrong(TileOp):
        def kernel(self, core, x, y):
            body(core, x, y)

    npusim.lower(Wrong(), TensorSpec((200, 64), "float32"))


def branches(core, x, y):
    for _ in core.grid(1):
        for t in core.loop(200):
            core.store(y[t], core.load(x[t]) if t % 2 else 0.0)


def overruns(core, x, y):
    for _ in core.grid(1):
        for t in core.loop(13):
            core.store(y[t * 16 : t * 16 + 16], 0.0)


def misses_a_row(core, x, y):
    for n in core.grid(2):
        for t in core.loop(100 - n):
            core.store(y[n * 100 + t], 0.0)


@pytest.mark.parametrize(
    "body, words",
    [
        (branches, "test_tile_loops.py, line .*use core.steps"),
        (overruns, "goes from 0 to 208, but its axis has 200"),
        (misses_a_row, r"no store reaches element \[199, 0\]"),
    ],
)
def test_a_mistake_is_named(body, words):
    with pytest.raises(npusim.Error, match=words):
        misuse(body)


def what_if(rng, seed):
    changes = {
        "hbm.bandwidth": h.pick(rng, [30e9, 100e9, 1600e9]),
        "l2.size": h.pick(rng, ["256KiB", "4MiB", "192MiB"]),
        "l2.read_bandwidth": h.pick(rng, [300e9, 5000e9]),
        "gm_to_ub.rate": h.pick(rng, [32, 128]),
    }
    return few_cores(h.GENERATIONS[seed % 3], h.pick(rng, [2, 3, 4])).replace(changes)


def assert_within_a_percent(workload, **options):
    fast, exact = (npusim.run(workload, exact=exact, **options) for exact in (False, True))
    for ours, theirs in zip(fast.kernels, exact.kernels, strict=True):
        assert (ours.bytes, ours.macs) == (theirs.bytes, theirs.macs)
        assert ours._activity == pytest.approx(theirs._activity, rel=1e-3)  # but for clearing UB
        assert ours.cycles == pytest.approx(theirs.cycles, rel=0.01)
    return fast


@pytest.mark.parametrize("seed", range(12))
def test_a_sample_of_attention_is_within_a_percent_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    shape = (2, h.pick(rng, [2, 3]), h.pick(rng, [1000, 1280]), 32)
    x, stats = TensorSpec(shape, "float16"), TensorSpec((2, *shape[:3]), "float32")
    causal = seed % 4 != 3
    op, *specs = (
        (ops.Attention(causal), x, x, x)
        if seed % 2
        else (ops.AttentionGrad(causal), *[x] * 5, stats)
    )
    program = npusim.lower(op, *specs, chip=what_if(rng, seed), tiling={"rows": 128, "cols": 64})
    assert program.kernels[-1].code.plan.is_sampled
    assert_within_a_percent(program)


@pytest.mark.parametrize("seed", range(12))
def test_skipping_in_a_fused_kernel_is_within_a_percent(seed):
    import torch

    rng = np.random.default_rng(seed)
    layer = torch.nn.Sequential(
        torch.nn.Linear(h.pick(rng, [64, 512]), 512), torch.nn.GELU()
    ).half()
    x = torch.empty(h.pick(rng, [40_000, 65_536]), layer[0].in_features).half()
    network = npusim.pytorch.capture(layer, x, backward=False, fuse=True)
    (*_, kernel) = assert_within_a_percent(network, chip=what_if(rng, seed)).kernels
    assert kernel.name.startswith("FusionOp_MatMul") or kernel.name == "Gelu"


@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize(
    "op, shapes",
    [
        (
            ops.ConvolutionBackward(stride=2, padding=1),
            [(2, 24, 5, 5), (2, 20, 9, 9), (24, 20, 3, 3)],
        ),
        (ops.Convolution(groups=2), [(2, 20, 9, 9), (24, 10, 3, 3), (24,)]),
        (ops.MatMul(), [(3, 70, 100), (100, 50)]),
        (ops.MaxPool(3, 2, 1), [(2, 20, 9, 9)]),
        (ops.Softmax(), [(4, 70_000)]),
        (ops.Concat(1), [(9, 30), (9, 7)]),
        (ops.Attention(causal=True), [(1, 2, 300, 32)] * 3),
        (Decay(), [(2, 200, 32)]),
    ],
)
def test_a_program_is_data(op, shapes, chip):
    specs = [TensorSpec(shape, "float16") for shape in shapes]
    program = npusim.lower(op, *specs, chip=chip)
    npusim.base.caches.clear()
    again, copy = npusim.lower(op, *specs, chip=chip), pickle.loads(pickle.dumps(program))
    assert program == again == copy and hash(program) == hash(again) == hash(copy)
    assert repr(program.kernels[-1].code) == repr(copy.kernels[-1].code)
    assert str(copy) == str(program)
    assert program != npusim.lower(
        op, *specs, chip=npusim.load_chip(chip).replace({"ub.size": "64KiB"})
    )


def test_the_stores_of_a_long_loop_are_checked_as_one(monkeypatch):
    checked = []
    monkeypatch.setattr(compiling, "require_covered", lambda _, stores, __: checked.extend(stores))
    npusim.lower(Decay(), TensorSpec((3, 5000, 64), "float32"))
    assert {store.target.shape for store in checked} == {(1, 5000, 64)}


def test_a_loop_may_store_backwards_or_interleaved_but_not_twice():
    def halves(first, step):
        def body(core, x, y):
            for t in core.loop(100):
                core.store(y[199 - t * step], 0.0)
                core.store(y[first + t * step], 0.0)

        return misuse(body)

    halves(0, 1)
    halves(0, 2)
    for first, step in ((1, 1), (1, 2), (0, 0)):
        with pytest.raises(npusim.Error, match="stored twice"):
            halves(first, step)


def enumerated(core):
    return enumerate(core.loop(120))


def zipped(core):
    return zip([0] * 60 + [99] * 60, core.loop(120), strict=False)


def counted(core):
    seen = {"count": 0}
    for t in core.loop(120):
        seen["count"] += 1
        yield seen["count"], t


def collected(core):
    return enumerate([t for t in core.loop(120)])  # noqa: C416


@pytest.mark.parametrize("iterations", [enumerated, zipped, counted, collected])
def test_a_loop_that_python_counts_is_timed_whole(iterations):
    class Counting(TileOp):
        def kernel(self, core, x, y):
            for number, t in iterations(core):
                tile = core.load(x[t])
                core.store(y[t], ops.maths.tanh(tile) if number >= 60 else tile)

    x = TensorSpec((120, 256), "float32")
    assert not npusim.lower(Counting(), x).kernels[0].code.plan.is_sampled
    exact = npusim.run(Counting(), x, exact=True)
    assert npusim.run(Counting(), x).cycles == pytest.approx(exact.cycles, rel=0.01)


def test_attention_whose_first_iteration_differs_is_still_sampled():
    specs = [TensorSpec((1, 8, 4096, 64), "float16")] * 3
    assert npusim.lower(ops.Attention(causal=True), *specs).kernels[-1].code.plan.is_sampled
