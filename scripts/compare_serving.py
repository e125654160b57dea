"""Benchmarks batching, speculative decoding and long contexts against llama.cpp, and compares lowbit's interfaces.

It requires the `lowbit` Python package and the requirements of scripts/compare.py. `soak` does not use llama.cpp.
"""

import argparse
import contextlib
import functools
import http.client
import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import lowbit
import lowbit_server
from compare import (
    DEFAULT_WORK_DIRECTORY,
    FOUR_BIT_TYPES,
    SMALL_MODEL_FOUR_BIT_TYPES,
    build_llama_cpp,
    download_model,
    prepare_gguf,
)
from llama_cpp import run_command
from lowbit_server import LOWBIT_COMMAND

MODEL_FLAGS = ["--quant", "nvfp4", "--threads", "2"]
FLASH_ATTENTION_MODES = ["on", "off"]
REPETITION_COUNT = 3
GENERATED_TOKEN_COUNT = 128
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a short email asking my landlord to repair the heating.",
    "What were the main causes of the French Revolution?",
    "Suggest a three-day plan for visiting Lisbon.",
    "Tell me a story about a lighthouse keeper.",
    "How do vaccines work?",
    "Give me a recipe for lentil soup.",
]
# This prompt has about 2,000 tokens.
LONG_PROMPT = " ".join(PROMPTS * 26)

SOAK_REQUEST_COUNT = 2000
SOAK_CLIENT_COUNT = 32
SOAK_PROMPT_COUNT = 100
SOAK_REPORT_INTERVAL = 250
SOAK_SCENARIO_WEIGHTS = {"malformed": 1, "disconnect": 1, "disconnect_stream": 1, "complete": 7}


class Server(lowbit_server.Server):
    """A server with methods for chat requests."""

    def send_request(self, body: str) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address)
        connection.request("POST", "/v1/chat/completions", body)
        return connection

    def complete_chat(self, *turns: str, **parameters: Any) -> Any:
        return json.load(self.send_request(build_request_body(*turns, **parameters)).getresponse())

    def stream_chat(self, prompt: str) -> Iterator[str]:
        lines = self.send_request(build_request_body(prompt, stream=True, ignore_eos=True)).getresponse()
        return (line.decode() for line in lines if line.startswith(b"data: {"))


def build_request_body(*turns: str, **parameters: Any) -> str:
    """Builds a greedy chat request. `turns` alternate between the user and the assistant."""
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": turn} for turn in turns]
    return json.dumps({"messages": messages, "temperature": 0, "max_tokens": GENERATED_TOKEN_COUNT} | parameters)


def get_content(response: Any) -> str:
    return str(response["choices"][0]["message"]["content"])


def run_lowbit(*arguments: str | Path) -> Any:
    return json.loads(run_command(*LOWBIT_COMMAND, *arguments, "--json"))


def run_llama_bench(
    work_directory: Path, model_name: str, quant_type: str, flash_attention: str, *size_flags: str
) -> list[float]:
    """Returns the tokens per second of each test that `size_flags` selects."""
    binary = build_llama_cpp(work_directory, "native") / "llama-bench"
    gguf_path = prepare_gguf(work_directory, model_name, quant_type)
    output = run_command(
        binary, "-m", gguf_path, "-t", "2", "-r", "1", "-fa", flash_attention, "-o", "json", *size_flags
    )
    return [result["avg_ts"] for result in json.loads(output)]


def measure_stream_throughput(*streams: Iterator[str]) -> float:
    """Reads `streams` concurrently, and returns their total tokens per second since the first token of any."""

    def record_token_times(stream: Iterator[str]) -> list[float]:
        return [time.perf_counter() for _ in stream]

    with ThreadPoolExecutor(len(streams)) as pool:
        token_times = list(itertools.chain.from_iterable(pool.map(record_token_times, streams)))
    return len(streams) * (GENERATED_TOKEN_COUNT - 1) / (max(token_times) - min(token_times))


def print_interleaved_medians(**benchmarks: Callable[[], float]) -> None:
    """Runs `benchmarks` round-robin, so that machine load affects them equally, and prints each median."""
    samples: dict[str, list[float]] = {name: [] for name in benchmarks}
    for _ in range(REPETITION_COUNT):
        for name, benchmark in benchmarks.items():
            samples[name].append(benchmark())
    print({name: round(statistics.median(values), 1) for name, values in samples.items()}, flush=True)


