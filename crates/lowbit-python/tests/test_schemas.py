"""Tests schemas through the server, with the jsonschema package as the oracle."""

import json

import jsonschema
import openai
import pytest
from conftest import FIXTURES_DIRECTORY, HELLO_MESSAGES, start_server
from scripted_model import ASSISTANT_TOKEN, Turn, create_scripted_model
from tokenizers import Tokenizer

SCHEMA_CASES = json.loads((FIXTURES_DIRECTORY / "text" / "schemas.json").read_text(encoding="utf-8"))


def describe_tool(parameters, **fields):
    return {"type": "function", "function": {"name": "run", "parameters": parameters, **fields}}


def describe_response_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "record", "schema": schema, **fields}}


def complete_chat(server, **parameters):
    return server.client.chat.completions.create(model="tiny", messages=HELLO_MESSAGES, **parameters).choices


def create_closing_bias(model_directory, schema):
    """Returns a logit bias that makes the random model close its values soon."""
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    characters = '"}]y' if "y$" in schema.get("patternProperties", {}) else '"}]'
    return {str(tokenizer.token_to_id(character)): 5 for character in characters}


def test_optional_argument_is_kept_whatever_its_position_in_the_schema(tmp_path):
    output = ['<tool_call>{"name": "run", "arguments": ', '{"path": "notes.txt"', ', "dry_run": true', "}}</tool_call>"]
    properties = {"dry_run": {"type": "boolean"}, "path": {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}

    with start_server(create_scripted_model(tmp_path, [Turn(ASSISTANT_TOKEN, ["Careful."], output)])) as server:
        for is_strict in [False, True]:
            [choice] = complete_chat(server, tools=[describe_tool(parameters, strict=is_strict)], temperature=0)
            [call] = choice.message.tool_calls
            assert json.loads(call.function.arguments) == {"path": "notes.txt", "dry_run": True}


@pytest.mark.parametrize(
    ("keyword", "value"), [("pattern", r"^(?!\.$)[0-9]*$"), ("format", "uuid4"), ("uniqueItems", True)]
)
def test_unenforceable_keyword_is_skipped_alone_unless_strict(server, keyword, value):
    properties = {"count": {"enum": [7]}, "value": {"type": "string", "maxLength": 2}}
    enforced_schema = {"type": "object", "properties": properties, "required": ["count", "value"]}
    enforced_schema["additionalProperties"] = False
    schema = enforced_schema | {"properties": properties | {"value": properties["value"] | {keyword: value}}}

    [choice] = complete_chat(server, response_format=describe_response_format(schema, strict=False))
    jsonschema.validate(json.loads(choice.message.content), enforced_schema)
    [choice] = complete_chat(server, tools=[describe_tool(schema)], tool_choice="required", parallel_tool_calls=False)
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), enforced_schema)

    with pytest.raises(openai.BadRequestError, match=f"keyword {keyword} "):
        complete_chat(server, response_format=describe_response_format(schema, strict=True))


@pytest.mark.parametrize(
    "case", [case for case in SCHEMA_CASES if not case["skipped_keywords"]], ids=lambda case: case["name"]
)
@pytest.mark.parametrize("is_strict", [False, True])
def test_random_responses_satisfy_the_schema(server, model_directory, case, is_strict):
    closing_bias = create_closing_bias(model_directory, case["schema"])
    response_format = describe_response_format(case["schema"], strict=is_strict)
    parameters = {"n": 3, "seed": 1, "temperature": 1, "max_tokens": 3000, "logit_bias": closing_bias}
    for choice in complete_chat(server, response_format=response_format, **parameters):
        jsonschema.validate(json.loads(choice.message.content), case["schema"])
