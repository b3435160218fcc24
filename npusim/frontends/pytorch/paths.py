"""Keeps PyTorch off the shortcuts that it takes on one host device and not on another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from . import attention, rms_norm
from .overrides import kept_whole, with_autograd

_WHOLE: dict[Any, Any] = {
    torch.ops.aten.scaled_dot_product_attention.default: attention.attend,
    torch.ops.aten.rms_norm.default: rms_norm.normalise,
}


class _AsOnAnAccelerator(TorchFunctionMode):  # type: ignore[misc]
    """On the CPU dropout is four ops and a mask of floats; an accelerator has the fused one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        drops = func is torch.nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1
        if drops and not kwargs.get("inplace"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is torch.nn.functional.ctc_loss:  # with lists, it writes to a tensor's memory
            args = (*args[:2], *map(torch.as_tensor, args[2:4]), *args[4:])
        return func(*args, **kwargs)


@contextmanager
def same_paths() -> Iterator[None]:
    cuda, mha = torch.backends.cuda, torch.backends.mha
    before = cuda.fp16_bf16_reduction_math_sdp_allowed(), mha.get_fastpath_enabled()
    mkldnn = torch._C._get_mkldnn_enabled()
    cuda.allow_fp16_bf16_reduction_math_sdp(True)  # attention's products stay in 16 bits
    mha.set_fastpath_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), kept_whole(_WHOLE), _AsOnAnAccelerator():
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
