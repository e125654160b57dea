"""Granite 4: dense and MoE hybrids, and the variant that has only attention."""

from pathlib import Path
from typing import Any

import torch
from fixture_tools.definition import Checkpoint, GgufConversion
from fixture_tools.mamba2 import LEGACY_LAYER_TYPES, bypass_auto_config, edit_config, randomize_scan_parameters

# llama.cpp requires the default expansion of 2.
CONFIG: dict[str, object] = {
    "num_hidden_layers": 3,
    "hidden_size": 40,
    "intermediate_size": 43,
    "shared_intermediate_size": 43,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "vocab_size": 56,
    "max_position_embeddings": 512,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_d_state": 18,
    "mamba_chunk_size": 64,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}


def write_legacy_layer_types(directory: Path) -> None:
    def rename_layer_types(config: dict[str, Any]) -> None:
        config["layer_types"] = [LEGACY_LAYER_TYPES.get(name, name) for name in config["layer_types"]]

    edit_config(directory, rename_layer_types)


def define_checkpoint(name: str, overrides: dict[str, object], has_gguf: bool = True) -> Checkpoint:
    return Checkpoint(
        name,
        "granitemoehybrid",
        torch.bfloat16,
        150,
        CONFIG | overrides,
        edit_model=randomize_scan_parameters,
        edit_files=write_legacy_layer_types,
        gguf_conversions=[GgufConversion(edit_files=bypass_auto_config)] if has_gguf else [],
    )


CHECKPOINTS = [
    define_checkpoint("granite4-hybrid", {"tie_word_embeddings": True}),
    define_checkpoint(
        "granite4-hybrid-moe",
        {"intermediate_size": 11, "num_local_experts": 5, "num_experts_per_tok": 2, "mamba_n_groups": 2},
    ),
    define_checkpoint(
        "granite4-attention",
        {"num_hidden_layers": 1, "layer_types": ["attention"], "position_embedding_type": "rope"},
    ),
    # No attention, and the options that GGUF cannot express.
    define_checkpoint(
        "granite4-mamba",
        {
            "num_hidden_layers": 2,
            "layer_types": ["mamba", "mamba"],
            # transformers cannot cache a model without attention.
            "use_cache": False,
            "mamba_expand": 1,
            "mamba_d_conv": 3,
            "mamba_conv_bias": False,
            "mamba_proj_bias": True,
            "time_step_limit": (0.4, 0.9),
        },
        has_gguf=False,
    ),
]
