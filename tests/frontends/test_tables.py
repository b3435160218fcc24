"""Every row and cell of a layer table is used, or named."""

import io

import numpy as np
import pandas as pd
import pytest

import npusim
from tests.frontends.test_networks import HEADER, table

pytestmark = pytest.mark.filterwarnings("error")

NAMES = "name,height,width,channels,filters,kernel,stride,padding"
ROW = "c1,224,224,3,64,7,2,3"
CONV = f"{NAMES}\n{ROW}"
GEMM = "name,m,n,k\nqkv,512,2304,768"
WIDE = "name,op,height,width,channels,filters,kernel,dilation,groups,bias,m,n,k"


def saved_by_numpy(**options):
    text = io.StringIO()
    np.savetxt(text, [[224, 224, 3, 64, 7, 2, 3]], **options)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        f"# {CONV}",
        f"#{CONV}".replace(",", "\t"),
        f"# my net\n## {NAMES}\n# the stem, with its stride and padding\n{ROW}",
        f"My net, of, four, words\n# {CONV}",
        f"# name,m,n,k\n{CONV}",
        f'"# a comment, as, a spreadsheet",saves it\n{CONV}',
        f"# {NAMES[5:]}\n{ROW}",
        f"{NAMES[5:]}\n{ROW}",
        CONV.replace("name", "#"),
        CONV.replace("name", '"#"'),
        *(f"#,{NAMES}\n1,{ROW}".replace(",", separator) for separator in ",;\t "),
        pd.read_csv(io.StringIO(CONV)).to_csv(),
        f"|{NAMES}|\n|---|---|\n|{ROW}|".replace(",", " | "),
        f"{CONV}\n# c2,112,112,64,64,3,1,1\n#c3,112,112,64,64,3,1,1",
        f'# a 5" disk\n{CONV},# the stem, 7 by 7',
        saved_by_numpy(header=NAMES[5:]),
        saved_by_numpy(header=NAMES[5:], delimiter=",", fmt="%f"),
        saved_by_numpy(header=NAMES[5:].replace(",", " "), delimiter=";", fmt="%d"),
        *(CONV.replace(",7,", f',"{k}",') for k in ("(7, 7)", "[7,7]", "(7,)", "7, 7", "7*7")),
        f"{NAMES},kernel_h,kernel_w\n{ROW},7,7",
        f"{NAMES}\n{ROW},".replace(",", ";").replace("3;", "3,0;"),
        CONV.replace("kernel", '"kernel\nsize"'),
    ],
)
def test_these_are_the_same_convolution(tmp_path, text):
    assert [layer[1:] for layer in table(tmp_path, text).layers] == [
        layer[1:] for layer in table(tmp_path, CONV).layers
    ]


@pytest.mark.parametrize(
    "text, same",
    [
        ("# name,m,k,n,batch\nqkv,512,768,2304,1", GEMM),
        ("Layer,M,N,K,\nqkv,512,2304,768,1,", GEMM),
        (f"{WIDE}\nqkv,linear,1,-,768,2304,1x1,0,1,no,512,2304,768", GEMM),
        (f"{WIDE}\np,maxpool,8,8,4,4,2,1,1,no,n/a,0,", f"{WIDE}\np,maxpool,8,8,4,,2"),
        ("qkv;512;2\u202f304;768", GEMM),
        ("name,m,n,k,sparsity\nqkv,512,2304,768,0%", GEMM),
        ("c,9,9,3,3,8,8,2,2,", "c,9,9,3,3,8,8,2"),
        (f"#,{HEADER}\n1,c,9,9,3,3,8,8,2", "c,9,9,3,3,8,8,2"),
        (f"{GEMM}\n# m, n, k\nup,8,16,32", f"{GEMM}\nup,8,16,32"),
    ],
)
def test_a_cell_that_changes_nothing_is_no_fault(tmp_path, text, same):
    assert table(tmp_path, text).layers == table(tmp_path, same).layers


@pytest.mark.parametrize("mark", ["", "# "])
def test_each_of_two_joined_tables_has_its_own_header(tmp_path, mark):
    joined = table(tmp_path, f"{mark}{CONV}\n{mark}{GEMM}")
    assert joined.layers == table(tmp_path, GEMM).layers + table(tmp_path, CONV).layers


def test_scalesims_stride_may_differ_by_axis(tmp_path):
    (layer,) = table(tmp_path, "c,10,9,3,3,8,8,2x1").layers
    assert layer.specs[0].shape == (1, 8, 5, 7)


def test_a_name_in_quotes_may_start_with_a_hash(tmp_path):
    for text in ('"#1 qkv",512,2304,768', 'name,m,n,k\n"#1 qkv",512,2304,768'):
        assert {layer.name for layer in table(tmp_path, text).layers} == {"#1 qkv"}


