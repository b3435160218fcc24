import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import npusim
from npusim import TensorSpec, ops
from tests import helpers as h
from tests.frontends import models

SCALESIM = (
    "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, "
    "Strides,\nstem, 12, 13, 3, 3, 4, 8, 2,\nb_DP, 6, 6, 3, 3, 8, 1, 1,\n"
)
GEMM = "Layer,M,N,K,\nqk,64,32,1024,\n"


def table(tmp_path, content, **options):
    (tmp_path / "net.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return npusim.load_network(tmp_path / "net.csv", **options)


@pytest.mark.parametrize(
    "name, gmac",
    [
        ("alexnet", 0.71),
        ("resnet18", 1.81),
        ("resnet50", 4.09),
        ("mobilenet_v2", 0.30),
        ("vit_b16", 17.56),
    ],
)
def test_built_in_networks_have_torchvisions_published_macs(name, gmac):
    backward, both = (npusim.load_network(name, forward=forward) for forward in (False, True))
    forward = npusim.Network(both.layers[: -len(backward.layers)])
    macs = [
        sum(kernel.macs for kernel in npusim.run(network).kernels) / 1e9
        for network in (forward, backward)
    ]
    assert round(macs[0], 2) == gmac and macs[1] == pytest.approx(2 * macs[0], rel=0.005)
    assert backward.layers[-1].name == forward.layers[0].name


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("weights", [True, False])
def test_pytorch_onnx_and_a_table_give_the_same_kernels_and_cycles(tmp_path, weights):
    model = models.small()
    with npusim.pytorch.offload() as offloaded:
        model(torch.randn(4, 3, 32, 32, requires_grad=True)).sum().backward()
    torch.onnx.export(
        model, torch.randn(1, 3, 32, 32), tmp_path / "m.onnx", dynamo=False, export_params=weights
    )
    from_onnx = npusim.run(npusim.load_network(tmp_path / "m.onnx", batch=4))
    from_table = npusim.run(table(tmp_path, models.SMALL_TABLE))
    assert (
        models.kernels(offloaded.result) == models.kernels(from_onnx) == models.kernels(from_table)
    )
    assert from_onnx.skipped == {"Relu": 1}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [1, 5])
def test_linear_layers_agree_between_pytorch_and_onnx(tmp_path, bias, batch):
    model = torch.nn.Sequential(
        torch.nn.Linear(300, 200, bias), torch.nn.ReLU(), torch.nn.Linear(200, 40, bias)
    )
    with npusim.pytorch.offload() as offloaded:
        model(torch.randn(batch, 300, requires_grad=True)).sum().backward()
    torch.onnx.export(model, torch.randn(2, 300), tmp_path / "m.onnx", dynamo=False)
    from_onnx = npusim.run(npusim.load_network(tmp_path / "m.onnx", batch=batch))
    assert models.kernels(offloaded.result) == models.kernels(from_onnx)


def one_node(tmp_path, kind, x, w=None, **attributes):
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", x), ("w", w))
        if shape
    ]
    node = helper.make_node(kind, [value.name for value in inputs], ["y"], **attributes)
    model = helper.make_model(
        helper.make_graph(
            [node], "g", inputs, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
        )
    )
    onnx.save(model, tmp_path / "one.onnx")
    return model, tmp_path / "one.onnx"


