"""Generates the GGUF files in tests/fixtures with llama.cpp's converter, its gguf package and ggml's dequantizers."""

import argparse
import ctypes
import importlib
import json
import runpy
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import save_file
from safetensors.torch import load_file

FIXTURES_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
TYPES_DIRECTORY = FIXTURES_DIRECTORY / "gguf-types"
MODELS_DIRECTORY = FIXTURES_DIRECTORY / "gguf-models"

ByteArray = NDArray[np.uint8]
FloatArray = NDArray[np.float32]

F32_TYPE_ID = 0
BF16_TYPE_ID = 30
I2_S_TYPE_ID = 36
Q2_0_TYPE_ID = 42
Q2_0_BLOCK_BYTES = 18

ROW_COUNT = 4
COLUMN_COUNT = 512
# The type names as they are spelled in ggml's function names.
GGML_TYPE_NAMES = "q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq4_nl iq4_xs q1_0 q2_0 tq1_0 tq2_0 mxfp4 nvfp4"

# The converter's arguments for each source fixture. Dequantized FP8 weights are exact only in F32.
CONVERTER_ARGUMENTS = {
    "llama-ct-nvfp4": ["--outtype", "bf16", "--split-max-tensors", "20"],
    "qwen3-modelopt-nvfp4": ["--outtype", "bf16"],
    "qwen3-moe-modelopt-mixed": ["--outtype", "f32"],
    "granite-moe": ["--outtype", "bf16"],
    "mixtral": ["--outtype", "bf16"],
}
# Maps GGUF metadata keys to config.json keys.
BITNET_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}


@dataclass
class GgufTensor:
    type_id: int
    shape: tuple[int, ...]
    data: bytes


@dataclass
class TypeFixture:
    tensor: GgufTensor
    expected_weights: FloatArray


