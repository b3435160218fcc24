"""Any ATen call on real tensors, as a network of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.ops.graph.network import network_of

from .recording import Recorder
from .tensors import is_foreign, tensor_of

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class OneOp:
    """`network` is None if the chip cannot do the op. `values` are its inputs."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], math: str) -> None:
        self.network, self.values = None, dict[str, Any]()
        self._recorder = recorder = Recorder(math, _seed, lambda: ("", ""))
        self._given: dict[int, tuple[Any, Any, str]] = {}  # a tensor, its fake and its value's name
        types = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(is_foreign(t) or _is_too_wide(t) for t in types):
            return
        if torch.float64 in (kwargs.get("dtype"), *(a for a in args if isinstance(a, torch.dtype))):
            return
        args, kwargs = tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        try:
            with recorder:
                self._result = func(*args, **kwargs)
        except (*NEEDS_VALUES, fake_tensor.UnsupportedOperatorException):
            return
        given = {id(fake) for _, fake, _ in self._given.values()}
        new = [t for t in tree_leaves(self._result) if torch.is_tensor(t) and id(t) not in given]
        written = [f for _, f, name in self._given.values() if recorder.value(f).name != name]
        self._outputs = [fake for fake in (*new, *written) if fake.numel()]
        recorder.draft.outputs = {
            f"output{number}": recorder.value(fake).name
            for number, fake in enumerate(self._outputs)
        }
        recorder.draft.prune()
        self.network = network_of(recorder.draft, str(func.overloadpacket), False, False)

    def _fake(self, tensor: Any) -> Any:
        if id(tensor) not in self._given:
            name = f"input{len(self._given)}"
            # What an expanded tensor repeats is read once.
            part = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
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


def _is_too_wide(tensor: Any) -> bool:
    """The vector unit computes in 32 bits."""
    if tensor.dtype == torch.int64 and not tensor.is_meta:
        return bool((tensor != tensor.int()).any())
    return bool(tensor.dtype == torch.float64)


def _seed() -> int:
    """From PyTorch's generator, so that `manual_seed` repeats a run and checkpoints a mask."""
    with fake_tensor.unset_fake_temporarily():
        return int(torch.randint(2**31, ()))
