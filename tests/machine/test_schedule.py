"""The schedule: the host, streams, pipelines and the memory, against their formulas."""

import json
from collections import defaultdict
from itertools import pairwise, product

import pytest

import npusim
from npusim.isa.sections import Pipeline
from npusim.machine.schedule import Task, run_streams
from tests.frontends.language.small import written

CHIP = npusim.load_chip("ascend910b2")
FREE = CHIP.replace(
    {"server.link_bandwidth": 1e20, "network.bandwidth": 1e20}
    | dict.fromkeys(("server.startup_us", "server.task_us", "network.latency_us"), 0)
)
WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}


@pytest.fixture
def step(tmp_path):
    def run(chip=CHIP, blocks=8, seq=256, optimizer="adamw", accumulate=1, batch=1, **parallel):
        written(tmp_path, num_hidden_layers=blocks, vocab_size=64, **WIDE)
        options = {
            "seq": seq,
            "optimizer": optimizer,
            "accumulate": accumulate,
            "parallel": parallel,
        }
        return npusim.run(
            npusim.load_network(tmp_path, batch, "bfloat16", step=True, **options), chip=chip
        )

    return run


def test_tasks_that_overlap_share_the_hbm_by_their_bytes():
    light, kernel, transfer = Task(100, 0.5), Task(100, 1.0), Task(200, 0.5)
    run_streams({(0, "compute"): [light, kernel], (0, "dp"): [transfer], (1, "dp"): [Task(9, 1)]})
    assert (light.end, kernel.end, transfer.end) == pytest.approx((100, 250, 250), abs=0.01)


def test_no_order_of_a_pipeline_can_hang_or_loses_a_pass():
    for stages, virtual, count in product(range(1, 6), range(1, 4), range(1, 12)):
        pipeline, tasks = Pipeline(count, stages, virtual), defaultdict(lambda: Task(1))
        orders = [[x for x in pipeline.order(stage) if x[0].repeats] for stage in range(stages)]
        path = [("forward", n) for n in range(stages * virtual)]
        path += [("backward", n) for _, n in reversed(path)]
        for (earlier, later), micro_batch in product(pairwise(path), range(count)):
            tasks[*later, micro_batch].after.append(tasks[*earlier, micro_batch])
        run_streams({(n, ""): [tasks[*s[:2], m] for s, m in own] for n, own in enumerate(orders)})
        assert sum(map(len, orders)) == len(tasks) and all(task.end > 0 for task in tasks.values())


@pytest.mark.parametrize(
    "pp, virtual, count", [(4, 1, 4), (4, 1, 12), (2, 1, 3), (4, 2, 8), (2, 4, 4)]
)
def test_the_bubble_is_that_of_the_formula(step, pp, virtual, count):
    """(p - 1) / (v m) of the work, by Narayanan et al., 2021."""
    result = step(
        FREE, 32, batch=8, pp=pp, virtual_stages=virtual, accumulate=count, optimizer=None
    )
    compute, _, idle = result.breakdown.values()
    assert idle / compute == pytest.approx((pp - 1) / (virtual * count), rel=0.08)
    assert "the pipeline's bubble" in str(result)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("zero", range(4))
def test_zeros_memory_is_that_of_the_formula(step, zero, accumulate):
    """Rajbhandari et al., 2020, with float32 gradients. Buckets on their way take a little more."""
    result = step(blocks=48, seq=16, dp=4, zero=zero, accumulate=accumulate)
    parameters = 48 * (4 * 1024 + 3 * 2048 + 2) * 1024 + 129 * 1024
    each = {
        "optimizer": 12 / 4 ** (zero > 0),
        "gradient": 4 / 4 ** (zero > 1),
        "weight": 2 / 4 ** (zero > 2),
    }
    assert 1 <= result.peak_hbm_bytes / (sum(each.values()) * parameters) < 1.1
    for kind in ("optimizer", "weight"):
        held = sum(own["bytes"] for own in result.memory() if own["kind"] == kind)
        assert held == pytest.approx(each[kind] * parameters, rel=1e-3)


def test_a_stage_holds_the_activations_of_as_many_micro_batches_as_there_are_stages(step):
    def activations(**options):
        held = step(batch=16, optimizer=None, **options).memory()
        return sum(
            x["bytes"]
            for x in held
            if (x["kind"], x["layer"]) == ("activation", "model.layers.0.mlp")
        )

    one = activations(accumulate=2)
    assert [activations(pp=4, accumulate=n) / one for n in (2, 4, 9)] == [2, 4, 4]


