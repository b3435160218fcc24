"""Replaying the kernels of inference: paged attention, experts and quantised matmuls."""

import csv

import pytest

import npusim
from npusim.frontends.replay.history import with_warmth
from npusim.frontends.replay.launch import Launch
from npusim.frontends.replay.replaying import replay
from tests.frontends.test_replay_rules import moved, rebuilt, stored

NO = ":DT_UNDEFINED"
POOL = "3000,128,2,128"
WRITE = "ScatterPaKvCache", f"4,2,128;{POOL};4:i;4,2,128;{POOL};:l;:l;:l", f"{POOL};{POOL}"


def paged(q="4,8,128", pool="3000,128,256", table="4,16"):
    inputs = [q, pool, pool, NO, "2048,2048:INT8", "4:l", "4:l", *[NO] * 7, f"{table}:i", NO]
    return "FusedInferAttentionScore", ";".join(inputs), f"{q};:f"


def test_a_cache_write_moves_only_its_tokens():
    _, kernel, _, inferred = rebuilt(*WRITE)
    read, written = moved(kernel)
    assert written == 2 * 4 * 256 * 2 and read < 2 * written and "in place" in inferred


@pytest.mark.parametrize(
    "q, pool",
    [
        ("4,8,128", "3000,128,256"),
        ("4,1,1024", "3000,128,256"),
        ("4,8,1,128", "3000,2,128,128"),
        ("4,1,8,128", "3000,128,2,128"),
        ("4,8,128", "3000,2,8,128,16"),
    ],
)
def test_paged_attention_reads_a_part_of_its_block_table(q, pool):
    _, kernel, _, inferred = rebuilt(*paged(q, pool))
    assert "512 keys each, of at most 2,048" in inferred and "8 heads of 128 on 2" in inferred
    assert kernel.macs == 2 * 4 * 8 * 512 * 128
    assert moved(kernel)[0] == pytest.approx(2 * 4 * 512 * 256 * 2, rel=0.2)


def test_the_pool_bounds_a_table_that_is_wider():
    assert "of at most 1,152" in rebuilt(*paged(pool="36,128,256", table="4,500"))[3]


def test_a_paged_prompt_has_at_least_its_own_keys():
    inferred = rebuilt(*paged(q="1024,2,128", table="1,16"))[3]
    assert "1,024 keys each" in inferred and "causal" in inferred


def test_a_cache_does_not_push_everything_out_of_l2():
    rows = [("Relu", "64,512", "64,512"), WRITE, paged(), ("Abs", "64,512", "64,512")]
    launches = [Launch(0, "", kind, 0, 0, False, stored(x), stored(y)) for kind, x, y in rows]
    assert with_warmth(launches, npusim.load_chip("ascend910b2"))[-1][1].held == (1,)


@pytest.mark.parametrize(
    "kind, q, k, rest, scores",
    [
        ("IncreFlashAttention", "2,8,1,128", "2,2,700,128", NO, 2 * 8 * 700),
        ("IncreFlashAttention", "2,1,8,128", "2,700,2,128", NO, 2 * 8 * 700),
        ("IncreFlashAttention", "2,1,1024", "2,700,256", f"{NO};{NO};2:l", 2 * 8 * 700),
        ("PromptFlashAttention", "1,4,256,128", "1,4,256,128", NO, 4 * 256 * 256),
        ("PromptFlashAttention", "1,256,512", "1,256,256", f"{NO};256,256:b", 4 * 128 * 257),
        ("FusedInferAttentionScore", "256,4,128", "256,2,128", f"{NO};{NO};2:l", 8 * 128 * 128),
    ],
)
def test_attention_without_pages_reads_every_key(kind, q, k, rest, scores):
    assert rebuilt(kind, f"{q};{k};{k};{rest}", q)[1].macs == 2 * 128 * scores


X, ROWS = "64,1024", "256,1024"


@pytest.mark.parametrize(
    "kind, inputs, outputs",
    [
        ("AddRmsNormBias", f"{X};{X};1024;{NO}", f"{X};64,1:f;{X}"),
        ("AddRmsNormBias", f"{X};{X};1024;1024", f"{X};64,1:f;{X}"),
        ("DynamicQuant", f"{X};{NO};{NO}", f"{X}:INT8;64:f"),
        ("DynamicQuantV2", f"{X};1024;{NO}", f"{X}:INT8;64:f;:f"),
        ("MoeTokenPermute", f"{X};64,4:i", f"{ROWS};256:i"),
        ("MoeInitRouting", f"{X};64,4:i;64,4:i", f"{ROWS};256:i;256:i"),
        ("MoeInitRoutingV3", f"{X};64,4:i;{NO}", f"{ROWS}:INT8;256:i;16:l;256:f"),
        ("MoeTokenUnpermute", f"{ROWS};256:i;64,4", X),
        ("MoeFinalizeRoutingV2", f"{ROWS};256:i;{X};{NO};16,1024;64,4;64,4:i", X),
    ],
)
def test_a_vector_kernel_writes_about_its_outputs(kind, inputs, outputs):
    launch, kernel, _, _ = rebuilt(kind, inputs, outputs)
    assert moved(kernel)[1] == pytest.approx(sum(t.nbytes for t in launch.outputs), rel=0.2)


def grouped(rows, w="8,256,512", x="", rest=":f;:UINT64;:f;;;8:l"):
    return "GroupedMatmul", f"{rows},256{x};{w};{rest}", f"{rows},512"


