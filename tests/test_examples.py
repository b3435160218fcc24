import runpy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import npusim
from examples import matmul_steps, race, train_cnn

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    "name, words",
    [
        ("vector_add", "bound by gm>ub"),
        ("matmul_steps", "many cores"),
        ("softmax", "Softmax"),
        ("linear_gelu", "LinearGelu"),
        ("layer_norm_backward", "LayerNormBackward"),
        ("race", "set_flag src=vector dst=mte3"),
        ("train_cnn", "us of simulated kernels"),
    ],
)
def test_the_example_runs(name, words, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert words in capsys.readouterr().out


def test_the_flag_that_the_checker_names_is_the_fix():
    (finding,) = npusim.check(race.build())
    assert "set_flag src=vector dst=mte3 id=0" in finding.message and not npusim.check(
        race.build(fixed=True)
    )


def test_each_matmul_step_is_faster_than_the_last():
    serial, buffered, spread = (
        npusim.run(matmul_steps.build(*step)).cycles for step in matmul_steps.STEPS.values()
    )
    assert serial > 1.3 * buffered > 5 * spread


def test_the_loss_follows_pytorchs():
    ours, theirs = (
        train_cnn.train(context) for context in (npusim.pytorch.offload(), nullcontext())
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert len(ours) == 20 and ours[-1] < 0.1 * ours[0]
