"""Writes GGUF files with random weights and no tokenizer, for benchmarks."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

MetadataValue = bool | int | float | str | list[int] | list[bool]

E8M0_BIAS = 127
# Q4_K subtracts `dmin * min` from `d * scale * code`. The mean code makes the weights' mean zero.
Q4_K_MEAN_CODE = 7.5
# The standard deviation of a block of random bytes whose float scale is 1.
RANDOM_BLOCK_DEVIATIONS = {
    TensorType.Q4_0: 4.6,
    TensorType.Q4_K: 260.0,
    TensorType.Q6_K: 1370.0,
    TensorType.Q8_0: 74.0,
    TensorType.MXFP4: 2.9,
}


@dataclass(frozen=True)
class RandomTensor:
    """A tensor whose rows have a norm of about 1. `shape` is row-major."""

    shape: tuple[int, ...]
    tensor_type: TensorType = TensorType.F32


@dataclass
class ModelShape:
    """`metadata` has keys without the architecture prefix. A tensor is random, or an array of given values."""

    architecture: str
    metadata: dict[str, MetadataValue]
    tensors: dict[str, RandomTensor | NDArray[np.float32]] = field(default_factory=dict)


def get_byte_shape(tensor: RandomTensor) -> tuple[int, ...]:
    block_size, block_bytes = GGML_QUANT_SIZES[tensor.tensor_type]
    return (*tensor.shape[:-1], tensor.shape[-1] // block_size * block_bytes)


def generate_bytes(tensor: RandomTensor, generator: np.random.Generator) -> NDArray[np.uint8]:
    """Returns the stored bytes of `tensor`. Quantized blocks are random bytes, except for their float scales."""
    deviation = 1 / math.sqrt(tensor.shape[-1])
    if tensor.tensor_type == TensorType.F32:
        return generator.normal(0, deviation, tensor.shape).astype(np.float32).view(np.uint8)

    _, block_bytes = GGML_QUANT_SIZES[tensor.tensor_type]
    blocks = np.frombuffer(bytearray(generator.bytes(math.prod(get_byte_shape(tensor)))), np.uint8)
    blocks = blocks.reshape(-1, block_bytes)
    scale = deviation / RANDOM_BLOCK_DEVIATIONS[tensor.tensor_type]
    match tensor.tensor_type:
        case TensorType.MXFP4:
            blocks[:, 0] = E8M0_BIAS + round(math.log2(scale))
        case TensorType.Q4_K:
            blocks[:, :4] = np.array([scale, Q4_K_MEAN_CODE * scale], np.float16).view(np.uint8)
        case TensorType.Q6_K:
            blocks[:, -2:] = np.array([scale], np.float16).view(np.uint8)
        case _:
            blocks[:, :2] = np.array([scale], np.float16).view(np.uint8)
    return blocks


def write_random_gguf(model: ModelShape, path: Path) -> None:
    """Writes `model` to `path`, holding one tensor in memory at a time."""
    writer = GGUFWriter(path, model.architecture)
    writer.add_tokenizer_model("none")
    for key, value in model.metadata.items():
        # llama.cpp requires sizes to be unsigned, and the writer would infer a signed type.
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, value_type)
    for name, tensor in model.tensors.items():
        if isinstance(tensor, RandomTensor):
            byte_shape = get_byte_shape(tensor)
            writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), tensor.tensor_type)
        else:
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for tensor in model.tensors.values():
        writer.write_tensor_data(generate_bytes(tensor, generator) if isinstance(tensor, RandomTensor) else tensor)
    writer.close()
