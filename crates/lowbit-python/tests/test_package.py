"""Tests the `lowbit` Python package against the CLI, the server and the fixtures' reference outputs."""

import json
import signal
import subprocess
import threading

import lowbit
import numpy as np
import pytest
from conftest import FIXTURES_DIRECTORY, HELLO_MESSAGES, LOWBIT_COMMAND, TIMEOUT_SECONDS

BOS_TOKEN_ID = 1
EOS_TOKEN_ID = 2
# The search fixture's vector for a document is its bytes minus this offset.
CORPUS_BYTE_OFFSET = 109


def run_cli(*arguments):
    command = [*LOWBIT_COMMAND, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT_SECONDS).stdout)


def test_cli_server_and_package_generate_the_same_text(model_directory, server):
    expected = run_cli("run", model_directory, "-p", "Hello", "-n", 20)
    model = lowbit.Model(model_directory, threads=1)

    response = server.client.chat.completions.create(model="tiny", messages=HELLO_MESSAGES, max_tokens=20)
    assert response.choices[0].message.content == expected["text"]
    assert response.usage.prompt_tokens == expected["prompt_tokens"] == 23

    stream = model.stream(HELLO_MESSAGES, max_tokens=20)
    assert "".join(stream) == expected["text"]
    assert stream.finish_reason == expected["finish_reason"]
    assert model.chat("Hello", max_tokens=20) == expected["text"]
    assert model.batch(["a", HELLO_MESSAGES], max_tokens=20) == [model.generate("a", max_tokens=20), expected["text"]]


def test_chat_prompt_has_exactly_one_bos_token(model_directory):
    model = lowbit.Model(model_directory)
    ids = model.encode(HELLO_MESSAGES)

    assert len(ids) == 23
    assert ids[0] == BOS_TOKEN_ID
    assert ids.count(BOS_TOKEN_ID) == 1
    assert model.decode(ids) == "user: Helloassistant:"


def test_quantization_and_logits_match_the_cli(tmp_path):
    source_directory = FIXTURES_DIRECTORY / "llama-bf16"
    report = lowbit.quantize(source_directory, tmp_path / "quantized", format="nf3", calibrate="none")
    assert 3.2 < report["bits_per_weight"] < 5

    run_cli("logits", tmp_path / "quantized", "--ids", "1,2,3", "-o", tmp_path / "logits.npy")
    logits = lowbit.Model(source_directory, quant="nf3", calibrate="none").logits(np.array([1, 2, 3]))
    assert np.array_equal(logits, np.load(tmp_path / "logits.npy"))


def test_generation_releases_the_gil_and_stops_on_sigint(model_directory):
    model = lowbit.Model(model_directory, threads=1)
    # A background job inherits SIGINT as ignored, so the default handler is restored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()

    with pytest.raises(KeyboardInterrupt):
        model.generate("a", ignore_eos=True, max_tokens=100_000)
    assert model.generate("a", schema={"const": 12}) == "12"


def test_error_messages_identify_the_invalid_input(model_directory):
    with pytest.raises(lowbit.Error, match="no such file"):
        lowbit.Model(model_directory / "absent")

    model = lowbit.Model(model_directory)
    for prompt, parameters, expected_message in [
        ("a", {"temprature": 1}, "temprature"),
        ("a", {"temperature": float("nan")}, "not JSON-serializable"),
        ([{"role": "user"}], {}, "a role and content"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            model.stream(prompt, **parameters)


def test_numpy_inputs_are_accepted_and_special_tokens_in_a_string_are_parsed(model_directory):
    model = lowbit.Model(model_directory)
    ids = model.encode("</s>x")

    assert ids[1:-1] == [EOS_TOKEN_ID]
    assert model.generate(np.array(ids), max_tokens=np.int64(3), logit_bias={ids[-1]: 100}) == "xxx"


def test_encoder_matches_sentence_transformers():
    texts = [json.loads(line) for line in (FIXTURES_DIRECTORY / "fanout/texts.jsonl").read_text().splitlines()]
    with pytest.warns(UserWarning, match="were truncated"):
        embeddings = lowbit.Encoder(FIXTURES_DIRECTORY / "fanout/bert", precise=True).embed(texts)
    np.testing.assert_allclose(embeddings, np.load(FIXTURES_DIRECTORY / "fanout/bert.npy"), atol=1e-4)


def test_encoder_returns_zeros_for_a_blank_text():
    encoder = lowbit.Encoder(FIXTURES_DIRECTORY / "fanout/bert")
    embeddings = encoder.embed(["", "crane", " \n", "bird"])
    assert not embeddings[::2].any()
    assert np.array_equal(embeddings[1::2], encoder.embed(["crane", "bird"]))


def test_fanout_model_matches_the_cli(tmp_path):
    model_path = FIXTURES_DIRECTORY / "fanout/model.bin"
    queries_path = FIXTURES_DIRECTORY / "fanout/queries.npy"
    output_path = tmp_path / "directions.npy"

    run_cli("fanout", "run", model_path, "--queries", queries_path, "-o", output_path)
    assert np.array_equal(lowbit.Fanout(model_path).run(np.load(queries_path)), np.load(output_path))


def test_search_matches_the_server(server):
    document = (FIXTURES_DIRECTORY / "lowbit-v1-fanout/corpus.txt").read_text().splitlines()[7]
    query = [byte - CORPUS_BYTE_OFFSET for byte in document.encode()]

    hits = lowbit.Search(FIXTURES_DIRECTORY / "lowbit-v1-fanout/trained").search(query, 3, "nearest")
    response = server.client.post("/fanout", cast_to=object, body={"query": query, "k": 3, "method": "nearest"})
    assert hits[0]["text"] == document
    assert [hit["index"] for hit in hits] == [hit["index"] for hit in response["results"]]


def test_bit1_generation_matches_the_cli():
    model_path = FIXTURES_DIRECTORY / "bit1/whole-words.bin"
    output = lowbit.Bit1(model_path).generate(b"AB", max_tokens=9)

    assert len(output) == 9
    assert output.decode(errors="replace") == run_cli("run", model_path, "-p", "AB", "-n", 9)["text"]


def test_splat_output_matches_the_cli(tmp_path):
    image_path = FIXTURES_DIRECTORY / "splat/cases/input.png"
    splat_model_directory = FIXTURES_DIRECTORY / "splat/model"

    splats = lowbit.splat(image_path, model=splat_model_directory, gaussians=64)
    splats.save(tmp_path / "package.ply")
    run_cli("splat", image_path, "-o", tmp_path / "cli.ply", "--model", splat_model_directory, "--gaussians", 64)

    assert (tmp_path / "package.ply").read_bytes() == (tmp_path / "cli.ply").read_bytes()
    assert splats.arrays()["rotation"].shape == (64, 4)
