"""A network with its recipe applied: the passes, in their order."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError
from npusim.isa.sections import Section

from ..anatomy import EVERY_STAGE
from ..draft import Draft, Node
from ..recipe import MODEL_KEYS, Recipe
from .gradients import clip, join_terms
from .rewriting import Rewrite
from .stages import split
from .sums import add_up
from .updating import update
from .weights import cast_once, gather_in_each_pass
from .wholes import Wholes

_FOR_TRAINING = ("accumulate", "clip_grad_norm", "master_weights", "zero")


class Job(NamedTuple):
    stages: Sequence[Draft]  # with each pass once, for one micro-batch
    wholes: Wholes


def job_of(draft: Draft) -> Job:
    """It changes the draft."""
    recipe = draft.recipe
    require_applies(draft)
    if not draft.edges:
        return Job([draft], Wholes(draft, {}, ()))
    draft.expand()
    draft.nodes = _with_recomputation_marked(draft.nodes)
    if recipe == Recipe() and not draft.anatomy.wide_gradients:
        return Job([draft], Wholes(draft, {}, ()))
    draft.prune()
    step = Rewrite(draft)
    _deal(step)
    looped = {name for node in step.loop for name in node.writes} | {*step.anatomy.data}
    summed = {"loss", *step.carried, *(f"grad.{name}" for name in step.trained)}
    per_sample = [name for name, x in draft.outputs.items() if x in looped and name not in summed]
    if recipe.accumulate > 1 and recipe.shards < 3:
        cast_once(step)
    gradients = add_up(step)
    if recipe.shards == 3:
        gather_in_each_pass(step)
    join_terms(step, gradients)
    if recipe.clip_grad_norm is not None:
        clip(step, gradients, recipe.clip_grad_norm)
    update(step, gradients)
    draft.nodes = [*step.before, *step.loop, *step.after]
    draft.anatomy = draft.anatomy._replace(gradients={}, carried=step.carried)
    draft.prune()
    return Job(split(draft), Wholes(draft, step.shards, per_sample))


def require_applies(draft: Draft) -> None:
    changes, trains = draft.recipe.changes(), bool(draft.anatomy.gradients)
    for key in changes:
        if not draft.edges or key in _FOR_TRAINING and not trains:
            raise ArgumentError(
                f"{key} needs a training step: step=True (--step), or backward=True"
            )
        if key in MODEL_KEYS and not draft.anatomy.chunks:
            raise ArgumentError(
                f"{key} is laid out for a language model from a config.json; any other step takes "
                "dp and zero, or its own sharding, captured under a fake process group"
            )
    if draft.recipe.batches > 1 and not draft.anatomy.data:
        raise ArgumentError(
            "accumulate and dp split the data along its first axis, but no input is such data"
        )


def _deal(step: Rewrite) -> None:
    """Each node to its section."""
    recipe, name = step.recipe, "forward"
    for node in step.draft.nodes:
        chunk = step.anatomy.chunk_of(node.layer)
        name = "backward" if node.phase == "backward" else name
        if node.phase == "optimizer":
            step.update.append(node._replace(section=Section("after", chunk)))
        elif chunk == EVERY_STAGE and recipe.accumulate * recipe.chunks > 1:
            step.before.append(node._replace(section=Section("before", chunk)))
        else:
            step.loop.append(node._replace(section=Section(name, max(chunk, 0))))


def _with_recomputation_marked(nodes: Sequence[Node]) -> list[Node]:
    """A node of the backward pass that repeats one of the forward pass, on the same values."""
    forward: dict[Any, list[Node]] = defaultdict(list)
    same: dict[Any, Any] = {}  # for a tensor that is computed again, the first
    marked = []
    for node in nodes:
        alike = forward[type(node.op), tuple(same.get(name, name) for name in node.inputs)]
        first = next((x for x in alike if x.op is node.op or repr(x.op) == repr(node.op)), None)
        if first:
            pairs = zip(node.outputs, first.outputs, strict=False)
            same |= {new: old for new, old in pairs if new and old}
        elif node.phase == "forward":
            alike.append(node)
        marked.append(
            node._replace(recomputes=True) if first and node.phase == "backward" else node
        )
    return marked
