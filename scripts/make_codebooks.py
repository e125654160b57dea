"""Extracts the codebooks of GGUF's IQ1, IQ2 and IQ3 types from llama.cpp's gguf package.

crates/lowbit-formats/src/gguf/codebook_types.rs describes the output.
"""

import importlib
from pathlib import Path

import numpy as np

OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "crates/lowbit-formats/src/gguf/codebooks"
TYPE_NAMES = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
ENTRY_BITS = 16


def main() -> None:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for type_name in TYPE_NAMES:
        quant_type = getattr(importlib.import_module("gguf.quants"), type_name)
        quant_type.init_grid()
        level_indices = np.searchsorted(quant_type.grid_map, quant_type.grid.reshape(quant_type.grid_shape))
        shifts = np.arange(0, ENTRY_BITS, ENTRY_BITS // level_indices.shape[1])
        (level_indices << shifts).sum(axis=1).astype("<u2").tofile(OUTPUT_DIRECTORY / f"{type_name.lower()}.bin")


if __name__ == "__main__":
    main()
