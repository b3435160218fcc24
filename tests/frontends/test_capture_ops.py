"""The rarer ATen ops: each has time and numbers, or a stand-in."""

import subprocess
import sys
from math import inf, nan, prod

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import npusim
from npusim.pytorch import capture, offload
from tests import helpers as h
from tests.frontends.against_eager import assert_as_eager, simulated

T = torch.tensor
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (is in beta|checks are implicitly)")


def floats(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


def integers(*shape, dtype=torch.int64, most=4):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-most, most, shape, generator=generator).to(dtype)


def timed(way, function, *inputs):
    """The result of a forward and a backward pass."""
    if way == "capture":
        return npusim.run(capture(function, inputs))
    with offload(step=True) as offloaded:
        function(*inputs).sum().backward()
    return offloaded.result


WAYS = pytest.mark.parametrize("way", ["capture", "offload"])
ODD = T([[1, nan, 1, 3, nan, -inf], [2, 2, inf, 0, 2, 5], [nan] * 6])

# Ordering and counting


@pytest.mark.parametrize("function", [torch.cummax, torch.cummin, torch.median, torch.nanmedian])
def test_running_extremes_and_medians(function):
    assert_as_eager(lambda x: function(x, 0), floats(11, 3))
    assert_as_eager(lambda x: function(x, -1), integers(2, 9))
    assert_as_eager(lambda x: function(x, 1), ODD[:2])


def test_other_order_statistics():
    assert_as_eager(lambda x: (x.median(), x.nanmedian(), x.nanmedian(1)[0]), ODD)
    assert_as_eager(lambda x: (x.kthvalue(2, 0, True), x.logcumsumexp(1)), floats(5, 6))
    assert_as_eager(lambda x: x.mode()[0], integers(6, 9, dtype=torch.int8))


def test_histc():
    assert_as_eager(lambda x: (x.histc(7), x.histc(3, -1, 0.5)), floats(300, grad=False))
    assert_as_eager(lambda x: (x.histc(4, 0, 3), x[0, :1].histc(3)), ODD)
    with pytest.raises(npusim.Error, match="range of histc is not finite"):
        simulated(torch.histc, T([0, inf]))


def test_searchsorted():
    def search(edges, x):
        order = edges.argsort()
        sides = (torch.searchsorted(edges, x, sorter=order, side=s) for s in ("left", "right"))
        return *sides, torch.searchsorted(edges[0], 1, sorter=order[0], out_int32=True)

    assert_as_eager(search, integers(2, 7), integers(2, 5))
    assert_as_eager(search, integers(2, 300, most=50), integers(2, 40, most=70))


def test_a_large_search_or_scatter_does_not_compare_all_pairs():
    def call(x, index, source):
        rows = index[:, None].expand(source.shape)
        return x.scatter_reduce(0, rows, source, "amax"), torch.searchsorted(index, index)

    with torch.device("meta"):
        inputs = torch.empty(5000, 8), torch.empty(4000, dtype=torch.int64), torch.empty(4000, 8)
    network = capture(call, inputs, backward=False)
    assert max(prod(spec.shape) for spec in network._specs.values()) < 50_000


@pytest.mark.parametrize("count, replacement", [(1, False), (3, False), (4, True)])
def test_multinomial_draws_by_the_weights(count, replacement):
    weights = T([1.0, 0, 6, 3, 0]).repeat(2000, 1)
    drawn = simulated(lambda w: w.multinomial(count, replacement), weights)["output0"]
    assert drawn.shape == (2000, count) and set(drawn.flatten().tolist()) == {0, 2, 3}
    shares = drawn[:, -replacement].bincount(minlength=5) / 2000
    assert (shares - weights[0] / 10).abs().max() < 0.04
    assert replacement or (drawn.sort().values.diff() > 0).all()


def test_multinomial_refuses_weights_that_are_no_distribution():
    with pytest.raises(npusim.Error, match="weights of multinomial"):
        simulated(lambda w: w.multinomial(1), T([1.0, -0.5]))


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode, padding):
    def bags(table, index, offsets, weights=None):
        options = {"per_sample_weights": weights, "include_last_offset": padding is None}
        return F.embedding_bag(index, table, offsets, mode=mode, padding_idx=padding, **options)

    index, offsets = T([2, 0, 4, 2, 1, 1, 3, 2, 0]), T([0, 3, 3, 4, 9])
    assert_as_eager(bags, floats(5, 3), index, offsets, *[floats(9)] * (mode == "sum"))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_integer_products_are_exact(dtype):
    def products(a, b):
        return a @ b, a[0] @ b[:, 0], torch.addmm(b[0], a[0], b, beta=2, alpha=3)

    a, b = (integers(*shape, dtype=dtype, most=2**40) for shape in [(2, 5, 33), (33, 7)])
    assert_as_eager(products, a, b, exact=True)


