"""Runs the nginx configuration of docs/serving.md on loopback, with two servers behind it. It requires `nginx`."""

import contextlib
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lowbit_server import SMALL_MODEL, Server, fetch_body, send_request

DOCS_PATH = Path(__file__).parents[1] / "docs/serving.md"
PUBLIC_HOST = "llm.test"
HEADERS = {"Host": PUBLIC_HOST, "Origin": f"http://{PUBLIC_HOST}", "Authorization": "Bearer key"}
SERVER_FLAGS = ["--api-key", "key", "--allow-host", PUBLIC_HOST, "--threads", "1"]
CONVERSATION_COUNT = 16
TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.05
# nginx keeps its files in its prefix directory, so that it needs no privileges.
MAIN_CONFIG = """daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    include lowbit.conf;
}
"""


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {TIMEOUT_SECONDS} seconds"
        time.sleep(POLL_INTERVAL_SECONDS)


def build_site_config(proxy_address: str, servers: list[Server]) -> str:
    """Returns the documented configuration, with every address replaced by one on loopback."""
    [config] = re.findall(r"```nginx\n(.*?)```", DOCS_PATH.read_text(), re.DOTALL)
    for documented_address, server in zip(re.findall(r"\bserver ([^\s{;]+)", config), servers, strict=True):
        config = config.replace(documented_address, server.address)
    config, listen_count = re.subn(r"\blisten [^;]+", f"listen {proxy_address}", config)
    assert listen_count == 1
    return str(config)


@contextlib.contextmanager
def start_nginx(servers: list[Server]) -> Iterator[str]:
    """Yields the address of a proxy for `servers`."""
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        host, port = unused_socket.getsockname()

    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "nginx.conf").write_text(MAIN_CONFIG)
        Path(directory, "lowbit.conf").write_text(build_site_config(f"{host}:{port}", servers))
        with subprocess.Popen(["nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                # nginx writes this file once it is listening.
                wait_until(Path(directory, "nginx.pid").exists)
                yield f"{host}:{port}"
            finally:
                process.terminate()


def post_json(address: str, path: str, body: Any, conversation: int | None = None) -> Any:
    headers = HEADERS if conversation is None else HEADERS | {"X-Conversation": str(conversation)}
    return json.loads(fetch_body(address, path, body, **headers))


def read_metric(server: Server, name: str) -> float:
    [value] = re.findall(
        rf"^lowbit_{name} (\S+)", fetch_body(server.address, "/metrics", **HEADERS).decode(), re.MULTILINE
    )
    return float(value)


def check_prefix_cache_affinity(address: str, servers: list[Server]) -> None:
    """Conversations spread over both servers, and each returns to the server that has its prefix."""
    for conversation in [*range(CONVERSATION_COUNT), None]:
        body = {"prompt": f"This is conversation {conversation}.", "max_tokens": 1}
        post_json(address, "/v1/completions", body, conversation)
        usage = post_json(address, "/v1/completions", body, conversation)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1, (conversation, usage)
    assert all(read_metric(server, "steps_total") > 0 for server in servers)


def check_response_affinity(address: str, _: list[Server]) -> None:
    """`previous_response_id` reaches the server that stored the response, with or without the header."""
    for conversation in [None, 0, 1]:
        response_id = None
        for _turn in range(3):
            body = {"input": "Hello", "max_output_tokens": 16, "previous_response_id": response_id}
            response_id = post_json(address, "/v1/responses", body, conversation)["id"]


def check_streaming(address: str, servers: list[Server]) -> None:
    """A stream's first token arrives before nginx's 4 KiB buffer could have filled, and a disconnect cancels it."""
    body = {"prompt": "Once upon a time", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with contextlib.closing(send_request(address, "/v1/completions", body, **HEADERS)) as connection:
        first_read = connection.getresponse().read1()
        assert first_read.startswith(b"data: {") and len(first_read) < 2048, first_read
    wait_until(lambda: sum(read_metric(server, "cancelled_total") for server in servers) == 1)
    assert fetch_body(address, "/v1/completions", body | {"max_tokens": 20}, **HEADERS).endswith(b"data: [DONE]\n\n")


def check_large_body(address: str, _: list[Server]) -> None:
    """nginx accepts a body above its default limit of 1 MiB."""
    post_json(address, "/v1/completions", {"prompt": "a", "max_tokens": 1, "metadata": {"padding": "a" * (3 << 20)}})


def check_failover(address: str, servers: list[Server]) -> None:
    """Every conversation is answered after one server stops."""
    servers[0].process.terminate()
    servers[0].process.wait(TIMEOUT_SECONDS)
    for conversation in range(CONVERSATION_COUNT):
        post_json(address, "/v1/completions", {"prompt": "a", "max_tokens": 1}, conversation)


def main() -> None:
    checks = [check_prefix_cache_affinity, check_response_affinity, check_streaming, check_large_body, check_failover]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(SMALL_MODEL, *SERVER_FLAGS)) for _ in range(2)]
        address = stack.enter_context(start_nginx(servers))
        for check in checks:
            check(address, servers)
            print(f"passed: {check.__doc__}", flush=True)


if __name__ == "__main__":
    main()
