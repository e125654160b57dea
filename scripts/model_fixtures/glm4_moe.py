"""GLM-4.5 to GLM-4.7."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion

CHECKPOINTS = [
    Checkpoint(
        "glm4-moe",
        "glm4_moe",
        torch.bfloat16,
        140,
        {
            "num_hidden_layers": 3,
            "hidden_size": 40,
            "head_dim": 12,
            "intermediate_size": 43,
            "moe_intermediate_size": 19,
            "n_routed_experts": 5,
            "num_experts_per_tok": 2,
            "routed_scaling_factor": 1.3,
            "attention_bias": True,
            "use_qk_norm": True,
            "num_mtp_layers": 0,
            "vocab_size": 50,
            "max_position_embeddings": 512,
        },
        gguf_conversions=[GgufConversion()],
    ),
]
