"""Small programs whose cycles are worked out by hand."""

import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.network import network_of

# One cycle is a nanosecond, so GB/s are bytes per cycle.
ROUND = npusim.load_chip("ascend910b2").replace(
    {
        "clock_mhz": 1000,
        "launch.base_ns": 0,
        "launch.cube_core_ns": 0,
        "launch.vector_core_ns": 0,
        "scalar.issue_cycles": 0,
        "scalar.setup_cycles": 0,
        "launch.cold_core_ns": 0,
        "vector.dependent_cycles": 0,
        "hbm.latency_ns": 0,
        "gm_to_ub.startup": 100,
        "gm_to_ub.rate": 64,
        "ub_to_gm.startup": 50,
        "ub_to_gm.rate": 64,
        "hbm.bandwidth": "1000TB/s",
        "hbm.mixed_efficiency": 1,
    }
)
TILE = 32768  # loads in 100 + 512 cycles, stores in 50 + 512, and vcopy takes 128


def timed(emit, changes=None, cores=1, unit="vector", chip=ROUND, l2="cold"):
    builder, spec = npusim.Builder(chip.replace(changes or {})), TensorSpec((2**22,), "float16")
    x, y, kernel = builder.input("x", spec), builder.output("y", spec), builder.kernel("k", unit)
    for index in range(cores):
        emit(kernel.core(), x + index * 2**18, y + index * 2**18)
    return npusim.run(builder.build(), check=False, l2=l2).kernels[0]


def load(core, x, y):
    core.copy(core.alloc("ub", TILE), x, TILE)


