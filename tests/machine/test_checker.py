import inspect
import re
from collections import Counter, deque
from dataclasses import replace

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.isa.instructions import MNEMONICS, PIPES, SetFlag, WaitFlag
from npusim.isa.plan import Written
from tests import helpers as h


def written(emit, cores=1, unit="vector", chip="ascend910b2"):
    builder, spec = npusim.Builder(chip), TensorSpec((64,), "float32")
    x, y, kernel = builder.input("x", spec), builder.output("y", spec), builder.kernel("k", unit)
    for _ in range(cores):
        core = kernel.core()
        emit(core, x, y, core.alloc("ub" if unit == "vector" else "l1", 1024))
    return builder.build()


def through(core, x, y, ub, nbytes=256, **store):
    core.copy(ub, x, 256)
    core.barrier()
    core.copy(y, ub, nbytes, **store)


def test_a_race_names_both_lines_the_bytes_and_the_flag():
    def emit(core, x, y, ub):
        core.copy(ub + 64, x, 256)
        core.copy(y, ub + 64, 256)

    (finding,), line = npusim.check(written(emit)), emit.__code__.co_firstlineno
    assert finding.kind == "race"
    for words in (
        f"test_checker.py, line {line + 1}",
        f"line {line + 2}",
        "bytes 64 to 320 of ub",
        "set_flag src=mte2 dst=mte3 id=0",
    ):
        assert words in finding.message
    with pytest.raises(npusim.Error, match="race"):
        npusim.run(written(emit))


@pytest.mark.parametrize(
    "kind, words, options, emit",
    [
        ("race", "no flag orders these cores", {"cores": 2}, through),
        ("race", "of y", {}, lambda c, x, y, ub: (through(c, x, y, ub), c.copy(ub + 512, y, 256))),
        ("deadlock", "set_flag src=mte2", {}, lambda c, *a: c.wait_flag("mte2", "vector")),
        (
            "deadlock",
            "for ever",
            {},
            lambda c, *a: (c.wait_flag("mte2", "mte3"), c.barrier(), c.set_flag("mte2", "mte3")),
        ),
        (
            "flag left set",
            "wait_flag src=mte2",
            {},
            lambda c, *a: (through(c, *a), c.set_flag("mte2", "mte3", 3)),
        ),
        ("overflow", "of y, which has 256", {}, lambda c, *a: through(c, *a, 512)),
        ("overflow", "of ub", {}, lambda c, x, y, ub: c.copy(ub + 196480, x, 256)),
        ("overflow", "bytes -32", {}, lambda c, x, y, ub: c.copy(ub, x, 32, 2, 32, -32)),
        ("misaligned", "multiple of 32", {}, lambda c, x, y, ub: c.copy(ub + 8, x, 256)),
        (
            "misaligned",
            "multiple of 512",
            {"unit": "cube"},
            lambda c, x, y, l1: c.clear(c.alloc("l0a", 512) + 32, 512),
        ),
        ("unwritten", "bytes 0 to 256 of ub", {}, lambda c, x, y, ub: c.copy(y, ub, 256)),
        ("unwritten", "56 bytes of output y", {}, lambda c, *a: through(c, *a, 200)),
        ("unwritten", "adds to", {}, lambda c, *a: through(c, *a, atomic="float32")),
        ("invalid", "read-only", {}, lambda c, x, y, ub: through(c, x, x, ub)),
        ("invalid", "no path to l1", {}, lambda c, x, y, ub: c.copy(c.alloc("l1", 256), x, 256)),
        (
            "invalid",
            "no path from l1 to gm",
            {"unit": "cube"},
            lambda c, x, y, l1: c.copy(y, l1, 256),
        ),
        (
            "invalid",
            "no nd2nz",
            {"unit": "cube", "chip": "ascend910a"},
            lambda c, x, y, l1: c.nd2nz(l1, x, "float16", 1, 16, 32, 32),
        ),
        (
            "invalid",
            "has 0 to 3",
            {"chip": "ascend910a"},
            lambda c, *a: c.set_flag("mte2", "mte3", 4),
        ),
        ("invalid", "at least 1", {}, lambda c, x, y, ub: c.copy(ub, x, 0)),
    ],
)
def test_each_kind_of_fault_is_found(kind, words, options, emit):
    (finding,) = npusim.check(written(emit, **options))
    assert finding.kind == kind and words in finding.message


