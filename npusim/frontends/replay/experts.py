"""The kernels that choose each token's experts, and move its row to them and back."""

from npusim import ops
from npusim.isa.spec import TensorSpec
from npusim.ops.kernels.compiler.partition import evaluate, read
from npusim.ops.operators.experts import Combine, Dispatch, Route
from npusim.ops.operators.sorting import Sort

from .site import Rule, Site, by_name


def _gating(site: Site) -> None:
    """A second input of floats is a bias of the scores."""
    site.notes.append("a softmax, and one group of experts")
    scores = ops.Softmax().compute(site.rows(0).to("float32"))
    for bias in (t for t in site.inputs[1:2] if t.is_recorded and t.is_float):
        scores = scores + site.x(bias, (bias.size,))
    (stored,) = evaluate(site.lowering, site.launch.type, [scores])
    Sort(True, site.outputs[0].shape[-1])._lower(site.lowering, stored)


def _permute(site: Site) -> None:
    """It sorts the choices and gathers their rows. With a result of 8 bits, it quantises them."""
    x, result = site.rows(0), site.outputs[0]
    tokens, count = x.shape[0], site.inputs[1].size
    counts = (t.size for t in site.outputs[2:] if len(t.shape) == 1 and not t.is_float)
    experts = next((size for size in counts if 0 < size != count), 1)
    chosen = site.lowering.new(TensorSpec((tokens, count // tokens), "int32"))
    order, places, _ = map(read, Route(experts)._lower(site.lowering, chosen))
    kept = min(count, result.size // x.shape[1])
    site.notes.append(f"{kept} rows of {x.shape[1]}")
    rows = Dispatch().compute(x, order.slice(0, 0, kept), places)
    if result.type == "int8" != x.dtype:
        evaluate(site.lowering, site.launch.type, ops.DynamicQuant().compute(rows))
    else:
        site.give(rows)


def _unpermute(site: Site) -> None:
    """The versions order their inputs differently, so types and shapes tell them apart."""
    rows, result = site.rows(0), site.outputs[0]
    width = rows.shape[1]
    given = [t for t in site.inputs[1:] if t.is_recorded]
    index = next(t for t in given if not t.is_float)
    shape = result.size // width, index.size * width // result.size
    site.notes.append(f"{shape[1]} rows for each token")
    floats = [t for t in given if t.is_float]
    weights = next((site.x(t, shape) for t in floats if t.size == index.size), None)
    places = site.x(index, shape)
    y = Combine().compute(rows, places, places, weights)
    for added in (t for t in floats if t.size != index.size):
        values = site.x(added, (added.size // width, width))
        is_residual = added.size == result.size  # or else it has a bias for each expert
        y = y + (values if is_residual else Combine().compute(values, places, places, weights))
    site.give(y)


RULES: dict[str, Rule] = by_name(
    {
        "moegatingtopk moegatingtopksoftmax": _gating,
        "moetokenpermute moeinitrouting moeinitroutingquant": _permute,
        "moetokenunpermute moefinalizerouting": _unpermute,
    }
)
