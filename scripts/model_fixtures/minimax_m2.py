"""MiniMax M2."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion

CHECKPOINTS = [
    Checkpoint(
        "minimax-m2",
        "minimax_m2",
        torch.bfloat16,
        140,
        {
            "hidden_size": 40,
            "head_dim": 12,
            "rotary_dim": 6,
            "intermediate_size": 19,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "scoring_func": "sigmoid",
            "vocab_size": 50,
            "max_position_embeddings": 512,
        },
        gguf_conversions=[GgufConversion()],
    ),
]
