"""Measures how much a schema slows decoding, and fails if that exceeds 3%.

Each constrained response is followed by an unconstrained one of the same length, so that both see the same context
lengths and the same state of the machine. The time to the first token is excluded. It needs an otherwise idle machine.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

from lowbit_server import SMALL_MODEL, Server, send_request

MAX_SLOWDOWN = 0.03
MAX_TOKENS = 200

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "doctor"]},
        "skills": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "skills"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 10}
DESCRIBED_PROMPT = "List ten people as a JSON array of objects with the keys name, age, role and skills."
RESPONSE_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}}


@dataclass(frozen=True)
class Workload:
    prompt: str
    constraint: dict[str, Any]
    temperature: float


WORKLOADS = {
    "described schema": Workload(DESCRIBED_PROMPT, RESPONSE_FORMAT, temperature=0),
    "described schema, sampled": Workload(DESCRIBED_PROMPT, RESPONSE_FORMAT, temperature=0.8),
    # The model does not know this schema, so it needs the most masks.
    "undescribed strict schema": Workload("Tell me a story.", {"schema": PEOPLE}, temperature=0),
}


@dataclass(frozen=True)
class Timing:
    token_count: int
    decode_seconds: float


def time_response(address: str, body: dict[str, Any]) -> Timing:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    start_time = None
    with contextlib.closing(send_request(address, "/v1/chat/completions", body)) as connection:
        for line in connection.getresponse():
            if start_time is None and b'"content":"' in line and b'"content":""' not in line:
                start_time = time.perf_counter()
            if start_time is not None and b'"completion_tokens"' in line:
                usage = json.loads(line.removeprefix(b"data: "))["usage"]
                return Timing(usage["completion_tokens"], time.perf_counter() - start_time)
    raise RuntimeError("the response has no content or no usage")


def measure_slowdown(address: str, workload: Workload, seed: int) -> float:
    """Returns the fraction of the decode speed that the constraint of `workload` costs."""
    messages = [{"role": "user", "content": workload.prompt}]
    body = {"messages": messages, "temperature": workload.temperature, "seed": seed}
    constrained = time_response(address, body | workload.constraint | {"max_tokens": MAX_TOKENS})
    unconstrained = time_response(address, body | {"max_tokens": constrained.token_count, "ignore_eos": True})
    return 1 - unconstrained.decode_seconds / constrained.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--repetitions", type=int, default=9)
    arguments, server_arguments = parser.parse_known_args()

    medians = []
    with Server(arguments.model, "--no-speculation", *server_arguments) as server:
        for name, workload in WORKLOADS.items():
            slowdowns = [measure_slowdown(server.address, workload, seed) for seed in range(arguments.repetitions)]
            medians.append(statistics.median(slowdowns))
            print(f"{name}: median slowdown {medians[-1]:.1%}, from {min(slowdowns):.1%} to {max(slowdowns):.1%}")
    sys.exit(max(medians) > MAX_SLOWDOWN)


if __name__ == "__main__":
    main()
