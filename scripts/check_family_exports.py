"""Checks each family's NVFP4 exports in llama.cpp and in transformers, on wider versions of the fixtures.

It needs the compressed-tensors and accelerate packages. A model that lowbit refuses to export is listed with the reason.
"""

import argparse
import dataclasses
import importlib
import logging
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import model_fixtures
import numpy as np
import torch
from check_dialects import load_dequantized_model
from fixture_tools.checkpoint import write_checkpoint
from fixture_tools.definition import BASE_CONFIG, FIXTURES_DIRECTORY, Checkpoint
from fixture_tools.llama import LlamaCpp
from llama_cpp import run_command
from numpy.typing import NDArray

# GGUF stores NVFP4 only in rows of a multiple of 64 weights.
BLOCK_SIZE = 64
WIDENED_KEYS = [
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "moe_latent_size",
    "q_lora_rank",
    "kv_lora_rank",
]
LONGROPE_HEAD_DIM = 16
# The size of the tokenizer fixture.
VOCAB_SIZE = 256
TOKEN_IDS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 48)
# The limits on the median over tokens of the largest error in a logit, relative to the standard deviation of the
# logits. llama.cpp quantizes activations to 8 bits, and a matrix with a wrong scale or order gives an error above 1.
TOLERANCES = {"gguf": 0.25, "compressed-tensors": 1e-3}

Logits = NDArray[np.float32]


def widen_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    config = BASE_CONFIG | checkpoint.config_overrides
    overrides = {key: BLOCK_SIZE for key in WIDENED_KEYS if config.get(key) and key not in checkpoint.omitted_keys}
    overrides |= {key: VOCAB_SIZE for key in ("vocab_size", "vocab_size_per_layer_input") if key in config}
    # LongRoPE has a factor for each frequency, so its heads must keep their size.
    if "longrope" in str(config.get("rope_parameters")):
        overrides["num_attention_heads"] = BLOCK_SIZE // LONGROPE_HEAD_DIM
    if "mamba_n_heads" in config:
        overrides |= {"mamba_expand": 2, "mamba_n_heads": 8, "mamba_d_head": 2 * BLOCK_SIZE // 8, "mamba_n_groups": 2}
    return dataclasses.replace(checkpoint, config_overrides=checkpoint.config_overrides | overrides)


def compute_transformers_logits(model_directory: Path) -> Logits:
    with torch.no_grad():
        logits: Logits = load_dequantized_model(model_directory)(torch.tensor(TOKEN_IDS)[None]).logits[0].numpy()
    return logits


def check_export(lowbit: str, source_directory: Path, dialect: str, compute_logits: Callable[[Path], Logits]) -> bool:
    """Exports a model, and returns whether lowbit refuses it or `compute_logits` agrees with lowbit."""
    output_directory = source_directory.with_name(dialect)
    options = ["--dialect", dialect, "--calibrate", "none", "--threads", "1"]
    command: list[str | Path] = [lowbit, "quantize", source_directory, "-o", output_directory, *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"{source_directory.name} as {dialect}: {result.stderr.strip().splitlines()[-1]}")
        return result.returncode == 1

    model_path = output_directory / "model.gguf" if dialect == "gguf" else output_directory
    logits_path = source_directory.with_name(f"{dialect}.npy")
    run_command(lowbit, "logits", model_path, "--precise", "--ids", ",".join(map(str, TOKEN_IDS)), "-o", logits_path)
    expected_logits = np.load(logits_path)
    error = float(np.median(np.abs(compute_logits(model_path) - expected_logits).max(1)) / expected_logits.std())
    print(f"{source_directory.name} as {dialect}: relative error {error:.1e}")
    return error < TOLERANCES[dialect]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lowbit", help="the path of the lowbit binary")
    parser.add_argument("llama_cpp", type=Path, help="the llama.cpp source directory")
    parser.add_argument("libraries", type=Path, help="the directory of the libllama library built from that source")
    parser.add_argument("names", nargs="*", help="the fixtures to check (default: all that have a GGUF conversion)")
    arguments = parser.parse_args()

    logging.basicConfig(level=logging.ERROR)
    llama_cpp = LlamaCpp(arguments.llama_cpp, arguments.libraries)
    engines: dict[str, Callable[[Path], Logits]] = {
        "gguf": partial(llama_cpp.compute_logits, token_ids=TOKEN_IDS, vocab_size=VOCAB_SIZE),
        "compressed-tensors": compute_transformers_logits,
    }

    results = []
    for module in pkgutil.iter_modules(model_fixtures.__path__):
        for checkpoint in importlib.import_module(f"model_fixtures.{module.name}").CHECKPOINTS:
            if not (checkpoint.name in arguments.names if arguments.names else checkpoint.gguf_conversions):
                continue
            with tempfile.TemporaryDirectory() as temporary_directory:
                directory = Path(temporary_directory) / checkpoint.name
                shutil.copytree(FIXTURES_DIRECTORY / "tokenizer", directory)
                write_checkpoint(widen_checkpoint(checkpoint), directory)
                results += [check_export(arguments.lowbit, directory, *engine) for engine in engines.items()]
    if not all(results):
        sys.exit("the difference between the engines exceeds the tolerance")


if __name__ == "__main__":
    main()
