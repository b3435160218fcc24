import re

import pytest

import npusim
from npusim.frontends.replay.cells import tensors
from npusim.frontends.replay.history import Warmth
from npusim.frontends.replay.launch import Launch
from npusim.frontends.replay.simulating import Rebuilder, timed
from npusim.isa.instructions import Nd2Nz
from npusim.isa.limits import MAX_ND2NZ_STRIDE
from npusim.machine.timing import Timer

WORDS = {"f": "FLOAT", "h": "FLOAT16", "i": "INT32", "l": "INT64", "b": "BOOL"}
WORDS |= {"nz": "FRACTAL_NZ", "5d": "NC1HWC0"}


def stored(text):
    """From "8,64;64:f;4,2,16,16:h:nz": shapes, with a type (float16) and a format (ND)."""
    parts = [own.split(":") for own in text.split(";")]
    columns = zip(*(own + ["", "h", "ND"][len(own) :] for own in parts), strict=True)
    return tensors(*(";".join(WORDS.get(cell, cell) for cell in column) for column in columns))


def rebuilt(kind, inputs, outputs, chip="ascend910b2", cores=0):
    """The launch, the one kernel that stands for it, its program, and what was inferred."""
    chip = npusim.load_chip(chip)
    launch = Launch(0, "", kind, 0, cores, False, stored(inputs), stored(outputs))
    program, inferred, _ = own = Rebuilder(chip).of(launch)
    (kernel,) = timed(launch, own, Warmth((0,) * len(launch.inputs), 0, True), Timer(chip))
    return launch, kernel, program, inferred


def moved(kernel):
    """The bytes read from GM, and those written."""
    return [
        sum(n for path, n in kernel.bytes.items() if re.search(end, path)) for end in ("^gm", "gm$")
    ]


X, F, NZ = "1024,512", "1024,512:f", "8,4,8,8,16,16:h:nz"
STATS = "1024,1:f"


@pytest.mark.parametrize(
    "kind, inputs, outputs",
    [
        ("AddRmsNorm", f"{X};{X};512", f"{X};{STATS};{X}"),
        ("AddLayerNorm", f"{X};{X};512;512;:DT_UNDEFINED", f"{X};{STATS};{STATS};{X}"),
        ("AddLayerNorm", f"{X};{X};512;512;512", f"{X};{STATS};{STATS};"),
        ("LayerNormV3", f"{X};512;512", f"{X};1024,1;1024,1"),
        ("Pack", f"{X};{X};{X}", "3,1024,512"),
        ("Pack", f"{X};{X}", "1024,512,2"),
        ("Unpack", "1024,2,512", f"{X};{X}"),
        ("Split", F, ";".join(["1024,128:f"] * 4)),
        ("StridedSliceGrad", "128,256", "128,50,256"),
        ("AsStrided", f"{X};2:l;2:l;1:l", "512,1024"),
        ("Adam", f"{F};{F};{F};1:f;1:f;:f;:f;:f;:f;{F}", f"{F};{F};{F}"),
        ("ApplyAdamW", f"{F};{F};{F};:f;:f;{F}", f"{F};{F};{F}"),
        ("ApplyRMSProp", f"{F};{F};{F};1:f;{F}", f"{F};{F};{F}"),
        ("LambApplyOptimizerAssign", f"{F};{F};{F};{F};1:f;:f", f"{F};{F};{F}"),
        ("LambApplyWeightAssign", f":f;:f;1:f;{F};{F}", F),
        ("LpNormReduceV2", F, ":f"),
        ("SquareSumV1", "256,32,64:f", "256,64:f"),
        ("SquareSumV2", F, f":f;{F}"),
        ("SquareSumAll", f"{F};{F}", ":f;:f"),
        ("ReduceSum", NZ, "1"),
        ("FusionOp_Square_ReduceSum", F, ":f"),
        ("SoftmaxGradExt", f"{NZ};{NZ};", NZ),
        ("ConfusionTransposeD", "32,64,16,16:h:nz", NZ),
        ("AutomaticBufferFusionOp", f"{X};{X};{X}", X),
        ("FastGelu", X, X),
        ("SigmoidGrad", f"{F};{F}", F),
        ("SigmoidCrossEntropyWithLogits", f"{F};{F}", F),
        ("SigmoidCrossEntropyWithLogitsGrad", f"{F};{F};{F}", F),
        ("BNTrainingReduce", "8,2,64,64,16:f:5d", "1,2,1,1,16:f:5d;1,2,1,1,16:f:5d"),
        ("ResizeNearestNeighborGrad", "8,4,32,32,16:f:5d", "8,4,16,16,16:f:5d"),
        ("AdaptiveAvgPool3d", "32,1,6,6,256:f", "32,1,3,3,256:f"),
        ("OneHot", "1024:i;:f;:f", F),
    ],
)
@pytest.mark.parametrize("chip", ["ascend910a", "ascend910b2"])
def test_a_kernel_moves_its_tensors_about_once(chip, kind, inputs, outputs):
    launch, kernel, *_ = rebuilt(kind, inputs, outputs, chip)
    recorded = sum(t.nbytes for t in (*launch.inputs, *launch.outputs))
    assert 0.95 * recorded <= sum(moved(kernel)) <= 1.35 * recorded


