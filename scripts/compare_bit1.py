"""Compares lowbit's output and speed with those of the reference C program that defines BIT1, on random models.

Build the reference program with `gcc -O3 -march=native`, and lowbit with `cargo build --release`. Requires numpy.
"""

import argparse
import json
import re
import statistics
import struct
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
FIXTURE_DIRECTORY = ROOT / "tests/fixtures/bit1"
RNG = np.random.default_rng(0)
WORD_BITS = 64
CHECKED_MODEL_COUNT = 100
TIMED_RUN_COUNT = 5


@dataclass(frozen=True)
class Shape:
    """The dimensions in a BIT1 header, in file order."""

    vocab_size: int
    hidden_size: int
    layer_count: int
    head_count: int
    intermediate_size: int
    max_sequence_length: int


@dataclass(frozen=True)
class ReferenceCase:
    """A prompt, and the reference program's continuation up to the maximum sequence length."""

    prompt: bytes
    expected: bytes


def generate_model(shape: Shape, slopes: list[int], logit_scale: int = 4096, has_random_padding: bool = False) -> bytes:
    """Returns a random BIT1 file whose heads cycle through `slopes`. Biases take three values, so logits often tie."""

    def generate_rows(row_count: int, column_count: int) -> bytes:
        padded_column_count = column_count + -column_count % WORD_BITS
        bits = RNG.integers(0, 2, (row_count, padded_column_count), np.uint8)
        if not has_random_padding:
            bits[:, column_count:] = 0
        return bytes(np.packbits(bits, axis=1, bitorder="little"))

    def generate_linear(row_count: int, column_count: int, mean_threshold: int = 0) -> bytes:
        rows = generate_rows(row_count, column_count)
        thresholds = RNG.normal(mean_threshold, column_count**0.5 / 4, row_count)
        return rows + bytes(thresholds.round().astype("<i4"))

    hidden_size = shape.hidden_size
    intermediate_size = shape.intermediate_size
    # The XNOR gate sets the padding of the down projection's input, which lowers its dot products.
    padding_bit_count = -intermediate_size % WORD_BITS
    mean_down_threshold = -padding_bit_count * (1 if has_random_padding else 2)

    sections = [b"BIT1", struct.pack("<7Iq", 1, *astuple(shape), logit_scale)]
    sections.append(generate_rows(shape.vocab_size, hidden_size))
    for layer_slopes in np.resize(np.array(slopes, "<i4"), (shape.layer_count, shape.head_count)):
        sections.append(bytes(layer_slopes))
        sections += [generate_linear(hidden_size, hidden_size) for _ in ("query", "key", "value", "output")]
        sections += [generate_linear(intermediate_size, hidden_size) for _ in ("gate", "up")]
        sections.append(generate_linear(hidden_size, intermediate_size, mean_down_threshold))

    biases = RNG.integers(-1, 2, shape.vocab_size) * 2 * logit_scale
    return b"".join([*sections, generate_rows(shape.vocab_size, hidden_size), bytes(biases.astype("<i8"))])


