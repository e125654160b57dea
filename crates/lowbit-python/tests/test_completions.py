"""Tests `/v1/completions`: echo, prompt log-probabilities, token offsets and special tokens."""

import json
import shutil

import numpy as np
import openai
import pytest
from conftest import FIXTURES_DIRECTORY, HELLO_MESSAGES, create_model, start_server

BOS_TOKEN_ID = 1
EOS_TOKEN_ID = 2
VOCAB_SIZE = 256
# Its characters take one, two, three and four bytes. The tokenizer splits the last two into one token per byte.
MULTIBYTE_TEXT = "aé€😀b"
MULTIBYTE_OFFSETS = [0, 1, 2, 2, 2, 3, 3, 3, 3, 4]


def read_reference_tensor(name, dtype):
    """Reads a tensor from the safetensors file of transformers' results for the `llama-bf16` fixture."""
    contents = (FIXTURES_DIRECTORY / "llama-bf16/expected.safetensors").read_bytes()
    data_start = 8 + int.from_bytes(contents[:8], "little")
    start, end = json.loads(contents[8:data_start])[name]["data_offsets"]
    return np.frombuffer(contents[data_start + start : data_start + end], dtype)


def complete(server, prompt, extra_body=None, **parameters):
    parameters = {"temperature": 0} | parameters
    return server.client.completions.create(model="tiny", prompt=prompt, extra_body=extra_body, **parameters)


def complete_in_both_modes(server, prompt, **parameters):
    """Returns the only choice of a request, after checking that the chunks of its stream add up to it."""
    [choice] = complete(server, prompt, **parameters).choices
    deltas = [chunk.choices[0] for chunk in complete(server, prompt, stream=True, **parameters)]

    assert "".join(delta.text for delta in deltas) == choice.text
    assert deltas[-1].finish_reason == choice.finish_reason
    for name in ["tokens", "token_logprobs", "top_logprobs", "text_offset"]:
        streamed = [value for delta in deltas if delta.logprobs for value in getattr(delta.logprobs, name)]
        assert streamed == getattr(choice.logprobs, name)
    return choice


def decode_token_text(token):
    return (
        bytes.fromhex(token.removeprefix("bytes:").replace("\\x", "")) if token.startswith("bytes:") else token.encode()
    )


