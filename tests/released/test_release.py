"""What was written against release fe8f1f5, or stored by it, still works."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import npusim
from npusim import ops
from tests import helpers as h
from tests.test_docs import run_blocks

HERE = Path(__file__).parent
PAGES = dict(
    re.findall(r"(?ms)^# (\S+\.md)\n(.*?)(?=^# \S+\.md\n|\Z)", (HERE / "docs.md").read_text())
)


@pytest.mark.parametrize("name", PAGES)
def test_the_docs_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smaller = PAGES[name].replace("sweep resnet50 --batch 32", "sweep resnet18 --batch 2")
    assert run_blocks(smaller) > 0


@pytest.mark.parametrize("path", sorted((HERE / "examples").glob("*.py")), ids=lambda p: p.name)
def test_the_examples_run(path, tmp_path):
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr


def test_a_stored_convolution_gives_pytorchs_gradients():
    op, program = (
        ops.ConvolutionBackward(2, 1),
        npusim.load_program(HERE / "stored/convolution.npu"),
    )
    arrays = h.conv_inputs(np.random.default_rng(0), op, (1, 3, 6, 6), (4, 3, 3, 3))
    outputs = npusim.run(program, *arrays).outputs
    for actual, expected in zip(outputs, h.conv_gradients(op, *arrays), strict=True):
        h.assert_exact(actual, expected)


def test_a_stored_pool_gives_pytorchs_gradient():
    x = torch.randperm(48).reshape(1, 3, 4, 4).double().requires_grad_()
    y = torch.nn.functional.max_pool2d(x, 2)
    arrays = (t.detach().numpy().astype("f2") for t in (y, x, y))
    (dx,) = npusim.run(npusim.load_program(HERE / "stored/pool.npu"), *arrays).outputs
    h.assert_exact(dx, torch.autograd.grad(y, x, y)[0])
