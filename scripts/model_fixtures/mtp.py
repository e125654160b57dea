"""Checkpoints with a multi-token prediction (MTP) head, and the head's logits.

transformers does not load most of these heads. So each checkpoint is created with more decoder layers, which are then
renamed to the head's published names. The reference runs those layers between the norms and the projection that vLLM
defines for the family.
"""

import copy
import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fixture_tools.checkpoint import get_auto_class
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper
from fixture_tools.mamba2 import bypass_auto_config
from safetensors.torch import load_file, save_file

from model_fixtures import deepseek, nemotron_h, qwen3_5

EXPECTED_MTP_FILE = "expected_mtp.safetensors"
TOKEN_COUNT = 100
DRAFT_TOKEN_COUNT = 4
# With large embeddings, the next token depends mostly on the current one, and a head can predict it without training.
EMBEDDING_RMS = 2.0


@dataclass(frozen=True)
class HeadLayout:
    """The published names of a head. In each, `{index}` is the number of the model's own layers."""

    layer_prefixes: list[str]
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    # The config key that declares the head, if there is one.
    count_key: str | None


TRAILING_LAYER = HeadLayout(
    ["model.layers.{index}."],
    "model.layers.{index}.enorm",
    "model.layers.{index}.hnorm",
    "model.layers.{index}.eh_proj",
    "model.layers.{index}.shared_head.norm",
    "num_nextn_predict_layers",
)
QWEN_NAMES = (["mtp.layers.0."], "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
NEMOTRON = HeadLayout(
    ["mtp.layers.0.", "mtp.layers.1."],
    "mtp.layers.0.enorm",
    "mtp.layers.0.hnorm",
    "mtp.layers.0.eh_proj",
    "mtp.layers.1.final_layernorm",
    "num_nextn_predict_layers",
)


class MtpHead(torch.nn.Module):  # type: ignore[misc]
    """Random norms and a projection around the layers of `model` from `first_layer_index`."""

    def __init__(self, model: Any, first_layer_index: int, generator: torch.Generator) -> None:
        super().__init__()
        self.model = model
        self.decoder = model.get_decoder()
        self.first_layer = self.decoder.layers[first_layer_index]
        self.model_norm = getattr(self.decoder, "norm_f", None) or self.decoder.norm
        self.embedding_norm, self.hidden_norm, self.final_norm = (copy.deepcopy(self.model_norm) for _ in range(3))
        for norm in (self.embedding_norm, self.hidden_norm, self.final_norm):
            norm.weight += 0.05 * torch.randn(norm.weight.shape, generator=generator)

        # The projection mostly recovers the embedding.
        hidden_size = len(self.model_norm.weight)
        self.projection = torch.nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.projection.weight.normal_(0.0, 0.05, generator=generator)
        self.projection.weight[:, :hidden_size] += torch.diag(
            EMBEDDING_RMS / self.embedding_norm(torch.ones(hidden_size))
        )
        for module in (self.embedding_norm, self.hidden_norm, self.final_norm, self.projection):
            module.to(torch.bfloat16).float()

    def capture_input(self, module: torch.nn.Module, input_ids: torch.Tensor) -> torch.Tensor:
        """Runs all layers, and returns the input of `module`."""
        inputs = []
        with module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0])):
            self.decoder(input_ids=input_ids[None], use_cache=False)
        return torch.cat(inputs)

    def compute_model_states(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Returns the final hidden states of the model without the head's layers."""
        hidden_states: torch.Tensor = self.model_norm(self.capture_input(self.first_layer, input_ids))
        return hidden_states

    def forward(self, next_ids: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        """Returns the head's own hidden states."""
        embeddings = self.model.get_input_embeddings()(next_ids)
        inputs = self.projection(torch.cat([self.embedding_norm(embeddings), self.hidden_norm(hidden_states)], dim=-1))
        with self.first_layer.register_forward_pre_hook(lambda _, arguments: (inputs[None], *arguments[1:])):
            output: torch.Tensor = self.final_norm(self.capture_input(self.model_norm, next_ids))
        return output


def compute_reference(head: MtpHead, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    next_ids = input_ids[1:]
    hidden_states = head.compute_model_states(input_ids[:-1])
    logits = head.model.lm_head(head(next_ids, hidden_states))
    for _ in range(DRAFT_TOKEN_COUNT):
        last_state = head(next_ids, hidden_states)[-1:]
        next_ids = torch.cat([next_ids, head.model.lm_head(last_state).argmax(dim=-1)])
        hidden_states = torch.cat([hidden_states, last_state])
    return {"input_ids": input_ids, "logits": logits, "draft_ids": next_ids[-DRAFT_TOKEN_COUNT:]}


def write_head_tensors(path: Path, head: MtpHead, layout: HeadLayout, layer_count: int) -> None:
    """Renames the tensors of the layers from `layer_count`, and adds the head's other tensors."""
    tensors = {}
    for name, tensor in load_file(path).items():
        match = re.fullmatch(r".*\.layers\.(\d+)\.(.*)", name)
        is_head = match and int(match[1]) >= layer_count
        tensors[layout.layer_prefixes[int(match[1]) - layer_count] + match[2] if match and is_head else name] = tensor
    for field in ("embedding_norm", "hidden_norm", "projection", "final_norm"):
        tensors[f"{getattr(layout, field)}.weight"] = getattr(head, field).weight.to(torch.bfloat16)
    save_file({name.format(index=layer_count): tensor for name, tensor in tensors.items()}, path, {"format": "pt"})


def convert_last_layers_to_head(layout: HeadLayout, directory: Path) -> None:
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text())
    auto_class = get_auto_class("text_config" in config)
    model = auto_class.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    stored_layer_count = len(model.get_decoder().layers)
    layer_count = stored_layer_count - len(layout.layer_prefixes)

    generator = torch.Generator().manual_seed(1)
    head = MtpHead(model, layer_count, generator)
    input_ids = torch.randint(model.lm_head.out_features, (TOKEN_COUNT,), generator=generator)
    save_file(compute_reference(head, input_ids), directory / EXPECTED_MTP_FILE)
    write_head_tensors(directory / "model.safetensors", head, layout, layer_count)

    text_config = config.get("text_config", config)
    text_config["num_hidden_layers"] = layer_count
    for key in text_config.keys() & {"layer_types", "mlp_layer_types", "indexer_types", "layers_block_type"}:
        text_config[key] = text_config[key][:layer_count]
    if layout.count_key:
        text_config[layout.count_key] = 1
    config_path.write_text(json.dumps(config, indent=2) + "\n")


def scale_embeddings(model: Any, generator: torch.Generator) -> None:
    qwen3_5.spread_decay_rates(model, generator)
    model.get_input_embeddings().weight.normal_(0.0, EMBEDDING_RMS, generator=generator)
    for name, parameter in model.named_parameters():
        if name.endswith("norm_f.weight"):
            parameter.uniform_(0.6, 1.4, generator=generator)
        elif re.search(r"mixer\..*(out_proj|down_proj)", name):
            # Nemotron's blocks would otherwise outweigh the embedding.
            parameter.mul_(0.25)


def define_checkpoint(
    name: str, model_type: str, layout: HeadLayout, config: dict[str, object], **options: Any
) -> Checkpoint:
    options.setdefault("gguf_conversions", [GgufConversion()])
    edit_files = partial(convert_last_layers_to_head, layout)
    return Checkpoint(
        name, model_type, torch.bfloat16, 70, config, edit_model=scale_embeddings, edit_files=edit_files, **options
    )


# In the first config, the model ends with a recurrent layer.
QWEN_LAYER_TYPES = ["linear_attention", "full_attention", "linear_attention", "full_attention"]

CHECKPOINTS = [
    define_checkpoint(
        "qwen3-5-mtp",
        "qwen3_5_text",
        HeadLayout(*QWEN_NAMES, "mtp_num_hidden_layers"),
        qwen3_5.HYBRID_CONFIG
        | {"num_hidden_layers": 4, "layer_types": QWEN_LAYER_TYPES, "rope_parameters": qwen3_5.MROPE_PARAMETERS}
        # Chat tests use this checkpoint with the byte-level tokenizer.
        | {"intermediate_size": 44, "vocab_size": 256},
        identity_norm_weight=0.0,
        wrapper=Wrapper("qwen3_5", {"vision_config": qwen3_5.VISION_CONFIG}),
    ),
    define_checkpoint(
        "qwen3-next-mtp",
        "qwen3_next",
        HeadLayout(*QWEN_NAMES, None),
        qwen3_5.HYBRID_CONFIG
        | qwen3_5.MOE_CONFIG
        | {"layer_types": [*QWEN_LAYER_TYPES[:2], "full_attention"], "rope_parameters": qwen3_5.ROPE_PARAMETERS},
        identity_norm_weight=0.0,
    ),
    define_checkpoint(
        "nemotron-h-mtp",
        "nemotron_h",
        NEMOTRON,
        nemotron_h.CONFIG | nemotron_h.MOE_CONFIG | {"hybrid_override_pattern": "*ME*E"},
        omitted_keys=["num_hidden_layers"],
        gguf_conversions=[GgufConversion(edit_files=bypass_auto_config)],
    ),
    define_checkpoint(
        "deepseek-v3-mtp",
        "deepseek_v3",
        TRAILING_LAYER,
        deepseek.DEEPSEEK_CONFIG | {"num_hidden_layers": 3, "q_lora_rank": 20, "vocab_size": 40},
        # The converter omits this family's head.
        gguf_conversions=[],
    ),
    define_checkpoint(
        "glm-moe-dsa-mtp",
        "glm_moe_dsa",
        TRAILING_LAYER,
        deepseek.DEEPSEEK_CONFIG
        | deepseek.GLM_CONFIG
        | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
        # With fewer heads, ReLU makes several of the indexer's scores exactly zero, and the selection has ties.
        | {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 64},
    ),
]
