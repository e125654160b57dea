"""Tests that no client can read another's prompt from the prefix cache, or keep another waiting."""

import contextlib
import json
import socket

import pytest
from conftest import start_server
from test_http import LONG_RUNNING_REQUEST, fetch_metrics, fetch_response, send_request, wait_for_metrics

API_KEYS = ["first", "second"]
SHORT_REQUEST = {"prompt": "b", "max_tokens": 1}
MAX_CONNECTION_COUNT = 768
# This is shorter than the 30 seconds after which the server closes a silent connection by itself.
CONNECTION_TIMEOUT_SECONDS = 20


@pytest.fixture
def keyed_server(model_directory, monkeypatch):
    monkeypatch.setenv("LOWBIT_API_KEY", " ".join(API_KEYS))
    with start_server(model_directory) as running_server:
        yield running_server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a private prompt"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a private prompt"}]}),
    ],
)
def test_prefixes_are_shared_only_with_the_same_key_and_labels(keyed_server, path, body):
    labels = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"user": "a"}, {"safety_identifier": "a"}]
    labels += [{"cache_salt": "a", "user": "b"}, {"cache_salt": "ab"}, {"cache_salt": ""}]

    for is_repeated in [False, True]:
        for api_key in API_KEYS:
            # Both headers identify the same client.
            headers = {"x-api-key": api_key} if is_repeated else {"Authorization": f"Bearer {api_key}"}
            for label in labels:
                response = fetch_response(keyed_server, path, body | label | {"max_tokens": 1}, **headers)
                usage = json.loads(response.text)["usage"]
                expected_count = usage["prompt_tokens"] - 1 if is_repeated else 0
                assert usage["prompt_tokens_details"]["cached_tokens"] == expected_count, (api_key, label)


def test_every_key_is_accepted_but_only_the_first_can_read_metrics(model_directory):
    with start_server(model_directory, "--api-key", API_KEYS[0], "--api-key", API_KEYS[1]) as server:
        for path, expected_statuses in [("/v1/models", [200, 200, 401]), ("/metrics", [200, 403, 401])]:
            responses = [fetch_response(server, path, Authorization=f"Bearer {key}") for key in [*API_KEYS, "third"]]
            assert [response.status for response in responses] == expected_statuses


def test_short_request_finishes_while_endless_choices_fill_the_batch(model_directory):
    with start_server(model_directory) as server:
        with contextlib.closing(send_request(server, "/v1/completions", LONG_RUNNING_REQUEST | {"n": 128})):
            wait_for_metrics(server, running=16)
            assert fetch_response(server, "/v1/completions", SHORT_REQUEST).status == 200
        wait_for_metrics(server, running=0, waiting=0, cancelled_total=128)


def test_stream_that_is_not_read_pauses_its_sequences(model_directory):
    body = LONG_RUNNING_REQUEST | {"stream": True, "logprobs": 20, "n": 4}
    with start_server(model_directory) as server:
        with contextlib.closing(send_request(server, "/v1/completions", body)) as connection:
            response = connection.getresponse()
            wait_for_metrics(server, running=0, waiting=4)
            assert fetch_response(server, "/v1/completions", SHORT_REQUEST).status == 200

            # Reading makes the sequences run again.
            step_count = fetch_metrics(server)["steps_total"]
            while fetch_metrics(server)["steps_total"] == step_count:
                assert response.read(1 << 16)
        wait_for_metrics(server, waiting=0, cancelled_total=4)


@pytest.mark.parametrize(
    "sent_bytes",
    [b"", b"GET /hea", b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"],
    ids=["silent", "incomplete_headers", "incomplete_body"],
)
def test_idle_connections_are_closed_to_accept_new_ones(model_directory, sent_bytes):
    with start_server(model_directory) as server, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(send_request(server, "/v1/completions", LONG_RUNNING_REQUEST)))
        wait_for_metrics(server, running=1)

        address = server.url.removeprefix("http://").split(":")
        idle_sockets = []
        for _ in range(MAX_CONNECTION_COUNT):
            idle_sockets.append(stack.enter_context(socket.create_connection(address, CONNECTION_TIMEOUT_SECONDS)))
            idle_sockets[-1].sendall(sent_bytes)

        assert fetch_response(server, "/v1/completions", SHORT_REQUEST).status == 200
        assert idle_sockets[0].recv(1) == b""
        # The oldest connection is busy, so it has stayed open.
        wait_for_metrics(server, running=1, cancelled_total=0)
