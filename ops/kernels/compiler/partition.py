"""From expressions to launches: as few kernels as compute them, each over one domain."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from npusim.isa.dtypes import SIZES
from npusim.isa.spec import BLOCK, TensorSpec

from ..loops import DoesNotFit
from ..lowering import Lowering
from ..strides import Sizes, ordered_strides
from ..tensor import Tensor
from . import int64
from .access import FIXED, Access, Axis, access
from .body import operand_name
from .expr import Expr, load, squeezed
from .formats import convert
from .formula import Domain, Placement, domain_of, stages
from .planner import Sharing, compile_formula
from .row_padding import row_padding
from .sections import join_in_sequence
from .shuffling import compacted, has_short_rows, lookup

_COPIED_FOR_A_BURST = 32  # elements that are transposed in less time than a ragged burst takes


class Target(NamedTuple):
    """Where an expression goes. With `places`, those are its indices along `axis`."""

    tensor: Tensor
    axis: int = 0
    places: Expr | None = None
    adds: bool = False


def read(tensor: Tensor) -> Expr:
    return load(access(tensor))


def in_gm(expr: Expr) -> Access | None:
    """Where it lies, if it is a plain tensor or a view of one."""
    if expr.op == "load":
        return None if expr.detail.fractal else expr.detail
    source = in_gm(expr.args[0]) if expr.op in ("view", "squeeze") else None
    return source and (expr.detail(source) if expr.op == "view" else source.reshape(expr.shape))


def evaluate(lowering: Lowering, name: str, exprs: Sequence[Expr]) -> list[Tensor]:
    """New tensors, each laid out like the largest input of its shape."""
    compiler = _Compiler(lowering, name, {})
    exprs = list(map(_storable, exprs))
    roots = list(map(_viewed, exprs))
    compiler.finish(roots)
    return [
        compiler.stored[root] if root is expr else compiler.view_of(expr)
        for root, expr in zip(roots, exprs, strict=True)
    ]


def _storable(expr: Expr) -> Expr:
    """Only 4-byte values can be broadcast in UB, so int64 that is not cast moves as two words."""
    pairs = int64.pairs(expr) if expr.dtype == "int64" and expr.size else None
    if pairs is None or _viewed(expr) is not expr and _viewed(expr).op == "cast":
        return expr
    copy = Expr("expand", (pairs,), pairs.shape, "int32") if _viewed(pairs) is pairs else pairs
    return Expr("view", (copy,), expr.shape, "int64", Access.joined)


def _viewed(expr: Expr) -> Expr:
    """The computed value that this is only a view of, if it is: that needs no second copy."""
    source, viewed = expr, False
    while source.op in ("view", "squeeze"):
        viewed |= source.op == "view"
        (source,) = source.args
    return source if viewed and expr.size and source.op not in ("load", "table") else expr


def write(lowering: Lowering, name: str, expr: Expr, target: Target) -> None:
    """Into a tensor that is already there, or a view of one."""
    pairs = int64.pairs(expr) if expr.dtype == "int64" and not target.adds else None
    if pairs is not None and not target.tensor.spec.is_fractal:
        places = target.places
        places = None if places is None else places.reshape((*places.shape, 1))
        expr, target = pairs, target._replace(tensor=_as_words(target.tensor), places=places)
    root = Expr("squeeze", (expr,), expr.shape, expr.dtype)
    _Compiler(lowering, name, {root: target}).finish([root])


def _as_words(tensor: Tensor) -> Tensor:
    buffer, steps = Tensor(tensor.name, TensorSpec((), "int32")), [2 * n for n in tensor.steps]
    return buffer.strided((*tensor.spec.shape, 2), (*steps, 1), 2 * tensor.offset)


class _Compiler:
    def __init__(self, lowering: Lowering, name: str, targets: Mapping[Expr, Target]) -> None:
        self.lowering, self.name, self.targets = lowering, name, targets
        self.stored: dict[Expr, Tensor] = {}
        self.replaced: dict[Expr, Expr] = {}
        self.joins: set[Expr] = set()  # reductions that put the cores' parts together
        self._shared_at: int | None = None  # the number of the first kernel with partial results
        self._seen: set[Expr] = set()

    def resolve(self, expr: Expr) -> Expr:
        while expr in self.replaced:
            expr = self.replaced[expr]
        return expr

    def finish(self, roots: Iterable[Expr]) -> None:
        """Store the roots. A reduction that the cores share stays one launch with what follows."""
        self.store(roots)
        if self._shared_at is not None:
            later = self.lowering.kernels[self._shared_at :]
            if all(kernel.name == self.name and not kernel.code.syncs for kernel in later):
                join_in_sequence(self.lowering, self._shared_at)

    def store(self, exprs: Iterable[Expr]) -> None:
        roots = list(dict.fromkeys(exprs))
        for root in roots:
            if root.size:
                self._open_views(root)
            elif root not in self.targets:
                self.stored[root] = self.lowering.new(TensorSpec(root.shape, root.dtype))
        while pending := [root for root in roots if root.size and root not in self.stored]:
            self._next_kernel(pending)

    def _open_views(self, expr: Expr) -> None:
        """Turn every view and table beneath into a load, storing what it needs stored."""
        if expr in self._seen or expr in self.replaced or not expr.size:
            return
        self._seen.add(expr)
        for arg in expr.args:
            self._open_views(arg)
        if expr.op == "table":
            self.replaced[expr] = read(self.lowering.table(expr.detail))
        elif expr.op == "view":
            (source,) = expr.args
            seen = expr.detail(self._in_gm(source)) or expr.detail(self._in_gm(source, True))
            self.replaced[expr] = load(seen)
        elif expr.op == "take":
            self._open_take(expr)

    def _open_take(self, expr: Expr) -> None:
        (table, index), (axis, _, checked) = map(self._unblocked, expr.args), expr.detail
        found = self._looked_up(table, axis, index, expr.shape) if checked else None
        if found := found or self._from_padded_rows(expr, table, index):
            self.stored[expr], self.replaced[expr] = found, read(found)
            return
        leaves = load(table), load(index)
        self.replaced[expr] = Expr("take", leaves, expr.shape, expr.dtype, expr.detail)
        self._seen.add(self.replaced[expr])

    def _from_padded_rows(self, take: Expr, table: Access, index: Access) -> Tensor | None:
        lowering, (axis, from_end, _) = self.lowering, take.detail
        spec = TensorSpec(table.shape, table.dtype)
        padding = row_padding(lowering.chip, spec, axis, index, take.shape, copies=1)
        if not padding or not padding.can_pad(lowering.chip, table):
            return None
        rows = read(padding.padded(lowering, table)).take(
            axis, load(padding.indices(index)), from_end
        )
        picked = lowering.new(TensorSpec(padding.shape(take.shape), take.dtype))
        write(lowering, "Lookup" if self.targets else self.name, rows, Target(picked))
        return padding.unpadded(lowering, picked, take.shape)

    def _looked_up(self, table: Access, axis: int, index: Access, shape: Sizes) -> Tensor | None:
        """By gathers in UB: as the tensors lie, or else once the axis is their innermost."""
        lowering, chip = self.lowering, self.lowering.chip
        if launch := lookup(chip, table, axis, index, shape):
            # Writes of one name may become sections that run side by side.
            return launch(lowering, "Lookup" if self.targets else self.name)
        order = [*(other for other in range(len(shape)) if other != axis), axis]
        specs = TensorSpec(table.shape, table.dtype), TensorSpec(index.shape, "int32")
        copies = [Tensor("", s).strided(s.shape, ordered_strides(s.shape, order)) for s in specs]
        is_worth = index.shape == shape and prod(table.shape) <= _COPIED_FOR_A_BURST * prod(shape)
        if not is_worth or not lookup(chip, access(copies[0]), axis, access(copies[1]), shape):
            return None
        copies = [copy._replace(name=lowering.new(copy.spec).name) for copy in copies]
        for source, copy in zip((table, index), copies, strict=True):
            write(lowering, "Transpose", load(source).to(copy.dtype), Target(copy))
        return self._looked_up(access(copies[0]), axis, access(copies[1]), shape)

    def _in_gm(self, expr: Expr, dense: bool = False) -> Access:
        node = self.resolve(expr)
        if node.op == "squeeze":
            seen = self._in_gm(node.args[0], dense).reshape(expr.shape)
            assert seen is not None
            return seen
        if node.op == "expand" and not dense:
            source = self._in_gm(node.args[0])
            axes = (*[FIXED] * (expr.rank - len(source.axes)), *source.axes)
            pairs = zip(axes, expr.shape, strict=True)
            spread = tuple(axis if axis.size == n else Axis(n, 0) for axis, n in pairs)
            return source._replace(axes=spread, fractal=None)
        if node.op != "load" and (words := _storable(node)) is not node:
            self._open_views(words)
            node = self.replaced[node] = self.resolve(words)
        if node.op != "load":
            self.store([node])
            node = self.resolve(node)
        found: Access = node.detail
        if dense:
            copy = self.lowering.new(TensorSpec(expr.shape, expr.dtype))
            write(self.lowering, "Contiguous", node, Target(copy))
            return access(copy)
        return found

    def view_of(self, expr: Expr) -> Tensor:
        self._open_views(expr)
        found = self._unblocked(expr)
        buffer = Tensor(found.name, TensorSpec((), found.dtype))
        return buffer.strided(found.shape, [axis.stride for axis in found.axes], found.offset)

    def _unblocked(self, expr: Expr) -> Access:
        found = self._in_gm(expr)
        return self._in_gm(expr, True) if any(axis.block for axis in found.axes) else found

    def _domain(self, root: Expr) -> Domain:
        """That of its topmost reduction, if the root can be a result of the same kernel."""
        waiting, seen = [root], set()
        while waiting:
            node = self.resolve(waiting.pop(0))
            if node.op == "reduce":
                if domain_of(node).axes_of(root.shape) is not None:
                    return domain_of(node)
            elif node not in seen:
                seen.add(node)
                waiting += node.args
        return Domain(squeezed(root.shape))

    def _next_kernel(self, pending: list[Expr]) -> None:
        own = {root: self._domain(root) for root in pending}
        domain = max(own.values(), key=lambda d: (prod(d.sizes), bool(d.reduced)))
        roots = [
            root
            for root in pending
            if own[root] == domain or not own[root].reduced and own[root].sizes == domain.sizes
        ]
        placement, terms = self._placed(domain, roots)
        if not placement.foreign and self._compact(roots, placement):
            return
        if placement.foreign:
            domains = {domain_of(reduction) for reduction in placement.foreign}
            self.store([*placement.foreign, *(r for r in pending if own[r] in domains - {domain})])
            return
        sharing: Sharing = "never" if self.joins & set(placement.reductions) else "ask"
        try:
            if not self._launch(placement, terms, sharing):
                self._share(placement, terms)
        except DoesNotFit:
            if not self._unpack(roots) and not self._shorten(roots):
                raise

    def _placed(self, domain: Domain, roots: Sequence[Expr]) -> tuple[Placement, dict[Expr, int]]:
        placement = Placement(domain, self.resolve)
        return placement, {r: placement.place(r, domain.axes_of(r.shape) or ()) for r in roots}

    def _launch(self, placement: Placement, terms: Mapping[Expr, int], sharing: Sharing) -> bool:
        """False if nothing was launched, as the cores should share the reduction."""
        results: dict[Expr, Tensor] = {}
        partial = {root for root in terms if sharing == "partial" and root in placement.reductions}
        for number, (root, term) in enumerate(terms.items()):
            axes, target = placement.domain.axes_of(root.shape) or (), self.targets.get(root)
            tensor = target.tensor if target else _laid_out(f"new {number}", root, placement)
            if target and target.places is not None:
                self._open_views(target.places)
                index = self._unblocked(target.places)
                operand = placement.indexed(access(tensor), target.axis, index, root.shape, axes)
                operand = operand._replace(adds=target.adds)
            else:
                operand = placement.operand(access(tensor), axes)
            part = root.size if root in partial else 0
            placement.number(tensor.name, operand._replace(term=term, part=part))
            results[root] = tensor
        formula, names = placement.formula()
        code = compile_formula(self.name, self.lowering.chip, formula, sharing)
        if code is None:
            return False
        for root, tensor in results.items():
            if root in partial:
                shape = (code.tiling["split"], *squeezed(root.shape))
                joined = read(self._allocate(tensor, names, shape))._reduce(root.detail, 0)
                self.joins.add(joined)
                self.replaced[root] = joined.reshape(root.shape)
            elif root in self.targets:
                self.stored[root] = tensor
            else:
                self.stored[root] = self._allocate(tensor, names)
                self.replaced[root] = read(self.stored[root])
        self.lowering.launch_on(
            code, dict(zip(map(operand_name, range(len(names))), names, strict=True))
        )
        return True

    def _allocate(self, tensor: Tensor, names: list[str], shape: Sizes | None = None) -> Tensor:
        """Give a result its buffer, in `names` too."""
        buffer = self.lowering.new(TensorSpec(shape, tensor.dtype) if shape else tensor.spec)
        names[names.index(tensor.name)] = buffer.name
        return buffer if shape else tensor._replace(name=buffer.name)

    def _share(self, whole: Placement, terms: Mapping[Expr, int]) -> None:
        """Launch the first reductions, each core on its part, with what needs none of them."""
        if self._shared_at is None:
            self._shared_at = len(self.lowering.kernels)
        stage = stages(tuple(whole.terms))
        first = [node for node, term in whole.reductions.items() if stage[term] == 1]
        early = [root for root, term in terms.items() if not stage[term]]
        self._launch(*self._placed(whole.domain, [*first, *early]), "partial")

    def _beneath(self, roots: Sequence[Expr]) -> list[Expr]:
        """Every node of the roots, each after its arguments."""
        nodes: dict[Expr, None] = {}

        def visit(expr: Expr) -> None:
            node = self.resolve(expr)
            if node not in nodes:
                for arg in node.args:
                    visit(arg)
                nodes[node] = None

        for root in roots:
            visit(root)
        return list(nodes)

    def _compact(self, roots: Sequence[Expr], placement: Placement) -> bool:
        """Pack the inputs that would take a burst for each short row. False if there are none."""
        if not any(has_short_rows(source) for source, _ in placement.loads):
            return False
        loads = (n for n in self._beneath(roots) if n.op == "load" and has_short_rows(n.detail))
        packed = {n: read(copy) for n in loads if (copy := compacted(self.lowering, n))}
        self.replaced |= packed
        return bool(packed)

    def _unpack(self, roots: Sequence[Expr]) -> bool:
        """Make the fractal inputs plain, whose least tile is smaller. False if there are none."""
        packed = [n for n in self._beneath(roots) if n.op == "load" and n.detail.fractal]
        for node in packed:
            tensor = Tensor(node.detail.name, node.detail.fractal)
            self.replaced[node] = read(unpacked(self.lowering, tensor))
        return bool(packed)

    def _shorten(self, roots: Sequence[Expr]) -> bool:
        """Store some of what is too much for one kernel. False if nothing is left to take out."""
        if len(roots) > 1:
            self.store(roots[: len(roots) // 2])
            return True
        free = ("load", "const", "cast", "squeeze", "expand")
        computed = [node for node in self._beneath(roots) if node.op not in free][:-1]
        self.store(computed[len(computed) // 2 :][:1])
        return bool(computed)


def unpacked(lowering: Lowering, tensor: Tensor) -> Tensor:
    plain = lowering.new(TensorSpec(tensor.shape, tensor.dtype))
    convert(lowering, "TransData", tensor, plain)
    return plain


def _laid_out(name: str, root: Expr, placement: Placement) -> Tensor:
    """A tensor for a result: fractal if an input of its shape is, else in a large input's order."""
    spec, domain = TensorSpec(root.shape, root.dtype), placement.domain
    if squeezed(root.shape) != domain.sizes:
        return Tensor(name, spec)
    full = [(source, o) for source, o in placement.loads if all(axis.stride for axis in o.axes)]
    for source, _ in full:
        model = source.fractal
        if model and model.shape == root.shape and can_pad(source) and root.dtype != "int64":
            c0 = max(model.c0, BLOCK // SIZES[root.dtype])
            return Tensor(name, TensorSpec(root.shape, root.dtype, model.format, c0=c0))
    plain = [o for _, o in full if not any(axis.block for axis in o.axes)]
    if not plain:
        return Tensor(name, spec)
    order = sorted(range(len(domain.sizes)), key=lambda axis: -abs(plain[0].axes[axis].stride))
    strides = ordered_strides(domain.sizes, order)
    axes = iter(range(len(order)))
    return Tensor(name, spec).strided(
        root.shape, [0 if size == 1 else strides[next(axes)] for size in root.shape]
    )


def can_pad(target: Access) -> bool:
    """A kernel has no loop for an axis of size 1, and so could not write its padding."""
    return not any(axis.block and axis.size == 1 for axis in target.axes)
