"""From a profile's row to one launch of ours. FusionOp_A_B is A and then B, as one kernel."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from npusim.base.errors import ArgumentError
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.epilogues import RESULTS, join_epilogues
from npusim.ops.kernels.compiler.partition import read
from npusim.ops.kernels.compiler.sections import join_in_sequence
from npusim.ops.kernels.tensor import Tensor

from . import (
    copies,
    experts,
    halves,
    indexing,
    inference_attention,
    masks,
    normalising,
    optimisers,
    paging,
    pools,
    products,
    quantised,
    reductions,
    windows,
)
from .attention import attention
from .elementwise import FORMULAS, Formula, chain
from .launch import Stored
from .site import SOME, Entry, Rule, Site

# It may return its result, which is otherwise found among its kernel's tensors.
CubeRule = Callable[[Site, Sequence[Stored], Stored], Tensor | None]
_VARIANT = re.compile(r"(v\d+|nod|nd|vm|common|d|v)$")  # MatMulV2, ReduceSumD, BatchMatMulNd ...
_CUBE: dict[str, CubeRule] = {
    "gemm": products.matmul,
    "matmul": products.matmul,
    "batchmatmul": products.matmul,
    **{
        f"{conv}{'backprop' * bool(kind)}{kind.lower()}": lambda site, *given, kind=kind: (
            windows.convolution(site, kind, *given)
        )
        for conv in ("conv2d", "conv3d", "depthwiseconv2d")
        for kind in ("", "Input", "Filter")
    },
}
_RULES: dict[str, Rule] = {
    **copies.RULES,
    **experts.RULES,
    **halves.RULES,
    **indexing.RULES,
    **inference_attention.RULES,
    **masks.RULES,
    **normalising.RULES,
    **optimisers.RULES,
    **paging.RULES,
    **pools.RULES,
    **quantised.RULES,
    **reductions.RULES,
    **windows.RULES,
    "flashattentionscore": partial(attention, backward=False),
    "flashattentionscoregrad": partial(attention, backward=True),
}
_ON_CUBE = {**_CUBE, **inference_attention.RULES, **quantised.ON_CUBE}


def _find(table: Mapping[str, Entry], name: str) -> Entry | None:
    name = name.lower()
    while name not in table and _VARIANT.search(name):
        name = _VARIANT.sub("", name)
    return table.get(name)


def _parts(kind: str) -> list[str]:
    return re.sub(r"(?i)^fusionop_", "", kind).split("_")


def uses_cube(kind: str) -> bool:
    name = _parts(kind)[0].lower()
    return name.startswith(("flashattention", "fuseddbndw")) or bool(_find(_ON_CUBE, name))


def unit_of(kind: str) -> str:
    return "cube" if uses_cube(kind) else "vector"


def rebuild(site: Site) -> None:
    """Launches the kernel on the site's lowering."""
    build = _builder(_parts(site.launch.type))
    if not site.inputs and not site.outputs:
        raise ArgumentError("its shapes are not recorded")
    try:
        build(site)
    except ArgumentError:
        raise
    except (ValueError, IndexError, TypeError, ZeroDivisionError, StopIteration):
        raise ArgumentError("its shapes are not in a form that we know") from None
    lowering = site.lowering
    if not lowering.kernels:
        raise ArgumentError("it has nothing to do")
    join_epilogues(lowering, lowering.tensors.keys() - _unrecorded(site))
    on_cube = [place for place, k in enumerate(lowering.kernels) if k.code.unit != "vector"]
    if len(lowering.kernels) > 1 and len(on_cube) <= 1:
        join_in_sequence(lowering, 0, *on_cube)


def _unrecorded(site: Site) -> set[str]:
    """The cube's result, if only what is made of it leaves the kernel."""
    cube = site.lowering.kernels[0]
    results = {cube.tensors[local] for local in RESULTS if local in cube.tensors}
    return results if len(site.outputs) == 1 else set()


