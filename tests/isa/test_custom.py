"""An instruction of the user's own, from its class to kernels, assembly text and chip keys."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from npusim.isa import BinaryInstruction, UnaryInstruction, chip
from npusim.isa.instructions import MNEMONICS
from npusim.ops import maths

EXAMPLE = Path(__file__).parents[2] / "examples/native_gelu.py"
X = np.random.default_rng(0).standard_normal((64, 1000)).astype("float16")
SOUND = {"mnemonic": "vmine", "apply": abs, "cycles_each": lambda self, chip: 4}


@pytest.fixture(autouse=True, scope="module")
def forgotten_afterwards():
    before = set(MNEMONICS)
    yield
    chip._DECLARED.clear()
    for mnemonic in set(MNEMONICS) - before:
        del MNEMONICS[mnemonic]


@pytest.mark.parametrize("preset", ["ascend910a", "ascend910b2", "ascend950"])
def test_the_example_gives_pytorchs_gelu_at_the_cost_of_its_key(preset, tmp_path):
    op = runpy.run_path(str(EXAMPLE))["NativeGelu"]()
    slow = npusim.load_chip(preset).replace({"vector.gelu_cycles": 64})
    result, program = npusim.run(op, X, chip=preset), npusim.lower(op, X, chip=slow)
    expected = torch.nn.functional.gelu(torch.from_numpy(X).float(), approximate="tanh")
    np.testing.assert_allclose(result.outputs[0], expected, rtol=1e-3, atol=1e-6)
    assert npusim.check(program, strict=True) == []
    program.save(tmp_path / "gelu.npu")
    loaded = npusim.run(npusim.load_program(tmp_path / "gelu.npu"), X)
    assert loaded.cycles == npusim.run(program).cycles > result.cycles
    assert "vector.gelu_cycles=64" in str(loaded)
    np.testing.assert_array_equal(loaded.outputs[0], result.outputs[0])


def test_the_example_shows_what_it_saves(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    built, *native = (float(line.split()[-2]) for line in capsys.readouterr().out.splitlines())
    assert native == sorted(set(native)) and native[1] < 0.7 * built


def test_one_of_two_sources_serves_an_op_the_builder_a_chip_file_and_a_sweep(tmp_path):
    for factor in (1, 2):  # a notebook's cell that is run again

        class Vhypot(BinaryInstruction):
            mnemonic = "vhypot"
            chip_keys = {"vector.hypot_cycles": 8}

            def apply(a, b, factor=factor):
                return np.hypot(a, b) * factor

            def cycles_each(self, chip):
                return chip["vector.hypot_cycles"]

        @dataclass(frozen=True)
        class Length(ops.Elementwise):
            def formula(self, x):
                return maths.apply(Vhypot, x, 4.0)

        assert npusim.run(Length(), np.array([3], "float32")).outputs[0] == 5 * factor
    builder = npusim.Builder()
    core = builder.kernel("own", "vector").core()
    core.vhypot(*[core.alloc("ub", 32)] * 3, "float32", 1)
    assert "vhypot dst=ub[0]" in str(builder.build())
    (tmp_path / "c.toml").write_text('base = "ascend950"\nvector.hypot_cycles = 3\n')
    assert npusim.load_chip(tmp_path / "c.toml")["vector.hypot_cycles"] == 3
    network = npusim.Network([(Length(), [TensorSpec((2**20,), "float32")])])
    with ThreadPoolExecutor(1) as pool:
        rows = npusim.sweep(network, {"vector.hypot_cycles": [2, 200]}, executor=pool).rows
    assert rows[0]["time_us"] < rows[1]["time_us"]
    with pytest.raises(npusim.Error, match="vector.hypot_cycles is -1"):
        npusim.load_chip("ascend950").replace({"vector.hypot_cycles": -1})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "must be v and then"),
        ({"mnemonic": "vexp"}, "an instruction already"),
        ({"mnemonic": "vmine"}, "needs apply"),
        (
            SOUND | {"chip_keys": {"l1.size": 1}},
            "a new chip key is 'l1.size'",
        ),
        (SOUND | {"chip_keys": ["vector.mine"]}, r"chip_keys of Mine is \['vector.mine'\].*a dict"),
        (
            SOUND | {"apply": lambda self, src: src},
            r"takes \(self, src\), but must be apply\(src\)",
        ),
        (SOUND | {"apply": np.hypot}, r"np.hypot, but must be like apply\(src\)"),
        (SOUND | {"cycles_each": 4}, "cycles_each of Mine is 4, but must be a function"),
        (SOUND | {"cycles_each": lambda chip: 4}, r"must be cycles_each\(self, chip\)"),
    ],
)
def test_a_faulty_class_is_refused_and_changes_nothing(body, words):
    before = dict(MNEMONICS)
    with pytest.raises(npusim.Error, match=words):
        type("Mine", (UnaryInstruction,), body)
    assert before == MNEMONICS


def plus_its_source(**changes):
    instruction = type("Mine", (UnaryInstruction,), SOUND | changes)

    @dataclass(frozen=True)
    class Plus(ops.Elementwise):
        def formula(self, x):
            return maths.apply(instruction, x) + x

    return Plus()


def test_an_apply_that_writes_to_its_source_leaves_the_buffer_as_it_was():
    x = X.astype("float32")
    op = plus_its_source(apply=lambda src: np.multiply(src, 2, out=src))
    np.testing.assert_array_equal(npusim.run(op, x).outputs[0], 3 * x)


@pytest.mark.parametrize(
    ("apply", "words"),
    [
        (lambda src: None, "None"),
        (lambda src: 1.5, "1.5"),
        (lambda src: src.sum(), ""),
        (lambda src: src[..., :1], r"float32 of shape \(.*1,?\)"),
        (lambda src: src * 1j, "complex64"),
    ],
)
def test_an_apply_that_gives_no_number_for_each_element_is_refused(apply, words):
    with pytest.raises(npusim.Error, match=f"apply of Mine gives {words}.*source's shape"):
        npusim.run(plus_its_source(apply=apply), X)


@pytest.mark.parametrize("cycles", ["4", None, True, -1, float("nan"), float("inf")])
def test_cycles_that_are_no_amount_are_refused(cycles):
    op = plus_its_source(cycles_each=lambda self, chip: cycles)
    with pytest.raises(npusim.Error, match=f"cycles_each of Mine gives {cycles!r}, .* 0 to 1e9"):
        npusim.run(op, TensorSpec((64,), "float32"))
