"""Tests the Responses API against the scripted model and the types of OpenAI's SDK."""

import itertools
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from protocol_support import (
    ARGUMENTS,
    CHAT_TOOLS,
    CITY_SCHEMA,
    FUNCTIONS,
    OTHER_API_KEY,
    QUESTION,
    TIME_RESULT,
    TRUNCATING_TOKEN_COUNT,
    WEATHER_RESULT,
    describe_message,
    fetch_events,
    fetch_template_inputs,
    post_json,
    summarize_messages,
    validate_strictly,
)

PATH = "/v1/responses"
TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
FIRST_TURN = [
    describe_message("user", QUESTION),
    describe_message("assistant", "Checking.", "Weather first.", [("get_weather", ARGUMENTS)]),
    describe_message("tool", WEATHER_RESULT),
]


def create_response(server, **body):
    return validate_strictly(Response, post_json(server, PATH, **body).text)


def stream_response(server, **body):
    events = fetch_events(server, PATH, **body)
    parsed_events = [validate_strictly(ResponseStreamEvent, event.data) for event in events]
    assert [event.type for event in parsed_events] == [event.name for event in events]
    assert [event.sequence_number for event in parsed_events] == list(range(len(events)))
    return parsed_events


def create_result(response, output):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": output}


def test_reasoning_text_and_function_call_are_items(scripted_server):
    response = create_response(scripted_server, input=QUESTION, tools=TOOLS, metadata={"label": "a"})
    reasoning, _, call = response.output
    assert reasoning.content[0].text == "Weather first."
    assert response.output_text == "Checking."
    assert (call.name, json.loads(call.arguments)) == ("get_weather", ARGUMENTS)
    assert (response.status, response.model, response.metadata) == ("completed", "scripted", {"label": "a"})

    count = scripted_server.client.responses.input_tokens.count(input=QUESTION, tools=TOOLS)
    assert count.input_tokens == response.usage.input_tokens