def _builder(parts: Sequence[str]) -> Rule:
    first, *rest = parts
    if first.lower() == "fuseddbndw":
        return _batch_norm_and_filter_gradient
    if first.lower() == "automaticbufferfusionop":
        return _unnamed_fusion
    if _find(_CUBE, first) and first.lower().startswith("gemm") and not rest:
        return _gemm
    if cube := _find(_CUBE, first):
        sums = bool(rest) and rest[-1].lower() == "bntrainingreduce"
        return partial(_on_cube, cube, _formulas(rest[:-1] if sums else rest), sums)
    if not rest and (rule := _find(_RULES, first)):
        return rule
    if first.lower().startswith("foreach"):
        name = re.sub(r"(?i)^foreach|(scalar)?list.*$|scalar.*$", "", first)
        operands, formula = _formulas([name])[0]
        if "scalar" in first.lower() and operands == 2:
            return lambda site: optimisers.for_each(site, 1, lambda x: formula(x, SOME))
        return lambda site: optimisers.for_each(site, operands, formula)
    if rest and (reduce := _find(reductions.REDUCTIONS, rest[-1])):
        return partial(_chain_and_reduction, _formulas(parts[:-1]), reduce)
    formulas = _formulas(parts)
    return lambda site: chain(site, formulas, site.inputs, site.outputs or site.inputs[:1])


def _formulas(names: Sequence[str]) -> list[Formula]:
    found = [_find(FORMULAS, name) for name in names]
    if None in found:
        raise ArgumentError("not a kernel that we simulate")
    return list(filter(None, found))


def _unnamed_fusion(site: Site) -> None:
    site.notes.append("its ops are not recorded: one for each input")
    chain(site, [FORMULAS["mul"]] * max(len(site.inputs) - 1, 1), site.inputs, site.outputs)


def _chain_and_reduction(
    formulas: Sequence[Formula], reduce: reductions.Reduce, site: Site
) -> None:
    largest, target = (
        max(site.inputs, key=lambda t: t.size),
        min(site.outputs, key=lambda t: t.size),
    )
    value = chain(site, formulas, site.inputs, [])
    kept = [t for t in site.outputs if t is not target and t.size == value.size]
    total = reductions.reduced(site, reduce, value, largest.is_fractal, target)
    site.give(total, *[value] * len(kept), outputs=[target, *kept])


def _gemm(site: Site) -> None:
    """alpha a b + beta c. V2 has alpha and beta before c, and V3 may lack c."""
    added = [t for t in site.inputs[2:] if t.size > 1][:1]
    site.inputs = (*site.inputs[:2], *added)
    _on_cube(products.matmul, [FORMULAS["axpy"]] * len(added), False, site)


def _on_cube(
    cube: CubeRule,
    formulas: Sequence[Formula],
    sums: bool,
    site: Site,
) -> None:
    result = site.outputs[0]
    made = cube(site, site.inputs, result)
    if not formulas and not sums:
        return
    own = site.lowering.kernels[-1].tensors
    name = made.name if made else next(own[local] for local in ("dst", "dw") if local in own)
    spec = site.lowering.tensors[name]
    value = read(Tensor(name, TensorSpec(spec.storage_shape, spec.dtype)))
    if formulas:
        operands = [t for t in site.inputs if len(t.shape) > 1][:2]
        others = [t for t in site.inputs[2:] if all(t is not own for own in operands)]
        others = [t for t in others if t.is_float or t.size > len(result.shape)]  # not its size
        whole = [t for t in site.outputs if t.size == result.size]
        value = chain(
            site, formulas, others, [t._replace(shape=value.shape) for t in whole[-1:]], value
        )
    if sums:
        normalising.batch_sums(site, value, site.outputs[-2:])


def _batch_norm_and_filter_gradient(site: Site) -> None:
    x, *norm = site.inputs
    dy, dw = site.outputs
    chain(site, [FORMULAS["bntrainingreducegrad"]], norm, [dy])
    (made,) = list(site.lowering.kernels[-1].tensors.values())[-1:]
    windows.convolution(site, "Filter", (x, dy), dw)
    kernel = site.lowering.kernels.pop()
    site.lowering.launch_on(kernel.code, {**kernel.tensors, "dy": made})
