"""Runs llama.cpp's converter and its forward pass in this process."""

import ctypes
import importlib
import json
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray


class LlamaCpp:
    def __init__(self, source_directory: Path, library_directory: Path) -> None:
        """`library_directory` contains the libllama shared library that was built from `source_directory`."""
        self.source_directory = source_directory
        sys.path[:0] = [str(source_directory), str(source_directory / "gguf-py")]

        # The parameter structs change between releases, so a C function that includes the header fills them in.
        with tempfile.TemporaryDirectory() as build_directory:
            library_path = Path(build_directory) / "llama_logits.so"
            flags = ["-shared", "-fPIC", f"-I{source_directory}/include", f"-I{source_directory}/ggml/include"]
            link_flags = [f"-L{library_directory}", f"-Wl,-rpath,{library_directory.resolve()}", "-lllama"]
            source_path = Path(__file__).with_name("llama_logits.c")
            subprocess.run(["cc", *flags, source_path, "-o", library_path, *link_flags], check=True)
            self.library = ctypes.CDLL(str(library_path))
        self.library.log_only_errors()

    def convert_model(self, model_directory: Path, output_path: Path, arguments: Sequence[str]) -> None:
        """Converts a model without its tokenizer, since the converter accepts only published ones."""
        config = json.loads((model_directory / "config.json").read_text())
        model_class = importlib.import_module("conversion").get_model_class(config["architectures"][0])

        def set_vocab(converter: Any) -> None:
            converter.gguf_writer.add_tokenizer_model("none")
            converter.gguf_writer.add_vocab_size(converter.hparams["vocab_size"])

        command_line = ["", str(model_directory), "--outfile", str(output_path), *arguments]
        # Some converters delegate to one of their nested classes.
        nested_classes = [value for value in vars(model_class).values() if hasattr(value, "set_vocab")]
        with ExitStack() as patches:
            patches.enter_context(patch.object(sys, "argv", command_line))
            for converter_class in [model_class, *nested_classes]:
                patches.enter_context(patch.object(converter_class, "set_vocab", set_vocab))
            runpy.run_path(str(self.source_directory / "convert_hf_to_gguf.py"), run_name="__main__")

    def compute_logits(self, gguf_path: Path, token_ids: NDArray[np.int64], vocab_size: int) -> NDArray[np.float32]:
        tokens = token_ids.astype(np.int32)
        logits = np.zeros((len(tokens), vocab_size), np.float32)
        status = self.library.compute_logits(bytes(gguf_path), tokens.ctypes, len(tokens), vocab_size, logits.ctypes)
        if status != 0:
            raise RuntimeError(f"llama.cpp could not run {gguf_path}: status {status}")
        return logits

    def tokenize_text(self, gguf_path: Path, text: str) -> list[int]:
        # Each token has at least one byte, except for BOS and EOS.
        tokens = np.zeros(len(text.encode()) + 2, np.int32)
        token_count = self.library.tokenize_text(bytes(gguf_path), text.encode(), tokens.ctypes, len(tokens))
        if token_count < 0:
            raise RuntimeError(f"llama.cpp could not tokenize with {gguf_path}")
        return [int(token) for token in tokens[:token_count]]
