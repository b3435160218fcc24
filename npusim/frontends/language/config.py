"""A Hugging Face config.json as the shape of a model. What it leaves out is as in transformers."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown
from npusim.isa.dtypes import WIDE_FLOATS, canonical
from npusim.ops.operators.attention import MOST_HEAD_SIZE

from .rotary import Rope, frequencies

M = TypeVar("M", bound=BaseModel)
_CAPTURE = "build the model in transformers, and use npusim.pytorch.capture"
_QWEN = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
}
_MISTRAL = {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
_MIXTRAL_THETA = 1e6
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mixtral": _MISTRAL | {"sliding_window": None, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    "qwen3_moe": _QWEN
    | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_local_experts": 128,
    },
}
# Keys that change the model in a way that we lack, with the values at which they do not.
_LACKING: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (None, {}),
    "partial_rotary_factor": (None, 1),
    "per_layer_config": (None, {}),
    "is_causal": (None, True),
    "output_router_logits": (None, False),  # which adds a loss that balances the experts
    "router_jitter_noise": (None, 0),
    "mrope_section": (None,),
    "full_attention": (None,),  # within rope_parameters: a rotary for each type of layer
    "sliding_attention": (None,),
}


class Experts(NamedTuple):
    count: int  # type: ignore[assignment]
    chosen: int  # by each token
    ffn: int
    normalises: bool  # whether the weights of a token's choices add up to 1
    dense_blocks: frozenset[int]


class Shape(NamedTuple):
    vocabulary: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each block, the keys that a query sees
    rope: Rope
    eps: float
    is_tied: bool
    biased: frozenset[str]  # of "qkv", "o" and "mlp"
    has_head_norms: bool
    dropout: float
    padding_token: int | None
    dtype: str | None
    experts: Experts | None = None

    @property
    def expert_blocks(self) -> frozenset[int]:
        dense = self.experts.dense_blocks if self.experts else range(self.blocks)
        return frozenset(range(self.blocks)).difference(dense)

    @property
    def widths(self) -> list[int]:
        """Within its dense blocks and its experts."""
        dense = [self.ffn] * (len(self.expert_blocks) < self.blocks)
        return dense + ([self.experts.ffn] if self.experts else [])

    @property
    def blocks(self) -> int:
        return len(self.windows)


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Size = Annotated[int, BeforeValidator(_not_bool), Field(ge=1, le=limits.MODEL_WIDTH)]


class _Keys(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: Annotated[Size, Field(le=limits.BLOCKS)] = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Annotated[int, Field(ge=1)] = 2048
    rms_norm_eps: Annotated[float, Field(ge=0)] = 1e-6
    tie_word_embeddings: bool | None = False
    attention_bias: bool | None = False
    mlp_bias: bool | None = False
    attention_dropout: Annotated[float, Field(ge=0, le=1)] | None = 0
    pad_token_id: int | None = None
    sliding_window: Annotated[int, Field(ge=1)] | None = None
    use_sliding_window: bool | None = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _ExpertKeys(BaseModel):
    num_local_experts: Annotated[Size, Field(le=limits.EXPERTS)] = 8
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool | None = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


def is_config(tree: object) -> bool:
    return (
        isinstance(tree, dict)
        and "format" not in tree
        and not tree.keys().isdisjoint(("model_type", "architectures", "hidden_size"))
    )


def read_config(tree: Mapping[str, Any]) -> Shape:
    kind = _kind(tree)
    _require_supported(tree)
    unused = {} if _has_windows(kind, tree) else {"sliding_window": None}  # some write 0 there
    keys = _validated(_Keys, {**_DEFAULTS[kind], **tree, **unused})
    heads, kv_heads = keys.num_attention_heads, keys.num_key_value_heads or keys.num_attention_heads
    head_size = keys.head_dim or keys.hidden_size // heads
    if heads % kv_heads:
        why = " by default" * ("num_key_value_heads" not in tree)
        raise ArgumentError(
            f"num_key_value_heads is {kv_heads}{why}, but must divide num_attention_heads, {heads}"
        )
    if head_size % 2 or not 0 < head_size <= MOST_HEAD_SIZE:
        origin = f" (hidden_size {keys.hidden_size} over {heads} heads)" * (not keys.head_dim)
        raise ArgumentError(
            f"head_dim is {head_size}{origin}, but must be even, from 2 to {MOST_HEAD_SIZE}"
        )
    padding = keys.pad_token_id
    if padding is not None and not -keys.vocab_size <= padding < keys.vocab_size:
        raise ArgumentError(f"pad_token_id is {padding}, but vocab_size is {keys.vocab_size}")
    rope = _rope(({"rope_theta": _MIXTRAL_THETA} if kind == "mixtral" else {}) | {**tree}, keys)
    frequencies(rope, head_size, 1)  # so that a refusal names the file
    return Shape(
        vocabulary=keys.vocab_size,
        hidden=keys.hidden_size,
        ffn=keys.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=_windows(kind, keys),
        rope=rope,
        eps=keys.rms_norm_eps,
        is_tied=bool(keys.tie_word_embeddings),
        biased=_biased(kind, keys),
        has_head_norms=kind.startswith("qwen3"),
        dropout=keys.attention_dropout or 0.0,
        padding_token=None if padding is None else padding % keys.vocab_size,
        dtype=_dtype(tree),
        experts=_experts(kind, tree, keys) if kind in ("mixtral", "qwen3_moe") else None,
    )


def _experts(kind: str, tree: Mapping[str, Any], keys: _Keys) -> Experts | None:
    """`num_experts` is the other spelling of `num_local_experts`."""
    spelt = {"num_local_experts": tree["num_experts"]} if "num_experts" in tree else {}
    if spelt and tree.get("num_local_experts", tree["num_experts"]) != tree["num_experts"]:
        raise ArgumentError(
            f"num_experts is {shown(tree['num_experts'])} and num_local_experts is "
            f"{shown(tree['num_local_experts'])}, but they are one key; give one of them"
        )
    own = _validated(_ExpertKeys, {**_DEFAULTS[kind], **tree, **spelt})
    count, chosen = own.num_local_experts, own.num_experts_per_tok
    if chosen > count:
        raise ArgumentError(f"num_experts_per_tok is {chosen}, but there are {count} experts")
    if kind == "mixtral":
        return Experts(count, chosen, keys.intermediate_size, True, frozenset())
    blocks, listed = range(keys.num_hidden_layers), own.mlp_only_layers or ()
    dense = frozenset(n for n in blocks if n in listed or (n + 1) % own.decoder_sparse_step)
    experts = Experts(count, chosen, own.moe_intermediate_size, bool(own.norm_topk_prob), dense)
    return experts if len(dense) < len(blocks) else None


def _kind(tree: Mapping[str, Any]) -> str:
    listed = tree.get("architectures") or []
    classes = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    named = (name.lower().removesuffix("forcausallm").replace("moe", "_moe") for name in classes)
    kind = tree.get("model_type") or next(named, None)
    if kind is None:
        raise ArgumentError(f"model_type is missing; add it, as one of {', '.join(_DEFAULTS)}")
    if str(kind).lower() not in _DEFAULTS:
        raise ArgumentError(
            f"model_type is {shown(kind)}, but a config is read for {', '.join(_DEFAULTS)}; for "
            f"any other, {_CAPTURE}"
        )
    if classes and not any(name.endswith("ForCausalLM") for name in classes):
        raise ArgumentError(
            f"architectures is {shown(classes)}, but a config is read as a ...ForCausalLM; for "
            f"any other, {_CAPTURE}"
        )
    return str(kind).lower()


def _dtype(tree: Mapping[str, Any]) -> str | None:
    key = "dtype" if tree.get("dtype") else "torch_dtype"
    if not (given := tree.get(key)) or given == "auto":
        return None
    try:
        return canonical(given, key, WIDE_FLOATS)
    except ArgumentError:
        raise ArgumentError(
            f"{key} is {shown(given)}, but must be one of {', '.join(WIDE_FLOATS)}"
        ) from None


def _has_windows(kind: str, tree: Mapping[str, Any]) -> bool:
    return (
        kind in ("mistral", "mixtral")
        or kind.startswith("qwen")
        and bool(tree.get("use_sliding_window"))
    )


def _require_supported(tree: Mapping[str, Any]) -> None:
    for key, allowed in _LACKING.items():
        if key in tree and tree[key] not in allowed:
            wanted = " or ".join(repr(x) for x in allowed if x) or "left out"
            raise ArgumentError(
                f"{key} is {shown(tree[key])}, but must be {wanted}; for this model, {_CAPTURE}"
            )


def _validated(kind: type[M], values: Mapping[str, Any]) -> M:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        rule = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise ArgumentError(f"{first['loc'][0]} is {shown(first['input'])}, but {rule}") from None


def _rope(tree: Mapping[str, Any], keys: _Keys) -> Rope:
    """Its older spellings are `rope_scaling` with `type`, and `rope_theta` beside it."""
    own, longest = keys.rope_scaling or keys.rope_parameters or {}, keys.max_position_embeddings
    _require_supported(own)
    trained = "original_max_position_embeddings"
    sources = (
        {"max_position_embeddings": longest, trained: longest},
        {"rope_type": own.get("type"), "rope_theta": tree.get("rope_theta")},
        own,
        {trained: tree.get(trained)},
    )
    return _validated(
        Rope, {k: x for source in sources for k, x in source.items() if x is not None}
    )


def _windows(kind: str, keys: _Keys) -> tuple[int | None, ...]:
    blocks, is_qwen = keys.num_hidden_layers, kind.startswith("qwen")
    if kind == "llama":
        return (None,) * blocks
    window = None if is_qwen and not keys.use_sliding_window else keys.sliding_window
    if kind in ("mixtral", "qwen3_moe"):
        return (window,) * blocks
    if keys.layer_types is None:
        return tuple(
            None if is_qwen and n < keys.max_window_layers else window for n in range(blocks)
        )
    if len(keys.layer_types) != blocks:
        raise ArgumentError(
            f"layer_types has {len(keys.layer_types)} entries, but num_hidden_layers is {blocks}; "
            "give one for each block, or leave layer_types out"
        )
    if window is None and "sliding_attention" in keys.layer_types:
        raise ArgumentError(
            "layer_types has sliding_attention, which needs sliding_window"
            + " and use_sliding_window" * is_qwen
        )
    return tuple(window if own == "sliding_attention" else None for own in keys.layer_types)


def _biased(kind: str, keys: _Keys) -> frozenset[str]:
    attention = bool(keys.attention_bias) and kind in ("llama", "qwen3", "qwen3_moe")
    has = {
        "qkv": attention or kind == "qwen2",
        "o": attention,
        "mlp": kind == "llama" and keys.mlp_bias,
    }
    return frozenset(name for name, on in has.items() if on)
