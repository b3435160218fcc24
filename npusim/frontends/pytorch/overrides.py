"""Ops that PyTorch takes apart on the host, but that an accelerator runs as one kernel."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from .autocast import Autocast

LIBRARY = torch.library.Library("npusim", "DEF")
# For an ATen op, what to call instead. That may give NotImplemented, for PyTorch's own way.
WHOLE: dict[Any, Callable[..., Any]] = {}
_state = threading.local()
_lock = threading.Lock()
_users: list[ExitStack] = []  # what undoes the overrides, once for each user of them


@contextmanager
def overridden(whole: bool) -> Iterator[None]:
    """Autocast, and with `whole` those ops too. Other threads are left as they are.

    It is done in the dispatcher: a function mode would not see inside nn.MultiheadAttention.
    """
    with _lock:
        _users.append(_users[0] if _users else _overriding())
    before = getattr(_state, "whole", None)
    _state.whole = whole
    try:
        yield
    finally:
        _state.whole = before
        with _lock:
            undo = _users.pop()
            if not _users:
                undo.close()


def _overriding() -> ExitStack:
    library, undo = torch.library.Library("aten", "IMPL"), ExitStack()
    undo.callback(library._destroy)
    for op in WHOLE:
        for key in ("AutogradCPU", "AutogradMeta"):
            library.impl(op, partial(_call, op), key)
    Autocast(lambda: getattr(_state, "whole", None) is not None).install(library, undo)
    return undo


def _call(op: Any, *args: Any, **kwargs: Any) -> Any:
    found = WHOLE[op](*args, **kwargs) if getattr(_state, "whole", None) else NotImplemented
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
