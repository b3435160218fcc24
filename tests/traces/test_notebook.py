"""What a notebook shows, and the pictures of layouts."""

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.isa import pack

SPECS = [TensorSpec((32, 32), "float16")] * 2


def test_each_object_has_a_view_in_which_names_stay_text():
    chip = npusim.load_chip("ascend910b2").model_copy(update={"name": "<b>"})
    program = npusim.lower(ops.MatMul(), *SPECS, chip=chip)
    for thing, words in ((chip, "192 KiB"), (program, "mmad dst"), (npusim.run(program), "MatMul")):
        assert words in thing._repr_html_() and "&lt;b&gt;" in thing._repr_html_()
        assert "<b>" not in thing._repr_html_()
    view = TensorSpec((1, 20, 4, 4), "float16", "NC1HWC0")._repr_html_()
    assert "(1, 2, 4, 4, 16)" in view and "image/png" in view


def test_without_a_path_a_plot_gives_its_figure(tmp_path):
    network = npusim.Network([(ops.MatMul(), SPECS)])
    sweep = npusim.sweep(network, {"cube.cores": [1, 2]}, workers=1)
    for plot in (SPECS[0].plot, npusim.run(network).plot_timeline, sweep.plot, sweep.plot_pareto):
        assert plot()._repr_png_().startswith(b"\x89PNG")
    assert SPECS[0].plot(tmp_path / "x.svg") is None and (tmp_path / "x.svg").exists()
    assert TensorSpec((0, 3), "float16").plot().axes


@pytest.mark.parametrize(
    "spec",
    [
        TensorSpec((1, 20, 5, 5), "float16", "NC1HWC0"),
        TensorSpec((20, 20), "float32", "FRACTAL_NZ"),
        TensorSpec((20, 18, 1, 3), "float16", "FRACTAL_Z"),
        TensorSpec((16, 4, 1, 2), "float16", "FRACTAL_Z", groups=4),
        TensorSpec((20, 3, 3, 3), "float16", "FRACTAL_Z_C04"),
    ],
    ids=repr,
)
def test_the_picture_has_the_order_and_the_padding_of_pack(spec):
    drawn = spec.plot().axes[0].images[0].get_array()
    stored = pack(np.ones(spec.shape), spec).ravel()
    np.testing.assert_array_equal(np.ma.getmaskarray(drawn), stored[drawn.data.astype(int)] == 0)
    assert drawn.size == stored.size