def select_fastest_configuration(benchmark: Callable[[str, str], float]) -> Callable[[], float]:
    """Binds a llama.cpp `benchmark` to its fastest 4-bit quantization type and flash attention mode."""
    configurations = itertools.product(FOUR_BIT_TYPES, FLASH_ATTENTION_MODES)
    throughputs = {configuration: round(benchmark(*configuration), 1) for configuration in configurations}
    print(throughputs, flush=True)
    return functools.partial(benchmark, *max(throughputs, key=lambda configuration: throughputs[configuration]))


def benchmark_batching(work_directory: Path) -> None:
    """Measures the total decode throughput of eight concurrent sequences."""

    def benchmark_llama_cpp(quant_type: str, flash_attention: str) -> float:
        binary = build_llama_cpp(work_directory, "native") / "llama-batched-bench"
        gguf_path = prepare_gguf(work_directory, "1.7B", quant_type)
        flags = ["-t", "2", "-c", "2048", "-npp", "64", "-ntg", "64", "-npl", "8", "--output-format", "jsonl"]
        output = run_command(binary, "-m", gguf_path, "-fa", flash_attention, *flags)
        return float(re.findall(r'"speed_tg": ([\d.]+)', output)[0])

    model_directory = download_model("1.7B")
    bench_flags = [*MODEL_FLAGS, "--batch=8", "--depth=64", "--prompt=0", "--repeat=1"]
    with Server(model_directory, *MODEL_FLAGS, "--no-speculation") as server:
        print_interleaved_medians(
            llama_cpp=select_fastest_configuration(benchmark_llama_cpp),
            bench=lambda: run_lowbit("bench", model_directory, *bench_flags)["generate_tps"],
            http=lambda: measure_stream_throughput(*map(server.stream_chat, PROMPTS)),
        )


def benchmark_speculation(work_directory: Path) -> None:
    """Measures decode throughput with and without a draft model, then time to first token over two chat turns."""

    def measure_decode_throughput(server: Server, prompt: str) -> float:
        # The first request fills the prefix cache, so the timed request excludes prefill.
        server.complete_chat(prompt, max_tokens=1)
        start_time = time.perf_counter()
        token_count = server.complete_chat(prompt)["usage"]["completion_tokens"]
        return float(token_count / (time.perf_counter() - start_time))

    def benchmark_llama_cpp(quant_type: str, flash_attention: str) -> float:
        return run_llama_bench(work_directory, "1.7B", quant_type, flash_attention, "-p", "0", "-n", "64")[0]

    run_reference = select_fastest_configuration(benchmark_llama_cpp)
    model_directory = download_model("1.7B")
    with (
        Server(model_directory, *MODEL_FLAGS, "--no-speculation") as baseline_server,
        Server(model_directory, *MODEL_FLAGS, "--draft", download_model("135M")) as speculative_server,
    ):
        samples: dict[str, list[float]] = {"llama_cpp": [], "baseline": [], "speculative": []}
        for prompt in PROMPTS:
            samples["llama_cpp"].append(run_reference())
            samples["baseline"].append(measure_decode_throughput(baseline_server, prompt))
            samples["speculative"].append(measure_decode_throughput(speculative_server, prompt))
        for name, values in samples.items():
            print(f"{name}: {statistics.harmonic_mean(values):.1f}, from {min(values):.1f} to {max(values):.1f}")

        turns = [LONG_PROMPT]
        for _ in range(2):
            start_time = time.perf_counter()
            usage = speculative_server.complete_chat(*turns, max_tokens=1)["usage"]
            print({"seconds_to_first_token": time.perf_counter() - start_time, **usage}, flush=True)
            turns += [get_content(speculative_server.complete_chat(*turns, max_tokens=32)), "Go on."]


