"""`capture` against PyTorch's own run of the same step."""

# ruff: noqa: E501

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from distributed import Client, LocalCluster
from torch import nn
from torch.utils.checkpoint import checkpoint

import npusim
from npusim.pytorch import capture
from tests.frontends import zoo

ASKED = [
    "resnet",
    "mobilenet_v2",
    "efficientnet",
    "convnext",
    "vit",
    "swin",
    "bert",
    "gpt2",
    "llama",
]


def outputs(network, values):
    return dict(zip(network.outputs, npusim.run(network, values).outputs, strict=True))


def expected_step(model, inputs, optimiser=None, loss=lambda output: output["loss"]):
    model = copy.deepcopy(model)
    before = copy.deepcopy(model.state_dict())
    total = loss(model(**inputs))
    total.backward()
    trained = {name: p for name, p in model.named_parameters() if p.grad is not None}
    found = {"loss": total} | {f"grad.{name}": p.grad.clone() for name, p in trained.items()}
    if optimiser:
        optimiser(model.parameters()).step()
        found |= trained
    buffers = {name: b for name, b in model.named_buffers() if name in before}
    found |= {name: b for name, b in buffers.items() if not torch.equal(b, before[name])}
    return {name: tensor.detach().double().numpy() for name, tensor in found.items()}


def assert_step(found, expected, tolerance=2e-3):
    assert found.keys() == expected.keys()
    # A gradient that cancels to nothing, as a bias's before a norm, is all rounding.
    floor = 1e-3 * max(np.abs(v).max() for k, v in expected.items() if k.startswith("grad."))
    for name, values in expected.items():
        error = np.abs(found[name].astype(float) - values).max()
        assert error <= tolerance * (np.abs(values).max() + floor), name


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


@pytest.mark.parametrize("name", [zoo.case(name) for name in (*ASKED, *zoo.OWN)])
def test_a_whole_model_is_captured_with_nothing_skipped(name):
    with torch.device("meta"):
        model, inputs = zoo.build(name, small=False)
    network = capture(model, inputs, optimizer="adamw", autocast="bfloat16")
    assert not network.skipped
    assert sum(name.startswith("grad.") for name in network.outputs) == len(
        list(model.parameters())
    )


@pytest.mark.parametrize(
    "name, fuse",
    [zoo.case(name, False) for name in (*ASKED, *zoo.OWN)]
    + [zoo.case(name, True) for name in (*zoo.LIBRARY, *zoo.OWN)],
)
def test_a_small_model_gives_pytorchs_step(name, fuse):
    model, inputs = zoo.build(name)
    options = {"fuse": fuse, "fractal": fuse, "cube_math_type": "keep_dtype"}
    network = capture(model, inputs, optimizer=sgd(model.parameters()), **options)
    found = outputs(network, {**model.state_dict(), **inputs})
    assert_step(found, expected_step(model, inputs, sgd), 0.05 if name == "mobilenet_v2" else 2e-3)


@pytest.mark.parametrize("name", [zoo.case("resnet"), zoo.case("llama")])
def test_the_meta_device_gives_the_cpus_kernels(name):
    model, inputs = zoo.build(name)
    with torch.device("meta"):
        on_meta = zoo.build(name)
    found = [
        npusim.run(capture(*given, optimizer="adamw", autocast="bfloat16")).kernels
        for given in ((model, inputs), on_meta)
    ]
    listed = [[(k.name, k.layer, k.phase, k.cycles) for k in kernels] for kernels in found]
    assert listed[0] == listed[1]
    assert {k.phase for k in found[0]} == {"forward", "backward", "optimizer"}


