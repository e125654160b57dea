"""Writes a full-size splat model with random weights, times its layers against PyTorch, and profiles a whole run."""

import argparse
import json
import re
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

ROOT = Path(__file__).parent.parent
LOWBIT = ROOT / "target/release/lowbit"
THREAD_COUNT = 2
TIMED_RUN_COUNT = 3
HEAD_DIM = 64
BLOCK_NORM_EPSILON = 1e-6
DINO_TOKEN_COUNT = 4101
DENOISER_TOKEN_COUNT = 12294
# Writing this value to /proc/PID/clear_refs resets the process's peak resident set size.
RESET_PEAK_RSS = "5"
PUBLISHED_PATHS = {
    "birefnet": "speridlabs/idol/birefnet.safetensors",
    "dinov3": "VAST-AI/TripoSplat/clip_vision/dino_v3_vit_h.safetensors",
    "flux2-vae": "VAST-AI/TripoSplat/vae/flux2-vae.safetensors",
    "denoiser": "speridlabs/idol/denoiser.safetensors",
    "idol_turbo_lora": "speridlabs/idol-turbo/idol_turbo_lora.safetensors",
    "decoder": "speridlabs/idol/decoder.safetensors",
    "decoder_gs": "speridlabs/idol/decoder_gs.safetensors",
}
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class TorchLayer:
    """The PyTorch implementation of one of the layers that `lowbit bench` times."""

    forward: Callable[[Weights, Tensor], Tensor]
    weights: Weights
    token_count: int
    hidden_size: int


def generate_tensor(name: str, shape: list[int]) -> Tensor:
    """Returns random values for the tensor `name`, scaled so that activations keep a magnitude near 1."""
    values = torch.randn(shape)
    if name == "pos_pe":
        return torch.rand(shape)
    if name.endswith(("running_var", "gamma")) or (name.endswith(".weight") and len(shape) == 1):
        return 1 + 0.1 * values.clamp(-3, 3)
    if name.endswith((".weight", "_A")):
        return values / values[0].numel() ** 0.5
    return values * (0.01 if name.endswith("_B") else 0.1)


def write_random_model(model_directory: Path) -> None:
    """Writes checkpoints with the published tensor shapes, and a 12-megapixel `photo.jpg`."""
    model_directory.mkdir(exist_ok=True)
    published_files = json.loads((ROOT / "tests/fixtures/splat/full-shapes.json").read_text())
    for file_stem, published_path in PUBLISHED_PATHS.items():
        tensors = {
            entry["name"]: generate_tensor(entry["name"], entry["shape"]).to(DTYPES[entry["dtype"]])
            for entry in published_files[published_path]["tensors"]
        }
        save_file(tensors, model_directory / f"{file_stem}.safetensors")

    y, x = np.mgrid[:3000, :4000]
    pixels = np.stack([x / 16, y / 12, (x + y) % 256], axis=-1).astype(np.uint8)
    Image.fromarray(pixels).save(model_directory / "photo.jpg")


def apply_linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def apply_layer_norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def apply_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Maps inputs of shape `[tokens, heads, HEAD_DIM]` to `[tokens, hidden_size]`."""
    batched_inputs = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    return functional.scaled_dot_product_attention(*batched_inputs)[0].transpose(0, 1).flatten(1)


def run_denoiser_block(weights: Weights, x: Tensor) -> Tensor:
    normalized = apply_layer_norm(weights, "norm", x)
    gate = functional.silu(apply_linear(weights, "gate_map", normalized))
    intermediate = gate * apply_linear(weights, "content_map", normalized)
    positions = apply_linear(weights, "final_map", intermediate).unflatten(1, (-1, 3))
    sections = [positions[..., axis, None] * weights[f"freqs_{axis}"] for axis in range(3)]
    angles = torch.cat(sections, -1).float() * torch.pi
    rope = torch.complex(angles.cos(), angles.sin())

    def apply_rope_and_norm(heads: Tensor, name: str) -> Tensor:
        rotated = torch.view_as_real(torch.view_as_complex(heads.float().unflatten(-1, (-1, 2))) * rope).flatten(-2)
        return functional.rms_norm(rotated.to(x.dtype), [HEAD_DIM]).mul_(weights[f"attn.{name}.gamma"])

    modulation = weights["shift_table"][0]
    attention_shift, attention_scale, attention_gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6)
    normalized = functional.layer_norm(x, x.shape[-1:], 1 + attention_scale, attention_shift, BLOCK_NORM_EPSILON)
    queries, keys, values = apply_linear(weights, "attn.qkv", normalized).unflatten(1, (3, -1, HEAD_DIM)).unbind(1)
    attended = apply_attention(apply_rope_and_norm(queries, "q_norm"), apply_rope_and_norm(keys, "k_norm"), values)
    x = x.addcmul(attention_gate, apply_linear(weights, "attn.out", attended))

    normalized = functional.layer_norm(x, x.shape[-1:], 1 + mlp_scale, mlp_shift, BLOCK_NORM_EPSILON)
    intermediate = functional.gelu(apply_linear(weights, "mlp.mlp.0", normalized), approximate="tanh")
    return x.addcmul(mlp_gate, apply_linear(weights, "mlp.mlp.2", intermediate))


def run_dino_layer(weights: Weights, x: Tensor) -> Tensor:
    def apply_rope(heads: Tensor) -> Tensor:
        first_half, second_half = heads.chunk(2, -1)
        return (heads * weights["cos"]).addcmul_(torch.cat([-second_half, first_half], -1), weights["sin"])

    normalized = apply_layer_norm(weights, "norm1", x)
    queries = apply_linear(weights, "attention.q_proj", normalized).unflatten(1, (-1, HEAD_DIM))
    keys = apply_linear(weights, "attention.k_proj", normalized).unflatten(1, (-1, HEAD_DIM))
    values = apply_linear(weights, "attention.v_proj", normalized).unflatten(1, (-1, HEAD_DIM))
    attended = apply_attention(apply_rope(queries), apply_rope(keys), values)
    x = x.addcmul(weights["layer_scale1.lambda1"], apply_linear(weights, "attention.o_proj", attended))

    normalized = apply_layer_norm(weights, "norm2", x)
    gate = functional.silu(apply_linear(weights, "mlp.gate_proj", normalized), inplace=True)
    intermediate = gate.mul_(apply_linear(weights, "mlp.up_proj", normalized))
    return x.addcmul(weights["layer_scale2.lambda1"], apply_linear(weights, "mlp.down_proj", intermediate))


def load_weights(path: Path, *prefixes: str) -> Weights:
    """Loads the tensors whose names start with one of `prefixes`, and strips the prefix from each name."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in load_file(path).items()
        for prefix in prefixes
        if name.startswith(prefix)
    }


