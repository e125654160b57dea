"""Tool calls and reasoning in Python and in `lowbit run`, with a template that opens the reasoning block."""

import json
import os
import pty
import subprocess

import lowbit
import pytest
from conftest import HELLO_MESSAGES, LOWBIT_COMMAND, TIMEOUT_SECONDS, create_model

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for message in messages %}<s>{{ message.role }}{{ message.suffix }}: "
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}"
    "</call>{% endfor %}</s>{% endfor %}"
    "{{ raise_exception('history: ' + messages[1].reasoning_content) if messages[-1].content == 'dump' }}"
    "{% if add_generation_prompt %}<s>assistant: <think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"unit": {"enum": ["m", "s"]}}, "required": ["unit"]}
TOOLS = [{"type": "function", "function": {"name": "measure", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def reasoning_directory(tmp_path_factory):
    return create_model(tmp_path_factory.mktemp("models") / "reasoning", TEMPLATE, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def model(reasoning_directory):
    return lowbit.Model(reasoning_directory, threads=1)


def run_command(model_directory, *arguments, stderr=subprocess.PIPE, **options):
    command = [*LOWBIT_COMMAND, "run", model_directory, "--threads", "1", "-n", "12", *arguments]
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=stderr, timeout=TIMEOUT_SECONDS, check=False, **options
    )


def test_tool_call_follows_the_reasoning_and_returns_to_the_prompt(model):
    settings = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    stream = model.stream(HELLO_MESSAGES, reasoning_budget=8, **settings)
    assert (list(stream), stream.finish_reason) == ([], "tool_calls")

    response = stream.message
    [call] = response["tool_calls"]
    assert response["reasoning_content"]
    assert json.loads(call["function"]["arguments"]) in [{"unit": "m"}, {"unit": "s"}]

    result = {"role": "tool", "tool_call_id": call["id"], "content": "3", "suffix": "!"}
    prompt = model.decode(model.encode([*HELLO_MESSAGES, response, result], **settings))
    expected_turn = (
        f"<think>{response['reasoning_content']}</think><call>measure {call['function']['arguments']}</call>"
    )
    assert prompt.endswith(f"{expected_turn}tool!: 3assistant: <think>")


def test_schema_applies_after_the_reasoning(model):
    settings = {"schema": {"enum": ["yes", "no"]}, "reasoning_budget": 8}
    response = model.respond("Hello", **settings)
    assert response["reasoning_content"]
    assert json.loads(response["content"]) in ["yes", "no"]
    assert model.batch([HELLO_MESSAGES], **settings) == [model.chat("Hello", **settings)] == [response["content"]]


def test_chat_settings_are_rejected_for_a_string_prompt(model):
    with pytest.raises(ValueError, match="need a list of messages"):
        model.generate("Hello", tools=TOOLS)
    with pytest.raises(ValueError, match="unknown variant `extreme`"):
        model.chat("Hello", reasoning_effort="extreme")


def test_command_writes_reasoning_to_standard_error(model, reasoning_directory):
    reasoning = model.respond("Hello", max_tokens=12)["reasoning_content"]
    result = run_command(reasoning_directory, "-p", "Hello")
    assert (result.stdout, result.stderr.decode()) == (b"\n", f"{reasoning}\n\n")

    report = json.loads(run_command(reasoning_directory, "-p", "Hello", "--json").stdout)
    assert (report["text"], report["reasoning"]) == ("", reasoning)
    report = json.loads(run_command(reasoning_directory, "-p", "Hello", "--json", "--reasoning-effort", "none").stdout)
    assert report["text"]
    assert report["reasoning"] is None


def test_command_dims_reasoning_on_a_terminal(reasoning_directory):
    controller, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    run_command(reasoning_directory, "-p", "Hello", stderr=terminal, env=environment)
    os.close(terminal)
    with open(controller, "rb", buffering=0) as output:
        assert b"\x1b[2m" in output.read(4096)


def test_command_passes_reasoning_back_in_the_history(model, reasoning_directory):
    reasoning = model.respond("Hello", max_tokens=12)["reasoning_content"]
    assert f"history: {reasoning}" in run_command(reasoning_directory, input=b"Hello\ndump\n").stderr.decode()
