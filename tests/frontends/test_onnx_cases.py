"""ONNX's own backend cases, through `load_network`."""

import re

import pytest

from npusim.frontends.onnx.rules import RULES
from tests.frontends.onnx_cases import DEPARTURES, all_cases, assert_numbers, expected, loaded


@pytest.fixture(scope="module")
def cases():
    """Those of one op that we read."""
    return [
        case
        for case in all_cases()
        if len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in RULES
        and not re.search("expanded|e8m0|test_scan_sum", case.name)
    ]


def test_every_case_gives_its_shapes(cases, tmp_path):
    assert len(cases) > 1000
    for case in cases:
        network, _ = loaded(case, tmp_path)
        assert not network.skipped, case.name
        shapes = [spec.shape for spec in network.outputs.values()]
        assert shapes == [array.shape for array in expected(case)], case.name


def test_a_sample_of_the_cases_gives_their_numbers(cases, tmp_path):
    for case in (case for case in cases[::4] if not DEPARTURES.search(case.name)):
        assert_numbers(case, *loaded(case, tmp_path))
