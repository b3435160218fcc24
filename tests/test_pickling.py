"""Results and programs cross to other processes, with all their views."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from tests import helpers as h

CASES = [
    (ops.ConvolutionBackward(padding=1), [(2, 8, 9, 9), (2, 4, 9, 9), (8, 4, 3, 3)]),
    (ops.Attention(causal=True), [(1, 2, 40, 16)] * 3),
    (ops.Softmax(), [(300, 70)]),
]


def copied(value):
    return pickle.loads(pickle.dumps(value))


def views(result, folder):
    result.save_trace(folder / "trace.json", full=True)
    result.save_report(folder / "report.html")
    files = [(folder / name).read_text() for name in ("trace.json", "report.html")]
    return [result.to_dict(), str(result), result.explain(), *files]


@pytest.mark.parametrize(("op", "shapes"), CASES)
def test_a_copy_of_a_program_has_its_text_numbers_and_views(op, shapes, tmp_path):
    arrays = [h.normal(np.random.default_rng(0), shape, "float16") for shape in shapes]
    lowered = npusim.lower(op, *(TensorSpec(shape, "float16") for shape in shapes))
    lowered.save(tmp_path / "program.npu")
    for program in lowered, npusim.load_program(tmp_path / "program.npu"):
        copy = copied(copied(program))
        assert str(copy) == str(program)
        result, again = npusim.run(program, *arrays), copied(npusim.run(copy, *arrays))
        np.testing.assert_array_equal(again.outputs[0], result.outputs[0])
        assert views(again, tmp_path) == views(result, tmp_path)


def test_a_copy_keeps_the_tiling_that_was_asked_for():
    tiling = {"m": 32}
    program = npusim.lower(ops.MatMul(), *[TensorSpec((256, 256), "float16")] * 2, tiling=tiling)
    tiling["m"] = 64
    assert str(copied(program)) == str(program)


@pytest.mark.parametrize("options", [{}, {"step": True, "fuse": True}])
def test_a_network_runs_in_a_pool_of_processes(options, tmp_path):
    (tmp_path / "net.csv").write_text("name,op,m,n,k\na,linear,4,64,32\nb,linear,4,10,64\n")
    network = npusim.load_network(tmp_path / "net.csv", **options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(npusim.run, network).result()
    assert views(result, tmp_path) == views(npusim.run(network), tmp_path)
