"""Addresses and trip counts that the scalar unit reads from GM."""

import numpy as np
import pytest

import npusim
from npusim import TensorSpec
from npusim.base.errors import ArgumentError
from npusim.machine.findings import CheckError

ROW = 256  # bytes


def doubled_rows(chip="ascend910b2", nominal=4, primed=True, **loop):
    """y's first rows are twice x's from row group[0] on, for group[1] rows; the rest are 0."""
    builder, spec = npusim.Builder(chip), TensorSpec((16, 64), "float32")
    x, group = builder.input("x", spec), builder.input("group", TensorSpec((2,), "int64"))
    y = builder.output("y", spec)
    core = builder.kernel("Zeros", "vector").core()
    core.vdup(zeros := core.alloc("ub", spec.nbytes), 0.0, "float32", spec.nbytes // 32)
    core.barrier()
    core.copy(y, zeros, spec.nbytes)
    core = builder.kernel("Rows", "vector").core()
    queues = core.queue("ub", ROW, "mte2", "vector", 1), core.queue("ub", ROW, "vector", "mte3", 1)
    for queue in queues * primed:
        queue.prime()
    core.set_base(x, group, "int64", ROW)
    core.loop(group + 8, "int64", nominal, **{"most": 16} | loop)
    with queues[0].write() as ub:
        core.copy(ub, x, ROW)
    with queues[0].read() as ub, queues[1].write() as out:
        core.vadd(out, ub, ub, "float32", 8)
    with queues[1].read() as out:
        core.copy(y, out, ROW)
    core.add_base(x, ROW)
    core.add_base(y, ROW)
    core.end_loop()
    for queue in queues * primed:
        queue.drain()
    return builder.build()


X = np.random.default_rng(0).standard_normal((16, 64)).astype("float32")


@pytest.mark.parametrize("chip", ["ascend910a", "ascend910b2", "ascend950"])
@pytest.mark.parametrize("first, count", [(0, 0), (3, 1), (5, 11), (0, 16)])
def test_numbers_follow_the_values_and_time_does_not(chip, first, count):
    program = doubled_rows(chip)
    assert npusim.check(program, strict=True) == []
    result = npusim.run(program, X, np.array([first, count]))
    expected = np.zeros_like(X)
    expected[:count] = 2 * X[first : first + count]
    np.testing.assert_array_equal(result.outputs[0], expected)
    assert result.cycles == npusim.run(program).cycles


def test_time_and_bytes_follow_the_nominal_count():
    none, few, many = (npusim.run(doubled_rows(nominal=n)).kernels[1] for n in (0, 4, 16))
    assert (few.bytes["gm>ub"], many.bytes["gm>ub"]) == (4 * ROW, 16 * ROW)
    assert none.cycles < few.cycles < many.cycles
    startup = npusim.load_chip("ascend910b2")["gm_to_ub.startup"]
    assert none.cycles - none.launch_cycles >= 2 * startup  # the two reads, one after the other


def test_a_count_is_rounded_up_to_whole_iterations():
    (y,) = npusim.run(doubled_rows(per=10), X, np.array([0, 21])).outputs
    assert np.flatnonzero(y.any(axis=1)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "values, message",
    [
        ([10, 7], "bytes 4096 to 4352 are out of bounds of x"),
        ([0, 17], "a loop runs 17 times, but must run 0 to 16"),
        ([-1, 1], "is -1, but must be at least 0"),
        ([2**40, 1], "out of bounds of x"),
    ],
)
def test_values_that_lead_out_of_bounds_stop_the_run(values, message):
    with pytest.raises(IndexError, match=message):
        npusim.run(doubled_rows(), X, np.array(values))


def test_assembly_text_keeps_the_loop_and_a_trace_shows_its_iterations(tmp_path):
    doubled_rows().save(tmp_path / "rows.npu")
    text = (tmp_path / "rows.npu").read_text()
    assert "set_base tensor=x[0] src=group[0] dtype=int64 row_stride=256\n" in text
    assert "loop src=group[8] dtype=int64 nominal=4 most=16\n" in text
    assert text.count("vadd") == 1
    result = npusim.run(npusim.load_program(tmp_path / "rows.npu"), X, np.array([2, 3]))
    np.testing.assert_array_equal(result.outputs[0][:3], 2 * X[2:5])
    assert result.cycles == npusim.run(doubled_rows()).cycles
    result.save_trace(tmp_path / "trace.json")
    result.save_report(tmp_path / "report.html")
    assert (tmp_path / "trace.json").read_text().count('"vadd"') == 4


HEAD = """npusim 1
input x shape=16,16 dtype=float16
input n shape=4 dtype=int32
workspace w shape=16,16 dtype=float16
"""


def loaded(tmp_path, body, unit="vector"):
    lines = [f'kernel "K" unit={unit}', "core 0", *body.split(" / ")]
    (tmp_path / "k.npu").write_text(HEAD + "\n".join(lines))
    return npusim.load_program(tmp_path / "k.npu")


@pytest.mark.parametrize(
    "body, message",
    [
        ("loop n int32 1 2 / barrier", "line 7: the loop has no end_loop"),
        ("end_loop / barrier", "line 7: end_loop has no loop"),
        ("loop n int32 1 2 / sync_all / end_loop", "line 8: sync_all is in a loop"),
        ("add_base x[32] 32", "takes a whole tensor"),
        ("loop n int32 1 9999 / loop n int32 1 9999 / end_loop / end_loop", "smaller `most`"),
        (" / ".join(["loop n int32 1 1"] * 9 + ["end_loop"] * 9), "nest at most 8"),
    ],
)
def test_a_loop_that_is_not_well_formed_is_refused_at_its_line(tmp_path, body, message):
    with pytest.raises(ArgumentError, match=message):
        loaded(tmp_path, body)


LOAD = "copy ub x 32 / set_flag mte2 mte3 / wait_flag mte2 mte3"


@pytest.mark.parametrize(
    "body, kind, message",
    [
        ("loop n int32 3 2 / end_loop", "invalid", "least, nominal and most are 0, 3 and 2"),
        ("loop n float32 1 2 / end_loop", "invalid", "int32"),
        ("set_base ub n int32 32", "invalid", "must be in gm"),
        ("loop n[16] int32 1 2 / end_loop", "overflow", "out of bounds of n"),
        ("set_base x n int32 32 nominal=16 / copy ub x 32", "overflow", "out of bounds of x"),
        (f"{LOAD} / copy w ub 32 / set_base x w int32 32", "race", "which this kernel writes"),
        ("loop n int32 0 2 / set_flag mte2 mte3 / end_loop", "flag left set", "prime"),
        # Each of these is in order with its nominal count.
        (f"loop n int32 1 4 / {LOAD} / copy w ub 32 / end_loop", "race", "a trip count of 2"),
        (f"loop n int32 1 1 / {LOAD} / end_loop / copy w ub 32", "unwritten", "a trip count of 0"),
        ("loop n int32 0 1 / copy ub[8] x 32 / end_loop", "misaligned", "a trip count of 1"),
    ],
)
def test_the_checker_finds_what_any_count_would_bring_out(tmp_path, body, kind, message):
    finding = npusim.check(loaded(tmp_path, body))[0]
    assert finding.kind == kind
    assert message in finding.message and "k.npu, line " in finding.message


def test_a_loop_that_always_runs_may_be_what_writes_a_buffer(tmp_path):
    body = f"loop n int32 1 1 least=1 / {LOAD} / end_loop / copy w ub 32"
    assert npusim.check(loaded(tmp_path, body), strict=True) == []


def test_a_queue_that_is_not_primed_is_a_race_in_a_loop():
    assert npusim.check(doubled_rows(primed=False))[0].kind == "race"


def test_cores_whose_counts_differ_are_a_deadlock_and_no_wrong_result(tmp_path):
    waits = "loop n[4] int32 2 4 / wait_cross_flag / end_loop"
    body = f"loop n int32 2 4 / set_cross_flag fixpipe / end_loop / core 1 / {waits}"
    program, x = loaded(tmp_path, body, "mix vectors=1"), np.zeros((16, 16), "float16")
    assert npusim.check(program) == []
    assert npusim.run(program, x, np.array([3, 3, 0, 0], "int32")).cycles
    with pytest.raises(CheckError, match="deadlock: with these values, core 1"):
        npusim.run(program, x, np.array([1, 3, 0, 0], "int32"))


def test_the_cube_multiplies_by_the_matrix_that_an_index_chooses():
    builder, square = npusim.Builder("ascend910b2"), TensorSpec((16, 16), "float16")
    a, experts = builder.input("a", square), builder.input("b", TensorSpec((5, 16, 16), "float16"))
    chosen, c = builder.input("chosen", TensorSpec((1,), "int32")), builder.output("c", square)
    core = builder.kernel("Expert", "cube").core()
    core.set_base(experts, chosen, "int32", square.nbytes)
    tiles = []
    for tensor, memory in ((a, "l0a"), (experts, "l0b")):
        tiles.append(core.alloc(memory, 512))
        core.copy(tiles[-1], tensor, 512)
    core.barrier()
    core.mmad(total := core.alloc("l0c", 1024), *tiles, "float16", 16, 16, 16)
    core.barrier()
    core.fixpipe(c, total, "float16", 16, 16, 64, 32)
    b = np.random.default_rng(0).integers(-3, 4, (5, 16, 16)).astype("float16")
    (product,) = npusim.run(builder.build(), b[0], b, np.array([3], "int32")).outputs
    np.testing.assert_array_equal(product, b[0] @ b[3].T)
