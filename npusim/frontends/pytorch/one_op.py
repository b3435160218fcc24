"""Any ATen call on real tensors, as a network of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.ops.graph.draft import Draft, Node
from npusim.ops.graph.network import Network, draft_of, network_of
from npusim.ops.operators.selection import WindowMax

from .lacking import skipped_op
from .recording import NEEDS_VALUES, Recorder
from .sparse import makes_sparse
from .tensors import is_dense, is_foreign, spec_of, tensor_of

aten = torch.ops.aten
_POOL_OF = {
    aten.max_pool2d_with_indices_backward.default: aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices_backward.default: aten.max_pool3d_with_indices.default,
}


class OneOp:
    """`network` is None if the chip cannot do the op. `values` are its inputs.

    A pool's kernels hand on a mask where PyTorch has indices. Its `network` makes each from x,
    and `timed` is without that.
    """

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], math: str) -> None:
        self.network: Network | None = None
        self.values: dict[str, Any] = {}
        self._recorder = recorder = Recorder(math, lambda: ("", ""))
        self._given: dict[int, tuple[Any, Any, str]] = {}  # a tensor, its fake and its value's name
        given = tree_leaves((args, kwargs))
        types = [leaf.dtype if torch.is_tensor(leaf) else leaf for leaf in given]
        if any(is_foreign(leaf) for leaf in given if torch.is_tensor(leaf)):
            return
        if any(dtype is torch.float64 for dtype in types) or makes_sparse(func.__name__, kwargs):
            return
        reads_storage = func.__name__.startswith("as_strided")
        if reads_storage and (args[0].storage_offset() or not is_dense(args[0])):
            return
        args, kwargs = tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        untimed: list[Node] = []
        try:
            with recorder:
                if func in _POOL_OF:
                    first = len(recorder.draft.nodes)
                    args = (*args[:-1], _POOL_OF[func](*args[1:-1])[1])
                    untimed = recorder.draft.nodes[first:]
                self._result = func(*args, **kwargs)
        except (*NEEDS_VALUES, UnsupportedOperatorException):
            return
        self._finish(str(func.overloadpacket), untimed)

    def _finish(self, name: str, untimed: list[Node]) -> None:
        recorder, draft = self._recorder, self._recorder.draft
        given = {id(fake) for _, fake, _ in self._given.values()}
        new = [t for t in tree_leaves(self._result) if torch.is_tensor(t) and id(t) not in given]
        written = [f for _, f, own in self._given.values() if recorder.value(f).name != own]
        self._outputs = [fake for fake in (*new, *written) if fake.numel()]
        draft.outputs = {f"output{n}": recorder.value(f).name for n, f in enumerate(self._outputs)}
        if recorder.has_pools:
            untimed += [node for node in draft.nodes if isinstance(node.op, WindowMax)]
        draft.prune()
        network = network_of(draft, name)
        if not network.skipped:
            self.network = network
            self.timed = _without(network, untimed) if untimed else network

    def _fake(self, tensor: Any) -> Any:
        if id(tensor) not in self._given:
            name, part = f"input{len(self._given)}", _stored(tensor)
            self.values[name] = part.clone()  # NumPy's view of a tensor would stop it resizing
            fake = self._recorder.input(name, self.values[name])
            if fake.shape != tensor.shape:
                with self._recorder:
                    fake = fake.expand(tensor.shape)
            self._given[id(tensor)] = tensor, fake, self._recorder.value(fake).name
        return self._given[id(tensor)][1]

    def returned(self, *arrays: Any) -> Any:
        """Write to the tensors that the op changes, and give what it returns."""
        real = {id(fake): tensor for tensor, fake, _ in self._given.values()}

        def tensor_for(fake: Any) -> Any:
            if id(fake) not in real:
                strides = fake.stride() if 0 not in fake.stride() else None
                real[id(fake)] = (
                    torch.empty_strided(fake.shape, strides, dtype=fake.dtype)
                    if strides
                    else torch.empty(fake.shape, dtype=fake.dtype)
                )
            tensor = real[id(fake)]
            return tensor if tensor.shape == fake.shape else tensor.resize_(fake.shape)

        for fake, array in zip(self._outputs, arrays, strict=True):
            tensor_for(fake).copy_(tensor_of(array).reshape(fake.shape))
        return tree_map_only(torch.Tensor, tensor_for, self._result)


def stand_in_for(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Network:
    """For a call that PyTorch has made. One that returns nothing has written its first argument."""
    draft = Draft()
    given = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    inputs = [draft.input(f"input{n}", spec_of(_stored(t))) for n, t in enumerate(given)]
    made = args[:1] if result is None and func._schema.is_mutable else result
    results = [leaf for leaf in tree_leaves(made) if torch.is_tensor(leaf)] or [torch.empty(())]
    found = draft.apply(skipped_op(func, args, kwargs, results), *inputs, None)
    draft.outputs = {f"output{n}": value.name for n, value in enumerate(found) if value}
    return network_of(draft, str(func.overloadpacket))


def _stored(tensor: Any) -> Any:
    """What an expanded tensor repeats is read once."""
    if tensor.layout != torch.strided:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _without(network: Network, nodes: Sequence[Node]) -> Network:
    """What these nodes give becomes its inputs."""
    draft, made = draft_of(network), {name for node in nodes for name in node.writes}
    draft.nodes = [node for node in draft.nodes if made.isdisjoint(node.writes)]
    draft.inputs += sorted(made)
    return network_of(draft, network.name)
