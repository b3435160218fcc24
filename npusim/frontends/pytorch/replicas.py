"""The replicas of a captured step: of DistributedDataParallel, or `dp` beside a split model."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from math import lcm
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from npusim.base.errors import ArgumentError, shown
from npusim.isa.links import Group
from npusim.ops.graph.draft import Draft, Node
from npusim.ops.graph.parallel.rewriting import inserted
from npusim.ops.graph.recipe import read_recipe
from npusim.ops.operators.collectives import Collective

from .collectives import Among, group_of
from .patching import patched
from .proxies import Proxies
from .tensors import local_of, sharded_like

_BUCKET_BYTES = 25 * 2**20  # as in DistributedDataParallel
_SHARDED = 'capture the plain model with parallel={"dp": n, "zero": 3}'
# Wrappers whose work is in hooks and buffers of their own, by the names of their classes.
_REFUSED = {
    "FSDPModule": ("fully_shard", _SHARDED),
    "FullyShardedDataParallel": ("FullyShardedDataParallel", _SHARDED),
    "DDP": ("replicate", 'use DistributedDataParallel, or the plain model with parallel={"dp": n}'),
}


def require_unwrapped(module: Any) -> None:
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torch.distributed") and kind.__name__ in _REFUSED:
            wrapper, advice = _REFUSED[kind.__name__]
            raise ArgumentError(f"the model is under {wrapper}, which is not captured; {advice}")


class Replicas:
    """On the whole world they are the recipe's `dp`; on a subgroup, collectives of the step."""

    def __init__(self) -> None:
        self._wrappers: list[Any] = []
        self._group: Group | None = None

    def noting(self) -> AbstractContextManager[None]:
        def forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            self._note(wrapper)
            return wrapper.module(*args, **kwargs)

        return patched(DistributedDataParallel, "forward", forward)

    def _note(self, wrapper: Any) -> None:
        if not wrapper.require_backward_grad_sync:
            raise ArgumentError(
                "DistributedDataParallel is called under no_sync; call it outside, and give "
                "accumulate=n for the micro-batches"
            )
        if wrapper._comm_hooks or wrapper._get_ddp_logging_data().get("comm_hook"):
            raise ArgumentError(
                "DistributedDataParallel has a communication hook, which is not captured; wrap "
                "the model without one"
            )
        if any(_localises(hook) for hook in wrapper.module._forward_hooks.values()):
            raise ArgumentError(
                "DistributedDataParallel wraps a model of DTensors, which is not captured; capture "
                'the model as parallelize_module gives it, with parallel={"dp": n}'
            )
        group = group_of(wrapper.process_group)
        if self._group not in (None, group):
            raise ArgumentError(
                "the step has DistributedDataParallel modules on different process groups, but "
                "they must share one"
            )
        self._group = group
        self._wrappers.append(wrapper)

    def beside(self, own: set[Group], cuts: set[Group], dp: int, world: int) -> None:
        """`dp` replicas of a step with its `own` collectives, and parameters split by `cuts`."""
        if self._group or not own | cuts or dp == 1:
            return
        width = lcm(*(group.ranks * group.stride for group in own | cuts))
        allowed = {n for n in range(1, world + 1) if world % (n * width) == 0} | {1}
        if not cuts:  # replicas may talk to each other, as experts do
            allowed.add(world)
        if dp not in allowed:
            raise ArgumentError(
                f"dp is {dp}, but must be one of {shown(sorted(allowed))}: the world has {world} "
                f"ranks, and the step is split over {width}"
            )
        self._group = Group(dp, world // dp, world)

    def averaged(self, gradients: dict[str, Any], proxies: Proxies) -> dict[str, Any]:
        if self._group is None:
            return gradients
        names, group = self._trained(gradients, proxies), self._group
        if group.ranks in (1, group.chips):
            return gradients
        found, among = dict(gradients), Among(group, stream="dp")
        terms = {name: local_of(gradients[name]) for name in reversed(names)}
        most_bytes = self._wrappers[0].bucket_bytes_cap if self._wrappers else _BUCKET_BYTES
        for bucket in _buckets(terms, most_bytes):
            for name, total in zip(bucket, among.reduced([terms[n] for n in bucket]), strict=True):
                found[name] = sharded_like(gradients[name], total / group.ranks)
        return found

    def _trained(self, gradients: Collection[str], proxies: Proxies) -> list[str]:
        """The parameters that have gradients, all of which must be the replicas'."""
        shared = {
            id(parameter)
            for wrapper in self._wrappers
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        trained = [p for p in proxies.all if p.name in gradients and (p.place or p.kind != "input")]
        for proxy in trained if self._wrappers else ():
            if shared.isdisjoint((id(proxy.real), id(proxy.traced))):
                raise ArgumentError(
                    f"{shown(proxy.name)} is trained, but DistributedDataParallel does not average "
                    "its gradient; wrap the whole model and ignore no parameter, or freeze this one"
                )
        return [proxy.name for proxy in trained]

    def finish(self, draft: Draft, parallel: Collection[str]) -> None:
        if self._group is None:
            return
        recipe, (ranks, _, world) = draft.recipe, self._group
        if "dp" in parallel and recipe.dp != ranks:
            raise ArgumentError(
                f"dp is {recipe.dp}, but the model's DistributedDataParallel has {ranks} ranks; "
                f"leave dp out, or give {ranks}"
            )
        if ranks in (1, world):
            draft.recipe = read_recipe(recipe._asdict() | {"dp": ranks})
            return
        for key in ("accumulate", "zero", "overlap"):
            if key in recipe.changes():
                raise ArgumentError(
                    f"{key} is {getattr(recipe, key)}, but must be left out where the group of "
                    f"replicas has only {ranks} of the {world} ranks"
                )
        anatomy = draft.anatomy
        samples, tokens = (n and n * ranks for n in (anatomy.samples, anatomy.tokens))
        draft.anatomy = anatomy._replace(samples=samples, tokens=tokens)
        draft.recipe = recipe._replace(dp=1)
        draft.nodes = _with_buckets_early(draft.nodes)


def _localises(hook: Any) -> bool:
    """Whether it is the hook with which torch hides DTensors from DistributedDataParallel."""
    return getattr(hook, "__module__", "") == "torch.distributed.tensor.parallel.ddp"


def _buckets(terms: dict[str, Any], most_bytes: int) -> Iterator[list[str]]:
    bucket, nbytes = [], 0
    for name, term in terms.items():
        bucket.append(name)
        nbytes += term.numel() * term.itemsize
        if nbytes >= most_bytes:
            yield bucket
            bucket, nbytes = [], 0
    if bucket:
        yield bucket


def _with_buckets_early(nodes: list[Node]) -> list[Node]:
    """Each starts when its last gradient is there, beside the rest of the backward pass."""
    others: list[Node] = []
    buckets: dict[int, list[Node]] = {}
    after: dict[str, int] = {}  # for each tensor, the place behind its maker
    for node in nodes:
        if isinstance(node.op, Collective) and node.op.stream == "dp":
            place = max(after.get(name, 0) for name in node.reads)
            buckets.setdefault(place, []).append(node)
        else:
            others.append(node)
            after |= dict.fromkeys(node.writes, len(others))
    return inserted(others, buckets)
