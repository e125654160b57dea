"""Writes a random NVFP4/NF3 model with GLM-5.2's layer shapes and few layers, to benchmark expert offloading."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN_SIZE = 6144
VOCAB_SIZE = 154880
HEAD_COUNT = 64
EXPERT_COUNT = 256
MOE_INTERMEDIATE_SIZE = 2048
INTERMEDIATE_SIZE = 12288
Q_LORA_RANK = 2048
KV_LORA_RANK = 512
QK_NOPE_HEAD_DIM = 192
QK_ROPE_HEAD_DIM = 64
V_HEAD_DIM = 256
INDEX_HEAD_COUNT = 32
INDEX_HEAD_DIM = 128
# One expert in this many is NVFP4. The others are NF3.
NVFP4_EXPERT_INTERVAL = 4

Tensors = dict[str, torch.Tensor]


def make_random_bytes(row_count: int, column_count: int) -> torch.Tensor:
    return torch.empty(row_count, column_count // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)


def make_constant_fp8(row_count: int, column_count: int, value: float) -> torch.Tensor:
    return torch.full((row_count, column_count), value).to(torch.float8_e4m3fn)


def make_matrix(weight_format: str, name: str, row_count: int, column_count: int) -> Tensors:
    """Returns the tensors of a random matrix whose weights have a standard deviation near 0.01."""
    if weight_format == "bf16":
        return {f"{name}.weight": torch.empty(row_count, column_count, dtype=torch.bfloat16).uniform_(-0.02, 0.02)}
    if weight_format == "nf3":
        tensors = {
            "weight_packed": make_random_bytes(row_count, column_count * 3 // 8),
            "weight_scale": make_constant_fp8(row_count, column_count // 32, 2**-6),
        }
    elif weight_format == "nvfp4":
        tensors = {
            "weight": make_random_bytes(row_count, column_count // 2),
            "weight_scale": make_constant_fp8(row_count, column_count // 16, 1.0),
        }
        tensors["weight_scale_2"] = torch.tensor(0.003)
    else:
        # MXFP8. Clearing the top exponent bit keeps the magnitude of every code below 2.
        codes = (make_random_bytes(row_count, column_count) & 0xBF).view(torch.float8_e4m3fn)
        tensors = {"weight": codes, "weight_scale": torch.full((row_count, column_count // 32), 121, dtype=torch.uint8)}
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def make_gated_mlp(weight_format: str, name: str, intermediate_size: int) -> Tensors:
    gate = make_matrix(weight_format, f"{name}.gate_proj", intermediate_size, HIDDEN_SIZE)
    up = make_matrix(weight_format, f"{name}.up_proj", intermediate_size, HIDDEN_SIZE)
    return gate | up | make_matrix(weight_format, f"{name}.down_proj", HIDDEN_SIZE, intermediate_size)


def make_layer(layer_index: int) -> Tensors:
    """Returns the tensors of one layer. Layer 0 is dense and has the indexer; later layers are MoE and share it."""
    tensors = {f"{norm}_layernorm.weight": torch.ones(HIDDEN_SIZE) for norm in ("input", "post_attention")}
    tensors["self_attn.q_a_layernorm.weight"] = torch.ones(Q_LORA_RANK)
    tensors["self_attn.kv_a_layernorm.weight"] = torch.ones(KV_LORA_RANK)
    tensors |= make_matrix("mxfp8", "self_attn.q_a_proj", Q_LORA_RANK, HIDDEN_SIZE)
    tensors |= make_matrix(
        "mxfp8", "self_attn.q_b_proj", HEAD_COUNT * (QK_NOPE_HEAD_DIM + QK_ROPE_HEAD_DIM), Q_LORA_RANK
    )
    tensors |= make_matrix("mxfp8", "self_attn.kv_a_proj_with_mqa", KV_LORA_RANK + QK_ROPE_HEAD_DIM, HIDDEN_SIZE)
    tensors |= make_matrix("mxfp8", "self_attn.kv_b_proj", HEAD_COUNT * (QK_NOPE_HEAD_DIM + V_HEAD_DIM), KV_LORA_RANK)
    tensors |= make_matrix("mxfp8", "self_attn.o_proj", HIDDEN_SIZE, HEAD_COUNT * V_HEAD_DIM)
    if layer_index == 0:
        tensors |= make_matrix("bf16", "self_attn.indexer.wq_b", INDEX_HEAD_COUNT * INDEX_HEAD_DIM, Q_LORA_RANK)
        tensors |= make_matrix("bf16", "self_attn.indexer.wk", INDEX_HEAD_DIM, HIDDEN_SIZE)
        tensors |= make_matrix("bf16", "self_attn.indexer.weights_proj", INDEX_HEAD_COUNT, HIDDEN_SIZE)
        tensors["self_attn.indexer.k_norm.weight"] = torch.ones(INDEX_HEAD_DIM)
        tensors["self_attn.indexer.k_norm.bias"] = torch.zeros(INDEX_HEAD_DIM)
        tensors |= make_gated_mlp("mxfp8", "mlp", INTERMEDIATE_SIZE)
    else:
        tensors |= make_matrix("bf16", "mlp.gate", EXPERT_COUNT, HIDDEN_SIZE) | make_gated_mlp(
            "mxfp8", "mlp.shared_experts", MOE_INTERMEDIATE_SIZE
        )
        tensors["mlp.gate.e_score_correction_bias"] = torch.zeros(EXPERT_COUNT)
        for expert_index in range(EXPERT_COUNT):
            tensors |= make_gated_mlp(
                "nf3" if expert_index % NVFP4_EXPERT_INTERVAL else "nvfp4",
                f"mlp.experts.{expert_index}",
                MOE_INTERMEDIATE_SIZE,
            )
    return {f"model.layers.{layer_index}.{name}": tensor for name, tensor in tensors.items()}


def make_global_tensors() -> Tensors:
    # Large embeddings dominate the residual stream, so different tokens are routed to different experts.
    embeddings = torch.empty(VOCAB_SIZE, HIDDEN_SIZE, dtype=torch.bfloat16).uniform_(-4, 4)
    lm_head = make_matrix("bf16", "lm_head", VOCAB_SIZE, HIDDEN_SIZE)
    return lm_head | {"model.embed_tokens.weight": embeddings, "model.norm.weight": torch.ones(HIDDEN_SIZE)}


def make_config(layer_count: int) -> dict[str, object]:
    expert_bit_widths = [3 if expert_index % NVFP4_EXPERT_INTERVAL else 4 for expert_index in range(EXPERT_COUNT)]
    bit_map = {str(layer_index): expert_bit_widths for layer_index in range(1, layer_count)}
    return {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": layer_count,
        "hidden_size": HIDDEN_SIZE,
        "vocab_size": VOCAB_SIZE,
        "num_attention_heads": HEAD_COUNT,
        "q_lora_rank": Q_LORA_RANK,
        "kv_lora_rank": KV_LORA_RANK,
        "qk_nope_head_dim": QK_NOPE_HEAD_DIM,
        "qk_rope_head_dim": QK_ROPE_HEAD_DIM,
        "v_head_dim": V_HEAD_DIM,
        "rope_theta": 8e6,
        "index_n_heads": INDEX_HEAD_COUNT,
        "index_head_dim": INDEX_HEAD_DIM,
        "index_topk": 2048,
        "index_topk_pattern": "F" + "S" * (layer_count - 1),
        "first_k_dense_replace": 1,
        "intermediate_size": INTERMEDIATE_SIZE,
        "n_routed_experts": EXPERT_COUNT,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": MOE_INTERMEDIATE_SIZE,
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "hybrid_bit_map": bit_map},
    }


def save_shards(output_directory: Path, shards: Iterable[Tensors], config: dict[str, object]) -> None:
    weight_map: dict[str, str] = {}
    for shard_index, tensors in enumerate(shards):
        shard_name = f"model-{shard_index}.safetensors"
        save_file(tensors, output_directory / shard_name)
        weight_map |= dict.fromkeys(tensors, shard_name)
    (output_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (output_directory / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--layers", type=int, default=4, help="the number of layers; each MoE layer takes 4.5 GB")
    args = parser.parse_args()
    args.output_directory.mkdir()
    torch.manual_seed(0)
    shards = (make_layer(index) if index < args.layers else make_global_tensors() for index in range(args.layers + 1))
    save_shards(args.output_directory, shards, make_config(args.layers))


if __name__ == "__main__":
    main()
