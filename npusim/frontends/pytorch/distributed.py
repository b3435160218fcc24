"""What a capture does under a process group. Without one, it does nothing."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from npusim.base.errors import ArgumentError
from npusim.isa.links import Group
from npusim.ops.graph.draft import Draft
from npusim.ops.operators.basic import Fill
from npusim.ops.operators.collectives import AllReduce, Collective

from . import shards
from .collectives import Collectives
from .patching import patched
from .proxies import Proxies
from .replicas import Replicas, require_unwrapped
from .tensors import is_sharded


class Distributed:
    """The draft has its recipe already. `phase` gives that of the op being traced."""

    def __init__(self, draft: Draft, modules: Iterable[Any], phase: Callable[[], str]) -> None:
        self._world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
        self._draft, self._phase, self._replicas = draft, phase, Replicas()
        self._cuts: set[Group] = set()  # the groups among which parameters are sharded
        for module in modules if self._world else ():
            require_unwrapped(module)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._world:
                stack.enter_context(shards.tracing())
                stack.enter_context(self._replicas.noting())
                for name in ("_object_to_tensor", "_tensor_to_object"):
                    stack.enter_context(patched(dist.distributed_c10d, name, _refuse_objects))
                # An optimiser's step is traced once for each way that it can go, and one way runs.
                stack.enter_context(Collectives(keeps=lambda: self._phase() != "optimizer"))
            yield

    def reduced(self, gradients: dict[str, Any], proxies: Proxies, is_read: bool) -> dict[str, Any]:
        """The gradients as an optimiser needs them. `is_read` tells whether there is one."""
        found = dict(gradients)
        for proxy in proxies.all:
            if proxy.name in found and is_sharded(proxy.traced):
                found[proxy.name] = shards.placed_as(proxy.traced, found[proxy.name], is_read)
                if proxy.place or proxy.kind != "input":
                    self._cuts |= shards.groups_of(proxy.traced)
        if self._world:
            dp = self._draft.recipe.dp
            self._replicas.beside(_groups_in(self._draft), self._cuts, dp, self._world)
        return self._replicas.averaged(found, proxies)

    def finish(self, parallel: Collection[str]) -> None:
        """`parallel` has the keys of the recipe that the caller gave."""
        draft = self._draft
        self._replicas.finish(draft, parallel)
        if _groups_in(draft) and draft.recipe.dp not in (1, self._world):
            raise ArgumentError(
                f"dp is {draft.recipe.dp}, but the optimiser has collectives of its own, so it "
                f"must be 1 or the world size, {self._world}"
            )
        if self._cuts and draft.recipe.clip_grad_norm is not None:
            self._sum_norms(draft)

    def _sum_norms(self, draft: Draft) -> None:
        """Clipping finds the norm of this rank's shards, and the others' must be added to it."""
        with draft.within("optimizer", "optimizer"):
            for group in sorted(self._cuts):
                (norm,) = draft.apply(Fill((), 0.0, "float32"))
                draft.apply(AllReduce(*group, blocking=True, kept=True), norm)


def _groups_in(draft: Draft) -> set[Group]:
    ops = (node.op for node in draft.nodes if isinstance(node.op, Collective))
    return {Group(op.ranks, op.stride, op.chips) for op in ops}


def _refuse_objects(*_: Any, **__: Any) -> None:
    raise ArgumentError(
        "the step sends Python objects between ranks, whose sizes a capture does not know; send "
        "tensors, or call this outside the step"
    )
