"""Writes a tiny random checkpoint, with the logits that transformers computes from it."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from fixture_tools.definition import BASE_CONFIG, EXPECTED_FILE, Checkpoint


def get_auto_class(is_multimodal: bool) -> Any:
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def build_config(checkpoint: Checkpoint) -> Any:
    values = {key: value for key, value in BASE_CONFIG.items() if key not in checkpoint.omitted_keys}
    config = AutoConfig.for_model(checkpoint.model_type, **values | checkpoint.config_overrides)
    if checkpoint.wrapper is None:
        return config
    return AutoConfig.for_model(checkpoint.wrapper.model_type, text_config=config, **checkpoint.wrapper.config)


def randomize_parameters(model: torch.nn.Module, identity_norm_weight: float, generator: torch.Generator) -> None:
    """Replaces the default initialization (small weights, unit norms, zero biases), which would mask most errors."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.uniform_(0.6, 1.4, generator=generator).add_(identity_norm_weight - 1.0)
        else:
            parameter.normal_(0.0, 0.15, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0.0, 0.1, generator=generator)


@torch.no_grad()
def write_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    config = build_config(checkpoint)
    auto_class = get_auto_class(checkpoint.wrapper is not None)
    model = auto_class.from_config(config)

    generator = torch.Generator().manual_seed(checkpoint.seed)
    randomize_parameters(model, checkpoint.identity_norm_weight, generator)
    if checkpoint.edit_model:
        checkpoint.edit_model(model, generator)
    model.to(checkpoint.dtype).save_pretrained(
        directory, max_shard_size=checkpoint.max_shard_size, save_original_format=checkpoint.save_original_format
    )
    if checkpoint.edit_files:
        checkpoint.edit_files(directory)

    # Reload the model, because the cast above also rounded the RoPE frequencies.
    reloaded_model = auto_class.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    input_ids = torch.randint(config.get_text_config().vocab_size, (checkpoint.token_count,), generator=generator)
    logits = reloaded_model(input_ids[None]).logits[0]
    save_file({"input_ids": input_ids, "logits": logits}, directory / EXPECTED_FILE)
