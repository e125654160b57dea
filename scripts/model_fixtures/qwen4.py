"""Qwen4: hyper-connections and block-sparse attention, with and without experts and hashed n-gram embeddings."""

import json
from pathlib import Path

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper

# More than twice the indexer's budget.
TOKEN_COUNT = 150

TEXT_CONFIG: dict[str, object] = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "hidden_size": 24,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "hc_count": 3,
    "hc_lowrank": 10,
    # With this many heads, no two blocks tie at a score of zero.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
MOE_CONFIG: dict[str, object] = {
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 30,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 3,
}
VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 24,
    "num_position_embeddings": 4,
}


def enlarge_weights(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Makes the gates, the embeddings and the logits large enough for an error in any of them to show."""
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.norm.weight"):
            parameter.uniform_(0.6, 1.4, generator=generator)
        elif any(module in name for module in ("input_mix_weight", "block_inject_weight", "embed", "mlp.gate.")):
            parameter.mul_(3.0)


def restore_layer_types(directory: Path) -> None:
    """Published configs have `full_attention` where transformers writes `indexed_attention`."""
    path = directory / "config.json"
    path.write_text(path.read_text().replace(json.dumps("indexed_attention"), json.dumps("full_attention")))


def hide_model_type(directory: Path) -> None:
    """Makes llama.cpp's converter read the config itself, as it does if transformers does not know the model.

    transformers renames `full_attention`, and the converter then writes a model without sparse attention.
    """
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "unknown"}))


CHECKPOINTS = [
    Checkpoint(
        "qwen4",
        "qwen4_text",
        torch.bfloat16,
        TOKEN_COUNT,
        TEXT_CONFIG | {"intermediate_size": 44},
        identity_norm_weight=0.0,
        wrapper=Wrapper("qwen4", {"vision_config": VISION_CONFIG}),
        edit_model=enlarge_weights,
    ),
    Checkpoint(
        "qwen4-moe",
        "qwen4_moe_text",
        torch.bfloat16,
        TOKEN_COUNT,
        TEXT_CONFIG
        | MOE_CONFIG
        | {"ple_layer_ids": [1, 3], "ngram_size": 4, "ple_embed_dim": 30, "ple_conv_kernel_size": 3, "seed": 7},
        identity_norm_weight=0.0,
        omitted_keys=["intermediate_size"],
        edit_model=enlarge_weights,
    ),
    Checkpoint(
        "qwen4-exp",
        "qwen4_exp_text",
        torch.bfloat16,
        TOKEN_COUNT,
        TEXT_CONFIG
        | MOE_CONFIG
        | {
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "full_attention_interval": 3,
            "ple_layer_ids": [2],
            "output_gate_type": "sigmoid",
        },
        identity_norm_weight=0.0,
        wrapper=Wrapper("qwen4_exp", {"vision_config": VISION_CONFIG}),
        omitted_keys=["intermediate_size"],
        edit_model=enlarge_weights,
        edit_files=restore_layer_types,
        gguf_conversions=[GgufConversion(converter_arguments=["--no-mtp"], edit_files=hide_model_type)],
    ),
]
