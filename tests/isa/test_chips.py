from pathlib import Path

import numpy as np
import pytest

import npusim
from npusim import ops
from npusim.isa.chip import KEYS
from npusim.isa.chipfile import PRESETS, sources
from tests import helpers as h

CLEAN = (
    'base = "ascend910b2"\nclock_mhz = 2000\n[l1]\nsize = "1MiB"\n[hbm]\nbandwidth = "1.6TB/s"\n'
)


def load(tmp_path, content):
    path = tmp_path / "mine.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return npusim.load_chip(path)


@pytest.mark.parametrize(
    "name, cube, vector, mhz, l0c, l1, ub, l2",
    [
        ("ascend910a", 32, 32, 1000, 256, 1024, 256, 32),
        ("ascend910b1", 24, 48, 1850, 128, 512, 192, 192),
        ("ascend910b2", 24, 48, 1800, 128, 512, 192, 192),
        ("ascend910b3", 20, 40, 1800, 128, 512, 192, 192),
        ("ascend910b4", 20, 40, 1650, 128, 512, 192, 96),
        ("ascend950", 36, 72, 1800, 256, 512, 248, 128),
    ],
)
def test_presets_have_the_published_sizes(name, cube, vector, mhz, l0c, l1, ub, l2):
    chip = npusim.load_chip(name)
    keys = ("cube.cores", "vector.cores", "clock_mhz", "l0c.size", "l1.size", "ub.size", "l2.size")
    assert [chip[key] for key in keys] == [
        cube,
        vector,
        mhz,
        l0c << 10,
        l1 << 10,
        ub << 10,
        l2 << 20,
    ]


@pytest.mark.parametrize("name", PRESETS)
def test_every_parameter_names_its_source(name):
    kinds = {sources(name)[key].partition(":")[0] for key in KEYS}
    papers = {"Liao", "Jouppi", "Antepara", "pto-isa", "dies"}
    assert kinds <= {"platform", "mskpp", "profiles", "vendor", "fitted", "assumed", *papers}


def test_replace_leaves_the_rest_and_the_original():
    chip = npusim.load_chip("ascend910b2")
    more = chip.replace({"l1.size": "1MiB", "cube.cores": 32})
    assert (more["l1.size"], more["cube.cores"], chip["cube.cores"]) == (2**20, 32, 24)
    assert more["hbm.bandwidth"] == chip["hbm.bandwidth"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.upper(),
        f"```toml\n{CLEAN}```\n",
        "My chip, second try\n\n" + CLEAN.replace("\n", "\n\n"),
        "Chip: a what-if\n" + CLEAN,
        CLEAN.replace(" = ", "\t=\t").replace("\n", ";\n"),
        CLEAN.replace(" = ", ";"),
        CLEAN.replace(" = ", "\t").replace('"', ""),
        'version = 1\nbase = "ascend910b2"\nclock_mhz = 2000\nl1 = '
        '{size = 1048576}\n"hbm.bandwidth" = 1.6e12',
    ],
)
def test_a_file_reads_however_it_was_saved(tmp_path, content):
    expected = npusim.load_chip("ascend910b2").replace(
        {"clock_mhz": 2000, "l1.size": 2**20, "hbm.bandwidth": 16e11}
    )
    chip = load(tmp_path, content)
    assert [chip[key] for key in KEYS] == [expected[key] for key in KEYS]


@pytest.mark.parametrize(
    "line, words",
    [
        ('l1.szie = "1MiB"', "did you mean 'l1.size'"),
        ('l1.size = "big"', "l1.size is 'big', but must be a number with a unit"),
        ("l1.size = 16", "1024"),
        ("cube.cores = 2.5", "cube.cores is 2.5"),
        ("cube.cores = true", "cube.cores is True"),
        ("cube.cores = 100000", "1024"),
        ("clock_mhz = nan", "finite"),
        ("version = 2", "this npusim reads 1"),
        ('features = ["nd2nz"]', "no way out of L0C"),
        ('features = ["warp"]', "fixpipe"),
        ("hbm.efficiency = true", "hbm.efficiency is True"),
        ('routes = "!c04"', "routes is '!c04'"),
        ('routes = ["c04",  # and\ncube.cores = 2', "lacks its ]"),
        ('name = "big" cube.cores = 32', "a line has one key = value"),
        ("; cube.cores = 32", "write # instead"),
        ("just some words", "expected key = value|unknown chip key"),
        ('base = "ascend950"', "also on line 1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    with pytest.raises(npusim.Error, match=f"mine.toml, line 3: .*({words})"):
        load(tmp_path, f'base = "ascend910b2"\n\n{line}\n')


@pytest.mark.parametrize(
    "line", ["cube cores = 32", "L1 size: 1MiB", "hbm bandwidth 800GB/s", "dtypes: float16"]
)
def test_a_badly_written_first_setting_is_not_taken_for_a_title(tmp_path, line):
    with pytest.raises(npusim.Error, match="line 1"):
        load(tmp_path, f'{line}\nbase = "ascend910b2"')


def test_a_comment_within_a_list_hides_no_item(tmp_path):
    chip = load(tmp_path, "base = ascend910b2\nroutes = [c04,  # first\n  post_dilation]")
    assert chip.routes == ("c04", "post_dilation")


def test_keys_that_no_preset_sets_can_be_left_out(tmp_path):
    preset = Path(npusim.isa.__file__).parent / "presets" / "ascend910b2.toml"
    chip = load(tmp_path, preset.read_text())
    assert "cube_core_rate" not in preset.read_text() and chip["hbm.cube_core_rate"] == 1000
    assert chip["mte.load3d_cycles"] == chip["mte.load3d_stride_cycles"] == 0


def test_a_file_that_is_its_own_base_or_has_none_is_refused(tmp_path):
    with pytest.raises(npusim.Error, match="circle") as refusal:
        load(tmp_path, 'base = "mine.toml"')
    assert str(refusal.value).count("line 1") == 1
    with pytest.raises(npusim.Error, match="is missing"):
        load(tmp_path, "clock_mhz = 1000")


def test_features_decide_the_lowering_and_names_do_not(tmp_path):
    chip = load(
        tmp_path,
        'base = "ascend950"\nroutes = ["post_dilation"]\nfeatures = [\n  "coupled", # one core\n '
        ' "l0c_to_ub",\n]',
    )
    op = ops.ConvolutionBackward(stride=2)
    result = h.assert_gradients(
        op,
        h.conv_inputs(np.random.default_rng(0), op, (2, 20, 6, 6), (9, 20, 1, 1), "float32"),
        chip=chip,
    )
    assert {"TransData", "Dilation"} <= set(h.names(result))
    assert not any(kernel.busy["fixpipe"] for kernel in result.kernels)


def test_a_version_1_chip_file_still_opens():
    chip = npusim.load_chip(Path(__file__).parent / "stored" / "chip_v1.toml")
    assert (chip.name, chip["l1.size"], chip["cube.cores"], chip["hbm.bandwidth"]) == (
        "stored",
        2**20,
        12,
        9e11,
    )


def test_the_key_for_tiling_is_dropped_with_a_word(tmp_path):
    chip, path = npusim.load_chip("ascend910b2"), tmp_path / "old.toml"
    path.write_text('base = "ascend910b2"\nname = "ascend910b2"\nscalar.tiling_cycles = 9\n')
    with pytest.warns(UserWarning, match="line 3: scalar.tiling_cycles is left out"):
        assert npusim.load_chip(path).scalar == chip.scalar
    with pytest.warns(UserWarning, match="scalar.tiling_cycles is left out"):
        assert chip.replace({"scalar.tiling_cycles": 0}) == chip
