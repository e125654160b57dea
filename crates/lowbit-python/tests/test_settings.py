"""Tests that the package and the server obey a model's generation settings, and the options that extend them."""

import json
import subprocess

import lowbit
import numpy as np
import pytest
from conftest import FIXTURES_DIRECTORY, HELLO_MESSAGES, LOWBIT_COMMAND, TIMEOUT_SECONDS, create_model, start_server

# The IDs of the letters d, e and f.
D, E, F = 70, 71, 72
# Without further settings, the model generates "defdef".
CYCLE_SETTINGS = {"sequence_bias": [[[D], 50.0], [[D, E], 99.0], [[E, F], 99.0]], "max_new_tokens": 6}
REQUEST_CASES = [
    ({}, "defdef"),
    ({"stop_token_ids": [F]}, "de"),
    ({"bad_words": ["ef"]}, "dedede"),
    ({"allowed_token_ids": [D, F]}, "dddddd"),
    ({"stop_token_ids": [E], "min_tokens": 3}, "ddd"),
]


def create_model_with_settings(directory, settings):
    create_model(directory)
    (directory / "generation_config.json").write_text(json.dumps(settings))
    return directory


def test_package_applies_model_and_request_settings(tmp_path):
    model = lowbit.Model(create_model_with_settings(tmp_path, CYCLE_SETTINGS), threads=1)
    for settings, expected in REQUEST_CASES:
        assert model.generate("Hi", **settings) == expected


def test_server_applies_model_and_request_settings(tmp_path):
    with start_server(create_model_with_settings(tmp_path, CYCLE_SETTINGS)) as server:
        for settings, expected in REQUEST_CASES:
            completion = server.client.chat.completions.create(model="", messages=HELLO_MESSAGES, extra_body=settings)
            assert completion.choices[0].message.content == expected


def test_unsupported_setting_is_named_at_startup(tmp_path):
    create_model_with_settings(tmp_path, {"guidance_scale": 2.0})
    with pytest.raises(lowbit.Error, match="guidance_scale"):
        lowbit.Model(tmp_path, threads=1)

    command = [*LOWBIT_COMMAND, "serve", tmp_path, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    assert result.returncode == 1
    assert "guidance_scale" in result.stderr


def test_kv_cache_selects_the_precision():
    def compute_logits(**options):
        return lowbit.Model(FIXTURES_DIRECTORY / "llama-bf16", threads=1, **options).logits([5, 6, 7])

    assert np.array_equal(compute_logits(), compute_logits(kv_cache="8bit"))
    assert not np.array_equal(compute_logits(), compute_logits(kv_cache="16bit"))
    with pytest.raises(ValueError, match="auto, 8bit or 16bit"):
        compute_logits(kv_cache="4bit")
