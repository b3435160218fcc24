import re
from pathlib import Path

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.base import limits
from tests import helpers as h
from tests.machine.test_shortcuts import some_program, summary

STORED = Path(__file__).parent / "stored" / "program_v1.npu"


def load(tmp_path, text):
    (tmp_path / "kernel.npu").write_bytes(text.encode())
    return npusim.load_program(tmp_path / "kernel.npu")


@pytest.mark.parametrize("seed", range(16))
def test_a_program_round_trips_with_its_chip_numbers_and_cycles(tmp_path, seed):
    program = some_program(seed)
    program.save(tmp_path / "kernel.npu")
    loaded = npusim.load_program(tmp_path / "kernel.npu")
    assert str(loaded) == str(program) == (tmp_path / "kernel.npu").read_text()
    assert (loaded.chip, loaded.inputs, loaded.outputs) == (
        program.chip,
        program.inputs,
        program.outputs,
    )
    assert loaded.workspace_bytes == program.workspace_bytes
    arrays = [h.normal(np.random.default_rng(0), spec.shape, spec.dtype) for spec in program.inputs]
    before, after = npusim.run(program, *arrays), npusim.run(loaded, *arrays)
    assert summary(before) == summary(after)
    assert [a.tobytes() for a in before.outputs] == [a.tobytes() for a in after.outputs]


@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "My kernel\n\n" + text.replace("\n", "  # note\n\n\t"),
        lambda text: text.replace("=", " = "),
        lambda text: re.sub(r"(?m)^\w+|\w+=|l0c|float16", lambda word: word[0].upper(), text),
    ],
)
def test_a_version_1_program_runs_however_it_was_saved(tmp_path, change):
    program, a = (
        load(tmp_path, change(STORED.read_text())),
        h.integers(np.random.default_rng(0), (16, 16)),
    )
    y, nothing = npusim.run(program, a).outputs
    h.assert_exact(y, 2 * h.double(a) @ h.double(a).T)
    assert nothing is None and program.chip["l1.size"] == 2**20
    assert str(program) == str(npusim.load_program(STORED))


def test_any_kernel_name_round_trips(tmp_path):
    builder = npusim.Builder()
    builder.kernel('a "b" # c = d\né', "vector").core().barrier()
    assert load(tmp_path, str(builder.build())).kernels[0].name == 'a "b" # c = d\né'


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("npusim 1", "npusim 2", "line 2: version is '2'"),
        ("npusim 1", "", "line 3: a program starts with"),
        ("mmad", "mmda", "line 19: unknown instruction 'mmda'; did you mean 'mmad'"),
        (" k=16", "", "line 19: mmad needs k"),
        (" k=16", " k=x", "line 19: k is 'x'"),
        ("src=a[0]", "src=b[0]", "line 13: unknown tensor 'b'"),
        ("shape=16,16 dtype=float16", "shape=99999999,99999 dtype=float16", r"line \d+: .*HBM"),
    ],
)
def test_an_error_names_its_line(tmp_path, old, new, words):
    with pytest.raises(npusim.Error, match=words):
        load(tmp_path, STORED.read_text().replace(old, new))


JUNK = [
    "",
    "=",
    '"',
    "[",
    "]",
    "#",
    "-1",
    "0",
    "1e9",
    "9" * 30,
    "999999999",
    "nan",
    "\0",
    "é",
    ",",
    "core",
    "l0c",
    "true",
    "\\",
    "1,2",
]


@pytest.mark.parametrize("seed", range(10))
def test_fuzzed_text_gives_only_errors_with_a_line(tmp_path, seed):
    rng, refused = np.random.default_rng(seed), 0
    pool = npusim.lower(ops.MaxPool(2), TensorSpec((1, 2, 2, 2), "float16"))
    text = [STORED.read_text(), str(pool)][seed % 2]
    for _ in range(200):
        words = re.findall(r"\w+|\W", text)
        for _ in range(rng.integers(1, 4)):
            words[rng.integers(len(words))] = h.pick(rng, JUNK if rng.random() < 0.6 else words)
        try:
            program = load(tmp_path, "".join(words))
        except npusim.Error as error:
            assert re.search(r"line \d+", str(error))
            refused += 1
        else:
            if not npusim.check(program):
                arrays = [np.ones(s.storage_shape, h.numpy_dtype(s.dtype)) for s in program.inputs]
                assert npusim.run(program, *arrays).cycles >= 0
    assert 50 < refused < 200


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.npu").open("wb") as file:
        file.truncate(limits.PROGRAM_FILE_BYTES + 1)
    with pytest.raises(npusim.Error, match="limit is 256 MiB"):
        npusim.load_program(tmp_path / "huge.npu")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "kernel.npu"
    path.write_text("mine")
    with pytest.raises(npusim.Error, match="assembly text"):
        npusim.lower(ops.MatMul(), *[TensorSpec((32768, 32768), "float16")] * 2).save(path)
    assert path.read_text() == "mine" and list(tmp_path.iterdir()) == [path]
