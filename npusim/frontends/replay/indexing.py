"""Kernels that read or write by index. Each touches only the rows that its indices name."""

from functools import partial
from math import prod

from npusim.isa.spec import TensorSpec
from npusim.ops.kernels.compiler import maths
from npusim.ops.kernels.compiler.expr import Expr, as_index, where
from npusim.ops.kernels.compiler.partition import Target, write

from .launch import Stored
from .site import SOME, Rule, Site, by_name


def _places(site: Site, index: Stored, count: int | None = None) -> Expr:
    return site.x(index, (index.size if count is None else count, 1))


def _take(site: Site, index: Stored, count: int) -> None:
    """`count` runs of the first input, which together are the output."""
    table, width = site.inputs[0], site.outputs[0].size // count
    site.notes.append(f"{count} rows of {width}")
    rows = site.x(table, (max(table.size // width, 1), width))
    site.give(rows.take(0, _places(site, index, count)))


def _gather(site: Site) -> None:
    _take(site, site.inputs[1], site.inputs[1].size)


def _gather_nd(site: Site) -> None:
    _take(site, site.inputs[1], prod(site.inputs[1].shape[:-1]))


def _last_index(site: Site) -> Stored:
    """Of PyTorch's x[i, j]: the indices follow two small tensors that describe them."""
    return next(t for t in reversed(site.inputs) if t.is_given)


def _put(site: Site, values: Stored, index: Stored, count: int, adds: bool) -> None:
    """In place. A table of sums is cleared by a MemSet, which has a row of its own."""
    table, width = site.outputs[0], max(values.size // count, 1)
    site.notes.append(f"{count} rows of {width}, in place")
    rows = site.lowering.new(TensorSpec((max(table.size // width, 1), width), table.type))
    given = site.x(values, (count, width) if values.size >= count else (1, 1))
    target = Target(rows, 0, as_index(_places(site, index, count)), adds)
    write(site.lowering, site.launch.type, given.expand((count, width)).to(table.type), target)


def _segment_sum(site: Site) -> None:
    _put(site, site.inputs[0], site.inputs[1], site.inputs[1].size, adds=True)


def _scatter(site: Site, adds: bool, by_coordinates: bool = False) -> None:
    _, index, values = site.inputs[:3]
    _put(site, values, index, prod(index.shape[:-1]) if by_coordinates else index.size, adds)


def _index_put(site: Site) -> None:
    index = _last_index(site)
    _put(site, site.inputs[1], index, index.size, adds=False)


def _is_label(site: Site, labels: Stored, classes: int) -> Expr:
    return maths.iota(classes).to("float32").eq(_places(site, labels).to("int32").to("float32"))


def _one_hot(site: Site) -> None:
    labels = site.inputs[0]
    site.give(where(_is_label(site, labels, site.outputs[0].size // labels.size), 1.0, 0.0))


def _nll_loss(site: Site) -> None:
    picked = site.rows(0).take(1, _places(site, site.inputs[1]))
    site.give(-(picked if site.outputs[0].size > 1 else picked.mean()))


def _nll_loss_grad(site: Site) -> None:
    x, dy, labels = site.inputs[:3]
    chosen = _is_label(site, labels, x.size // labels.size)
    site.give(where(chosen, site.x(dy, (dy.size, 1)) * -SOME, 0.0))


RULES: dict[str, Rule] = by_name(
    {
        "gather gatherelements embedding": _gather,
        "gathernd": _gather_nd,
        "index": lambda s: _take(s, _last_index(s), _last_index(s).size),
        "indexput": _index_put,
        "embeddingdensegrad unsortedsegmentsum": _segment_sum,
        "scatteradd inplaceindexadd": partial(_scatter, adds=True),
        "scatterupdate scatterelements": partial(_scatter, adds=False),
        "scatterndadd": partial(_scatter, adds=True, by_coordinates=True),
        "scatterndupdate": partial(_scatter, adds=False, by_coordinates=True),
        "onehot": _one_hot,
        "nllloss": _nll_loss,
        "nlllossgrad": _nll_loss_grad,
        "range": lambda s: s.give(maths.iota(s.outputs[0].size).to("float32") * SOME + SOME),
    }
)