def replayed(folder, *rows):
    with open(folder / "kernel_details.csv", "w", newline="") as file:
        writer = csv.writer(file)
        sides = [
            f"{s} {c}" for s in ("Input", "Output") for c in ("Shapes", "Data Types", "Formats")
        ]
        writer.writerow(["Type", "Duration(us)", *sides])
        for kind, *tensors in rows:
            cells = [[(",".join(map(str, t.shape)), *t[1:3]) for t in stored(x)] for x in tensors]
            writer.writerow([kind, 9, *(";".join(c) for s in cells for c in zip(*s, strict=True))])
    return replay(folder / "kernel_details.csv", npusim.load_chip("ascend910b2")).to_dict()


@pytest.mark.parametrize(
    "rows, experts, words",
    [
        (384, 64, "48 of 384 rows, going by the router, taken to be spread over 8 of 8"),
        (48, 64, "6 of 48 rows, going by the router, taken to be spread over 4 of 8"),
        (55, 64, "55 of 55 rows"),
        (48, 8, "48 of 48 rows"),
    ],
)
def test_the_router_tells_how_many_rows_hold_tokens(tmp_path, rows, experts, words):
    router = "MoeGatingTopK", f"12,{experts};{NO}", f"12,4;12,4:i;12,{experts}:f"
    found = replayed(tmp_path, router, grouped(rows))
    assert not found["skipped"] and words in found["kernels"][1]["inferred"]


def test_a_grouped_matmul_reads_only_the_weights_of_busy_groups():
    assert rebuilt(*grouped(384))[1].macs == 384 * 256 * 512
    assert moved(rebuilt(*grouped(2))[1])[0] == pytest.approx(2 * 256 * 512 * 2, rel=0.1)


def test_groups_along_the_sum_give_a_matrix_each():
    kernel = rebuilt("GroupedMatmul", "512,128;512,256;:f;4:l", "4,128,256")[1]
    assert kernel.macs == 512 * 128 * 256


A, W = "16,1024:INT8", "1024,2048:INT8"


@pytest.mark.parametrize(
    "kind, inputs, dtype, bits",
    [
        ("QuantBatchMatmul", f"{A};{W};2048:UINT64", "h", 8),
        ("QuantBatchMatmulV3", f"{A};{W};2048:UINT64;{NO};2048:i", "INT8", 8),
        ("QuantBatchMatmulV3", f"{A};2048,1024:INT8;2048:f", "i", 8),
        ("QuantBatchMatmulV3", f"{A};64,64,16,32:INT8:nz;2048:BF16;{NO};{NO};16:f", "BF16", 8),
        ("QuantBatchMatmulV3", f"{A};32,128,16,32:INT8:nz;2048:f;{NO};2048:i;16:f", "h", 8),
        ("QuantBatchMatmulV3", "16,1024:INT4;1024,2048:INT4;2048:UINT64", "h", 4),
        ("QuantBatchMatmulV4", f"{A};{W};{NO};16:f;2048:f", "BF16", 8),
        ("WeightQuantBatchMatmulV2", f"16,1024;{W};2048;2048;{NO};{NO};2048", "h", 8),
        ("WeightQuantBatchMatmulV2", "16,1024;1024,256:i;8,2048", "h", 4),
    ],
)
def test_a_quantised_matmul_reads_narrow_weights(kind, inputs, dtype, bits):
    _, kernel, program, _ = rebuilt(kind, inputs, f"16,2048:{dtype}", cores=8)
    assert kernel.macs == 16 * 1024 * 2048
    assert 1024 * 2048 * bits // 8 in [spec.nbytes for spec in program.tensors.values()]


@pytest.mark.parametrize("dtype", ["FLOAT8_E4M3FN", "FLOAT8_E5M2", "FLOAT4_E2M1"])
def test_scales_of_e8m0_make_an_mx_matmul(dtype):
    scales = f"256,8,2:FLOAT8_E8M0;{NO};{NO};64,8,2:FLOAT8_E8M0"
    given = f"64,512:{dtype};256,512:{dtype};{scales}"
    assert rebuilt("QuantBatchMatmulV3", given, "64,256", "ascend950")[1].macs == 64 * 512 * 256


@pytest.mark.parametrize(
    "x, w, rest",
    [
        (":INT8", "8,256,512:INT8", ":i;8,512:f;:f;;;8:l;64:f"),
        (":INT8", "8,16,16,16,32:INT8:nz", ":i;8,512:BF16;:f;;;8:l;64:f"),
        ("", "8,512,256:INT8", ";:UINT64;:f;8,512;8,512;8:l"),
    ],
)
def test_a_grouped_matmul_may_be_quantised(x, w, rest):
    assert rebuilt(*grouped(64, w, x, rest))[1].macs == 64 * 256 * 512


@pytest.mark.parametrize(
    "row, words",
    [
        (paged(pool="3000,128,256:INT8"), "its keys int8"),
        (grouped(64, w="256,512"), "a list of tensors"),
        (("QuantBatchMatmulV3", f"{A};512,2048:INT8", "16,2048"), r"w \(512, 2048\) do not"),
        (("ScatterPaKvCache", "4,2,128", POOL), "not in a form that we know"),
        (("IncreFlashAttention", "4;;;0,0:i", "4"), "not in a form that we know"),
        (grouped(64, w="0,256,512"), "not in a form that we know"),
    ],
)
def test_a_row_that_cannot_be_rebuilt_is_skipped_with_its_reason(tmp_path, row, words):
    with pytest.raises(npusim.Error, match=words):
        rebuilt(*row)
    assert len(replayed(tmp_path, WRITE, row)["skipped"]) == 1
