"""Runs the GPU tests, and benchmarks random weights against cuBLAS. Needs an NVIDIA GPU, but no network."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import b1fo
import compare_splat
import numpy as np
import torch
from make_glm_shapes import make_matrix, save_shards

# The dimensions of Llama-3-8B.
HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 14336
VOCAB_SIZE = 128256
LAYER_COUNT = 32
HEAD_COUNT = 32
KV_HEAD_COUNT = 8
HEAD_DIM = 128

LLAMA_BENCHMARK_OPTIONS = [
    "--prompt 512 --generate 128",
    "--prompt 4096 --generate 0",
    "--prompt 16 --generate 128 --depth 4096",
    "--prompt 0 --generate 128 --batch 16",
]

# These match the sampling in examples/gpu_matmul.rs.
MICROSECONDS_PER_SAMPLE = 5e4
SAMPLE_COUNT = 5


def run_json_lines(*command: str) -> list[dict[str, Any]]:
    """Runs `command`, and parses each line of its standard output as JSON."""
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in output.splitlines()]


def build_executables() -> dict[str, str]:
    """Returns the path of each executable, by target name."""
    targets = ["--test", "gpu", "--example", "gpu_matmul", "--bin", "lowbit"]
    messages = run_json_lines("cargo", "build", "--release", "--workspace", "--message-format", "json", *targets)
    return {message["target"]["name"]: message["executable"] for message in messages if message.get("executable")}


def measure_cublas_microseconds(row_count: int, column_count: int, token_count: int) -> float:
    """Returns the median time of one BF16 matmul."""
    weights = torch.empty(row_count, column_count, dtype=torch.bfloat16).uniform_(-1, 1)
    inputs = torch.empty(token_count, column_count, dtype=torch.bfloat16).uniform_(-1, 1)

    def measure_sample(iteration_count: int) -> float:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(iteration_count):
            torch.nn.functional.linear(inputs, weights)
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / iteration_count)

    measure_sample(1)  # Warm-up.
    iteration_count = int(MICROSECONDS_PER_SAMPLE / measure_sample(4)) + 1
    return statistics.median(measure_sample(iteration_count) for _ in range(SAMPLE_COUNT))


def benchmark_matmuls(executable: str) -> None:
    print("| Format | Outputs x inputs | Tokens | lowbit, µs | cuBLAS, µs | Speedup | % of roofline |")
    for result in run_json_lines(executable):
        lowbit_microseconds = result["microseconds"]
        cublas_microseconds = measure_cublas_microseconds(result["rows"], result["cols"], result["tokens"])
        speedup = cublas_microseconds / lowbit_microseconds
        roofline_fraction = max(result["gbps"] / result["limit_gbps"], result["gmacs"] / result["limit_gmacs"])

        case = f"{result['format']} | {result['rows']} x {result['cols']} | {result['tokens']}"
        timings = f"{lowbit_microseconds:.1f} | {cublas_microseconds:.1f}"
        print(f"| {case} | {timings} | {speedup:.2f}x | {roofline_fraction:.0%} |")


def make_llama_layer(layer_index: int) -> dict[str, torch.Tensor]:
    tensors = {f"{norm}_layernorm.weight": torch.ones(HIDDEN_SIZE) for norm in ("input", "post_attention")}
    for name, head_count in {"q": HEAD_COUNT, "k": KV_HEAD_COUNT, "v": KV_HEAD_COUNT, "o": HEAD_COUNT}.items():
        tensors |= make_matrix("nvfp4", f"self_attn.{name}_proj", head_count * HEAD_DIM, HIDDEN_SIZE)
    for name in ("gate", "up"):
        tensors |= make_matrix("nvfp4", f"mlp.{name}_proj", INTERMEDIATE_SIZE, HIDDEN_SIZE)
    tensors |= make_matrix("nvfp4", "mlp.down_proj", HIDDEN_SIZE, INTERMEDIATE_SIZE)
    return {f"model.layers.{layer_index}.{name}": tensor for name, tensor in tensors.items()}


def write_random_llama(model_directory: Path) -> None:
    global_tensors = {"model.norm.weight": torch.ones(HIDDEN_SIZE)}
    for name in ("lm_head", "model.embed_tokens"):
        global_tensors |= make_matrix("bf16", name, VOCAB_SIZE, HIDDEN_SIZE)

    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYER_COUNT,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": INTERMEDIATE_SIZE,
        "vocab_size": VOCAB_SIZE,
        "num_attention_heads": HEAD_COUNT,
        "num_key_value_heads": KV_HEAD_COUNT,
        "max_position_embeddings": 8192,
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    }
    save_shards(model_directory, [*map(make_llama_layer, range(LAYER_COUNT)), global_tensors], config)


def run_benchmark(executable: str, model_path: Path, title: str, options: str) -> None:
    print(f"\n{title}, {options}", flush=True)
    subprocess.run([executable, "bench", str(model_path), *options.split()], check=True)


def benchmark_llama(executable: str, directory: Path, gpu_options: str) -> None:
    write_random_llama(directory)
    gpu_cases = [f"{options} {gpu_options}" for options in LLAMA_BENCHMARK_OPTIONS]
    cpu_cases = [f"--prompt 128 --generate 8 --repeat 1 --threads {count}" for count in (1, os.cpu_count())]
    for options in gpu_cases + cpu_cases:
        run_benchmark(executable, directory, "Llama-3-8B's shape in NVFP4", options)


def benchmark_fanout(executable: str, directory: Path, gpu_options: str) -> None:
    shape = b1fo.Shape(
        hidden_size=512, embedding_size=768, layer_count=4, head_count=8, intermediate_size=2048, direction_count=10
    )
    model_path = directory / "model.bin"
    model_path.write_bytes(b1fo.serialize_model(shape, b1fo.create_random_state(shape, np.random.default_rng(0))))
    run_benchmark(executable, model_path, "Fan-out", f"--batch 1024 {gpu_options}")


def benchmark_splat(executable: str, directory: Path, gpu_options: str) -> None:
    compare_splat.write_random_model(directory)
    run_benchmark(executable, directory, "Idol Turbo", gpu_options)

    arguments = [str(directory / "photo.jpg"), "-o", str(directory / "object.ply"), "--model", str(directory)]
    report = run_json_lines(executable, "splat", *arguments, "--no-preview", "--json", *gpu_options.split())[0]
    print(report["objects"][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--built", type=Path, help="a directory with the executables gpu, gpu_matmul and lowbit")
    build_directory = parser.parse_args().built
    if build_directory:
        executables = {path.name: str(path) for path in build_directory.iterdir()}
    else:
        executables = build_executables()

    torch.set_default_device("cuda")
    torch.manual_seed(0)
    subprocess.run([executables["gpu"]], check=True)
    benchmark_matmuls(executables["gpu_matmul"])

    fastest_isa = run_json_lines(executables["lowbit"], "inspect", "--json")[0]["gpus"][0]["isas"][0]
    for benchmark_family in (benchmark_llama, benchmark_fanout, benchmark_splat):
        with tempfile.TemporaryDirectory() as directory:
            benchmark_family(executables["lowbit"], Path(directory), f"--device gpu --isa {fastest_isa}")


if __name__ == "__main__":
    main()