# Calls that PyTorch cannot trace as they are


def test_batch_norm_in_evaluation_gives_all_three_results():
    def norm(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, False, 0.1, 1e-5)

    assert_as_eager(norm, floats(3, 4), floats(4, grad=False), torch.ones(4))


def test_tensor_split_at_a_tensor():
    assert_as_eager(lambda x: torch.tensor_split(x, T([1])), floats(3, 2))


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_is_its_mask(make):
    q, k, outer = floats(1, 2, 2, 8), floats(1, 2, 4, 8), make(2, 4)
    for bias in (lambda: make(2, 4), lambda: outer):
        assert_as_eager(lambda q, k, b=bias: F.scaled_dot_product_attention(q, k, k, b()), q, k)
    with offload(step=True):
        found = F.scaled_dot_product_attention(q, k, k, make(2, 4))
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, k, outer))


# Stand-ins


@WAYS
@pytest.mark.parametrize("name", ["inv", "cholesky", "solve"])
def test_linear_algebra_is_listed_as_skipped(name, way):
    matrices = [(torch.eye(4) + 1).requires_grad_()] * (1 + (name == "solve"))
    result = timed(way, getattr(torch.linalg, name), *matrices)
    assert any(name in op for op in result.skipped) and 0 < result.skipped_us < result.time_us


@WAYS
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
@pytest.mark.parametrize("origin", ["input", "trained", "closure", "made"])
def test_a_sparse_product_is_a_stand_in_with_the_macs_of_its_values(origin, layout, way):
    dense, x = torch.eye(64), floats(64, 32)
    sparse = dense.to_sparse(layout=layout).requires_grad_(origin == "trained")
    function, *inputs = {
        "closure": (lambda x: sparse @ x, x),
        "made": (lambda a, x: a.to_sparse(layout=layout) @ x, dense, x),
    }.get(origin, (torch.sparse.mm, sparse, x))
    result = timed(way, function, *inputs)
    products = [kernel for kernel in result.kernels if kernel.macs]
    assert result.skipped and {kernel.phase for kernel in products} == {"forward", "backward"}
    assert products[0].macs == 64 * 32


def test_a_gradient_passes_through_a_sparse_tensor_that_the_call_makes():
    def gather(weights, edges, x):
        adjacency = torch.sparse_coo_tensor(edges, weights.exp(), (4, 4)).coalesce()
        assert adjacency.is_sparse and adjacency.shape == (4, 4)
        return torch.sparse.mm(adjacency, x)

    network = capture(gather, (floats(3), T([[0, 1, 3], [1, 2, 0]]), floats(4, 2, grad=False)))
    assert network.outputs["grad.input0"].shape == (3,) and npusim.run(network).skipped_us


@pytest.mark.parametrize("optimizer", ["adamw", torch.optim.Adam])
def test_a_model_that_rebuilds_its_sparse_buffer_is_trained_and_left_as_it_was(optimizer):
    class Graph(torch.nn.Linear):
        def forward(self, x):
            edges = self.edges.to(x.device).mul_(2)
            parts = edges.crow_indices(), edges.col_indices(), edges.values().sqrt()
            return torch.sparse_csr_tensor(*parts, edges.shape) @ super().forward(x)

    model = Graph(8, 16)
    model.register_buffer("edges", torch.eye(32).to_sparse_csr())
    optimizer = optimizer if optimizer == "adamw" else optimizer(model.parameters())
    network = capture(model, floats(32, 8, grad=False), optimizer=optimizer)
    assert "weight" in network.outputs and model.edges.values().sum() == 32
    assert 32 * 16 in [k.macs for k in npusim.run(network).kernels if "matmul" in k.name]


