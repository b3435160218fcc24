import csv
import io

import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.frontends.replay import report
from npusim.frontends.replay.replaying import replay

HEADER = [
    "Name",
    "Type",
    "Duration(us)",
    "Block Dim",
    "HF32 Eligible",
    "Input Shapes",
    "Input Data Types",
    "Input Formats",
]
HEADER += ["Output Shapes", "Output Data Types", "Output Formats"]
X, Y, W = "2,1,32,32,8", "2,3,16,16,8", "25,2,16,8"
ROWS = [
    [
        "t",
        "TransData",
        "10.5",
        "4",
        "NO",
        '"2,3,32,32"',
        "FLOAT",
        "NCHW",
        f'"{X}"',
        "FLOAT",
        "NC1HWC0",
    ],
    [
        "c",
        "Conv2D",
        "20",
        "2",
        "YES",
        f'"{X};{W};24"',
        "FLOAT;FLOAT;FLOAT",
        "NC1HWC0;FRACTAL_Z;NCHW",
        f'"{Y}"',
        "FLOAT",
        "NC1HWC0",
    ],
    [
        "i",
        "Conv2DBackpropInput",
        "20",
        "2",
        "NO",
        f'"4;{W};{Y}"',
        "INT32;FLOAT;FLOAT",
        "NCHW;FRACTAL_Z;NC1HWC0",
        f'"{X}"',
        "FLOAT",
        "NC1HWC0",
    ],
    [
        "f",
        "Conv2DBackpropFilter",
        "20",
        "2",
        "NO",
        f'"{X};4;{Y}"',
        "FLOAT;INT32;FLOAT",
        "NC1HWC0;NCHW;NC1HWC0",
        f'"{W}"',
        "FLOAT",
        "FRACTAL_Z",
    ],
    [
        "=m",
        "MatMulV2",
        "4.5",
        "1",
        "NO",
        '"8,64;32,64"',
        "DT_BF16;DT_BF16",
        "FORMAT_ND;FORMAT_ND",
        '"8,32"',
        "DT_BF16",
        "FORMAT_ND",
    ],
    ["r", "NonMaxSuppression", "20", "4", "NO", '"8"', "FLOAT", "ND", '"8"', "FLOAT", "ND"],
    ["z", "Cast", "5", "1", "NO", '"8"', "COMPLEX64", "ND", '"8"', "INT32", "ND"],
]
CHIP = npusim.load_chip("ascend910b2")


