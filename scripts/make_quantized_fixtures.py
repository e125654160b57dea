"""Writes the fixtures of third-party quantization formats and adapters, with their producers' own packages.

A fixture that already exists is not regenerated. Each has the logits that transformers or llama.cpp computes in F32
from the weights as their producer dequantizes them.
"""

import argparse
import importlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fixture_tools.checkpoint import build_config, randomize_parameters
from fixture_tools.definition import EXPECTED_FILE, FIXTURES_DIRECTORY, Checkpoint
from fixture_tools.llama import LlamaCpp
from model_fixtures import qwen3_5
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

TOKEN_COUNT = 24
LLAMA = Checkpoint(
    "llama", "llama", torch.float32, TOKEN_COUNT, {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1}
)
BONSAI = Checkpoint(
    "bonsai",
    "qwen3_5_text",
    torch.float32,
    TOKEN_COUNT,
    qwen3_5.HYBRID_CONFIG
    | {"hidden_size": 64, "intermediate_size": 96, "rope_parameters": qwen3_5.MROPE_PARAMETERS}
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    identity_norm_weight=0.0,
)
HADAMARD_SIZE = 32
# Q8_0 and BF16 represent ternary multiples of this value exactly.
TERNARY_SCALE = 127 / 1024
# The modules that Bonsai 2 leaves without a Hadamard transform.
UNFOLDED_MODULES = ("in_proj_a", "in_proj_b")


