"""`route` and `tiling`: a bound costs nothing that it need not, and "fastest" is."""

import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from tests.frontends.test_cli import cli

CHIPS = ("ascend910a", "ascend910b2", "ascend950")
SIZES = ("m", "n", "k", "k_l1", "split_k", "cores")
ROUTES = "plain", "composed", "pre_dilation", "post_dilation", "stride_is_kernel", "1x1_batch_1"


def half(*shapes):
    return [TensorSpec(shape, "float16") for shape in shapes]


def convolution(rng, most):
    """The arguments, and the shapes of dy, x and w."""
    kernel, stride = map(int, rng.choice([(1, 1), (1, 2), (3, 1), (3, 2), (4, 4), (5, 3)]))
    batch, channels, filters, out = (int(rng.integers(1, n)) for n in most)
    size = (out - 1) * stride + kernel
    shapes = (batch, filters, out, out), (batch, channels, size, size)
    return {"stride": stride}, (*shapes, (filters, channels, kernel, kernel))


def cube_op(rng):
    arguments, (dy, x, w) = convolution(rng, (9, 150, 150, 24))
    m, n, k = (int(rng.integers(1, 1500)) for _ in range(3))
    return [
        (ops.MatMul(), half((m, k), (k, n))),
        (ops.MatMul(), half((m % 64 + 2, n % 40 + 1, k % 90 + 1), (m % 64 + 2, k % 90 + 1, 24))),
        (ops.Convolution(**arguments), half(x, w)),
        (ops.Conv2DBackpropInput(x[2:], **arguments), half(dy, w)),
        (ops.Conv2DBackpropFilter(w[2:], **arguments), half(dy, x)),
    ][rng.integers(5)]


def on_the_cube(result):
    (kernel,) = (kernel for kernel in result.kernels if kernel.macs)
    return kernel


