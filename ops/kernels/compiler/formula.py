"""What one kernel computes: expressions placed on the axes of one domain, free of tensor names."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..strides import Sizes
from .access import FIXED, Access, Axis
from .expr import Expr, squeezed


class Domain(NamedTuple):
    """The axes that a kernel loops over, none of size 1. All its reductions share `reduced`."""

    sizes: Sizes
    reduced: Sizes = ()

    @property
    def kept(self) -> Sizes:
        return tuple(axis for axis in range(len(self.sizes)) if axis not in self.reduced)

    def axes_of(self, shape: Sizes) -> Sizes | None:
        """Where a result of this shape lies: on all the axes, or on the kept ones."""
        for axes in (tuple(range(len(self.sizes))), self.kept):
            if squeezed(shape) == tuple(self.sizes[axis] for axis in axes):
                return axes
        return None


def domain_of(reduction: Expr) -> Domain:
    (source,) = reduction.args
    after = [new for old, new in zip(source.shape, reduction.shape, strict=True) if old != 1]
    return Domain(squeezed(source.shape), tuple(at for at, new in enumerate(after) if new == 1))


class Term(NamedTuple):
    op: str
    args: Sizes  # earlier terms
    dtype: str
    detail: Any = None


class Operand(NamedTuple):
    """A tensor that the kernel reads, or that it writes `term` to."""

    dtype: str
    axes: tuple[Axis, ...]  # one for each of the domain
    offset: int
    term: int | None = None
    chooser: int | None = None  # the operand that picks, from data, one of `rows`
    rows: Axis = FIXED
    adds: bool = False
    part: int = 0  # elements between the partial results of cores that share a reduction
    from_end: bool = True  # whether a negative choice of a row counts from the end


class Formula(NamedTuple):
    domain: Domain
    terms: tuple[Term, ...]
    operands: tuple[Operand, ...]


class Placement:
    """Turns expressions into terms. `resolve` gives what a node has since been replaced by."""

    def __init__(self, domain: Domain, resolve: Callable[[Expr], Expr]) -> None:
        self.domain = domain
        self.resolve = resolve
        self.terms: dict[Term, int] = {}
        self.operands: dict[tuple[str, Operand], int] = {}
        self.loads: list[tuple[Access, Operand]] = []
        self.reductions: dict[Expr, int] = {}
        self.foreign: dict[Expr, None] = {}  # reductions that this kernel cannot do
        self._placed: dict[tuple[Expr, Sizes], int] = {}

    def formula(self) -> tuple[Formula, list[str]]:
        """With the name of each operand's tensor."""
        operands = tuple(operand for _, operand in self.operands)
        return Formula(self.domain, tuple(self.terms), operands), [n for n, _ in self.operands]

    def operand(self, source: Access, axes: Sizes) -> Operand:
        """`axes` are the domain's for each of the tensor's that is not of size 1."""
        own = dict(zip(axes, (axis for axis in source.axes if axis.size != 1), strict=True))
        placed = tuple(own.get(axis, FIXED) for axis in range(len(self.domain.sizes)))
        return Operand(source.dtype, placed, source.offset)

    def number(self, name: str, operand: Operand) -> int:
        return self.operands.setdefault((name, operand), len(self.operands))

    def indexed(
        self, table: Access, axis: int, index: Access, shape: Sizes, axes: Sizes
    ) -> Operand:
        """The table, with `axis` chosen by the index, for a value of `shape` on `axes`."""
        rest = table._replace(axes=(*table.axes[:axis], FIXED, *table.axes[axis + 1 :]))
        chooser = self.operand(index, _broadcast_axes(index.shape, shape, axes))
        operand = self.operand(rest, _broadcast_axes(rest.shape, shape, axes))
        return operand._replace(chooser=self.number(index.name, chooser), rows=table.axes[axis])

    def place(self, expr: Expr, axes: Sizes) -> int:
        expr = self.resolve(expr)
        if (expr, axes) not in self._placed:
            self._placed[expr, axes] = self._place(expr, axes)
        return self._placed[expr, axes]

    def _term(self, op: str, args: Sizes, dtype: str, detail: Hashable = None) -> int:
        return self.terms.setdefault(Term(op, args, dtype, detail), len(self.terms))

    def _place(self, expr: Expr, axes: Sizes) -> int:
        if expr.op == "load":
            operand = self.operand(expr.detail, axes)
            self.loads.append((expr.detail, operand))
            return self._term("load", (), expr.dtype, self.number(expr.detail.name, operand))
        if expr.op == "take":
            table, index = (arg.detail for arg in expr.args)
            axis, from_end, _ = expr.detail
            operand = self.indexed(table, axis, index, expr.shape, axes)._replace(from_end=from_end)
            return self._term("load", (), expr.dtype, self.number(table.name, operand))
        if expr.op == "const":
            return self._term("const", (), expr.dtype, repr(expr.detail))
        if expr.op == "squeeze":
            return self.place(expr.args[0], axes)
        if expr.op == "reduce":
            return self._reduce(expr, axes)
        args = tuple(
            self.place(arg, _broadcast_axes(arg.shape, expr.shape, axes)) for arg in expr.args
        )
        if expr.op == "expand":
            return args[0]
        if expr.op == "compare":
            one, zero = (self._term("const", (), "float32", text) for text in ("1.0", "0.0"))
            chosen = self._term("select", (*args, one, zero), "float32", expr.detail)
            return self._term("cast", (chosen,), "bool", "")
        return self._term(expr.op, args, expr.dtype, expr.detail)

    def _reduce(self, expr: Expr, axes: Sizes) -> int:
        if domain_of(expr) != self.domain or axes != self.domain.kept:
            self.foreign[expr] = None
            return -1
        source = self.place(expr.args[0], tuple(range(len(self.domain.sizes))))
        self.reductions[expr] = self._term("reduce", (source,), expr.dtype, expr.detail)
        return self.reductions[expr]


def _broadcast_axes(own: Sizes, result: Sizes, axes: Sizes) -> Sizes:
    """The domain's axes for an operand of shape `own`, given those of its result."""
    if own == result:
        return axes
    padded = (1,) * (len(result) - len(own)) + own
    spread = [size for size, whole in zip(padded, result, strict=True) if whole != 1]
    return tuple(axis for axis, size in zip(axes, spread, strict=True) if size != 1)


def stages(terms: tuple[Term, ...]) -> list[int]:
    """For each term, how many reductions lie one after another beneath it."""
    found: list[int] = []
    for term in terms:
        found.append(max((found[arg] for arg in term.args), default=0) + (term.op == "reduce"))
    return found