TABLE, ROWS = "50000,256:f", "512,256:f"


@pytest.mark.parametrize(
    "kind, inputs, outputs",
    [
        ("EmbeddingDenseGrad", "4,128,256:f;4,128:i", TABLE),
        ("EmbeddingDenseGradV2", f"{ROWS};512:i;512:i", TABLE),
        ("UnsortedSegmentSum", f"{ROWS};512:i", TABLE),
        ("ScatterAdd", f"{TABLE};512:i;{ROWS}", TABLE),
        ("ScatterNdUpdate", f"{TABLE};512,1:i;{ROWS}", TABLE),
        ("IndexPutV2", f"{TABLE};{ROWS};1:l;2:l;512:l", TABLE),
        ("Index", f"{TABLE};1:l;2:l;512:l", ROWS),
        ("GatherNd", f"{TABLE};512,1:i", ROWS),
        ("ViewCopy", f"{TABLE};2:l;2:l;1:l;{ROWS};2:l;2:l;1:l", TABLE),
        ("AsStrided", f"{TABLE};2:l;2:l;1:l", ROWS),
        ("AsStrided", "12800000:f;2:l;2:l;1:l", ROWS),
        ("StridedSlice", "512,50,256:f", ROWS),
    ],
)
def test_only_the_rows_that_are_named_are_touched(kind, inputs, outputs):
    assert moved(rebuilt(kind, inputs, outputs)[1]) == pytest.approx([512 * 256 * 4] * 2, rel=0.1)


@pytest.mark.parametrize(
    "kind, inputs, outputs, inferred",
    [
        ("ConfusionTransposeD", "2,3,224,224", "2,7,7,3,32,32", "perm (0, 2, 4, 1, 3, 5)"),
        ("ConfusionTransposeD", "4,6,50,64", "200,384", "as (4, 6, 50, 64), perm (0, 2, 1, 3)"),
        ("TransposeNOD", "2,3,85,8,8:f;5:l", "2,8,8,3,85:f", "perm (0, 3, 4, 1, 2)"),
        ("MatMul", "4,2,16,16:h:FRACTAL_NZ_C0_16;64,48", "32,48", "neither transposed"),
    ],
)
def test_what_moves_is_inferred(kind, inputs, outputs, inferred):
    assert inferred in rebuilt(kind, inputs, outputs)[3]


def test_padding_costs_little_more_than_a_copy():
    padded = rebuilt("PadV3", "512,255,256;6:l", "512,256,256")[1]
    assert padded.time_us < 1.15 * rebuilt("TensorMove", "512,256,256", "512,256,256")[1].time_us


def test_a_range_is_only_written():
    assert moved(rebuilt("Range", ":DOUBLE;:DOUBLE;:DOUBLE", "4096:f")[1])[1] >= 4096 * 4


def test_the_other_8_bit_float_takes_the_same_time():
    first, second = (
        rebuilt("MatMulV3", f"256,512:{name};512,256:{name}", "256,256", "ascend950")[1]
        for name in ("DT_FLOAT8_E5M2", "DT_FLOAT8_E4M3FN")
    )
    assert first.cycles == second.cycles and first.macs == 256 * 512 * 256


