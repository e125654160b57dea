"""Nemotron 3: dense, with experts, and with latent experts."""

from pathlib import Path
from typing import Any

import torch
from fixture_tools.definition import Checkpoint, GgufConversion
from fixture_tools.mamba2 import bypass_auto_config, edit_config, randomize_scan_parameters

PATTERN_SYMBOLS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}

CONFIG: dict[str, object] = {
    "hidden_size": 36,
    "intermediate_size": 43,
    "head_dim": 12,
    "vocab_size": 56,
    "max_position_embeddings": 512,
    "layer_norm_epsilon": 1e-3,
    # llama.cpp's converter requires the product to be a multiple of 64.
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 64,
}
MOE_CONFIG: dict[str, object] = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 13,
    "moe_shared_expert_intermediate_size": 21,
    "routed_scaling_factor": 2.5,
}


def randomize_nemotron(model: torch.nn.Module, generator: torch.Generator) -> None:
    randomize_scan_parameters(model, generator)
    # The final norm's name does not mark it as a norm.
    model.get_parameter("model.norm_f.weight").uniform_(0.6, 1.4, generator=generator)


def write_published_config(directory: Path) -> None:
    """Replaces the list of layer types by a pattern. A dense model has no keys for experts."""

    def replace_keys(config: dict[str, Any]) -> None:
        pattern = "".join(PATTERN_SYMBOLS[name] for name in config.pop("layers_block_type"))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            for key in [*MOE_CONFIG, "n_group", "topk_group"]:
                del config[key]

    edit_config(directory, replace_keys)


def define_checkpoint(name: str, pattern: str, overrides: dict[str, object], has_pattern: bool = True) -> Checkpoint:
    return Checkpoint(
        name,
        "nemotron_h",
        torch.bfloat16,
        150,
        CONFIG | {"hybrid_override_pattern": pattern} | overrides,
        omitted_keys=["num_hidden_layers"],
        edit_model=randomize_nemotron,
        edit_files=write_published_config if has_pattern else None,
        gguf_conversions=[GgufConversion(edit_files=bypass_auto_config)],
    )


CHECKPOINTS = [
    define_checkpoint("nemotron-h", "M-*M-", {"mlp_bias": True}),
    define_checkpoint("nemotron-h-moe", "ME*EM", MOE_CONFIG),
    define_checkpoint("nemotron-h-latent", "ME*E", MOE_CONFIG | {"moe_latent_size": 22}, has_pattern=False),
]