def write_model_with_random_shape(model_path: Path) -> Shape:
    """Writes a model whose dimensions are random, within the fixed buffer sizes of the reference program."""
    head_dim = int(RNG.choice([1, 2, 7, 16, 24, 32, 33, 63, 64, 65, 100, 128, 200, 512]))
    head_count = int(RNG.integers(1, min(16, 1024 // head_dim) + 1))
    shape = Shape(
        vocab_size=int(RNG.choice([2, 65, 128, 256, 300])),
        intermediate_size=int(RNG.choice([1, 64, 70, 191, 512, 1024])),
        hidden_size=head_dim * head_count,
        layer_count=int(RNG.integers(1, 5)),
        head_count=head_count,
        max_sequence_length=int(RNG.integers(2, 700)),
    )

    non_positive_slopes = [0, 0, -1, -9] if RNG.integers(2) else []
    slopes = RNG.choice([1, 1, 2, 3, 8, 2 * head_dim, 5000, *non_positive_slopes], 11).tolist()
    logit_scale = int(RNG.choice([1, 4096, -77, 1 << 40]))
    model_path.write_bytes(generate_model(shape, slopes, logit_scale, has_random_padding=RNG.random() < 0.25))
    return shape


def run_command(*command: str | bytes | Path) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(command, capture_output=True, check=True)


def generate_cases(reference: Path, model_path: Path, shape: Shape, case_count: int) -> list[ReferenceCase]:
    """Runs the `reference` program on `case_count` random prompts."""
    cases = []
    for length in RNG.integers(1, shape.max_sequence_length, case_count):
        prompt = bytes(RNG.integers(1, min(shape.vocab_size, 256), length, np.uint8))
        output = run_command(reference, model_path, prompt, str(shape.max_sequence_length - length)).stdout
        # The program echoes the prompt, and appends a newline.
        cases.append(ReferenceCase(prompt, output[length:-1]))
    return cases


def compare_outputs(reference: Path, lowbit: Path, model_path: Path) -> None:
    for model_index in range(CHECKED_MODEL_COUNT):
        shape = write_model_with_random_shape(model_path)
        isas = json.loads(run_command(lowbit, "inspect", model_path, "--json").stdout)["available_isas"]
        for case in generate_cases(reference, model_path, shape, 2):
            for isa in isas:
                options = ["--isa", isa, "-n", str(len(case.expected))]
                actual = run_command(lowbit, "run", model_path, *options, b"--prompt=" + case.prompt).stdout
                if actual != case.expected + b"\n":
                    sys.exit(f"model {model_index} differs from the reference on {isa}: {shape}")
    print(f"{CHECKED_MODEL_COUNT} models match the reference on {', '.join(isas)}")


def compare_speed(reference: Path, lowbit: Path, model_path: Path) -> None:
    small_shape = Shape(
        vocab_size=128, hidden_size=256, layer_count=8, head_count=8, intermediate_size=512, max_sequence_length=256
    )
    large_shape = Shape(
        vocab_size=256, hidden_size=1024, layer_count=8, head_count=16, intermediate_size=1024, max_sequence_length=2048
    )
    print("| Hidden size | Slopes | Sequences | Threads | C | lowbit | Speedup | % of roofline |\n" + "|---" * 8 + "|")

    for shape, token_count, batch_size, thread_count in [
        (small_shape, 230, 1, 1),
        (large_shape, 2000, 1, 1),
        (small_shape, 230, 16, 2),
    ]:
        options = f"--json --prompt 0 --repeat 1 --generate {token_count} --batch {batch_size} --threads {thread_count}"
        for slope_label, slopes in [("1 to 128", [1 << exponent for exponent in range(8)]), ("0", [0])]:
            model_path.write_bytes(generate_model(shape, slopes))
            reference_speeds = []
            reports = []
            for _ in range(TIMED_RUN_COUNT):
                stderr = run_command(reference, model_path, "A", str(token_count)).stderr
                reference_speeds.append(float(re.findall(rb"([\d.]+) tok/s", stderr)[-1]))
                reports.append(json.loads(run_command(lowbit, "bench", model_path, *options.split()).stdout))

            reference_speed = statistics.median(reference_speeds)
            speed = statistics.median(report["generate_tps"] for report in reports)
            roofline = statistics.median(report["generate_limit_tps"] for report in reports)
            results = f"{reference_speed:,.0f} | {speed:,.0f} | {speed / reference_speed:.1f}x | {speed / roofline:.0%}"
            print(f"| {shape.hidden_size} | {slope_label} | {batch_size} | {thread_count} | {results} |", flush=True)


def write_fixtures(reference: Path) -> None:
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    for name, shape, slopes, logit_scale, has_random_padding in [
        ("whole-words", Shape(128, 128, 3, 4, 192, 120), [1, 2, 5, 64, 65], 8192, False),
        ("odd-sizes", Shape(100, 90, 3, 3, 70, 300), [0, 1, -1, 3], 4096, False),
        ("dirty-padding", Shape(300, 186, 2, 1, 61, 60), [2, 0], -77, True),
        ("ties", Shape(16, 12, 2, 4, 9, 80), [0, 2, 1], 1, False),
    ]:
        model_path = FIXTURE_DIRECTORY / f"{name}.bin"
        model_path.write_bytes(generate_model(shape, slopes, logit_scale, has_random_padding))

        cases = generate_cases(reference, model_path, shape, 8)
        lines = [json.dumps([list(case.prompt), list(case.expected)], separators=(",", ":")) for case in cases]
        model_path.with_suffix(".jsonl").write_text("\n".join(lines) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "time", "fixtures"])
    parser.add_argument("reference", type=Path, help="the compiled reference C program")
    parser.add_argument("--lowbit", type=Path, default=ROOT / "target/release/lowbit")
    arguments = parser.parse_args()

    if arguments.action == "fixtures":
        write_fixtures(arguments.reference.resolve())
        return
    with tempfile.TemporaryDirectory() as directory:
        run_comparison = compare_outputs if arguments.action == "check" else compare_speed
        run_comparison(arguments.reference.resolve(), arguments.lowbit, Path(directory) / "model.bin")


if __name__ == "__main__":
    main()
