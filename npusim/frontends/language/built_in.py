"""The built-in language models, as the keys of their published configs."""

from typing import Any

_LLAMA2 = {
    "model_type": "llama",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "dtype": "float16",
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama2_7b": _LLAMA2,
    "llama2_70b": _LLAMA2
    | {
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
    "llama3_8b": _LLAMA2
    | {
        "vocab_size": 128_256,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rope_theta": 500_000,
        "dtype": "bfloat16",
    },
    "mixtral_8x7b": {
        "model_type": "mixtral",
        "max_position_embeddings": 32_768,
        "dtype": "bfloat16",
    },
    "qwen3_30b_a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
        "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000,
        "dtype": "bfloat16",
    },
}