def test_cores_may_interleave_their_bytes():
    halves = iter((0, 4))
    program = written(
        lambda c, x, y, ub: (
            c.vdup(ub, 1, "float32", 32),
            c.barrier(),
            c.copy(y + next(halves), ub, 4, 32, 8, 32),
        ),
        2,
    )
    assert npusim.run(program, np.zeros(64, "f4")).outputs[0].tolist() == [1] * 64


def test_a_wait_may_come_before_its_set():
    def emit(core, x, y, ub):
        core.wait_flag("mte2", "mte3")
        core.copy(y, ub, 256)
        core.copy(ub, x, 256)
        core.set_flag("mte2", "mte3")

    x = np.arange(64, dtype="f4")
    h.assert_exact(npusim.run(written(emit), x).outputs[0], x)


def test_unwritten_memory_reads_as_nan():
    program = written(lambda core, x, y, ub: core.copy(y, ub, 128))
    assert np.isnan(npusim.run(program, np.zeros(64, "f4"), check=False).outputs[0]).all()


def test_a_program_runs_on_another_chip_only_if_it_fits():
    program = npusim.lower(ops.MatMul(), *[TensorSpec((1024, 1024), "float16")] * 2)
    assert npusim.run(program, chip="ascend950").cycles != npusim.run(program).cycles
    for changes, words in (
        ({"l1.size": "8KiB"}, "overflow"),
        ({"cube.cores": 2}, "has 2"),
        ({"hbm.size": "1MiB"}, "HBM"),
    ):
        with pytest.raises(npusim.Error, match=words):
            npusim.run(program, chip=program.chip.replace(changes))
    with pytest.raises(npusim.Error, match="nd2nz"):
        npusim.run(program, chip="ascend910a")


@pytest.fixture
def edited(tmp_path):
    """A one-core MatMul's text, less the first line that matches a pattern."""
    program = npusim.lower(
        ops.MatMul(), *[TensorSpec((64, 64), "float16")] * 2, tiling={"k": 16, "cores": 1}
    )

    def without(pattern):
        (tmp_path / "edited.npu").write_text(
            re.sub(f"(?m)^{pattern}.*\n", "", str(program), count=1)
        )
        return npusim.load_program(tmp_path / "edited.npu")

    return without


def test_removing_an_mmad_changes_the_numbers_and_the_cycles(edited):
    ones = np.ones((64, 64), "f2")
    whole, less = (
        npusim.run(edited(pattern), ones, ones) for pattern in ("nothing", r"mmad (?![\s\S]*mmad)")
    )
    assert (whole.outputs[0] == 64).all() and (less.outputs[0] == 48).all()
    assert less.cycles < whole.cycles


def test_removing_a_wait_flag_is_a_race(edited):
    with pytest.raises(npusim.Error, match=r"race: .*\n  edited.npu, line \d+"):
        npusim.run(edited("wait_flag"))


def reordered(stream, priority):
    """An order that the hardware may take: always the first pipe of `priority` that can move."""
    pipes, flags, order = (
        [deque(x for x in stream if x.pipe == pipe) for pipe in priority],
        Counter(),
        [],
    )
    while queue := next(
        (q for q in pipes if q and not (isinstance(q[0], WaitFlag) and not flags[q[0].key])), None
    ):
        order.append(queue.popleft())
        if isinstance(order[-1], SetFlag | WaitFlag):
            flags[order[-1].key] += 1 if isinstance(order[-1], SetFlag) else -1
    return order


def with_stream(program, index, stream):
    kernel = program.kernels[index]
    kernel = replace(kernel, code=replace(kernel.code, plan=Written([stream] * kernel.cores)))
    return replace(
        program, kernels=(*program.kernels[:index], kernel, *program.kernels[index + 1 :])
    )


