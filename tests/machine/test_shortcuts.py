"""These speed-ups change no number and no cycle: each is compared with the plain way."""

import pickle
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.base import caches
from npusim.isa import dtypes, stream
from npusim.isa.instructions import cube
from npusim.isa.instructions.base import Recurring
from npusim.isa.tiles import Tiles
from npusim.machine import executor, prices
from npusim.machine.timing import keeping_runs
from npusim.ops.kernels.cube import skeleton, tiler
from npusim.traces.kernel import as_dict
from tests import helpers as h


def some_program(seed):
    rng = np.random.default_rng(seed)
    chip = h.pick(rng, [h.eager, h.tiny])(h.pick(rng, h.GENERATIONS))
    chip = chip.replace({"hbm.bandwidth": "100GB/s", "cube.cores": 7, "vector.cores": 9})
    arguments, x, w = h.random_conv(rng, chip)
    op, dtype = ops.ConvolutionBackward(**arguments), h.some_dtype(rng, chip)
    image = (3, 20, *rng.integers(5, 30, 2).tolist())
    pooled = (3, 20, (image[2] + 1) // 2, (image[3] + 1) // 2)
    op, *shapes = {
        0: (ops.MatMul(), (3, 70, 100), (100, 50)),
        1: (ops.MaxPool(3, 2, 1), image),
        2: (ops.MaxPoolGrad(3, 2, 1), pooled, image, pooled),
        3: (ops.Dilation(3, 1), image),
    }.get(seed % 12, (op, h.output_shape(op, x, w), x, w))
    return npusim.lower(op, *(TensorSpec(shape, dtype) for shape in shapes), chip=chip)


def uncached(program):
    caches.clear()
    return pickle.loads(pickle.dumps(program))


def summary(result):
    return [as_dict(kernel) for kernel in result.kernels]


@pytest.mark.parametrize("seed", range(72))
def test_timing_one_core_of_each_group_equals_timing_them_all(seed):
    program = some_program(seed)
    assert summary(npusim.run(h.written_out(program))) == summary(npusim.run(program))


def test_equivalent_cores_are_grouped():
    specs = [
        TensorSpec(s, "float16") for s in ((32, 256, 14, 14), (32, 256, 14, 14), (256, 256, 3, 3))
    ]
    for kernel in npusim.lower(ops.ConvolutionBackward(padding=1), *specs).kernels:
        assert len(kernel.code.groups) <= max(1, kernel.cores // 2)


def assert_distances(program):
    """The number of cores that can run the stream of another."""
    shared = 0
    for code in (kernel.code for kernel in program.kernels):
        for first, *others in code.groups:
            for core in others[:1] + others[1:][-2:]:
                if (offsets := code.plan.offsets(first, core)) is not None:
                    moved = stream.shifted(code.stream(first), offsets)
                    assert repr(moved) == repr(code.stream(core))
                    shared += 1
    return shared


def test_a_like_cores_stream_moved_by_their_distance_is_a_cores_own():
    assert sum(assert_distances(some_program(seed)) for seed in range(16)) > 50


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


@pytest.mark.parametrize("seed", range(4, 12))
def test_reused_inner_loops_equal_emitting_them_anew(seed, monkeypatch):
    program = some_program(seed)
    text = str(program)
    monkeypatch.setattr(skeleton, "_blocks", lambda *_: Forgetful())
    assert str(program) == text


@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize("size, kernel, stride", [(7, 3, 1), (14, 1, 1), (28, 3, 2), (56, 3, 1)])
def test_pruning_the_tile_search_loses_no_better_tiling(chip, size, kernel, stride, monkeypatch):
    x, w = TensorSpec((8, 128, size, size), "half"), TensorSpec((256, 128, kernel, kernel), "half")
    dy = TensorSpec((8, 256, size // stride, size // stride), "half")
    window = {"stride": stride, "padding": kernel // 2}

    def tilings():
        caches.clear()
        forward = npusim.lower(ops.Convolution(**window), x, w, chip=chip)
        backward = npusim.lower(ops.ConvolutionBackward(**window), dy, x, w, chip=chip)
        return [kernel.code.tiling for kernel in (*forward.kernels, *backward.kernels)]

    pruned = tilings()
    monkeypatch.setattr(tiler.Bound, "_spread", lambda *args: -np.inf)
    assert tilings() == pruned


def test_a_repeated_layer_is_timed_as_it_is_alone():
    op, specs = (
        ops.ConvolutionBackward(),
        [TensorSpec(s, "float16") for s in ((2, 8, 9, 9), (2, 4, 9, 9), (8, 4, 1, 1))],
    )
    twice = npusim.run(npusim.Network([("a", op, specs), ("b", op, specs)]))
    program = npusim.lower(op, *specs)

    assert [k.cycles for k in twice.kernels] == 2 * [
        k.cycles for k in npusim.run(uncached(program)).kernels
    ]


@pytest.mark.parametrize("seed", range(6))
def test_kept_streams_and_views_give_the_numbers_of_fresh_ones(seed, monkeypatch):
    program, rng = some_program(seed), np.random.default_rng(seed)
    for _ in range(2):  # the second run finds the first one's streams
        arrays = [h.normal(rng, spec.shape, spec.dtype) for spec in program.inputs]
        kept = npusim.run(program, *arrays).outputs
    monkeypatch.setattr(Recurring, "execute", lambda self, memories: self.prepare(memories)())
    fresh = npusim.run(replace(program, lowered=False), *arrays).outputs
    assert [a.tobytes() for a in kept] == [a.tobytes() for a in fresh]


@pytest.mark.parametrize("seed", range(8))
def test_pricing_each_shape_once_equals_pricing_every_instruction(seed, monkeypatch):
    program = some_program(seed)
    shared = summary(npusim.run(program))
    monkeypatch.setattr(prices, "shape_of", lambda mnemonic: lambda instruction: instruction)
    assert summary(npusim.run(uncached(program))) == shared


def test_the_timing_cache_tells_chips_and_l2_states_apart():
    program = npusim.lower(ops.Cast("float16"), TensorSpec((2**22,), "float32"))
    slow = program.chip.replace({"hbm.bandwidth": "100GB/s"})
    assert (
        npusim.run(program, l2="warm").cycles
        < npusim.run(program).cycles
        < npusim.run(program, chip=slow).cycles
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "hifloat8"])
def test_widening_equals_astype_for_every_bit_pattern(name):
    bits = np.arange(256 ** dtypes.SIZES[name], dtype=f"u{dtypes.SIZES[name]}")
    with np.errstate(invalid="ignore"):
        expected = bits.view(dtypes.numpy_dtype(name)).astype(np.float32)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(dtypes.widen(bits, name), expected)
        np.testing.assert_array_equal(
            dtypes.widen(np.tile(bits[finite], 9), name), np.tile(expected[finite], 9)
        )


def test_narrowing_to_float16_equals_astype_at_every_value_and_between_them():
    values = np.arange(0x7C00, dtype="u2").view("f2").astype("f4")
    middles = (values[:-1] + values[1:]) / 2
    near = (np.nextafter(middles, np.float32(side)) for side in (0, np.inf))
    finite = np.concatenate([values, middles, *near, np.float32([1e-45, 1e-30, 65519.99])])
    for last in (0, 65520, np.inf, np.nan):
        given = np.concatenate([finite, -finite, np.float32([last])])
        with np.errstate(over="ignore"):
            assert dtypes.narrow(given, "float16", False).tobytes() == given.astype("f2").tobytes()


@pytest.mark.parametrize("seed", range(4, 12))
def test_tiles_kept_as_matrices_give_the_numbers_of_their_bytes(seed, monkeypatch):
    program, rng = some_program(seed), np.random.default_rng(seed)
    arrays = [h.normal(rng, spec.shape, spec.dtype) for spec in program.inputs]
    kept, put = npusim.run(program, *arrays).outputs, Tiles.put
    monkeypatch.setattr(Tiles, "put", lambda self, *args: (put(self, *args), self.settle()))
    settled = npusim.run(program, *arrays).outputs
    assert [a.tobytes() for a in kept] == [a.tobytes() for a in settled]


@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize(
    "op, shapes",
    [
        (ops.MatMul(), [(70, 100), (100, 50), (50,)]),
        (ops.MatMul(), [(1, 300), (300, 33)]),
        (ops.ConvolutionBackward(stride=3), [(2, 40, 3, 3), (2, 20, 9, 9), (40, 20, 2, 2)]),
    ],
)
def test_wide_operands_give_the_numbers_of_halves(chip, op, shapes, monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [h.normal(rng, shape) for shape in shapes]
    arrays[1].flat[:4] = np.inf, np.nan, -0.0, 1e-7
    outputs, widened = [], Mock(wraps=executor.widened)
    monkeypatch.setattr(executor, "widened", widened)
    for uses in (np.inf, 0):
        assert not widened.called
        monkeypatch.setattr(executor, "_LEAST_USES", uses)
        outputs.append([a.tobytes() for a in npusim.run(op, *arrays, chip=chip).outputs])
    assert widened.called and outputs[0] == outputs[1]


@pytest.mark.parametrize("m, n, k", [(25, 48, 64), (26, 48, 64), (49, 64, 256), (34, 48, 464)])
def test_a_turned_tile_sums_in_the_order_of_one_in_rows(m, n, k, monkeypatch):
    rng, tiling = np.random.default_rng(0), {"m": 64, "n": n, "k": k}
    a, b = h.normal(rng, (m, k), "float32"), h.normal(rng, (k, n), "float32")
    chip = npusim.load_chip("ascend910b2").replace({"l0a.size": "256KiB", "l0b.size": "256KiB"})
    (transposed,) = npusim.run(ops.MatMul(), a, b, chip=chip, tiling=tiling).outputs
    monkeypatch.setattr(cube, "_order_follows_layout", lambda *sides: True)
    (in_rows,) = npusim.run(ops.MatMul(), a, b, chip=chip, tiling=tiling).outputs
    assert transposed.tobytes() == in_rows.tobytes()


@pytest.mark.parametrize("seed", range(12))
def test_a_timing_only_run_has_the_cycles_of_a_run_with_numbers(seed):
    program = some_program(seed)
    arrays = [np.ones(spec.shape, dtypes.numpy_dtype(spec.dtype)) for spec in program.inputs]
    timed, computed = npusim.run(program), npusim.run(program, *arrays)
    assert timed.outputs is None and computed.outputs is not None
    assert summary(timed) == summary(computed)


def test_a_kept_run_gives_the_trace_of_one_that_is_timed_again(tmp_path):
    specs = [npusim.TensorSpec(s, "float16") for s in ((8, 64, 28, 28), (8, 3, 56, 56))]
    weights = npusim.TensorSpec((64, 3, 7, 7), "float16")
    op = npusim.ops.ConvolutionBackward(stride=2, padding=3)
    caches.clear()
    with keeping_runs():
        npusim.run(op, *specs, weights).save_trace(tmp_path / "kept.json")
    caches.clear()
    npusim.run(op, *specs, weights).save_trace(tmp_path / "again.json")
    assert (tmp_path / "kept.json").read_text() == (tmp_path / "again.json").read_text()
