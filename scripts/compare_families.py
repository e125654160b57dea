"""Benchmarks lowbit and llama.cpp on the same GGUF files, which have published models' shapes and random weights.

It prints the table of model families in docs/benchmarks.md. The two engines alternate, because the speed of memory
drifts. Each file is deleted after its rows, so the script needs 5 GB of disk space beyond the build of llama.cpp.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import model_shapes
from compare import DEFAULT_WORK_DIRECTORY
from gguf import GGMLQuantizationType as TensorType
from llama_cpp import BenchmarkSettings, run_command
from random_gguf import ModelShape, write_random_gguf

PROMPT_TOKENS = 512
GENERATED_TOKENS = 32


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    build_shape: Callable[[TensorType], ModelShape]
    depths: tuple[int, ...] = (0,)


CASES = [
    BenchmarkCase("Qwen3.5-2B", functools.partial(model_shapes.build_qwen35, is_moe=False)),
    BenchmarkCase("Granite 4 hybrid 1B", model_shapes.build_granite4_hybrid_1b),
    BenchmarkCase("Qwen3.6-35B-A3B, 8 layers", functools.partial(model_shapes.build_qwen35, is_moe=True)),
    BenchmarkCase("gpt-oss-20b, 6 layers", lambda _: model_shapes.build_gpt_oss_20b()),
    BenchmarkCase("Gemma 4 E2B", model_shapes.build_gemma4_e2b, depths=(0, 8192)),
]


def benchmark_lowbit(gguf_path: Path, settings: BenchmarkSettings) -> dict[str, float]:
    """Runs `lowbit bench`, and returns its JSON report."""
    program = os.environ.get("LOWBIT", "lowbit")
    report: dict[str, float] = json.loads(run_command(program, "bench", gguf_path, *settings.to_lowbit_flags()))
    return report


def format_phase_cells(throughputs: list[float], rooflines: list[float], references: list[float]) -> list[str]:
    """Returns the medians over all rounds: lowbit, llama.cpp, their ratio, and lowbit's share of the roofline."""
    ratios = [throughput / reference for throughput, reference in zip(throughputs, references, strict=True)]
    shares = [throughput / roofline for throughput, roofline in zip(throughputs, rooflines, strict=True)]
    return [
        f"{statistics.median(throughputs):.1f}",
        f"{statistics.median(references):.1f}",
        f"**{statistics.median(ratios):.2f}x**",
        f"{statistics.median(shares):.0%}",
    ]


def measure_cells(binary_directory: Path, gguf_path: Path, settings: BenchmarkSettings, round_count: int) -> list[str]:
    reports = []
    references = []
    for _ in range(round_count):
        reports.append(benchmark_lowbit(gguf_path, settings))
        references.append(llama_cpp.run_benchmark(binary_directory, gguf_path, settings))

    def collect(key: str) -> list[float]:
        return [report[key] for report in reports]

    return [
        *format_phase_cells(collect("prompt_tps"), collect("prompt_limit_tps"), [run.prefill for run in references]),
        *format_phase_cells(collect("generate_tps"), collect("generate_limit_tps"), [run.decode for run in references]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The variable LOWBIT overrides the lowbit program.")
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK_DIRECTORY, help="directory for builds and GGUF files")
    parser.add_argument("--only", default="", help="run only the cases whose name contains this string")
    parser.add_argument("--type", choices=["Q4_K", "Q4_0", "Q8_0"], default="Q4_K", help="type of the layers' matrices")
    parser.add_argument("--threads", type=int, default=2, help="number of threads")
    parser.add_argument("--rounds", type=int, default=3, help="number of runs of each engine")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    binary_directory = llama_cpp.build_binaries(arguments.work, "native")

    print("| Shape | Prefill | llama.cpp | Ratio | % of roofline | Decode | llama.cpp | Ratio | % of roofline |")
    print("|---" * 9 + "|")
    for case in filter(lambda case: arguments.only.lower() in case.name.lower(), CASES):
        with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
            gguf_path = Path(directory) / "model.gguf"
            write_random_gguf(case.build_shape(TensorType[arguments.type]), gguf_path)
            for depth in case.depths:
                settings = BenchmarkSettings(
                    thread_count=arguments.threads,
                    prompt_token_count=PROMPT_TOKENS,
                    generated_token_count=GENERATED_TOKENS,
                    repetition_count=1,
                    depth=depth,
                )
                label = f"{case.name}, at depth {depth:,}" if depth else case.name
                cells = measure_cells(binary_directory, gguf_path, settings, arguments.rounds)
                print("| " + " | ".join([label, *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
