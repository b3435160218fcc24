"""The sums of a step: its gradients and its loss, over the micro-batches and over the replicas."""

from collections import defaultdict
from typing import Any

from npusim.isa.sections import Section
from npusim.isa.spec import TensorSpec

from ...operators.arithmetic import Mul
from ...operators.basic import Cast, Fill, cast_to
from ...operators.collectives import AllReduce, ScatterBucket, SumBucket
from ...operators.op import Value
from ...operators.optimisers import Accumulate
from ..anatomy import module_of
from ..draft import Node
from .rewriting import Rewrite, inserted

WHOLE_STEP = "@all"  # ends the name of a data input that has all of a replica's micro-batches


def add_up(step: Rewrite) -> dict[str, Value]:
    """Gives each parameter's gradient, or its shard of that."""
    sums = _Sums(step, scale=1 if _count_ahead(step) else 1 / step.recipe.batches)
    sums.loss()
    sums.data_gradients()
    gradients = sums.gradients()
    step.loop = inserted(step.loop, sums.added)
    return gradients


def _count_ahead(step: Rewrite) -> bool:
    """Whether the loss is a share of the whole step's. What it divides by is then found first."""
    draft, recipe = step.draft, step.recipe
    counts = [node for node in step.loop if node.op._sums_over_step]
    for node in counts if recipe.batches > 1 else ():
        step.loop.remove(node)
        (name,), (count,) = node.reads, node.writes
        rows, *others = draft.specs[name].shape
        spec = TensorSpec((rows * recipe.accumulate, *others), draft.specs[name].dtype)
        with step.into(step.before, Section("before", node.section.chunk), node.layer, node.phase):
            total = node.op(draft.input(name + WHOLE_STEP, spec))
            if recipe.dp > 1:
                step.among_replicas(AllReduce)(total)
        step.before[-1] = step.before[-1]._replace(outputs=(count,))
    return bool(counts)


class _Sums:
    """Each term is added as soon as it is there, so that its memory is free again."""

    def __init__(self, step: Rewrite, scale: float) -> None:
        self.added: dict[int, list[Node]] = defaultdict(list)  # by the place that they go before
        self._step, self._scale, self._draft = step, scale, step.draft
        self._makers = {name: at for at, node in enumerate(step.loop) for name in node.writes}

    def _place(self, tensor: str) -> int:
        return self._makers.get(tensor, len(self._step.loop) - 1)

    def _behind(self, place: int, layer: str, last_only: bool = False) -> Any:
        node = self._step.loop[place]
        section = node.section._replace(last_only=last_only)
        return self._step.into(self.added[place + 1], section, layer, node.phase)

    def _scaled(self, x: Value) -> Any:
        return x if self._scale == 1 else Mul()(x, self._scale)

    def _accumulated(self, x: Value, place: int, name: str, kind: str) -> Any:
        step, maker = self._step, self._step.loop[place]
        layer = module_of(name.removeprefix("grad."))
        with step.into(step.before, Section("before", maker.section.chunk), layer, maker.phase):
            (zeros,) = self._draft.apply(Fill(x.shape, 0, "float32"))
        with self._behind(place, layer):
            total = Accumulate(self._scale)(zeros, x)
        assert zeros
        step.carried[zeros.name], self._draft.roles[zeros.name] = total.name, (name, kind)
        return total

    def loss(self) -> None:
        step, outputs = self._step, self._draft.outputs
        if "loss" not in outputs or step.recipe.batches == 1:
            return
        loss, place = self._draft.value(outputs["loss"]), self._place(outputs["loss"])
        if step.recipe.accumulate > 1:
            total = self._accumulated(loss, place, "loss", "workspace")
        else:
            with self._behind(place, "loss"):
                total = self._scaled(cast_to(loss, "float32"))
        if step.recipe.dp > 1:
            with self._behind(place, "loss", last_only=True):
                total = step.among_replicas(AllReduce, blocking=False)(total)
        with step.at_end("loss", "forward"):
            outputs["loss"] = cast_to(total, loss.dtype).name

    def data_gradients(self) -> None:
        outputs = self._draft.outputs
        for name in self._step.anatomy.gradients.keys() & self._step.anatomy.data:
            tensor = outputs[f"grad.{name}"]
            with self._behind(self._place(tensor), name):
                outputs[f"grad.{name}"] = self._scaled(self._draft.value(tensor)).name

    def gradients(self) -> dict[str, Value]:
        step, recipe, raw = self._step, self._step.recipe, self._step.anatomy.gradients
        places = {name: self._place(raw[name]) for name in step.trained}
        terms = {
            name: self._draft.value(raw[name]) for name in sorted(places, key=places.__getitem__)
        }
        # ZeRO's first level keeps whole gradients, and the higher ones keep only their shards.
        is_kept = recipe.accumulate > 1 and recipe.shards < 2 or recipe.shards == 1
        for name, term in terms.items():
            self._draft.roles[term.name] = f"grad.{name}", "gradient"
            if is_kept or recipe.accumulate > 1 and not step.is_sharded(name):
                terms[name] = self._accumulated(
                    self._uncast(term), places[name], f"grad.{name}", "gradient"
                )
            elif recipe.accumulate == 1:
                with self._behind(places[name], module_of(name)):
                    terms[name] = self._scaled(self._widened(term))
            else:
                with self._behind(places[name], module_of(name)):
                    terms[name] = cast_to(term, "float32")  # as the replicas' terms are added too
            self._draft.roles[terms[name].name] = f"grad.{name}", "gradient"
        if recipe.dp > 1:
            self._over_replicas(terms, places, each_time=recipe.accumulate > 1 and not is_kept)
        return {name: terms[name] for name in step.trained}

    def _widened(self, term: Value) -> Any:
        return cast_to(term, "float32") if self._step.anatomy.wide_gradients else term

    def _uncast(self, term: Value) -> Any:
        """The kernel that adds it widens it too."""
        maker = self._step.loop[self._place(term.name)]
        is_cast = isinstance(maker.op, Cast) and term.name in maker.writes
        return self._draft.value(maker.inputs[0]) if is_cast and term.dtype == "float32" else term

    def _over_replicas(
        self, terms: dict[str, Value], places: dict[str, int], each_time: bool
    ) -> None:
        step, recipe = self._step, self._step.recipe
        shared = {name: term for name, term in terms.items() if step.replicas(name) > 1}
        buckets = list(step.buckets(shared, step.bucket_bytes(shared.values())))
        for bucket, following in zip(buckets, [*buckets[1:], None], strict=False):
            last, is_sharded = bucket[-1], step.is_sharded(bucket[-1])
            repeats = each_time and is_sharded
            if recipe.overlap or recipe.shards > 1:
                where = self._behind(places[last], module_of(last), last_only=not repeats)
            else:
                where = step.at_end(last, "backward")
            with where:
                op = step.among_replicas(
                    ScatterBucket if is_sharded else SumBucket, last, paced=recipe.shards > 1
                )
                sums = op(*map(terms.__getitem__, bucket))
            # A shard is added once the next bucket is ready, by when it should have come.
            has_next = following and step.chunk_of(following[-1]) == step.chunk_of(last)
            later = places[following[-1]] if following and has_next else self._end_of(places[last])
            for name, total in zip(bucket, sums, strict=True):
                self._draft.roles[total.name] = role = f"grad.{name}", "gradient"
                terms[name] = self._accumulated(total, later, *role) if repeats else total

    def _end_of(self, place: int) -> int:
        """The last place of the pass that this one is in."""
        loop = self._step.loop
        return max(at for at in range(place, len(loop)) if loop[at].section == loop[place].section)
