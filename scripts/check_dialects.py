"""Checks the output of `lowbit quantize --dialect` in the engines that it was exported for.

A GGUF file must have the same perplexity in each given build of llama.cpp as in lowbit. A weight-only
compressed-tensors checkpoint must have the same logits in transformers, which also requires the compressed-tensors and
accelerate packages. With `--export`, the script first quantizes a float model without calibration.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from llama_cpp import run_command

TOKEN_COUNT = 64
MAX_CHARACTERS_PER_TOKEN = 100
CHUNK_TOKEN_COUNT = 512
# Relative to the largest absolute logit.
LOGIT_TOLERANCE = 1e-4
# Relative. llama.cpp quantizes activations to 8 bits, and `lowbit --precise` does not.
PERPLEXITY_TOLERANCE = 0.01


def load_dequantized_model(model_directory: Path) -> Any:
    """Loads a compressed-tensors checkpoint in transformers, with F32 weights."""
    import torch
    from compressed_tensors.compressors.nvfp4 import base
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    # compressed-tensors dequantizes to BF16 by default, and that rounding would mask a small error.
    with patch.object(base, "unpack_fp4_from_uint8", partial(base.unpack_fp4_from_uint8, dtype=torch.float32)):
        return AutoModelForCausalLM.from_pretrained(
            model_directory, dtype=torch.float32, quantization_config=CompressedTensorsConfig(dequantize=True)
        )


def check_logits(model_directory: Path, lowbit_binary: str, text_path: Path) -> bool:
    """Returns whether lowbit and transformers give the same logits for the first TOKEN_COUNT tokens of the text."""
    import torch
    from transformers import AutoTokenizer

    config = json.loads((model_directory / "config.json").read_text()).get("quantization_config", {})
    groups = config.get("config_groups", {}).values()
    if config.get("quant_method") != "compressed-tensors" or any(group["input_activations"] for group in groups):
        sys.exit(f"{model_directory} is not a weight-only compressed-tensors checkpoint")

    text = text_path.read_text()[: MAX_CHARACTERS_PER_TOKEN * TOKEN_COUNT]
    token_ids = AutoTokenizer.from_pretrained(model_directory)(text)["input_ids"][:TOKEN_COUNT]

    model = load_dequantized_model(model_directory)
    with torch.no_grad():
        expected_logits = model(torch.tensor([token_ids])).logits[0].numpy()

    with tempfile.TemporaryDirectory() as temporary_directory:
        logits_path = Path(temporary_directory) / "logits.npy"
        ids_argument = ",".join(map(str, token_ids))
        run_command(lowbit_binary, "logits", model_directory, "--precise", "--ids", ids_argument, "-o", logits_path)
        actual_logits = np.load(logits_path)

    max_error = float(np.abs(expected_logits - actual_logits).max())
    max_logit = float(np.abs(actual_logits).max())
    print(f"{len(token_ids)} tokens: maximum absolute logit {max_logit:.1f}, maximum absolute error {max_error:.1e}")
    return max_error < LOGIT_TOLERANCE * max_logit


def measure_llama_cpp_perplexity(gguf_path: Path, binary: str, text_path: Path, chunk_count: int) -> float:
    """Returns the perplexity that the llama-perplexity at `binary` reports for the first `chunk_count` chunks."""
    command: list[str | Path] = [binary, "-m", gguf_path, "-f", text_path]
    command += ["-c", str(CHUNK_TOKEN_COUNT), "--chunks", str(chunk_count)]
    log = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False
    ).stdout
    match = re.search(r"Final estimate: PPL = ([\d.]+)", log)
    if not match:
        sys.exit(f"{binary} failed:\n{log}")
    return float(match[1])


def check_perplexity(
    gguf_path: Path, lowbit_binary: str, llama_perplexity_binaries: list[str], text_path: Path, chunk_count: int
) -> bool:
    """Returns whether lowbit and every llama.cpp build give the same perplexity on the first `chunk_count` chunks."""
    options: list[str | Path] = ["--precise", "--text", text_path, "--windows", str(chunk_count), "--json"]
    actual = float(json.loads(run_command(lowbit_binary, "eval", gguf_path, *options))["perplexity"])

    is_within_tolerance = True
    for binary in llama_perplexity_binaries:
        expected = measure_llama_cpp_perplexity(gguf_path, binary, text_path, chunk_count)
        print(f"{chunk_count} chunks: perplexity {expected:.4f} in {binary}, {actual:.4f} in lowbit")
        is_within_tolerance &= abs(expected / actual - 1) < PERPLEXITY_TOLERANCE
    return is_within_tolerance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the exported model directory or GGUF file, or with --export the float model")
    parser.add_argument("lowbit", help="the path of the lowbit binary")
    parser.add_argument("llama_perplexity", nargs="+", help="the path of each llama-perplexity binary to check")
    parser.add_argument("text", type=Path, help="the evaluation text file")
    parser.add_argument("--windows", type=int, default=4, help="the number of 512-token chunks to evaluate")
    parser.add_argument("--export", choices=["compressed-tensors", "gguf"], help="the dialect to export the model in")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = Path(args.model)
        if args.export:
            model_path = Path(temporary_directory) / "exported"
            options = ["--dialect", args.export, "--calibrate", "none"]
            run_command(args.lowbit, "quantize", args.model, "-o", model_path, *options)
        if (model_path / "model.gguf").exists():
            model_path /= "model.gguf"

        if model_path.is_dir():
            is_within_tolerance = check_logits(model_path, args.lowbit, args.text)
        else:
            is_within_tolerance = check_perplexity(
                model_path, args.lowbit, args.llama_perplexity, args.text, args.windows
            )
    if not is_within_tolerance:
        sys.exit("the difference between the engines exceeds the tolerance")


if __name__ == "__main__":
    main()