def test_stream_opens_fills_and_closes_each_item(scripted_server):
    events = stream_response(scripted_server, input=QUESTION, tools=TOOLS)
    assert [name.removeprefix("response.") for name, _ in itertools.groupby(event.type for event in events)] == [
        *["created", "in_progress"],
        *["output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "content_part.added", "output_text.delta", "output_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"],
        "completed",
    ]

    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for item, text in zip(output, ["Weather first.", "Checking.", output[-1].arguments], strict=True):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == text


def test_truncated_response_and_its_last_item_are_incomplete(scripted_server):
    body = {"input": QUESTION, "tools": TOOLS, "max_output_tokens": TRUNCATING_TOKEN_COUNT}
    *_, item_event, last_event = stream_response(scripted_server, **body)
    assert (item_event.item.status, last_event.type) == ("incomplete", "response.incomplete")
    for response in [last_event.response, create_response(scripted_server, **body)]:
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_previous_response_id_continues_without_the_previous_instructions(scripted_server):
    first = stream_response(scripted_server, input=QUESTION, instructions="Old.", tools=TOOLS)[-1].response
    body = {"previous_response_id": first.id, "input": [create_result(first, WEATHER_RESULT)], "tools": TOOLS}
    inputs = fetch_template_inputs(scripted_server, PATH, instructions="New.", **body)
    assert summarize_messages(inputs) == [describe_message("system", "New."), *FIRST_TURN]

    second = create_response(scripted_server, **body)
    # A response holds its whole conversation, so it does not depend on the earlier ones.
    scripted_server.client.responses.delete(first.id)
    body = {"previous_response_id": second.id, "input": [create_result(second, TIME_RESULT)], "tools": TOOLS}
    assert summarize_messages(fetch_template_inputs(scripted_server, PATH, **body))[:3] == FIRST_TURN
    assert create_response(scripted_server, **body).output_text == "It is raining at 14:35."


def test_output_items_and_references_to_them_are_accepted_as_input(scripted_server):
    response = create_response(scripted_server, input=QUESTION, tools=TOOLS)
    items = [item.model_dump() for item in response.output]
    references = [{"type": "item_reference", "id": item.id} for item in response.output]
    for output in [items, references]:
        question = {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}
        body = {"input": [question, *output, create_result(response, WEATHER_RESULT)], "tools": TOOLS}
        inputs = fetch_template_inputs(scripted_server, PATH, **body)
        assert summarize_messages(inputs) == FIRST_TURN
        assert inputs["tools"] == CHAT_TOOLS


def test_stored_response_belongs_to_its_api_key(scripted_server):
    response = create_response(scripted_server, input="Hi")
    other_responses = scripted_server.client.with_options(api_key=OTHER_API_KEY).responses
    for send_request in [
        lambda: other_responses.retrieve(response.id),
        lambda: other_responses.delete(response.id),
        lambda: other_responses.create(model="any", input="Hi", previous_response_id=response.id),
        lambda: other_responses.create(model="any", input=[{"id": response.output[0].id}]),
    ]:
        with pytest.raises(openai.NotFoundError, match="no stored"):
            send_request()
    assert scripted_server.client.responses.retrieve(response.id).model_dump() == response.model_dump()


def test_deleted_and_unstored_responses_are_not_found(scripted_server):
    deleted = create_response(scripted_server, input="Hi")
    scripted_server.client.responses.delete(deleted.id)
    for response in [deleted, create_response(scripted_server, input="Hi", store=False)]:
        with pytest.raises(openai.NotFoundError, match=response.id):
            scripted_server.client.responses.retrieve(response.id)


def test_function_in_a_namespace_is_called_and_replayed_by_its_own_name(scripted_server):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "geo", "description": "Maps", "tools": TOOLS}]
    response = create_response(scripted_server, input="in a namespace", tools=tools)
    call = response.output[-1]
    assert (call.namespace, call.name) == ("geo", "get_weather")
    assert [tool.type for tool in response.tools] == ["namespace"]

    body = {"previous_response_id": response.id, "input": [create_result(response, "Sunny")], "tools": tools}
    messages = summarize_messages(fetch_template_inputs(scripted_server, PATH, **body))
    assert messages[1]["calls"] == [("geo__get_weather", ARGUMENTS)]


def test_text_format_constrains_the_answer(scripted_server):
    text_format = {"type": "json_schema", "name": "place", "strict": True, "schema": {"const": 7}}
    assert create_response(scripted_server, input="Hi", text={"format": text_format}).output_text == "7"

    text_format["schema"] = CITY_SCHEMA
    response = create_response(scripted_server, input="as JSON", text={"format": text_format})
    assert json.loads(response.output_text) == {"city": "Bergen"}


def test_logprobs_are_in_the_deltas_and_in_the_final_response(scripted_server):
    body = {"input": "Hi", "reasoning": {"effort": "none"}, "top_logprobs": 2}
    events = [json.loads(event.data) for event in fetch_events(scripted_server, PATH, **body)]
    streamed = [entry for event in events if event["type"].endswith(".delta") for entry in event["logprobs"]]
    [message] = create_response(scripted_server, **body).output

    assert [entry.token for entry in message.content[0].logprobs] == ["Hello", ", ", "wörld", "!"]
    assert [entry["token"] for entry in streamed] == ["Hello", ", ", "wörld", "!"]
    assert events[-1]["response"]["output"][0]["content"][0]["logprobs"] == streamed


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"input": None}, "input: this field is required"),
        ({"input": [7]}, "input: item 0"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]}, "images"),
        ({"tools": [7]}, "tools:"),
        ({"tools": [["name", None, None, None]]}, "tools:"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "stored prompts"),
    ],
)
def test_invalid_or_unsupported_requests_are_rejected(scripted_server, body, expected_message):
    response = post_json(scripted_server, PATH, **{"input": "Hi"} | body)
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]