def time_torch_layer(layer: TorchLayer, dtype: torch.dtype) -> float:
    """Returns the seconds of one forward pass, after one warm-up pass."""
    x = torch.randn(layer.token_count, layer.hidden_size, dtype=dtype)
    weights = {name: tensor.to(dtype, copy=True) for name, tensor in layer.weights.items()}
    layer.forward(weights, x)

    start = time.perf_counter()
    layer.forward(weights, x)
    return time.perf_counter() - start


def run_lowbit_bench(model_directory: Path, *options: str) -> Any:
    command = [str(LOWBIT), "bench", str(model_directory), "--threads", str(THREAD_COUNT), "--repeat", "1", "--json"]
    return json.loads(subprocess.run([*command, *options], check=True, stdout=subprocess.PIPE).stdout)


def compare_layers(model_directory: Path) -> None:
    """Prints a Markdown table row with the median times of each layer, in milliseconds."""
    angles = torch.randn(DINO_TOKEN_COUNT, 1, HEAD_DIM)
    rope_tables = {"cos": angles.cos(), "sin": angles.sin()}
    dino_weights = load_weights(model_directory / "dinov3.safetensors", "layer.0.") | rope_tables
    denoiser_weights = load_weights(model_directory / "denoiser.safetensors", "blocks.0.", "repo_layers.0.")
    layers = {
        "denoiser_block": TorchLayer(run_denoiser_block, denoiser_weights, DENOISER_TOKEN_COUNT, hidden_size=1024),
        "dino_layer": TorchLayer(run_dino_layer, dino_weights, DINO_TOKEN_COUNT, hidden_size=1280),
    }

    seconds: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in layers}
    for _ in range(TIMED_RUN_COUNT):
        precise_report = run_lowbit_bench(model_directory, "--precise")
        default_report = run_lowbit_bench(model_directory)
        for name, layer in layers.items():
            seconds[name]["torch_f32"].append(time_torch_layer(layer, torch.float32))
            seconds[name]["torch_bf16"].append(time_torch_layer(layer, torch.bfloat16))
            seconds[name]["precise"].append(precise_report[name]["seconds"])
            seconds[name]["default"].append(default_report[name]["seconds"])
            seconds[name]["roofline"].append(default_report[name]["limit_seconds"])

    for name, columns in seconds.items():
        milliseconds = {column: 1e3 * statistics.median(samples) for column, samples in columns.items()}
        precise_speedup = milliseconds["torch_f32"] / milliseconds["precise"]
        default_speedup = min(milliseconds["torch_f32"], milliseconds["torch_bf16"]) / milliseconds["default"]
        cells = [
            name,
            f"{milliseconds['torch_f32']:.0f}",
            f"{milliseconds['torch_bf16']:.0f}",
            f"{milliseconds['precise']:.0f} ({precise_speedup:.2f}x)",
            f"{milliseconds['default']:.0f} ({default_speedup:.2f}x)",
            f"{milliseconds['roofline'] / milliseconds['default']:.0%}",
        ]
        print(f"| {' | '.join(cells)} |")


def profile_run(model_directory: Path) -> None:
    """Prints the time and peak memory of each stage. It reads and resets the peak RSS at each progress line (Linux)."""
    command = [str(LOWBIT), "splat", str(model_directory / "photo.jpg"), "-o", str(model_directory / "object.ply")]
    command += ["--model", str(model_directory), "--json"]
    peak_kilobytes: dict[str, int] = defaultdict(int)
    stage = "reading the photo"

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stderr
        process_directory = Path(f"/proc/{process.pid}")
        for line in process.stderr:
            if match := re.search(r"VmHWM:\s*(\d+)", (process_directory / "status").read_text()):
                peak_kilobytes[stage] = max(peak_kilobytes[stage], int(match[1]))
                (process_directory / "clear_refs").write_text(RESET_PEAK_RSS)
            stage = line.split(": ")[1]
        print(json.loads(process.stdout.read())["objects"][0])
    print({stage: f"{kilobytes * 1024 / 1e9:.2f} GB" for stage, kilobytes in peak_kilobytes.items()})


def main() -> None:
    actions = {"make": write_random_model, "layers": compare_layers, "run": profile_run}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("model_directory", type=Path, help="the directory of the random model, which takes 5.2 GB")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(THREAD_COUNT)
    torch.set_grad_enabled(False)
    actions[arguments.action](arguments.model_directory)


if __name__ == "__main__":
    main()
