"""Tests `/tokenize` and `/detokenize` against the `tokenizers` package."""

import pytest
from conftest import HELLO_MESSAGES
from protocol_support import fetch_json, post_json
from tokenizers import Tokenizer

TEXT = "the 🦀</s> in é"


@pytest.fixture
def tokenizer(model_directory):
    return Tokenizer.from_file(str(model_directory / "tokenizer.json"))


@pytest.mark.parametrize(
    ("body", "expects_bos"),
    [
        ({"prompt": TEXT}, True),
        ({"prompt": TEXT, "add_special_tokens": False}, False),
        ({"content": TEXT}, False),
        ({"content": TEXT, "add_special": True}, True),
    ],
)
def test_text_round_trips_with_vllms_and_llama_cpps_defaults(server, tokenizer, body, expects_bos):
    expected_ids = tokenizer.encode(TEXT, add_special_tokens=expects_bos).ids
    response = fetch_json(server, "/tokenize", **body)
    assert (response["tokens"], response["count"]) == (expected_ids, len(expected_ids))

    expected_text = tokenizer.decode(expected_ids, skip_special_tokens=False)
    assert fetch_json(server, "/detokenize", tokens=expected_ids) == {"prompt": expected_text, "content": expected_text}


def test_special_tokens_can_be_left_as_text(server, tokenizer):
    tokenizer.encode_special_tokens = True
    expected_ids = tokenizer.encode(TEXT, add_special_tokens=False).ids
    assert fetch_json(server, "/tokenize", content=TEXT, parse_special=False)["tokens"] == expected_ids


def test_pieces_that_are_not_utf8_are_bytes(server):
    response = fetch_json(server, "/tokenize", content=" theß", with_pieces=True, return_token_strs=True)
    assert [token["piece"] for token in response["tokens"]] == [" the", [0xC3], [0x9F]]
    assert response["token_strs"] == [" the", r"bytes:\xc3", r"bytes:\x9f"]


def test_messages_are_rendered_as_for_a_chat_completion(server, tokenizer):
    expected_ids = tokenizer.encode("user: Hello</s>assistant:").ids
    assert fetch_json(server, "/tokenize", messages=HELLO_MESSAGES)["tokens"] == expected_ids
    response = fetch_json(server, "/tokenize", messages=HELLO_MESSAGES, add_generation_prompt=False)
    assert response["tokens"] == tokenizer.encode("user: Hello</s>").ids


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("/tokenize", {}, "prompt: this field is required"),
        ("/detokenize", {"tokens": [3, 999]}, "999 is not a token ID"),
        ("/detokenize", {"tokens": [-1]}, "tokens: "),
        pytest.param("/detokenize", {"tokens": [3] * (2**20 + 1)}, "at most 1048576", id="oversized"),
    ],
)
def test_invalid_requests_are_rejected(server, path, body, expected_message):
    response = post_json(server, path, **body)
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]
