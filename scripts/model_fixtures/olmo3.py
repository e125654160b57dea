"""OLMo 3."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion

CHECKPOINTS = [
    Checkpoint(
        "olmo3",
        "olmo3",
        torch.bfloat16,
        170,
        {
            "num_hidden_layers": 4,
            "hidden_size": 40,
            "intermediate_size": 43,
            "vocab_size": 50,
            "sliding_window": 11,
            "max_position_embeddings": 512,
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "yarn",
                    "rope_theta": 1000.0,
                    "factor": 4.0,
                    "original_max_position_embeddings": 128,
                },
                "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0},
            },
        },
        gguf_conversions=[GgufConversion()],
    ),
]