def pipeline(depth):
    def emit(core, x, y):
        loads, stores = (
            core.queue("ub", TILE, *pipes, depth)
            for pipes in (("mte2", "vector"), ("vector", "mte3"))
        )
        for offset in range(0, 3 * TILE, TILE):
            with loads.write() as ub:
                core.copy(ub, x + offset, TILE)
            with loads.read() as source, stores.write() as target:
                core.vcopy(target, source, TILE // 32)
            with stores.read() as ub:
                core.copy(y + offset, ub, TILE)

    return emit


def test_a_transfer_is_start_up_plus_bytes_over_rate():
    assert timed(load).cycles == 612


def test_one_pipe_runs_in_order_and_two_run_side_by_side():
    assert timed(lambda *a: (load(*a), load(*a))).cycles == 2 * 612
    assert (
        timed(
            lambda core, x, y: (load(core, x, y), core.copy(y, core.alloc("ub", TILE), TILE))
        ).cycles
        == 612
    )


def test_a_barrier_waits_for_every_pipe():
    kernel = timed(
        lambda core, x, y: (
            load(core, x, y),
            core.barrier(),
            core.copy(y, core.alloc("ub", TILE), TILE),
        )
    )
    assert kernel.cycles == 612 + 562


def test_double_buffering_hides_all_but_the_loads():
    kernel = timed(pipeline(2))
    assert kernel.cycles == 3 * 612 + 128 + 562
    assert (kernel.busy["mte2"], kernel.busy["vector"], kernel.busy["mte3"]) == (1836, 384, 1686)
    assert kernel.waiting["vector"] == {"mte2": 3 * 612 - 2 * 128}
    assert kernel.bytes == {"gm>ub": 3 * TILE, "ub>gm": 3 * TILE} and kernel.peak_buffers == {
        "ub": 4 * TILE
    }
    assert timed(pipeline(1)).cycles == 3 * (612 + 128) + 562


@pytest.mark.parametrize("cores, cycles", [(1, 612), (2, 612), (4, 1024), (8, 2048)])
def test_cores_share_the_hbm(cores, cycles):
    assert timed(load, {"hbm.bandwidth": "128GB/s"}, cores).cycles == cycles


def test_warm_inputs_share_l2_instead():
    kernel = timed(load, {"hbm.bandwidth": "1GB/s", "l2.read_bandwidth": "256GB/s"}, 8, l2="warm")
    assert (kernel.cycles, kernel.hbm_bytes, kernel.l2_hit_rate) == (1024, 0, 1)


def test_a_transfer_that_ends_leaves_its_share_to_the_other():
    sizes = iter((8192, 32768))
    changes = {"hbm.bandwidth": "32GB/s", "gm_to_ub.startup": 0}
    kernel = timed(lambda core, x, y: core.copy(core.alloc("ub", TILE), x, next(sizes)), changes, 2)
    assert kernel.cycles == 512 + 24576 // 32 and kernel.busy["mte2"] == (512 + 1280) / 2


def test_mixed_reads_and_writes_lose_hbm_bandwidth():
    def emit(core, x, y):
        load(core, x, y)
        core.copy(y, core.alloc("ub", TILE), TILE)

    changes = {"hbm.bandwidth": "32GB/s", "hbm.mixed_efficiency": 0.5}
    assert timed(emit, changes | {"l2.size": 0}).cycles == 2 * TILE // 16
    kept = timed(emit, changes)  # L2 holds the written lines
    assert (kept.cycles, kept.hbm_bytes) == (TILE // 32, TILE)


def test_written_lines_reach_hbm_when_they_are_pushed_out():
    def emit(core, x, y):
        tile = core.alloc("ub", TILE)
        for offset in range(0, 8 * TILE, TILE):
            core.copy(y + offset, tile, TILE)

    assert timed(emit, {"l2.size": 2 * TILE}).hbm_bytes == 6 * TILE


@pytest.mark.parametrize("order, fetched", [((0, 1, 0, 1, 2, 3, 2, 3), 4), ((0, 1, 2, 3) * 2, 8)])
def test_l2_sees_how_soon_a_block_is_used_again(order, fetched):
    def emit(core, x, y):
        tile = core.alloc("ub", TILE)
        for block in order:
            core.copy(tile, x + block * TILE, TILE)

    builder = npusim.Builder(ROUND.replace({"l2.size": 3 * TILE}))
    x = builder.input("x", TensorSpec((4 * TILE,), "uint8"))
    emit(builder.kernel("k", "vector").core(), x, None)
    assert npusim.run(builder.build(), check=False).kernels[0].hbm_bytes == fetched * TILE


def test_only_a_miss_waits_for_hbms_latency():
    assert [timed(load, {"hbm.latency_ns": 90}, l2=l2).cycles for l2 in ("cold", "warm")] == [
        702,
        612,
    ]


def test_set_up_follows_the_tensors():
    def both(core, x, y):
        load(core, x, y)
        core.copy(y, core.alloc("ub", TILE), TILE)

    assert timed(load, {"scalar.setup_cycles": 100}).cycles == 100 + 612
    assert timed(both, {"scalar.setup_cycles": 100}).cycles == 2 * 100 + 612


def test_cores_fetch_a_kernels_code_in_turn_unless_l2_still_holds_it():
    assert timed(load, {"launch.cold_core_ns": 100}, 5).cycles == 500 + 612

    def launches(l2_size):
        chip = ROUND.replace({"launch.cold_core_ns": 100, "l2.size": l2_size})
        draft, spec = Draft(), TensorSpec((2**20,), "float16")
        x = draft.input("x", spec)
        draft.outputs = {"y": ops.Exp()(ops.Exp()(ops.Exp()(x))).name}
        kernels = npusim.run(network_of(draft, "chain"), chip=chip).kernels
        return [kernel.launch_cycles // kernel.cores for kernel in kernels]

    assert (launches("64MiB"), launches("1MiB")) == ([100, 0, 0], [100, 100, 100])


@pytest.mark.parametrize("row, share", [(2048, 0), (2064, 1 / 2), (2052, 7 / 8)])
def test_a_burst_costs_more_as_often_as_it_starts_inside_a_block(row, share):
    def emit(core, x, y):
        core.copy(core.alloc("ub", TILE), x, 2048, 9, 2048, row)

    free, costly = (timed(emit, {"mte.ragged_burst_cycles": n}).cycles for n in (0, 64))
    assert costly - free == 8 * 64 * share


def test_the_scalar_unit_fills_a_transposes_address_lists_and_reads_each_index():
    chip = ROUND.replace({"scalar.address_list_cycles": 300, "scalar.index_cycles": 70})
    turned = timed(
        lambda core, x, y: core.vtranspose(UB + 512, UB, "float16", 16, 16, 32, 32), chip=chip
    )
    assert turned.busy["scalar"] == 300
    table, index = TensorSpec((99, 64), "float16"), TensorSpec((50,), "int32")
    (kernel,) = npusim.run(ops.Embedding(), table, index, chip=chip).kernels
    assert kernel.busy["scalar"] * kernel.cores == pytest.approx(50 * 70)


def test_a_vector_instruction_waits_longer_for_the_one_that_it_reads():
    def copies(chained):
        def emit(core, x, y):
            a, b, c = (core.alloc("ub", TILE) for _ in range(3))
            core.vcopy(b, a, TILE // 32)
            core.vcopy(c, b if chained else a, TILE // 32)

        return timed(emit, {"vector.dependent_cycles": 30}).cycles

    assert (copies(False), copies(True)) == (256, 286)


@pytest.mark.parametrize("stride, cycles", [(1, 2), (2, 4), (3, 16), (4, 8)])
def test_load3d_takes_the_published_cycles_for_a_fractal_by_stride(stride, cycles):
    def emit(core, x, y):
        core.load3d(L0A, L1, "float16", 1, 64 * stride, 64, 64, 1, stride_w=stride)

    assert timed(emit, unit="cube").busy["mte1"] == 2 + 4 * cycles


def test_the_launch_grows_with_the_cores():
    assert (
        timed(load, {"launch.base_ns": 1000, "launch.vector_core_ns": 10}, 5).cycles == 1040 + 612
    )


def test_the_scalar_unit_issues_one_instruction_at_a_time():
    def emit(core, x, y):
        for _ in range(10):
            core.vdup(core.alloc("ub", 1024), 0, "float16", 32)

    kernel = timed(emit, {"scalar.issue_cycles": 50})
    assert (kernel.cycles, kernel.bound) == (504, "scalar")


def test_short_bursts_waste_their_lines():
    assert (
        timed(lambda core, x, y: core.copy(core.alloc("ub", TILE), x, 32, 100, 32, 1024)).cycles
        == 100 + 100 * 512 // 64
    )


def test_an_atomic_add_costs_twice_the_bytes():
    assert (
        timed(
            lambda core, x, y: core.copy(y, core.alloc("ub", TILE), TILE, atomic="float32")
        ).cycles
        == 50 + 1024
    )


@pytest.mark.parametrize("stride, cycles", [(32, 32), (96, 32), (128, 64), (512, 256)])
def test_blocks_in_one_bank_group_wait_for_each_other(stride, cycles):
    assert (
        timed(
            lambda core, x, y: core.vdup(core.alloc("ub", 0), 0, "float16", 256, dst_stride=stride)
        ).cycles
        == cycles
    )


def on(memory):
    return npusim.isa.memory.Address(memory)


UB, L1, L0A, L0B, L0C = map(on, ("ub", "l1", "l0a", "l0b", "l0c"))
B1, B3, A, C = "ascend910b1", "ascend910b3", "ascend910a", "ascend950"


@pytest.mark.parametrize(
    "chip, pipe, emit, published",
    [
        (B1, "cube", lambda c, x, y: c.mmad(L0C, L0A, L0B, "float16", 64, 64, 64), 2 + 64),
        (B3, "cube", lambda c, x, y: c.mmad(L0C, L0A, L0B, "bfloat16", 64, 64, 64), 23 + 64),
        (B1, "cube", lambda c, x, y: c.mmad(L0C, L0A, L0B, "hf32", 64, 64, 64), 2 + 128),
        (B1, "cube", lambda c, x, y: c.mmad(L0C, L0A, L0B, "float32", 64, 64, 64), 2 + 256),
        (C, "cube", lambda c, x, y: c.mmad(L0C, L0A, L0B, "hifloat8", 64, 64, 64), 2 + 32),
        *(
            (
                chip,
                "mte1",
                lambda c, x, y, to=to: c.load2d(to, L1, "float16", 128, 128, 4096),
                2 + TILE / rate,
            )
            for chip, rates in ((B1, (256, 128)), (A, (512, 256)), (C, (256, 256)))
            for to, rate in zip((L0A, L0B), rates, strict=True)
        ),
        (
            B1,
            "mte1",
            lambda c, x, y: c.load3d(L0A, L1, "float16", 16, 16, 16, 256, 4),
            2 + TILE / 256,
        ),
        (B1, "mte2", lambda c, x, y: c.copy(L1, x, TILE), 187 + TILE / 166),
        (
            B1,
            "mte2",
            lambda c, x, y: c.nd2nz(L1, x, "float16", 128, 128, 256, 4096),
            770 + TILE / 175,
        ),
        (B1, "mte2", lambda c, x, y: c.copy(UB, x, TILE), 170 + TILE / 50),
        (B3, "mte2", lambda c, x, y: c.copy(UB, x, TILE), 170 + TILE / 126),
        (B1, "mte3", lambda c, x, y: c.copy(y, UB, TILE), 120 + TILE / 77),
        (
            B1,
            "fixpipe",
            lambda c, x, y: c.fixpipe(y, L0C, "float16", 128, 128, 512, 256),
            35 + TILE / 130,
        ),
        (A, "vector", lambda c, x, y: c.vdrain(UB, L0C, "float16", 128, 128, 512, 256), TILE / 256),
        (A, "mte3", lambda c, x, y: c.copy(L1, UB, TILE), TILE / 128),
        (B1, "vector", lambda c, x, y: c.vcopy(UB, UB, 1024), TILE / 256),
        (B1, "vector", lambda c, x, y: c.vdup(UB, 1, "float16", 1), 3),
        (B1, "vector", lambda c, x, y: c.vadd(UB, UB, UB, "float16", 1024), TILE / 128),
        (B1, "vector", lambda c, x, y: c.vcast(UB, UB, "float16", "float32", 8192), 8192 / 128),
        (B1, "vector", lambda c, x, y: c.vsum(UB, UB, "float16", 128, 10, 256), 70),
        (B1, "vector", lambda c, x, y: c.vsum(UB, UB, "float32", 64, 10, 256), 30),
        (B1, "vector", lambda c, x, y: c.vgather(UB, UB, UB, "float16", 1280, 64), 240),
    ],
)
def test_single_instructions_have_the_published_rates(chip, pipe, emit, published):
    """The figures are those of the vendor's msKPP microbenchmarks and platform files."""
    unit = "vector" if pipe in ("vector", "mte3") or "UB" in emit.__code__.co_names else "cube"
    kernel = timed(emit, unit=unit, chip=npusim.load_chip(chip), l2="warm")
    assert kernel.busy[pipe] == pytest.approx(published, rel=0.05)


def test_a_hand_written_kernel_knows_its_padding():
    kernel = timed(lambda core, x, y: core.mmad(L0C, L0A, L0B, "float16", 8, 32, 16), unit="cube")
    assert (kernel.macs, kernel.padding_share) == (8 * 32 * 16, 0.5)


def test_a_kernel_that_does_next_to_nothing_takes_1_3_us():
    assert npusim.run(ops.Cast("float16"), TensorSpec((16,), "float32")).time_us == pytest.approx(
        1.3, rel=0.15
    )


def test_l2_keeps_a_tensor_from_one_kernel_to_the_next_if_it_fits():
    specs = [TensorSpec(shape, "float16") for shape in ((8, 64, 28, 28), (64, 64, 1, 1))]
    small = npusim.load_chip("ascend910b2").replace({"l2.size": "64KiB"})
    kept, lost = (
        npusim.run(ops.Convolution(), *specs, chip=chip).kernels[2]
        for chip in ("ascend910b2", small)
    )
    assert kept.l2_hit_rate == 1 and lost.l2_hit_rate < 0.3


@pytest.mark.parametrize(
    "bound, kernel",
    [
        ("launch", lambda: timed(load, {"launch.base_ns": 5000})),
        ("HBM", lambda: timed(load, {"hbm.bandwidth": "8GB/s"})),
        ("gm>ub", lambda: timed(pipeline(2))),
        ("vector", lambda: timed(pipeline(2), {"vector.unary_rate": 8})),
        (
            "cube",
            lambda: timed(
                lambda c, x, y: c.mmad(L0C, L0A, L0B, "float16", 64, 64, 64), unit="cube"
            ),
        ),
        ("uneven cores", lambda: timed(lambda c, x, y: x.offset or load(c, x, y), cores=4)),
    ],
)
def test_a_kernel_says_what_bounds_it(bound, kernel):
    assert kernel().bound == bound
