"""Muse Glimmer."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper

VISION_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
    "pos_emb_height": 2,
    "pos_emb_width": 2,
}


def center_final_norm(model: torch.nn.Module, _generator: torch.Generator) -> None:
    """The final norm is the only one without a unit offset."""
    model.get_parameter("model.language_model.norm.weight").add_(1.0)


CHECKPOINTS = [
    Checkpoint(
        "muse-glimmer",
        "muse_glimmer_text",
        torch.bfloat16,
        170,
        {
            # Counted from the last layer, the first and the last have full attention.
            "num_hidden_layers": 5,
            "hidden_size": 28,
            "intermediate_size": 35,
            "head_dim": 10,
            "vocab_size": 50,
            "sliding_window": 11,
            "max_position_embeddings": 256,
            "qk_scale_factor": 1.5,
            "output_multiplier": 0.8,
            "final_logit_softcapping": 3.0,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
        },
        identity_norm_weight=0.0,
        wrapper=Wrapper(
            "muse_glimmer", {"vision_config": VISION_CONFIG, "out_hidden_size": 32, "projector_hidden_size": 8}
        ),
        edit_model=center_final_norm,
        gguf_conversions=[GgufConversion()],
    ),
]
