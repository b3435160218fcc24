"""The presets against the kernels measured on silicon."""

import numpy as np
import pytest

from benchmarks import fit
from benchmarks.measured import busy_us, rows
from npusim.isa.chip import KEYS
from npusim.isa.chipfile import sources


@pytest.mark.parametrize("unit, most", [("cube", 0.15), ("vector", 0.25)])
def test_mean_error_of_the_kernel_times(unit, most):
    assert (
        np.mean(
            [abs(row.simulate().time_us / row.time_us - 1) for row in rows() if row.unit == unit]
        )
        <= most
    )


def test_median_error_of_the_cubes_busy_time():
    errors = [
        busy_us(row.simulate(), "cube") / row.busy_us["cube"] - 1
        for row in rows()
        if "cube" in row.busy_us
    ]
    assert np.median(np.abs(errors)) <= 0.10


@pytest.mark.parametrize("parameters", fit.GENERATIONS.values())
def test_what_is_marked_as_fitted_is_what_the_script_fits(parameters):
    assert len(parameters) <= 10
    for chip in {chip for p in parameters for chip in p.chips}:
        marked = {key for key in KEYS if sources(chip)[key] == "fitted"}
        assert marked == {p.key for p in parameters if chip in p.chips}
