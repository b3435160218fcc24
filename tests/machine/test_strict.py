"""What the simulator runs but the hardware would not."""

import pytest

import npusim
from npusim import TensorSpec
from tests import helpers as h
from tests.frontends.test_cli import cli


def program(emit, chip="ascend910b2", unit="vector"):
    builder = npusim.Builder(
        npusim.load_chip(chip).replace({"l0a.size": "1MiB", "l0b.size": "1MiB"})
    )
    x = builder.input("x", TensorSpec((64,), "float32"))
    core = builder.kernel("k", unit).core()
    ub = None
    if unit == "vector":
        ub = core.alloc("ub", 131072)
        for start in range(0, 131072, 32768):
            core.vdup(ub + start, 0, "float32", 1024)
        core.barrier()
    emit(core, ub, x)
    return builder.build()


def flag_twice(core, *_, answered=False):
    for iteration in range(2):
        core.set_flag("mte2", "vector")
        core.wait_flag("mte2", "vector")
        if answered and not iteration:
            core.set_flag("vector", "mte2")
            core.wait_flag("vector", "mte2")


def product(k):
    def emit(core, *_):
        a, b = (core.alloc(memory, 2**18) for memory in ("l0a", "l0b"))
        core.clear(a, 2**18)
        core.clear(b, 2**18)
        core.barrier()
        core.mmad(core.alloc("l0c", 1024), a, b, "float16", 16, 16, k)

    return emit


def tail(count, pad=False):
    def emit(core, ub, x):
        core.copy(ub, x, 20, pad=pad)
        core.barrier()
        core.vmuls(ub + 32, ub, 2, "float32", 1)
        core.vreduce(ub + 64, ub + 32, "sum", "repeat", "float32", count)

    return emit


def add(dtype="float16", blocks=8, repeats=1):
    step = blocks * 32
    return lambda core, ub, _: core.vadd(
        ub, ub, ub, dtype, blocks, repeats, 32, 32, 32, step, step, step
    )


def cast(dtype, old):
    return lambda core, ub, _: core.vcast(ub, ub + 256, dtype, old, 16)


CASES = {
    "one bit": (flag_twice, lambda *given: flag_twice(*given, answered=True)),
    "at most 255": (add(repeats=256), add(repeats=255)),
    "at most 255 times": (add(blocks=2041), add(blocks=2040)),
    "over one loop": (add(blocks=9, repeats=2), add(blocks=8, repeats=2)),
    "cast to float32 first": (add("bfloat16"), add("int16")),
    "no cast between": (cast("bfloat16", "float16"), cast("bfloat16", "float32")),
    "tail of a ragged copy": (tail(8), tail(5)),
    "pad=true": (tail(6), tail(8, pad=True)),
    "at most 4,095": (product(4096), product(4095)),
}


@pytest.mark.parametrize("words", CASES)
def test_each_rule_is_a_finding_that_stops_no_run(words):
    wrong, right = (program(e, unit="cube" if "4,095" in words else "vector") for e in CASES[words])
    (finding,) = npusim.check(wrong, strict=True)
    assert finding.kind == "strict" and words in finding.message
    assert "test_strict.py, line" in finding.message
    assert npusim.check(wrong) == npusim.check(right, strict=True) == []
    assert npusim.run(wrong).cycles > 0


def test_the_generations_differ_in_bfloat16():
    assert npusim.check(program(cast("bfloat16", "float16"), "ascend950"), strict=True) == []
    (finding,) = npusim.check(program(cast("float32", "bfloat16"), "ascend910a"), strict=True)
    assert "has no bfloat16" in finding.message


@pytest.mark.parametrize("count, findings", [(15, 0), (16, 1)])
def test_a_cross_core_flag_counts_to_15(count, findings):
    builder = npusim.Builder()
    cube, *vectors = builder.kernel("k", "mix").group()
    for _ in range(count):
        cube.set_cross_flag("fixpipe")
        for core in vectors:
            core.wait_cross_flag()
    assert len(npusim.check(builder.build(), strict=True)) == findings


def test_the_command_line_takes_strict(tmp_path):
    path = str(tmp_path / "twice.npu")
    program(flag_twice).save(path)
    assert "no faults" in cli("check", path).stdout
    assert "one bit" in cli("check", path, "--strict", code=1).stdout
    ran = cli("run", path, "--strict")
    assert "total on" in ran.stdout and "one bit" in ran.stderr


def compare(dtype, mode):
    return lambda core, ub, _: core.vcmp(ub + 512, ub, ub + 256, mode, dtype, 8)


def reduce(op, span, dtype):
    return lambda core, ub, _: core.vreduce(ub + 512, ub, op, span, dtype, 64)


def transpose(dtype):
    return lambda core, ub, _: core.vtranspose(ub + 4096, ub, dtype, 16, 16, 128, 128)


# With the first generation that has it: 0 is the 910A, 1 the 910B and 2 the 950.
BY_GENERATION = {
    "max with a scalar": (lambda core, ub, _: core.vmaxs(ub, ub, 1, "float32", 8), 1),
    "vbrcb": (lambda core, ub, _: core.vbrcb(ub + 512, ub, "float32", 8), 1),
    "a shift": (lambda core, ub, _: core.vshr(ub, ub, 1, "int32", 8), 1),
    "int32 sums": (add("int32"), 0),
    "int16 sums": (add("int16"), 1),
    "int64 sums": (add("int64"), 2),
    "the order of floats": (compare("float32", "lt"), 0),
    "equal int32": (compare("int32", "eq"), 1),
    "the order of int32": (compare("int32", "lt"), 2),
    "abs of integers": (lambda core, ub, _: core.vabs(ub, ub, "int32", 8), 2),
    "a repeat's max in float16": (reduce("max", "repeat", "float16"), 0),
    "a repeat's max in float32": (reduce("max", "repeat", "float32"), 1),
    "each block's sum in float32": (reduce("sum", "block", "float32"), 1),
    "a 16-bit transpose": (transpose("float16"), 0),
    "a 32-bit transpose": (transpose("float32"), 1),
    "a ragged copy": (lambda core, ub, x: core.copy(ub, x, 20, pad=True), 1),
    "compare and select in one": (lambda core, ub, _: core.veq(ub, ub, ub, "float32", 8), 3),
}


@pytest.mark.parametrize("name", BY_GENERATION)
def test_a_generation_has_its_own_instructions_whatever_the_chip_is_called(name):
    emit, first = BY_GENERATION[name]
    for number, preset in enumerate(h.GENERATIONS):
        renamed = npusim.load_chip(preset).model_copy(update={"name": "mine", "base": preset})
        kinds = [finding.kind for finding in npusim.check(program(emit, renamed), strict=True)]
        assert kinds == ["strict"] * (number < first)


def test_a_feature_gives_a_chip_the_instructions_of_a_later_one():
    chip = npusim.load_chip("ascend910a")
    later = chip.replace({"features": [*chip.features, "full_vector"]})
    assert npusim.check(program(BY_GENERATION["vbrcb"][0], later), strict=True) == []
