"""Mix kernels: cross-core flags in the numbers, the time, the checker, the text and traces."""

import json
from dataclasses import replace

import numpy as np
import pytest

import npusim
from examples.linear_gelu import LinearGelu
from npusim import TensorSpec
from npusim.isa.instructions import CrossFlag, SetCrossFlag
from npusim.isa.plan import Written
from tests.helpers import eager, integers

SQUARE = TensorSpec((32, 32), "float16")


def doubled_product(chip="ascend910b2", skip=()):
    """y = 2 a a^T. The cube core hands the product over in GM; each vector core takes half."""
    builder = npusim.Builder(chip)
    a, y = builder.input("a", SQUARE), builder.output("y", SQUARE)
    between = builder.workspace("between", SQUARE)
    cube, *vectors = builder.kernel("Doubled", "mix").group()
    l1, l0a, l0b, l0c = (cube.alloc(memory, 4096) for memory in ("l1", "l0a", "l0b", "l0c"))
    cube.nd2nz(l1, a, "float16", 32, 32, 64, 1024)
    cube.barrier()
    cube.load2d(l0a, l1, "float16", 32, 32, 1024)
    cube.load2d(l0b, l1, "float16", 32, 32, 1024)
    cube.barrier()
    cube.mmad(l0c, l0a, l0b, "float16", 32, 32, 32)
    cube.barrier()
    cube.fixpipe(between, l0c, "float16", 32, 32, 128, 64)
    if "set" not in skip:
        cube.set_cross_flag("fixpipe", 3)
    for half, core in enumerate(vectors):
        ub = core.alloc("ub", 1024)
        if "wait" not in skip:
            core.wait_cross_flag(3)
        core.copy(ub, between + half * 1024, 1024)
        core.barrier()
        core.vadd(ub, ub, ub, "float16", 32)
        core.barrier()
        core.copy(y + half * 1024, ub, 1024)
    return builder.build()


def test_it_computes_and_survives_being_saved(tmp_path):
    a = integers(np.random.default_rng(0), (32, 32))
    doubled_product().save(tmp_path / "mix.npu")
    loaded = npusim.load_program(tmp_path / "mix.npu")
    assert "unit=mix vectors=2" in str(loaded) and str(loaded) == str(doubled_product())
    assert npusim.check(loaded, strict=True) == []
    np.testing.assert_array_equal(npusim.run(loaded, a).outputs[0], 2 * a @ a.T)


def test_the_vector_cores_start_one_flags_time_after_the_fixpipe_ends(tmp_path):
    chip = eager("ascend910b2").replace({"scalar.issue_cycles": 0, "clock_mhz": 1000})
    result = npusim.run(doubled_product(chip))
    result.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert {"cube core 0", "vector core 0", "vector core 1"} < set(names.values())
    (fixpipe,) = (e for e in events if e["name"] == "fixpipe" and e["ph"] == "X")
    loads = [e["ts"] for e in events if e["name"] == "copy" and e["cat"] == "mte2"]
    ended = fixpipe["ts"] + fixpipe["dur"]
    assert loads == pytest.approx([ended + chip["scalar.cross_flag_cycles"] / 1000] * 2, abs=1e-3)
    arrows = [(e["ph"], names[e["pid"]]) for e in events if e["name"] == "cross flag"]
    assert arrows == [x for n in "01" for x in (("s", "cube core 0"), ("f", f"vector core {n}"))]
    assert "1 cube and 2 vector cores" in result.explain()
    result.plot_timeline(tmp_path / "timeline.png")
    result.save_report(tmp_path / "report.html")


@pytest.mark.parametrize(
    "skip, kind, lines",
    [
        (["set"], "deadlock", ("wait_cross_flag id=3", "fixpipe dst=between")),
        (["wait"], "race", ("fixpipe dst=between", "copy dst=ub[0] src=between")),
        (["set", "wait"], "race", ("set_cross_flag src=fixpipe id=0", "wait_cross_flag id=0")),
    ],
)
def test_a_missing_flag_names_both_lines(skip, kind, lines):
    finding = npusim.check(doubled_product(skip=skip))[0]
    assert finding.kind == kind and finding.message.count("test_mixed.py, line") == 2
    assert all(line in finding.message for line in lines)


