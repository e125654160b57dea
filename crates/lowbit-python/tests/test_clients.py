"""Runs the tool loops of `scripts/check_clients.py` for the official SDKs, against the scripted model."""

import subprocess
import sys
from pathlib import Path

SCRIPT_PATH = Path(__file__).parents[3] / "scripts/check_clients.py"
OFFICIAL_CLIENTS = ["openai-chat", "openai-responses", "anthropic", "ollama"]
# Importing the SDKs takes about a minute on a loaded machine.
TIMEOUT_SECONDS = 600


def test_official_sdks_finish_a_two_tool_loop(scripted_model_directory):
    command = [sys.executable, SCRIPT_PATH, scripted_model_directory, "--threads=1", "--clients", *OFFICIAL_CLIENTS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    # Each client runs once without streaming, and once with it.
    assert result.stdout.count("It is raining at 14:35.") == 2 * len(OFFICIAL_CLIENTS)
