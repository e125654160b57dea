"""A NumPy reference for B1FO that is independent of lowbit: random weights, the file format and the forward pass."""

import struct
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
StateDict = dict[str, Array]

FORMAT_VERSION = 1
SIGMA = 80.0
LAYER_NORM_EPSILON = 1e-5
TIMESTEP_MAX_PERIOD = 10_000


@dataclass(frozen=True)
class Shape:
    """The dimensions in the header of a B1FO file, in file order."""

    hidden_size: int
    embedding_size: int
    layer_count: int
    head_count: int
    intermediate_size: int
    direction_count: int


def create_random_state(shape: Shape, rng: np.random.Generator) -> StateDict:
    """Return random values for every tensor, in file order."""
    hidden_size = shape.hidden_size
    weight_shapes: dict[str, tuple[int, ...]] = {
        "time_mlp.0": (hidden_size, hidden_size),
        "time_mlp.2": (hidden_size, hidden_size),
        "input_projection": (hidden_size, shape.embedding_size),
        "query_projection": (hidden_size, shape.embedding_size),
        "output_projection": (shape.embedding_size, hidden_size),
        "final_norm": (hidden_size,),
    }
    for layer_index in range(shape.layer_count):
        prefix = f"layers.{layer_index}"
        for norm in ("norm1", "norm2", "norm3"):
            weight_shapes[f"{prefix}.{norm}"] = (hidden_size,)
        for attention in ("self_attn", "cross_attn"):
            for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
                weight_shapes[f"{prefix}.{attention}.{projection}.linear"] = (hidden_size, hidden_size)
        weight_shapes[f"{prefix}.mlp.fc1.linear"] = (shape.intermediate_size, hidden_size)
        weight_shapes[f"{prefix}.mlp.fc2.linear"] = (hidden_size, shape.intermediate_size)

    state = {"position": rng.normal(0, 1, (1, shape.direction_count, hidden_size))}
    for module, weight_shape in weight_shapes.items():
        mean = 1 if "norm" in module else 0
        state[f"{module}.weight"] = rng.normal(mean, weight_shape[-1] ** -0.5, weight_shape)
        state[f"{module}.bias"] = rng.normal(0, 0.2, weight_shape[0])
    return {name: tensor.astype(np.float32) for name, tensor in state.items()}


def pack_signs(weights: Array) -> NDArray[np.int32]:
    """Pack the signs of each row into 32-bit words, least significant bit first."""
    return np.packbits(weights >= 0, axis=1, bitorder="little").view(np.int32)


def serialize_model(shape: Shape, state: StateDict) -> bytes:
    """Return the contents of a B1FO file."""
    tensors = (pack_signs(tensor) if name.endswith("linear.weight") else tensor for name, tensor in state.items())
    header = b"B1FO" + struct.pack("<7I", FORMAT_VERSION, *astuple(shape))
    return header + b"".join(tensor.tobytes() for tensor in tensors)


def run_forward_pass(shape: Shape, state: StateDict, queries: Array, noise: Array) -> tuple[Array, Array]:
    """Run the full network in float64, without lowbit's simplifications.

    Returns the directions, and each query's sign margin: the smallest magnitude of any value that was binarized. A
    rounding error can flip a sign only where the margin is small.
    """
    sign_margins = np.full(len(queries), np.inf)

    def apply_linear(module: str, inputs: Array) -> Array:
        return inputs @ state[f"{module}.weight"].T.astype(np.float64) + state[f"{module}.bias"]

    def apply_binary_linear(module: str, inputs: Array) -> Array:
        np.minimum(sign_margins, np.abs(inputs).min(axis=(1, 2)), out=sign_margins)
        input_signs = np.where(inputs >= 0, 1.0, -1.0)
        weight_signs = np.where(state[f"{module}.linear.weight"] >= 0, 1.0, -1.0)
        return np.asarray(input_signs @ weight_signs.T / np.sqrt(inputs.shape[-1]) + state[f"{module}.linear.bias"])

    def apply_layer_norm(module: str, inputs: Array) -> Array:
        deviation = np.sqrt(inputs.var(-1, keepdims=True) + LAYER_NORM_EPSILON)
        normalized = (inputs - inputs.mean(-1, keepdims=True)) / deviation
        return np.asarray(normalized * state[f"{module}.weight"] + state[f"{module}.bias"])

    def project_heads(module: str, inputs: Array) -> Array:
        return apply_binary_linear(module, inputs).reshape(*inputs.shape[:2], shape.head_count, -1)

    def apply_attention(module: str, inputs: Array, context: Array) -> Array:
        query = project_heads(f"{module}.q_proj", inputs)
        key = project_heads(f"{module}.k_proj", context)
        value = project_heads(f"{module}.v_proj", context)
        weights = np.exp(np.einsum("nqhd,nkhd->nhqk", query, key) / np.sqrt(query.shape[-1]))
        output = np.einsum("nhqk,nkhd->nqhd", weights / weights.sum(-1, keepdims=True), value)
        return apply_binary_linear(f"{module}.out_proj", output.reshape(inputs.shape))

    # EDM preconditioning.
    data_variance = 1 / shape.embedding_size
    input_scale = (SIGMA**2 + data_variance) ** -0.5
    skip_scale = data_variance * input_scale**2
    output_scale = SIGMA * data_variance**0.5 * input_scale

    angles = np.log(SIGMA) / 4 * TIMESTEP_MAX_PERIOD ** -np.linspace(0, 1, shape.hidden_size // 2, endpoint=False)
    time_hidden = apply_linear("time_mlp.0", np.concatenate([np.cos(angles), np.sin(angles)]))
    time_embedding = apply_linear("time_mlp.2", time_hidden / (1 + np.exp(-time_hidden)))

    noisy_input = SIGMA * noise.astype(np.float64)
    hidden = apply_linear("input_projection", input_scale * noisy_input) + state["position"] + time_embedding
    context = apply_linear("query_projection", queries[:, None])
    for layer_index in range(shape.layer_count):
        prefix = f"layers.{layer_index}"
        normalized = apply_layer_norm(f"{prefix}.norm1", hidden)
        hidden = hidden + apply_attention(f"{prefix}.self_attn", normalized, normalized)
        hidden = hidden + apply_attention(f"{prefix}.cross_attn", apply_layer_norm(f"{prefix}.norm2", hidden), context)
        # GELU is omitted: it preserves the sign, and NumPy has no erf.
        intermediate = apply_binary_linear(f"{prefix}.mlp.fc1", apply_layer_norm(f"{prefix}.norm3", hidden))
        hidden = hidden + apply_binary_linear(f"{prefix}.mlp.fc2", intermediate)

    network_output = apply_linear("output_projection", apply_layer_norm("final_norm", hidden))
    directions = skip_scale * noisy_input + output_scale * network_output
    return directions / np.linalg.norm(directions, axis=-1, keepdims=True), sign_margins
