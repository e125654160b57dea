"""The scripted conversation that the protocol tests share, and checks of the JSON that the server sends."""

import functools
import json
from dataclasses import dataclass

import httpx
import pydantic
from scripted_model import ASSISTANT_TOKEN, Turn

TIMEOUT_SECONDS = 60
API_KEY = "first-key"
OTHER_API_KEY = "second-key"
MAX_CONTEXT_LENGTH = 4096

# `scripts/check_clients.py` has the same tools and results, so the scripted model can finish its loops too.
QUESTION = "What are the weather and the local time in Oslo?"
WEATHER_RESULT = "12 degrees and raining"
TIME_RESULT = "14:35"
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [
    {"name": "get_weather", "description": "Returns the weather.", "parameters": CITY_SCHEMA},
    {"name": "get_local_time", "description": "Returns the time.", "parameters": CITY_SCHEMA},
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {"city": "Oslo"}


def spell_call(name):
    return ['<tool_call>{"name": "', name, '", "arguments": ', '{"city": ', '"Os', 'lo"}']


TURNS = [
    Turn(ASSISTANT_TOKEN, ["A ", "greeting."], ["Hello", ", ", "wörld", "!"]),
    Turn("in Oslo?", ["Weather ", "first."], ["Checking.", *spell_call("get_weather"), "}</tool_call>"]),
    Turn(WEATHER_RESULT, ["Time ", "next."], [*spell_call("get_local_time"), "}</tool_call>"]),
    Turn(TIME_RESULT, ["Both ", "known."], ["It is raining ", "at 14:35."]),
    Turn("as JSON", ["Use ", "JSON."], ['{"city": ', '"Bergen"}']),
    Turn("in a namespace", ["Qualify ", "it."], [*spell_call("geo__get_weather"), "}</tool_call>"]),
    Turn(
        "both at once",
        ["Two ", "calls."],
        [
            *spell_call("get_weather"),
            '}</tool_call><tool_call>{"name": "get_local_time", "arguments": ',
            '{"city": "Rome"}}</tool_call>',
        ],
    ),
]
# This limit ends the response to `QUESTION` inside the arguments of its call.
TRUNCATING_TOKEN_COUNT = TURNS[1].list_tokens().index('"Os')


@dataclass(frozen=True)
class ServerSentEvent:
    name: str | None
    data: str


def post_json(server, path, api_key=API_KEY, **body):
    headers = {"Authorization": f"Bearer {api_key}"}
    return httpx.post(server.url + path, json=body, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False)


def fetch_json(server, path, **body):
    response = post_json(server, path, **body)
    assert response.status_code == 200, response.text
    return response.json()


def fetch_events(server, path, **body):
    """Returns the server-sent events of a streamed response."""
    response = post_json(server, path, stream=True, **body)
    assert response.headers["Content-Type"] == "text/event-stream", response.text
    events = [dict(line.split(": ", 1) for line in lines.split("\n")) for lines in response.text.strip().split("\n\n")]
    return [ServerSentEvent(event.get("event"), event["data"]) for event in events]


def fetch_template_inputs(server, path, **body):
    """Returns the `messages` and the `tools` that a request passes to the chat template."""
    error = post_json(server, path, chat_template_kwargs={"dump": True}, **body).json()["error"]
    message = error if isinstance(error, str) else error["message"]
    assert "{" in message, message
    inputs, _ = json.JSONDecoder().raw_decode(message[message.index("{") :])
    return inputs


def summarize_messages(inputs):
    """Returns the role, reasoning, content and calls of each message in the result of `fetch_template_inputs`."""
    return [
        {
            "role": message["role"],
            "reasoning": message.get("reasoning_content") or "",
            "content": message["content"],
            "calls": [
                (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []
            ],
        }
        for message in inputs["messages"]
    ]


def describe_message(role, content, reasoning="", calls=()):
    return {"role": role, "reasoning": reasoning, "content": content, "calls": list(calls)}


@functools.cache
def get_type_adapter(sdk_type):
    return pydantic.TypeAdapter(sdk_type)


def validate_strictly(sdk_type, text, extensions=()):
    """Parses the JSON `text` as one of an SDK's types. No value is coerced, and only `extensions` may be undeclared."""
    parsed = get_type_adapter(sdk_type).validate_json(text, strict=True)
    assert set(list_undeclared_fields(parsed)) <= set(extensions)
    return parsed


def list_undeclared_fields(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or {}
        value = list(vars(value).values())
    if isinstance(value, list):
        for element in value:
            yield from list_undeclared_fields(element)
