"""The views of a run on many chips, and of one that the host holds up."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

import npusim
from tests.frontends.language import small


def run(folder, chip=small.CHIP, **options):
    network = npusim.load_network(small.written(folder), step=True, seq=8, **options)
    return npusim.run(network, chip=chip)


def traced(result, folder):
    """Its events, and its slices by process and thread. Those of a thread never overlap."""
    result.save_trace(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    names = {
        (e["pid"], e.get("tid")): e["args"].get("name")
        for e in events
        if e["ph"] == "M" and "name" in e["args"]
    }
    tracks = defaultdict(list)
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], e["dur"])):
        tracks[names[event["pid"], None].split(",")[0], names[event["pid"], event["tid"]]].append(
            event
        )
    for slices in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(slices))
    return events, tracks


@pytest.mark.parametrize("most_spelt_out", [20_000, 10])
def test_each_distinct_rank_has_its_streams_and_each_send_an_arrow(
    tmp_path, monkeypatch, most_spelt_out
):
    monkeypatch.setattr("npusim.traces.schedule.MOST_SPELT_OUT", most_spelt_out)
    result = run(tmp_path, accumulate=5, parallel={"tp": 2, "pp": 2, "dp": 2})
    events, tracks = traced(result, tmp_path)
    for rank in ("rank 0", "rank 4"):
        assert all(tracks[rank, stream] for stream in ("kernels", "tp", "dp"))
        assert len(tracks[rank, "pp"]) == 5 and len(tracks[rank, "passes"]) == 10
    arrows = defaultdict(dict)
    for event in (e for e in events if e.get("cat") == "send"):
        arrows[event["id"]][event["ph"]] = event
    assert len(arrows) == 10
    assert all(
        a["s"]["pid"] != a["f"]["pid"] and a["s"]["ts"] < a["f"]["ts"] for a in arrows.values()
    )
    result.save_report(tmp_path / "report.html")
    assert result.plot_timeline().axes and "stream" in result.table() and result.table("layer")


def test_the_trace_shows_the_hosts_queue_and_the_devices_gaps(tmp_path):
    def views(op_us):
        result = run(tmp_path, small.CHIP.replace({"host.op_us": op_us}))
        events, tracks = traced(result, tmp_path)
        launches, kernels = (
            next(x for (_, name), x in tracks.items() if name == own) for own in ("host", "kernels")
        )
        assert [e["dur"] for e in launches] == pytest.approx([op_us] * len(launches), abs=1e-3)
        gaps = kernels[0]["ts"] + sum(b["ts"] - a["ts"] - a["dur"] for a, b in pairwise(kernels))
        assert gaps == pytest.approx(result.breakdown["idle"], abs=0.2)
        return gaps, max(e["args"]["ops"] for e in events if e["name"] == "host's queue")

    (few_gaps, long_queue), (many_gaps, no_queue) = views(0.1), views(100)
    assert few_gaps < 1 < 1000 < many_gaps and long_queue > 50 and no_queue == 0
