"""One Transformer block, as a rank of its tensor-parallel group has it."""

from typing import Any

from npusim import ops
from npusim.ops.graph.anatomy import SCALES
from npusim.ops.graph.draft import Draft
from npusim.ops.operators.language import Rotary, SwiGlu
from npusim.ops.operators.op import Value
from npusim.ops.operators.quantised_linear import QuantLinear
from npusim.ops.operators.tensor_parallel import ColumnLinear, Joined, RowLinear, Spread

from .experts import Router, nominal_load
from .layout import EXPERTS, Layout

_HEADS_FIRST = ops.Permute((0, 2, 1, 3))


class Block:
    """On a row for each token. For inference, it also takes its cache and gives the new one."""

    def __init__(self, layout: Layout, window: int | None, has_experts: bool) -> None:
        self._layout, self._shape, self._window = layout, layout.shape, window
        self._has_experts = has_experts
        self._weights: dict[str, Value] = {}

    def __call__(self, x: Value, cos: Value, sin: Value, *given: Value) -> Any:
        names = [own.name for own in self._layout.parameters(self._has_experts)]
        self._weights, past = dict(zip(names, given, strict=False)), given[len(names) :]
        attended, *cache = self._attention(self._normed("input_layernorm", x), cos, sin, past)
        x = self._added(x, self._row("self_attn.o_proj", attended))
        normed = self._normed("post_attention_layernorm", x)
        return self._added(x, (self._experts if self._has_experts else self._dense)(normed)), *cache

    def _enter(self, layer: str, x: Value) -> list[Value]:
        """Gives that layer's weight, its scales and its bias, as far as it has them."""
        assert isinstance(x.draft, Draft)
        x.draft.layer = layer
        names = (f"{layer}.{kind}" for kind in ("weight", f"weight{SCALES}", "bias"))
        return [self._weights[name] for name in names if name in self._weights]

    def _added(self, x: Value, branch: Value) -> Any:
        self._enter("", x)
        return ops.Add()(x, branch)

    def _normed(self, layer: str, x: Value) -> Any:
        return ops.RmsNorm(eps=self._shape.eps)(x, *self._enter(layer, x))[0]

    def _column(self, layer: str, x: Value) -> Any:
        layout, weights = self._layout, self._enter(layer, x)
        if layout.quant:
            return QuantLinear(layout.quant, layout.math)(layout.split(Spread)(x), *weights)
        return layout.split(ColumnLinear)(x, *weights)

    def _row(self, layer: str, x: Value) -> Any:
        layout, (weight, *bias) = self._layout, self._enter(layer, x)
        if layout.quant:
            y = layout.split(Joined)(QuantLinear(layout.quant, layout.math)(x, weight, bias.pop(0)))
        else:
            y = layout.split(RowLinear)(x, weight)
        return ops.Add()(y, *bias) if bias else y

    def _dense(self, x: Value) -> Any:
        wide = self._column("mlp.gate_up_proj", x)
        self._enter("mlp", x)
        return self._row("mlp.down_proj", SwiGlu()(wide))

    def _experts(self, x: Value) -> Any:
        layout, (gate,) = self._layout, self._enter("mlp.gate", x)
        x = layout.split(Spread)(x)
        router = Router(layout, x, gate)
        self._enter("mlp", x)
        rows = router.dispatched(x)
        self._enter(EXPERTS, x)
        rows = SwiGlu()(self._grouped("gate_up_proj", rows, router.ends))
        rows = self._grouped("down_proj", rows, router.ends)
        self._enter("mlp", x)
        return layout.split(Joined)(router.combined(rows))

    def _grouped(self, name: str, rows: Value, ends: Value) -> Any:
        layout, load = self._layout, nominal_load(self._layout)
        weight, scales = (self._weights.get(f"{EXPERTS}.{name}{own}") for own in ("", SCALES))
        options: dict[str, Any] = {"nominal": load.ends, "useful": load.useful}
        if layout.quant:
            return QuantLinear(layout.quant, layout.math, **options)(
                rows, weight, scales, None, ends
            )
        return ops.GroupedMatMul(True, cube_math_type=layout.math, **options)(rows, weight, ends)

    def _attention(self, x: Value, cos: Value, sin: Value, cache: Any) -> list[Any]:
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
            past=layout.context,
        )
        q, *new = map(_HEADS_FIRST, (Rotary()(q, cos, sin), Rotary()(k, cos, sin), v))
        cache = list(map(ops.SliceScatter(2, layout.context), cache, new))
        y = attention(q, *(cache or new))[0]
        return [ops.Reshape((layout.batch * layout.seq, -1))(_HEADS_FIRST(y)), *cache]
