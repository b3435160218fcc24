"""The optimiser's nodes, applied again: to the summed gradients, to master weights, to shards."""

from dataclasses import replace
from typing import Any

from npusim.base.errors import ArgumentError, shown
from npusim.isa.spec import TensorSpec

from ...operators.basic import Cast, Fill, cast_to
from ...operators.collectives import GatherBucket, OwnShards, shard_shape
from ...operators.copies import Contiguous, Expand, Reshape
from ...operators.host import Choose, HasState
from ...operators.op import Op, Value
from ...operators.optimisers import Optimiser
from ...operators.vector_op import Elementwise
from ..draft import Node
from .rewriting import Rewrite

_NARROW = ("float16", "bfloat16")
_BY_ELEMENT = Elementwise, Optimiser, Cast, Fill, Expand, Reshape, Contiguous, Choose


def update(step: Rewrite, gradients: dict[str, Value]) -> None:
    draft, raw = step.draft, step.anatomy.gradients
    made = {name for node in step.update for name in node.writes}
    updated = [name for name in step.trained if draft.outputs.get(name) in made]
    wholes = {name: step.shards.get(name, draft.specs[name]) for name in step.trained}
    replay = _Replay(step, {raw[name]: gradient for name, gradient in gradients.items()})
    replay.retype_state()
    replay.new |= _working_weights(step, updated)
    for node in step.update:
        replay.apply(node)
    step.update = []
    of_data = {f"grad.{name}" for name in step.anatomy.data}  # which may be a parameter's too
    for own in (draft.outputs, draft.state):
        changed = (name for name in own if own[name] in replay.new and name not in of_data)
        own |= {name: replay.new[own[name]].name for name in changed}
    for name, gradient in gradients.items():
        draft.roles[gradient.name] = f"grad.{name}", "gradient"
        if step.is_sharded(name):
            step.shards[f"grad.{name}"] = wholes[name]
    _new_weights(step, {name: wholes[name] for name in updated})


def _has_master(step: Rewrite, name: str) -> bool:
    return step.recipe.master_weights and step.draft.specs[name].dtype in _NARROW


def _working_weights(step: Rewrite, names: list[str]) -> dict[str, Value]:
    """What the optimiser works on, by the tensor that it read."""
    draft, found = step.draft, {}
    for name in names:
        read = step.anatomy.carried.get(name, name)
        weight, whole = draft.value(read), step.shards.get(name, draft.specs[name])
        with step.at_end(name):
            if step.is_sharded(name) and name not in step.shards:
                (weight,) = step.among_replicas(OwnShards, name)(weight)
            if _has_master(step, name):
                kept = draft.tensor(TensorSpec(weight.shape, "float32"), _master(name))
                (is_given,) = draft.apply(HasState((kept.name,)))
                weight = Choose()(is_given, kept, Cast("float32")(weight))
                if step.is_sharded(name):
                    step.shards[kept.name] = whole
        found[read] = weight
    return found


def _master(name: str) -> str:
    return f"optimizer.{name}.master"


def _new_weights(step: Rewrite, wholes: dict[str, TensorSpec]) -> None:
    draft, shards = step.draft, {}
    for name, whole in wholes.items():
        new = draft.value(draft.outputs[name])
        if _has_master(step, name):
            draft.state[_master(name)] = new.name
        with step.at_end(name):
            new = cast_to(new, whole.dtype)
        draft.outputs[name] = new.name
        if step.is_sharded(name) and name not in step.shards:
            shards[name] = new
    for bucket in step.buckets(shards, step.bucket_bytes(shards.values())):
        shapes = tuple(wholes[name].shape for name in bucket)
        op = step.among_replicas(GatherBucket, bucket[0], shapes=shapes)
        with step.at_end(bucket[-1]):
            gathered = op(*map(shards.__getitem__, bucket))
        draft.outputs |= {name: new.name for name, new in zip(bucket, gathered, strict=True)}


class _Replay:
    def __init__(self, step: Rewrite, gradients: dict[str, Value]) -> None:
        self._step, self._draft, self._recipe = step, step.draft, step.recipe
        self.new = dict(gradients)  # what stands for each tensor of the old nodes
        self._gradients = set(gradients)
        self._old = step.draft.specs | step.shards

    def _spec(self, old: TensorSpec, owner: str) -> TensorSpec:
        recipe, shards = self._recipe, self._step.shard_count(owner)
        shape = shard_shape(old.shape, shards) if shards > 1 and old.shape else old.shape
        is_wider = recipe.master_weights and old.dtype in _NARROW
        return TensorSpec(shape, "float32" if is_wider else old.dtype)

    def retype_state(self) -> None:
        draft = self._draft
        for name in draft.state:
            old, new = draft.specs[name], self._spec(draft.specs[name], name)
            draft.specs[name] = new
            if self._step.shard_count(name) > 1 and old.shape:
                self._step.shards[name] = old
                draft.orders.pop(name, None)

    def apply(self, node: Node) -> None:
        step = self._step
        with step.into(step.after, node.section, node.layer, node.phase):
            op = self._adapted(node)
            inputs = [self._input(op, name, node.layer) for name in node.inputs]
            is_idle = isinstance(op, Cast) and inputs[0].dtype == op.dtype
            results = inputs if is_idle else self._draft.apply(op, *inputs)
        self.new |= {
            old: new for old, new in zip(node.outputs, results, strict=True) if old and new
        }

    def _input(self, op: Op, name: Any, layer: str) -> Any:
        value = self.new.get(name) or self._draft.value(name)
        if not isinstance(value, Value):
            return value
        wanted = self._spec(self._old[name], layer)
        if value.shape != wanted.shape:
            raise _not_by_element(f"a tensor of shape {value.shape} that is no parameter's")
        takes_any = isinstance(op, Optimiser) or name not in self._gradients
        return value if takes_any else cast_to(value, wanted.dtype)

    def _adapted(self, node: Node) -> Op:
        op: Any = node.op
        if self._recipe.master_weights and isinstance(op, Cast | Fill) and op.dtype in _NARROW:
            op = replace(op, dtype="float32")
        shapes = {self._old[name].shape for name in (*node.reads, *node.writes)} - {()}
        if (shards := self._step.shard_count(node.layer)) == 1 or not shapes:
            return op  # type: ignore[no-any-return]
        if not isinstance(op, _BY_ELEMENT) or len(shapes) > 1:
            raise _not_by_element(shown(op.label))
        if isinstance(op, Fill | Expand | Reshape):
            return replace(op, shape=shard_shape(shapes.pop(), shards))
        return Contiguous() if isinstance(op, Contiguous) else op


def _not_by_element(what: str) -> ArgumentError:
    return ArgumentError(
        f"zero shards an optimiser that works element by element, but this one has {what}; use "
        "zero=0, and clip_grad_norm in place of a hook that clips"
    )
