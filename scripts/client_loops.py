"""The same two-tool loop for each client of `check_clients.py`. Each imports its own package, so others may be absent."""

import asyncio
import functools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

# A loop takes the server's base URL and whether to stream, and returns the model's final answer.
ClientLoop = Callable[[str, bool], str]

QUESTION = "What are the weather and the local time in Oslo? Use both tools."
# The server ignores both.
MODEL_NAME = "local"
API_KEY = "unused"
MAX_TURN_COUNT = 6
# Anthropic's API has no default limit.
ANTHROPIC_MAX_TOKENS = 4096

called_tool_names: list[str] = []


def get_weather(city: str) -> str:
    """Returns the current weather in a city."""
    called_tool_names.append("get_weather")
    return f"It is 12 degrees and raining in {city}."


def get_local_time(city: str) -> str:
    """Returns the current local time in a city."""
    called_tool_names.append("get_local_time")
    return f"The time is 14:35 in {city}."


TOOL_FUNCTIONS = {function.__name__: function for function in [get_weather, get_local_time]}
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DEFINITIONS: list[dict[str, Any]] = [
    {"name": name, "description": function.__doc__, "parameters": CITY_SCHEMA}
    for name, function in TOOL_FUNCTIONS.items()
]
CHAT_TOOLS: list[Any] = [{"type": "function", "function": definition} for definition in DEFINITIONS]


def limit_turns() -> Iterator[None]:
    for _ in range(MAX_TURN_COUNT):
        yield
    raise RuntimeError(f"the model did not answer within {MAX_TURN_COUNT} turns")


@functools.cache
def get_event_loop() -> asyncio.AbstractEventLoop:
    """Returns one event loop for all runs, because the asynchronous clients keep their connections between them."""
    return asyncio.new_event_loop()


def create_history() -> list[Any]:
    return [{"role": "user", "content": QUESTION}]


def run_chat_completion_loop(fetch_message: Callable[[list[Any]], Any]) -> str:
    """Runs the loop for a client whose messages have the format of OpenAI's chat completions."""
    messages = create_history()
    for _ in limit_turns():
        message = fetch_message(messages)
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = TOOL_FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content or ""


def run_openai_chat(base_url: str, is_streaming: bool) -> str:
    import openai

    completions = openai.OpenAI(base_url=f"{base_url}/v1", api_key=API_KEY).chat.completions

    def fetch_message(messages: list[Any]) -> Any:
        if not is_streaming:
            return completions.create(model=MODEL_NAME, messages=messages, tools=CHAT_TOOLS).choices[0].message
        with completions.stream(model=MODEL_NAME, messages=messages, tools=CHAT_TOOLS) as stream:
            return stream.get_final_completion().choices[0].message

    return run_chat_completion_loop(fetch_message)


def run_openai_responses(base_url: str, is_streaming: bool) -> str:
    import openai

    responses = openai.OpenAI(base_url=f"{base_url}/v1", api_key=API_KEY).responses
    tools = [{"type": "function", **definition} for definition in DEFINITIONS]
    request: dict[str, Any] = {"model": MODEL_NAME, "tools": tools, "input": QUESTION}
    for _ in limit_turns():
        if is_streaming:
            with responses.stream(**request) as stream:
                response: Any = stream.get_final_response()
        else:
            response = responses.create(**request)

        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            break
        request["previous_response_id"] = response.id
        request["input"] = [
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": TOOL_FUNCTIONS[call.name](**json.loads(call.arguments)),
            }
            for call in calls
        ]
    return str(response.output_text)


def run_openai_agents(base_url: str, is_streaming: bool) -> str:
    import agents

    async def run_agent() -> str:
        provider = agents.OpenAIProvider(base_url=f"{base_url}/v1", api_key=API_KEY)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        tools: list[Any] = [agents.function_tool(function) for function in TOOL_FUNCTIONS.values()]
        agent = agents.Agent(name="assistant", model=MODEL_NAME, tools=tools)
        if not is_streaming:
            return str((await agents.Runner.run(agent, QUESTION, run_config=config)).final_output)
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in result.stream_events():
            pass
        return str(result.final_output)

    return get_event_loop().run_until_complete(run_agent())


