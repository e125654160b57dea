"""Tests which request fields are honored under other names, ignored, or rejected, on every generation route."""

import json

import pytest
from conftest import HELLO_MESSAGES, TIMEOUT_SECONDS, create_model, start_server
from protocol_support import fetch_json, post_json

REQUESTS = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO_MESSAGES},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO_MESSAGES},
}
HARMLESS_FIELDS = {
    "verbosity": "low",
    "prediction": {"type": "content", "content": "a"},
    "store": True,
    "cache_prompt": False,
    "prompt_cache_key": "a",
    "tools": [{"type": "web_search"}],
    "stream_options": {"include_obfuscation": True},
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "dry_multiplier": 0.0,
    "logit_bias": [],
    "field_from_the_future": {"a": 1},
}


def generate_text(server, path, **fields):
    response = fetch_json(server, path, **REQUESTS[path] | {"max_tokens": 12} | fields)
    match response:
        case {"choices": [{"text": text} | {"message": {"content": text}}]}:
            return text
        case {"output": [{"content": [{"text": text}]}]} | {"content": [{"text": text}]}:
            return text
    pytest.fail(f"the response has no text: {response}")


@pytest.mark.parametrize("path", REQUESTS)
def test_fields_that_cannot_change_the_answer_are_accepted(server, path):
    assert generate_text(server, path, **HARMLESS_FIELDS) == generate_text(server, path)


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize(
    ("other_spelling", "own_spelling"),
    [
        ({"repeat_penalty": 0.1}, {"repetition_penalty": 0.1}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_output_tokens": 3}, {"max_tokens": 3}),
        ({"json_schema": {"const": 7}}, {"schema": {"const": 7}}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"schema": {"const": 7}}),
    ],
)
def test_other_servers_spellings_are_honored(server, path, other_spelling, own_spelling):
    expected_text = generate_text(server, path, **own_spelling)
    assert generate_text(server, path, **other_spelling) == expected_text != generate_text(server, path)


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"grammar": 'root ::= "a"'},
        {"use_beam_search": True},
        {"structured_outputs": {"regex": "a"}},
        {"best_of": 2},
        {"functions": [{"name": "f"}]},
        {"max_tokens": -3},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
    ],
)
def test_settings_that_would_change_the_answer_are_rejected(server, path, fields):
    response = post_json(server, path, **REQUESTS[path] | fields)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{next(iter(fields))}: ")


@pytest.mark.parametrize("path", REQUESTS)
def test_keyword_that_cannot_be_enforced_is_skipped_without_strict(server, path):
    definition = {
        "name": "seven",
        "schema": {"type": "array", "const": [7], "uniqueItems": True, "not": {"minItems": 2}},
    }
    text = generate_text(server, path, response_format={"type": "json_schema", "json_schema": definition})
    assert json.loads(text) == [7]


def test_minus_one_means_no_token_limit_and_a_random_seed(tmp_path):
    with start_server(create_model(tmp_path, max_position_embeddings=64)) as server:
        body = {"prompt": "a", "max_tokens": -1, "seed": -1, "temperature": 2, "ignore_eos": True}
        first, second = [fetch_json(server, "/v1/completions", **body) for _ in range(2)]
    assert first["usage"]["total_tokens"] == 64
    assert first["choices"] != second["choices"]


def test_unknown_names_are_logged_once_and_other_text_never(model_directory):
    fields = {"novel_field": "private", "a private sentence": 1, "store": True, "tools": [{"type": "novel_tool"}]}
    with start_server(model_directory) as server:
        for _ in range(2):
            generate_text(server, "/v1/chat/completions", **fields)
        server.process.terminate()
        assert server.process.wait(TIMEOUT_SECONDS) == 0
        log = server.process.stderr.read()

    assert [log.count(text) for text in ["novel_field", "novel_tool", "private", "store"]] == [1, 1, 0, 0]


def test_number_of_unknown_fields_is_limited(server):
    response = post_json(server, "/v1/embeddings", input="a", **{f"field_{index}": 1 for index in range(513)})
    assert response.status_code == 400
    assert "513 unknown fields" in response.json()["error"]["message"]


def test_unknown_path_is_named(server):
    response = post_json(server, "/v1/v1/chat/completions")
    assert response.status_code == 404
    assert "/v1/v1/chat/completions" in response.json()["error"]["message"]
