"""The types with which a module of model_fixtures defines its fixtures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

FIXTURES_DIRECTORY = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
EXPECTED_FILE = "expected.safetensors"

BASE_CONFIG: dict[str, object] = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 64,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model that has the checkpoint's config as its `text_config`."""

    model_type: str
    # The wrapper's other keys, which should include a tiny `vision_config`.
    config: dict[str, object]


@dataclass(frozen=True)
class GgufConversion:
    """One run of llama.cpp's converter."""

    # Distinguishes several conversions of one checkpoint.
    variant: str = ""
    converter_arguments: Sequence[str] = ()
    # The maximum difference from llama.cpp's logits. It is larger where ggml approximates, as its F16 GELU table does.
    tolerance: float = 2e-4
    # Edits the copy of the checkpoint directory that the converter reads.
    edit_files: Callable[[Path], None] | None = None


@dataclass(frozen=True)
class Checkpoint:
    name: str
    model_type: str
    dtype: torch.dtype
    token_count: int
    # The keys that replace or extend BASE_CONFIG.
    config_overrides: dict[str, object]
    max_shard_size: str = "1GB"
    # The stored RMSNorm weight that leaves a channel unscaled.
    identity_norm_weight: float = 1.0
    seed: int = 0
    wrapper: Wrapper | None = None
    # The keys of BASE_CONFIG that the family does not have.
    omitted_keys: Sequence[str] = ()
    # If false, tensors keep the names and the stacking that they have in memory.
    save_original_format: bool = True
    # Changes parameters after their random initialization.
    edit_model: Callable[[torch.nn.Module, torch.Generator], None] | None = None
    # Edits the saved directory before transformers reloads it to compute the logits.
    edit_files: Callable[[Path], None] | None = None
    gguf_conversions: Sequence[GgufConversion] = ()
