"""The model against times measured on silicon."""

import json
from collections import defaultdict

import numpy as np
import pytest

import npusim
from benchmarks import accuracy, fit, llm_calls, steps
from benchmarks.many_chips import rows_of
from benchmarks.measured import WORKLOADS
from npusim.isa.chip import KEYS
from npusim.isa.chipfile import sources


def test_whole_steps_that_were_left_out_of_the_fit():
    runs = [accuracy.points(workload) for workload in WORKLOADS if workload.is_step]
    assert min(map(accuracy.replayed_share, runs)) >= 0.97
    assert max(map(accuracy.excess, runs)) <= 0.02
    assert np.mean(list(map(accuracy.weighted_error, runs))) <= 0.30
    assert np.mean([abs(accuracy.total_error(run)) for run in runs]) <= 0.22


@pytest.mark.parametrize("preset, most", [("ascend910b2", 0.25), ("ascend950", 0.30)])
def test_calls_that_were_left_out_of_the_fit(preset, most):
    own = (workload for workload in WORKLOADS if workload.calls and workload.preset == preset)
    assert np.median(accuracy.errors(sum(map(accuracy.points, own), []))) <= most


def test_single_kernels_and_the_cubes_busy_time():
    own = sum((accuracy.points(w, left_out=False) for w in WORKLOADS if w.taken_from), [])
    for unit, most in (("cube", 0.20), ("vector", 0.27)):
        assert accuracy.errors([p for p in own if p.case.unit == unit]).mean() <= most
    profiled = [w for w in WORKLOADS if w.name in ("alexnet_910a", "alexnet_910b2", "llm_910b4")]
    own = sum((accuracy.points(workload, left_out=False) for workload in profiled), [])
    cubes = [p.busy_us["cube"] / us for p in own if (us := p.case.busy_us.get("cube"))]
    assert np.median(np.abs(np.subtract(cubes, 1))) <= 0.10


@pytest.mark.parametrize(
    "name, most", [("alexnet_910a", 0.25), ("alexnet_910b2", 0.32), ("llm_910b4", 0.15)]
)
def test_steps_as_we_lower_them(name, most):
    ours, measured = steps.captured_us(name)
    assert ours == pytest.approx(measured, rel=most)


def test_mobilenets_backward_pass_responds_to_the_chip():
    network, chip = npusim.load_network("mobilenet_v2", 32), npusim.load_chip("ascend910b2")
    faster = chip.replace({"cube.cores": 48})
    assert npusim.run(network, chip=faster).time_us < 0.98 * npusim.run(network).time_us


@pytest.mark.parametrize("name", json.loads(fit.LEFT_OUT.read_text()))
def test_what_is_marked_as_fitted_is_what_the_script_fits(name):
    (workload,) = (workload for workload in WORKLOADS if workload.name == name)
    parameters, chip = fit.GENERATIONS[workload.generation], workload.chip()
    own = [p for p in parameters if p.of(workload)]
    of_one_chip = (key for key in KEYS if not key.startswith("server."))  # links have their own fit
    marked = {key for key in of_one_chip if sources(workload.preset)[key].startswith("fitted")}
    fitted = {key for p in own for key in p.changes(1)}
    assert marked == fitted == set(json.loads(fit.LEFT_OUT.read_text())[name])
    assert len(parameters) <= 12 and all(p.least <= chip[p.key] <= p.most for p in own)


def test_decoding_8_bit_and_expert_calls():
    """The shortest three of each kind on each chip. The benchmark has them all."""
    kinds = defaultdict(list)
    for row in sorted(rows_of("llm_calls"), key=lambda row: float(row["time_us"])):
        kinds[row["call"], row["chip"]].append(row)
    rows = [row for own in kinds.values() for row in own[:3]]
    ratios = np.array([llm_calls.Point(row, llm_calls.simulated(row)).ratio for row in rows])
    assert np.median(np.abs(ratios - 1)) <= 0.20 and ratios.max() < 2
