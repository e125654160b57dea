"""Applies each of several heavy loads to a new server, and measures what its other clients experience.

For each load, it prints the largest gap between the tokens of another stream, the largest latency of `/health`, the
largest latency of a minimal request, and the server's peak memory. It fails if a gap exceeds 0.5 s or `/health` exceeds
0.1 s. It needs Linux and an otherwise idle machine.
"""

import argparse
import contextlib
import itertools
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowbit_server import SMALL_MODEL, Server, fetch_body, send_request

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKEN_GAP_SECONDS = 0.5
MAX_HEALTH_SECONDS = 0.1
HEALTH_INTERVAL_SECONDS = 0.05
SHORT_REQUEST_INTERVAL_SECONDS = 1.0
# The duration of the loads that do not end by themselves.
HOLD_SECONDS = 10
IDLE_CONNECTION_COUNT = 900

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
EMBEDDINGS_PATH = "/v1/embeddings"
STORY_REQUEST = {"messages": [{"role": "user", "content": "Tell me a story."}], "temperature": 1, "seed": 1}
LOGPROBS_REQUEST = STORY_REQUEST | {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}
OBSERVED_REQUEST = {
    "prompt": "Once upon a time",
    "max_tokens": 2000,
    "temperature": 1,
    "seed": 1,
    "ignore_eos": True,
    "stream": True,
}
# It has ten tokens.
SENTENCE = " The quick brown fox jumps over the lazy dog."


@dataclass(frozen=True)
class Load:
    """`apply` takes the server's address. `short_path` is the route of the minimal request that competes with it."""

    apply: Callable[[str], object]
    short_path: str = COMPLETIONS_PATH


def create_request_load(path: str, body: Any) -> Callable[[str], bytes]:
    return lambda address: fetch_body(address, path, body)


def hold_idle_connections(address: str) -> None:
    host, port = address.split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(IDLE_CONNECTION_COUNT):
            stack.enter_context(socket.create_connection((host, int(port))))
        time.sleep(HOLD_SECONDS)


def hold_unread_stream(address: str) -> None:
    with contextlib.closing(send_request(address, CHAT_PATH, LOGPROBS_REQUEST | {"n": 128, "stream": True})):
        time.sleep(3 * HOLD_SECONDS)


LARGE_ENUM = {"enum": [f"{index * 2654435761 % 2**32:08x} product number {index}" for index in range(5000)]}
LOADS = {
    "none": Load(lambda _: time.sleep(HOLD_SECONDS)),
    "logprobs": Load(create_request_load(CHAT_PATH, LOGPROBS_REQUEST | {"n": 16, "max_tokens": 1000})),
    "choices": Load(create_request_load(CHAT_PATH, STORY_REQUEST | {"n": 128, "max_tokens": 32, "ignore_eos": True})),
    "embeddings": Load(create_request_load(EMBEDDINGS_PATH, {"input": [SENTENCE * 24] * 512}), EMBEDDINGS_PATH),
    "idle": Load(hold_idle_connections),
    "enum": Load(create_request_load(CHAT_PATH, STORY_REQUEST | {"n": 128, "schema": LARGE_ENUM})),
    "unread": Load(hold_unread_stream),
    "prefill": Load(create_request_load(COMPLETIONS_PATH, {"prompt": SENTENCE * 800, "max_tokens": 1})),
    "echo": Load(create_request_load(COMPLETIONS_PATH, {"prompt": SENTENCE * 400, "echo": True, "logprobs": 20})),
}
SHORT_REQUESTS = {COMPLETIONS_PATH: {"prompt": "Hello", "max_tokens": 1}, EMBEDDINGS_PATH: {"input": "Hello"}}


def measure_max_token_gap(address: str, has_started: threading.Event, should_stop: threading.Event) -> float:
    """Streams one completion after another, and returns the longest wait for a chunk after the very first."""
    chunk_times = []
    while True:
        with contextlib.closing(send_request(address, COMPLETIONS_PATH, OBSERVED_REQUEST)) as connection:
            for _ in filter(lambda line: line.startswith(b"data: {"), connection.getresponse()):
                chunk_times.append(time.perf_counter())
                has_started.set()
                if should_stop.is_set():
                    return max(later - earlier for earlier, later in itertools.pairwise(chunk_times))


def measure_max_latency(address: str, path: str, body: Any, interval: float, should_stop: threading.Event) -> float:
    """Sends a request on a new connection after every `interval` seconds, and returns the longest latency."""
    max_latency = 0.0
    while not should_stop.wait(interval):
        start_time = time.perf_counter()
        fetch_body(address, path, body)
        max_latency = max(max_latency, time.perf_counter() - start_time)
    return max_latency


def read_peak_megabytes(server: Server) -> float:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def check_load(name: str, server: Server) -> bool:
    """Applies a load and prints its row. Returns whether the other clients' latencies were within their limits."""
    load = LOADS[name]
    address = server.address
    has_started = threading.Event()
    should_stop = threading.Event()

    with ThreadPoolExecutor() as pool:
        token_gap = pool.submit(measure_max_token_gap, address, has_started, should_stop)
        has_started.wait(HOLD_SECONDS)
        health = pool.submit(measure_max_latency, address, "/health", None, HEALTH_INTERVAL_SECONDS, should_stop)
        short_request = (load.short_path, SHORT_REQUESTS[load.short_path], SHORT_REQUEST_INTERVAL_SECONDS)
        short = pool.submit(measure_max_latency, address, *short_request, should_stop)

        start_time = time.perf_counter()
        try:
            load.apply(address)
        finally:
            should_stop.set()
        duration = time.perf_counter() - start_time

    latencies = " | ".join(f"{future.result():.3f} s" for future in [token_gap, health, short])
    print(f"| {name} | {duration:.1f} s | {latencies} | {read_peak_megabytes(server):.0f} MB |", flush=True)
    return token_gap.result() < MAX_TOKEN_GAP_SECONDS and health.result() < MAX_HEALTH_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", action="append", choices=LOADS, help="load to apply; may be repeated (default: all)")
    parser.add_argument("--model", default=SMALL_MODEL, help="language model with a context of at least 8,192 tokens")
    arguments = parser.parse_args()

    print("| Load | Duration | Token gap | `/health` | Minimal request | Peak memory |\n|---|---|---|---|---|---|")
    failed_names = []
    for name in arguments.load or LOADS:
        encoder_flags = ["--encoder", ENCODER] if LOADS[name].short_path == EMBEDDINGS_PATH else []
        with Server(arguments.model, *encoder_flags) as server:
            if not check_load(name, server):
                failed_names.append(name)
    if failed_names:
        sys.exit(f"a latency exceeded its limit under these loads: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
