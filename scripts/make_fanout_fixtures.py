"""Writes tests/fixtures/fanout: a B1FO model and two text encoders, each with its reference outputs.

The model's outputs come from the NumPy implementation in b1fo.py, and the encoders' from sentence-transformers.
"""

import json
import shutil
import string
from pathlib import Path

import b1fo
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

FIXTURE_DIRECTORY = Path(__file__).resolve().parent.parent / "tests/fixtures/fanout"
TEXTS = ["crane", "A Crane lifts 20 tons; another flies.", "Café <pad> 鶴, naïve!", "a", "ab " * 66, "long text " * 40]
MODEL_SHAPE = b1fo.Shape(
    hidden_size=96, embedding_size=20, layer_count=2, head_count=4, intermediate_size=160, direction_count=7
)
# The tensors that the checkpoint stores as int4, and the shapes of their scales: per tensor, per group and per row.
INT4_SCALE_SHAPES = {"time_mlp.0.weight": (1, 1), "time_mlp.2.weight": (96, 3), "query_projection.weight": (96, 1)}
CANDIDATE_QUERY_COUNT = 200
FIXTURE_QUERY_COUNT = 11
ENCODER_HIDDEN_SIZE = 40


def write_model() -> None:
    rng = np.random.default_rng(0)
    state = b1fo.create_random_state(MODEL_SHAPE, rng)

    # The checkpoint uses every encoding that the exporter reads. One optional bias is absent.
    state["layers.1.mlp.fc2.linear.bias"][:] = 0
    checkpoint: dict[str, np.ndarray] = {f"backbone.{name}": tensor.copy() for name, tensor in state.items()}
    del checkpoint["backbone.layers.1.mlp.fc2.linear.bias"]

    # Every binary layer but the first is bit-packed.
    for name in [name for name in checkpoint if name.endswith("linear.weight")][1:]:
        checkpoint[name.replace("weight", "packed_weight")] = b1fo.pack_signs(checkpoint.pop(name))

    for name, scale_shape in INT4_SCALE_SHAPES.items():
        codes = rng.normal(0, 3, state[name].shape).round().clip(-8, 7).astype(np.int8)
        scales = rng.uniform(0.02, 0.05, scale_shape).astype(np.float32)
        state[name] = (codes.reshape(scales.size, -1) * scales.reshape(-1, 1)).reshape(codes.shape)
        del checkpoint[f"backbone.{name}"]
        checkpoint[f"backbone.{name}.packed"] = (codes[:, 0::2] & 15 | codes[:, 1::2] << 4).view(np.uint8)
        checkpoint[f"backbone.{name}.scale"] = scales
    save_file(checkpoint, FIXTURE_DIRECTORY / "state.safetensors")
    (FIXTURE_DIRECTORY / "model.bin").write_bytes(b1fo.serialize_model(MODEL_SHAPE, state))

    # Keep the queries with the largest sign margins, so that float32 rounding cannot flip a sign.
    noise_shape = (CANDIDATE_QUERY_COUNT, MODEL_SHAPE.direction_count, MODEL_SHAPE.embedding_size)
    queries = rng.standard_normal((CANDIDATE_QUERY_COUNT, MODEL_SHAPE.embedding_size), np.float32)
    noise = rng.standard_normal(noise_shape, np.float32)
    directions, sign_margins = b1fo.run_forward_pass(MODEL_SHAPE, state, queries, noise)
    selected_indices = np.argsort(sign_margins)[-FIXTURE_QUERY_COUNT:]
    np.save(FIXTURE_DIRECTORY / "queries.npy", queries[selected_indices])
    np.save(FIXTURE_DIRECTORY / "noise.npy", np.asfortranarray(noise[selected_indices], np.float64))
    np.save(FIXTURE_DIRECTORY / "directions.npy", directions[selected_indices].astype(np.float32))


def write_encoder(model_type: str, pooling_mode: str, normalizes_output: bool) -> None:
    model_directory = FIXTURE_DIRECTORY / model_type
    is_bert = model_type == "bert"
    special_tokens = ["[PAD]", "[CLS]", "[SEP]", "[MASK]"] if is_bert else ["<s>", "<pad>", "</s>", "<mask>"]
    characters = [*string.ascii_lowercase, *string.digits]
    continuations = [f"##{character}" for character in characters]
    tokens = [*special_tokens, "[UNK]", *characters, *continuations, *".,;", "crane", "##ing"]
    tokenizer_class = transformers.BertTokenizer if is_bert else transformers.MPNetTokenizer
    tokenizer_class(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(model_directory)

    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokens),
        max_position_embeddings=150,
        hidden_size=ENCODER_HIDDEN_SIZE,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=72,
    )
    network = transformers.AutoModel.from_config(config)
    for parameter in network.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    network.save_pretrained(model_directory)

    modules = [Transformer(str(model_directory), max_seq_length=140), Pooling(ENCODER_HIDDEN_SIZE, pooling_mode)]
    if normalizes_output:
        modules.append(Normalize())
    SentenceTransformer(modules=modules).save(str(model_directory), create_model_card=False)
    np.save(FIXTURE_DIRECTORY / f"{model_type}.npy", SentenceTransformer(str(model_directory)).encode(TEXTS))


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
    FIXTURE_DIRECTORY.mkdir()
    write_model()
    write_encoder("bert", "mean", normalizes_output=True)
    write_encoder("mpnet", "max", normalizes_output=False)
    (FIXTURE_DIRECTORY / "texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in TEXTS))


if __name__ == "__main__":
    main()
