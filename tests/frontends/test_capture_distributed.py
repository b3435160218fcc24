"""`capture` under PyTorch's fake process group, which lives in this process and sends nothing."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import npusim
from npusim.ops.operators.collectives import Collective
from npusim.pytorch import capture

# torch is renaming its collectives, and CommDebugMode hooks every module.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Full backward hook")
WORLD = 8
X = torch.ones(16, 32)


@pytest.fixture(autouse=True, scope="module")
def world():
    dist.init_process_group("fake", rank=0, world_size=WORLD, store=FakeStore())
    yield
    dist.destroy_process_group()


def collectives(network):
    """The kind, the ranks, the stride and the elements given, of each."""
    return [
        (op.kind, op.ranks, op.stride, sum(int(np.prod(spec.shape)) for spec in specs))
        for _, op, specs in network.layers
        if isinstance(op, Collective)
    ]


def on_links(result):
    return [kernel for kernel in result.kernels if not kernel.cores]


def pieces(x, group, count=None):
    return [torch.empty_like(x) for _ in range(count or dist.get_world_size(group))]


def rows(x, factor):
    return x.new_empty(int(len(x) * factor), x.shape[1])


def parts(x, group):
    return list(x.chunk(dist.get_world_size(group)))


# Each gives its arguments from a tensor and a group. The first of them is what it writes.
IN_PLACE = [
    ("all_reduce", dist.all_reduce, lambda x, g: (x,)),
    ("all_reduce", dist.all_reduce, lambda x, g: (x, dist.ReduceOp.MAX)),
    ("all_reduce", dist.broadcast, lambda x, g: (x, 0)),
    ("all_reduce", dist.reduce, lambda x, g: (x, 0)),
    ("all_gather", dist.all_gather, lambda x, g: (pieces(x, g), x)),
    ("all_gather", dist.all_gather_into_tensor, lambda x, g: (rows(x, g.size()), x)),
    ("reduce_scatter", dist.reduce_scatter, lambda x, g: (rows(x, 1 / g.size()), parts(x, g))),
    ("reduce_scatter", dist.reduce_scatter_tensor, lambda x, g: (rows(x, 1 / g.size()), x)),
    ("all_to_all", dist.all_to_all_single, lambda x, g: (rows(x, 1), x)),
    ("all_to_all", dist.all_to_all, lambda x, g: (pieces(parts(x, g)[0], g), parts(x, g))),
]


@pytest.mark.parametrize(("kind", "call", "arguments"), IN_PLACE)
@pytest.mark.parametrize(("ranks", "is_async"), [(range(WORLD), False), (range(0, WORLD, 2), True)])
def test_a_collective_in_place_gives_the_output_its_values(kind, call, arguments, ranks, is_async):
    group = dist.new_group(list(ranks))

    def step(x):
        given = arguments(x * 2, group)
        work = call(*given, group=group, async_op=is_async)
        if is_async:
            work.wait()
        return given[0]

    network = capture(step, X, backward=False)
    assert collectives(network) == [(kind, len(ranks), ranks.step, X.numel())]
    (node,) = (node for node in network.nodes if isinstance(node.op, Collective))
    assert node.writes and node.op.blocking != is_async
    result = npusim.run(network)
    assert result.chips == WORLD and len(on_links(result)) == 1 and not result.skipped


@pytest.mark.parametrize(
    ("call", "kinds"),
    [
        (lambda x, g: functional.all_reduce(x, "sum", g), "all_reduce all_reduce"),
        (lambda x, g: functional.all_gather_tensor(x, 1, g), "all_gather reduce_scatter"),
        (
            lambda x, g: functional.reduce_scatter_tensor(x, "sum", 0, g),
            "reduce_scatter all_gather",
        ),
        (lambda x, g: functional.all_to_all_single(x, None, None, g), "all_to_all all_to_all"),
        (lambda x, g: functional.all_gather_tensor_autograd(x, 0, g), "all_gather reduce_scatter"),
        (lambda x, g: differentiable.all_reduce(x), "all_reduce all_reduce"),
        (lambda x, g: differentiable.broadcast(x, 0), "all_reduce all_reduce"),
        (lambda x, g: torch.cat(differentiable.all_gather(x)), "all_gather all_to_all"),
        (lambda x, g: differentiable.all_to_all_single(rows(x, 1), x), "all_to_all all_to_all"),
    ],
)
def test_a_differentiable_collective_has_one_each_way(call, kinds):
    x, shapes = X.clone().requires_grad_(), []

    def step(x):
        y = functional.wait_tensor(call(x, dist.group.WORLD))
        shapes.append(y.shape)
        return y.square().sum()

    assert [kind for kind, *_ in collectives(capture(step, x))] == kinds.split()
    with CommDebugMode() as eager:
        step(x).backward()
    assert shapes[0] == shapes[1] and eager.get_total_counts() == 2


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        dist.all_reduce(dy)
        return dy


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy


def test_megatrons_functions_are_timed_and_saved_but_have_no_numbers(tmp_path):
    first, up, down = nn.Linear(32, 32), nn.Linear(32, 8), nn.Linear(8, 32, bias=False)
    network = capture(lambda x: Leave.apply(down(up(Enter.apply(first(x))))), X, optimizer="sgd")
    assert collectives(network) == [("all_reduce", WORLD, 1, X.numel())] * 2
    assert [n.phase for n in network.nodes if isinstance(n.op, Collective)] == [
        "forward",
        "backward",
    ]
    network.save(tmp_path / "step.json")
    loaded = npusim.run(npusim.load_network(tmp_path / "step.json"))
    assert (loaded.cycles, loaded.chips) == (npusim.run(network).cycles, WORLD)
    with pytest.raises(npusim.Error, match="other ranks' values are unknown"):
        npusim.run(network, {"input0": X})


@pytest.mark.parametrize("fuse", [False, True])
def test_a_collective_that_nothing_reads_is_timed(fuse, tmp_path):
    def step(x):
        dist.all_reduce(x > 0, dist.ReduceOp.MAX)
        functional.all_gather_tensor(x + 1, 0, dist.group.WORLD)
        dist.barrier()
        return x * 2

    capture(step, X, backward=False, fuse=fuse).save(tmp_path / "step.json")
    result = npusim.run(npusim.load_network(tmp_path / "step.json"))
    assert [kernel.name for kernel in on_links(result)] == ["AllReduce", "AllGather", "AllReduce"]


def test_a_buffer_that_is_reduced_is_an_output_and_stays_as_it_was():
    model = nn.BatchNorm1d(32).eval()
    model.register_forward_hook(lambda module, *_: dist.all_reduce(module.running_var))
    network = capture(model, X)
    assert "running_var" in network.outputs and model.running_var.eq(1).all()


def reads_the_sum(x):
    count = torch.tensor(3)
    dist.all_reduce(count)
    return x * count.item()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda x: dist.send(x, 1), "send, which is not timed"),
        (lambda x: dist.irecv(x, 1), "recv, which is not timed"),
        (lambda x: dist.gather(x, pieces(x, None)), "gather, which is not timed"),
        (lambda x: dist.all_to_all_single(x + 1, x, None, [9] + [1] * 7), r"sizes \[9, 1.*8 of 2"),
        (lambda x: dist.all_gather([x[:1], *pieces(x, None, 7)], x), "only equal parts"),
        (lambda x: dist.all_gather(pieces(x, None, 3), x), "3 tensors, but its group has 8"),
        (lambda x: dist.all_gather_into_tensor(rows(x, 2), x), "1,024 elements.*give 4,096"),
        (lambda x: dist.all_reduce(x, group=dist.new_group([0, 1, 3])), r"ranks \[0, 1, 3\]"),
        (lambda x: dist.all_gather_object([None] * WORLD, 3), "Python objects"),
        (reads_the_sum, "count.item.*depend on values"),
    ],
)
def test_what_cannot_be_timed_is_refused(step, words):
    with pytest.raises(npusim.Error, match=words):
        capture(step, X, backward=False)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


def test_ddp_is_the_recipes_dp_and_has_numbers():
    model = DistributedDataParallel(mlp())
    network = capture(model, X, loss=torch.mean)
    result = npusim.run(network)
    plain = npusim.run(capture(model.module, X, loss=torch.mean, parallel={"dp": WORLD}))
    assert (result.cycles, result.chips) == (plain.cycles, WORLD)
    assert result.samples_per_s == pytest.approx(WORLD * len(X) / result.time_us * 1e6)
    x = torch.randn(WORLD * len(X), 32)
    outputs = npusim.run(network, model.state_dict() | {"input0": x}).outputs
    model.module(x).mean().backward()
    found = dict(zip(network.outputs, outputs, strict=True))
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(found[f"grad.{name}"], parameter.grad, atol=1e-6)


def test_ddp_is_found_within_a_function_and_still_works_afterwards():
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    network = capture(lambda x: model(x), X, optimizer=optimizer, parallel={"zero": 1})
    assert {kernel.name for kernel in on_links(npusim.run(network))} >= {"ReduceScatter"}
    assert not optimizer.state and all(p.grad is None for p in model.parameters())
    assert torch.equal(model(X), model.module(X))


def test_ddp_on_a_subgroup_reduces_its_buckets_beside_the_backward_pass():
    group = dist.new_group([0, 4])
    model = DistributedDataParallel(mlp(), process_group=group, bucket_cap_mb=0.005)
    network = capture(model, X, optimizer="adamw")
    found = collectives(network)
    assert [own[:3] for own in found] == [("all_reduce", 2, 4)] * 2
    assert sum(own[3] for own in found) == sum(p.numel() for p in model.parameters())
    result = npusim.run(network)
    assert result.chips == WORLD
    assert result.samples_per_s == pytest.approx(2 * len(X) / result.time_us * 1e6)
    assert on_links(result)[0].start_us < max(k.start_us for k in result.kernels if k.macs)
    with pytest.raises(npusim.Error, match="zero is 1, but must be left out.*2 of the 8"):
        capture(model, X, parallel={"zero": 1})


def test_replicas_that_exchange_tokens_take_a_recipe():
    model = mlp()
    model[1].register_forward_hook(
        lambda _, __, y: functional.all_to_all_single(y, None, None, dist.group.WORLD)
    )
    recipe = {"accumulate": 2, "parallel": {"dp": WORLD, "zero": 3}}
    result = npusim.run(capture(model, X, optimizer="sgd", **recipe))
    names = Counter(kernel.name for kernel in on_links(result))
    assert names["AllToAll"] == 4 and names["ReduceScatter"] and result.chips == WORLD


def test_what_ddp_would_do_otherwise_is_refused():
    model = DistributedDataParallel(mlp())
    for dp in (1, 4):
        with pytest.raises(npusim.Error, match=f"dp is {dp}, but .* has 8 ranks"):
            capture(model, X, parallel={"dp": dp})
    with model.no_sync(), pytest.raises(npusim.Error, match="no_sync.*accumulate"):
        capture(model, X)
    with pytest.raises(npusim.Error, match="'1.weight' is trained, but"):
        capture(nn.Sequential(model, nn.Linear(32, 4)), X)
    model.register_comm_hook(None, lambda state, bucket: None)
    with pytest.raises(npusim.Error, match="communication hook"):
        capture(model, X)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(32), nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))


def split_block(mesh, norm=nn.LayerNorm, device="cpu", by_sequence=False):
    layout = Shard(1) if by_sequence else Replicate()
    plan = {
        "up": ColwiseParallel(input_layouts=layout),
        "down": RowwiseParallel(output_layouts=layout),
    }
    with torch.device(device):
        block = Block(norm)
    return parallelize_module(
        block, mesh, plan | {"norm": SequenceParallel()} if by_sequence else plan
    )


def eager_counts(model, x):
    with CommDebugMode() as eager:
        model(x).sum().backward()
    names = {
        op: op.__name__.removesuffix("_tensor").removesuffix("_into")
        for op in eager.get_comm_counts()
    }
    return {names[op]: count for op, count in eager.get_comm_counts().items()}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("norm", "by_sequence"), [(nn.LayerNorm, False), (nn.LayerNorm, True), (nn.RMSNorm, True)]
)
def test_tensor_parallelism_has_the_collectives_that_pytorch_counts(norm, by_sequence, device):
    mesh, x = init_device_mesh("cpu", (WORLD,)), torch.ones(2, 4, 32)
    model = split_block(mesh, norm, device, by_sequence)
    before = dict(model.named_parameters())
    network = capture(model, x.to(device))
    found = collectives(network)
    expected = eager_counts(split_block(mesh, norm, "cpu", by_sequence), x)
    assert Counter(kind for kind, *_ in found) == expected and not network.skipped
    sizes = {"all_reduce": x.numel(), "all_gather": x.numel(), "reduce_scatter": WORLD * x.numel()}
    assert all(size == sizes[kind] for kind, _, _, size in found)
    assert all(p is before[name] and p.grad is None for name, p in model.named_parameters())
    assert norm is nn.LayerNorm or "RmsNorm" in {op.label for _, op, _ in network.layers}


@pytest.mark.parametrize(
    ("optimizer", "device"), [("adamw", "meta"), ("new", "meta"), ("used", "cpu")]
)
def test_an_optimiser_works_on_the_shards(optimizer, device, tmp_path):
    model = split_block(init_device_mesh("cpu", (WORLD,)), device=device, by_sequence=True)
    x = torch.ones(2, 4, 32, device=device)
    own = optimizer if optimizer == "adamw" else torch.optim.AdamW(model.parameters())
    if optimizer == "used":
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        own.step()
    network = capture(model, x, optimizer=own)
    assert network.inputs["up.weight"].shape == network.outputs["up.weight"].shape == (32, 32)
    more = Counter(collectives(network)) - Counter(collectives(capture(model, x)))
    assert more == {("all_reduce", WORLD, 1, 32): 2}  # the terms of the norm's gradients
    network.save(tmp_path / "step.json")
    result = npusim.run(npusim.load_network(tmp_path / "step.json"))
    held = {row["name"]: row["bytes"] for row in result.memory()}
    assert held["up.weight"] == held["optimizer.up.weight.exp_avg"] == 256 * 32 * 4 // WORLD
    assert result.chips == WORLD


def test_clipping_adds_up_the_shards_norms():
    model = split_block(init_device_mesh("cpu", (WORLD,)))
    plain, clipped = (
        on_links(npusim.run(capture(model, X, optimizer="sgd", clip_grad_norm=norm)))
        for norm in (None, 1.0)
    )
    assert len(clipped) == len(plain) + 1


def test_a_mesh_of_two_axes_gives_each_group_its_stride():
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
    model = split_block(mesh["tp"])
    assert {own[1:3] for own in collectives(capture(model, X))} == {(4, 1)}
    network = capture(model, X, optimizer=torch.optim.Adam(model.parameters()), parallel={"dp": 2})
    held = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters())
    assert [own for own in collectives(network) if own[1] == 2] == [("all_reduce", 2, 4, held)]
    assert npusim.run(network).chips == WORLD
    for dp in (4, WORLD):
        with pytest.raises(npusim.Error, match=rf"dp is {dp}, but must be one of \[1, 2\]"):
            capture(model, X, parallel={"dp": dp})
    _pre_dp_module_transform(model)
    with pytest.raises(npusim.Error, match='model of DTensors.*"dp": n'):
        capture(DistributedDataParallel(model, process_group=mesh["dp"].get_group()), X)
    x = DTensor.from_local(X, mesh, [Shard(0), Replicate()])
    network = capture(distribute_module(mlp(), mesh), x, optimizer="sgd")
    assert {own[:3] for own in collectives(network)} == {("all_reduce", 2, 4)}
    result = npusim.run(network)
    assert result.samples_per_s == pytest.approx(2 * len(X) / result.time_us * 1e6)


def test_attention_on_shards_of_heads_is_fused_and_a_change_of_axis_is_an_all_to_all():
    mesh = init_device_mesh("cpu", (WORLD,))

    def step(x):
        q = DTensor.from_local(x, mesh, [Shard(2)]).redistribute(placements=[Shard(1)])
        return F.scaled_dot_product_attention(q, q, q, is_causal=True).to_local()

    x = torch.ones(1, WORLD, 4, 16, requires_grad=True)
    network = capture(step, x)
    assert collectives(network) == [("all_to_all", WORLD, 1, x.numel())] * 2
    (specs,) = (specs for _, op, specs in network.layers if isinstance(op, npusim.ops.Attention))
    assert specs[0].shape == (1, 1, 4 * WORLD, 16)


def test_fully_shard_points_to_zero():
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (WORLD,)))
    with pytest.raises(npusim.Error, match='fully_shard.*"zero": 3'):
        capture(model, X)
