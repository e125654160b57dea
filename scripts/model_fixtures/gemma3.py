"""Gemma 3."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper

VISION_CONFIG: dict[str, object] = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
    "vision_use_head": False,
}

CHECKPOINTS = [
    Checkpoint(
        "gemma3",
        "gemma3_text",
        torch.bfloat16,
        # Long enough for KV pages to leave the sliding window and be freed.
        200,
        {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "sliding_window": 8,
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "max_position_embeddings": 256,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 50000.0, "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
            "tie_word_embeddings": True,
        },
        identity_norm_weight=0.0,
    ),
    # GGUF has no keys for the order of the layer types or for query_pre_attn_scalar, so this has the usual ones.
    Checkpoint(
        "gemma3-multimodal",
        "gemma3_text",
        torch.bfloat16,
        80,
        {
            "num_hidden_layers": 6,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "intermediate_size": 28,
            "vocab_size": 40,
            "sliding_window": 8,
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 50000.0, "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
            "tie_word_embeddings": True,
        },
        identity_norm_weight=0.0,
        wrapper=Wrapper("gemma3", {"vision_config": VISION_CONFIG, "mm_tokens_per_image": 4}),
        # ggml looks GELU up in an F16 table.
        gguf_conversions=[GgufConversion(tolerance=5e-3)],
    ),
]
