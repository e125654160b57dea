"""Tests that the package and the command merge a PEFT adapter."""

import lowbit
import numpy as np
from conftest import FIXTURES_DIRECTORY
from test_package import run_cli

BASE_DIRECTORY = FIXTURES_DIRECTORY / "qwen2-yarn"
ADAPTER_DIRECTORY = FIXTURES_DIRECTORY / "adapters" / "lora"
TOKEN_IDS = np.array([1, 2, 3])


def test_lora_option_matches_the_cli(tmp_path):
    run_cli("logits", BASE_DIRECTORY, "--lora", ADAPTER_DIRECTORY, "--ids", "1,2,3", "-o", tmp_path / "logits.npy")
    logits = lowbit.Model(BASE_DIRECTORY, lora=ADAPTER_DIRECTORY).logits(TOKEN_IDS)
    assert np.array_equal(logits, np.load(tmp_path / "logits.npy"))
    assert not np.allclose(logits, lowbit.Model(BASE_DIRECTORY).logits(TOKEN_IDS), atol=0.01)


def test_quantize_merges_the_adapter(tmp_path):
    lowbit.quantize(BASE_DIRECTORY, tmp_path / "package", lora=ADAPTER_DIRECTORY, format="int8", calibrate="none")
    arguments = ["--lora", ADAPTER_DIRECTORY, "--format", "int8", "--calibrate", "none"]
    run_cli("quantize", BASE_DIRECTORY, *arguments, "-o", tmp_path / "command")

    expected = lowbit.Model(BASE_DIRECTORY, lora=ADAPTER_DIRECTORY, quant="int8").logits(TOKEN_IDS)
    for name in ["package", "command"]:
        assert np.array_equal(lowbit.Model(tmp_path / name).logits(TOKEN_IDS), expected)
