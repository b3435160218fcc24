import csv
import io

import pytest
from matplotlib.image import imread

import npusim
from npusim import TensorSpec, ops
from npusim.base.units import size_text
from npusim.traces.record import Record
from npusim.traces.tables import kernel_csv, text_table


def result(name="fc"):
    specs = [TensorSpec(shape, "float16") for shape in ((24, 64), (64, 32))]
    return npusim.run(npusim.Network([(name, ops.MatMul(), specs)]))


def test_printing_gives_a_table_of_kernels():
    lines = str(result()).splitlines()
    assert (
        lines[2].split()[:4] == ["fc", "MatMul", "1", f"{result().cycles:,}"]
        and "total" in lines[-1]
    )


def test_the_explanation_has_the_figures():
    text = result().explain()
    for words in (
        "bound by",
        "waited for",
        "gm>l1 7 KiB",
        "L2 hit rate 0%",
        "l0c 4 KiB of 128 KiB",
        "padding: 25%",
        "m=24",
    ):
        assert words in text


def test_names_stay_text():
    assert "<b>" not in result("<b>")._repr_html_() and "&lt;b&gt;" in result("<b>")._repr_html_()
    assert "\x1b" not in str(result("\x1b[2J"))
    for name in ("=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1"):
        assert list(csv.reader(io.StringIO(kernel_csv(result(name)))))[1][0] == "'" + name


def test_the_timeline_shows_the_cube_at_work(tmp_path):
    npusim.run(ops.MatMul(), *[TensorSpec((1024, 1024), "float16")] * 2).plot_timeline(
        tmp_path / "t.png"
    )
    pixels = (imread(tmp_path / "t.png")[..., :3] * 255).round()
    assert (pixels == (0xD5, 0x5E, 0)).all(-1).mean() > 0.01


@pytest.mark.parametrize("save", ["save_trace", "save_report", "plot_timeline"])
def test_a_path_that_cannot_be_written_is_an_error(tmp_path, save):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder.png").mkdir()
    for path in (tmp_path / "file" / "out.png", tmp_path / "folder.png"):
        with pytest.raises(npusim.Error, match="cannot write"):
            getattr(result(), save)(path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder.png"]


def test_a_comparison_lists_the_chips_differences_and_the_layers_that_changed_most():
    sides = {"small": 64, "large": 1024}
    specs = {name: [npusim.TensorSpec((n, n), "float16")] * 2 for name, n in sides.items()}
    network = npusim.Network([(name, npusim.ops.MatMul(), own) for name, own in specs.items()])
    chip = npusim.load_chip("ascend910b2")
    a, b = (npusim.run(network, chip=own) for own in (chip, chip.replace({"cube.cores": 2})))
    lines = [line.split() for line in a.compare(b, most=1).splitlines()]
    assert ["cube.cores:", "24", "->", "2"] in lines and [
        "and",
        "1",
        "more:",
        "+0.00",
        "us",
    ] in lines
    (row,) = (line for line in lines if line[:1] == ["large"])
    assert f"{b.kernels[1].time_us - a.kernels[1].time_us:+.2f}" in row
    assert "B: total on ascend910b2 with cube.cores=2" in a.compare(b)


def test_jupyter_shows_a_long_result_as_its_summary():
    page = npusim.run(npusim.load_network("resnet18"))._repr_html_()
    assert "costliest" in page and "<tr>" not in page and page.count("\n") < 25


def test_the_timeline_adds_up_the_kernels_no_more_often_for_more_layers(tmp_path, monkeypatch):
    """Adding them up for each layer would make it quadratic."""
    sums, cycles = [], Record.cycles.fget
    monkeypatch.setattr(Record, "cycles", property(lambda r: sums.append(r) or cycles(r)))
    specs, counts = [TensorSpec((16, 16), "float16")] * 2, []
    for layers in (50, 500):
        timed = npusim.run(npusim.Network([(f"l{n}", ops.MatMul(), specs) for n in range(layers)]))
        sums.clear()
        timed.plot_timeline(tmp_path / "t.png")
        counts.append(len(sums))
    assert 0 < counts[0] == counts[1]


def test_a_table_is_no_wider_than_its_cells_and_leaves_them_as_they_are():
    rows = [["007", "1,024.50", ""], ["", "1e3", "True"]]
    assert text_table(["name", "us", "note"], rows, ("name", "note")).splitlines() == [
        "name        us  note",
        "----  --------  ----",
        "007   1,024.50",
        "           1e3  True",
    ]
    assert text_table(["a", "b"], []) == "a  b\n-  -"
    assert text_table(["a"], [[""], ["x"]]) == "a\n-\n\nx"


def test_sizes_have_four_digits_and_a_binary_unit():
    sizes = [size_text(n) for n in (900, 1536, 123_456_789, 2**36)]
    assert sizes == ["900 Bytes", "1.5 KiB", "117.7 MiB", "64 GiB"]