def run_anthropic(base_url: str, is_streaming: bool) -> str:
    import anthropic

    client = anthropic.Anthropic(base_url=base_url, api_key=API_KEY)
    tools = [
        {"name": definition["name"], "description": definition["description"], "input_schema": CITY_SCHEMA}
        for definition in DEFINITIONS
    ]
    messages = create_history()
    request: dict[str, Any] = {"model": MODEL_NAME, "max_tokens": ANTHROPIC_MAX_TOKENS, "tools": tools}
    for _ in limit_turns():
        if is_streaming:
            with client.messages.stream(messages=messages, **request) as stream:
                response: Any = stream.get_final_message()
        else:
            response = client.messages.create(messages=messages, **request)

        if response.stop_reason != "tool_use":
            break
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": TOOL_FUNCTIONS[block.name](**block.input)}
            for block in response.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": response.content}, {"role": "user", "content": results}]
    return "".join(block.text for block in response.content if block.type == "text")


def run_ollama(base_url: str, is_streaming: bool) -> str:
    import ollama

    client = ollama.Client(base_url)
    tools = list(TOOL_FUNCTIONS.values())
    messages = create_history()
    for _ in limit_turns():
        if is_streaming:
            parts = [chunk.message for chunk in client.chat(MODEL_NAME, messages, tools=tools, stream=True)]
        else:
            parts = [client.chat(MODEL_NAME, messages, tools=tools).message]

        content = "".join(part.content or "" for part in parts)
        thinking = "".join(part.thinking or "" for part in parts)
        calls = [call for part in parts for call in part.tool_calls or []]
        if not calls:
            break
        messages.append(ollama.Message(role="assistant", content=content, thinking=thinking, tool_calls=calls))
        for call in calls:
            result = TOOL_FUNCTIONS[call.function.name](**call.function.arguments)
            messages.append({"role": "tool", "tool_name": call.function.name, "content": result})
    return content


def run_langchain(base_url: str, is_streaming: bool) -> str:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    tools = {name: tool(function) for name, function in TOOL_FUNCTIONS.items()}
    settings: dict[str, Any] = {"model": MODEL_NAME, "base_url": f"{base_url}/v1", "api_key": API_KEY}
    model = ChatOpenAI(**settings).bind_tools(list(tools.values()))
    messages = create_history()
    for _ in limit_turns():
        message = functools.reduce(operator.add, model.stream(messages)) if is_streaming else model.invoke(messages)
        if not message.tool_calls:
            break
        messages += [message, *(tools[call["name"]].invoke(call) for call in message.tool_calls)]
    return str(message.text)


def run_litellm(base_url: str, is_streaming: bool) -> str:
    import litellm

    def fetch_message(messages: list[Any]) -> Any:
        request: dict[str, Any] = {"api_base": f"{base_url}/v1", "api_key": API_KEY, "tools": CHAT_TOOLS}
        response: Any = litellm.completion(f"openai/{MODEL_NAME}", messages, stream=is_streaming, **request)
        if is_streaming:
            response = litellm.stream_chunk_builder(list(response))
        return response.choices[0].message

    return run_chat_completion_loop(fetch_message)


def run_pydantic_ai(base_url: str, is_streaming: bool) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def consume_events(_context: Any, events: Any) -> None:
        async for _ in events:
            pass

    async def run_agent() -> str:
        model = OpenAIChatModel(MODEL_NAME, provider=OpenAIProvider(base_url=f"{base_url}/v1", api_key=API_KEY))
        agent = Agent(model, tools=list(TOOL_FUNCTIONS.values()))
        # With a handler for events, the agent streams each response.
        return str((await agent.run(QUESTION, event_stream_handler=consume_events if is_streaming else None)).output)

    return get_event_loop().run_until_complete(run_agent())


CLIENT_LOOPS: dict[str, ClientLoop] = {
    "openai-chat": run_openai_chat,
    "openai-responses": run_openai_responses,
    "openai-agents": run_openai_agents,
    "anthropic": run_anthropic,
    "ollama": run_ollama,
    "langchain-openai": run_langchain,
    "litellm": run_litellm,
    "pydantic-ai": run_pydantic_ai,
}