class Awkward(nn.Module):
    """Views, writes in place, a shared and a frozen layer, and a checkpoint."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.first = self.again = nn.Linear(8, 8)
        self.reentrant = reentrant

    def forward(self, x):
        y = self.norm(self.conv(x)).flatten(2).transpose(1, 2).clone()
        y[:, 0] *= 2
        y[..., 2:4].relu_()
        y = checkpoint(lambda t: self.first(t).tanh(), y, use_reentrant=self.reentrant)
        return {"loss": self.again(self.frozen(y)).square().mean()}


@pytest.mark.parametrize(
    "reentrant, layout", [(False, torch.channels_last), (True, torch.contiguous_format)]
)
def test_views_sharing_freezing_and_checkpoints(reentrant, layout):
    model = Awkward(reentrant).to(memory_format=layout)
    inputs = {"x": torch.randn(2, 4, 6, 6).contiguous(memory_format=layout)}
    network = capture(model, inputs, optimizer=sgd(model.parameters()), cube_math_type="keep_dtype")
    assert_step(outputs(network, model.state_dict() | inputs), expected_step(model, inputs, sgd))
    products = [(k.layer, k.phase) for k in npusim.run(network).kernels if k.name == "MatMul"]
    assert products.count(("first", "backward")) == 5  # two uses, and the second forward


def test_the_model_and_its_optimiser_are_left_as_they_were():
    model, inputs = zoo.build("segformer")
    optimiser = torch.optim.AdamW(model.parameters())
    model(**inputs).loss.backward()
    before = copy.deepcopy(model.state_dict()), [p.grad.clone() for p in model.parameters()]
    random = torch.get_rng_state()
    capture(model, inputs, optimizer=optimiser)
    torch.testing.assert_close(
        (model.state_dict(), [p.grad for p in model.parameters()]), before, rtol=0, atol=0
    )
    assert not optimiser.state and torch.equal(random, torch.get_rng_state())


def test_a_branch_on_a_parameter_names_its_line():
    layer = nn.Linear(3, 3)

    def model(x):
        return x * 2 if layer(x).sum() > 0 else x

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(npusim.Error, match=rf"test_capture.py, line {line}: `return x \* 2 if"):
        capture(model, torch.ones(3, requires_grad=True))


def test_an_op_that_we_lack_has_a_stand_in():
    x = torch.ones(64, 256, 256)
    network = capture(lambda x: torch.lgamma(x.exp()), x, backward=False)
    result = npusim.run(network)
    assert result.skipped == {"aten.lgamma": 1}
    assert [kernel.name for kernel in result.kernels] == ["Exp", "aten.lgamma (stand-in)"]
    assert result.skipped_us == result.kernels[1].time_us
    assert result.time_us == pytest.approx(sum(kernel.time_us for kernel in result.kernels))
    with pytest.raises(npusim.Error, match="lgamma"):
        npusim.run(network, {"input0": x})


def test_a_captured_network_sweeps_and_runs_without_torch(tmp_path):
    network = capture(*zoo.build("gpt2"), optimizer="adamw", autocast="bfloat16")
    grid = {"hbm.bandwidth": ["10GB/s", "1600GB/s"]}
    rows = npusim.sweep(pickle.loads(pickle.dumps(network)), grid).rows
    assert rows[0]["cycles"] > rows[1]["cycles"]
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, **local) as cluster, Client(cluster) as client:
        assert npusim.sweep(network, grid, executor=client.get_executor()).rows == rows
    network.save(tmp_path / "step.json")
    code = "import sys; sys.modules['torch'] = None; from npusim.cli.main import main; main()"
    command = [sys.executable, "-c", code, "run", tmp_path / "step.json", "--json"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f'"cycles": {npusim.run(network).cycles},' in printed


INDEX = torch.tensor([[2, 0, 1, 2], [1, 1, 0, 3]])
FUNCTIONS = {
    "arithmetic": lambda x: x.lerp(x.flip(0), 0.3).addcmul(x, x).fmod(0.7) + x.abs().pow(x) + 2**x,
    "trigonometry": lambda x: x.tanh().asin() + x.cosh() + x.atan2(x.roll(1)) + x.erfc() + x.asinh(),
    "activations": lambda x: F.mish(x) + F.elu(x) + F.logsigmoid(x) + F.softplus(x, 2) + F.selu(x),
    "prelu_glu": lambda x: F.glu(F.prelu(x, x[0, :, 0, 0]), -1),
    "reductions": lambda x: x.std(1) + x.logsumexp(1) + x.prod(1) + x.max(1)[0] + x.norm(dim=1),
    "scans": lambda x: x.cumsum(-1) + x.sort(-1)[0] + x.topk(2)[0].sum(-1, True),
    "indexing": lambda x: x[:, INDEX, :, INDEX].sum() + x[0, 0].gather(1, INDEX).index_select(1, INDEX[0]),
    "scatters": lambda x: x[0, 0].scatter_add(1, INDEX, x[1, 1, :2, :4]).index_add(0, INDEX[0], x[0, 1, :4]),
    "copies": lambda x: x.index_copy(1, INDEX[0, :3], x[:, 1:]) + x[0, 0].trace() + x.masked_scatter(x > 0, x.flip(0)),
    "scatter_reductions": lambda x: sum(x[0, 0].scatter_reduce(1, INDEX, x[1, 1, :2, :4], kind, include_self=own) for kind in ("mean", "amax", "amin") for own in (False, True)),
    "searches": lambda x: x * torch.bucketize(x.detach(), INDEX[0, 1:].float()) + x.fmax(x.flip(0)) + F.softshrink(x),
    "masks": lambda x: x.masked_fill(x > 1, 0).tril() + torch.where(x < 0, x, x * x).clamp(x.min(), x.mean()),
    "views": lambda x: x.unfold(2, 3, 2).diagonal(0, 1, 2).movedim(0, -1).repeat_interleave(2, 1),
    "pads": lambda x: F.pad(F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (1, 1, 1, 1), "circular"), (-1, 2)),
    "pools": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 2, 1, dilation=2), 3) + F.lp_pool2d(x, 2, 2),
    "adaptive_max": lambda x: F.adaptive_max_pool2d(x, (3, 2)),
    "uneven_adaptive_max": lambda x: F.adaptive_max_pool2d(x, 4),
    "signals": lambda x: F.max_pool1d(F.avg_pool1d(F.conv1d(x[0], x[1, :, :, :2]), 2, 1), 2),
    "resizing": lambda x: F.interpolate(F.interpolate(x, (7, 9), mode="bicubic"), scale_factor=1.5),
    "shuffles": lambda x: F.fold(F.unfold(F.pixel_shuffle(x, 2), 3, padding=1), (12, 12), 3, padding=1),
    "sampling": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False),
    "norms": lambda x: F.instance_norm(x) * F.rms_norm(x, (6,)) + F.normalize(x) + F.local_response_norm(x, 2),
    "products": lambda x: torch.einsum("bcij,bdjk->cdik", x, x).sum(0) + x[0, 0].addr(x[0, 1, 0], x[0, 2] @ x[1, 0, 0]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
    "recurrent": lambda x: torch.lstm_cell(x[0, 0], [x[0, 1], x[0, 2]], x[1].flatten(0, 1), x[0].flatten(0, 1))[0],
    "losses": lambda x: F.smooth_l1_loss(x, x.flip(1)) + F.kl_div(x, x.softmax(1), reduction="sum") + F.cross_entropy(x[0, 0, :4], INDEX[0], label_smoothing=0.1),
    "distances": lambda x: torch.cdist(x[0], x[1]) + F.cosine_similarity(x[0], x[1])[:, None] + F.pdist(x[0, 0]).sum(),
    "bags": lambda x: F.embedding_bag(INDEX, x[0, 0]) + F.embedding(INDEX, x[0, 1]).sum(1) + F.embedding_bag(INDEX.flatten(), x[1, 0], torch.tensor([0, 3]), mode="sum", per_sample_weights=x[1, 1, :2, :4].flatten()),
}  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_atens_ops_and_their_gradients(name):
    torch.manual_seed(1)
    x = torch.randn(2, 4, 6, 6, requires_grad=True)
    network = capture(FUNCTIONS[name], x, loss=lambda y: y.sin().sum(), cube_math_type="keep_dtype")
    assert not network.skipped
    loss = FUNCTIONS[name](x).sin().sum()
    expected = {
        "loss": loss.detach().numpy(),
        "grad.input0": torch.autograd.grad(loss, x)[0].numpy(),
    }
    assert_step(outputs(network, {"input0": x}), expected)


@pytest.mark.parametrize("lengths", [list, torch.tensor])
def test_a_ctc_loss_is_listed_and_the_rest_is_timed(lengths):
    def loss(scores):
        targets = torch.ones(2, 4, dtype=torch.long)
        return F.ctc_loss(scores.log_softmax(-1), targets, lengths([19, 19]), lengths([4, 3]))

    result = npusim.run(capture(nn.Linear(8, 12), torch.randn(19, 2, 8), loss=loss))
    assert result.skipped == {"aten._ctc_loss": 1, "aten._ctc_loss_backward": 1}
    assert sum(kernel.macs for kernel in result.kernels) == 2 * 38 * 8 * 12
