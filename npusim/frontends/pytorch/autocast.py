"""Autocast as torch_npu has it, on the CPU and the meta device.

Its lists are CUDA's (ATen's autocast_mode.h), but rms_norm and upsampling keep their input's type.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .patching import patched

_LOWER = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm group_norm norm frobenius_norm nuclear_norm cosine_similarity dist
    pdist cdist renorm logsumexp poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss ctc_loss
    cross_entropy_loss binary_cross_entropy binary_cross_entropy_with_logits
"""
# These give float32 unless the call names a type.
_RESULT = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum"
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""
_LISTS = {"lower": _LOWER, "float32": _FLOAT32, "result": _RESULT, "widest": _WIDEST}
_POLICIES = {name: policy for policy, names in _LISTS.items() for name in names.split()}

KEY = torch._C.DispatchKey.AutocastCPU
_ACCELERATORS = ("cuda", "npu")


class Autocast:
    """The kernels, for the threads in which `is_active`. A weight is cast once in an autocast."""

    def __init__(self, is_active: Callable[[], bool]) -> None:
        self._is_active = is_active
        self._casts: dict[Any, tuple[Any, Any]] = {}

    def install(self, library: Any, stack: ExitStack) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for op, own in _kernels().items():
                library.impl(op, partial(self._call, op, own), KEY.name, with_keyset=True)
        stack.enter_context(patched(torch, "clear_autocast_cache", self._clearing()))
        # A model names the accelerator that it was written for.
        stack.enter_context(patched(torch.autocast, "__init__", self._initialising()))
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            stack.enter_context(patched(torch, name, self._on_the_cpu(getattr(torch, name), 0)))
        for name in ("set_autocast_enabled", "set_autocast_dtype"):
            stack.enter_context(patched(torch, name, self._on_the_cpu(getattr(torch, name), 1)))

    def _clearing(self) -> Callable[[], None]:
        clear = torch.clear_autocast_cache

        def clear_both() -> None:
            self._casts.clear()
            clear()

        return clear_both

    def _initialising(self) -> Callable[..., None]:
        initialise = torch.autocast.__init__

        def on_the_cpu(
            own: Any, device_type: str, dtype: Any = None, *rest: Any, **more: Any
        ) -> None:
            if self._is_active() and device_type in _ACCELERATORS:
                is_open = torch.is_autocast_enabled("cpu")
                default = torch.get_autocast_dtype("cpu") if is_open else torch.float16
                device_type, dtype = "cpu", dtype or default
            initialise(own, device_type, dtype, *rest, **more)

        return on_the_cpu

    def _on_the_cpu(self, function: Callable[..., Any], values: int) -> Callable[..., Any]:
        """It takes a device, whose default is CUDA, and then so many values."""

        def call(*args: Any, **kwargs: Any) -> Any:
            device = args[0] if len(args) > values else "cuda"
            if kwargs or not self._is_active() or device not in _ACCELERATORS:
                return function(*args, **kwargs)
            return function("cpu", *args[len(args) - values :])

        return call

    def _call(self, op: Any, own: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        policy = _POLICIES.get(op.overloadpacket.__name__)
        if not self._is_active() and own:
            return own.call_boxed(keys, *args, **kwargs)
        if not self._is_active() or policy is None:
            return op.redispatch(keys.remove(KEY), *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEY)):
            if policy == "result":
                is_named = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
                if _is_eligible(args[0]) and not is_named:
                    kwargs = kwargs | {"dtype": torch.float32}
            else:
                cast = partial(self._cast, _type_for(policy, args))
                args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
            return op(*args, **kwargs)

    def _cast(self, dtype: Any, tensor: Any) -> Any:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
        if not is_weight or not torch.is_autocast_cache_enabled():
            return tensor.to(dtype)
        key = id(tensor), dtype, torch.is_grad_enabled()
        if key not in self._casts:
            self._casts[key] = tensor, tensor.to(dtype)
        return self._casts[key][1]


def _is_eligible(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.dtype != torch.float64)


def _type_for(policy: str, args: Any) -> Any:
    types = {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
    is_wide = policy == "float32" or policy == "widest" and torch.float32 in types
    return torch.float32 if is_wide else torch.get_autocast_dtype("cpu")


@cache
def _kernels() -> dict[Any, Any]:
    """The ops that autocast takes on the CPU or on CUDA, each with the CPU's kernel or None."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    on_cpu, found = set(registered(KEY.name)), {}
    for full_name in sorted(on_cpu.union(registered("AutocastCUDA"))):
        namespace, _, name = full_name.partition("::")
        name, _, overload = name.partition(".")
        if namespace == "aten" and (full_name in on_cpu or name in _POLICIES):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            found[op] = torch.library.get_kernel(op, KEY) if full_name in on_cpu else None
    return found


def callers_type() -> Any:
    """That of the autocast in which we are called, or None."""
    devices = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return next(map(torch.get_autocast_dtype, devices), None)
