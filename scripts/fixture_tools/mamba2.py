"""Helpers for fixtures with Mamba-2 layers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# The names that published configs use, and that llama.cpp's converter expects.
LEGACY_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def randomize_scan_parameters(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Gives heads memories of one to hundreds of tokens, and makes the state a large part of their outputs."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-5.0, 1.0, len(parameter)))
        elif name.endswith(("conv1d.weight", "dt_bias", ".D")):
            parameter.normal_(0.0, 0.5, generator=generator)


def edit_config(directory: Path, edit: Callable[[dict[str, Any]], object]) -> None:
    path = directory / "config.json"
    config = json.loads(path.read_text())
    edit(config)
    path.write_text(json.dumps(config, indent=2) + "\n")


def bypass_auto_config(directory: Path) -> None:
    """Makes llama.cpp's converter read the config as it is, as it does for a model that transformers does not know.

    Otherwise transformers renames the layer types and adds the keys of experts, and the converter misreads both.
    """
    edit_config(directory, lambda config: config.pop("model_type"))
