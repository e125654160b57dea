"""Phi-4-mini, with partial RoPE and LongRoPE, and Phi-3, with a sliding window."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion

PHI_CONFIG: dict[str, object] = {"intermediate_size": 43, "vocab_size": 50, "pad_token_id": 0}

CHECKPOINTS = [
    Checkpoint(
        "phi4-mini",
        "phi3",
        torch.bfloat16,
        150,
        PHI_CONFIG
        | {
            "hidden_size": 48,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "max_position_embeddings": 1024,
            # llama.cpp selects the factors by its context size, which it rounds up to a multiple of 256.
            "original_max_position_embeddings": 256,
            "sliding_window": 2048,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1000.0,
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.125, 1.25, 1.5, 1.75, 2.0],
                "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
            },
        },
        gguf_conversions=[GgufConversion()],
    ),
    # llama.cpp ignores this family's sliding window, so there is no GGUF file to compare.
    Checkpoint(
        "phi3-window", "phi3", torch.bfloat16, 140, PHI_CONFIG | {"sliding_window": 9, "max_position_embeddings": 256}
    ),
]
