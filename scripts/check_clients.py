"""Checks that agent frameworks and SDKs finish a two-tool loop against `lowbit serve`, streamed and not.

    pip install -r scripts/requirements-clients.txt
    python scripts/check_clients.py ibm-granite/granite-3.1-1b-a400m-instruct [--clients NAME...] [SERVE_FLAG...]

Each client has its default settings, apart from its base URL. Telemetry and remote lookups are switched off, and a
connection to anything but loopback is an error.
"""

import argparse
import ipaddress
import os
import sys
import time
from typing import Any

from client_loops import CLIENT_LOOPS, TOOL_FUNCTIONS, ClientLoop, called_tool_names
from lowbit_server import Server

OFFLINE_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "no_proxy": "*",
}


def reject_remote_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that allows name lookups and connections only for loopback addresses."""
    match event, arguments:
        case ("socket.connect", (_, (host, *_))) | ("socket.getaddrinfo", (host, *_)):
            host = os.fsdecode(host)
            try:
                is_loopback = ipaddress.ip_address(host).is_loopback
            except ValueError:
                is_loopback = host == "localhost"
            if not is_loopback:
                raise PermissionError(f"a client tried to reach {host}, which is not a loopback address")


def check_loop(run_loop: ClientLoop, base_url: str, is_streaming: bool) -> str:
    """Returns the model's final answer. It is an error if there is none, or if a tool was never called."""
    called_tool_names.clear()
    answer = run_loop(base_url, is_streaming)
    if set(called_tool_names) != set(TOOL_FUNCTIONS) or not answer.strip():
        raise RuntimeError(f"the model called {called_tool_names} and answered {answer!r}")
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", nargs="+", choices=CLIENT_LOOPS, default=list(CLIENT_LOOPS))
    arguments, serve_flags = parser.parse_known_args()

    failure_count = 0
    with Server(arguments.model, *serve_flags) as server:
        os.environ.update(OFFLINE_ENVIRONMENT)
        sys.addaudithook(reject_remote_hosts)
        for name in arguments.clients:
            for is_streaming in [False, True]:
                start_time = time.monotonic()
                try:
                    result = f"passed: {check_loop(CLIENT_LOOPS[name], f'http://{server.address}', is_streaming)!r}"
                except Exception as error:  # noqa: BLE001, since each client has its own exceptions
                    result = f"FAILED: {error!r}"
                    failure_count += 1
                mode = "streamed" if is_streaming else "whole"
                print(f"{name:16} {mode:8} {time.monotonic() - start_time:5.0f} s  {result}", flush=True)
    sys.exit(f"{failure_count} loops failed" if failure_count else 0)


if __name__ == "__main__":
    main()
