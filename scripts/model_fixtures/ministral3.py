"""Ministral 3, in the multimodal wrapper of its published checkpoints."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper

VISION_CONFIG = {
    "model_type": "pixtral",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 4,
    "patch_size": 2,
    "image_size": 8,
}

CHECKPOINTS = [
    Checkpoint(
        "ministral3",
        "ministral3",
        torch.bfloat16,
        # The query scale takes four values.
        170,
        {
            "hidden_size": 36,
            "intermediate_size": 43,
            "head_dim": 12,
            "vocab_size": 50,
            "max_position_embeddings": 200,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 50,
                "beta_fast": 4.0,
                "beta_slow": 0.5,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.4,
            },
        },
        wrapper=Wrapper("mistral3", {"vision_config": VISION_CONFIG}),
        gguf_conversions=[GgufConversion()],
    ),
]
