"""Tests the Messages API against the scripted model, through Anthropic's SDK and its types."""

import itertools

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from protocol_support import (
    API_KEY,
    ARGUMENTS,
    CHAT_TOOLS,
    FUNCTIONS,
    MAX_CONTEXT_LENGTH,
    QUESTION,
    TIMEOUT_SECONDS,
    TRUNCATING_TOKEN_COUNT,
    WEATHER_RESULT,
    describe_message,
    fetch_events,
    fetch_template_inputs,
    post_json,
    summarize_messages,
    validate_strictly,
)

PATH = "/v1/messages"
TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in FUNCTIONS
]
THINKING = {"type": "adaptive"}


@pytest.fixture(scope="module")
def client(scripted_server):
    return anthropic.Anthropic(base_url=scripted_server.url, api_key=API_KEY, max_retries=0, timeout=TIMEOUT_SECONDS)


def build_request(text, **fields):
    return {"model": "any", "max_tokens": 100, "messages": [{"role": "user", "content": text}]} | fields


def create_message(client, text, **fields):
    """Returns the message for a request, after checking that a stream accumulates to the same one."""
    request = build_request(text, **fields)
    message = validate_strictly(Message, client.messages.with_raw_response.create(**request).http_response.text)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()

    def list_blocks(message):
        return [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]

    assert list_blocks(streamed) == list_blocks(message)
    assert (streamed.stop_reason, streamed.stop_sequence) == (message.stop_reason, message.stop_sequence)
    assert streamed.usage.output_tokens == message.usage.output_tokens
    return message


def test_thinking_text_and_tool_use_are_blocks(client):
    message = create_message(client, QUESTION, tools=TOOLS, thinking=THINKING)
    thinking, text, tool_use = message.content
    assert (thinking.thinking, text.text) == ("Weather first.", "Checking.")
    assert thinking.signature
    assert (tool_use.name, tool_use.input, message.stop_reason) == ("get_weather", ARGUMENTS, "tool_use")


def test_stream_events_match_the_published_types(scripted_server):
    events = fetch_events(scripted_server, PATH, **build_request(QUESTION, tools=TOOLS, thinking=THINKING))
    names = [validate_strictly(RawMessageStreamEvent, event.data).type for event in events]
    assert names == [event.name for event in events]
    block_names = ["content_block_start", "content_block_delta", "content_block_stop"]
    expected_names = ["message_start", *block_names * 3, "message_delta", "message_stop"]
    assert [name for name, _ in itertools.groupby(names)] == expected_names


def test_thinking_is_off_unless_enabled_and_has_a_budget(client):
    message = create_message(client, "Hi")
    assert ([block.text for block in message.content], message.stop_reason) == (["Hello, wörld!"], "end_turn")
    assert message.usage.output_tokens == 5

    thinking, text = create_message(client, "Hi", thinking={"type": "enabled", "budget_tokens": 1}).content
    assert (thinking.thinking, text.text) == ("A", "Hello, wörld!")


def test_stop_reasons(client):
    message = create_message(client, "Hi", stop_sequences=["wö"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Hello, ", "stop_sequence", "wö")

    request = build_request(QUESTION, tools=TOOLS, thinking=THINKING, max_tokens=TRUNCATING_TOKEN_COUNT)
    message = client.messages.create(**request)
    assert (message.content[-1].input, message.stop_reason) == ({}, "max_tokens")

    overhead = client.messages.count_tokens(model="any", messages=[{"role": "user", "content": ""}]).input_tokens
    message = create_message(client, "x" * (MAX_CONTEXT_LENGTH - overhead - 1))
    assert (message.content[0].text, message.stop_reason) == ("Hello", "model_context_window_exceeded")


def test_parallel_calls_can_be_disabled(client):
    message = create_message(client, "both at once", tools=TOOLS, tool_choice={"type": "any"})
    assert [block.input for block in message.content] == [ARGUMENTS, {"city": "Rome"}]

    tool_choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = create_message(client, "both at once", tools=TOOLS, tool_choice=tool_choice)
    assert [block.input for block in message.content] == [ARGUMENTS]


def test_output_format_constrains_the_answer(client):
    output_config = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    assert create_message(client, "Hi", output_config=output_config).content[0].text == "7"


def test_blocks_become_chat_messages(client, scripted_server):
    response = create_message(client, QUESTION, tools=TOOLS, thinking=THINKING)
    result = {"type": "tool_result", "tool_use_id": response.content[-1].id, "is_error": True}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Notes."}}
    body = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=1"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": [block.model_dump() for block in response.content]},
            {"role": "user", "content": [result | {"content": [{"type": "text", "text": WEATHER_RESULT}]}, document]},
        ],
        "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
    }

    inputs = fetch_template_inputs(scripted_server, PATH, **body)
    assert summarize_messages(inputs) == [
        describe_message("system", "Be brief."),
        describe_message("user", QUESTION),
        describe_message("assistant", "Checking.", "Weather first.", [("get_weather", ARGUMENTS)]),
        describe_message("tool", f"Error: {WEATHER_RESULT}"),
        describe_message("user", "Notes."),
    ]
    assert inputs["tools"] == CHAT_TOOLS


def test_final_assistant_message_is_continued(client):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    prefill_count = client.messages.count_tokens(model="any", messages=messages).input_tokens
    assert prefill_count == client.messages.count_tokens(model="any", messages=messages[:1]).input_tokens + len("Well")


def test_cached_tokens_are_reported_apart_and_scoped_by_user_id(client):
    def fetch_usage(user_id):
        return client.messages.create(**build_request("Hi " * 50, metadata={"user_id": user_id})).usage

    token_count = client.messages.count_tokens(model="any", messages=build_request("Hi " * 50)["messages"]).input_tokens
    usages = [fetch_usage(user_id) for user_id in ["first", "first", "second"]]
    assert [usage.cache_read_input_tokens for usage in usages] == [0, token_count - 1, 0]
    assert [usage.input_tokens for usage in usages] == [token_count, 1, token_count]


def test_models_are_listed_in_anthropics_format(client):
    assert [model.id for model in client.models.list()] == ["scripted", "bert"]
    model = validate_strictly(ModelInfo, client.models.with_raw_response.retrieve("scripted").http_response.text)
    assert model.max_input_tokens == MAX_CONTEXT_LENGTH


@pytest.mark.parametrize(
    ("path", "fields", "expected_status", "expected_type", "expected_message"),
    [
        (PATH, {"api_key": "wrong"}, 401, "authentication_error", "API key"),
        (f"{PATH}/batches", {}, 404, "not_found_error", f"{PATH}/batches"),
        (PATH, build_request([{"type": "image", "source": {}}]), 400, "invalid_request_error", "`image`"),
        (PATH, build_request("x" * MAX_CONTEXT_LENGTH), 400, "invalid_request_error", "prompt is too long"),
    ],
    ids=["api_key", "path", "image", "context"],
)
def test_errors_use_anthropics_format(scripted_server, path, fields, expected_status, expected_type, expected_message):
    response = post_json(scripted_server, path, **fields)
    error = validate_strictly(ErrorResponse, response.text).error
    assert (response.status_code, error.type) == (expected_status, expected_type)
    assert expected_message in error.message
