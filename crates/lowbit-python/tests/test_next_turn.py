"""The server's prefix cache for a recurrent model whose chat template drops the reasoning of earlier turns."""

import shutil

import lowbit
from conftest import FIXTURES_DIRECTORY, start_server

REASONING_START = "<think>\n"


def test_next_turn_of_a_hybrid_computes_only_new_tokens(tmp_path):
    for name in ["qwen3-5-mtp", "tokenizer"]:
        shutil.copytree(FIXTURES_DIRECTORY / name, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copyfile(FIXTURES_DIRECTORY / "text/dropped_reasoning.jinja", tmp_path / "chat_template.jinja")
    model = lowbit.Model(tmp_path, threads=1)
    first_messages = [{"role": "user", "content": "One?"}]
    second_messages = [*first_messages, {"role": "assistant", "content": "1"}, {"role": "user", "content": "Two?"}]

    with start_server(tmp_path) as server:
        first, second = (
            server.client.chat.completions.create(model="hybrid", messages=messages, max_tokens=10, temperature=0)
            for messages in [first_messages, second_messages]
        )

    cached_count = second.usage.prompt_tokens_details.cached_tokens
    assert model.decode(model.encode(first_messages)[cached_count:]) == REASONING_START
    assert first.usage.prompt_tokens_details.cached_tokens == 0
