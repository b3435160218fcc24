"""Skipping ahead in steady loops stays within 1% of timing every iteration."""

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.isa import stream
from npusim.machine import pipes
from npusim.ops.kernels.cube import skeleton
from npusim.traces.kernel import events
from tests import helpers as h
from tests.machine.test_shortcuts import some_program, summary


def halves(*shapes):
    return [TensorSpec(shape, "float16") for shape in shapes]


def backward(batch, channels, filters, size, kernel):
    images = (batch, filters, size, size), (batch, channels, size, size)
    return ops.ConvolutionBackward(padding=kernel // 2), halves(
        *images, (filters, channels, kernel, kernel)
    )


def large_program(seed):
    rng = np.random.default_rng(seed)
    batch, channels, filters = (h.pick(rng, [48, 64, 100, 128]) for _ in range(3))
    m, n, k = rng.integers(2000, 9000, 3).tolist()
    op, specs = [
        backward(batch, channels, filters, h.pick(rng, [35, 56]), h.pick(rng, [1, 3])),
        (ops.MatMul(), halves((m, k), (k, n))),
        (ops.Softmax(), halves((8 * m, n))),
        (ops.Transpose((1, 0)), halves((8 * m, n))),
        (ops.MaxPool(3, 2, 1), halves((2 * batch, channels, 56, 56))),
    ][seed % 5]
    return npusim.lower(op, *specs, chip=h.pick(rng, h.GENERATIONS))


def assert_close_to_exact(program):
    quick, exact = (npusim.run(program, exact=exact) for exact in (False, True))
    for ours, timed in zip(quick.kernels, exact.kernels, strict=True):
        assert ours.cycles == pytest.approx(timed.cycles, rel=0.01)
        assert ours.busy == pytest.approx(timed.busy, abs=0.03 * timed.cycles)
        assert (ours.bytes, ours.hbm_bytes) == (timed.bytes, timed.hbm_bytes)


@pytest.mark.parametrize("seed", range(20))
def test_a_large_kernel_is_within_one_percent(seed):
    assert_close_to_exact(large_program(seed))


@pytest.mark.parametrize(
    "chip, op, specs",
    [
        ("ascend950", ops.MaxPool(3, 2, 1), halves((256, 128, 56, 56))),  # they drift, then lock
        ("ascend950", *backward(128, 96, 64, 56, 3)),  # they drift apart, then meet again
        ("ascend910b2", *backward(64, 256, 128, 56, 1)),  # MTE2 is ahead until its queue is full
    ],
)
def test_cores_that_only_seem_steady_are_watched_for_longer(chip, op, specs):
    assert_close_to_exact(npusim.lower(op, *specs, chip=chip))


@pytest.mark.parametrize("seed", range(24))
def test_a_small_kernel_is_timed_whole(seed):
    program = some_program(seed)
    assert summary(npusim.run(program)) == summary(npusim.run(program, exact=True))


def transfers_timed(monkeypatch, batch, exact):
    flows, flow = [], pipes.Flow
    with monkeypatch.context() as patch:
        patch.setattr(pipes, "Flow", lambda *args: flows.append(args) or flow(*args))
        op, specs = backward(batch, 64, 72, 56, 3)
        npusim.run(op, *specs, exact=exact)
    return len(flows)


def test_a_larger_batch_plays_few_more_transfers_unless_it_is_exact(monkeypatch):
    small, large = (transfers_timed(monkeypatch, batch, False) for batch in (96, 3072))
    assert large < 4 * small  # for 32 times the work
    assert transfers_timed(monkeypatch, 3072, True) > 5 * large


def test_a_trace_ends_where_the_skipping_run_does():
    result = npusim.run(large_program(1))
    for kernel in result.kernels:
        ends = [core.end.max() for core in events(kernel).groups]
        assert max(ends) == kernel.cycles


