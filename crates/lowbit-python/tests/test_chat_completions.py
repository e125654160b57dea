"""Tests reasoning and streamed tool calls in chat completions, against the scripted model."""

import json
import shutil

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from playwright.sync_api import expect, sync_playwright
from protocol_support import (
    API_KEY,
    ARGUMENTS,
    CHAT_TOOLS,
    QUESTION,
    TRUNCATING_TOKEN_COUNT,
    WEATHER_RESULT,
    describe_message,
    fetch_events,
    fetch_template_inputs,
    post_json,
    summarize_messages,
    validate_strictly,
)

PATH = "/v1/chat/completions"
REASONING_FIELDS = ["reasoning", "reasoning_content"]


def ask(text):
    return [{"role": "user", "content": text}]


def complete_chat(server, text, **body):
    response = post_json(server, PATH, messages=ask(text), **body)
    return validate_strictly(ChatCompletion, response.text, REASONING_FIELDS)


def test_reasoning_text_and_tool_call_are_separate_fields(scripted_server):
    completion = complete_chat(scripted_server, QUESTION, tools=CHAT_TOOLS, logprobs=True, top_logprobs=1)
    [choice] = completion.choices
    [call] = choice.message.tool_calls
    assert choice.message.reasoning_content == choice.message.reasoning == "Weather first."
    assert choice.message.content == "Checking."
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", ARGUMENTS)
    assert choice.finish_reason == "tool_calls"
    assert 2 <= completion.usage.completion_tokens_details.reasoning_tokens <= 4


def test_reasoning_and_arguments_are_streamed_as_they_are_generated(scripted_server):
    body = {"messages": ask("both at once"), "tools": CHAT_TOOLS, "stream_options": {"include_usage": True}}
    *events, last_event = fetch_events(scripted_server, PATH, **body)
    *chunks, usage_chunk = [validate_strictly(ChatCompletionChunk, event.data, REASONING_FIELDS) for event in events]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    call_deltas = [call for delta in deltas for call in delta.tool_calls or []]

    reasoning_deltas = [delta for delta in deltas if delta.model_extra]
    assert len(reasoning_deltas) == 2
    assert "".join(delta.reasoning_content for delta in reasoning_deltas) == "Two calls."
    assert [(call.index, call.function.name) for call in call_deltas if call.id] == [
        (0, "get_weather"),
        (1, "get_local_time"),
    ]
    first_arguments = [call.function.arguments for call in call_deltas if call.index == 0 and not call.id]
    assert len(first_arguments) == 3
    assert json.loads("".join(first_arguments)) == ARGUMENTS
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]
    assert usage_chunk.usage.completion_tokens == 13
    assert last_event.data == "[DONE]"


@pytest.mark.parametrize(
    ("body", "expected_reasoning"),
    [
        ({}, "A greeting."),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning": {"enabled": False}}, None),
        ({"include_reasoning": False}, None),
        ({"reasoning_budget": -1}, "A greeting."),
        ({"reasoning_budget": 1}, "A"),
        ({"thinking_token_budget": 1}, "A"),
        ({"reasoning_budget_tokens": 1}, "A"),
        ({"reasoning": {"max_tokens": 1}}, "A"),
    ],
)
def test_reasoning_settings(scripted_server, body, expected_reasoning):
    message = complete_chat(scripted_server, "Hi", **body).choices[0].message
    assert message.model_extra.get("reasoning_content") == expected_reasoning
    assert message.content == "Hello, wörld!"


def test_response_sent_back_as_history_reaches_the_template(scripted_server):
    message = complete_chat(scripted_server, QUESTION, tools=CHAT_TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": WEATHER_RESULT}
    inputs = fetch_template_inputs(
        scripted_server, PATH, messages=[*ask(QUESTION), message.model_dump(), result], tools=CHAT_TOOLS
    )
    assert summarize_messages(inputs)[1:] == [
        describe_message("assistant", "Checking.", "Weather first.", [("get_weather", ARGUMENTS)]),
        describe_message("tool", WEATHER_RESULT),
    ]


def test_truncated_call_has_the_finish_reason_length(scripted_server):
    choice = complete_chat(scripted_server, QUESTION, tools=CHAT_TOOLS, max_tokens=TRUNCATING_TOKEN_COUNT).choices[0]
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Os'


def test_unknown_and_disallowed_tools_do_not_reach_the_template(scripted_server):
    tools = [{"type": "web_search"}, CHAT_TOOLS[0] | {"cache_control": {"type": "ephemeral"}}, CHAT_TOOLS[1]]
    assert fetch_template_inputs(scripted_server, PATH, messages=ask("Hi"), tools=tools)["tools"] == CHAT_TOOLS

    allowed_tools = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "get_local_time"}}]}
    tool_choice = {"type": "allowed_tools", "allowed_tools": allowed_tools}
    inputs = fetch_template_inputs(scripted_server, PATH, messages=ask("Hi"), tools=tools, tool_choice=tool_choice)
    assert inputs["tools"] == CHAT_TOOLS[1:]


def test_chat_page_shows_reasoning_apart_and_sends_it_back(scripted_server):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(scripted_server.url)
        page.get_by_label("API key").fill(API_KEY)

        for turn_count in [1, 2]:
            page.get_by_label("Message").fill("Hi")
            with page.expect_request(f"**{PATH}") as request_info:
                page.keyboard.press("Enter")
            expect(page.locator("main p")).to_have_text(["Hi", "A greeting.", "Hello, wörld!"] * turn_count)
            expect(page.locator("#send")).to_have_text("Send")

        expect(page.locator("main .reasoning")).to_have_text(["A greeting."] * 2)
        assert request_info.value.post_data_json["messages"][1]["reasoning_content"] == "A greeting."
