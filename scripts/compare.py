"""Benchmarks lowbit and llama.cpp in one run, and prints the throughput table of docs/benchmarks.md.

It requires cargo, cmake, a C++ compiler and the packages in scripts/requirements.txt. The first run builds llama.cpp
and converts the models, which takes half an hour on two cores and uses 20 GB of disk space.
"""

import argparse
import functools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
from huggingface_hub import snapshot_download
from llama_cpp import BenchmarkSettings, Throughput, run_command

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_WORK_DIRECTORY = Path.home() / ".cache" / "lowbit-bench"
MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
FOUR_BIT_TYPES = ("Q4_0", "Q4_K_M", "IQ4_XS")
# Q4_K_M and IQ4_XS require row lengths that are multiples of 256, which the small models do not have.
SMALL_MODEL_FOUR_BIT_TYPES = ("Q4_0", "IQ4_NL")


@dataclass(frozen=True)
class BenchmarkCase:
    """One table row: a lowbit format against the fastest of several llama.cpp quantization types."""

    model_name: str
    lowbit_format: str
    reference_types: tuple[str, ...]
    isa: str = "native"
    # Whether lowbit loads llama.cpp's GGUF file instead of quantizing the model itself.
    uses_same_file: bool = False

    @property
    def label(self) -> str:
        file_suffix = " file" if self.uses_same_file else ""
        isa_suffix = "" if self.isa == "native" else f", {self.isa.upper()}"
        return f"{self.model_name} {self.lowbit_format}{file_suffix}{isa_suffix}"


CASES = [
    BenchmarkCase("1.7B", "NVFP4", ("NVFP4",)),
    BenchmarkCase("1.7B", "NVFP4", FOUR_BIT_TYPES),
    BenchmarkCase("1.7B", "NF3", ("Q3_K_S",)),
    BenchmarkCase("360M", "NVFP4", SMALL_MODEL_FOUR_BIT_TYPES),
    BenchmarkCase("135M", "NVFP4", SMALL_MODEL_FOUR_BIT_TYPES),
    BenchmarkCase("1.7B", "NVFP4", FOUR_BIT_TYPES, isa="avx2"),
    BenchmarkCase("Granite", "NVFP4", FOUR_BIT_TYPES),
    BenchmarkCase("Granite", "hybrid", ("Q3_K_S",)),
    *(
        BenchmarkCase("1.7B", quant_type, (quant_type,), uses_same_file=True)
        for quant_type in ("Q1_0", "TQ2_0", "NVFP4", "Q4_K_M")
    ),
]


@functools.cache
def download_model(model_name: str) -> Path:
    patterns = ["*.json", "*.txt", "model*.safetensors"]
    return Path(snapshot_download(MODELS[model_name], allow_patterns=patterns, ignore_patterns="*/*"))


@functools.cache
def build_llama_cpp(work_directory: Path, isa: str) -> Path:
    print(f"building llama.cpp ({isa})", file=sys.stderr)
    return llama_cpp.build_binaries(work_directory, isa)


def prepare_gguf(work_directory: Path, model_name: str, quant_type: str) -> Path:
    binary_directory = build_llama_cpp(work_directory, "native")
    return llama_cpp.convert_model(work_directory, binary_directory, download_model(model_name), model_name, quant_type)


@functools.cache
def benchmark_llama_cpp(
    work_directory: Path, settings: BenchmarkSettings, model_name: str, quant_type: str, isa: str
) -> Throughput:
    """Benchmarks one GGUF file. The result is cached, so cases that use the same file share one measurement."""
    gguf_path = prepare_gguf(work_directory, model_name, quant_type)
    throughput = llama_cpp.run_benchmark(build_llama_cpp(work_directory, isa), gguf_path, settings)
    print(f"llama.cpp ({isa}) {gguf_path.name}: {throughput.prefill:.1f} / {throughput.decode:.1f}", file=sys.stderr)
    return throughput


def benchmark_lowbit(work_directory: Path, settings: BenchmarkSettings, case: BenchmarkCase) -> dict[str, float]:
    """Runs the `lowbit bench` that is installed in `work_directory`, and returns its JSON report."""
    arguments: list[str | Path]
    if case.uses_same_file:
        arguments = [prepare_gguf(work_directory, case.model_name, case.lowbit_format)]
    else:
        arguments = [download_model(case.model_name), "--quant", case.lowbit_format]

    arguments += settings.to_lowbit_flags()
    if case.isa != "native":
        arguments += ["--isa", case.isa]

    report: dict[str, float] = json.loads(run_command(work_directory / "bin" / "lowbit", "bench", *arguments))
    return report


def format_phase_cells(throughput: float, roofline: float, reference_throughputs: dict[str, float]) -> list[str]:
    """Returns one phase's cells: lowbit's throughput, llama.cpp's best, their ratio, and the percentage of roofline."""
    best_type = max(reference_throughputs, key=lambda quant_type: reference_throughputs[quant_type])
    reference = reference_throughputs[best_type]
    return [
        f"{throughput:.1f}",
        f"{reference:.1f} {best_type}",
        f"**{throughput / reference:.2f}x**",
        f"{throughput / roofline:.0%}",
    ]


def print_table_row(work_directory: Path, settings: BenchmarkSettings, case: BenchmarkCase) -> None:
    references = {
        quant_type: benchmark_llama_cpp(work_directory, settings, case.model_name, quant_type, case.isa)
        for quant_type in case.reference_types
    }
    report = benchmark_lowbit(work_directory, settings, case)
    print(f"rooflines: {report['memory_gbps']:.1f} GB/s, {report['int8_gmacs']:.0f} GMAC/s", file=sys.stderr)

    reference_prefill = {quant_type: throughput.prefill for quant_type, throughput in references.items()}
    reference_decode = {quant_type: throughput.decode for quant_type, throughput in references.items()}
    cells = [
        case.label,
        *format_phase_cells(report["prompt_tps"], report["prompt_limit_tps"], reference_prefill),
        *format_phase_cells(report["generate_tps"], report["generate_limit_tps"], reference_decode),
    ]
    print("| " + " | ".join(cells) + " |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK_DIRECTORY, help="directory for builds and GGUF files")
    parser.add_argument("--only", default="", help="run only the cases whose label contains this string")
    parser.add_argument("--prepare", action="store_true", help="build llama.cpp and convert the models, then exit")
    parser.add_argument("--threads", type=int, default=2, help="number of threads")
    parser.add_argument("--prompt", type=int, default=512, help="number of prompt tokens")
    parser.add_argument("--generate", type=int, default=64, help="number of generated tokens")
    parser.add_argument("--repeat", type=int, default=3, help="number of repetitions")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    work_directory: Path = arguments.work
    settings = BenchmarkSettings(
        thread_count=arguments.threads,
        prompt_token_count=arguments.prompt,
        generated_token_count=arguments.generate,
        repetition_count=arguments.repeat,
    )
    cases = [case for case in CASES if arguments.only.lower() in case.label.lower()]

    work_directory.mkdir(parents=True, exist_ok=True)
    for case in cases:
        build_llama_cpp(work_directory, case.isa)
        for quant_type in case.reference_types:
            prepare_gguf(work_directory, case.model_name, quant_type)
    if arguments.prepare:
        return
    run_command("cargo", "install", "--locked", "--path", ROOT / "crates" / "lowbit", "--root", work_directory)

    print(
        "| Model and format | Prefill | llama.cpp | Ratio | % of roofline | Decode | llama.cpp | Ratio | % of roofline |"
    )
    print("|---" * 9 + "|")
    for case in cases:
        print_table_row(work_directory, settings, case)


if __name__ == "__main__":
    main()
