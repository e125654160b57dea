"""Writes tests/fixtures/gguf-codebooks: GGUF's IQ1, IQ2, IQ3 and PTQ1_0 types, with llama.cpp's dequantization."""

import argparse
import ctypes
import importlib
import sys
from pathlib import Path

import numpy as np
from make_gguf_fixtures import COLUMN_COUNT, FIXTURES_DIRECTORY, ROW_COUNT, GgufTensor, TypeFixture, write_gguf
from safetensors.numpy import save_file

OUTPUT_DIRECTORY = FIXTURES_DIRECTORY / "gguf-codebooks"
CODEBOOK_TYPE_NAMES = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
SHAPE = (ROW_COUNT, COLUMN_COUNT)


def make_codebook_fixture(ggml: ctypes.CDLL, type_name: str, rng: np.random.Generator) -> TypeFixture:
    """Builds a tensor of random bytes, since every bit pattern with a finite scale is valid."""
    gguf = importlib.import_module("gguf")
    ggml_type = gguf.GGMLQuantizationType[type_name.upper()]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    while True:
        blocks = rng.integers(256, size=ROW_COUNT * COLUMN_COUNT // block_size * block_bytes, dtype=np.uint8)
        weights = np.zeros(SHAPE, np.float32)
        ggml[f"dequantize_row_{type_name}"](blocks.ctypes, weights.ctypes, ctypes.c_int64(weights.size))
        if np.isfinite(weights).all():
            return TypeFixture(GgufTensor(int(ggml_type), SHAPE, blocks.tobytes()), weights)


def make_ptq1_0_fixture(rng: np.random.Generator) -> TypeFixture:
    gguf = importlib.import_module("gguf")
    ggml_type = gguf.GGMLQuantizationType.PTQ1_0
    blocks = gguf.quantize(rng.uniform(-1, 1, SHAPE).astype(np.float32), ggml_type)
    return TypeFixture(GgufTensor(int(ggml_type), SHAPE, blocks.tobytes()), gguf.dequantize(blocks, ggml_type))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf_py", type=Path, help="the gguf-py directory of a llama.cpp version that has PTQ1_0")
    parser.add_argument("libggml", help="the libggml-base shared library")
    arguments = parser.parse_args()

    sys.path.insert(0, str(arguments.gguf_py))
    rng = np.random.default_rng(0)
    fixtures = {name: make_codebook_fixture(ctypes.CDLL(arguments.libggml), name, rng) for name in CODEBOOK_TYPE_NAMES}
    fixtures["ptq1_0"] = make_ptq1_0_fixture(rng)

    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    tensors = {f"{name}.weight": fixture.tensor for name, fixture in fixtures.items()}
    write_gguf(OUTPUT_DIRECTORY / "blocks.gguf", "none", {}, tensors)
    expected_weights = {name: fixture.expected_weights for name, fixture in fixtures.items()}
    save_file(expected_weights, OUTPUT_DIRECTORY / "expected.safetensors")


if __name__ == "__main__":
    main()
