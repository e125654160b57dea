"""Runs `lowbit serve` for the scripts that measure and check it."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Self

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# `LOWBIT` names an executable to run instead of the `lowbit` Python package.
LOWBIT_COMMAND = [os.environ["LOWBIT"]] if "LOWBIT" in os.environ else [sys.executable, "-m", "lowbit"]
TIMEOUT_SECONDS = 600


class Server:
    """A `lowbit serve` subprocess on a free loopback port. Its log is copied to standard error."""

    def __init__(self, *arguments: str | Path) -> None:
        command = [*LOWBIT_COMMAND, "serve", *map(str, arguments), "--port=0"]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert self.process.stderr
        for line in self.process.stderr:
            if line.startswith("listening on "):
                self.address = line.split("//")[1].strip()
                break
            sys.stderr.write(line)
        else:
            raise RuntimeError(f"the server exited with status {self.process.wait()}")
        threading.Thread(target=shutil.copyfileobj, args=(self.process.stderr, sys.stderr), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        assert self.process.wait() == 0


def send_request(address: str, path: str, body: Any = None, **headers: str) -> http.client.HTTPConnection:
    """Sends `body` as JSON, or a GET request if it is None, and returns the connection without reading from it."""
    connection = http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)
    connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
    return connection


def fetch_body(address: str, path: str, body: Any = None, **headers: str) -> bytes:
    """Sends a request as `send_request` does, and returns the response's body. Any status but 200 is an error."""
    with contextlib.closing(send_request(address, path, body, **headers)) as connection:
        response = connection.getresponse()
        response_body = response.read()
    if response.status != http.HTTPStatus.OK:
        raise RuntimeError(f"{path} returned status {response.status}: {response_body[:300]!r}")
    return response_body