@pytest.mark.parametrize(
    "kind, inputs, outputs, macs",
    [
        ("GemmV2", "512,128;512,256;1;1;128,256:f", "128,256:f", 2**24),
        ("GemmV3", "512,128;512,256;128,256:f", "128,256:f", 2**24),
        ("GemmV3", "512,128;512,256", "128,256", 2**24),
        # So long a sum is shared by the cores.
        ("FusionOp_MatMul_Mul", "4,1024,16,16:h:nz;4,1024,16,16:h:nz;:f", "4,4,16,16:f:nz", 2**26),
        (
            "FusionOp_BatchMatMul_FusedMulAdd",
            "8,4,4,8,16,16:h:nz;8,4,4,8,16,16:h:nz;;8,1,1,128",
            NZ,
            2**25,
        ),
    ],
)
@pytest.mark.parametrize("chip", ["ascend910a", "ascend910b2"])
def test_a_matmul_and_what_follows_it_are_one_launch(chip, kind, inputs, outputs, macs):
    assert rebuilt(kind, inputs, outputs, chip)[1].macs == macs


def test_the_first_generation_pools_on_the_cube():
    large, small = "4,2,17,17,16:h:5d", "4,2,5,5,16:h:5d"
    gradient = f"{small};{small};2,5,5,1,16,16:h:C1HWNCoC0"
    for given in (("AvgPool", large, small), ("AvgPoolGradVm", gradient, large)):
        _, kernel, _, inferred = rebuilt(*given, "ascend910a")
        assert "kernel 5x5, stride 3" in inferred and kernel.macs
    assert not rebuilt("AvgPool", large, small)[1].macs


def test_the_loss_picks_one_element_a_row_and_its_gradient_fills_them():
    forward = rebuilt("NLLLoss", f"{F};1024:l;512:f", ":f;:f")[1]
    backward = rebuilt("NLLLossGrad", f"{F};:f;1024:i;512:f;:f", F)[1]
    assert moved(forward)[0] < 2**17 and moved(backward)[1] == pytest.approx(2**21, rel=0.01)


def attention(shape, stats, more, backward=False):
    qkv, stats = ";".join([shape] * 3), f"{stats}:f;{stats}:f"
    if backward:
        return rebuilt("FlashAttentionScoreGrad", f"{qkv};{shape};{more};{stats};{shape}", qkv)
    return rebuilt("FlashAttentionScore", f"{qkv};{more}", f"{stats};;{shape}")


@pytest.mark.parametrize("backward", [False, True])
def test_packed_sequences_are_as_many_as_their_ends(backward):
    _, packed, _, inferred = attention("1024,2,64", "1024,2,8", "2048,2048:b;4:l;4:l", backward)
    batched = attention("4,256,2,64", "4,2,256,8", "2048,2048:b", backward)[1]
    assert packed.cycles == batched.cycles and "4 packed sequences" in inferred
    assert "taken as one" in attention("256,2,64", "256,2,8", ":l", backward)[3]


@pytest.mark.parametrize(
    "mask, causal",
    [
        ("2,1,512,512:b", False),
        ("2,2,512,512:UINT8", False),
        ("2,1,1,512:b", False),
        ("1,1,512,512:b", True),
        ("512,512:UINT8", True),
    ],
)
def test_a_mask_for_each_sample_is_padding(mask, causal):
    _, kernel, _, inferred = attention("2,2,512,64", "2,2,512,8", mask)
    assert ("causal" in inferred) == causal and "dropout" not in inferred
    assert (kernel.macs < 2 * 4 * 512 * 512 * 64) == causal


def test_rows_too_far_apart_for_nd2nz_are_loaded_another_way():
    """Qwen3's gradient through its vocabulary, for which a 910B4 took 18.4 ms."""
    given = "MatMulV3", "4096,151936:BF16;151936,1024:BF16", "4096,1024:BF16"
    assert 8_000 < rebuilt(*given, "ascend910b4")[1].time_us < 18_400
    (kernel,) = rebuilt("MatMulV3", "16,65600;65600,16", "16,16", cores=1)[2].kernels
    loads = [x for x in kernel.code.stream(0) if isinstance(x, Nd2Nz) and x.rows > 1]
    assert loads and max(x.src_stride for x in loads) <= 2 * MAX_ND2NZ_STRIDE
