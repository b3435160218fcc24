"""A quick, seeded part of benchmarks/opinfo.py."""

import random

import pytest

from benchmarks import opinfo
from npusim import ops
from npusim.frontends.pytorch import recording


def verdicts(names, dtype, count=1):
    return list(opinfo.sweep(names, dtype, count, seed=0))


@pytest.mark.parametrize("dtype", opinfo.TYPES)
def test_pytorchs_samples_give_no_wrong_value_and_no_raw_exception(dtype):
    names = random.Random(dtype).sample(sorted(opinfo.entries()), 30 if dtype == "float32" else 10)
    found = verdicts(names, dtype)
    faults = [(o.sample.name, o.detail) for o in found if o.verdict in ("wrong", "raw")]
    assert not faults and any(outcome.verdict == "right" for outcome in found)


@pytest.mark.parametrize(
    "name, rule, verdict",
    [
        ("tanh", lambda site, x: ops.Mul()(ops.Tanh()(x), 1.0003), "wrong"),
        ("tanh_backward", lambda site, dy, y: dy, "wrong"),
        ("tanh", lambda site, x: x.missing, "raw"),
    ],
)
def test_the_sweep_finds_a_faulty_rule(name, rule, verdict, monkeypatch):
    monkeypatch.setitem(recording.RULES, name, rule)
    assert [outcome.verdict for outcome in verdicts(["tanh"], "float32")] == [verdict]
