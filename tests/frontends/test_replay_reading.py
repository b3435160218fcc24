import json
import tracemalloc

import pytest

import npusim
from npusim.base import csvfile, limits
from npusim.frontends.replay import replaying, report
from npusim.frontends.replay.profile import read_profile
from npusim.frontends.replay.replaying import replay
from tests.frontends.test_cli import cli
from tests.frontends.test_replay import CHIP, HEADER, profile, row

SIZE = "4096,1024"


def relu(time="100", kind="Relu"):
    return row(kind, SIZE, SIZE, "ND;ND", time)


def task(kind, core, time):
    return ["k", kind, time, "0", *["N/A"] * 7, core]


def times(path):
    return [launch.time_us for launch in read_profile(path)]


@pytest.mark.parametrize("column", ["Accelerator Core", "Task Type"])
def test_the_share_is_of_the_ai_cores_time(tmp_path, column):
    rows = [
        [*HEADER, column],
        [*relu("30"), "AI_VECTOR_CORE"],
        [*relu("10", "NonMaxSuppression"), "MIX_AIV"],
        task("hcom_allReduce_", "COMMUNICATION", "500"),
        [*relu("40", "MoeDistributeDispatchV2"), "MIX_AIV"],
        [*relu("2", "MatmulAllReduce"), "MIX_AIC"],
        task("allgatherAicpuKernel", "AI_CPU", "1"),
        [*relu("70", "Cast"), "AI_CPU"],
        task("DecodeJpeg", "DVPP", "9"),
        ["k", "DSAGenBitMask", "3", "0", "NO", "", "", "", "4096", "UINT8", "ND", "DSA_SQE"],
    ]
    result = replay(profile(tmp_path, rows), CHIP)
    data = result.to_dict()
    assert (data["replayed_share"], data["measured_us"], data["ai_core_us"]) == (0.75, 30, 40)
    assert data["other_us"] == {"communication": 543, "ai_cpu": 70, "dvpp": 9, "dsa": 3}
    assert [s["type"] for s in data["skipped"]] == ["NonMaxSuppression"]
    assert [k["engine"] for k in data["kernels"]] == ["ai_core", "dsa"]
    assert "75.0% of the AI cores' time" in report.text(result)
    assert "communication 543.0 us" in report.text(result)


def test_without_that_column_the_type_tells_the_engine(tmp_path):
    kinds = ["HcomAllGather", "DSARandomUniform", "GetNext", "BroadcastTo", "ReduceAll", "Scatter"]
    launches = read_profile(profile(tmp_path, [HEADER, *(relu(kind=kind) for kind in kinds)]))
    assert [own.engine for own in launches] == ["communication", "dsa", "ai_cpu", *["ai_core"] * 3]


@pytest.mark.parametrize("cell", ["N/A", "", "nan"])
def test_a_row_without_a_duration_is_left_out_with_a_warning(tmp_path, cell):
    with pytest.warns(match="line 3 has no duration"):
        assert times(profile(tmp_path, [HEADER, relu("1"), relu(cell), relu("2")])) == [1, 2]