@pytest.mark.parametrize(
    "text, words",
    [
        (f'{GEMM}\n"proj,512,768,768\nup,512,3072,768', "line 3: a quote .* is not closed"),
        (f'{GEMM}\n"proj,512,768,768', "line 3: a quote"),
        (f'{GEMM}\n"proj,512,768,768\n"up",512,3072,768', "line 3: a quote"),
        (f'{GEMM}\n"proj,512,768,768\nup",512,3072,768', "line 3: a quote"),
        (f'{GEMM},"a note\nup,512,3072,768\n', "line 2: a quote"),
        pytest.param(f'{GEMM}\n"' + "up,512,3072,768\n" * 10_000, "line 3: a quote", id="long"),
        (f'{GEMM}\n"proj,512,768,768"', "line 3: m is missing"),
        (f"{GEMM}\nproj，512，768，768", "line 3: m is missing"),
        (f"proj 512 768 768\n{GEMM[11:]}", "line 1: m is missing|line 1: height is missing"),
        ("m,n,k,batch\n8,8,8,1\n512", "line 3: n is missing"),
        (f"{GEMM}\n#2 proj,512,768,768", "line 3: .* could be a row or a comment"),
        (f"{GEMM}\n#REF!,512,768,768", "line 3: .* could be a row or a comment"),
        ("qkv,512,2304,n/a\nup,512,3072,768", "line 1: 'qkv, 512, 2304, n/a' lacks"),
        ("qkv,512,2304,n/a", "line 1: 'qkv, 512, 2304, n/a' lacks"),
        ("name,m,n,k,stride\nfc,8,8,8,2", "'stride' is not where a stride is read"),
        ("qkv,512,2304\nup,512,3072,768", "line 1: .* lacks some of a layer's numbers"),
        ("qkv,?,?,?\nup,512,3072,768", "line 1: .* lacks"),
        ("a,b,c,d\nqkv,seq,3d,768\nup,512,3072,768", "line 2: .* lacks"),
        (f"{GEMM}\nproj,M,N,K\nup,8,8,8", "line 3: m is 'M'"),
        (f"up,512,3072,768\n{GEMM}", "line 2: this header is below a layer"),
        (f"{WIDE}\np,maxpool,8,8,4,,2,4", "line 2: dilation is '4', but does not apply"),
        (f"{WIDE}\np,maxpool,8,8,4,16,2", "filters is '16'"),
        (f"{WIDE}\np,maxpool,8,8,4,,2,,,yes", "bias is 'yes'"),
        (f"{WIDE}\nfc,linear,,,,,,,8,,4,4,4", "groups is '8'"),
        (f"{WIDE}\nfc,,8,8,4,4,3,,,,4,4,4", "height is '8', but does not apply to a linear"),
        (f"{WIDE}\nc,conv,8,8,4,4,3,,,,4", "m is '4'"),
        (f"{NAMES},kernel_h\nc,9,9,3,8,1,1,0,7", "kernel is '1', but kernel_h is '7'"),
        (f'{NAMES}\nc,9,9,3,8,3,1,"1,0"', "one number or two; write 1 or 1x0"),
        ("Layer,M,N,K,\nqk,128,128,64,12,", "line 2: cell 5, '12', has no column.* the batch"),
        ("# Layer,M,N,K\nqk,128,128,64,12", "cell 5, '12'"),
        (f"{HEADER},\nc,9,9,3,3,8,8,2,1,", "cell 9, '1', has no column.* along the width"),
        ("fc,8,8,8\nc,9,9,3,3,8,8,1", "line 2: cell 5, '3'"),
        ("name,m,n,k,,batch\nfc,8,8,8,4,1", "cell 5, '4', has no column"),
        (f"{NAMES},pad_h\n{ROW},1", "line 1: unknown column 'pad_h'"),
        ("name,m,n,k,Repeats\nfc,8,8,8,12", "unknown column 'Repeats'"),
        (f"{HEADER},batch size,batch size\nc,9,9,3,3,8,8,1,2,4", "batch is there twice"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*read by position")
def test_what_would_be_lost_is_an_error(tmp_path, text, words):
    with pytest.raises(npusim.Error, match=words):
        table(tmp_path, text)


@pytest.mark.parametrize(
    "text, words",
    [
        (f"{GEMM},fused\nup,8,8,8,too", "line 2: cell 5, 'fused', has no column"),
        (f"{GEMM},,17\nup,8,8,8,,18", "line 2: cell 6, '17', has no column"),
        ("name,m,n,k,sparsity\na,8,8,8,0.5\nb,8,8,8,0.5", "line 2: a sparsity of '0.5'"),
        (f"Batch,32\n{GEMM}\nup,8,8,8", "line 1: 'Batch, 32' is taken as a title"),
        ("qkv,seq,3d,d\nup,8,8,8\ndown,8,8,8", "'qkv, seq, 3d, d' is taken as the header"),
        ('name,m,n,k,why\na,8,8,8,"two\n# lines"\nb,8,8,8', "not read: 'why'"),
    ],
)
def test_what_may_mean_nothing_gets_one_warning(tmp_path, text, words):
    with pytest.warns(match=words) as caught:
        assert len({layer.name for layer in table(tmp_path, text).layers}) == 2
    assert len(caught) == 1


def test_a_saved_file_with_another_suffix_is_not_taken_for_a_table(tmp_path):
    op, x = npusim.ops.Relu(), npusim.TensorSpec((8,), "float16")
    saved = {".json": npusim.Network([("relu", op, [x])]), ".npu": npusim.lower(op, x)}
    for suffix, own in saved.items():
        own.save(tmp_path / "saved.txt")
        with pytest.raises(npusim.Error, match=f"must end in {suffix}; rename it"):
            npusim.load_network(tmp_path / "saved.txt")
