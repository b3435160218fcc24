"""A kernel's tensors in GM, sliced in elements."""

from collections.abc import Sequence
from math import prod
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import SIZES
from npusim.isa.memory import Address

from ..compiler.expr import Expr
from ..strides import Sizes, reshaped_strides
from ..tensor import Tensor
from .indices import Index, ends_of, first_of


class Window(NamedTuple):
    """A tile's place in GM: rows of adjacent elements. The offset and stride are in elements."""

    name: str
    dtype: str
    offset: int
    rows: int
    cols: int
    stride: int

    def at(self, row: int) -> Address:
        return Address(self.name, (self.offset + row * self.stride) * SIZES[self.dtype])

    @property
    def shape(self) -> "Window":
        """All but its place."""
        return self._replace(offset=0)

    @property
    def pitch(self) -> int:
        return self.stride * SIZES[self.dtype]


class Picks(NamedTuple):
    """The numbers of a tile's rows, out of so many."""

    index: Window  # type: ignore[assignment]
    rows: int


class Slice:
    """Part of a tensor. Index it as an array, or with ranges; what passes the end is left out."""

    __array_ufunc__ = None

    def __init__(
        self,
        whole: Tensor,
        is_output: bool,
        box: Sequence[range],
        axes: Sequence[int | None],
        moves: Sequence[Any] = (),
        picked: tuple[int, Expr] | None = None,
    ) -> None:
        self.whole, self.is_output = whole, is_output
        self.box = tuple(box)  # on each axis of the whole
        self.moves = tuple(moves) or (0,) * len(box)  # how far symbolic indices take it from there
        self._axes = axes  # for each of its own axes, that of the whole; None for a new one
        self.picked = picked  # an axis of the whole, and the tile that has the indices along it
        sizes = [
            picked[1].size if picked and picked[0] == n else len(own) for n, own in enumerate(box)
        ]
        self.shape: Sizes = tuple([1 if axis is None else sizes[axis] for axis in axes])

    @classmethod
    def of(cls, tensor: Tensor, is_output: bool) -> "Slice":
        shape = tensor.spec.shape
        return cls(tensor, is_output, list(map(range, shape)), range(len(shape)))

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __repr__(self) -> str:
        parts = ", ".join(f"{part.start}:{part.stop}" for part in self.box)
        return f"<{self.whole.name}[{parts}] in GM>"

    def reshape(self, *shape: Any) -> "Slice":
        """A whole tensor in another shape. One size may be -1."""
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        size, known = prod(self.shape), prod(n for n in given if n != -1)
        sizes = [size // max(known, 1) if n == -1 else n for n in given]
        strides = None
        if (
            not self.picked
            and self.shape == self.whole.spec.shape
            and prod(sizes) == size
            and min(sizes) > 0
        ):
            strides = reshaped_strides(self.shape, self.whole.steps, sizes)
        if strides is None:
            raise ArgumentError(
                f"{self} cannot be reshaped to {tuple(given)}; reshape a whole tensor, to as many "
                "elements"
            )
        return Slice.of(self.whole.strided(sizes, strides), self.is_output)

    def __getitem__(self, key: Any) -> "Slice":
        keys = list(key) if isinstance(key, tuple) else [key]
        spare = len(self._axes) - sum(k is not None and k is not Ellipsis for k in keys)
        if spare < 0:
            raise ArgumentError(f"{self} has {len(self._axes)} axes, but is given more indices")
        at = next((place for place, k in enumerate(keys) if k is Ellipsis), len(keys))
        keys[at : at + 1] = [slice(None)] * spare
        box, axes, own = list(self.box), list[int | None](), iter(self._axes)
        moves, picked = list(self.moves), self.picked
        for index in keys:
            axis = None if index is None else next(own, None)
            if isinstance(index, Expr):
                if axis is None or picked or index.rank != 2 or 1 not in index.shape:
                    raise ArgumentError(
                        f"{self} is indexed by {index}, but takes one row or column of indices, "
                        "on one axis"
                    )
                picked, index = (axis, index), slice(None)
            elif picked and axis == picked[0] and index != slice(None):
                raise ArgumentError(f"the rows of {self} are picked already; load fewer indices")
            if axis is not None and _is_symbolic(index):
                index, further = self._at_first(len(box[axis]), index)
                moves[axis] += further
            part = self._part(range(1) if axis is None else box[axis], index)
            if axis is not None:
                box[axis] = part
            if not isinstance(index, Integral):
                axes.append(axis)
        return Slice(self.whole, self.is_output, box, axes, moves, picked)

    def _at_first(self, size: int, index: Any) -> tuple[Any, Any]:
        """A symbolic index as it is now, and how far the others are from that."""
        if isinstance(index, Index):
            start = _from_start(index, size)
            stop = start + 1
        else:
            start, stop = (_from_start(end, size) for end in ends_of(index, size))
        low, high = (
            n.ends()[at] if isinstance(n, Index) else n for at, n in enumerate((start, stop))
        )
        in_loop = any(isinstance(n, Index) and n.slopes for n in (start, stop))
        if low < 0 or in_loop and high > size:
            raise ArgumentError(
                f"an index of {self} goes from {low} to {high}, but its axis has {size}; take a "
                "last, shorter tile after the loop"
            )
        first, length = first_of(start), int((stop if in_loop else min(stop, size)) - start)
        now = first if isinstance(index, Index) else slice(first, first + length, index.step)
        return now, start - first

    def _part(self, within: range, index: Any) -> range:
        if index is None:
            return within
        if isinstance(index, range | slice) and index.step in (1, None) and _has_whole_ends(index):
            part = within[index.start : index.stop]
        elif isinstance(index, Integral):
            part = within[int(index) : int(index) + 1 or None]
        else:
            raise ArgumentError(
                f"an index is {shown(index)}, but must be a whole number, a range or a slice with "
                "step 1, or None"
            )
        if not part:
            raise ArgumentError(
                f"the index {index} leaves nothing of {self}, whose axis has {len(within)}"
            )
        return part

    def window(self) -> Window:
        """As a tile, which has two axes: one of size 1 is put in front, or some are dropped."""
        steps = self.whole.steps
        axes = [
            (n, 0 if a is None else steps[a]) for n, a in zip(self.shape, self._axes, strict=True)
        ]
        if self.picked:
            axes = self._picked_axes(axes)
        while (
            len(axes) > 2
            and not self.picked
            and (single := [axis for axis in axes if axis[0] == 1])
        ):
            axes.remove(single[0])
        if len(axes) > 2:
            raise ArgumentError(
                f"{self} has shape {self.shape}, but a tile has two axes; index the others, or "
                "reshape the tensor"
            )
        (rows, stride), (cols, step) = [(1, 0), (1, 0), *axes][-2:]
        if cols > 1 and step != 1:
            raise ArgumentError(
                f"the elements in a row of {self} are {step} apart, but must be adjacent; take it "
                "as a column, with [..., None]"
            )
        offset = self.whole.offset + sum(p.start * s for p, s in zip(self.box, steps, strict=True))
        return Window(self.whole.name, self.dtype, offset, rows, cols, stride)

    def _picked_axes(self, axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """The picked one gives the rows."""
        assert self.picked
        at = list(self._axes).index(self.picked[0])
        if prod(n for n, _ in axes[:at]) > 1:
            raise ArgumentError(
                f"indices pick the rows of a tile, but {self} has them on a later axis"
            )
        return [axes[at], *([axis for axis in axes[at + 1 :] if axis[0] > 1] or [(1, 0)])]

    def _not_loaded(self, *_: object) -> NoReturn:
        raise ArgumentError(f"{self} is not a tile; the units work on what core.load gives")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _not_loaded
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _not_loaded

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Expr, name):
            self._not_loaded()
        raise AttributeError(f"a slice of a tensor has no {name}")

    def __setitem__(self, *_: object) -> NoReturn:
        raise ArgumentError(f"{self} cannot be assigned to; use core.store(slice, tile)")


def _from_start(index: Any, size: int) -> Any:
    """A negative index counts from the end, if it is negative in every iteration."""
    greatest = index.ends()[1] if isinstance(index, Index) else index
    return index + size if greatest < 0 else index


def _has_whole_ends(part: range | slice) -> bool:
    return all(end is None or isinstance(end, Integral) for end in (part.start, part.stop))


def _is_symbolic(index: Any) -> bool:
    ends = (index.start, index.stop) if isinstance(index, slice) else (index,)
    return any(isinstance(end, Index) for end in ends)
