"""gpt-oss, with float experts and with the published MXFP4 layout."""

import json
from pathlib import Path

import torch
from fixture_tools.definition import Checkpoint, GgufConversion
from safetensors.torch import load_file, save_file

MXFP4_BLOCK_SIZE = 32
# The E8M0 exponents of 1/32 and 1/16, which give the weights about the magnitude of the float ones.
MXFP4_EXPONENT_RANGE = (122, 124)

CONFIG: dict[str, object] = {
    "head_dim": 12,
    "vocab_size": 50,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 11,
    "max_position_embeddings": 512,
}
YARN_PARAMETERS: dict[str, object] = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}


def enlarge_sinks_and_biases(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Makes the sinks take much of the attention, and some gate and up values exceed the default limit of 7."""
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(1.0, 1.0, generator=generator)
        elif name.endswith("gate_up_proj_bias"):
            parameter[:, :4].normal_(0.0, 7.0, generator=generator)
        elif name.endswith("down_proj"):
            parameter.mul_(0.25)


def replace_experts_with_mxfp4(directory: Path) -> None:
    """Replaces each float expert tensor with random MXFP4 codes, which transformers then dequantizes."""
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(directory / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        expert_count, column_count, row_count = tensors.pop(name).shape
        shape = (expert_count, row_count, column_count // MXFP4_BLOCK_SIZE)
        codes = torch.randint(256, (*shape, MXFP4_BLOCK_SIZE // 2), generator=generator)
        exponents = torch.randint(*MXFP4_EXPONENT_RANGE, shape, generator=generator)
        tensors[f"{name}_blocks"] = codes.to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents - 2 * name.endswith("down_proj")).to(torch.uint8)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})

    config_path = directory / "config.json"
    float_modules = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = json.loads(config_path.read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": float_modules}
    config_path.write_text(json.dumps(config, indent=2) + "\n")


CHECKPOINTS = [
    # llama.cpp ignores `truncate` and the SwiGLU's constants, so this checkpoint has the values that it assumes.
    Checkpoint(
        "gpt-oss",
        "gpt_oss",
        torch.bfloat16,
        150,
        CONFIG | {"hidden_size": 40, "intermediate_size": 27, "rope_parameters": YARN_PARAMETERS},
        edit_model=enlarge_sinks_and_biases,
        gguf_conversions=[GgufConversion()],
    ),
    Checkpoint(
        "gpt-oss-mxfp4",
        "gpt_oss",
        torch.bfloat16,
        80,
        CONFIG
        | {
            "hidden_size": 96,
            "intermediate_size": 32,
            "swiglu_alpha": 1.3,
            "swiglu_limit": 1.5,
            "rope_parameters": YARN_PARAMETERS | {"truncate": False},
        },
        edit_files=replace_experts_with_mxfp4,
    ),
]
