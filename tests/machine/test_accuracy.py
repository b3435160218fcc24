"""The model against times measured on silicon, with each workload left out of the fit."""

import json

import numpy as np
import pytest

from benchmarks import accuracy, fit
from benchmarks.measured import WORKLOADS
from npusim.isa.chip import KEYS
from npusim.isa.chipfile import sources


def test_whole_steps_that_were_left_out_of_the_fit():
    steps = [accuracy.points(workload) for workload in WORKLOADS if not workload.calls]
    assert min(map(accuracy.replayed_share, steps)) >= 0.95
    assert accuracy.error(sum(steps, []), "cube") <= 0.17
    assert accuracy.error(sum(steps, []), "vector") <= 0.28
    assert np.mean([abs(accuracy.total_error(step)) for step in steps]) <= 0.14


@pytest.mark.parametrize("preset, most", [("ascend910b2", 0.18), ("ascend950", 0.30)])
def test_calls_that_were_left_out_of_the_fit(preset, most):
    own = (workload for workload in WORKLOADS if workload.calls and workload.preset == preset)
    assert accuracy.error(sum(map(accuracy.points, own), [])) <= most


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_what_is_marked_as_fitted_is_what_the_script_fits(workload):
    parameters, chip = fit.GENERATIONS[workload.generation], workload.chip()
    own = [p for p in parameters if p.of(workload)]
    marked = {key for key in KEYS if sources(workload.preset)[key] == "fitted"}
    assert (
        marked == {p.key for p in own} == set(json.loads(fit.LEFT_OUT.read_text())[workload.name])
    )
    assert len(parameters) <= 12 and all(p.least < chip[p.key] < p.most for p in own)
