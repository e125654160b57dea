"""Granite MoE."""

import torch
from fixture_tools.definition import Checkpoint

CHECKPOINTS = [
    Checkpoint(
        "granite-moe",
        "granitemoe",
        torch.bfloat16,
        24,
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 3,
            "intermediate_size": 32,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.2,
            "logits_scaling": 0.7,
            "tie_word_embeddings": True,
        },
    ),
]
