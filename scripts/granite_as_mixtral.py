"""Rewrites a Granite MoE model as a Mixtral model that computes the same logits, up to rounding.

Granite's stacked experts have no compressed-tensors layout. This is how its real expert weights, which stay unchanged,
are checked in transformers without a Mixtral of 47 billion parameters.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

COPIED_CONFIG_KEYS = [
    "bos_token_id",
    "eos_token_id",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_hidden_layers",
    "num_key_value_heads",
    "num_local_experts",
    "rope_theta",
    "vocab_size",
]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]


def convert_tensor(name: str, tensor: torch.Tensor, query_scale: float) -> dict[str, torch.Tensor]:
    """Returns the Mixtral tensors for the Granite tensor `name`."""
    prefix, _, suffix = name.partition("block_sparse_moe.")
    if not suffix:
        return {name: tensor * query_scale if name.endswith("q_proj.weight") else tensor}
    if suffix == "router.layer.weight":
        return {f"{prefix}block_sparse_moe.gate.weight": tensor}

    # `input_linear` holds each expert's gate projection (w1) above its up projection (w3).
    projection_names = ["w1", "w3"] if suffix == "input_linear.weight" else ["w2"]
    return {
        f"{prefix}block_sparse_moe.experts.{expert_index}.{projection_name}.weight": matrix.clone()
        for expert_index, expert in enumerate(tensor)
        for projection_name, matrix in zip(projection_names, expert.chunk(len(projection_names)), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the directory of a Granite MoE model with tied embeddings")
    parser.add_argument("output", type=Path, help="the directory to create")
    args = parser.parse_args()

    config = json.loads((args.model / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    query_scale = config["attention_multiplier"] * head_dim**0.5
    tensors: dict[str, torch.Tensor] = {}
    for path in sorted(args.model.glob("model*.safetensors")):
        for name, tensor in load_file(path).items():
            tensors |= convert_tensor(name, tensor, query_scale)

    # Mixtral has no residual multiplier, so the residual stream is divided by it. RMSNorm cancels that division.
    residual_multiplier = config["residual_multiplier"]
    embeddings = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = embeddings * (config["embedding_multiplier"] / residual_multiplier)
    tensors["lm_head.weight"] = embeddings / config["logits_scaling"]
    mixtral_config = {key: config[key] for key in COPIED_CONFIG_KEYS} | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "rms_norm_eps": config["rms_norm_eps"] / residual_multiplier**2,
        "tie_word_embeddings": False,
    }

    args.output.mkdir()
    save_file(tensors, args.output / "model.safetensors", metadata={"format": "pt"})
    (args.output / "config.json").write_text(json.dumps(mixtral_config, indent=2))
    for file_name in TOKENIZER_FILES:
        shutil.copyfile(args.model / file_name, args.output / file_name)


if __name__ == "__main__":
    main()
