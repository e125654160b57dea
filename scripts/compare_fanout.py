"""Verifies the B1FO model against NumPy, and benchmarks it, the binary matmul and the text encoder against baselines.

Build with `cargo build --release --workspace --bins --examples`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import b1fo
import numpy as np
import torch
from score_fanout import LOWBIT_PATH, read_wordnet, run_lowbit
from torch.nn import functional

RNG = np.random.default_rng(0)
THREAD_COUNT = 2
ROUND_COUNT = 3
MIN_MEASUREMENT_SECONDS = 0.3

RANDOM_MODEL_COUNT = 30
QUERIES_PER_MODEL = 9
TOLERANCE = 1e-4
# A query may exceed TOLERANCE only if one of its binarized values is this close to zero, where rounding can flip it.
MAX_FLIPPABLE_MARGIN = 2e-6

BENCHMARK_SHAPE = b1fo.Shape(
    hidden_size=512, embedding_size=768, layer_count=4, head_count=8, intermediate_size=2048, direction_count=10
)
MAX_BATCH_SIZE = 256
ENCODER_BATCH_SIZE = 32
# The encoder's name, the number of glosses in one text, and the number of texts.
ENCODER_BENCHMARKS = [("all-MiniLM-L6-v2", 1, 1024), ("all-MiniLM-L6-v2", 10, 96), ("all-mpnet-base-v2", 1, 256)]


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the mean duration of `function` over at least MIN_MEASUREMENT_SECONDS."""
    start = time.perf_counter()
    call_count = 0
    while call_count == 0 or time.perf_counter() - start < MIN_MEASUREMENT_SECONDS:
        function()
        call_count += 1
    return (time.perf_counter() - start) / call_count