@pytest.mark.parametrize("chip", ["ascend910b2", "ascend950"])
def test_deleting_any_cross_flag_of_a_pipelined_kernel_is_found(chip):
    specs = (TensorSpec(shape, "float16") for shape in ((160, 32), (16, 32), (16,)))
    tiling = {"m": 32, "n": 16, "k": 32, "cores": 1}
    program = npusim.lower(LinearGelu(), *specs, chip=chip, tiling=tiling)
    (kernel,) = program.kernels
    streams = [kernel.code.stream(core) for core in range(3)]
    flags = [
        (c, i) for c, s in enumerate(streams) for i, x in enumerate(s) if isinstance(x, CrossFlag)
    ]
    assert len(flags) > 20
    for core, place in flags:
        cut = [s[:place] + s[place + 1 :] if c == core else s for c, s in enumerate(streams)]
        code = replace(kernel.code, plan=Written(cut))
        findings = npusim.check(replace(program, kernels=(replace(kernel, code=code),)))
        kinds = (
            ("deadlock",)
            if isinstance(streams[core][place], SetCrossFlag)
            else ("race", "unwritten")
        )
        assert any(f.kind in kinds and f.message.count("(LinearGelu, core") == 2 for f in findings)


def exchange(scope, flags=True):
    """Each vector core writes a number, and copies out the next one's."""
    builder, spec = npusim.Builder(), TensorSpec((2, 8), "float32")
    y, between = builder.output("y", spec), builder.workspace("between", spec)
    kernel = builder.kernel("Exchange", "mix" if scope == "vectors" else "vector")
    cores = kernel.group()[1:] if scope == "vectors" else [kernel.core(), kernel.core()]
    for number, core in enumerate(cores):
        ub = core.alloc("ub", 64)
        core.vdup(ub, number + 1, "float32", 1)
        core.barrier()
        core.copy(between + 32 * number, ub, 32)
        if flags:
            core.set_cross_flag("mte3", 0, scope)
            core.wait_cross_flag(0, scope)
        core.copy(ub + 32, between + 32 * (1 - number), 32)
        core.barrier()
        core.copy(y + 32 * number, ub + 32, 32)
    return builder.build()


@pytest.mark.parametrize("scope", ["vectors", "all"])
def test_flags_join_cores_of_one_kind(scope):
    assert npusim.run(exchange(scope)).outputs[0][:, 0].tolist() == [2, 1]
    assert "race" in {finding.kind for finding in npusim.check(exchange(scope, False))}


@pytest.mark.parametrize(
    "unit, emit, words",
    [
        ("vector", lambda core: core.wait_cross_flag(0), 'needs a "mix" kernel'),
        ("mix", lambda core: core.wait_cross_flag(16), "0 to 15"),
        ("mix", lambda core: core.set_cross_flag("vector"), "has no vector pipe"),
        ("mix", lambda core: core.set_cross_flag("cube", 0, "vectors"), "a cube core takes"),
    ],
)
def test_a_flag_that_the_core_lacks_is_invalid(unit, emit, words):
    builder = npusim.Builder()
    kernel = builder.kernel("k", unit)
    emit(kernel.group()[0] if unit == "mix" else kernel.core())
    (finding,) = npusim.check(builder.build())
    assert finding.kind == "invalid" and words in finding.message


def test_a_coupled_chip_has_no_mix_kernels():
    with pytest.raises(npusim.Error, match='use "cube"'):
        npusim.Builder("ascend910a").kernel("k", "mix")
    with pytest.raises(npusim.Error, match="has no groups"):
        npusim.run(doubled_product(), chip="ascend910a")
