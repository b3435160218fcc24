"""The shapes of an ONNX graph's inputs: its batch, and the axes that the file leaves open."""

import ast
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.ops.kernels.strides import Sizes

Dims: TypeAlias = list[int | str]
GivenSizes: TypeAlias = Mapping[str, int | Sequence[int]]
UNNAMED = "?"
_BATCH = re.compile(r"batch([_ ]?(size|dim|axis))?", re.IGNORECASE)
_MADE_UP = re.compile(r"\?|None|unk__\d+|.*_dynamic_axes_\d+|.*batch.*", re.IGNORECASE)
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Axes:
    """`declared` has each input's shape as the file gives it, or None for an unknown rank.

    `batch_axes` has the axis where each would have a batch.
    `own_batch` is the batch that the file fixes, and `given_batch` the one that `sizes` sets.
    """

    def __init__(
        self, declared: Mapping[str, Dims | None], sizes: GivenSizes, batch_axes: Mapping[str, int]
    ) -> None:
        self._batch_axes = batch_axes
        self.notes: list[str] = []
        self._names = list(dict.fromkeys(_names_in(declared)))
        self._named: dict[str, int] = {}
        self._shapes: dict[str, Sizes] = {}
        for key, size in sizes.items():
            if key in self._names and isinstance(size, int):
                self._named[key] = size
            elif key in declared:
                self._shapes[key] = (size,) if isinstance(size, int) else tuple(size)
            elif key in self._names:
                whole(f"sizes[{shown(key)}]", size)
            else:
                raise unknown("axis or input in sizes", key, [*self._names, *declared])
        self._declared: dict[str, Dims] = {
            name: [UNNAMED] * len(self._shapes[name]) if dims is None else dims
            for name, dims in declared.items()
            if dims is not None or name in self._shapes
        }
        self._rankless = [name for name in declared if name not in self._declared]
        self._batch = self._batch_size()
        self.own_batch = self._batch if isinstance(self._batch, int) and self._batch else None
        self.given_batch = self._named.get(str(self._batch))
        for name, shape in self._shapes.items():
            self._take_shape(name, shape)
        if self.given_batch is not None:
            whole("the batch in sizes", self.given_batch, 1)

    def _batch_size(self) -> int | str:
        """The axis that is called the batch, or else that of the first input with two axes."""
        shapes = {name: dims for name, dims in self._declared.items() if dims}
        called = next((name for name in self._names if _BATCH.fullmatch(name)), None)
        sizes = [dims[self._batch_axes[name]] for name, dims in shapes.items() if len(dims) > 1]
        return called or [*sizes, *(dims[0] for dims in shapes.values()), UNNAMED][0]

    def _is_batch(self, name: str, axis: int) -> bool:
        size, in_place = self._declared[name][axis], axis == self._batch_axes[name]
        if isinstance(size, int):
            return in_place and size == self.own_batch
        if size == self._batch != UNNAMED:
            return True
        # Exporters make up a name for each input's batch.
        return in_place and size not in self._named and bool(_MADE_UP.fullmatch(size))

    def _take_shape(self, name: str, shape: Sizes) -> None:
        """An input's whole shape sets the named axes that it shares with other inputs."""
        dims = self._declared[name]
        given = f"sizes gives the input {shown(name)} the shape {shape}"
        if len(dims) != len(shape):
            raise ArgumentError(f"{given}, but the file has {_listed(dims)}")
        for axis, (size, wanted) in enumerate(zip(dims, shape, strict=True)):
            if size == self._batch and self._is_batch(name, axis) and self.given_batch is None:
                self.given_batch = wanted
            if isinstance(size, int):
                if size != wanted and not (
                    self._is_batch(name, axis) and wanted == self.given_batch
                ):
                    raise ArgumentError(f"{given}, but the file fixes it at {_listed(dims)}")
            elif size != UNNAMED and self._named.setdefault(size, wanted) != wanted:
                raise ArgumentError(f"{given}, but also sets {shown(size)} to {self._named[size]}")

    def size_of(self, size: int | str, batch: int) -> int | None:
        """Of a named axis. A name may be arithmetic on others: `past_length + length`."""
        named = self._named | ({self._batch: batch} if isinstance(self._batch, str) else {})
        named.pop(UNNAMED, None)
        if isinstance(size, int):
            return size
        return named[size] if size in named else _worked_out(_parsed(size), named)

    def shapes(self, batch: int) -> dict[str, Sizes]:
        found = {name: self._shape(name, batch) for name in self._declared}
        unset = [name for name, shape in found.items() if None in shape]
        if unset or self._rankless:
            raise ArgumentError(self._open_axes(unset, batch))
        return found

    def _shape(self, name: str, batch: int) -> Any:
        shape: list[int | None] = []
        given = self._shapes.get(name)
        for axis, size in enumerate(self._declared[name]):
            if self._is_batch(name, axis) and (not given or given[axis] == self.given_batch):
                shape.append(batch)
            elif given:
                shape.append(given[axis])
            elif (found := self.size_of(size, batch)) is not None:
                shape.append(whole(f"the axis {shown(size)}", found))
            elif not self._batch_axes[name] and self._only_leads(size):
                self.notes.append(
                    f"the axis {shown(size)} of the input {shown(name)} is taken for the batch; "
                    "sizes (--size) sets it"
                )
                shape.append(batch)
            else:
                shape.append(None)
        return tuple(shape)

    def _only_leads(self, size: int | str) -> bool:
        """Whether it is only ever a first axis, of inputs that have no other batch."""
        later = {size, self._batch} if isinstance(self._batch, str) else {size}
        shapes = (dims for dims in self._declared.values() if size in dims)
        return size != UNNAMED and not any(later.intersection(dims[1:]) for dims in shapes)

    def _open_axes(self, inputs: Sequence[str], batch: int) -> str:
        shapes = [f"{shown(name)} is {_listed(self._declared[name])}" for name in inputs]
        shapes += [f"{shown(name)} has no shape" for name in self._rankless]
        wanted: dict[str, str] = {}
        for name in inputs:
            for size, found in zip(self._declared[name], self._shape(name, batch), strict=True):
                if found is None and size == UNNAMED:
                    wanted[name] = "(...)"
                elif found is None:
                    unset = (n for n in _parts(str(size)) if self.size_of(n, batch) is None)
                    wanted |= dict.fromkeys(unset, "...")
        wanted |= dict.fromkeys(self._rankless, "(...)")
        entries = ", ".join(f"{shown(key)}: {value}" for key, value in wanted.items())
        more = f" and {len(shapes) - 4} more" * (len(shapes) > 4)
        return (
            f"its inputs have open axes: {', '.join(shapes[:4])}{more}. Give sizes={{{entries}}} "
            "(--size NAME=SIZE), or export with fixed sizes"
        )


