"""A language model's step or its inference: the embedding, the blocks, the head and the loss."""

from functools import cache
from typing import Any

from npusim import ops
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.anatomy import RANK, Anatomy, Part, Quantised, Sharding
from npusim.ops.graph.backward import add_backward
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.subgraph import Subgraph, traced
from npusim.ops.graph.training import finish_step, note_step
from npusim.ops.operators.checks import CheckIndex
from npusim.ops.operators.language import IGNORED, CountLabels, SplitEmbedding, TokenCrossEntropy
from npusim.ops.operators.op import Value
from npusim.ops.operators.optimisers import Optimiser
from npusim.ops.operators.tensor_parallel import ColumnLinear

from .block import Block
from .layout import EXPERTS, Layout, Parameter
from .rotary import frequencies
from .splitting import blocks_of_chunks, own_vocabulary, recomputed, require_splits

_EMBEDDING = "model.embed_tokens"


def training_step(layout: Layout, recompute: object, optimiser: Optimiser | None) -> Draft:
    model = _Model(layout, recompute)
    draft = model.draft
    labels = draft.input("labels", model.tokens.spec)
    draft.outputs["loss"] = model.loss(model.logits(model.blocks()), labels).name
    with draft.within("loss", "backward"):
        (seed,) = draft.apply(ops.Fill((), 1, "float32"))
    assert seed
    gradients = add_backward(draft, {"loss": seed}, list(model.shardings))
    draft.anatomy = model.anatomy()._replace(data=("input_ids", "labels"), wide_gradients=True)
    note_step(draft, gradients, {})
    finish_step(draft, gradients, dict.fromkeys(gradients, optimiser), ())
    return draft


def inference_pass(layout: Layout) -> Draft:
    model = _Model(layout, False)
    model.draft.outputs["output0"] = model.last_logits(model.blocks()).name
    model.draft.anatomy = model.anatomy()
    return model.draft


