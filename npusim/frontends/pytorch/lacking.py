"""What a stand-in kernel needs to know of an ATen op that we lack: its results and its MACs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from npusim.ops.operators.skipped import Skipped

from .tensors import spec_of, values_in

_A = torch.ops.aten


def _ctc_results(log_chances: Any, targets: Any, *_: Any) -> Any:
    """The losses, and the table of sums at the most that any lengths could need."""
    time, batch = log_chances.shape[:2]
    sums = log_chances.new_empty(batch, time, 2 * targets.shape[-1] + 1)
    return log_chances.new_empty(batch), sums


def _margin_results(x: Any, target: Any, reduction: int) -> Any:
    return x.new_empty(() if reduction else x.shape[:-1]), x.new_empty(target.shape)


def _grouped_result(
    a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if {a.ndim, b.ndim} - {2, 3} or (offs is None) != (a.ndim == b.ndim == 3) or a.dtype != b.dtype:
        raise RuntimeError("_grouped_mm takes one type, and 2 or 3 axes; with 2, it needs offs")
    groups = () if a.ndim != b.ndim else a.shape[:1] if offs is None else offs.shape
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype)


# The results of ops that fake tensors would need values for, give in another shape, or refuse in
# types that the CPU takes.
_SHAPES: dict[Any, Callable[..., Any]] = {
    _A._grouped_mm: _grouped_result,
    _A.multilabel_margin_loss_forward: _margin_results,
    _A._ctc_loss: _ctc_results,
    _A._ctc_loss_backward: lambda dy, log_chances, *_: torch.empty_like(log_chances),
}
# For each product, the argument that is its left operand.
_LEFT = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("_scaled_mm_v2", "_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_sparse_addmm", "sparse_addmm"), 1),
    **dict.fromkeys(("matmul", "linear", "sparse_mm", "spmm", "smm", "hspmm"), 0),
}


def results_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Fake tensors with the shapes and types of any op's results."""
    return _SHAPES.get(func.overloadpacket, func)(*args, **kwargs)


def skipped_op(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
) -> Skipped:
    with unset_fake_temporarily():
        macs = macs_of(func.overloadpacket.__name__.removesuffix("_"), args, results)
    return Skipped(str(func.overloadpacket), tuple(map(spec_of, results)), macs)


def macs_of(name: str, args: Sequence[Any], results: Sequence[Any]) -> int:
    if name in _LEFT and len(args) > _LEFT[name] + 1:
        left, right = args[_LEFT[name] : _LEFT[name] + 2]
        # Groups that split the inner axis share it between them.
        groups = len(results[0]) if name == "_grouped_mm" and results[0].ndim > left.ndim else 1
        macs = results[0].numel() * left.shape[-1] // groups
        for operand in (left, right):  # a sparse one skips its zeros
            macs = macs * values_in(operand) // max(operand.numel(), 1)
    elif name == "convolution":
        x, w, transposed = args[0], args[1], args[6]
        macs = (x if transposed else results[0]).numel() * w.shape[1:].numel()
    elif name == "convolution_backward":
        (dy, x, w), transposed, wanted = args[:3], args[7], args[10]
        macs = (x if transposed else dy).numel() * w.shape[1:].numel() * sum(wanted[:2])
    else:
        return 0
    return int(macs) * (4 if results[0].is_complex() else 1)
