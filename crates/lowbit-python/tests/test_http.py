"""Tests the server's access control, limits, metrics, logging, shutdown and chat page."""

import http.client
import json
import re
import shutil
import subprocess
import time
from dataclasses import dataclass

import pytest
from conftest import LOWBIT_COMMAND, TIMEOUT_SECONDS, start_server
from playwright.sync_api import expect, sync_playwright

POLL_INTERVAL_SECONDS = 0.01
# This request runs until its client disconnects.
LONG_RUNNING_REQUEST = {"prompt": "a", "max_tokens": 1_000_000, "ignore_eos": True}


@dataclass(frozen=True)
class Response:
    status: int
    text: str


def send_request(server, path, body=None, **headers):
    """Sends a POST request, or a GET request if `body` is None, and returns the connection without reading from it."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
    method = "GET" if body is None else "POST"
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def fetch_response(server, path, body=None, **headers):
    response = send_request(server, path, body, **headers).getresponse()
    return Response(response.status, response.read().decode())


def fetch_metrics(server):
    """Returns each sample's value by its name and labels, without the `lowbit_` prefix."""
    samples = re.findall(r"^lowbit_(\S+) (\S+)$", fetch_response(server, "/metrics").text, re.MULTILINE)
    return {name: float(value) for name, value in samples}


def wait_for_metrics(server, **expected_values):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        metrics = fetch_metrics(server)
        if all(metrics[name] == value for name, value in expected_values.items()):
            return
        assert time.monotonic() < deadline, f"expected {expected_values}, got {metrics}"
        time.sleep(POLL_INTERVAL_SECONDS)


def test_unknown_hosts_and_cross_origin_requests_are_rejected(server):
    assert fetch_response(server, "/health", Host="localhost:1", Origin="http://localhost:1").status == 200
    for headers in [
        {"Host": "other.test"},
        {"Host": "127.0.0.1.test"},
        {"Origin": "http://other.test"},
        {"Origin": "null"},
    ]:
        assert fetch_response(server, "/v1/completions", LONG_RUNNING_REQUEST, **headers).status == 403


def test_api_key_is_required_except_for_health_and_chat_page(model_directory):
    with start_server(model_directory, "--api-key", "secret", "--allow-host", "proxy.test", api_key="secret") as server:
        for path, expected_status in [("/v1/models", 401), ("/metrics", 401), ("/health", 200), ("/", 200)]:
            assert fetch_response(server, path, Authorization="Bearer wrong").status == expected_status
        assert server.client.models.retrieve("tiny").id == "tiny"
        assert fetch_response(server, "/health", Host="proxy.test", Origin="https://proxy.test").status == 200


def test_non_loopback_address_requires_an_api_key(model_directory):
    command = [*LOWBIT_COMMAND, "serve", model_directory, "--host", "0.0.0.0"]
    result = subprocess.run(command, check=False, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 1
    assert "LOWBIT_API_KEY" in result.stderr


@pytest.mark.parametrize(
    ("path", "body", "expected_status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        pytest.param("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 400, id="deeply_nested"),
        pytest.param("/v1/completions", b" " * (4 << 20) + b"{", 413, id="oversized"),
        ("/v1/completions", {"prompt": [999]}, 400),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400),
        ("/v1/completions", None, 405),
        ("/v1/unknown", {}, 404),
        ("/v1/fanout", {"query": "text"}, 400),
        ("/v1/fanout", {"query": [1, 2]}, 400),
    ],
)
def test_errors_use_the_openai_format(server, path, body, expected_status):
    response = fetch_response(server, path, body)
    assert response.status == expected_status
    assert sorted(json.loads(response.text)["error"]) == ["code", "message", "param", "type"]


def test_full_queue_returns_429_and_disconnect_cancels_in_every_phase(model_directory):
    # These are cancelled during non-streaming decode, streaming decode and prefill.
    bodies = [
        LONG_RUNNING_REQUEST,
        LONG_RUNNING_REQUEST | {"stream": True},
        LONG_RUNNING_REQUEST | {"prompt": "ab" * 100_000},
    ]
    with start_server(model_directory, "--batch", 1, "--queue", 1) as server:
        for iteration_count, body in enumerate(bodies, start=1):
            running_connection = send_request(server, "/v1/completions", body)
            wait_for_metrics(server, running=1)
            queued_connection = send_request(server, "/v1/completions", LONG_RUNNING_REQUEST)
            wait_for_metrics(server, waiting=1)
            assert fetch_response(server, "/v1/completions", LONG_RUNNING_REQUEST).status == 429

            queued_connection.close()
            wait_for_metrics(server, waiting=0, running=1)
            running_connection.close()
            wait_for_metrics(server, running=0, cancelled_total=2 * iteration_count)


def test_latency_histograms_count_every_token(model_directory):
    body = {"prompt": "a", "max_tokens": 5, "ignore_eos": True, "n": 2}
    with start_server(model_directory) as server:
        for is_streaming in [False, True]:
            assert fetch_response(server, "/v1/completions", body | {"stream": is_streaming}).status == 200
        metrics = fetch_metrics(server)

    # There are four sequences of five tokens.
    assert metrics["time_to_first_token_seconds_count"] == 4
    assert metrics["inter_token_latency_seconds_count"] == 4 * 4
    assert metrics['time_to_first_token_seconds_bucket{le="+Inf"}'] == 4
    assert metrics['responses_total{status="200"}'] == 2


def test_logs_omit_prompts_outputs_and_api_keys(model_directory):
    prompt = "private-prompt"
    output = "private-output"
    api_key = "private-key"
    body = {"messages": [{"role": "user", "content": prompt}], "schema": {"const": output}}
    authorization = f"Bearer {api_key}"

    with start_server(model_directory, "--api-key", api_key, log_filter="lowbit=trace") as server:
        assert output in fetch_response(server, "/v1/chat/completions", body, Authorization=authorization).text
        # This error message quotes the request.
        invalid_body = body | {"max_tokens": prompt}
        assert prompt in fetch_response(server, "/v1/chat/completions", invalid_body, Authorization=authorization).text

        server.process.terminate()
        assert server.process.wait(TIMEOUT_SECONDS) == 0
        log = server.process.stderr.read()

    assert "/v1/chat/completions" in log
    assert "private" not in log


def test_sigterm_waits_for_in_flight_requests_and_default_log_is_empty(model_directory):
    body = LONG_RUNNING_REQUEST | {"max_tokens": 3000, "stream": True}
    with start_server(model_directory) as server:
        response = send_request(server, "/v1/completions", body).getresponse()
        server.process.terminate()

        assert re.search(r'"finish_reason":"length".*\s+data: \[DONE\]\s+$', response.read().decode())
        assert server.process.wait(TIMEOUT_SECONDS) == 0
        assert server.process.stderr.read() == ""


def test_chat_page_renders_html_in_messages_as_text(server):
    markup = "<img src=x onerror=document.title=1>"

    def force_markup_response(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"schema": {"const": markup}}))

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.route("**/chat/completions", force_markup_response)
        page.goto(server.url)

        for turn_count in [1, 2]:
            page.get_by_label("Message").fill(markup)
            page.keyboard.press("Enter")
            expect(page.locator("main p")).to_have_text([markup, f'"{markup}"'] * turn_count)
            expect(page.locator("#send")).to_have_text("Send")

        expect(page.locator("#status")).to_have_text(re.compile(r"39 tokens, [\d.]+ tokens/s"))
        expect(page.locator("h1")).to_have_text("tiny")
        assert page.locator("img").count() == 0
        assert all(url.startswith(server.url) for url in requested_urls)
