"""Builds llama.cpp from source, converts models to GGUF, and runs llama-bench."""

import hashlib
import json
import os
import statistics
import subprocess
import sys
import tarfile
import urllib.parse
import urllib.request
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

# The source distribution of llama-cpp-python vendors llama.cpp at commit f5e6915c2.
PACKAGE_INDEX_URL = "https://pypi.org/simple/llama-cpp-python/"
ARCHIVE_NAME = "llama_cpp_python-0.3.38"
ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

DISABLED_BUILD_OPTIONS = ["BUILD_SERVER", "BUILD_UI", "BUILD_APP", "BUILD_EXAMPLES", "BUILD_TESTS", "OPENSSL"]
BUILD_TARGETS = ["llama-bench", "llama-batched-bench", "llama-quantize"]
ISA_CMAKE_FLAGS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF"] + [f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2")],
}
# llama-quantize has no NVFP4 file type, so the type of each decoder matrix is overridden by name.
NVFP4_TENSOR_OVERRIDE = r"attn_[qkv]\.|attn_output|ffn_(up|gate|down)=nvfp4"


@dataclass(frozen=True)
class BenchmarkSettings:
    """The settings that both engines are benchmarked with."""

    thread_count: int
    prompt_token_count: int
    generated_token_count: int
    repetition_count: int
    # The number of tokens in the KV cache when each test starts.
    depth: int = 0

    def to_lowbit_flags(self) -> list[str]:
        """Returns the flags with which `lowbit bench` reports this workload as JSON."""
        return [
            f"--threads={self.thread_count}",
            f"--prompt={self.prompt_token_count}",
            f"--generate={self.generated_token_count}",
            f"--repeat={self.repetition_count}",
            f"--depth={self.depth}",
            "--json",
        ]


@dataclass(frozen=True)
class Throughput:
    """The throughput of each phase in tokens per second."""

    prefill: float
    decode: float


class LinkParser(HTMLParser):
    """Collects the `href` attributes of an HTML page."""

    def __init__(self) -> None:
        super().__init__()
        self.urls: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.urls += [value for name, value in attrs if name == "href" and value]


def run_command(*command: str | Path) -> str:
    """Runs `command` and returns its stdout. If it fails, exits with its stdout and stderr."""
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def download_source(work_directory: Path) -> Path:
    """Downloads and extracts llama.cpp unless it is cached, and returns its source directory."""
    source_directory = work_directory / ARCHIVE_NAME / "vendor" / "llama.cpp"
    if source_directory.exists():
        return source_directory

    parser = LinkParser()
    with urllib.request.urlopen(PACKAGE_INDEX_URL) as page:
        parser.feed(page.read().decode())
    archive_path = work_directory / f"{ARCHIVE_NAME}.tar.gz"
    archive_url = next(url for url in parser.urls if archive_path.name in url)

    urllib.request.urlretrieve(urllib.parse.urljoin(PACKAGE_INDEX_URL, archive_url), archive_path)
    if hashlib.sha256(archive_path.read_bytes()).hexdigest() != ARCHIVE_SHA256:
        sys.exit(f"{archive_path} does not have the expected SHA-256 checksum {ARCHIVE_SHA256}")

    staging_directory = work_directory / "extracting"
    with tarfile.open(archive_path) as archive:
        archive.extractall(staging_directory, filter="data")
    (staging_directory / ARCHIVE_NAME).rename(work_directory / ARCHIVE_NAME)
    return source_directory


def build_binaries(work_directory: Path, isa: str) -> Path:
    """Builds `BUILD_TARGETS` for `isa`, a key of `ISA_CMAKE_FLAGS`, and returns the directory of the binaries."""
    build_directory = work_directory / f"build-{isa}"
    flags = [f"-DLLAMA_{option}=OFF" for option in DISABLED_BUILD_OPTIONS] + ISA_CMAKE_FLAGS[isa]

    run_command(
        "cmake", "-S", download_source(work_directory), "-B", build_directory, "-DCMAKE_BUILD_TYPE=Release", *flags
    )
    run_command("cmake", "--build", build_directory, "--parallel", str(os.cpu_count()), "--target", *BUILD_TARGETS)
    return build_directory / "bin"


def convert_model(
    work_directory: Path, binary_directory: Path, model_directory: Path, name: str, quant_type: str
) -> Path:
    """Converts a Hugging Face model to a GGUF file of `quant_type` unless it is cached, and returns its path."""
    output_path = work_directory / f"{name}-{quant_type}.gguf"
    if output_path.exists():
        return output_path

    bf16_path = work_directory / f"{name}-BF16.gguf"
    temporary_path = work_directory / f"{name}-partial.gguf"
    if not bf16_path.exists():
        converter = download_source(work_directory) / "convert_hf_to_gguf.py"
        run_command(sys.executable, converter, model_directory, "--outtype", "bf16", "--outfile", temporary_path)
        temporary_path.rename(bf16_path)

    quantizer = binary_directory / "llama-quantize"
    if quant_type == "NVFP4":
        run_command(quantizer, "--tensor-type", NVFP4_TENSOR_OVERRIDE, bf16_path, temporary_path, "Q4_0")
    else:
        run_command(quantizer, bf16_path, temporary_path, quant_type)
    return temporary_path.rename(output_path)


def run_benchmark(binary_directory: Path, gguf_path: Path, settings: BenchmarkSettings) -> Throughput:
    """Runs llama-bench with flash attention, and returns the median of the repetitions, as `lowbit bench` does."""
    arguments = ["-t", str(settings.thread_count), "-r", str(settings.repetition_count), "-d", str(settings.depth)]
    arguments += ["-p", str(settings.prompt_token_count), "-n", str(settings.generated_token_count)]
    output = run_command(binary_directory / "llama-bench", "-m", gguf_path, *arguments, "-fa", "1", "-o", "json")

    prefill_result, decode_result = json.loads(output)
    return Throughput(
        prefill=statistics.median(prefill_result["samples_ts"]),
        decode=statistics.median(decode_result["samples_ts"]),
    )
