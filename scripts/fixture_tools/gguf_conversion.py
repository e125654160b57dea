"""Converts a fixture with llama.cpp's converter, and records the logits that llama.cpp computes from the result."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from fixture_tools.definition import EXPECTED_FILE, FIXTURES_DIRECTORY, GgufConversion
from fixture_tools.llama import LlamaCpp


def get_gguf_path(fixture_name: str, conversion: GgufConversion) -> Path:
    stem = f"{fixture_name}.{conversion.variant}" if conversion.variant else fixture_name
    return FIXTURES_DIRECTORY / "gguf-families" / f"{stem}.gguf"


def write_gguf_fixture(llama_cpp: LlamaCpp, fixture_name: str, conversion: GgufConversion) -> None:
    """Writes a BF16 file, which is exact for a BF16 checkpoint.

    llama.cpp rounds activations to the type of the weights, so the logits come from an F32 file of the same values.
    """
    expected = load_file(FIXTURES_DIRECTORY / fixture_name / EXPECTED_FILE)
    output_path = get_gguf_path(fixture_name, conversion)
    output_path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory) / fixture_name
        ignore_expected = shutil.ignore_patterns(EXPECTED_FILE)
        for name in ("tokenizer", fixture_name):
            shutil.copytree(FIXTURES_DIRECTORY / name, model_directory, ignore=ignore_expected, dirs_exist_ok=True)
        if conversion.edit_files:
            conversion.edit_files(model_directory)

        f32_path = Path(temporary_directory) / "f32.gguf"
        llama_cpp.convert_model(model_directory, f32_path, [*conversion.converter_arguments, "--outtype", "f32"])
        logits = llama_cpp.compute_logits(f32_path, expected["input_ids"], expected["logits"].shape[1])
        llama_cpp.convert_model(model_directory, output_path, [*conversion.converter_arguments, "--outtype", "bf16"])

    tolerance = np.array([conversion.tolerance], np.float32)
    save_file({"logits": logits, "tolerance": tolerance}, output_path.with_suffix(".safetensors"))
    print(f"{output_path.name}: llama.cpp differs from transformers by {np.abs(logits - expected['logits']).max():.1e}")
