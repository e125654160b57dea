"""The GGUF metadata and tensor shapes of published models, for benchmarks on random weights."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from random_gguf import MetadataValue, ModelShape, RandomTensor

CONTEXT_LENGTH = 131_072
CONV_WIDTH = 4
STATE_SIZE = 128


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    width: int


class ShapeBuilder:
    """Adds tensors to `model`. Their names get `prefix`, which selects the layer."""

    def __init__(self, architecture: str, metadata: dict[str, MetadataValue], matrix_type: TensorType) -> None:
        common = {"context_length": CONTEXT_LENGTH, "attention.layer_norm_rms_epsilon": 1e-6}
        self.model = ModelShape(architecture, common | metadata)
        self.matrix_type = matrix_type
        self.prefix = ""

    def add_random(self, name: str, *shape: int, tensor_type: TensorType = TensorType.F32) -> None:
        self.model.tensors[self.prefix + name] = RandomTensor(shape, tensor_type)

    def add_constant(self, name: str, value: float, *shape: int) -> None:
        self.model.tensors[self.prefix + name] = np.full(shape, value, np.float32)

    def add_matrix(self, name: str, *shape: int) -> None:
        self.add_random(f"{name}.weight", *shape, tensor_type=self.matrix_type)

    def add_norms(self, size: int, *names: str) -> None:
        for name in names:
            self.add_constant(f"{name}.weight", 1, size)

    def add_embeddings(self, vocab_size: int, hidden_size: int, tensor_type: TensorType, *, is_tied: bool) -> None:
        self.model.metadata |= {"vocab_size": vocab_size, "embedding_length": hidden_size}
        for name in ["token_embd"] if is_tied else ["token_embd", "output"]:
            self.add_random(f"{name}.weight", vocab_size, hidden_size, tensor_type=tensor_type)
        self.add_norms(hidden_size, "output_norm")

    def add_attention(self, hidden_size: int, heads: Heads, *, has_output_gate: bool = False) -> None:
        self.add_matrix("attn_q", heads.count * heads.width * (2 if has_output_gate else 1), hidden_size)
        self.add_matrix("attn_k", heads.kv_count * heads.width, hidden_size)
        self.add_matrix("attn_v", heads.kv_count * heads.width, hidden_size)
        self.add_matrix("attn_output", hidden_size, heads.count * heads.width)

    def add_mlp(self, hidden_size: int, width: int, suffix: str = "") -> None:
        self.add_matrix(f"ffn_gate{suffix}", width, hidden_size)
        self.add_matrix(f"ffn_up{suffix}", width, hidden_size)
        self.add_matrix(f"ffn_down{suffix}", hidden_size, width)

    def add_experts(self, hidden_size: int, width: int, expert_count: int, tensor_type: TensorType) -> None:
        self.add_random("ffn_gate_inp.weight", expert_count, hidden_size)
        self.add_random("ffn_gate_exps.weight", expert_count, width, hidden_size, tensor_type=tensor_type)
        self.add_random("ffn_up_exps.weight", expert_count, width, hidden_size, tensor_type=tensor_type)
        self.add_random("ffn_down_exps.weight", expert_count, hidden_size, width, tensor_type=tensor_type)


def describe_heads(heads: Heads) -> dict[str, MetadataValue]:
    return {
        "attention.head_count": heads.count,
        "attention.head_count_kv": heads.kv_count,
        "attention.key_length": heads.width,
        "attention.value_length": heads.width,
    }


def describe_recurrence(head_count: int, head_width: int, group_count: int) -> dict[str, MetadataValue]:
    return {
        "ssm.conv_kernel": CONV_WIDTH,
        "ssm.state_size": STATE_SIZE,
        "ssm.group_count": group_count,
        "ssm.time_step_rank": head_count,
        "ssm.inner_size": head_count * head_width,
    }


def build_qwen35(matrix_type: TensorType, *, is_moe: bool) -> ModelShape:
    """Qwen3.5-2B, or 8 of the 40 layers of Qwen3.6-35B-A3B."""
    hidden_size = 2048
    layer_count = 8 if is_moe else 24
    attention_interval = 4
    heads = Heads(count=16 if is_moe else 8, kv_count=2, width=256)
    key_head_count = 16
    value_head_count = 32 if is_moe else 16
    value_size = value_head_count * STATE_SIZE
    conv_size = 2 * key_head_count * STATE_SIZE + value_size
    mlp_width = 512 if is_moe else 6144
    expert_count = 256

    metadata = describe_heads(heads) | describe_recurrence(value_head_count, STATE_SIZE, key_head_count)
    metadata |= {
        "block_count": layer_count,
        "full_attention_interval": attention_interval,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
    }
    if is_moe:
        metadata |= {
            "expert_count": expert_count,
            "expert_used_count": 8,
            "expert_feed_forward_length": mlp_width,
            "expert_shared_feed_forward_length": mlp_width,
        }
    else:
        metadata["feed_forward_length"] = mlp_width

    builder = ShapeBuilder("qwen35moe" if is_moe else "qwen35", metadata, matrix_type)
    builder.add_embeddings(248_320, hidden_size, TensorType.Q6_K, is_tied=not is_moe)
    for layer_index in range(layer_count):
        builder.prefix = f"blk.{layer_index}."
        builder.add_norms(hidden_size, "attn_norm", "post_attention_norm")
        if (layer_index + 1) % attention_interval == 0:
            builder.add_attention(hidden_size, heads, has_output_gate=True)
            builder.add_norms(heads.width, "attn_q_norm", "attn_k_norm")
        else:
            builder.add_matrix("attn_qkv", conv_size, hidden_size)
            builder.add_matrix("attn_gate", value_size, hidden_size)
            builder.add_matrix("ssm_alpha", value_head_count, hidden_size)
            builder.add_matrix("ssm_beta", value_head_count, hidden_size)
            builder.add_matrix("ssm_out", hidden_size, value_size)
            builder.add_random("ssm_conv1d.weight", conv_size, CONV_WIDTH)
            builder.add_random("ssm_dt.bias", value_head_count)
            builder.add_constant("ssm_a", -0.1, value_head_count)
            builder.add_norms(STATE_SIZE, "ssm_norm")

        builder.add_mlp(hidden_size, mlp_width, "_shexp" if is_moe else "")
        if is_moe:
            builder.add_random("ffn_gate_inp_shexp.weight", hidden_size)
            builder.add_experts(hidden_size, mlp_width, expert_count, matrix_type)
    return builder.model


def build_granite4_hybrid_1b(matrix_type: TensorType) -> ModelShape:
    hidden_size = 1536
    is_attention = [layer_index % 10 == 5 for layer_index in range(40)]
    heads = Heads(count=12, kv_count=4, width=128)
    mamba_head_count = 48
    mamba_head_width = 64
    inner_size = mamba_head_count * mamba_head_width
    conv_size = inner_size + 2 * STATE_SIZE
    mlp_width = 4096

    metadata = describe_heads(heads) | describe_recurrence(mamba_head_count, mamba_head_width, group_count=1)
    metadata |= {
        "block_count": len(is_attention),
        "attention.head_count_kv": [heads.kv_count if has_kv else 0 for has_kv in is_attention],
        "attention.scale": 1 / heads.width,
        "feed_forward_length": mlp_width,
        "expert_shared_feed_forward_length": mlp_width,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 6.0,
        "rope.scaling.finetuned": False,
    }
    builder = ShapeBuilder("granitehybrid", metadata, matrix_type)
    builder.add_embeddings(100_352, hidden_size, TensorType.Q6_K, is_tied=True)
    for layer_index, has_kv in enumerate(is_attention):
        builder.prefix = f"blk.{layer_index}."
        builder.add_norms(hidden_size, "attn_norm", "ffn_norm")
        builder.add_mlp(hidden_size, mlp_width)
        if has_kv:
            builder.add_attention(hidden_size, heads)
            continue
        builder.add_matrix("ssm_in", inner_size + conv_size + mamba_head_count, hidden_size)
        builder.add_matrix("ssm_out", hidden_size, inner_size)
        builder.add_random("ssm_conv1d.weight", conv_size, CONV_WIDTH)
        builder.add_random("ssm_conv1d.bias", conv_size)
        builder.add_random("ssm_dt.bias", mamba_head_count)
        builder.add_constant("ssm_a", -0.1, mamba_head_count, 1)
        builder.add_constant("ssm_d", 1, mamba_head_count, 1)
        builder.add_constant("ssm_norm.weight", 1, 1, inner_size)
    return builder.model


def build_gpt_oss_20b() -> ModelShape:
    """6 of the 24 layers, in the published types: MXFP4 for the experts, and Q8_0 for the other matrices."""
    hidden_size = 2880
    layer_count = 6
    heads = Heads(count=64, kv_count=8, width=64)
    expert_count = 32

    metadata = describe_heads(heads)
    metadata |= {
        "block_count": layer_count,
        "attention.sliding_window": 128,
        "feed_forward_length": hidden_size,
        "expert_feed_forward_length": hidden_size,
        "expert_count": expert_count,
        "expert_used_count": 4,
        "rope.freq_base": 150_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    builder = ShapeBuilder("gpt-oss", metadata, TensorType.Q8_0)
    builder.add_embeddings(201_088, hidden_size, TensorType.Q8_0, is_tied=False)
    for layer_index in range(layer_count):
        builder.prefix = f"blk.{layer_index}."
        builder.add_norms(hidden_size, "attn_norm", "post_attention_norm")
        builder.add_attention(hidden_size, heads)
        builder.add_random("attn_sinks.weight", heads.count)
        builder.add_random("attn_q.bias", heads.count * heads.width)
        builder.add_random("attn_k.bias", heads.kv_count * heads.width)
        builder.add_random("attn_v.bias", heads.kv_count * heads.width)
        builder.add_random("attn_output.bias", hidden_size)

        builder.add_experts(hidden_size, hidden_size, expert_count, TensorType.MXFP4)
        builder.add_random("ffn_gate_inp.bias", expert_count)
        for projection in ["gate", "up", "down"]:
            builder.add_random(f"ffn_{projection}_exps.bias", expert_count, hidden_size)
    return builder.model


def build_gemma4_e2b(matrix_type: TensorType) -> ModelShape:
    hidden_size = 1536
    vocab_size = 262_144
    layer_count = 35
    shared_kv_layer_count = 20
    is_sliding = [layer_index % 5 != 4 for layer_index in range(layer_count)]
    mlp_widths = [6144] * (layer_count - shared_kv_layer_count) + [12_288] * shared_kv_layer_count
    sliding_heads = Heads(count=8, kv_count=1, width=256)
    global_heads = Heads(count=8, kv_count=1, width=512)
    per_layer_width = 256

    metadata = describe_heads(global_heads)
    metadata |= {
        "block_count": layer_count,
        "feed_forward_length": mlp_widths,
        "embedding_length_per_layer_input": per_layer_width,
        "final_logit_softcapping": 30.0,
        "attention.key_length_swa": sliding_heads.width,
        "attention.value_length_swa": sliding_heads.width,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": shared_kv_layer_count,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": global_heads.width,
        "rope.dimension_count_swa": sliding_heads.width,
    }
    builder = ShapeBuilder("gemma4", metadata, matrix_type)
    builder.add_embeddings(vocab_size, hidden_size, TensorType.Q6_K, is_tied=True)
    builder.add_matrix("per_layer_token_embd", vocab_size, layer_count * per_layer_width)
    builder.add_matrix("per_layer_model_proj", layer_count * per_layer_width, hidden_size)
    builder.add_norms(per_layer_width, "per_layer_proj_norm")
    # Proportional RoPE rotates the first quarter of the pairs. A huge divisor disables each of the others.
    pair_count = global_heads.width // 2
    divisors = np.where(np.arange(pair_count) < pair_count // 4, 1, 1e30)
    builder.model.tensors["rope_freqs.weight"] = divisors.astype(np.float32)

    for layer_index in range(layer_count):
        builder.prefix = f"blk.{layer_index}."
        heads = sliding_heads if is_sliding[layer_index] else global_heads
        builder.add_norms(hidden_size, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
        builder.add_attention(hidden_size, heads)
        # The attention scale is 1, so these weights keep the scores near unit variance.
        builder.add_constant("attn_q_norm.weight", heads.width**-0.5, heads.width)
        builder.add_norms(heads.width, "attn_k_norm")
        builder.add_mlp(hidden_size, mlp_widths[layer_index])
        builder.add_matrix("inp_gate", per_layer_width, hidden_size)
        builder.add_matrix("proj", hidden_size, per_layer_width)
        builder.add_constant("layer_output_scale.weight", 0.5, 1)
    return builder.model
