"""Keeps PyTorch off the shortcuts that it takes on one host device and not on another."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch

from . import attention, bags, rms_norm
from .bound_functions import bound_functions
from .overrides import WHOLE, overridden, with_autograd
from .patching import patched

aten = torch.ops.aten


def _dropout(x: Any, p: float, train: bool) -> Any:
    """On the CPU it is four ops and a mask of floats; an accelerator has the fused one."""
    return torch.native_dropout(x, p, True)[0] if train and 0 < p < 1 else NotImplemented


def _one_hot(x: Any, classes: int = -1) -> Any:
    """For traced tensors PyTorch compares instead, and so never sees a class out of range."""
    if classes < 1 or x.dtype != torch.int64 or not x.numel():
        return NotImplemented
    return x.new_zeros(*x.shape, classes).scatter(-1, x.unsqueeze(-1), 1)


WHOLE[aten.scaled_dot_product_attention.default] = attention.attend
WHOLE[aten.rms_norm.default] = rms_norm.normalise
WHOLE[aten.dropout.default] = _dropout
WHOLE[aten.one_hot.default] = _one_hot


class _WithoutMemory(TorchFunctionMode):  # type: ignore[misc]
    """Calls in which PyTorch would touch a tensor's memory without an op, or lose its shape."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding_bag and bags.are_even(*args, **kwargs):
            return bags.even(*args, **kwargs)
        if func is torch.nn.functional.ctc_loss:
            args = (*args[:2], *map(torch.as_tensor, args[2:4]), *args[4:])
        if func in (torch.tensor_split, torch.Tensor.tensor_split) and len(args) > 1:
            places = args[1].tolist() if torch.is_tensor(args[1]) else args[1]
            args = (args[0], places, *args[2:])
        return func(*args, **(kwargs or {}))


def causal_biases() -> AbstractContextManager[None]:
    """Their constructor fails under any dispatch mode. They have no use for their elements."""

    def new(kind: Any, *_: Any, **__: Any) -> Any:
        with no_dispatch(), torch._C.DisableTorchFunction():
            return torch.Tensor.__new__(kind)

    return patched(CausalBias, "__new__", staticmethod(new))


@contextmanager
def same_paths() -> Iterator[None]:
    cuda, mha = torch.backends.cuda, torch.backends.mha
    before = cuda.fp16_bf16_reduction_math_sdp_allowed(), mha.get_fastpath_enabled()
    mkldnn = torch._C._get_mkldnn_enabled()
    cuda.allow_fp16_bf16_reduction_math_sdp(True)  # attention's products stay in 16 bits
    mha.set_fastpath_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            overridden(True),
            _WithoutMemory(),
            causal_biases(),
            bound_functions(),
        ):
            yield
    finally:
        cuda.allow_fp16_bf16_reduction_math_sdp(before[0])
        mha.set_fastpath_enabled(before[1])
        torch._C._set_mkldnn_enabled(mkldnn)


def attention_backward_by_parts(mode: Any, dy: Any, *given: Any, **options: Any) -> Any:
    """The CPU's fused gradient as the meta device has it, with the `mode` seeing its products."""
    with with_autograd():
        q, k, v = (tensor.detach().requires_grad_() for tensor in given[:3])
        y, _ = torch.ops.aten._scaled_dot_product_attention_math(
            q, k, v, is_causal=given[6], enable_gqa=q.shape[1] != k.shape[1], **options
        )
        node = torch._C._current_autograd_node()
        sources = node.next_functions if "Attention" in node.name() else [(node, 0)] * 3
        needed = [x for x, (source, _) in zip((q, k, v), sources, strict=False) if source]
        with mode:
            found = dict(zip(map(id, needed), torch.autograd.grad(y, needed, dy), strict=True))
    return tuple(found.get(id(x), torch.zeros_like(x)) for x in (q, k, v))
