"""Tests the server through the official OpenAI client."""

import json

import jsonschema
import lowbit
import numpy as np
import openai
import pytest
from conftest import FIXTURES_DIRECTORY, HELLO_MESSAGES, create_model, start_server

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "Oslo"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def complete_chat(server, messages=HELLO_MESSAGES, **parameters):
    return server.client.chat.completions.create(model="tiny", messages=messages, **parameters)


def force_output(text):
    """Returns the request parameters that constrain the output to `text` as a JSON string."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": text}}}}


def test_streamed_chunks_concatenate_to_the_non_streamed_response(server):
    parameters = {"max_tokens": 40, "temperature": 1, "seed": -7, "n": 2, "extra_body": {"ignore_eos": True}}
    response = complete_chat(server, **parameters)
    *chunks, usage_chunk = complete_chat(server, stream=True, stream_options={"include_usage": True}, **parameters)

    for choice in response.choices:
        choice_chunks = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(chunk.delta.content or "" for chunk in choice_chunks) == choice.message.content
        assert choice_chunks[0].delta.role == "assistant"
        assert choice_chunks[-1].finish_reason == choice.finish_reason == "length"
    assert response.choices[0].message.content != response.choices[1].message.content

    assert usage_chunk.choices == []
    assert usage_chunk.usage.completion_tokens == 80
    assert usage_chunk.usage.prompt_tokens == 23
    assert usage_chunk.usage.prompt_tokens_details.cached_tokens == 22
    assert [model.id for model in server.client.models.list()] == [response.model, "bert"]


@pytest.mark.parametrize(
    ("text", "parameters", "expected_content", "expected_finish_reason"),
    [
        ("🦀", {}, '"🦀"', "stop"),
        ("🦀", {"max_tokens": 3}, '"\ufffd', "length"),
        ("aENDb", {"stop": "END"}, '"a', "stop"),
        ("a#$%", {"stop": ["#$%"], "max_completion_tokens": 4}, '"a#$', "length"),
    ],
)
def test_incomplete_characters_and_partial_stop_strings_are_buffered(
    server, text, parameters, expected_content, expected_finish_reason
):
    choice = complete_chat(server, **force_output(text), **parameters).choices[0]
    assert choice.message.content == expected_content
    assert choice.finish_reason == expected_finish_reason

    chunks = complete_chat(server, stream=True, **force_output(text), **parameters)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected_content


def test_output_matches_the_json_schema(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "trip", "strict": True, "schema": SCHEMA}}
    for seed in range(4):
        response = complete_chat(server, response_format=response_format, temperature=2, seed=seed)
        jsonschema.validate(json.loads(response.choices[0].message.content), SCHEMA)


def test_tool_call_is_parsed_and_accepted_as_history(server):
    parameters = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    choice = complete_chat(server, **parameters).choices[0]
    with server.client.chat.completions.stream(model="tiny", messages=HELLO_MESSAGES, **parameters) as stream:
        streamed_choice = stream.get_final_completion().choices[0]

    [call] = choice.message.tool_calls
    [streamed_call] = streamed_choice.message.tool_calls
    assert choice.finish_reason == streamed_choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    assert call.function.name == "weather"
    assert call.function.arguments == streamed_call.function.arguments
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

    history = [*HELLO_MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    response = complete_chat(server, history, tools=TOOLS, max_tokens=5)
    assert response.usage.prompt_tokens_details.cached_tokens > 300
    assert not response.choices[0].message.tool_calls


def test_tool_call_ignores_stop_strings_and_unsupported_keywords_unless_strict(server):
    schema = SCHEMA | {"not": {"required": ["x"]}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    parameters = {"tool_choice": "required", "parallel_tool_calls": False, "stop": "\n"}

    [call] = complete_chat(server, tools=tools, **parameters).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), schema)

    tools[0]["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="function f: the schema cannot be enforced: .*not"):
        complete_chat(server, tools=tools, **parameters)


def test_long_reference_chain_compiles(server):
    reference_count = 600
    definitions = {
        str(index): {"allOf": [{"$ref": f"#/$defs/{index + 1}"}, {"minimum": 0}]} for index in range(reference_count)
    }
    schema = {"$ref": "#/$defs/0", "$defs": definitions | {str(reference_count): {"const": 7}}}
    assert complete_chat(server, extra_body={"schema": schema}).choices[0].message.content == "7"


def test_chat_and_text_completions_return_the_same_logprobs(server, model_directory):
    chat_logprobs = complete_chat(server, max_tokens=4, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    prompt_ids = lowbit.Model(model_directory).encode(HELLO_MESSAGES)
    completion = server.client.completions.create(model="tiny", prompt=prompt_ids, max_tokens=4, logprobs=2)

    assert len(chat_logprobs) == 4
    assert [entry.logprob for entry in chat_logprobs] == completion.choices[0].logprobs.token_logprobs
    for entry in chat_logprobs:
        assert len(entry.top_logprobs) == 2
        assert entry.top_logprobs[0].bytes == entry.bytes


def test_embeddings_match_sentence_transformers(server):
    record = json.loads((FIXTURES_DIRECTORY / "fanout/texts.jsonl").read_text().splitlines()[0])
    text = record if isinstance(record, str) else record["text"]
    expected = np.load(FIXTURES_DIRECTORY / "fanout/bert.npy")[0]

    # The client requests Base64 when the format is omitted.
    for encoding_format in [openai.omit, "float"]:
        response = server.client.embeddings.create(model="bert", input=text, encoding_format=encoding_format)
        np.testing.assert_allclose(response.data[0].embedding, expected, atol=5e-3)

    with pytest.raises(openai.BadRequestError, match="exceed the encoder.*maximum sequence length"):
        server.client.embeddings.create(model="bert", input="word " * 1000)


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"n": 0}, "n:"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"extra_body": {"repetition_penalty": 1e-40}}, "repetition_penalty"),
        (force_output("a") | {"extra_body": {"schema": {}}}, "not both"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"top_logprobs": 2}, "requires logprobs"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "unique name"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "unknown_role", "content": ""}]}, "unknown_role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, "text"),
        ({"extra_body": {"schema": {"$ref": "other.json"}}}, "schema"),
        (force_output("x" * 2_200_000), "limit"),
    ],
)
def test_invalid_or_unsupported_parameters_are_rejected(server, parameters, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message) as error_info:
        complete_chat(server, stream=True, **parameters)
    assert error_info.value.type == "invalid_request_error"


def test_context_overflow_template_exception_and_missing_encoder_are_errors(tmp_path):
    template = "{{ raise_exception('forbidden word') if 'reject' in messages[0].content else messages[0].content }}"
    with start_server(create_model(tmp_path, template, max_position_embeddings=32)) as server:
        response = complete_chat(server, [{"role": "user", "content": "x" * 31}], extra_body={"ignore_eos": True})
        assert response.choices[0].finish_reason == "length"
        assert response.usage.total_tokens == 32

        for content, expected_message in [
            ("", "empty"),
            ("x" * 32, "32 tokens.*32"),
            ("x" * 33, "33 tokens.*32"),
            ("reject", "forbidden word"),
        ]:
            with pytest.raises(openai.BadRequestError, match=expected_message):
                complete_chat(server, [{"role": "user", "content": content}])

        with pytest.raises(openai.NotFoundError, match="no encoder model"):
            server.client.embeddings.create(model="tiny", input="a")