@pytest.mark.parametrize(
    "chip, op, shapes",
    [
        ("ascend910b2", ops.MatMul(), [(40, 48), (48, 40)]),
        (
            "ascend910a",
            ops.ConvolutionBackward(padding=(0, 1)),
            [(1, 16, 8, 5), (1, 16, 8, 5), (16, 16, 1, 3)],
        ),
        ("ascend950", ops.MaxPool(2), [(1, 3, 6, 4)]),
        ("ascend910b2", ops.ReduceSum(0), [(100, 40)]),
    ],
)
def test_every_missing_flag_that_can_change_the_result_is_reported(chip, op, shapes):
    rng = np.random.default_rng(0)
    arrays = [h.normal(rng, shape) for shape in shapes]
    program = npusim.lower(
        op, *arrays, chip=h.tiny(chip).replace({"cube.cores": 1, "vector.cores": 1})
    )

    def result(variant):
        return [a.tobytes() for a in npusim.run(variant, *arrays).outputs]

    right, harmful = result(program), 0
    for index, kernel in enumerate(program.kernels):
        stream = kernel.code.stream(0)
        assert (
            result(with_stream(program, index, reordered(stream, rng.permutation(PIPES)))) == right
        )
        sets, waits = (
            sorted((x.key, i) for i, x in enumerate(stream) if isinstance(x, kind))
            for kind in (SetFlag, WaitFlag)
        )
        for (_, first), (_, second) in zip(sets, waits, strict=True):
            broken = [x for i, x in enumerate(stream) if i not in (first, second)]
            orders = [
                [
                    stream[second].pipe,
                    *(p for p in rng.permutation(PIPES) if p != stream[second].pipe),
                ]
                for _ in range(2)
            ]
            if any(
                result(with_stream(program, index, reordered(broken, order))) != right
                for order in orders
            ):
                harmful += 1
                assert "race" in [
                    finding.kind for finding in npusim.check(with_stream(program, index, broken))
                ]
    assert harmful >= 5


def kinds(emit, **options):
    """But for the output, which these kernels leave alone."""
    findings = npusim.check(written(emit, **options))
    return [finding.kind for finding in findings if "never written" not in finding.message]


def test_nested_reads_of_a_queue_hold_two_buffers():
    def emit(core, x, y, ub):
        queue = core.queue("ub", 64, "mte2", "vector")
        for turn in range(2):
            with queue.write() as a, queue.write() as b:
                core.copy(a, x + 128 * turn, 64)
                core.copy(b, x + (128 * turn + 64), 64)
            with queue.read() as a:
                with queue.read() as b:
                    core.vadd(ub + 64 * turn, a, b, "float32", blocks=2)
                core.vsub(ub + (128 + 64 * turn), a, ub + 64 * turn, "float32", blocks=2)
        core.barrier()
        core.copy(y, ub, 256)

    x = np.arange(64, dtype="float32").reshape(4, 16)
    (y,) = npusim.run(written(emit), x.ravel()).outputs
    np.testing.assert_array_equal(y.reshape(4, 16), [x[0] + x[1], x[2] + x[3], -x[1], -x[3]])


def test_holding_more_buffers_than_a_queue_has_is_refused():
    def emit(core, x, y, ub):
        queue = core.queue("ub", 64, "mte2", "vector", depth=1)
        with queue.write(), queue.write():
            pass

    with pytest.raises(npusim.Error, match=r"test_checker.py, line \d+: .* depth of more than 1"):
        written(emit)


@pytest.mark.parametrize("first_row, expected", [(0, []), (4, ["race"])])
def test_load3d_reads_only_the_rows_under_its_windows(first_row, expected):
    def emit(core, x, y, l1):
        core.copy(l1, x, 256)  # rows 0 to 3 of an image two pixels wide
        core.barrier()
        core.copy(l1 + 256, x, 256)
        window = {"height": 8, "width": 2, "out_width": 2, "kernel_h": 3, "first_row": first_row}
        core.load3d(core.alloc("l0a", 2048), l1, "float16", rows=4, blocks=3, **window)

    assert kinds(emit, unit="cube") == expected


@pytest.mark.parametrize("dst, src, expected", [(32, 0, ["race"]), (0, 32, []), (0, 0, [])])
def test_a_repeat_may_not_read_an_earlier_ones_result(dst, src, expected):
    def emit(core, x, y, ub):
        core.vdup(ub, 1.0, "float16", blocks=8)
        steps = {"dst_step": 32, "a_step": 32, "b_step": 32}
        core.vadd(ub + dst, ub + src, ub + src, "float16", blocks=1, repeats=7, **steps)

    assert kinds(emit) == expected


@pytest.mark.parametrize("second, expected", [("float32", []), ("float16", ["race"])])
def test_atomic_adds_commute_only_in_one_type(second, expected):
    types = iter(["float32", second])
    found = kinds(lambda *given: through(*given, atomic=next(types)), cores=2)
    assert [kind for kind in found if kind != "unwritten"] == expected


def test_a_core_shows_its_instructions():
    core = npusim.Builder().kernel("k", "vector").core()
    assert set(MNEMONICS) <= set(dir(core))
    assert all(getattr(core, mnemonic).__doc__ for mnemonic in MNEMONICS)
    assert list(inspect.signature(core.copy).parameters)[:3] == ["dst", "src", "nbytes"]
