"""DeepSeek-V3, and the families that share its attention."""

import json
from pathlib import Path

import torch
from fixture_tools.definition import Checkpoint, GgufConversion, Wrapper
from safetensors.torch import load_file, save_file

DEEPSEEK_CONFIG: dict[str, object] = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
GLM_CONFIG: dict[str, object] = {
    "q_lora_rank": 20,
    "n_routed_experts": 5,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.2,
    "scoring_func": "sigmoid",
    "vocab_size": 40,
}
YARN_PARAMETERS: dict[str, object] = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
KIMI_VISION_CONFIG: dict[str, object] = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "patch_size": 2,
    "pos_emb_height": 2,
    "pos_emb_width": 2,
}


def use_published_kimi_names(directory: Path) -> None:
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text())
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["text_config"] |= {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
    config_path.write_text(json.dumps(config, indent=2) + "\n")

    # When it saves, transformers gives the decoder's layers the name of the vision encoder's.
    weights_path = directory / "model.safetensors"
    tensors = load_file(weights_path).items()
    renamed = {
        name.replace("language_model.model.blocks.", "language_model.model.layers."): data for name, data in tensors
    }
    save_file(renamed, weights_path, {"format": "pt"})


CHECKPOINTS = [
    Checkpoint(
        "deepseek-v3-yarn-long",
        "deepseek_v3",
        torch.bfloat16,
        300,
        DEEPSEEK_CONFIG
        | {
            "q_lora_rank": 20,
            "n_shared_experts": 2,
            "vocab_size": 32,
            "max_position_embeddings": 512,
            "rope_parameters": YARN_PARAMETERS,
        },
    ),
    Checkpoint(
        "deepseek-v3-plain-queries",
        "deepseek_v3",
        torch.bfloat16,
        24,
        DEEPSEEK_CONFIG | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    Checkpoint(
        "kimi-k2-5",
        "deepseek_v3",
        torch.bfloat16,
        150,
        DEEPSEEK_CONFIG
        | {
            "q_lora_rank": 20,
            "scoring_func": "sigmoid",
            "routed_scaling_factor": 1.3,
            "vocab_size": 40,
            "max_position_embeddings": 512,
            "rope_parameters": YARN_PARAMETERS,
        },
        wrapper=Wrapper(
            "kimi_k25", {"vision_config": KIMI_VISION_CONFIG, "projection_hidden_size": 8, "tie_word_embeddings": False}
        ),
        edit_files=use_published_kimi_names,
        gguf_conversions=[GgufConversion()],
    ),
    Checkpoint(
        "glm4-moe-lite",
        "glm4_moe_lite",
        torch.bfloat16,
        80,
        DEEPSEEK_CONFIG | GLM_CONFIG,
        gguf_conversions=[GgufConversion()],
    ),
    Checkpoint(
        "glm-moe-dsa-odd",
        "glm_moe_dsa",
        torch.bfloat16,
        80,
        DEEPSEEK_CONFIG
        | GLM_CONFIG
        | {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 64, "indexer_types": ["full", "shared"]},
        gguf_conversions=[GgufConversion()],
    ),
]