class _Model:
    def __init__(self, layout: Layout, recompute: object) -> None:
        shape, recipe = self._shape, self._recipe = layout.shape, layout.recipe
        require_splits(shape, recipe, layout.batch * layout.seq)
        counts = blocks_of_chunks(shape.blocks, recipe)
        self._chunks = [chunk for chunk, count in enumerate(counts) for _ in range(count)]
        self._recomputed = recomputed(recompute, self._chunks, recipe.pp)
        self.draft, self._layout = Draft(), layout
        self.shardings: dict[str, Sharding] = {}
        self._quantised: dict[str, Quantised] = {}
        self.tokens = self.draft.input("input_ids", TensorSpec((layout.batch, layout.seq), "int64"))
        self._rank = [self.draft.input(RANK, TensorSpec((), "int32"))] if recipe.tp > 1 else []

    def anatomy(self) -> Anatomy:
        chunks = {f"model.layers.{block}": chunk for block, chunk in enumerate(self._chunks)}
        ends = dict.fromkeys(("model.norm", "lm_head", "loss"), self._chunks[-1])
        return Anatomy(
            data=("input_ids",),
            samples=self._layout.batch,
            tokens=self._layout.batch * self._layout.seq,
            shardings=self.shardings,
            chunks={_EMBEDDING: 0} | chunks | ends,
            experts=tuple(f"model.layers.{n}.{EXPERTS}" for n in sorted(self._shape.expert_blocks)),
            quantised=self._quantised,
            caches=() if self._layout.trains else tuple(self.draft.state),
            context=self._layout.context,
        )

    def _parameter(self, own: Parameter) -> Value:
        self.shardings[own.name] = own.sharding
        if own.quantised:
            self._quantised[own.name] = own.quantised
        return self.draft.input(own.name, own.spec)

    def _table(self, layer: str, whole: str) -> Value:
        """A row for each word of this rank's."""
        shape, self.draft.layer = self._shape, layer
        part = Part(f"{whole}.weight", shape.vocabulary, own_vocabulary(shape, self._recipe.tp))
        spec = TensorSpec((part.each, shape.hidden), self._layout.dtype)
        return self._parameter(Parameter(f"{layer}.weight", spec, Sharding((part,))))

    def _angles(self) -> list[Value]:
        """cos and sin, for each position and each pair of a head."""
        seq, self.draft.layer = self._layout.seq, "model.rotary_emb"
        first = self._layout.context
        speeds, scale = frequencies(self._shape.rope, self._shape.head_size, first + seq)
        (positions,) = self.draft.apply(ops.Arange(first, first + seq, dtype="float32"))
        angles = ops.Mul()(ops.Reshape((seq, 1, 1))(positions), self.draft.constant(speeds))
        return [
            x if scale == 1 else ops.Mul()(x, scale) for x in (ops.Cos()(angles), ops.Sin()(angles))
        ]

    def _embedded(self) -> Any:
        table, padding = self._table(_EMBEDDING, _EMBEDDING), self._shape.padding_token
        tokens = ops.Reshape(-1)(self.tokens)
        if not self._rank:
            return ops.Embedding(padding)(table, tokens)
        CheckIndex(self._shape.vocabulary)(tokens)
        return self._layout.split(SplitEmbedding, padding_idx=padding)(table, tokens, *self._rank)

    def blocks(self) -> Any:
        layout, angles = self._layout, self._angles()
        x = self._embedded()
        given, parameters = [value.spec for value in (x, *angles)], cache(layout.parameters)
        cached = () if layout.trains else ("key", "value")

        @cache
        def subgraph(window: int | None, has_experts: bool, recompute: bool) -> Subgraph:
            specs = given + [own.spec for own in parameters(has_experts)]
            trained = [0, *range(3, len(specs))] if layout.trains else []
            specs += [layout.cache] * len(cached)
            return traced("block", Block(layout, window, has_experts), specs, trained, recompute)

        for number, window in enumerate(self._shape.windows):
            self.draft.layer = module = f"model.layers.{number}"
            has_experts = number in self._shape.expert_blocks
            weights = [self._parameter(own.within(module)) for own in parameters(has_experts)]
            names = [f"past_key_values.{number}.{kind}" for kind in cached]
            old = [self.draft.tensor(layout.cache, name) for name in names]
            window = window if window and window < layout.context + layout.seq else None
            block = subgraph(window, has_experts, self._recomputed[number])
            x, *new = block.numbered(number * bool(self._shape.dropout))(x, *angles, *weights, *old)
            self.draft.state |= {name: own.name for name, own in zip(names, new, strict=False)}
        return x

    def logits(self, x: Value, **options: bool) -> Any:
        self.draft.layer = "model.norm"
        x = ops.RmsNorm(eps=self._shape.eps)(
            x, self._parameter(self._layout.norm("model.norm.weight"))
        )[0]
        if self._shape.is_tied and self._recipe.pp == 1:
            self.draft.layer, table = "lm_head", self.draft.value(f"{_EMBEDDING}.weight")
        else:  # the last stage has its own copy of a tied table
            table = self._table("lm_head", _EMBEDDING if self._shape.is_tied else "lm_head")
        return self._layout.split(ColumnLinear, **options)(x, table)

    def loss(self, logits: Value, labels: Value) -> Any:
        """Each position predicts the next one's label."""
        vocabulary, self.draft.layer = self._shape.vocabulary, "loss"
        CheckIndex(vocabulary, ignored=IGNORED)(labels)
        following = ops.Pad((0, 0, -1, 1), IGNORED)(ops.Cast("int32")(labels))
        loss = self._layout.split(TokenCrossEntropy, vocabulary=vocabulary)
        return loss(logits, ops.Reshape((-1, 1))(following), CountLabels()(labels), *self._rank)[0]

    def last_logits(self, x: Value) -> Any:
        layout, tp, self.draft.layer = self._layout, self._recipe.tp, "model.norm"
        rows = ops.Slice(0, layout.seq - 1, step=layout.seq)(layout.split(ColumnLinear).gathered(x))
        logits = self.logits(rows, sequence=False)
        if tp == 1:
            return logits
        parts = ops.Reshape((tp, layout.batch, -1))(ops.AllGather(tp, stream="tp")(logits))
        joined = ops.Reshape((layout.batch, -1))(ops.Permute((1, 0, 2))(parts))
        return ops.Slice(1, stop=self._shape.vocabulary)(joined)