@pytest.mark.parametrize("seed", range(30))
def test_a_bound_that_the_default_meets_is_no_slower_and_a_tiling_gives_its_kernel_back(seed):
    rng = np.random.default_rng(seed)
    (op, specs), chip = cube_op(rng), CHIPS[seed % 3]

    def kernel(tiling):
        return on_the_cube(npusim.run(op, *specs, chip=chip, tiling=tiling))

    default = kernel(None)
    keys = [key for key in SIZES if rng.random() < 0.6]
    loose = {key: int(default.tiling[key] * rng.choice([1, 1.3, 2, 16])) for key in keys}
    assert kernel(loose).cycles <= default.cycles
    tight = {key: max(default.tiling[key] // 2, 1) for key in keys}
    for found in (default, kernel(tight), kernel("tuned")):
        again = kernel(found.tiling)
        assert (again.tiling, again.cycles) == (found.tiling, found.cycles)
    for key in set(keys) & {"split_k", "cores"}:
        assert kernel(tight).tiling[key] <= tight[key]


@pytest.mark.parametrize("tiling", [{"m": 512}, {"m": 1024, "n": 1024}, {"k": 4096, "k_l1": 9999}])
def test_sizes_mean_at_most(tiling):
    specs = half((1024, 1024), (1024, 1024))
    assert npusim.run(ops.MatMul(), *specs, tiling=tiling).cycles == (
        npusim.run(ops.MatMul(), *specs).cycles
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_fastest_route_is_never_slower_and_all_give_pytorchs_gradients(seed):
    rng = np.random.default_rng(seed)
    arguments, shapes = convolution(rng, (3, 20, 20, 7))
    arrays = [rng.integers(-2, 3, shape).astype("float16") for shape in shapes]
    window = [arguments["stride"]] * 2, [0, 0], [1, 1], False, [0, 0], 1, [True, True, False]
    tensors = (torch.from_numpy(array).float() for array in arrays)
    expected = torch.ops.aten.convolution_backward(*tensors, None, *window)[:2]

    def cycles(**choice):
        op = ops.ConvolutionBackward(**arguments)
        result = npusim.run(op, *arrays, chip=CHIPS[seed % 3], **choice)
        for ours, theirs in zip(result.outputs, expected, strict=False):
            np.testing.assert_array_equal(ours, theirs.numpy())
        return result.cycles

    fastest, forced = cycles(route="fastest"), []
    for route in (None, *ROUTES, *({key: name} for name in ROUTES for key in ("dx", "dw"))):
        try:
            forced.append(cycles(route=route))
        except npusim.Error as error:
            assert "does not apply" in str(error)
    assert len(forced) >= 7 and fastest <= min(forced)
    cycles(tiling={"m": 16, "dw": {"cores": 1}})


PATCHES = ops.ConvolutionBackward(stride=4), *half((4, 96, 56, 56), (4, 3, 224, 224), (96, 3, 4, 4))


def routes_of(result):
    return {kernel.name: kernel.route for kernel in result.kernels}


def test_a_kernel_names_its_route_and_explain_names_a_faster_one(tmp_path):
    result, plain = npusim.run(*PATCHES), npusim.run(*PATCHES, route={"dx": "plain"})
    names = "ReduceSum", "Dilation", "Conv2DBackpropInput", "Conv2DBackpropFilter"
    assert [routes_of(result)[name] for name in names] == [None, *["pre_dilation"] * 2, "plain"]
    assert "route: pre_dilation" in result.explain()
    assert f"route={{'dx': 'plain'}}, {plain.time_us:,.1f} us" in result.explain()
    assert "route={" not in plain.explain() and "queues" not in plain.explain()
    npusim.lower(
        ops.ConvolutionBackward(stride=4), *half((1, 8, 2, 2), (1, 3, 8, 8), (8, 3, 4, 4))
    ).save(tmp_path / "p.npu")
    assert (
        routes_of(npusim.run(npusim.load_program(tmp_path / "p.npu")))["Dilation"] == "pre_dilation"
    )


@pytest.mark.parametrize("step", [False, True])
def test_a_network_takes_them_for_all_by_layer_and_by_module(step):
    network = npusim.load_network("resnet18", step=step)

    def dx(**choice):
        kernels = npusim.run(network, **choice).kernels
        return {k.layer: k for k in kernels if k.name == "Conv2DBackpropInput"}

    one, other = "layer2.0.downsample.0", "layer3.0.downsample.0"
    assert {k.route for k in dx(route="plain").values()} == {"plain"}
    found = dx(route={one: {"dx": "plain"}}, tiling={"layer1": {"m": 32}, "layer1.1": {"m": 16}})
    assert (found[one].route, found[other].route) == ("plain", "post_dilation")
    assert 16 < found["layer1.0.conv1"].tiling["m"] <= 32
    assert found["layer1.1.conv1"].tiling["m"] <= 16
    assert found["layer2.1.conv1"].tiling == dx()["layer2.1.conv1"].tiling
    assert max(k.cores for k in dx(tiling={"dx": {"cores": 2}}).values()) == 2


def test_the_fastest_route_speeds_a_step_up_and_sweeps():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 96, 4, 4))
    images = torch.empty(4, 3, 224, 224, requires_grad=True)
    network = npusim.pytorch.capture(model, images, autocast="float16")
    fastest = npusim.run(network, route={"0": "fastest"})
    assert fastest.cycles == npusim.run(network, route="plain").cycles < npusim.run(network).cycles
    assert "route={'0': {'dx': 'plain'}}" in npusim.run(network).explain()
    (row,) = npusim.sweep(network, [{}], route="fastest", workers=1).rows
    assert row["time_us"] == fastest.time_us


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ({"route": {"conv9": "plain"}}, "did you mean 'conv1'"),
        ({"route": {"conv1": "plane"}}, "did you mean 'plain'"),
        ({"route": {"conv1": "plain", "dx": "plain"}}, "beside the names of layers"),
        ({"route": {"conv1": "post_dilation"}}, "layer 'conv1': route 'post_dilation' does not"),
        ({"route": {"conv1": {"dw": "pre_dilation"}}}, "does not apply"),
        ({"route": {"fc": "plain"}}, "applies to no gradient of a convolution in layer 'fc'"),
        ({"route": "c04"}, "applies to no gradient of a convolution in the network"),
        ({"tiling": {"maxpool": {"m": 16}}}, "runs no cube kernel"),
        ({"tiling": {"conv1": {"rows": 16}}}, "unknown tiling key 'rows'"),
        ({"tiling": {"m": 0}}, "tiling m is 0"),
        ({"tiling": 3}, "must be a dict"),
    ],
)
def test_nothing_that_is_asked_is_dropped(choice, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.run(npusim.load_network("resnet18"), **choice)


def test_the_command_line_takes_them_and_lists_the_routes():
    shapes = "1x96x8x8", "1x3x32x32", "96x3x4x4"
    said = cli("run", "ConvolutionBackward", *shapes, "--arg", "stride=4", "--routes").stdout
    header, _, dx, dw = said.splitlines()[-5:-1]
    assert header.split() == ["gradient", "pre_dilation", "plain", "composed"]
    assert dx.split()[1] == dw.split()[1] and dx.split()[1].startswith("*")
    layer = "layer2.0.downsample.0"
    words = "--route", f"{layer}.dx=plain", "--tiling", f"{layer}.dx.m=16", "--json"
    ours = npusim.run(
        npusim.load_network("resnet18"),
        route={layer: {"dx": "plain"}},
        tiling={layer: {"dx": {"m": 16}}},
    )
    assert f'"cycles": {ours.cycles},' in cli("run", "resnet18", *words).stdout
