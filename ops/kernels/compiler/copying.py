"""Kernels that only move bits, as formulas: strided copies, with zeros for the target's padding."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from npusim.isa.dtypes import SIZES

from ..loops import DoesNotFit
from ..lowering import Lowering
from ..tensor import Tensor
from .access import Access, Axis
from .body import operand_name
from .expr import Expr, load, squeezed
from .formula import Domain, Formula, Placement
from .planner import compile_formula
from .sections import join_in_sequence, one_kernel

_BITS = {1: "uint8", 2: "int16", 4: "int32"}
_FAR = 2**40  # a stride that no burst runs along


class Copy(NamedTuple):
    """All of one shape. Without a source it writes zeros, as it does where `mask` has no bits."""

    target: Access
    source: Access | None = None
    mask: Access | None = None


def launch_copies(
    lowering: Lowering, name: str, dst: Tensor, copies: Sequence[Copy], covers: bool = True
) -> None:
    """As one kernel. Unless they cover `dst`, it is zeroed first."""
    first = len(lowering.kernels)
    try:
        _launch_all(lowering, name, dst, copies, covers)
    except DoesNotFit:  # a tile holds whole blocks, for which UB may be too small
        del lowering.kernels[first:]
        pads = any(a.size % a.block for copy in copies for a in copy.target.axes if a.block)
        plain = [part for copy in copies for part in _unblocked(copy)]
        _launch_all(lowering, name, dst, plain, covers and not pads)


def launch_fill(lowering: Lowering, name: str, dst: Tensor, value: float = 0.0) -> None:
    """With its padding."""
    whole = Access(dst.name, dst.dtype, (Axis(prod(dst.spec.storage_shape), 1),))
    _launch(lowering, name, _constant(value, whole), whole)


def _launch_all(
    lowering: Lowering, name: str, dst: Tensor, copies: Sequence[Copy], covers: bool
) -> None:
    first = len(lowering.kernels)
    if not covers:
        launch_fill(lowering, name, dst)
    with one_kernel(lowering, name):
        for target, source, mask in (_as_bits(copy) for copy in copies if all(copy.target.shape)):
            value = load(source) if source else _constant(0.0, target)
            value = (value & load(mask)).to(target.dtype) if mask else value
            _launch(lowering, name, value, target)
    if len(lowering.kernels) > first + 1:
        join_in_sequence(lowering, first)


def _constant(value: float, target: Access) -> Expr:
    return Expr("const", (), (), target.dtype, value).expand(target.shape)


def _as_bits(copy: Copy) -> Copy:
    """In integers, where UB would broadcast or mask: a float's cast could change its bits."""
    if copy.target.dtype == "int64":
        copy = Copy(*(own and own.split() for own in copy))  # type: ignore[arg-type]
    pairs = zip(copy.source.axes, copy.target.axes, strict=True) if copy.source else ()
    spreads = any(not at.stride if to.size > 1 else to.block > 1 for at, to in pairs)
    if not spreads and not copy.mask:
        return copy
    dtype = _BITS[SIZES[copy.target.dtype]]
    source = copy.source and copy.source._replace(dtype=dtype)
    return Copy(copy.target._replace(dtype=dtype), source, copy.mask)


def _launch(lowering: Lowering, name: str, value: Expr, target: Access) -> None:
    placement = Placement(Domain(squeezed(target.shape)), lambda expr: expr)
    axes = placement.domain.kept
    term = placement.place(value, axes)
    placement.number(target.name, placement.operand(target, axes)._replace(term=term))
    formula, names = placement.formula()
    for axis in target.axes:
        if axis.size == 1 and axis.block > 1:
            formula = _with_padded_axis(formula, axis)
    code = compile_formula(name, lowering.chip, formula, "never")
    assert code is not None
    lowering.launch_on(code, dict(zip(map(operand_name, range(len(names))), names, strict=True)))


def _with_padded_axis(formula: Formula, padded: Axis) -> Formula:
    """A domain leaves out axes of size 1, but this one has padding to be written."""
    loaded = Axis(1, _FAR if padded.stride == 1 else 0)  # lanes are transposed, and rows broadcast
    operands = tuple(
        own._replace(axes=(*own.axes, loaded if own.term is None else padded))
        for own in formula.operands
    )
    return formula._replace(domain=Domain((*formula.domain.sizes, 1)), operands=operands)


def _unblocked(copy: Copy) -> Iterator[Copy]:
    """Copies with plain strides, of the whole blocks and of the rest, without the padding."""
    columns = list(zip(*(own.axes for own in copy if own), strict=True))
    blocks = [max(axis.block for axis in column) or 1 for column in columns]
    cuts = []  # for each axis, the ways to take it: (first block, blocks, each one's size)
    for size, block in zip(copy.target.shape, blocks, strict=True):
        cuts.append([(0, size // block, block), (size // block, 1, size % block)])
    for cut in product(*([own for own in ways if own[1] * own[2]] for ways in cuts)):
        yield Copy(*(own and _part(own, blocks, cut) for own in copy))  # type: ignore[arg-type]


def _part(whole: Access, blocks: Sequence[int], cut: Sequence[tuple[int, int, int]]) -> Access:
    axes, offset = list[Axis](), whole.offset
    for axis, block, (first, count, size) in zip(whole.axes, blocks, cut, strict=True):
        axes += Axis(count, axis.step(block)), Axis(size, axis.stride)
        offset += first * axis.step(block)
    return Access(whole.name, whole.dtype, tuple(axes), offset)