@pytest.fixture(scope="module")
def precise_server(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("llama")
    for name in ["llama-bf16", "tokenizer"]:
        shutil.copytree(FIXTURES_DIRECTORY / name, model_directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
    with start_server(model_directory, "--precise") as running_server:
        yield running_server


@pytest.fixture(scope="module")
def reference():
    """Returns token IDs, and transformers' log-probabilities of every token after each of them."""
    logits = read_reference_tensor("logits", np.float32).reshape(-1, VOCAB_SIZE).astype(np.float64)
    return read_reference_tensor("input_ids", np.int64).tolist(), logits - np.logaddexp.reduce(logits, 1, keepdims=True)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_match_transformers(precise_server, reference, max_tokens):
    token_ids, expected = reference
    logprobs = complete_in_both_modes(precise_server, token_ids, echo=True, logprobs=1, max_tokens=max_tokens).logprobs

    assert len(logprobs.tokens) == len(token_ids) + max_tokens
    assert logprobs.token_logprobs[0] is None
    assert logprobs.top_logprobs[0] is None
    expected_ids = token_ids[1:] + [expected[-1].argmax()] * max_tokens
    positions = range(len(expected_ids))
    np.testing.assert_allclose(logprobs.token_logprobs[1:], expected[positions, expected_ids], atol=1e-3)
    top_logprobs = [max(candidates.values()) for candidates in logprobs.top_logprobs[1:]]
    np.testing.assert_allclose(top_logprobs, expected[positions].max(1), atol=1e-3)


def test_prompt_logprobs_list_the_top_tokens_and_the_actual_token_with_ranks(precise_server, reference):
    token_ids, expected = reference
    response = complete(precise_server, [token_ids[:9], token_ids[:4]], {"prompt_logprobs": 2}, max_tokens=1, n=2)

    assert [len(choice.prompt_logprobs) for choice in response.choices] == [9, 9, 4, 4]
    for choice in response.choices:
        assert choice.logprobs is None
        assert choice.prompt_logprobs[0] is None
        for candidates, actual_id, row in zip(choice.prompt_logprobs[1:], token_ids[1:], expected, strict=False):
            ranked_ids = np.argsort(-row).tolist()
            assert set(map(int, candidates)) == {actual_id, *ranked_ids[:2]}
            for token_id, candidate in candidates.items():
                assert candidate["logprob"] == pytest.approx(row[int(token_id)], abs=1e-3)
                assert candidate["rank"] == 1 + ranked_ids.index(int(token_id))


def test_echo_has_an_entry_for_a_generated_eos_token(server):
    parameters = {"logprobs": 0, "max_tokens": 1, "logit_bias": {EOS_TOKEN_ID: 100}}
    choice = complete_in_both_modes(server, "ab", echo=True, **parameters)

    assert choice.text == "ab"
    assert choice.logprobs.tokens == ["<s>", "a", "b", "</s>"]
    assert choice.logprobs.text_offset == [0, 0, 1, 2]
    assert complete(server, "ab", **parameters).choices[0].logprobs is None


def test_max_tokens_zero_returns_no_text_or_only_the_prompt(server):
    for is_echoed, expected_text in [(False, ""), (True, MULTIBYTE_TEXT)]:
        response = complete(server, MULTIBYTE_TEXT, echo=is_echoed, max_tokens=0)
        assert response.choices[0].text == expected_text
        assert response.choices[0].finish_reason == "length"
        assert response.usage.completion_tokens == 0


def test_offsets_count_characters_in_the_prompt_and_in_the_output(server):
    extra_body = {"schema": {"const": MULTIBYTE_TEXT}}
    choice = complete_in_both_modes(server, MULTIBYTE_TEXT, echo=True, logprobs=20, extra_body=extra_body)

    assert choice.text == f'{MULTIBYTE_TEXT}"{MULTIBYTE_TEXT}"'
    assert b"".join(map(decode_token_text, choice.logprobs.tokens[1:-1])) == choice.text.encode()
    output_offsets = [5, *(6 + offset for offset in MULTIBYTE_OFFSETS), 11, 12]
    assert choice.logprobs.text_offset == [0, *MULTIBYTE_OFFSETS, *output_offsets]
    # Half of the vocabulary is not valid UTF-8, and those tokens must not share a key.
    assert all(len(candidates) >= 20 for candidates in choice.logprobs.top_logprobs[1:])


def test_offsets_match_pythons_decoding_of_random_bytes(server):
    extra_body = {"ignore_eos": True}
    choice = complete_in_both_modes(
        server, "a", logprobs=0, max_tokens=400, temperature=2, seed=1, extra_body=extra_body
    )

    output = b""
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        is_special = token.startswith("<") and len(token) > 1
        token_bytes = b"" if is_special else decode_token_text(token)
        assert offset == len((output + token_bytes[:1]).decode(errors="replace")) - len(token_bytes[:1])
        output += token_bytes
    assert output.decode(errors="replace") == choice.text
    assert "\ufffd" in choice.text


def test_tokens_of_a_stop_string_have_the_offset_of_the_end_of_the_text(server):
    choice = complete_in_both_modes(server, "a", logprobs=0, stop="cde", extra_body={"schema": {"const": "bcdef"}})

    assert choice.text == '"b'
    assert choice.logprobs.tokens == list('"bcde')
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 2]


def test_chat_logprob_bytes_add_up_to_the_content(server):
    extra_body = {"schema": {"const": MULTIBYTE_TEXT}}
    [choice] = server.client.chat.completions.create(
        model="tiny", messages=HELLO_MESSAGES, logprobs=True, extra_body=extra_body
    ).choices

    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == choice.message.content.encode()
    assert all(decode_token_text(entry.token) == bytes(entry.bytes) for entry in choice.logprobs.content)


def test_sentencepiece_tokens_add_up_to_the_echoed_text(tmp_path):
    model_directory = create_model(tmp_path / "tiny")
    tokenizer = json.loads((FIXTURES_DIRECTORY / "tokenizer-sentencepiece/tokenizer.json").read_text())
    # Reversing the IDs after the special tokens moves the multi-character pieces into the model's smaller vocabulary.
    vocabulary = tokenizer["model"]["vocab"]
    pieces = sorted(vocabulary, key=vocabulary.get)[EOS_TOKEN_ID + 1 :]
    vocabulary.update(zip(reversed(pieces), range(EOS_TOKEN_ID + 1, len(vocabulary)), strict=True))
    (model_directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    with start_server(model_directory) as server:
        choice = complete_in_both_modes(server, "the tin", echo=True, logprobs=0, max_tokens=0)

    assert choice.text == "the tin"
    assert "".join(choice.logprobs.tokens[1:]) == choice.text
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[1:]:
        assert choice.text.startswith(token, offset)


def test_special_tokens_in_a_string_prompt_are_parsed(server):
    choice = complete_in_both_modes(server, "<s>a</s>b", echo=True, logprobs=0, max_tokens=0)
    assert choice.text == "<s>a</s>b"
    assert choice.logprobs.tokens == ["<s>", "<s>", "a", "</s>", "b"]
    assert choice.logprobs.text_offset == [0, 0, 3, 4, 8]

    response = complete(server, ["a", "<s></s>"], {"add_special_tokens": False, "ignore_eos": True})
    assert response.usage.prompt_tokens == 1 + 2
    assert response.usage.completion_tokens == 2 * 16
    assert complete(server, [BOS_TOKEN_ID, EOS_TOKEN_ID], echo=True, max_tokens=0).choices[0].text == "<s></s>"


@pytest.mark.parametrize(
    ("extra_body", "expected_message"),
    [
        ({"prompt_logprobs": 21}, "prompt_logprobs must be at most 20"),
        ({"prompt_logprobs": 1, "stream": True}, "cannot be combined with stream"),
        ({"logprobs": 21, "echo": True}, r"\blogprobs must be at most 20"),
    ],
)
def test_invalid_logprob_settings_are_rejected(server, extra_body, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message):
        complete(server, "a", extra_body)
