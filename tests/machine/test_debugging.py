"""`debug` shows what each instruction wrote, and when."""

import json

import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from tests.frontends.test_cli import cli

CHIPS = ("ascend910a", "ascend910b2", "ascend950")


def small(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype("float16") for shape in shapes]


def padded(matrix, like):
    return np.pad(matrix, [(0, n - m) for m, n in zip(matrix.shape, like.shape, strict=True)])


def wrote(stops, *mnemonics):
    return [stop.wrote for stop in stops if stop.mnemonic in mnemonics]


@pytest.mark.parametrize("chip", CHIPS)
def test_an_mmad_wrote_the_product_of_the_tiles_that_were_loaded(chip):
    a, b = small((20, 40), (40, 24))
    how = {"kernel": "MatMul", "chip": chip, "tiling": {"cores": 1}}
    stops = list(npusim.debug(ops.MatMul(), a, b, **how))
    in_l1, in_l0 = wrote(stops, "nd2nz", "copy")[:2], wrote(stops, "load2d")
    for tile, matrix in zip([*in_l1, *in_l0], [a, b, a, b.T], strict=True):
        assert tile.dtype == np.float16
        np.testing.assert_array_equal(tile, padded(matrix, tile))
    (product,) = wrote(stops, "mmad")
    assert (product.shape, product.dtype) == ((32, 32), np.float32)
    np.testing.assert_array_equal(product, padded(a @ b, product))
    assert all(tile is None for tile in wrote(stops, "set_flag", "wait_flag"))


@pytest.mark.parametrize("chip", CHIPS)
def test_a_load3d_wrote_im2col(chip):
    x, w = small((1, 16, 7, 7), (16, 16, 3, 3))
    op, last = ops.Convolution(stride=2, padding=1), "Conv2D"
    stops = npusim.debug(op, x, w, kernel=last, chip=chip, tiling={"cores": 1})
    columns = torch.nn.functional.unfold(torch.from_numpy(x).float(), 3, padding=1, stride=2)
    by_tap = columns[0].reshape(16, 9, 16).permute(2, 1, 0).reshape(16, 144)
    np.testing.assert_array_equal(np.hstack(wrote(stops, "load3d")), by_tap)


@pytest.mark.parametrize("chip", CHIPS)
def test_it_follows_each_kernel_of_a_backward_pass_at_the_traces_times(chip, tmp_path):
    arrays = small((1, 20, 4, 4), (1, 18, 12, 12), (20, 18, 3, 3))
    op = ops.ConvolutionBackward(stride=3, output_mask=(True, True, False))
    how, names = {"chip": chip}, set()
    cases = [(op, arrays, {"route": {"dx": route}}) for route in ("plain", "composed")]
    cases.append((ops.TransData("NC1HWC0"), arrays[:1], {}))
    for op, arrays, more in cases:
        result, origin = npusim.run(op, *arrays, **how, **more), 0
        result.save_trace(tmp_path / "trace.json", full=True)
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        mhz = result.chip.clock_mhz
        slices = {
            (e["args"]["text"], round(e["ts"] * mhz), e["args"]["cycles"])
            for e in events
            if "text" in e.get("args", {})
        }
        for number, kernel in enumerate(result.kernels):
            for core in {0, kernel.cores - 1}:
                stops = npusim.debug(op, *arrays, kernel=number, core=core, **how, **more)
                for stop in (stop for stop in stops if stop.wrote is not None):
                    assert (stop.text, origin + stop.start, stop.end - stop.start) in slices
                    names.add(kernel.name.replace("3D", "2D"))
            origin += kernel.cycles
    assert names >= {"TransData", "Dilation", "Conv2DBackpropInput", "Conv2DBackpropFilter"}


