"""Writes the language model fixtures in tests/fixtures. A fixture that already exists is not regenerated.

Each module of model_fixtures defines tiny checkpoints and their GGUF conversions. Each directory of
tests/fixtures/published-configs gets the list of tensors that its config implies.
"""

import argparse
import importlib
import logging
import pkgutil
from pathlib import Path

import model_fixtures
from fixture_tools.checkpoint import write_checkpoint
from fixture_tools.definition import EXPECTED_FILE, FIXTURES_DIRECTORY
from fixture_tools.gguf_conversion import get_gguf_path, write_gguf_fixture
from fixture_tools.llama import LlamaCpp
from fixture_tools.tensor_shapes import TENSORS_FILE, write_tensor_shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the llama.cpp source directory")
    parser.add_argument("libraries", type=Path, help="the directory of the libllama library built from that source")
    parser.add_argument("modules", nargs="*", help="the modules of model_fixtures to run (default: all)")
    arguments = parser.parse_args()

    # The converter would otherwise log every tensor.
    logging.basicConfig(level=logging.ERROR)
    llama_cpp = LlamaCpp(arguments.llama_cpp, arguments.libraries)
    for module_name in arguments.modules or [module.name for module in pkgutil.iter_modules(model_fixtures.__path__)]:
        for checkpoint in importlib.import_module(f"model_fixtures.{module_name}").CHECKPOINTS:
            if not (FIXTURES_DIRECTORY / checkpoint.name / EXPECTED_FILE).exists():
                write_checkpoint(checkpoint, FIXTURES_DIRECTORY / checkpoint.name)
            for conversion in checkpoint.gguf_conversions:
                if not get_gguf_path(checkpoint.name, conversion).exists():
                    write_gguf_fixture(llama_cpp, checkpoint.name, conversion)

    for config_path in sorted(FIXTURES_DIRECTORY.glob("published-configs/*/config.json")):
        if not config_path.with_name(TENSORS_FILE).exists():
            write_tensor_shapes(config_path.parent)


if __name__ == "__main__":
    main()