@pytest.mark.parametrize("seed", range(10))
def test_loops_unroll_to_the_stream_that_is_emitted_one_iteration_at_a_time(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    batch, size = int(rng.integers(20, 40)), int(rng.integers(9, 20))
    op, specs = [
        backward(batch, 20, 24, size, h.pick(rng, [1, 3])),
        (ops.MatMul(), halves((3, 10 * batch, 40 * size), (40 * size, 50))),
        (ops.Softmax(), halves((40 * batch, 5 * size))),
        (ops.MaxPool(3, 2, 1), halves((batch, 20, size, size))),
        (ops.Transpose((2, 0, 1)), halves((batch, 8 * size, 50))),
    ][seed % 5]
    chip = h.tiny(h.pick(rng, h.GENERATIONS))
    codes = [kernel.code for kernel in npusim.lower(op, *specs, chip=chip).kernels]
    items = [code.items(core) for code in codes for core in (0, code.cores - 1)]
    assert any(isinstance(item, stream.Repeat) for own in items for item in own)

    for module in (stream, skeleton):
        monkeypatch.setattr(module, "LEAST_ITERATIONS", 10**9)
    plain = [code.items(core) for code in codes for core in (0, code.cores - 1)]
    assert not any(isinstance(item, stream.Repeat) for own in plain for item in own)
    assert [repr(stream.unrolled(own)) for own in items] == list(map(repr, plain))


def test_a_loop_over_bands_steps_through_a_spread_dy_by_whole_pixels():
    """A tile is 10 2/3 pixels of dy, and a band is three of them."""
    chip = npusim.load_chip("ascend950").replace({"cube.cores": 1, "l2.size": "12KiB"})
    op = ops.ConvolutionBackward(stride=(1, 3))
    arrays = h.conv_inputs(np.random.default_rng(0), op, (1, 64, 1, 2000), (16, 64, 1, 3))
    h.assert_gradients(op, arrays, chip=chip, tiling={"dx": {"m": 32, "n": 16, "resident": "b"}})


@pytest.mark.parametrize("seed", range(5))
def test_timing_a_loop_equals_timing_it_written_out(seed):
    program = large_program(seed)
    chip = program.chip.replace({"l2.size": "64GiB"})  # the reuse model samples a loop's turns
    looped, written_out = (
        npusim.run(own, chip=chip, exact=True) for own in (program, h.written_out(program))
    )
    assert summary(looped) == summary(written_out)


def test_a_core_does_not_skip_to_its_end_while_another_cannot_follow():
    sizes = {"l1.size": "64KiB", "l0a.size": "8KiB", "l0c.size": "16KiB", "l2.size": "256KiB"}
    chip = npusim.load_chip("ascend910b2").replace(sizes | {"hbm.bandwidth": "50GB/s"})
    assert_close_to_exact(npusim.lower(ops.MatMul(), *halves(*[(4096, 4096)] * 2), chip=chip))


@pytest.mark.parametrize("seed", range(12))
def test_a_long_run_of_mmads_is_timed_by_its_period(seed):
    rng = np.random.default_rng(seed)
    changes = {
        "l0a.size": h.pick(rng, ["4KiB", "8KiB"]),
        "l0b.size": h.pick(rng, ["512B", "8KiB"]),
        "scalar.issue_cycles": h.pick(rng, [1, 40]),
        "cube.macs_16bit": h.pick(rng, [512, 4096]),
    }
    chip = npusim.load_chip(h.pick(rng, h.GENERATIONS)).replace(changes)
    channels = h.pick(rng, [40, 128])
    x, w = halves((2, channels, 30, 30), (16, channels, 15, 15))
    program = npusim.lower(ops.Convolution(), x, w, chip=chip, tiling={"k": 16})
    (code,) = (kernel.code for kernel in program.kernels if kernel.name == "Conv2D")
    assert len(list(stream.written(code.sample(0)))) < len(list(stream.written(code.items(0)))) / 4
    assert_close_to_exact(program)


def test_a_convolution_with_huge_patches_is_timed_from_few_instructions():
    specs = halves((32, 768, 7, 7), (32, 3, 224, 224), (768, 3, 32, 32))
    kernels = npusim.lower(ops.ConvolutionBackward(stride=32), *specs).kernels
    code = max((kernel.code for kernel in kernels), key=lambda code: code.mmads)
    assert len(list(stream.written(code.sample(0)))) < code.mmads / 20