def build_model(checkpoint: Checkpoint) -> Any:
    """Returns a model whose random F32 parameters are exact in BF16."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(build_config(checkpoint), attn_implementation="eager")
    randomize_parameters(model, checkpoint.identity_norm_weight, torch.Generator().manual_seed(0))
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def iter_layer_linears(model: Any) -> Iterator[tuple[str, Any]]:
    modules = model.named_modules()
    return ((name, module) for name, module in modules if isinstance(module, torch.nn.Linear) and name != "lm_head")


def generate_token_ids(model: Any) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (TOKEN_COUNT,), generator=torch.Generator().manual_seed(0))


def write_expected(model: Any, directory: Path) -> None:
    input_ids = generate_token_ids(model)
    save_file({"input_ids": input_ids, "logits": model(input_ids[None]).logits[0]}, directory / EXPECTED_FILE)


def save_checkpoint(model: Any, packed: dict[str, dict[str, Any]], settings: dict[str, Any], directory: Path) -> None:
    """Saves `model`, with the tensors in `packed` in place of the weight of each module that it names."""
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    for module_name, module_tensors in packed.items():
        del tensors[f"{module_name}.weight"]
        tensors |= {f"{module_name}.{suffix}": tensor.contiguous() for suffix, tensor in module_tensors.items()}
    save_file(tensors, directory / "model.safetensors")
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    config |= {"quantization_config": settings} if settings else {}
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_gptqmodel_fixture(directory: Path, **settings: Any) -> None:
    """Packs random codes with GPTQModel's GPTQ or AWQ layer."""
    gptqmodel = importlib.import_module("gptqmodel")
    config = gptqmodel.QuantizeConfig(**settings)
    is_awq = config.format == "gemm"
    layer_module = importlib.import_module(f"gptqmodel.nn_modules.qlinear.{'torch_awq' if is_awq else 'torch'}")
    layer_class = layer_module.AwqTorchLinear if is_awq else layer_module.TorchLinear
    convert_to_v1 = importlib.import_module("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module

    model = build_model(LLAMA)
    code_count = 2**config.bits
    packed = {}
    for name, linear in iter_layer_linears(model):
        row_count, column_count = linear.weight.shape
        # Projections of the same input have the same activation order, except for one that tests the fallback.
        generator = torch.Generator().manual_seed(int(name.endswith("v_proj")))
        columns = torch.randperm(column_count, generator=generator) if config.desc_act else torch.arange(column_count)
        group_indices = (columns // config.group_size).int()
        group_shape = (row_count, int(group_indices.max()) + 1)
        scales = ((torch.rand(group_shape) + 1) * 0.2 / code_count).half().float()
        zero_points = torch.full(group_shape, code_count // 2) if config.sym else torch.randint(code_count, group_shape)
        codes = torch.randint(code_count, linear.weight.shape)
        linear.weight.copy_((codes - zero_points[:, group_indices]) * scales[:, group_indices])

        layer = layer_class(config.bits, config.group_size, config.sym, config.desc_act, column_count, row_count)
        (layer.pack if is_awq else layer.pack_original)(linear, scales, zero_points.float(), group_indices)
        if config.format == "gptq":
            convert_to_v1(layer, config)
        packed[name] = {suffix: getattr(layer, suffix) for suffix in ("qweight", "qzeros", "scales")}
        packed[name] |= {} if is_awq else {"g_idx": layer.g_idx}

    saved_settings = {key: value for key, value in config.to_dict().items() if key != "meta"}
    save_checkpoint(model, packed, saved_settings, directory)
    write_expected(model, directory)


def write_compressed_tensors_fixture(directory: Path, preset: str, **weight_settings: Any) -> None:
    """Quantizes with round-to-nearest, and packs and dequantizes with compressed-tensors."""
    quantization = importlib.import_module("compressed_tensors.quantization")
    compressors = importlib.import_module("compressed_tensors.compressors")
    calculate_qparams = importlib.import_module("compressed_tensors.quantization.utils").calculate_qparams
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | weight_settings)
    scheme.format = "pack-quantized" if scheme.weights.type == "int" else "mxfp4-pack-quantized"
    compressor = compressors.BaseCompressor.get_value_from_registry(scheme.format)

    model = build_model(LLAMA)
    packed = {}
    for name, linear in iter_layer_linears(model):
        weight = linear.weight.bfloat16()
        groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        state = {"weight": weight, "weight_scale": scales.bfloat16(), "weight_zero_point": zero_points}
        packed[name] = compressor.compress(state, scheme)
        # compressed-tensors dequantizes in the type of the scales.
        stored_scales = packed[name]["weight_scale"]
        exact_scales = stored_scales.float() if stored_scales.is_floating_point() else stored_scales
        linear.weight.copy_(compressor.decompress(packed[name] | {"weight_scale": exact_scales}, scheme)["weight"])

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, ignore=["lm_head"], quantization_status="compressed"
    )
    save_checkpoint(model, packed, json.loads(config.model_dump_json()), directory)
    write_expected(model, directory)


def write_bonsai_fixture(directory: Path, llama_cpp: LlamaCpp) -> None:
    """Writes ternary weights with a declared Hadamard transform, as safetensors and as Q8_0, with llama.cpp's logits."""
    model = build_model(BONSAI)
    qwen3_5.spread_decay_rates(model, torch.Generator().manual_seed(0))
    records = []
    signs = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.copy_(torch.randint(-1, 2, module.weight.shape) * TERNARY_SCALE)
            width = module.weight.shape[1]
            signs[str(width)] = (2 * torch.randint(2, (width,)) - 1).tolist()
            role = "fold-before-matmul" if isinstance(module, torch.nn.Linear) else "inverse-after-lookup"
            records += [] if name.endswith(UNFOLDED_MODULES) else [{"name": f"{name}.weight", "axis": -1, "role": role}]

    save_checkpoint(model, {}, {}, directory)
    transform = {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": HADAMARD_SIZE}
    manifest = {"schema_version": 2, "kind": "hadamard-weight-fold", "status": "requires-matching-runtime"}
    manifest |= {"transform": transform | {"sign_mode": "explicit"}, "signs": signs, "tensors": records}
    (directory / "hadamard_packing.json").write_text(json.dumps(manifest) + "\n")

    input_ids = generate_token_ids(model)
    with tempfile.TemporaryDirectory() as temporary_directory:
        f32_path = Path(temporary_directory) / "f32.gguf"
        llama_cpp.convert_model(directory, f32_path, ["--no-mtp", "--outtype", "f32"])
        logits = llama_cpp.compute_logits(f32_path, input_ids.numpy(), model.config.vocab_size)
    llama_cpp.convert_model(directory, directory / "model.gguf", ["--no-mtp", "--outtype", "q8_0"])
    save_file({"input_ids": input_ids, "logits": torch.from_numpy(logits)}, directory / EXPECTED_FILE)


def write_fp8_fixture(directory: Path, llama_cpp: LlamaCpp) -> None:
    """Writes FP8 weights with a scale per tensor, which llama.cpp's converter keeps as F8_E4M3."""
    model = build_model(LLAMA)
    packed = {}
    for name, linear in iter_layer_linears(model):
        scales = linear.weight.abs().amax().reshape(1) / torch.finfo(torch.float8_e4m3fn).max
        codes = (linear.weight / scales).to(torch.float8_e4m3fn)
        packed[name] = {"weight": codes, "weight_scale": scales}
        linear.weight.copy_(codes.float() * scales)

    weights = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    save_checkpoint(model, packed, settings, directory)
    llama_cpp.convert_model(directory, directory / "model.gguf", ["--outtype", "auto"])
    write_expected(model, directory)


def write_adapter_fixture(directory: Path, base_name: str, **settings: Any) -> None:
    """Writes a random adapter for the fixture `base_name`, with the logits of the unmerged PEFT model."""
    peft = importlib.import_module("peft")
    torch.manual_seed(0)
    base_model = AutoModelForCausalLM.from_pretrained(FIXTURES_DIRECTORY / base_name, dtype=torch.float32)
    model = peft.get_peft_model(base_model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.05)

    model.peft_config["default"].base_model_name_or_path = base_name
    model.save_pretrained(directory, save_embedding_layers=False)
    (directory / "README.md").unlink()
    write_expected(model, directory)


def list_writers(llama_cpp: LlamaCpp) -> dict[str, Callable[[Path], None]]:
    """Maps each fixture's directory, relative to tests/fixtures, to the function that fills it."""
    write_gptq = partial(write_gptqmodel_fixture, bits=4, group_size=32, sym=False, desc_act=False, format="gptq")
    return {
        "quantized/gptq-symmetric": partial(write_gptq, sym=True, group_size=128),
        "quantized/gptq-act-order": partial(write_gptq, desc_act=True),
        "quantized/gptq-act-order-symmetric": partial(write_gptq, desc_act=True, sym=True),
        "quantized/gptq-v2-int8": partial(write_gptq, bits=8, format="gptq_v2"),
        "quantized/awq": partial(write_gptq, quant_method="awq", format="gemm", group_size=64),
        "quantized/ct-w4a16": partial(write_compressed_tensors_fixture, preset="W4A16", group_size=32),
        "quantized/ct-w4a16-asymmetric": partial(write_compressed_tensors_fixture, preset="W4A16_ASYM", group_size=16),
        "quantized/ct-w8a16": partial(
            write_compressed_tensors_fixture, preset="W8A16", strategy="channel", group_size=None
        ),
        "quantized/ct-mxfp4": partial(write_compressed_tensors_fixture, preset="MXFP4A16"),
        "quantized/fp8": partial(write_fp8_fixture, llama_cpp=llama_cpp),
        "quantized/hadamard": partial(write_bonsai_fixture, llama_cpp=llama_cpp),
        "adapters/lora": partial(
            write_adapter_fixture,
            base_name="qwen2-yarn",
            r=4,
            lora_alpha=6,
            target_modules=["q_proj", "v_proj", "down_proj"],
            rank_pattern={"down_proj": 2},
            alpha_pattern={"layers.1.self_attn.v_proj": 12},
            bias="lora_only",
        ),
        "adapters/dora": partial(
            write_adapter_fixture, base_name="qwen2-yarn", target_modules="all-linear", use_dora=True, use_rslora=True
        ),
        "adapters/tied-embeddings": partial(
            write_adapter_fixture, base_name="gemma3", target_modules=["embed_tokens"], modules_to_save=["norm"]
        ),
        "adapters/tied-head": partial(
            write_adapter_fixture, base_name="gemma3", target_modules=["o_proj"], modules_to_save=["lm_head"]
        ),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the llama.cpp source directory")
    parser.add_argument("libraries", type=Path, help="the directory of the libllama library built from that source")
    arguments = parser.parse_args()

    logging.basicConfig(level=logging.ERROR)
    for name, write_fixture in list_writers(LlamaCpp(arguments.llama_cpp, arguments.libraries)).items():
        directory = FIXTURES_DIRECTORY / name
        if not (directory / EXPECTED_FILE).exists():
            directory.mkdir(parents=True, exist_ok=True)
            write_fixture(directory)


if __name__ == "__main__":
    main()