@pytest.mark.parametrize(
    "kind, w, attributes",
    [
        ("Conv", (4, 2, 3, 2), {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ("Conv", (4, 2, 3, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("Conv", (4, 1, 3, 2), {"pads": [0, 1, 2, 3], "dilations": [1, 2], "group": 2}),
        ("ConvTranspose", (2, 4, 3, 3), {"strides": [2, 3], "pads": [1, 0, 0, 2]}),
        ("MaxPool", None, {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    ],
)
def test_onnx_attributes_mean_what_onnxs_reference_computes(tmp_path, kind, w, attributes):
    model, path = one_node(tmp_path, kind, ("N", 2, 8, 7), w, **attributes)
    rng = np.random.default_rng(0)
    arrays = {
        name: h.integers(rng, shape, "float32")
        for name, shape in (("x", (3, 2, 8, 7)), ("w", w))
        if shape
    }
    (expected,) = ReferenceEvaluator(model).run(None, arrays)
    layer, inputs = (
        npusim.load_network(path, batch=3, forward=True).layers[0],
        list(arrays.values()),
    )
    inputs[1:1] = [expected * 0] if kind == "ConvTranspose" else []
    if kind == "MaxPool":  # with few channels, the batch's planes are pooled as one image's
        inputs, expected = (
            [inputs[0].reshape(1, 6, 8, 7)],
            expected.reshape(1, 6, *expected.shape[2:]),
        )
    assert [spec.shape for spec in layer.specs] == [array.shape for array in inputs]
    h.assert_exact(npusim.run(layer.op, *inputs).outputs[0], expected)


@pytest.mark.parametrize(
    "kind, x, w, attributes, macs",
    [
        ("Gemm", (2, 8), (8, 5), {}, 6 * 8 * 5),
        ("MatMul", (2, 7, 8), (8, 5), {}, 6 * 7 * 8 * 5),
        ("MatMul", ("N", 3, 7, 8), ("N", 3, 8, 5), {}, 6 * 3 * 7 * 8 * 5),
    ],
)
def test_onnx_products_grow_with_the_batch(tmp_path, kind, x, w, attributes, macs):
    network = npusim.load_network(one_node(tmp_path, kind, x, w, **attributes)[1], batch=6)
    assert [kernel.macs for kernel in npusim.run(network).kernels] == [macs, macs]


def test_bad_onnx_files_are_refused(tmp_path):
    with pytest.raises(npusim.Error, match="fixed sizes"):
        npusim.load_network(one_node(tmp_path, "Conv", (1, 2, "H", 7), (4, 2, 3, 3))[1])
    for content in (b"", b"not a model"):
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(npusim.Error, match="not an ONNX model"):
            npusim.load_network(tmp_path / "bad.onnx")


def test_a_scalesim_table_rounds_up_and_knows_depthwise(tmp_path):
    depthwise, stem = table(tmp_path, SCALESIM, batch=2).layers
    assert [spec.shape for spec in stem.specs] == [(2, 8, 6, 6), (2, 4, 12, 13), (8, 4, 3, 3)]
    assert depthwise.op.groups == 8 and depthwise.specs[2].shape == (8, 1, 3, 3)
    assert [k.macs for k in npusim.run(table(tmp_path, GEMM)).kernels] == [64 * 32 * 1024] * 2


def test_scalesim_columns_go_by_position_and_extra_ones_are_ignored(tmp_path):
    rows = SCALESIM.partition("\n")[2]
    for text in (rows, "a,b,b,d,e,f,g,h,,,x\n" + rows.replace(",\n", ",,,110,1:1\n")):
        assert table(tmp_path, text) == table(tmp_path, SCALESIM)


@pytest.mark.parametrize(
    "clean", [SCALESIM, GEMM, models.SMALL_TABLE], ids=["conv", "gemm", "named"]
)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace(",", ";"),
        str.upper,
        lambda text: text.lower().replace("dp", "DP"),
        lambda text: text.replace("\n", "\n\n,,,\n"),
        lambda text: "My net, version 2\n\n" + text,
        lambda text: (
            "Réseau,,,,\n".encode("cp1252")
            + text.replace("32,", '"32.0",').replace("1024", '"1,024"').encode()
        ),
    ],
)
def test_a_table_reads_however_it_was_saved(tmp_path, clean, change):
    assert [layer[1:] for layer in table(tmp_path, change(clean)).layers] == [
        layer[1:] for layer in table(tmp_path, clean).layers
    ]


@pytest.mark.parametrize(
    "text, words",
    [
        (SCALESIM.replace("12,", "twelve,"), "line 2: height is 'twelve'"),
        (SCALESIM.replace("12,", "12.5,"), "line 2: height is '12.5'"),
        (SCALESIM.replace("1, 1,", "1, 0,"), "line 3: stride is 0"),
        (SCALESIM.replace(" 8, 1, 1,", ""), "line 3: channels is missing"),
        (SCALESIM.replace(" 4, 8, 2,", ""), "line 2: channels is missing"),
        (SCALESIM.replace("6, 6", "2, 6"), "line 3: the filter is 3x3"),
        (SCALESIM.replace("12, 13, 3, 3, 4, 8, 2", "a, b, c, d, e, f, g"), "line 2"),
        (
            models.SMALL_TABLE.replace("dilation", "dilaton"),
            "line 1: unknown column 'dilaton'; did you mean 'dilation'",
        ),
        (models.SMALL_TABLE.replace("2,2,4", "2,2,5"), "line 4: groups is 5"),
        (models.SMALL_TABLE.replace("maxpool", "avgpool"), "line 3: unknown op"),
        ("name,m,n,k,version\na,1,1,1,2\n", "line 2: version is '2'"),
        (GEMM + "Total,64,32,1024", "line 3: 'Total' looks like a row of sums"),
        ("", "line 1: there is no layer"),
        ("a\0b", "line 1: this is not text"),
    ],
)
def test_a_bad_table_names_its_line(tmp_path, text, words):
    with pytest.raises(npusim.Error, match=words):
        table(tmp_path, text)


def test_a_column_of_remarks_is_ignored_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Remarks"):
        network = table(tmp_path, "name,m,n,k,batch,Remarks\nqk,32,3.2E+01,1024,2,why not")
    assert network == table(tmp_path, GEMM)


def test_fractal_layouts_between_layers_save_the_transdata():
    plain, fractal = (
        npusim.run(npusim.load_network("resnet18", forward=True, fractal=on))
        for on in (False, True)
    )
    assert "TransData" not in h.names(fractal) and fractal.cycles < 0.7 * plain.cycles
    assert "TransData" not in h.names(
        npusim.run(npusim.load_network("resnet18", fractal=True), chip="ascend950")
    )


def test_an_8_bit_network_is_faster_on_the_950():
    narrow, wide = (
        npusim.run(npusim.load_network("alexnet", 8, dtype), chip="ascend950")
        for dtype in ("fp8", "fp16")
    )
    assert narrow.cycles < wide.cycles and "MaxPoolGradWithMask" in h.names(narrow)


def test_a_network_made_in_python_names_the_layer_at_fault():
    spec = TensorSpec((4, 5), "float16")
    with pytest.raises(npusim.Error, match="layer 'odd': a"):
        npusim.run(
            npusim.Network([(ops.Cast("float32"), [spec]), ("odd", ops.MatMul(), [spec, spec])])
        )


@pytest.mark.parametrize(
    "text, same",
    [
        (
            "name,height,width,channels,filters,kernel_h,kernel_w,stride\nc1,56,56,16,32,3,3,1",
            "c1,56,56,3,3,16,32,1",
        ),
        ("name,m,k,n\nfc,8,16,32", "fc,8,32,16"),
    ],
)
def test_clear_names_win_over_positions(tmp_path, text, same):
    with pytest.warns(match="read by their names"):
        assert table(tmp_path, text).layers == table(tmp_path, same).layers


HEADER = (
    "Layer name,IFMAP Height,IFMAP Width,Filter Height,Filter Width,Channels,Num Filter,Strides"
)


@pytest.mark.parametrize(
    "text, same",
    [
        (f"{HEADER},batch size\nc_DP,12,12,3,3,8,1,2,1", "c_DP,12,12,3,3,8,1,2"),
        (f"{HEADER}\nfc,512,1024,1,1024,1,768,1,", "fc,512,768,1024"),
        (f"{HEADER}\nBlockA,\nc,9,9,3,3,8,8,1\nBlock 2", "c,9,9,3,3,8,8,1"),
        (f"{HEADER},Sparsity\nc,9,9,3,3,8,8,1,1:1", "c,9,9,3,3,8,8,1"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_scalesims_own_ways_of_writing(tmp_path, text, same):
    assert table(tmp_path, text).layers == table(tmp_path, same).layers


@pytest.mark.parametrize(
    "text, groups, words",
    [
        ("SDPA_proj,9,9,1,1,8,8,1", 8, "makes it depthwise"),
        ("conv_dp,9,9,1,1,8,8,1", 1, "DP in capitals"),
        (f"{HEADER},Sparsity\nc,9,9,3,3,8,8,1,2:4", 1, "timed as dense"),
        ("name,height,width,channels,b,c,d,stride\nc,9,9,3,3,8,8,1", 1, "read as kernel_h"),
    ],
)
def test_a_table_says_what_it_reinterprets(tmp_path, text, groups, words):
    with pytest.warns(match=words):
        assert table(tmp_path, text).layers[0].op.groups == groups


def test_a_tables_step_has_a_loss_and_says_where_its_layers_do_not_join(tmp_path):
    (tmp_path / "t.csv").write_text(models.SMALL_TABLE)
    network = npusim.load_network(tmp_path / "t.csv", step=True)
    assert network.inputs["input1"].shape == (4,) and "loss" in network.outputs
    (tmp_path / "t.csv").write_text("a,9,9,3,3,8,8,1\nb,9,9,3,3,8,8,1")
    with pytest.warns(match="1 of the layers do not fit"):
        assert "grad.a.weight" in npusim.load_network(tmp_path / "t.csv", step=True).outputs


def test_what_is_no_network_names_the_right_call():
    with pytest.raises(npusim.Error, match="pytorch.capture"):
        npusim.load_network(models.small())
    program = npusim.lower(npusim.ops.Relu(), npusim.TensorSpec((4,), "float16"))
    with pytest.raises(npusim.Error, match="call npusim.run on it"):
        npusim.sweep(program, {"l1.size": ["1MiB"]})


def test_a_chip_file_drops_no_setting(tmp_path):
    (tmp_path / "c.toml").write_text('version = "1"\nbase = "ascend910a"')
    assert npusim.load_chip(tmp_path / "c.toml").base == "ascend910a"
    for first in ("l1_size: 1MiB", "l1size: 1 MiB", "cores, 4"):
        (tmp_path / "c.toml").write_text(f'{first}\nbase = "ascend910a"')
        with pytest.raises(npusim.Error, match="line 1"):
            npusim.load_chip(tmp_path / "c.toml")


def test_too_many_layers_are_refused_before_any_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("npusim.frontends.table.TableLayer", None)
    (tmp_path / "net.csv").write_text("name,m,n,k\n" + "fc,16,16,16\n" * 100_001)
    with pytest.raises(npusim.Error, match="line 100002: a table has at most 100,000 layers"):
        npusim.load_network(tmp_path / "net.csv")


def test_titles_do_not_count_as_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("npusim.base.limits.LAYERS", 2)
    (tmp_path / "net.csv").write_text("My net\nname,m,n,k\nBlockA,\n" + "fc,16,16,16\n" * 2)
    assert len(npusim.load_network(tmp_path / "net.csv").layers) == 4
