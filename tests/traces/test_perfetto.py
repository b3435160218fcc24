"""Perfetto's trace processor is a separate download, so the format is checked strictly here."""

import json
from collections import Counter, defaultdict

import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.traces import perfetto
from tests import helpers as h

FIELDS = {
    "M": {"name": str, "pid": int, "args": dict},
    "X": {"name": str, "cat": str, "pid": int, "tid": int, "ts": float, "dur": float, "args": dict},
    "C": {"name": str, "pid": int, "ts": float, "args": dict},
    "s": {"name": str, "cat": str, "pid": int, "tid": int, "ts": float, "id": int},
    "f": {"name": str, "cat": str, "pid": int, "tid": int, "ts": float, "id": int, "bp": str},
    "i": {"name": str, "pid": int, "s": str},
}


def saved(result, tmp_path, **options):
    """The trace, once it has passed the rules of the Trace Event Format that Perfetto enforces."""
    result.save_trace(tmp_path / "trace.json", **options)
    trace = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)
    tracks, flows = defaultdict(list), defaultdict(dict)
    for event in trace["traceEvents"]:
        assert all(isinstance(event[key], kind) for key, kind in FIELDS[event["ph"]].items()), event
        if event["ph"] == "X":
            assert event["dur"] >= 0
            tracks[event["pid"], event["tid"]].append(
                (round(event["ts"] * 1000), round(event["dur"] * 1000))
            )
        elif event["ph"] in "sf":
            assert event["ph"] not in flows[event["id"]]
            assert (round(event["ts"] * 1000), 0) == tracks[event["pid"], event["tid"]][-1], (
                "a flow needs its slice"
            )
            flows[event["id"]][event["ph"]] = event["ts"]
    named = {(e["pid"], e["tid"]) for e in trace["traceEvents"] if e["name"] == "thread_name"}
    assert named == set(tracks)
    for slices in map(sorted, tracks.values()):
        assert all(
            ts + dur <= later for (ts, dur), (later, _) in zip(slices, slices[1:], strict=False)
        )
    assert all(flow["s"] <= flow["f"] for flow in flows.values())
    return trace


def layer(chip):
    shapes = (4, 48, 20, 20), (4, 32, 20, 20), (48, 32, 3, 3)
    return npusim.run(
        ops.ConvolutionBackward(padding=1), *(TensorSpec(s, "float16") for s in shapes), chip=chip
    )


@pytest.mark.parametrize("chip", h.GENERATIONS)
def test_slices_add_up_to_the_busy_times(tmp_path, chip):
    result = layer(chip)
    events = saved(result, tmp_path)["traceEvents"]
    threads = {
        (e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"
    }
    micros, cycles, slices = Counter(), Counter(), Counter()
    for event in (e for e in events if e["ph"] == "X"):
        micros[threads[event["pid"], event["tid"]]] += event["dur"]
        cycles[threads[event["pid"], event["tid"]]] += event["args"]["cycles"]
        slices[threads[event["pid"], event["tid"]]] += event["dur"] > 0
    assert cycles["kernels"] == result.cycles
    for pipe in result.kernels[0].busy:
        busy = sum(kernel.busy[pipe] * kernel.cores for kernel in result.kernels)
        assert cycles[pipe] == round(busy)
        lost_ns = (busy / result.chip.clock_mhz - micros[pipe]) * 1000
        assert -1 < lost_ns <= 0.502 * slices[pipe]
    assert sum(e["ph"] == "s" for e in events) == sum(e["name"] == "wait_flag" for e in events) > 0


def test_the_hbm_counter_integrates_to_the_hbm_bytes(tmp_path):
    result = layer("ascend910b2")
    samples = [
        (e["ts"], e["args"]["GB/s"])
        for e in saved(result, tmp_path)["traceEvents"]
        if e["name"] == "HBM bandwidth"
    ]
    moved = sum(
        (end - at) * rate * 1000 for (at, rate), (end, _) in zip(samples, samples[1:], strict=False)
    )
    assert moved == pytest.approx(sum(kernel.hbm_bytes for kernel in result.kernels), rel=0.01)
    assert max(rate for _, rate in samples) <= result.chip.hbm.bandwidth / 1e9 + 0.01


def test_resnet50_stays_under_50_mb_and_says_what_is_left_out(tmp_path):
    trace = saved(npusim.run(npusim.load_network("resnet50", batch=32)), tmp_path)
    assert (tmp_path / "trace.json").stat().st_size < 50e6
    assert (
        "left out" in trace["otherData"]["left_out"]
        and trace["otherData"]["not_simulated"]["ReLU"] == 49
    )
    assert "MaxPoolGradWithMask" in {event["name"] for event in trace["traceEvents"]}


def test_chosen_layers_come_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr(perfetto, "BUDGET_BYTES", 100_000)
    specs = [TensorSpec((1024, 1024), "float16")] * 2
    result = npusim.run(npusim.Network([(name, ops.MatMul(), specs) for name in ('"a"\n', "b")]))
    events = saved(result, tmp_path, full=["b"])["traceEvents"]
    shown = {e["args"]["layer"]: e["args"]["shown"] for e in events if e.get("cat") == "kernel"}
    assert shown["b"] == "all" and shown['"a"\n'].startswith("core ")
    with pytest.raises(npusim.Error, match="unknown layer 'c'"):
        result.save_trace(tmp_path / "trace.json", full=["c"])


def test_each_kernel_lies_within_its_layer_and_each_layer_within_its_phase(tmp_path):
    result = npusim.run(npusim.load_network("alexnet", 1, forward=True))
    result.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels, layers, phases = (
        [event for event in events if event.get("cat") == kind]
        for kind in ("kernel", "layer", "phase")
    )

    def around(inner, outers):
        end = inner["ts"] + inner["dur"]
        (outer,) = (o for o in outers if o["ts"] <= inner["ts"] and end <= o["ts"] + o["dur"])
        return outer

    for event, kernel in zip(kernels, result.kernels, strict=True):
        layer = around(event, layers)
        assert (layer["name"], around(layer, phases)["name"]) == (kernel.layer, kernel.phase)
    held = [event["args"]["MiB"] for event in events if event["name"] == "HBM in use"]
    assert max(held) == pytest.approx(result.peak_hbm_bytes / 2**20, abs=1e-3)


def test_a_kernel_too_long_to_record_shows_a_sample_at_its_true_speed(tmp_path):
    x = npusim.TensorSpec((1, 2, 32768, 64), "float16")
    result = npusim.run(npusim.ops.Attention(causal=True), x, x, x)
    result.save_trace(tmp_path / "trace.json")
    found = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (kernel,) = (event for event in found if event.get("cat") == "kernel")
    assert kernel["args"]["shown"].endswith("in a sample of its loops")
    longest = max(event["args"]["cycles"] for event in found if event.get("name") == "mmad")
    assert 16 <= longest <= 2048
    result.plot_timeline(tmp_path / "timeline.png")
    result.save_report(tmp_path / "report.html")
