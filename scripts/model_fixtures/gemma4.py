"""Gemma 4: with a shared KV cache and per-layer embeddings, with experts, and the unified model."""

import json
from pathlib import Path

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper
from safetensors.torch import load_file, save_file

# Long enough for KV pages to leave the sliding window and be freed.
TOKEN_COUNT = 200
GLOBAL_HEAD_DIM = 24
GLOBAL_KV_HEAD_COUNT = 1
# ggml evaluates GELU through an F16 table.
GGUF_CONVERSIONS = [GgufConversion(tolerance=5e-3)]

TEXT_CONFIG: dict[str, object] = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size": 40,
    "intermediate_size": 36,
    "head_dim": 16,
    "global_head_dim": GLOBAL_HEAD_DIM,
    "sliding_window": 21,
    "max_position_embeddings": 256,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}
KEYS_AS_VALUES_CONFIG: dict[str, object] = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": GLOBAL_KV_HEAD_COUNT,
    "use_bidirectional_attention": "vision",
}
VISION_CONFIG = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
}


def randomize_scales(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Sets the scales that are buffers, or whose names do not show that they are norms."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "layernorm_1.weight", "layernorm_2.weight", "per_expert_scale")):
            tensor.uniform_(0.6, 1.4, generator=generator)
        elif name.endswith("router.scale"):
            tensor.uniform_(10.0, 20.0, generator=generator)
        elif name.endswith("q_norm.weight"):
            # Attention scores have no scale of their own.
            tensor.mul_(0.3)


def add_unused_kv_tensors(directory: Path) -> None:
    """Published checkpoints store key and value weights even for the layers that read another layer's KV cache."""
    path = directory / "model.safetensors"
    tensors = load_file(path)
    for name in ("k_proj", "v_proj", "k_norm"):
        pattern = f"model.language_model.layers.{{}}.self_attn.{name}.weight"
        tensors[pattern.format(3)] = tensors[pattern.format(0)].clone()
    save_file(tensors, path, metadata={"format": "pt"})


def restore_global_keys(directory: Path) -> None:
    """Published configs have keys for the full-attention layers, where transformers now writes `per_layer_config`."""
    path = directory / "config.json"
    config = json.loads(path.read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": GLOBAL_HEAD_DIM, "num_global_key_value_heads": GLOBAL_KV_HEAD_COUNT}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


CHECKPOINTS = [
    Checkpoint(
        "gemma4-shared-kv",
        "gemma4_text",
        torch.bfloat16,
        TOKEN_COUNT,
        TEXT_CONFIG
        | {
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 12,
            "vocab_size_per_layer_input": 64,
        },
        wrapper=Wrapper("gemma4", {"vision_config": VISION_CONFIG}),
        edit_model=randomize_scales,
        edit_files=add_unused_kv_tensors,
        gguf_conversions=GGUF_CONVERSIONS,
    ),
    Checkpoint(
        "gemma4-moe",
        "gemma4_text",
        torch.bfloat16,
        TOKEN_COUNT,
        TEXT_CONFIG
        | KEYS_AS_VALUES_CONFIG
        | {
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 3,
            "moe_intermediate_size": 20,
        },
        edit_model=randomize_scales,
        edit_files=restore_global_keys,
        gguf_conversions=GGUF_CONVERSIONS,
    ),
    Checkpoint(
        "gemma4-unified",
        "gemma4_unified_text",
        torch.bfloat16,
        TOKEN_COUNT,
        TEXT_CONFIG | KEYS_AS_VALUES_CONFIG | {"attention_bias": True},
        wrapper=Wrapper("gemma4_unified", {}),
        edit_model=randomize_scales,
    ),
]