def test_many_such_rows_get_one_warning(tmp_path):
    with pytest.warns(match=r"9 rows have no duration .* lines 3, 4, 5, 6, 7, \.\.\.") as caught:
        times(profile(tmp_path, [HEADER, relu(), *[relu("N/A")] * 9]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "rows",
    [
        [[*HEADER, "Accelerator Core"], task("N/A", "N/A", "5"), task("hcom_x", "HCCL", "5")],
        [[*HEADER, "Accelerator Core"], *[task("N/A", "AI_CORE", "5")] * 1500],
        [[*HEADER, "Accelerator Core"], task("Relu", "AI_CORE", "5")],
        [HEADER[:4], relu()[:4]],
    ],
)
def test_a_profile_of_level_0_is_refused_with_the_settings_that_it_needs(tmp_path, rows):
    with pytest.raises(npusim.Error, match=r"line [12]: .*profiler_level=Level1.*--task-time=l1"):
        replay(profile(tmp_path, rows), CHIP)


@pytest.mark.parametrize(
    "cells, values",
    [
        (["1,313", "10.5"], [1313, 10.5]),
        (["1,313", "53.741", "313.886"], [1313, 53.741, 313.886]),
        (["1.313", "10,5"], [1313, 10.5]),
        (["1,313", "10,5"], [1.313, 10.5]),
        (["1,234,567", "1,313.5", "1 313.5", "2.5e3"], [1234567, 1313.5, 1313.5, 2500]),
        (["1.234.567", "1.313,5", "0,125"], [1234567, 1313.5, 0.125]),
    ],
)
def test_the_other_durations_tell_what_a_comma_is(tmp_path, cells, values):
    assert times(profile(tmp_path, [HEADER, *map(relu, cells)])) == values


@pytest.mark.parametrize("others, value", [(["2,500"], 1.313), (["20", "35"], 1313)])
def test_a_guess_at_the_decimal_mark_is_told(tmp_path, others, value):
    with pytest.warns(match=f"'1,313' is read as {value} us"):
        assert times(profile(tmp_path, [HEADER, *map(relu, ["1,313", *others])]))[0] == value


@pytest.mark.parametrize("cell", ["1,2,3", "1.2.3,4", "-5", "5 ms"])
def test_a_malformed_duration_is_refused(tmp_path, cell):
    with pytest.raises(npusim.Error, match=f"line 2: the duration is '{cell}'"):
        times(profile(tmp_path, [HEADER, relu(cell)]))


@pytest.mark.parametrize(
    "micro, encoding", [("μ", "utf-8"), ("µ", "cp1252"), ("μ", "gbk"), ("μ", "utf-16")]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
def test_any_encoding_and_line_ending_is_streamed(tmp_path, monkeypatch, micro, encoding, ending):
    monkeypatch.setattr(csvfile, "_CHUNK_BYTES", 7)
    path = profile(tmp_path, [HEADER, relu("1"), relu("2")])
    lines = path.read_text().replace("(us)", f"({micro}s)").splitlines()
    path.write_bytes(ending.join(lines).encode(encoding))
    assert [(own.line, own.time_us) for own in read_profile(path)] == [(2, 1), (3, 2)]


def test_a_file_that_is_no_profile_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "file"
    with pytest.raises(npusim.Error, match="cannot read"):
        times(path)
    for data, words in [(b"a\n\0", "line 2: this is not text"), (b"a" * 2**21, "line 1: .* more")]:
        path.write_bytes(data)
        with pytest.raises(npusim.Error, match=words):
            times(path)
    monkeypatch.setattr(limits, "PROFILE_FILE_BYTES", limits.MIB)
    with pytest.raises(npusim.Error, match="the limit is 1 MiB"):
        times(path)


@pytest.mark.parametrize("column, key", [("Device_id", "device"), ("Step Id", "step")])
def test_each_device_and_step_has_its_own_l2_and_totals(tmp_path, column, key):
    rows = [[*relu("1"), "0"], [*relu("2", "Abs"), "1"], [*relu("4", "Neg"), "0"]]
    result = replay(profile(tmp_path, [[*HEADER, column], *rows]), CHIP)
    assert [k["l2"] for k in result.kernels] == ["cold", "cold", "warm"]
    assert [(p[key], p["measured_us"]) for p in result.to_dict()["parts"]] == [("0", 5), ("1", 2)]
    assert "the sum of 2 parts" in report.text(result)


def test_files_that_were_joined_stay_apart_and_may_differ_in_their_columns(tmp_path):
    second = [["\ufeffExtra", *HEADER], ["7", *relu("2", "Abs")]]
    data = replay(profile(tmp_path, [HEADER, relu("1"), *second]), CHIP).to_dict()
    assert [(p["header_line"], p["measured_us"]) for p in data["parts"]] == [(1, 1), (3, 2)]
    assert [k["l2"] for k in data["kernels"]] == ["cold", "cold"]


def test_slices_go_on_in_the_order_of_their_numbers_and_other_files_stay_apart(tmp_path):
    kinds = {"op_summary_slice_10_b.csv": "Abs", "op_summary_slice_9_a.csv": "Relu", "b.csv": "Neg"}
    paths = [
        profile(tmp_path, [HEADER, relu(kind=kind)]).rename(tmp_path / name)
        for name, kind in kinds.items()
    ]
    kernels = json.loads(cli("replay", *paths, "--json").stdout)["kernels"]
    assert [(k["type"], k["l2"], k["part"]) for k in kernels] == [
        ("Relu", "cold", 0),
        ("Abs", "warm", 0),
        ("Neg", "cold", 1),
    ]
    with pytest.raises(npusim.Error, match="given twice"):
        replay([paths[0]] * 2, CHIP)


def long_profile(tmp_path, count):
    rows = (row(kind, "64", "64", "ND;ND", "2") for kind in ("Relu", "Abs", "Neg") * (count // 3))
    return profile(tmp_path, [HEADER, *rows])


def test_windows_and_batches_do_not_change_the_result(tmp_path, monkeypatch):
    path = long_profile(tmp_path, 99)
    whole = replay(path, CHIP)
    table = "".join(report.csv_pieces(whole))
    monkeypatch.setattr(replaying, "_WINDOW", 16)
    monkeypatch.setattr(replaying, "_MARGIN", 4)
    monkeypatch.setattr(report, "_BATCH", 10)
    result = replay(path, CHIP)
    assert json.loads("\n".join(report.json_lines(result))) == whole.to_dict()
    assert "".join(report.csv_pieces(result)) == table


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(replaying, "_WINDOW", 200)
    monkeypatch.setattr(replaying, "_MARGIN", 10)
    monkeypatch.setattr(csvfile, "_CHUNK_BYTES", 4096)
    peaks = []
    for count in (3, 2100, 8400):
        path = long_profile(tmp_path, count)
        tracemalloc.start()
        assert replay(path, CHIP, each_kernel=False).to_dict()["count"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_change_is_projected_from_the_measured_times(tmp_path):
    path = profile(tmp_path, [HEADER, relu("100"), row("Exp", "64", "64", "ND;ND", "3")])
    same = json.loads(cli("replay", path, "--json").stdout)
    change = "--set", "hbm.bandwidth=200GB/s"
    slower = json.loads(cli("replay", path, "--json", *change).stdout)
    assert [own["projected_us"] for own in (same, *same["kernels"])] == [103, 100, 3]
    for old, new in zip(same["kernels"], slower["kernels"], strict=True):
        ratio = new["simulated_us"] / old["simulated_us"]
        assert new["projected_us"] == pytest.approx(old["measured_us"] * ratio)
    assert slower["projected_us"] == sum(k["projected_us"] for k in slower["kernels"]) > 200
    assert "projected" in cli("replay", path, *change).stdout
    assert "projected" not in cli("replay", path).stdout


def test_setting_the_cores_that_the_chip_has_projects_no_change(tmp_path):
    held = relu()
    held[HEADER.index("Block Dim")] = "2"
    words = "--json", "--set", f"vector.cores={CHIP.vector.cores}"
    data = json.loads(cli("replay", profile(tmp_path, [HEADER, held]), *words).stdout)
    assert data["projected_us"] == 100
