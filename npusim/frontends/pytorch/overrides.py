"""Ops that PyTorch takes apart on the host, but that an accelerator runs as one kernel."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

LIBRARY = torch.library.Library("npusim", "DEF")
# For an ATen op, what to call instead. That may give NotImplemented, for PyTorch's own way.
Whole = Mapping[Any, Callable[..., Any]]
_state = threading.local()
_lock = threading.Lock()
_overrides: list[Any] = []  # the one library that overrides PyTorch's, once for each user of it


@contextmanager
def kept_whole(whole: Whole) -> Iterator[None]:
    """In the dispatcher: a function mode would not see inside nn.MultiheadAttention."""
    with _lock:
        _overrides.append(_overrides[0] if _overrides else _overriding(whole))
    before, _state.active = getattr(_state, "active", False), True
    try:
        yield
    finally:
        _state.active = before
        with _lock:
            library = _overrides.pop()
            if not _overrides:
                library._destroy()


def _overriding(whole: Whole) -> Any:
    library = torch.library.Library("aten", "IMPL")
    for op, ours in whole.items():
        for key in ("AutogradCPU", "AutogradMeta"):
            library.impl(op, partial(_call, op, ours), key)
    return library


def _call(op: Any, ours: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found = ours(*args, **kwargs) if getattr(_state, "active", False) else NotImplemented
    return op.decompose(*args, **kwargs) if found is NotImplemented else found


def define(schema: str, shapes: Callable[..., Any], on_host: Callable[..., Any]) -> Any:
    """An op of ours. `on_host` is for offload(numbers=False), and for use after the context."""
    op = getattr(torch.ops.npusim, LIBRARY.define(schema))
    torch.library.register_fake(op.default, shapes, lib=LIBRARY)
    LIBRARY.impl(op.default, on_host, "CPU")
    return op


@contextmanager
def with_autograd() -> Iterator[None]:
    """Inside a dispatch mode or a kernel, which run beneath it."""
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        yield
