"""Collectives: their DMA tasks against NumPy, and their times against hccl_test's."""

from statistics import median

import numpy as np
import pytest

import npusim
from benchmarks.many_chips import collective_error, rows_of
from npusim import TensorSpec, ops
from npusim.isa.links import Group
from npusim.machine.executor import execute
from npusim.ops.graph.backward import add_backward
from npusim.ops.graph.draft import Draft

CHIP = npusim.load_chip("ascend910b2")
WANTED = {
    "AllReduce": lambda xs, rank: sum(xs),
    "AllGather": lambda xs, rank: np.concatenate(xs),
    "ReduceScatter": lambda xs, rank: np.split(sum(xs), len(xs))[rank],
    "AllToAll": lambda xs, rank: np.concatenate([np.split(x, len(xs))[rank] for x in xs]),
}


@pytest.mark.parametrize("name", WANTED)
@pytest.mark.parametrize(
    "ranks, stride, server",
    [(1, 1, 8), (2, 1, 8), (8, 1, 8), (12, 1, 4), (7, 1, 2), (6, 2, 4), (20, 1, 4), (3, 4, 4)],
)
def test_each_rank_gets_its_result_whatever_servers_they_are_in(name, ranks, stride, server):
    chip, rng = CHIP.replace({"server.chips": server}), np.random.default_rng(ranks)
    xs = [rng.integers(-50, 50, (2 * ranks, 3)).astype("float32") for _ in range(ranks * stride)]
    program = npusim.lower(
        getattr(ops, name)(ranks, stride), TensorSpec(xs[0].shape, "float32"), chip=chip
    )
    outputs = execute([program] * len(xs), chip, [[x] for x in xs], lambda: None)
    for rank, (found,) in enumerate(outputs):
        np.testing.assert_array_equal(
            found, WANTED[name](xs[rank % stride :: stride], rank // stride)
        )


def test_with_one_array_every_rank_has_it():
    result = npusim.run(ops.AllReduce(4), np.arange(5, dtype="int32"))
    assert result.outputs[0].tolist() == [0, 4, 8, 12, 16] and result.chips == 4
    assert result.breakdown == {"compute": 0, "communication": result.time_us, "idle": 0}
    assert "links of 4 chips" in result.explain() and result.energy["links"] > 0


def test_the_median_error_on_measured_collectives_is_under_five_percent():
    assert median(abs(collective_error(row)) for row in rows_of("collectives")) < 0.05


def test_a_chip_sends_its_share_once_through_the_network():
    x, mib = TensorSpec((2**25,), "float16"), 2**20
    (kernel,) = npusim.run(ops.AllReduce(32), x).kernels
    assert kernel.bytes == {"gm>server": 2 * 56 * mib, "gm>network": 2 * 6 * mib}
    wires = 2 * 8 * mib / CHIP.server.link_bandwidth + 12 * mib / CHIP.network.bandwidth
    assert kernel.time_us - kernel.launch_cycles / CHIP.clock_mhz == pytest.approx(
        wires * 1e6, rel=1e-4
    )


def test_a_group_that_straddles_servers_uses_the_network():
    assert [Group(6, 1, chips).together(8) for chips in (6, 12)] == [6, 2]
    assert [Group(4, stride, 64).together(8) for stride in (1, 2, 4, 8)] == [4, 4, 2, 1]


def test_each_has_another_as_its_gradient():
    for name, other in zip(
        WANTED, ("AllReduce", "ReduceScatter", "AllGather", "AllToAll"), strict=True
    ):
        draft = Draft()
        y = getattr(ops, name)(4)(draft.input("x", TensorSpec((8, 2), "float32")))
        draft.outputs["y"] = y.name
        assert add_backward(draft, {"y": draft.input("dy", y.spec)}, ["x"])["x"].shape == (8, 2)
        assert draft.nodes[-1].op == getattr(ops, other)(4)


@pytest.mark.parametrize("name", WANTED)
def test_its_program_saves_loads_and_checks(name, tmp_path):
    program = npusim.lower(getattr(ops, name)(16), TensorSpec((64, 8), "bfloat16"))
    program.save(tmp_path / "p.npu")
    loaded = npusim.load_program(tmp_path / "p.npu")
    assert str(loaded) == str(program) and npusim.check(loaded, strict=True) == []
    assert npusim.run(loaded).cycles == npusim.run(program).cycles
    (tmp_path / "p.npu").write_text(str(program).replace("ranks=16", "ranks=0"))
    with pytest.raises(npusim.Error, match=r"line \d+: ranks is 0"):
        npusim.load_program(tmp_path / "p.npu")


@pytest.mark.parametrize(
    "message, call",
    [
        ("ranks is 0", lambda: ops.AllReduce(0)),
        ("multiple of ranks, 4", lambda: npusim.run(ops.AllToAll(4), TensorSpec((6,), "float16"))),
        ("dtype of x", lambda: npusim.run(ops.AllReduce(2), TensorSpec((6,), "bool"))),
        ("the limit is 256", lambda: npusim.run(ops.AllReduce(512), np.ones(2, "float16"))),
        ("runs on the links", lambda: npusim.debug(ops.AllReduce(2), np.ones(2, "float16"))),
    ],
)
def test_refusals(message, call):
    with pytest.raises(npusim.Error, match=message):
        call()