def benchmark_long_context(work_directory: Path) -> None:
    """Measures prefill and decode throughput with 4,096 tokens in the KV cache."""
    size_flags = ["-d", "4096", "-p", "512", "-n", "64"]
    for quant_type, flash_attention in itertools.product(SMALL_MODEL_FOUR_BIT_TYPES, FLASH_ATTENTION_MODES):
        reference = run_llama_bench(work_directory, "360M", quant_type, flash_attention, *size_flags)
        report = run_lowbit("bench", download_model("360M"), *MODEL_FLAGS, "--depth=4096", "--repeat=1")
        throughputs = [report["prompt_tps"], report["generate_tps"]]
        print({f"{quant_type}, flash attention {flash_attention}": reference, "lowbit": throughputs}, flush=True)


def benchmark_interfaces(_work_directory: Path) -> None:
    """Measures single-sequence decode throughput through the CLI, the HTTP server and the Python package."""
    model_directory = download_model("1.7B")
    model = lowbit.Model(model_directory, quant="nvfp4", threads=2)
    prompt = "Tell me a story about a lighthouse keeper."
    messages = [{"role": "user", "content": prompt}]
    run_flags = [*MODEL_FLAGS, "-p", prompt, f"-n={GENERATED_TOKEN_COUNT}", "--temperature=0", "--ignore-eos"]

    with Server(model_directory, *MODEL_FLAGS) as server:
        print_interleaved_medians(
            command=lambda: run_lowbit("run", model_directory, *run_flags)["generate_tps"],
            server=lambda: measure_stream_throughput(server.stream_chat(prompt)),
            python=lambda: measure_stream_throughput(
                model.stream(messages, max_tokens=GENERATED_TOKEN_COUNT, temperature=0, ignore_eos=True)
            ),
        )


def run_soak_test(_work_directory: Path) -> None:
    """Checks outputs and prints memory use under concurrent load with malformed requests and disconnects. Linux only."""
    model_directory = download_model("135M")
    # The prompts share prefixes of different lengths, to exercise the prefix cache.
    prompts = [" ".join(PROMPTS[: index % 9]) + f" Number {index}." for index in range(SOAK_PROMPT_COUNT)]
    bodies = [build_request_body(prompt, max_tokens=1 + index % 12) for index, prompt in enumerate(prompts)]

    def fetch_content(server: Server, body: str) -> str:
        return get_content(json.load(server.send_request(body).getresponse()))

    with Server(model_directory, *MODEL_FLAGS, "--no-speculation") as reference_server:
        expected_contents = [fetch_content(reference_server, body) for body in bodies]

    def run_scenario(server: Server, request_index: int) -> None:
        rng = random.Random(request_index)
        [scenario] = rng.choices(list(SOAK_SCENARIO_WEIGHTS), list(SOAK_SCENARIO_WEIGHTS.values()))
        prompt_index = rng.randrange(SOAK_PROMPT_COUNT)
        body = bodies[prompt_index]

        if scenario == "malformed":
            truncated_body = body[: rng.randrange(len(body))]
            assert server.send_request(truncated_body).getresponse().status == 400
        elif scenario == "complete":
            assert fetch_content(server, body) == expected_contents[prompt_index], body
        else:
            long_body = build_request_body(
                prompts[prompt_index], stream=scenario == "disconnect_stream", max_tokens=500
            )
            with contextlib.closing(server.send_request(long_body)):
                time.sleep(rng.random())

        if (request_index + 1) % SOAK_REPORT_INTERVAL == 0:
            print(request_index + 1, re.findall(r"VmRSS.*", Path(f"/proc/{server.process.pid}/status").read_text()))

    with (
        Server(model_directory, *MODEL_FLAGS, "--cache=100MB") as server,
        ThreadPoolExecutor(SOAK_CLIENT_COUNT) as pool,
    ):
        list(pool.map(functools.partial(run_scenario, server), range(SOAK_REQUEST_COUNT)))
    print(f"{SOAK_REQUEST_COUNT} requests; every completed output matched its unbatched reference")


ACTIONS: dict[str, Callable[[Path], None]] = {
    "batches": benchmark_batching,
    "drafts": benchmark_speculation,
    "depth": benchmark_long_context,
    "interfaces": benchmark_interfaces,
    "soak": run_soak_test,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("actions", nargs="+", choices=ACTIONS, help="benchmarks to run")
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK_DIRECTORY, help="directory for builds and GGUF files")
    arguments = parser.parse_args()

    for action in arguments.actions:
        ACTIONS[action](arguments.work)


if __name__ == "__main__":
    main()
