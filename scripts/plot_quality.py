"""Plots KL divergence against file size in docs/quality.svg, from the measurements in docs/quality.csv.

With --measure, it first quantizes and evaluates each lowbit row again, which takes over an hour on two cores.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from compare import MODELS, ROOT
from llama_cpp import run_command
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes


class SeriesStyle(NamedTuple):
    color: str
    format_string: str


class Point(NamedTuple):
    file_size_mb: float
    kl_divergence: float
    label: str


CSV_PATH = ROOT / "docs" / "quality.csv"
PLOT_PATH = ROOT / "docs" / "quality.svg"
LOWBIT_ENGINE = "lowbit"
ENGINE_STYLES = {
    LOWBIT_ENGINE: SeriesStyle(color="#0b6e99", format_string="o-"),
    "llama.cpp": SeriesStyle(color="#c4501b", format_string="s"),
    "ik_llama.cpp": SeriesStyle(color="#8a6d1f", format_string="^"),
}


def measure_row(row: dict[str, str], lowbit_binary: Path, calibration_path: Path, test_path: Path) -> None:
    """Updates the `mb` and `kl` columns of `row`, whose `type` column holds the options for `lowbit quantize`."""
    model = MODELS[row["model"]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory) / "quantized"
        quantize_options: list[str | Path] = ["-o", output_directory, "--calibrate", calibration_path, "--json"]
        report = json.loads(run_command(lowbit_binary, "quantize", model, *quantize_options, *row["type"].split()))
        eval_options: list[str | Path] = ["--text", test_path, "--reference", model, "--json"]
        metrics = json.loads(run_command(lowbit_binary, "eval", output_directory, *eval_options))
    row.update(mb=f"{report['file_bytes'] / 1e6:.0f}", kl=f"{metrics['kl']:.4f}")


def plot_model(axes: Axes, model: str, rows: list[dict[str, str]]) -> None:
    """Plots one series per engine from `rows`, which all belong to `model`."""
    for engine, style in ENGINE_STYLES.items():
        points = sorted(
            Point(float(row["mb"]), float(row["kl"]), row["type"]) for row in rows if row["engine"] == engine
        )
        x_values = [point.file_size_mb for point in points]
        y_values = [point.kl_divergence for point in points]
        axes.plot(x_values, y_values, style.format_string, color=style.color, label=engine)
        if engine == LOWBIT_ENGINE:
            continue
        for point in points:
            position = (point.file_size_mb, point.kl_divergence)
            axes.annotate(point.label, position, (0, 6), textcoords="offset points", ha="center", color=style.color)

    file_sizes_mb = [float(row["mb"]) for row in rows]
    axes.set(title=MODELS[model].split("/")[1], xlabel="File size, MB", yscale="log")
    axes.set_xlim(0.9 * min(file_sizes_mb), 1.1 * max(file_sizes_mb))
    axes.margins(y=0.12)
    axes.grid(alpha=0.25)


def save_plot(rows: list[dict[str, str]]) -> None:
    """Writes PLOT_PATH, with one subplot per model."""
    models = list(dict.fromkeys(row["model"] for row in rows))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": LOWBIT_ENGINE, "font.size": 9})
    figure, subplots = pyplot.subplots(1, len(models), figsize=(10, 3.8), sharey=True, layout="constrained")
    for model, axes in zip(models, subplots, strict=True):
        plot_model(axes, model, [row for row in rows if row["model"] == model])

    subplots[0].set_ylabel("KL from the float model (lower is better)")
    subplots[0].yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    subplots[0].yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    subplots[0].yaxis.set_minor_formatter(ticker.NullFormatter())
    subplots[-1].legend(frameon=False)
    figure.savefig(PLOT_PATH, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=3, type=Path, metavar=("LOWBIT", "CALIBRATION_TEXT", "TEST_TEXT"))
    args = parser.parse_args()

    with CSV_PATH.open(newline="") as file:
        rows = list(csv.DictReader(file))
    if args.measure:
        for row in rows:
            if row["engine"] == LOWBIT_ENGINE:
                measure_row(row, *args.measure)
        with CSV_PATH.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    save_plot(rows)


if __name__ == "__main__":
    main()