def test_a_stop_reads_memory_as_it_was_then():
    a, b = small((16, 16), (16, 16))
    stops = list(npusim.debug(ops.MatMul(), a, b))
    first, last = stops[0], stops[-1]
    np.testing.assert_array_equal(first.read("l1", 0, 256, "float16"), a.ravel())
    assert np.isnan(first.read("l0c", 0, 256, "float32")).all()
    assert np.isnan(first.read("c", 0, 256, "float16")).all()
    np.testing.assert_array_equal(last.read("L0A", 32, 16, np.float16), a[1])
    np.testing.assert_array_equal(last.read("c", 0, 256, "float16"), (a @ b).ravel())
    for arguments, words in (
        (("ub", 0, 1, "int8"), "is a cube core, which has no ub; it has l1, l0a"),
        (("gm", 0, 1, "int8"), "unknown memory 'gm'"),
        (("l0a", 65535, 1, "float16"), "count is 1"),
        (("l1", -1, 1, "int8"), "offset is -1"),
    ):
        with pytest.raises(npusim.Error, match=words):
            last.read(*arguments)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_mix_kernels_cores_see_each_others_tiles(chip):
    q, k, v = (x / 4 for x in small(*[(1, 1, 32, 16)] * 3))
    result = npusim.run(ops.Attention(), q, k, v, chip=chip, tiling={"cores": 1})
    stores = []
    for core in range(result.kernels[0].cores):
        stops = list(
            npusim.debug(ops.Attention(), q, k, v, core=core, chip=chip, tiling={"cores": 1})
        )
        stores += [stop.wrote.reshape(-1, 16) for stop in stops if "dst=y[" in stop.text]
        assert all(stop.wrote.dtype != np.uint8 for stop in stops if stop.mnemonic == "copy")
        assert "attention.py, line" in stops[-1].origin
    np.testing.assert_array_equal(np.vstack(stores), result.outputs[0][0, 0])


def test_a_loop_runs_as_often_as_its_values_say():
    builder = npusim.Builder()
    count = builder.input("count", TensorSpec((1,), "int32"))
    core = builder.kernel("counted", "vector").core()
    core.loop(count, "int32", nominal=1, most=8)
    core.vdup(core.alloc("ub", 32), 2.0, "float32", 1)
    core.end_loop()
    stops = npusim.debug(builder.build(), np.array([3], "int32"))
    fills = [stop for stop in stops if stop.mnemonic == "vdup"]
    assert len({stop.start for stop in fills}) == 3
    assert fills[0].wrote.tolist() == [[2.0] * 8] and "test_debugging.py" in fills[0].origin


def test_it_takes_networks():
    a, b = small((16, 16), (16, 16))
    step = npusim.pytorch.capture(
        lambda x, y: x.relu() @ y, [*map(torch.from_numpy, (a, b))], backward=False
    )
    alone = npusim.Network([(ops.Relu(), [TensorSpec((4,), "float16")]), (ops.MatMul(), [a, b])])
    for network, values in (
        (step, {"input0": a, "input1": b}),
        (alone, {"0.x": a[0, :4], "1.a": a.clip(0), "1.b": b}),
    ):
        (product,) = wrote(npusim.debug(network, values, kernel=1), "mmad")
        np.testing.assert_array_equal(product, a.clip(0) @ b)


@pytest.mark.parametrize(
    ("inputs", "arguments", "words"),
    [
        ([TensorSpec((8,), "float16")], {}, "needs arrays"),
        (small(8), {"kernel": 1}, "kernel is 1, but must be a whole number from -1 to 0"),
        (small(8), {"kernel": "Rely"}, "allowed: Relu"),
        (small(8), {"core": 1}, "core is 1"),
    ],
)
def test_a_mistake_is_refused_at_the_call(inputs, arguments, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.debug(ops.Relu(), *inputs, **arguments)


def test_the_inputs_are_those_at_the_call():
    a, b = small((16, 16), (16, 16))
    expected, stops = a @ b, npusim.debug(ops.MatMul(), a, b)
    a[:] = 0
    np.testing.assert_array_equal(wrote(stops, "mmad")[0], expected)


def test_the_command_refuses_to_list_past_the_last_instruction():
    said = cli("debug", "MatMul", "16x16", "16x16", "--first", "99", code=1)
    assert "first is 99" in said.stderr


def test_the_command_lists_the_stops_or_writes_the_page(tmp_path):
    assert "mmad dst=l0c[0]" in cli("debug", "MatMul", "16x16", "16x16").stdout
    said = cli("debug", "MatMul", "16x16", "16x16", "--out", str(tmp_path)).stdout
    assert "instructions are shown" in said and (tmp_path / "core.html").exists()
