"""Llama, Mistral, Mixtral and SmolLM3."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion

CHECKPOINTS = [
    Checkpoint("mistral-window", "mistral", torch.float16, 24, {"sliding_window": 4}),
    Checkpoint(
        "llama-linear-odd",
        "llama",
        torch.float32,
        37,
        {
            "hidden_size": 36,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 12,
            "intermediate_size": 43,
            "vocab_size": 50,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.5},
        },
        max_shard_size="32KB",
    ),
    Checkpoint("mixtral", "mixtral", torch.bfloat16, 24, {"num_local_experts": 4, "intermediate_size": 32}),
    Checkpoint(
        "smollm3",
        "smollm3",
        torch.bfloat16,
        48,
        {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "tie_word_embeddings": True, "pad_token_id": 0},
    ),
    # llama.cpp always omits RoPE in every fourth layer.
    Checkpoint(
        "smollm3-four-layers",
        "smollm3",
        torch.bfloat16,
        24,
        {"num_hidden_layers": 4, "intermediate_size": 28, "tie_word_embeddings": True, "pad_token_id": 0},
        gguf_conversions=[GgufConversion(converter_arguments=["--fuse-qkv"])],
    ),
]