def test_every_launch_has_its_place_and_the_totals_add_up(step):
    result = step(blocks=4, tp=2, pp=2, dp=2, zero=1, accumulate=5, sequence_parallel=True)
    streams = defaultdict(list)
    for kernel in result.kernels:
        streams[kernel.rank, kernel.stream].append(kernel)
    assert set(streams) == set(product((0, 4), ("compute", "tp", "dp", "pp"))) and result.chips == 8
    for kernels in streams.values():
        assert all(a.start_us + a.time_us <= b.start_us + 1e-3 for a, b in pairwise(kernels))
    assert max(k.start_us + k.time_us for k in result.kernels) == pytest.approx(
        result.time_us, rel=1e-3
    )
    assert sum(result.breakdown.values()) == pytest.approx(result.time_us)
    computing = sum(k.time_us for k in result.kernels if k.stream == "compute") / 2
    assert computing <= result.breakdown["compute"] < 1.05 * computing
    assert result.peak_hbm_bytes == max(k._held for k in result.kernels)
    assert sum(row["kernels"] for row in result.by("phase")) == len(result.kernels)
    assert result.tokens_per_s == pytest.approx(2 * 5 * 256e6 / result.time_us)
    static = CHIP.energy.static_w_per_mm2 * CHIP.area_mm2 * 8 * result.time_us * 1e-6
    assert result.energy["static"] == pytest.approx(static)


def test_a_long_run_makes_its_kernels_as_they_are_asked_for_and_lists_each_pattern_once(step):
    short, long = (step(blocks=2, accumulate=n) for n in (4, 1000))
    each = sum(kernel.micro_batch == 1 for kernel in short.kernels)
    assert len(long.kernels) == len(short.kernels) + 996 * each
    ours, theirs = ([(k.name, k.cycles) for k in x.kernels[each : 3 * each]] for x in (long, short))
    assert ours == theirs and long.kernels[-1].micro_batch == 999
    listed = json.loads(json.dumps(long.to_dict()))["kernels"]
    assert len(listed) < 4 * each and sum(k["count"] * k["cycles"] for k in listed) == long.cycles
    assert long.peak_hbm_bytes == short.peak_hbm_bytes + 996 * 256 * 8  # the labels


def test_only_a_group_that_leaves_its_server_feels_the_network(step):
    small = CHIP.replace({"server.chips": 4})
    slow = small.replace({"network.bandwidth": CHIP.network.bandwidth / 2})
    assert step(slow, 1, tp=4).cycles == step(small, 1, tp=4).cycles
    assert step(slow, 1, tp=8).cycles > 1.01 * step(small, 1, tp=8).cycles


def test_overlap_hides_transfers_behind_compute(step):
    apart, beside = (step(batch=16, dp=8, overlap=overlap) for overlap in (False, True))
    links = sum(k.time_us for k in apart.kernels if k.stream == "dp")
    assert apart.breakdown["communication"] == pytest.approx(links, rel=0.03)
    assert beside.breakdown["communication"] < 0.4 * links and beside.time_us < apart.time_us
    quick = CHIP.replace({"server.link_bandwidth": "100GB/s"})
    whole, chunked = (
        step(quick, 1, batch=64, tp=2, tp_overlap=on, sequence_parallel=True)
        for on in (False, True)
    )
    assert chunked.breakdown["communication"] < 0.9 * whole.breakdown["communication"]
    assert chunked.time_us < whole.time_us


@pytest.mark.parametrize("accumulate", [1, 6])
def test_the_host_bounds_a_step_past_the_time_that_the_summary_names(step, accumulate):
    alone = step(blocks=2, accumulate=accumulate)
    assert alone.cycles == sum(kernel.cycles for kernel in alone.kernels)
    limit = float(str(alone).split("host.op_us=")[1].split()[0])
    quick, slow = (
        step(CHIP.replace({"host.op_us": limit * n}), 2, accumulate=accumulate) for n in (0.01, 50)
    )
    assert quick.time_us == pytest.approx(alone.time_us, rel=1e-3)
    assert slow.time_us == pytest.approx(50 * alone.time_us, rel=0.02)
    assert slow.breakdown["compute"] == pytest.approx(alone.time_us)
    assert all(kernel._start >= kernel._launched - 1 for kernel in slow.kernels)
    assert slow.energy_j > alone.energy_j


def test_the_host_launches_an_ops_kernels_at_once():
    chip = CHIP.replace({"host.op_us": 1000})
    x, w = (npusim.TensorSpec(shape, "float16") for shape in ((1, 16, 8, 8), (16, 16, 3, 3)))
    op, network = npusim.ops.Convolution(), npusim.Network([(npusim.ops.Convolution(), (x, w))] * 3)
    alone = npusim.run(op, x, w)
    assert len(alone.kernels) > 1
    assert npusim.run(op, x, w, chip=chip).time_us == pytest.approx(1000 + alone.time_us)
    assert npusim.run(network, chip=chip).time_us == pytest.approx(3000 + alone.time_us)
