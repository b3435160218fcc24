"""One Transformer block, as a rank of its tensor-parallel group has it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from npusim import ops
from npusim.isa.spec import TensorSpec
from npusim.ops.graph.anatomy import Part, Sharding
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.recipe import Recipe
from npusim.ops.operators.language import Rotary, SwiGlu
from npusim.ops.operators.op import Value
from npusim.ops.operators.tensor_parallel import ColumnLinear, RowLinear

from .config import Shape

_HEADS_FIRST = ops.Permute((0, 2, 1, 3))


class Parameter(NamedTuple):
    name: str
    spec: TensorSpec
    sharding: Sharding

    def within(self, module: str) -> "Parameter":
        parts = (part._replace(name=f"{module}.{part.name}") for part in self.sharding.parts)
        return Parameter(
            f"{module}.{self.name}", self.spec, self.sharding._replace(parts=tuple(parts))
        )


@dataclass(frozen=True)
class Layout:
    """A model at one size and split. q, k and v are one matmul, as are gate and up."""

    shape: Shape
    recipe: Recipe
    batch: int
    seq: int
    dtype: str
    math: str
    trains: bool

    @property
    def splits_tokens(self) -> bool:
        return self.recipe.sequence_parallel and self.recipe.tp > 1

    def split(self, kind: Any, **others: Any) -> Any:
        """An op of the tensor-parallel group."""
        recipe = self.recipe
        options = {"sequence": self.splits_tokens, "pipelined": recipe.tp_overlap} | others
        return kind(recipe.tp, cube_math_type=self.math, **options)

    def norm(self, name: str) -> Parameter:
        return self._whole(name, self.shape.hidden, self.splits_tokens)

    def _whole(self, name: str, size: int, is_partial: bool) -> Parameter:
        return Parameter(name, TensorSpec((size,), self.dtype), Sharding(is_partial=is_partial))

    def _columns(self, name: str, sizes: dict[str, int], has_bias: bool) -> Iterator[Parameter]:
        module, rows = name.rpartition(".")[0], sum(sizes.values()) // self.recipe.tp
        shapes = {"weight": (rows, self.shape.hidden)} | ({"bias": (rows,)} if has_bias else {})
        for kind, shape in shapes.items():
            parts = (
                Part(f"{module}.{own}.{kind}", n, n // self.recipe.tp) for own, n in sizes.items()
            )
            yield Parameter(f"{name}.{kind}", TensorSpec(shape, self.dtype), Sharding(tuple(parts)))

    def _rows(self, name: str, size: int, has_bias: bool) -> Iterator[Parameter]:
        part = Part(f"{name}.weight", size, size // self.recipe.tp)
        spec = TensorSpec((self.shape.hidden, part.each), self.dtype)
        yield Parameter(part.name, spec, Sharding((part,), axis=1))
        yield from [self.norm(f"{name}.bias")] * has_bias

    @cached_property
    def parameters(self) -> list[Parameter]:
        """Of a block."""
        shape, biased = self.shape, self.shape.biased
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        gate_up = dict.fromkeys(("gate_proj", "up_proj"), shape.ffn)
        head_norms = (f"self_attn.{kind}_norm.weight" for kind in "qk" if shape.has_head_norms)
        return [
            *self._columns("self_attn.qkv_proj", qkv, "qkv" in biased),
            *self._rows("self_attn.o_proj", queries, "o" in biased),
            *(self._whole(name, shape.head_size, self.recipe.tp > 1) for name in head_norms),
            *self._columns("mlp.gate_up_proj", gate_up, "mlp" in biased),
            *self._rows("mlp.down_proj", shape.ffn, "mlp" in biased),
            self.norm("input_layernorm.weight"),
            self.norm("post_attention_layernorm.weight"),
        ]


class Block:
    """On a row for each token."""

    def __init__(self, layout: Layout, window: int | None) -> None:
        self._layout, self._shape, self._window = layout, layout.shape, window
        self._weights: dict[str, Value] = {}

    def __call__(self, x: Value, cos: Value, sin: Value, *weights: Value) -> Any:
        self._weights = {p.name: w for p, w in zip(self._layout.parameters, weights, strict=True)}
        attended = self._attention(self._normed("input_layernorm", x), cos, sin)
        x = self._added(x, self._row("self_attn.o_proj", attended))
        wide = self._column("mlp.gate_up_proj", self._normed("post_attention_layernorm", x))
        self._enter("mlp", x)
        return self._added(x, self._row("mlp.down_proj", SwiGlu()(wide)))

    def _enter(self, layer: str, x: Value) -> list[Value]:
        """Gives that layer's weight and bias, as far as it has them."""
        assert isinstance(x.draft, Draft)
        x.draft.layer = layer
        return [w for kind in ("weight", "bias") if (w := self._weights.get(f"{layer}.{kind}"))]

    def _added(self, x: Value, branch: Value) -> Any:
        self._enter("", x)
        return ops.Add()(x, branch)

    def _normed(self, layer: str, x: Value) -> Any:
        return ops.RmsNorm(eps=self._shape.eps)(x, *self._enter(layer, x))[0]

    def _column(self, layer: str, x: Value) -> Any:
        return self._layout.split(ColumnLinear)(x, *self._enter(layer, x))

    def _row(self, layer: str, x: Value) -> Any:
        weight, *bias = self._enter(layer, x)
        y = self._layout.split(RowLinear)(x, weight)
        return ops.Add()(y, *bias) if bias else y

    def _attention(self, x: Value, cos: Value, sin: Value) -> Any:
        layout, shape = self._layout, self._shape
        qkv = self._column("self_attn.qkv_proj", x)
        self._enter("self_attn", x)
        heads = [n // layout.recipe.tp for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
        by_head = ops.Reshape((layout.batch, layout.seq, sum(heads), shape.head_size))(qkv)
        q, k, v = ops.Split(heads, 2)(by_head)
        if shape.has_head_norms:
            q, k = self._normed("self_attn.q_norm", q), self._normed("self_attn.k_norm", k)
            self._enter("self_attn", x)
        attention = ops.Attention(
            causal=True,
            dropout=shape.dropout * layout.trains,
            cube_math_type=layout.math,
            window=self._window,
        )
        y = attention(*map(_HEADS_FIRST, (Rotary()(q, cos, sin), Rotary()(k, cos, sin), v)))[0]
        return ops.Reshape((layout.batch * layout.seq, -1))(_HEADS_FIRST(y))