def measure_interleaved(*measurements: Callable[[], float]) -> list[float]:
    """Return the median of each measurement over ROUND_COUNT interleaved rounds."""
    rounds = [[measure() for measure in measurements] for _ in range(ROUND_COUNT)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def create_random_shape() -> b1fo.Shape:
    hidden_word_count = int(RNG.integers(1, 9))
    return b1fo.Shape(
        hidden_size=32 * hidden_word_count,
        embedding_size=int(RNG.integers(1, 300)),
        layer_count=int(RNG.integers(1, 4)),
        head_count=int(RNG.choice([1, hidden_word_count, 8])),
        intermediate_size=32 * int(RNG.integers(1, 20)),
        direction_count=int(RNG.integers(1, 20)),
    )


def verify_model(temporary_directory: Path) -> None:
    """Compare lowbit with the NumPy reference, for random models on every available instruction set."""
    model_path = temporary_directory / "model.bin"
    queries_path = temporary_directory / "queries.npy"
    noise_path = temporary_directory / "noise.npy"
    output_path = temporary_directory / "directions.npy"
    flags = ["--queries", queries_path, "--noise", noise_path, "-o", output_path, "--precise"]

    max_error = 0.0
    sign_flip_count = 0
    for _ in range(RANDOM_MODEL_COUNT):
        shape = create_random_shape()
        state = b1fo.create_random_state(shape, RNG)
        queries = RNG.standard_normal((QUERIES_PER_MODEL, shape.embedding_size), np.float32)
        noise = RNG.standard_normal((QUERIES_PER_MODEL, shape.direction_count, shape.embedding_size), np.float32)
        model_path.write_bytes(b1fo.serialize_model(shape, state))
        np.save(queries_path, queries)
        np.save(noise_path, noise)

        expected, sign_margins = b1fo.run_forward_pass(shape, state, queries, noise)
        for isa in run_lowbit("inspect")["available_isas"]:
            run_lowbit("fanout", "run", model_path, *flags, "--isa", isa)
            errors = np.abs(np.load(output_path) - expected).max(axis=(1, 2))
            if (sign_margins[errors > TOLERANCE] > MAX_FLIPPABLE_MARGIN).any():
                sys.exit(f"{shape} differs from the reference on {isa}")
            max_error = max(max_error, errors[errors <= TOLERANCE].max())
            sign_flip_count += (errors > TOLERANCE).sum()

    print(f"{RANDOM_MODEL_COUNT} models agree within {max_error:.1e}")
    print(f"{sign_flip_count} results differ because a binarized value is within rounding error of zero")


def build_torch_network(shape: b1fo.Shape, state: b1fo.StateDict, dtype: torch.dtype) -> Callable[[int], torch.Tensor]:
    """Return a function that runs one batch in PyTorch, with binarized weights and without the time embedding."""
    tensors = {}
    for name, values in state.items():
        is_binary = name.endswith("linear.weight")
        tensors[name] = torch.from_numpy(np.sign(values) / values.shape[1] ** 0.5 if is_binary else values).to(dtype)
    noise = torch.randn(MAX_BATCH_SIZE, shape.direction_count, shape.embedding_size).to(dtype)
    queries = torch.randn(MAX_BATCH_SIZE, 1, shape.embedding_size).to(dtype)

    def apply_linear(module: str, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, tensors[f"{module}.weight"], tensors[f"{module}.bias"])

    def apply_layer_norm(module: str, inputs: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(
            inputs, [shape.hidden_size], tensors[f"{module}.weight"], tensors[f"{module}.bias"]
        )

    def project_heads(module: str, inputs: torch.Tensor) -> torch.Tensor:
        return apply_linear(module, inputs).unflatten(-1, (shape.head_count, -1)).transpose(1, 2)

    def apply_attention(module: str, inputs: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        query = project_heads(f"{module}.q_proj.linear", inputs)
        key = project_heads(f"{module}.k_proj.linear", context)
        value = project_heads(f"{module}.v_proj.linear", context)
        output = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return apply_linear(f"{module}.out_proj.linear", output.sign())

    def run_batch(batch_size: int) -> torch.Tensor:
        hidden = apply_linear("input_projection", noise[:batch_size]) + tensors["position"]
        context = apply_linear("query_projection", queries[:batch_size]).sign()
        for layer_index in range(shape.layer_count):
            prefix = f"layers.{layer_index}"
            signs = apply_layer_norm(f"{prefix}.norm1", hidden).sign()
            hidden += apply_attention(f"{prefix}.self_attn", signs, signs)
            signs = apply_layer_norm(f"{prefix}.norm2", hidden).sign()
            hidden += apply_attention(f"{prefix}.cross_attn", signs, context)
            signs = apply_layer_norm(f"{prefix}.norm3", hidden).sign()
            intermediate = functional.gelu(apply_linear(f"{prefix}.mlp.fc1.linear", signs))
            hidden += apply_linear(f"{prefix}.mlp.fc2.linear", intermediate.sign())
        output = apply_linear("output_projection", apply_layer_norm("final_norm", hidden))
        return functional.normalize(noise[:batch_size] + output, dim=-1)

    return run_batch


def benchmark_model(temporary_directory: Path) -> None:
    model_path = temporary_directory / "model.bin"
    state = b1fo.create_random_state(BENCHMARK_SHAPE, RNG)
    model_path.write_bytes(b1fo.serialize_model(BENCHMARK_SHAPE, state))
    run_float32 = build_torch_network(BENCHMARK_SHAPE, state, torch.float32)
    run_bfloat16 = build_torch_network(BENCHMARK_SHAPE, state, torch.bfloat16)

    def measure_lowbit(batch_size: int, key: str) -> float:
        report = run_lowbit("bench", model_path, "--batch", batch_size, "--threads", THREAD_COUNT, "--repeat", 1)
        return float(report[key])

    print("| Batch | PyTorch, float32 | PyTorch, BF16 | lowbit | Speedups | % of popcount roofline |")
    for batch_size in (1, MAX_BATCH_SIZE):
        float32_seconds, bfloat16_seconds, lowbit_latency, roofline_throughput = measure_interleaved(
            partial(measure_seconds, partial(run_float32, batch_size)),
            partial(measure_seconds, partial(run_bfloat16, batch_size)),
            partial(measure_lowbit, batch_size, "microseconds_per_query"),
            partial(measure_lowbit, batch_size, "limit_queries_per_second"),
        )
        # Latencies are in microseconds per query.
        float32_latency = 1e6 * float32_seconds / batch_size
        bfloat16_latency = 1e6 * bfloat16_seconds / batch_size
        latencies = f"{float32_latency:.0f} | {bfloat16_latency:.0f} | {lowbit_latency:.0f}"
        speedups = f"{float32_latency / lowbit_latency:.1f}x, {bfloat16_latency / lowbit_latency:.1f}x"
        print(f"| {batch_size} | {latencies} | {speedups} | {1e6 / lowbit_latency / roofline_throughput:.0%} |")


def benchmark_binary_matmul(_temporary_directory: Path) -> None:
    import numkong

    def measure_lowbit(size: int, key: str) -> float:
        command = [str(LOWBIT_PATH.parent / "examples/binary_matmul"), str(size)]
        return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[key])

    print("| Size | NumKong | lowbit | Speedup | % of popcount roofline |")
    for size in (256, 1024):
        left, right = RNG.integers(0, 256, (2, size, size // 8), np.uint8)
        packed_right = numkong.dots_pack(right, dtype="uint1")
        output = numkong.zeros((size, size), dtype="uint32")
        numkong_seconds, lowbit_gmacs, roofline_gmacs = measure_interleaved(
            partial(measure_seconds, partial(numkong.hammings_packed, left, packed_right, out=output)),
            partial(measure_lowbit, size, "gbits"),
            partial(measure_lowbit, size, "limit_gbits"),
        )
        numkong_gmacs = size**3 / numkong_seconds / 1e9
        ratios = f"{lowbit_gmacs / numkong_gmacs:.1f}x | {lowbit_gmacs / roofline_gmacs:.0%}"
        print(f"| {size}³ | {numkong_gmacs:.0f} | {lowbit_gmacs:.0f} | {ratios} |")


def build_onnx_encoder(model: Any, onnx_path: Path) -> Callable[[list[str]], object]:
    """Export `model` without its pooling. The result batches texts by length, as sentence-transformers does."""
    import onnxruntime

    class HiddenStatesModule(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = model[0].auto_model

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.network(input_ids=input_ids, attention_mask=attention_mask)[0]

    input_names = ["input_ids", "attention_mask"]
    example_batch = model.tokenizer(["a", "a b"], padding=True, return_tensors="pt")
    torch.onnx.export(
        HiddenStatesModule().eval(),
        tuple(example_batch[name] for name in input_names),
        onnx_path,
        input_names=input_names,
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in input_names},
        dynamo=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    session = onnxruntime.InferenceSession(onnx_path, options)

    def encode_texts(texts: list[str]) -> None:
        texts = sorted(texts, key=len)
        for start in range(0, len(texts), ENCODER_BATCH_SIZE):
            batch_texts = texts[start : start + ENCODER_BATCH_SIZE]
            batch = model.tokenizer(batch_texts, padding=True, truncation=True, return_tensors="np")
            session.run(None, {name: batch[name] for name in input_names})

    return encode_texts


def benchmark_encoders(temporary_directory: Path) -> None:
    from sentence_transformers import SentenceTransformer

    texts_path = temporary_directory / "texts.txt"
    output_path = temporary_directory / "embeddings.npy"

    def measure_lowbit(name: str) -> float:
        flags = ["-o", output_path, "--encoder", name, "--threads", THREAD_COUNT]
        return float(run_lowbit("fanout", "embed", texts_path, *flags)["seconds"])

    glosses = read_wordnet().glosses
    print("| Model | Glosses per text | sentence-transformers | ONNX Runtime | lowbit | Speedup | Minimum cosine |")
    for name, glosses_per_text, text_count in ENCODER_BENCHMARKS:
        model = SentenceTransformer(f"sentence-transformers/{name}", device="cpu")
        encode_with_onnx = build_onnx_encoder(model, temporary_directory / "model.onnx")
        gloss_indices = RNG.integers(len(glosses), size=(text_count, glosses_per_text))
        texts = [" ".join(glosses[index] for index in indices) for indices in gloss_indices]
        texts_path.write_text("\n".join(texts))

        durations = measure_interleaved(
            partial(measure_seconds, partial(model.encode, texts)),
            partial(measure_seconds, partial(encode_with_onnx, texts)),
            partial(measure_lowbit, name),
        )
        torch_throughput, onnx_throughput, lowbit_throughput = (text_count / seconds for seconds in durations)
        throughputs = f"{torch_throughput:.0f} | {onnx_throughput:.0f} | {lowbit_throughput:.0f}"
        speedup = lowbit_throughput / max(torch_throughput, onnx_throughput)
        min_cosine = (model.encode(texts) * np.load(output_path)).sum(axis=1).min()
        print(f"| {name} | {glosses_per_text} | {throughputs} | {speedup:.1f}x | {min_cosine:.4f} |", flush=True)


def main() -> None:
    actions = {
        "check": verify_model,
        "model": benchmark_model,
        "product": benchmark_binary_matmul,
        "encoders": benchmark_encoders,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("actions", nargs="+", choices=actions)
    arguments = parser.parse_args()

    torch.set_num_threads(THREAD_COUNT)
    torch.set_grad_enabled(False)
    for action in arguments.actions:
        with tempfile.TemporaryDirectory() as temporary_directory:
            actions[action](Path(temporary_directory))


if __name__ == "__main__":
    main()