def profile(tmp_path, rows=(HEADER, *ROWS), prefix="", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    (tmp_path / "kernel_details.csv").write_bytes((prefix + text.getvalue()).encode())
    return tmp_path / "kernel_details.csv"


def test_kernels_are_simulated_with_what_was_inferred(tmp_path):
    result = replay(profile(tmp_path), CHIP)
    assert {k["inferred"] for k in result.kernels[1:4]} == {
        "3 to 24 channels, kernel 5x5, stride 2, padding 2"
    }
    specs = (
        TensorSpec((2, 3, 32, 32), "float32", "NC1HWC0"),
        TensorSpec((24, 3, 5, 5), "float32", "FRACTAL_Z"),
    )
    direct = npusim.run(
        ops.Convolution(2, 2, cube_math_type="use_hf32"),
        *specs,
        chip=CHIP.replace({"cube.cores": 2}),
        l2="warm",
    )
    assert result.kernels[1]["measured_us"] == 20
    assert result.kernels[1]["simulated_us"] == pytest.approx(direct.time_us, rel=0.1)
    assert result.kernels[4]["inferred"] == "b transposed" and ",'=m," in "".join(
        report.csv_pieces(result)
    )
    assert [(s["type"], s["share"]) for s in result.to_dict()["skipped"]] == [
        ("NonMaxSuppression", 0.2),
        ("Cast", 0.05),
    ]


def test_a_what_if_chip_changes_the_simulated_time(tmp_path):
    times = [
        replay(profile(tmp_path), chip).to_dict()["simulated_us"]
        for chip in (CHIP, CHIP.replace({"clock_mhz": 900}))
    ]
    assert times[1] > 1.3 * times[0]


def test_op_summary_and_spreadsheet_forms_read_alike(tmp_path):
    clean = [k["simulated_us"] + k["measured_us"] for k in replay(profile(tmp_path), CHIP).kernels]
    header = ["OP NAME", "OP Type", "Task Duration(us)", *HEADER[3:]]
    rows = [[*row[:2], row[2].replace(".", ","), *row[3:]] for row in ROWS]
    path = profile(tmp_path, [header, [], *rows], "\ufeffMy profile\n", delimiter=";")
    assert [k["simulated_us"] + k["measured_us"] for k in replay(path, CHIP).kernels] == clean


def test_a_profile_pasted_with_its_code_fence_reads_alike(tmp_path):
    path, chip = profile(tmp_path), npusim.load_chip("ascend910b2")
    clean = report.text(replay(path, chip), True)
    path.write_text(f"```csv\n{path.read_text()}```\n")
    assert report.text(replay(path, chip), True) == clean


def test_a_header_behind_a_hash_is_read_and_an_open_quote_is_named(tmp_path):
    clean = replay(profile(tmp_path), CHIP).to_dict()
    numbered = [[number or "#", *row] for number, row in enumerate([HEADER, *ROWS])]
    assert replay(profile(tmp_path, numbered), CHIP).to_dict() == clean
    path = profile(tmp_path, prefix="# ")
    assert replay(path, CHIP).to_dict() == clean
    path.write_text(path.read_text() + 'a,Cast,5,1,NO,"8\nb,Cast,5,1,NO,8\n')
    with pytest.raises(npusim.Error, match="line 9: a quote"):
        replay(path, CHIP)


@pytest.mark.parametrize(
    "row, words",
    [
        ("a,Relu,5,1,NO,8,16,FLOAT,ND,8,16,FLOAT,ND", "line 9: the row has 13 cells, but .* 11"),
        ("a,Relu,5,4 cores,NO,8,FLOAT,ND,8,FLOAT,ND", "line 9: the Block Dim is '4 cores'"),
    ],
)
def test_a_cell_that_would_be_lost_is_an_error(tmp_path, row, words):
    path = profile(tmp_path)
    path.write_text(path.read_text() + row)
    with pytest.raises(npusim.Error, match=words):
        replay(path, CHIP)


def test_a_row_of_sums_is_no_kernel(tmp_path):
    clean = replay(profile(tmp_path), CHIP)
    with pytest.warns(match="row of sums"):
        assert replay(profile(tmp_path, [HEADER, *ROWS, ["Total", "", "99"]]), CHIP) == clean


@pytest.mark.parametrize(
    "rows, words",
    [
        ([HEADER[:3], ROWS[0][:3]], "line 1: the header lacks Input Shapes"),
        ([HEADER, ["t", "Cast", "soon"]], "line 2: the duration is 'soon'"),
        ([HEADER], "no kernel"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, rows, words):
    with pytest.raises(npusim.Error, match=words):
        replay(profile(tmp_path, rows), CHIP)


def row(kind, inputs, output, formats, time="100"):
    """In float16. `formats` has those of the inputs, then the output's."""
    *given, made = formats.split(";")
    types = ";".join(["FLOAT16"] * len(given))
    return ["k", kind, time, "0", "NO", inputs, types, ";".join(given), output, "FLOAT16", made]


IMAGE, FRACTAL = "NC1HWC0;NC1HWC0", "NC1HWC0;FRACTAL_Z;NC1HWC0"


@pytest.mark.parametrize(
    "given, inferred",
    [
        (("Conv2DV2", "2,8,9,9;4,8,3,3", "2,4,9,9", "NCHW;NCHW;NCHW"), "kernel 3x3, stride 1"),
        (("Conv2D", "2,2,17,17,16;14,1,16,16", "2,1,17,17,16", FRACTAL), "kernel 1x7"),
        (("Conv2D", "1,1,224,224,16;256,1,16,16", "1,1,14,14,16", FRACTAL), "stride 16, padding 0"),
        (
            ("Conv2D", "1,1,32,32,16;13,1,16,16", "1,1,16,16,16", "NC1HWC0;FRACTAL_Z_C04;NC1HWC0"),
            "4 to 16 channels, kernel 7x7, stride 2",
        ),
        (
            ("Conv3DBackpropInputV2", "4,8,3,3,3;1,4,5,9,9", "1,8,5,9,9", "NCDHW;NCDHW;NCDHW"),
            "8 to 4 channels, kernel 3x3x3",
        ),
        (("Dilation", "2,1,7,7,16", "2,1,13,13,16", IMAGE), "dilations 2"),
        (("AvgPool", "2,1,9,9,16", "2,1,9,9,16", IMAGE), "kernel 3x3, stride 1, padding 1"),
        (("MatMulCommon", "40,64;32,64", "40,32", "ND;ND;ND"), "b transposed"),
        (("BatchMatMulNd", "3,64,40;3,64,32", "3,40,32", "ND;ND;ND"), "a transposed"),
        (("MatMulV2", "48,64;4,2,16,16", "48,32", "ND;FRACTAL_NZ;ND"), "b transposed"),
        (("ReduceMax", "4,5,6", "4,5", "ND;ND"), "axes (2,)"),
        (("TransposeNOD", "4,5,6", "6,4,5", "ND;ND"), "perm (2, 0, 1)"),
    ],
)
@pytest.mark.parametrize("chip", ["ascend910b2", "ascend950"])
def test_what_a_profile_leaves_out_is_inferred(tmp_path, chip, given, inferred):
    (kernel,) = replay(profile(tmp_path, [HEADER, row(*given)]), npusim.load_chip(chip)).kernels
    assert inferred in kernel["inferred"] and kernel["simulated_us"] > 0


def test_totals_come_first_and_slow_kernels_are_worth_tuning(tmp_path):
    rows = [
        row("Relu", "4096,1024", "4096,1024", "ND;ND", "9"),
        row("Sigmoid", "4096,512", "4096,512", "ND;ND", "400"),
        row("Relu", "4096,1024", "4096,1024", "ND;ND", "9"),
    ]
    result = replay(profile(tmp_path, [HEADER, *rows]), CHIP)
    data = result.to_dict()
    assert [(t["type"], t["count"], t["measured_us"]) for t in data["types"]] == [
        ("Sigmoid", 1, 400),
        ("Relu", 2, 18),
    ]
    assert [t["type"] for t in data["tuning_candidates"]] == ["Sigmoid"]
    assert report.text(result).startswith("type") and "worth tuning" in report.text(result)


def test_an_input_is_warm_after_the_kernel_that_wrote_it(tmp_path):
    rows = [row(kind, "4096,1024", "4096,1024", "ND;ND") for kind in ("Relu", "Abs")]
    cold, warm = replay(profile(tmp_path, [HEADER, *rows]), CHIP).kernels
    assert (cold["l2"], warm["l2"]) == ("cold", "warm")
    assert warm["simulated_us"] < cold["simulated_us"]