@pytest.mark.parametrize("chip", h.GENERATIONS)
def test_a_stand_in_does_its_macs(chip):
    def result(depth):
        x = torch.empty(4096, depth, dtype=torch.float16, device="meta")
        w = torch.empty(4096, depth // 2, dtype=torch.uint8, device="meta")
        scales = torch.empty(depth // 256, 4096, 2, dtype=torch.float16, device="meta")

        def product(x, w, scales):
            return torch._weight_int4pack_mm_for_cpu(x, w, 256, scales)

        return npusim.run(capture(product, (x, w, scales), backward=False), chip=chip)

    shallow, deep = result(256), result(4096)
    assert deep.skipped == {"aten._weight_int4pack_mm_for_cpu": 1}
    assert deep.skipped_us == deep.time_us
    assert [kernel.macs for kernel in deep.kernels] == [4096**3]
    # Its bytes grow by half, so it is the MACs that take the time.
    assert deep.time_us > 3 * shallow.time_us


# Corners that PyTorch's own samples reach

BYTES, IMAGE = T([255, 44, 3], dtype=torch.uint8), integers(2, 3, 5, 6, dtype=torch.uint8, most=128)
NONE = torch.zeros(2, 0, dtype=torch.int64)
CORNERS = {
    "a number wraps to its tensor's type": (
        lambda x: (x == -1, x < 300, x // 300, x % T(300), x.clamp(min=-2), x.maximum(T(300))),
        BYTES,
    ),
    "any of bytes over no axis": (lambda x: x.any(dim=()), BYTES),
    "integer arange of floats": (lambda x: x + torch.arange(1.5, 4, 1.5, dtype=x.dtype), T(0)),
    "integer linspace": (lambda x: torch.linspace(x, -(2**40), 9, dtype=x.dtype), T(2**41 + 4)),
    "triangles": (lambda x: x + torch.tril_indices(4, 3, -1) * torch.triu_indices(3, 3), T(0)),
    "bilinear bytes": (lambda x: F.interpolate(x, (8, 4), mode="bilinear"), IMAGE),
    "bicubic bytes": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bicubic"), IMAGE),
    "integer pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True), integers(1, 6, 5, most=2**50)),
    "negative divisor": (lambda x: F.avg_pool2d(x, 2, divisor_override=-2), floats(1, 4, 4)),
    "empty index": (lambda x, i: (x.gather(0, i), x.scatter(0, i, 1.0)), floats(5), NONE),
    "empty mask": (lambda x, i: (i.nonzero(), x.masked_select(i.bool())), floats(1), NONE),
    "no axes": (lambda x: (x.max(0), x.topk(1), x.sort(), x.scatter(0, T(0), 2.0)), floats()),
    "take and put": (
        lambda x, i: x.put(i, x.take(i - 1), True),
        floats(2, 3),
        T([[0, 4], [4, -1]]),
    ),
    "index_reduce": (lambda x, i: x.index_reduce(1, i, x * 2, "amax"), floats(2, 3), T([0, 2, 0])),
    "bilinear": (F.bilinear, floats(4, 2), floats(4, 3), floats(5, 2, 3)),
    "allclose": (lambda x: x * torch.allclose(x, x + 1e-9) + torch.allclose(x, -x), floats(3)),
    "one margin": (
        lambda x, y: F.multilabel_margin_loss(x, y, reduction="none"),
        floats(4),
        T([3, 0, -1, 1]),
    ),
    "margins": (lambda x, y: F.multi_margin_loss(x, y, 2), floats(3, 4), T([3, 0, 1])),
    "integer max pool": (lambda x: F.max_pool2d(x, 2, 1, 1), integers(1, 3, 3, most=2**60)),
    "powers that wrap": (
        torch.pow,
        T([3, -7, 6, 5, -1, 0]),
        T([64, 2**62 + 2**31, 2**40, -1, -3, 0]),
    ),
    "small powers that wrap": (torch.pow, T([3, -7, 6]).char(), T([127, 33, 32]).char()),
    "atan2 of zeros": (torch.atan2, T([0.0, -0.0, -0.0, 0.0]), T([-0.0, -1.0, -inf, 0.0])),
    "dropout's gradient of integers": (
        lambda x: torch.ops.aten.native_dropout_backward(x, x > 0, 2.0),
        T([100, -3]).char(),
    ),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_gives_pytorchs_result(name):
    assert_as_eager(*CORNERS[name])


def test_integers_that_would_need_float64_or_the_cube_have_a_stand_in():
    def call(x):
        return F.conv1d(x, x) + torch.logspace(0, 12, 5, dtype=x.dtype)

    network = capture(call, integers(1, 2, 3), backward=False)
    assert network.skipped == {"aten.convolution": 1, "aten.logspace": 1}


def test_as_strided_cannot_read_the_storage_around_an_input():
    x = torch.arange(20.0)[5:15]
    with pytest.raises(npusim.Error, match="as_strided reads the storage of 'input0'.*offset 5"):
        simulated(lambda x: x.as_strided((2, 2), (1, 2), 5), x)
    assert_as_eager(lambda x: x.as_strided((2, 2), (1, 2)), x)
    assert_as_eager(lambda x: x.as_strided((2, 2), x.stride() * 2), x[::2])
    with offload(step=True):
        assert torch.as_strided_copy(x, (2,), (1,), 5).tolist() == [5, 6]


def test_a_new_process_knows_every_op_that_a_saved_network_may_name():
    script = (
        "import pkgutil, sys, npusim.ops.operators as o\n"
        "print([m.name for m in pkgutil.iter_modules(o.__path__, o.__name__ + '.')"
        " if m.name not in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
