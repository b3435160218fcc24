"""Values that the host can work out while it captures, should a branch depend on them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

_A = torch.ops.aten
_MOST_ELEMENTS = 2**27  # of a tensor that is worked out
RANDOM_BRANCH = "the model decides something by a random number; this is a middling draw's step"


class Source(Flag):
    """What went into a tensor, beside the constants of the code."""

    NONE = 0
    ATTRIBUTE = auto()  # a tensor that the model holds outside its state_dict
    GIVEN = auto()  # an input or a buffer, for which a run may give other values
    DRAW = auto()


class TooLarge(Exception):
    pass


class Known:
    """A call that is made only when its result is asked for. Arguments may be Known too."""

    def __init__(
        self,
        func: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        source: Source = Source.NONE,
        elements: int = 0,
    ) -> None:
        self._func, self._arguments, self._elements = func, (args, kwargs or {}), elements
        self._needs = [leaf for leaf in tree_leaves(self._arguments) if isinstance(leaf, Known)]
        self._result: list[Any] = []
        self.source = source | Source.DRAW if _is_random(func) else source
        for need in self._needs:
            self.source |= need.source

    def get(self) -> Any:
        waiting = [self]  # not by recursion: a chain may be thousands of ops long
        with unset_fake_temporarily(), torch._C.DisableTorchFunction():
            while waiting:
                if missing := [need for need in waiting[-1]._needs if not need._result]:
                    waiting += missing
                elif not (ready := waiting.pop())._result:
                    ready._result.append(ready._work_out())
        return self._result[0]

    def get_if_small(self) -> Any:
        """None if it would take too much memory."""
        try:
            return self.get()
        except TooLarge:
            return None

    def _work_out(self) -> Any:
        func: Any = self._func
        args, kwargs = tree_map_only(Known, lambda known: known._result[0], self._arguments)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        # A test for NaNs gives one value for a whole activation, which is never spread out.
        if tensors and all(map(_is_uniform, tensors)) and not _is_random(func):
            one = tree_map_only(torch.Tensor, lambda t: t[(slice(1),) * t.ndim], args)
            if torch.Tag.pointwise in getattr(func, "tags", ()):
                shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
                return tree_map_only(torch.Tensor, lambda t: t.expand(shape), func(*one, **kwargs))
            if func in (_A.any.default, _A.all.default):
                return func(*one)
        if self._elements > _MOST_ELEMENTS:
            raise TooLarge
        return _middling(func, args, kwargs) if _is_random(func) else func(*args, **kwargs)


def uniform(like: Any, value: Any, source: Source = Source.NONE) -> Known:
    shape, dtype = tuple(like.shape), like.dtype
    return Known(lambda: torch.full((), value, dtype=dtype).expand(shape), source=source)


def _is_uniform(tensor: Any) -> bool:
    return bool(tensor.numel()) and tensor.layout == torch.strided and not any(tensor.stride())


def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


def _middling(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    warnings.warn(RANDOM_BRANCH, stacklevel=2)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        found = func(*args, **{key: v for key, v in kwargs.items() if key != "generator"})
    if func.overloadpacket in (_A.rand, _A.rand_like) and found.numel() == 1:
        return found.fill_(0.5)
    return found


def without_nans(func: Any, args: Sequence[Any]) -> bool | None:
    """For a test for NaNs or infinities, its answer if there are none."""
    packet = func.overloadpacket
    if packet in (_A.isnan, _A.isinf, _A.isposinf, _A.isneginf):
        return False
    if packet not in (_A.eq, _A.ne):
        return None
    if args[0] is args[1]:
        return packet is _A.eq
    is_infinite = isinstance(args[1], float) and abs(args[1]) == torch.inf
    return packet is _A.ne if is_infinite else None