def write_gguf(path: Path, architecture: str, metadata: Mapping[str, float], tensors: Mapping[str, GgufTensor]) -> None:
    writer = importlib.import_module("gguf").GGUFWriter(path, architecture)
    for key, value in metadata.items():
        add_value = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add_value(f"{architecture}.{key}", value)
    for name, tensor in tensors.items():
        # For int8 data, unlike uint8, the writer does not validate or convert raw_dtype and raw_shape.
        writer.add_tensor(name, np.frombuffer(tensor.data, np.int8), raw_shape=tensor.shape, raw_dtype=tensor.type_id)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_ggml_fixture(ggml: ctypes.CDLL, type_name: str, rng: np.random.Generator) -> TypeFixture:
    """Builds a tensor of type `type_name`, with ggml's dequantization of it.

    Half of the rows come from ggml's quantizer. The others are random bytes, which cover bit patterns that the
    quantizer never produces.
    """
    gguf = importlib.import_module("gguf")
    ggml_type = gguf.GGMLQuantizationType[type_name.upper()]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]

    def dequantize_blocks(blocks: ByteArray) -> FloatArray:
        weights = np.zeros(blocks.size // block_bytes * block_size, np.float32)
        ggml[f"dequantize_row_{type_name}"](blocks.ctypes, weights.ctypes, ctypes.c_int64(weights.size))
        return weights

    weight_count = ROW_COUNT * COLUMN_COUNT // 2
    block_count = weight_count // block_size
    weights = (rng.normal(size=weight_count) * rng.uniform(0.1, 1, weight_count // 16).repeat(16)).astype(np.float32)
    quantized_blocks = np.zeros(block_count * block_bytes, np.uint8)
    ggml[f"quantize_row_{type_name}_ref"](weights.ctypes, quantized_blocks.ctypes, ctypes.c_int64(weight_count))

    # Rejection sampling keeps only blocks with finite weights of moderate magnitude.
    random_blocks: list[ByteArray] = []
    while len(random_blocks) < block_count:
        block = rng.integers(256, size=block_bytes, dtype=np.uint8)
        if 0.5 < np.abs(dequantize_blocks(block)).max() < 8:
            random_blocks.append(block)

    blocks = np.concatenate([quantized_blocks, *random_blocks])
    shape = (ROW_COUNT, COLUMN_COUNT)
    return TypeFixture(GgufTensor(int(ggml_type), shape, blocks.tobytes()), dequantize_blocks(blocks).reshape(shape))


def pack_i2_s(codes: ByteArray, scale: float) -> GgufTensor:
    """In each block of 128 codes, byte j holds codes j, j + 32, j + 64 and j + 96, most significant bits first."""
    fields = codes.reshape(-1, 4, 32)
    packed = (fields[:, 0] << 6 | fields[:, 1] << 4 | fields[:, 2] << 2 | fields[:, 3]).astype(np.uint8)
    return GgufTensor(I2_S_TYPE_ID, codes.shape, packed.tobytes() + np.float32(scale).tobytes().ljust(32, b"\0"))


def write_type_fixtures(ggml: ctypes.CDLL) -> None:
    rng = np.random.default_rng(0)
    fixtures = {name.lower(): make_ggml_fixture(ggml, name, rng) for name in GGML_TYPE_NAMES.split()}

    # 384 columns give each row an odd number of I2_S blocks.
    codes = rng.integers(3, size=(ROW_COUNT, 384), dtype=np.uint8)
    fixtures["i2_s"] = TypeFixture(pack_i2_s(codes, 0.3), (codes.astype(np.float32) - 1) * np.float32(0.3))

    # A fork uses Q2_0's type ID for blocks of 128 weights, which are equivalent to two Q2_0 blocks with one scale.
    block_pairs = np.frombuffer(fixtures["q2_0"].tensor.data, np.uint8).reshape(-1, 2 * Q2_0_BLOCK_BYTES).copy()
    second_scale_columns = [Q2_0_BLOCK_BYTES, Q2_0_BLOCK_BYTES + 1]
    block_pairs[:, second_scale_columns] = block_pairs[:, :2]
    weights = np.zeros((ROW_COUNT, COLUMN_COUNT), np.float32)
    ggml.dequantize_row_q2_0(block_pairs.ctypes, weights.ctypes, ctypes.c_int64(weights.size))
    merged_blocks = np.delete(block_pairs, second_scale_columns, axis=1)
    fixtures["q2_0_g128"] = TypeFixture(GgufTensor(Q2_0_TYPE_ID, weights.shape, merged_blocks.tobytes()), weights)

    tensors = {f"{name}.weight": fixture.tensor for name, fixture in fixtures.items()}
    write_gguf(TYPES_DIRECTORY / "blocks.gguf", "none", {}, tensors)
    expected_weights = {name: fixture.expected_weights for name, fixture in fixtures.items()}
    save_file(expected_weights, TYPES_DIRECTORY / "expected.safetensors")

    # After padding, this tensor has the same size under either block size.
    ambiguous_tensor = GgufTensor(Q2_0_TYPE_ID, (1, 128), block_pairs[0].tobytes())
    write_gguf(TYPES_DIRECTORY / "ambiguous.gguf", "none", {}, {"small.weight": ambiguous_tensor})


def write_bitnet_fixture(fixture_name: str) -> None:
    gguf = importlib.import_module("gguf")
    config = json.loads((FIXTURES_DIRECTORY / fixture_name / "config.json").read_text())
    source_tensors = load_file(FIXTURES_DIRECTORY / fixture_name / "model.safetensors")
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])

    tensors = {}
    for name, tensor in sorted(source_tensors.items()):
        module, _, suffix = name.rpartition(".")
        if suffix != "weight":
            continue
        if tensor.dtype == torch.uint8:
            codes = np.concatenate([tensor.numpy() >> shift & 3 for shift in (0, 2, 4, 6)])
            converted = pack_i2_s(codes, source_tensors[f"{module}.weight_scale"].item())
        elif tensor.ndim == 1:
            converted = GgufTensor(F32_TYPE_ID, tuple(tensor.shape), tensor.float().numpy().tobytes())
        else:
            converted = GgufTensor(BF16_TYPE_ID, tuple(tensor.shape), tensor.view(torch.int16).numpy().tobytes())

        leaf_name = module.rpartition(".")[2]
        if leaf_name.endswith("sub_norm"):
            layer_index = module.split(".")[2]
            gguf_module = f"blk.{layer_index}.{leaf_name}"
        else:
            gguf_module = name_map.get_name(module)
        tensors[f"{gguf_module}.weight"] = converted

    metadata = {gguf_key: config[config_key] for gguf_key, config_key in BITNET_CONFIG_KEYS.items()}
    metadata["attention.layer_norm_rms_epsilon"] = config["rms_norm_eps"]
    metadata["rope.freq_base"] = config["rope_parameters"]["rope_theta"]
    write_gguf(MODELS_DIRECTORY / f"{fixture_name}.gguf", "bitnet-b1.58", metadata, tensors)


def convert_fixture(llama_cpp_directory: Path, fixture_name: str, converter_arguments: list[str]) -> None:
    conversion = importlib.import_module("conversion")
    gguf = importlib.import_module("gguf")
    config = json.loads((FIXTURES_DIRECTORY / fixture_name / "config.json").read_text())
    model_class = conversion.get_model_class(config["architectures"][0])

    def force_bf16_embeddings(_self: object, _name: str, gguf_name: str, *_args: object) -> Any:
        return gguf_name in ("token_embd.weight", "output.weight") and gguf.GGMLQuantizationType.BF16

    # Only the Llama fixture includes a tokenizer. The converter identifies pre-tokenizers by hash and does not know
    # this one, so get_vocab_base_pre is patched.
    set_vocab = model_class._set_vocab_gpt2 if config["model_type"] == "llama" else model_class._set_vocab_none
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        patch.object(model_class, "get_vocab_base_pre", return_value="gpt-2"),
        patch.object(model_class, "set_vocab", set_vocab),
        patch.object(model_class, "tensor_force_quant", force_bf16_embeddings),
    ):
        model_directory = Path(temporary_directory) / fixture_name
        ignore_expected = shutil.ignore_patterns("expected.*")
        for name in (fixture_name, "tokenizer"):
            shutil.copytree(FIXTURES_DIRECTORY / name, model_directory, ignore=ignore_expected, dirs_exist_ok=True)

        output_path = MODELS_DIRECTORY / f"{fixture_name}.gguf"
        with patch.object(sys, "argv", ["", str(model_directory), "--outfile", str(output_path), *converter_arguments]):
            runpy.run_path(str(llama_cpp_directory / "convert_hf_to_gguf.py"), run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the llama.cpp source directory")
    parser.add_argument("libggml", help="the libggml-base shared library built from that source")
    arguments = parser.parse_args()

    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    TYPES_DIRECTORY.mkdir(exist_ok=True)
    MODELS_DIRECTORY.mkdir(exist_ok=True)
    write_type_fixtures(ctypes.CDLL(arguments.libggml))
    write_bitnet_fixture("bitnet-autobitlinear")
    for fixture_name, converter_arguments in CONVERTER_ARGUMENTS.items():
        convert_fixture(arguments.llama_cpp, fixture_name, converter_arguments)


if __name__ == "__main__":
    main()
