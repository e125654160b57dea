"""Shared pytest fixtures: a tiny model with random weights, a scripted model, and a server for each."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
from protocol_support import API_KEY, MAX_CONTEXT_LENGTH, OTHER_API_KEY, TURNS
from scripted_model import create_scripted_model

FIXTURES_DIRECTORY = Path(__file__).parents[3] / "tests/fixtures"
LOWBIT_COMMAND = [sys.executable, "-m", "lowbit"]
TIMEOUT_SECONDS = 60
HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class RunningServer:
    process: subprocess.Popen
    url: str
    client: openai.OpenAI


def create_model(model_directory, chat_template=None, **config_overrides):
    """Writes a tiny model with random weights and a byte-level tokenizer to `model_directory`, and returns that path."""
    for name in ["qwen3-modelopt-nvfp4", "tokenizer"]:
        shutil.copytree(FIXTURES_DIRECTORY / name, model_directory, dirs_exist_ok=True, copy_function=shutil.copyfile)

    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_overrides))
    if chat_template:
        (model_directory / "chat_template.jinja").write_text(chat_template)
    return model_directory


def read_server_url(process):
    """Returns the URL that the server prints on startup. Kills `process` if that takes longer than the timeout."""
    watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
    watchdog.start()
    try:
        startup_output = ""
        for line in process.stderr:
            if line.startswith("listening on "):
                return line.split()[-1]
            startup_output += line
        pytest.fail(f"the server did not start:\n{startup_output}")
    finally:
        watchdog.cancel()


@contextlib.contextmanager
def start_server(*arguments, api_key="unused", log_filter=None):
    """Runs `lowbit serve` on a free port. `api_key` is the client's key, and `log_filter` is the value of RUST_LOG."""
    command = [*LOWBIT_COMMAND, "serve", *map(str, arguments), "--port", "0", "--threads", "1"]
    environment = {name: value for name, value in os.environ.items() if name != "RUST_LOG"}
    if log_filter:
        environment["RUST_LOG"] = log_filter

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = read_server_url(process)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=TIMEOUT_SECONDS)
            yield RunningServer(process, url, client)
        finally:
            process.kill()


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return create_model(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=1 << 20)


@pytest.fixture(scope="session")
def server(model_directory):
    encoder_directory = FIXTURES_DIRECTORY / "fanout/bert"
    fanout_directory = FIXTURES_DIRECTORY / "lowbit-v1-fanout/trained"
    with start_server(model_directory, "--encoder", encoder_directory, "--fanout", fanout_directory) as running_server:
        yield running_server


@pytest.fixture(scope="session")
def scripted_model_directory(tmp_path_factory):
    return create_scripted_model(tmp_path_factory.mktemp("models") / "scripted", TURNS, MAX_CONTEXT_LENGTH)


@pytest.fixture(scope="session")
def scripted_server(scripted_model_directory):
    arguments = ["--encoder", FIXTURES_DIRECTORY / "fanout/bert", "--api-key", API_KEY, "--api-key", OTHER_API_KEY]
    with start_server(scripted_model_directory, *arguments, api_key=API_KEY) as running_server:
        yield running_server
