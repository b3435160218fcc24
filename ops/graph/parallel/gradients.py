"""Between the backward pass and the optimiser: sums over a split model's chips, and clipping."""

from collections import defaultdict

from npusim.isa.sections import Section

from ...operators.arithmetic import Add, Mul
from ...operators.collectives import AllReduce, SumBucket
from ...operators.op import Value
from ...operators.optimisers import ClipScale, SquareSum
from ..anatomy import Sharding
from .rewriting import Rewrite

_WHOLE = Sharding()


def join_terms(step: Rewrite, gradients: dict[str, Value]) -> None:
    """Of the parameters that several chips of one replica hold."""
    recipe, shardings = step.recipe, step.anatomy.shardings
    partial = defaultdict(list)
    for name in gradients:
        if shardings.get(name, _WHOLE).is_partial:
            partial[step.chunk_of(name) % recipe.pp].append(name)
    for names in partial.values():
        with step.at_end(names[-1], "backward"):
            op = SumBucket(recipe.tp, stream="tp")
            gradients |= zip(names, op(*map(gradients.__getitem__, names)), strict=True)
    for copy, first in _copies(step).items():
        apart = (recipe.pp - 1) * recipe.pipeline.width  # from the first stage to the last
        for name in (first, copy):
            with step.at_end(name, "backward"):
                gradients[name] = AllReduce(2, apart, stream="pp", tag=first)(gradients[name])


def _copies(step: Rewrite) -> dict[str, str]:
    """Each parameter that is a tied one's copy on another stage, with the first."""
    firsts: dict[str, str] = {}
    named = ((name, own.parts[0].name) for name, own in step.anatomy.shardings.items() if own.parts)
    found = {name: firsts.setdefault(whole, name) for name, whole in named}
    return {name: first for name, first in found.items() if name != first and name in step.trained}


def clip(step: Rewrite, gradients: dict[str, Value], max_norm: float) -> None:
    """As torch.nn.utils.clip_grad_norm_. What several chips hold counts once."""
    recipe, copies = step.recipe, _copies(step)
    is_split = recipe.tp * recipe.pp * recipe.ep > 1 or bool(recipe.shards)
    for stage in range(recipe.pp):
        names = [name for name in gradients if step.chunk_of(name) % recipe.pp == stage]
        squares: dict[int, Value] = {}  # by the number of chips that hold the same
        for name in (name for name in names if name not in copies):
            holders = _holders(step, name) if is_split else 1
            with step.at_end(name):
                squares[holders] = SquareSum()(gradients[name], squares.get(holders))
        if not squares:
            continue
        with step.into(step.after, Section("after", stage), "optimizer", "optimizer"):
            total, *others = (x if n == 1 else Mul()(x, 1 / n) for n, x in squares.items())
            for other in others:
                total = Add()(total, other)
            if is_split:
                total = AllReduce(recipe.chips, tag="the gradients' norm")(total)
            _, scale = ClipScale(max_norm)(total)
        for name in names:
            with step.at_end(name):
                gradients[name] = Mul()(gradients[name], scale)


def _holders(step: Rewrite, name: str) -> int:
    is_cut = step.anatomy.shardings.get(name, _WHOLE).parts
    return (1 if is_cut else step.recipe.tp) * (1 if step.is_sharded(name) else step.replicas(name))
