"""LFM2, dense and MoE, and LFM3."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper

CONFIG: dict[str, object] = {
    "num_hidden_layers": 3,
    "hidden_size": 40,
    "intermediate_size": 43,
    "vocab_size": 50,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "norm_eps": 1e-3,
    "layer_types": ["conv", "full_attention", "conv"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
}
LFM3_CONFIG = CONFIG | {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "sliding_attention"],
    "head_dim": 12,
    "sliding_window": 11,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
VISION_CONFIG = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def randomize_convolutions(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Makes the convolutions as strong as the other sublayers, and gives the experts a selection bias."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("conv.conv.weight"):
            tensor.normal_(0.0, 0.5, generator=generator)
        elif name.endswith("expert_bias"):
            tensor.normal_(0.0, 0.1, generator=generator)


def define_checkpoint(
    name: str, model_type: str, config: dict[str, object], wrapper: Wrapper | None = None
) -> Checkpoint:
    """The wrapped checkpoints have the options that llama.cpp does not implement, so they are not converted."""
    return Checkpoint(
        name,
        model_type,
        torch.bfloat16,
        150,
        config,
        wrapper=wrapper,
        edit_model=randomize_convolutions,
        gguf_conversions=[] if wrapper else [GgufConversion()],
    )


CHECKPOINTS = [
    define_checkpoint(
        "lfm2",
        "lfm2",
        CONFIG | {"block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3, "tie_word_embeddings": True},
    ),
    define_checkpoint(
        "lfm2-moe",
        "lfm2_moe",
        CONFIG
        | {
            "tie_word_embeddings": True,
            "num_dense_layers": 1,
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 13,
        },
    ),
    define_checkpoint(
        "lfm2-vl",
        "lfm2",
        CONFIG | {"conv_bias": True, "conv_L_cache": 2, "block_auto_adjust_ff_dim": False},
        Wrapper(
            "lfm2_vl",
            {"vision_config": VISION_CONFIG | {"patch_size": 2, "num_patches": 4}, "projector_hidden_size": 8},
        ),
    ),
    define_checkpoint("lfm3", "lfm3", LFM3_CONFIG),
    define_checkpoint(
        "lfm3-vl",
        "lfm3",
        LFM3_CONFIG | {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True},
        Wrapper(
            "lfm3_vl",
            {"vision_config": VISION_CONFIG | {"patch_size": 2, "num_key_value_heads": 2}, "projector_hidden_size": 8},
        ),
    ),
]