def _listed(dims: Dims) -> str:
    return f"[{', '.join(shown(size).strip(chr(39)) for size in dims)}]"


def _names_in(declared: Mapping[str, Dims | None]) -> list[str]:
    sizes = [size for dims in declared.values() for size in dims or ()]
    named = [size for size in sizes if isinstance(size, str) and size != UNNAMED]
    return [name for size in named for name in (*_parts(size), size)]


def _parsed(name: str) -> ast.expr | None:
    try:
        return ast.parse(name, mode="eval").body if len(name) < 200 else None
    except (SyntaxError, ValueError):
        return None


def _parts(name: str) -> list[str]:
    """The axes that a name is arithmetic on, or else the name."""
    tree = _parsed(name)
    parts = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)] if tree else []
    return parts if parts and _worked_out(tree, dict.fromkeys(parts, 1)) is not None else [name]


def _worked_out(tree: ast.expr | None, named: Mapping[str, int]) -> int | None:
    if isinstance(tree, ast.Name):
        return named.get(tree.id)
    if isinstance(tree, ast.Constant) and type(tree.value) is int:
        return tree.value
    if not isinstance(tree, ast.BinOp) or type(tree.op) not in _ARITHMETIC:
        return None
    left, right = _worked_out(tree.left, named), _worked_out(tree.right, named)
    if left is None or right is None or (isinstance(tree.op, ast.FloorDiv) and not right):
        return None
    return int(_ARITHMETIC[type(tree.op)](left, right))
