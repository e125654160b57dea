"""Runs `quantize` and `serve` on a tiny fixture, to check a build of the command on any operating system.

Usage: python scripts/smoke_test.py PROGRAM
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path
from typing import Any

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "tests/fixtures"
TIMEOUT_SECONDS = 300
# A short context shortens the calibration text.
CONTEXT_LENGTH = 64
TOKEN_COUNT = 4

if sys.platform == "win32":
    # Ctrl-Break goes to a whole process group, so the server needs its own.
    CREATION_FLAGS = subprocess.CREATE_NEW_PROCESS_GROUP
    SHUTDOWN_SIGNAL = signal.CTRL_BREAK_EVENT
else:
    CREATION_FLAGS = 0
    SHUTDOWN_SIGNAL = signal.SIGTERM


def create_model(model_directory: Path) -> None:
    for name in ["llama-bf16", "tokenizer"]:
        shutil.copytree(FIXTURES_DIRECTORY / name, model_directory, dirs_exist_ok=True)
    config_path = model_directory / "config.json"
    config = json.loads(config_path.read_bytes()) | {"max_position_embeddings": CONTEXT_LENGTH}
    config_path.write_text(json.dumps(config))


def run_command(program: str, *arguments: object) -> Any:
    """Runs the command with `--json`, and returns its parsed result."""
    command = [program, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=TIMEOUT_SECONDS).stdout)


def request_completion(program: str, model_directory: Path, prompt: str) -> Any:
    """Starts a server, returns its greedy completion of `prompt`, and checks that it shuts down cleanly."""
    command = [program, "serve", str(model_directory), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", creationflags=CREATION_FLAGS) as server:
        watchdog = threading.Timer(TIMEOUT_SECONDS, server.kill)
        watchdog.start()
        try:
            assert server.stderr is not None
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if line.startswith("listening on "):
                    break
            else:
                sys.exit("the server exited before it started listening")

            body = json.dumps({"prompt": prompt, "max_tokens": TOKEN_COUNT, "temperature": 0}).encode()
            url = f"{line.split()[-1]}/v1/completions"
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                completion = json.load(response)

            server.send_signal(SHUTDOWN_SIGNAL)
            assert server.wait(TIMEOUT_SECONDS) == 0, f"the server exited with status {server.returncode}"
            return completion
        finally:
            watchdog.cancel()
            server.kill()


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    # Windows cannot start a relative path that has forward slashes.
    program = os.path.abspath(sys.argv[1])

    with tempfile.TemporaryDirectory() as directory:
        source_directory = Path(directory, "source")
        output_directory = Path(directory, "quantized")
        create_model(source_directory)
        # Replacing an empty directory differs between operating systems.
        output_directory.mkdir()

        report = run_command(program, "quantize", source_directory, "-o", output_directory)
        assert report["calibration_tokens"] > 0, report
        assert sorted(os.listdir(directory)) == ["quantized", "source"], os.listdir(directory)

        expected = run_command(
            program, "run", output_directory, "--raw", "-p", "Hi", "-n", TOKEN_COUNT, "--temperature", 0
        )
        completion = request_completion(program, output_directory, "Hi")
        assert completion["choices"][0]["text"] == expected["text"], (completion, expected)
    print("quantize and serve work")


if __name__ == "__main__":
    main()
