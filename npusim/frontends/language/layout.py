"""A model at one size and split, and the parameters that a rank holds of each block."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from npusim.isa.spec import TensorSpec
from npusim.ops.graph.anatomy import SCALES, Part, Quantised, Sharding
from npusim.ops.graph.recipe import Recipe
from npusim.ops.operators.quantised_linear import stored_specs

from .config import Shape

EXPERTS = "mlp.experts"


class Parameter(NamedTuple):
    name: str
    spec: TensorSpec
    sharding: Sharding
    quantised: Quantised | None = None

    def within(self, module: str) -> "Parameter":
        parts = (part._replace(name=f"{module}.{part.name}") for part in self.sharding.parts)
        sharding = self.sharding._replace(parts=tuple(parts))
        return self._replace(name=f"{module}.{self.name}", sharding=sharding)


@dataclass(frozen=True)
class Layout:
    """q, k and v are one matmul, as are gate and up."""

    shape: Shape
    recipe: Recipe
    batch: int
    seq: int
    dtype: str
    math: str
    trains: bool
    context: int = 0
    quant: str | None = None
    imbalance: float = 1.0

    @property
    def splits_tokens(self) -> bool:
        return self.recipe.sequence_parallel and self.recipe.tp > 1

    @property
    def cache(self) -> TensorSpec:
        """Of a block's keys, or its values, with room for the new tokens."""
        heads, length = self.shape.kv_heads // self.recipe.tp, self.context + self.seq
        return TensorSpec((self.batch, heads, length, self.shape.head_size), self.dtype)

    def split(self, kind: Any, **others: Any) -> Any:
        """An op of the tensor-parallel group."""
        recipe = self.recipe
        options = {"sequence": self.splits_tokens, "pipelined": recipe.tp_overlap} | others
        return kind(recipe.tp, cube_math_type=self.math, **options)

    def norm(self, name: str) -> Parameter:
        return self._whole(name, (self.shape.hidden,), self.splits_tokens)

    def _whole(self, name: str, shape: tuple[int, ...], is_partial: bool) -> Parameter:
        return Parameter(name, TensorSpec(shape, self.dtype), Sharding(is_partial=is_partial))

    def _matrix(self, name: str, shape: tuple[int, ...], sharding: Sharding) -> Iterator[Parameter]:
        """With its scales, if it is quantised."""
        if not self.quant:
            yield Parameter(name, TensorSpec(shape, self.dtype), sharding)
            return
        elements, scales = stored_specs(self.quant, shape)
        yield Parameter(name, elements, sharding, Quantised(self.quant, shape, self.dtype))
        yield Parameter(name + SCALES, scales, Sharding())

    def _columns(self, name: str, sizes: dict[str, int], has_bias: bool) -> Iterator[Parameter]:
        module, tp = name.rpartition(".")[0], self.recipe.tp

        def sharding(kind: str) -> Sharding:
            return Sharding(
                tuple(Part(f"{module}.{x}.{kind}", n, n // tp) for x, n in sizes.items())
            )

        rows = sum(sizes.values()) // tp
        yield from self._matrix(f"{name}.weight", (rows, self.shape.hidden), sharding("weight"))
        if has_bias:
            yield Parameter(f"{name}.bias", TensorSpec((rows,), self.dtype), sharding("bias"))

    def _rows(self, name: str, size: int, has_bias: bool) -> Iterator[Parameter]:
        part = Part(f"{name}.weight", size, size // self.recipe.tp)
        yield from self._matrix(
            part.name, (self.shape.hidden, part.each), Sharding((part,), axis=1)
        )
        yield from [self.norm(f"{name}.bias")] * has_bias

    def _dense(self) -> Iterator[Parameter]:
        shape, has_bias = self.shape, "mlp" in self.shape.biased
        gate_up = dict.fromkeys(("gate_proj", "up_proj"), shape.ffn)
        yield from self._columns("mlp.gate_up_proj", gate_up, has_bias)
        yield from self._rows("mlp.down_proj", shape.ffn, has_bias)

    def _experts(self) -> Iterator[Parameter]:
        """Each is split over `tp` as a dense block's matrices are."""
        experts, hidden, recipe = self.shape.experts, self.shape.hidden, self.recipe
        assert experts
        count, each = experts.count // recipe.ep, experts.ffn // recipe.tp
        yield self._whole("mlp.gate.weight", (experts.count, hidden), recipe.tp > 1)
        up = Part(f"{EXPERTS}.gate_up_proj", 2 * experts.ffn, 2 * each)
        down = Part(f"{EXPERTS}.down_proj", experts.ffn, each)
        yield from self._matrix(up.name, (count, 2 * each, hidden), Sharding((up,), 1, halves=2))
        yield from self._matrix(down.name, (count, hidden, each), Sharding((down,), 2))

    def parameters(self, has_experts: bool) -> list[Parameter]:
        """Of a block."""
        shape, biased = self.shape, self.shape.biased
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        head_norms = (f"self_attn.{kind}_norm.weight" for kind in "qk" if shape.has_head_norms)
        return [
            *self._columns("self_attn.qkv_proj", qkv, "qkv" in biased),
            *self._rows("self_attn.o_proj", queries, "o" in biased),
            *(self._whole(name, (shape.head_size,), self.recipe.tp > 1) for name in head_norms),
            *(self._experts() if has_experts else self._dense()),
            self.norm("input_layernorm.weight"),
            self.norm("post_attention_layernorm.weight"),
        ]
