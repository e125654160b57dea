"""Qwen2, Qwen3 and Qwen3-MoE."""

import torch
from fixture_tools.definition import Checkpoint

CHECKPOINTS = [
    Checkpoint(
        "qwen2-yarn",
        "qwen2",
        torch.bfloat16,
        48,
        {
            # With these sizes, both ends of YaRN's ramp fall inside a head, so the default betas matter.
            "hidden_size": 64,
            "max_position_embeddings": 2048,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 512,
            },
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 6,
            "max_window_layers": 1,
        },
    ),
    Checkpoint(
        "qwen3-yarn-long",
        "qwen3",
        torch.bfloat16,
        600,
        {
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 80,
            "intermediate_size": 32,
            "vocab_size": 32,
            "attention_bias": True,
            "max_position_embeddings": 1024,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
                "beta_fast": 16.0,
                "beta_slow": 2.0,
                "mscale": 1.5,
                "mscale_all_dim": 0.5,
                "truncate": False,
            },
            "use_sliding_window": True,
            "sliding_window": 100,
            "max_window_layers": 1,
        },
    ),
    Checkpoint(
        "qwen3-moe-alternating",
        "qwen3_moe",
        torch.bfloat16,
        24,
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "decoder_sparse_step": 2},
    ),
]
