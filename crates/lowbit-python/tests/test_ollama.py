"""Tests ollama's routes against the scripted model, through ollama's SDK and its types."""

import json

import numpy as np
import ollama
import pytest
from protocol_support import (
    API_KEY,
    ARGUMENTS,
    CHAT_TOOLS,
    MAX_CONTEXT_LENGTH,
    QUESTION,
    TIMEOUT_SECONDS,
    TRUNCATING_TOKEN_COUNT,
    WEATHER_RESULT,
    describe_message,
    fetch_json,
    fetch_template_inputs,
    post_json,
    summarize_messages,
    validate_strictly,
)


@pytest.fixture(scope="module")
def client(scripted_server):
    return ollama.Client(scripted_server.url, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=TIMEOUT_SECONDS)


def ask(text):
    return [{"role": "user", "content": text}]


def test_chat_returns_thinking_and_arguments_as_an_object(client):
    response = client.chat("any", ask(QUESTION), tools=CHAT_TOOLS)
    [call] = response.message.tool_calls
    assert (response.message.thinking, response.message.content) == ("Weather first.", "Checking.")
    assert (call.function.name, call.function.arguments) == ("get_weather", ARGUMENTS)
    assert (response.done, response.done_reason, response.eval_count) == (True, "stop", 13)
    assert response.prompt_eval_duration + response.eval_duration == response.total_duration
    assert min(response.prompt_eval_duration, response.eval_duration) > 0


def test_chat_streams_json_lines_by_default(scripted_server):
    response = post_json(scripted_server, "/api/chat", messages=ask("both at once"), tools=CHAT_TOOLS)
    assert response.headers["Content-Type"] == "application/x-ndjson"
    chunks = [validate_strictly(ollama.ChatResponse, line) for line in response.text.splitlines()]

    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == "Two calls."
    calls = [call.function for chunk in chunks for call in chunk.message.tool_calls or []]
    assert [call.arguments for call in calls] == [ARGUMENTS, {"city": "Rome"}]


def test_truncated_call_is_omitted(client):
    request = {"messages": ask(QUESTION), "tools": CHAT_TOOLS, "options": {"num_predict": TRUNCATING_TOKEN_COUNT}}
    for chunks in [[client.chat("any", **request)], list(client.chat("any", stream=True, **request))]:
        assert chunks[-1].done_reason == "length"
        assert not any(chunk.message.tool_calls for chunk in chunks)


def test_think_format_options_and_logprobs(client):
    options = {"stop": ["!"], "num_ctx": 2048, "num_predict": -1, "seed": -1, "repeat_penalty": 1.0}
    response = client.chat("any", ask("Hi"), think=False, options=options, logprobs=True, top_logprobs=2)
    assert (response.message.thinking, response.message.content) == (None, "Hello, wörld")
    assert (response.logprobs[0].token, len(response.logprobs[0].top_logprobs)) == ("Hello", 2)

    assert client.chat("any", ask("Hi"), think="high", format={"const": 7}).message.content == "7"
    assert json.loads(client.generate("any", "as JSON", format="json").response) == {"city": "Bergen"}


def test_history_and_the_go_clients_empty_schema_reach_the_template(client, scripted_server):
    message = client.chat("any", ask(QUESTION), tools=CHAT_TOOLS).message.model_dump(exclude_none=True)
    result = {"role": "tool", "tool_name": "get_weather", "content": WEATHER_RESULT}
    tools = [{"type": "", "function": {"name": "stop", "parameters": {"type": "", "properties": None}}}]
    inputs = fetch_template_inputs(
        scripted_server, "/api/chat", messages=[*ask(QUESTION), message, result], tools=tools
    )

    assert summarize_messages(inputs)[1:] == [
        describe_message("assistant", "Checking.", "Weather first.", [("get_weather", ARGUMENTS)]),
        describe_message("tool", WEATHER_RESULT),
    ]
    assert inputs["tools"][0]["function"]["parameters"].get("type", "object") == "object"


def test_generate_applies_the_template_and_continues_a_context(client, scripted_server):
    first = client.generate("any", "Hi", system="Be brief.")
    assert (first.thinking, first.response) == ("A greeting.", "Hello, wörld!")

    chunks = list(client.generate("any", "Again", context=first.context, think=False, stream=True))
    assert "".join(chunk.response for chunk in chunks) == "Hello, wörld!"
    assert fetch_json(scripted_server, "/detokenize", tokens=chunks[-1].context)["prompt"] == (
        "<|system|>Be brief.<|end|><|user|>Hi<|end|><|assistant|><think>A greeting.</think>Hello, wörld!<|end|>"
        "<|user|>Again<|end|><|assistant|><think></think>Hello, wörld!<|end|>"
    )


def test_raw_prompt_is_neither_templated_nor_parsed(client):
    response = client.generate("any", "<|assistant|>", raw=True)
    assert (response.response, response.prompt_eval_count) == ("<think>A greeting.</think>Hello, wörld!", 1)


def test_empty_requests_report_a_loaded_model(client):
    assert client.generate("any").done_reason == client.chat("any").done_reason == "load"
    assert client.embed("any").embeddings == []


def test_embeddings_match_openais_route_and_are_truncated_by_default(client, scripted_server):
    texts = ["first text", "second"]
    expected = [item["embedding"] for item in fetch_json(scripted_server, "/v1/embeddings", input=texts)["data"]]
    np.testing.assert_allclose(client.embed("bert", texts).embeddings, expected, rtol=1e-6)
    np.testing.assert_allclose(client.embeddings("bert", texts[0]).embedding, expected[0], atol=1e-6)

    context_length = client.show("bert").modelinfo["encoder.context_length"]
    assert client.embed("bert", "word " * 1000).prompt_eval_count == context_length
    with pytest.raises(ollama.ResponseError, match="maximum sequence length"):
        client.embed("bert", "word " * 1000, truncate=False)


def test_models_are_described(client):
    language_model, encoder = client.list().models
    assert [model.model for model in client.ps().models] == [language_model.model, encoder.model]
    assert (language_model.model, language_model.details.family) == ("scripted", "llama")
    assert len(language_model.digest) == 64
    assert language_model.digest[:12] != encoder.digest[:12]

    description = client.show("any")
    assert description.capabilities == ["completion", "tools", "thinking"]
    assert description.modelinfo["llama.context_length"] == MAX_CONTEXT_LENGTH
    assert language_model.size == 4 * description.modelinfo["general.parameter_count"]
    assert client.show("bert").capabilities == ["embedding"]


@pytest.mark.parametrize(
    ("path", "fields", "expected_status", "expected_message"),
    [
        ("/api/chat", {"api_key": "wrong"}, 401, "API key"),
        ("/api/pull", {"model": "any"}, 404, "/api/pull"),
        ("/api/version", {}, 405, "POST"),
        ("/api/chat", {"messages": [{"role": "user", "images": ["YQ=="]}]}, 400, "images"),
        ("/api/chat", {"messages": ask("Hi"), "options": {"mirostat": 2}}, 400, "mirostat"),
        ("/api/chat", {"messages": ask("Hi"), "format": "xml"}, 400, "format"),
        ("/api/generate", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/api/generate", {"prompt": "a", "context": [10**6]}, 400, "1000000"),
        ("/api/generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "system"),
    ],
)
def test_errors_use_ollamas_format(scripted_server, path, fields, expected_status, expected_message):
    response = post_json(scripted_server, path, **fields)
    assert response.status_code == expected_status
    assert expected_message in response.json()["error"]
