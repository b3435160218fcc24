"""The backward pass of a captured call."""

from typing import Any

import torch

from npusim.base.errors import ArgumentError, in_layer

from .names import ModuleNames
from .proxies import Proxies, Proxy


def gradients_of(loss: Any, proxies: Proxies, names: ModuleNames) -> dict[str, Any]:
    """By the name of each tensor that gets one."""
    nodes = _autograd_nodes(loss)
    for node in nodes:
        if getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False):
            with in_layer(names.made(node)):
                raise ArgumentError("sparse is True, but must be False: gradients are dense here")
        if hasattr(node, "variable"):
            proxies.traced(node.variable)
    wanted = [proxy for proxy in proxies.all if proxy.traced.requires_grad and proxy.traced.is_leaf]
    if not wanted or not loss.requires_grad:
        raise ArgumentError(
            "the loss depends on no parameter and on no input that requires a gradient; give "
            "backward=False to capture just the call"
        )
    # Accumulating into `.grad` may copy, so it is done only where nothing else works.
    accumulates = any("CheckpointFunction" in node.name() for node in nodes) or any(
        proxy.traced._post_accumulate_grad_hooks for proxy in wanted
    )
    leaves = {id(leaf): leaf for proxy in wanted for leaf in _leaves(proxy)}
    asked = () if accumulates else tuple(leaves.values())
    # Not by torch.autograd.grad, within which function modes are off.
    found = torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, asked, True, accumulate_grad=accumulates
    )
    with torch._C.DisableTorchFunction():
        found = [leaf.grad for leaf in leaves.values()] if accumulates else found
    by_leaf = dict(zip(leaves, found, strict=True))
    gradients = {}
    for proxy in wanted:
        if parts := [by_leaf[id(x)] for x in _leaves(proxy) if by_leaf[id(x)] is not None]:
            gradients[proxy.name] = sum(parts[1:], parts[0])
    return gradients


def _leaves(proxy: Proxy) -> list[Any]:
    """An autograd Function is handed a closed-over tensor as it is."""
    return [proxy.traced, proxy.real] if proxy.kind == "closure" else [proxy.traced]


def _autograd_nodes(loss: Any) -> set[Any]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += (source for source, _ in node.next_functions)
    return nodes
