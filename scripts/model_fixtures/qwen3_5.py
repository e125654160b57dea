"""Qwen3.5, Qwen3.5-MoE and Qwen3-Next."""

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper

# llama.cpp requires the key and value heads of the gated delta rule to have the same size.
HYBRID_CONFIG: dict[str, object] = {
    "hidden_size": 36,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "vocab_size": 40,
    "max_position_embeddings": 512,
}
ROPE_PARAMETERS: dict[str, object] = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25}
MROPE_PARAMETERS = ROPE_PARAMETERS | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
MOE_CONFIG: dict[str, object] = {
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 20,
}
VISION_CONFIG: dict[str, object] = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": 36,
    "num_position_embeddings": 4,
}


def spread_decay_rates(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Gives some heads a memory of hundreds of tokens, so that an error in a chunk's state changes later logits."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5.0, 0.0, generator=generator)
        elif name.endswith("conv1d.weight"):
            parameter.normal_(0.0, 0.5, generator=generator)
        elif name.endswith("linear_attn.norm.weight"):
            # This norm has no unit offset.
            parameter.add_(1.0)


CHECKPOINTS = [
    Checkpoint(
        "qwen3-5",
        "qwen3_5_text",
        torch.bfloat16,
        200,
        HYBRID_CONFIG | {"intermediate_size": 44, "rope_parameters": MROPE_PARAMETERS, "tie_word_embeddings": True},
        identity_norm_weight=0.0,
        wrapper=Wrapper("qwen3_5", {"vision_config": VISION_CONFIG, "tie_word_embeddings": True}),
        edit_model=spread_decay_rates,
        gguf_conversions=[GgufConversion(converter_arguments=["--no-mtp"])],
    ),
    # Every matrix has whole NVFP4 blocks in GGUF, and so has each value head.
    Checkpoint(
        "qwen3-5-aligned",
        "qwen3_5_text",
        torch.bfloat16,
        24,
        HYBRID_CONFIG
        | {
            "hidden_size": 64,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "rope_parameters": MROPE_PARAMETERS,
        },
        identity_norm_weight=0.0,
        edit_model=spread_decay_rates,
    ),
    Checkpoint(
        "qwen3-5-moe",
        "qwen3_5_moe_text",
        torch.bfloat16,
        150,
        HYBRID_CONFIG | MOE_CONFIG | {"rope_parameters": MROPE_PARAMETERS},
        identity_norm_weight=0.0,
        wrapper=Wrapper("qwen3_5_moe", {"vision_config": VISION_CONFIG}),
        omitted_keys=["intermediate_size"],
        # The published checkpoints stack their experts.
        save_original_format=False,
        edit_model=spread_decay_rates,
        gguf_conversions=[GgufConversion(converter_arguments=["--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv"])],
    ),
    Checkpoint(
        "qwen3-next",
        "qwen3_next",
        torch.bfloat16,
        150,
        HYBRID_CONFIG | MOE_CONFIG | {"rope_parameters": ROPE_PARAMETERS},
        identity_norm_weight=0.0,
        edit_model=spread_decay_rates,
        gguf_conversions=[GgufConversion(converter_arguments=["--no-mtp"])],
    ),
]
