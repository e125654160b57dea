"""Scores multiple-choice questions with lm-evaluation-harness, through `lowbit serve --precise` and transformers.

It fails if any log-likelihood differs by more than 0.02. It requires `pip install 'lm_eval[api,hf]'`. The questions are
written to a local file, so the harness downloads no data set.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lowbit_server import SMALL_MODEL, Server

MAX_DIFFERENCE = 0.02
TASK_NAME = "local_multiple_choice"
# The first choice of each question is correct. The questions cover multi-byte text, a context of several prefill
# chunks, and a choice after which the most probable token is EOS.
QUESTIONS = {
    "The capital of France is": ["Paris", "Rome", "a kind of cheese"],
    "Question: What is 7 times 8?\nAnswer:": ["56", "54", "fifty"],
    "At sea level, water boils at": ["100 °C.", "−40 °C.", "room temperature."],
    "The Japanese name of Tokyo is written": ["東京", "Москва", "😀🎉"],
    "def add(a, b):\n    return": ["a + b", "a - b", "None"],
    "Bees make honey from": ["the nectar of flowers.", "sand and salt.", "tree bark."],
    "".join(f"Box {number} holds {3 * number} marbles. " for number in range(1, 41)) + "Box 41 holds": [
        "123 marbles.",
        "7 marbles.",
        "no marbles at all.",
    ],
    "<|im_start|>user\nIs ice cold?<|im_end|>\n<|im_start|>assistant\nYes, ice is": ["cold.", "hot.", "a verb."],
}


def write_task(directory: Path) -> dict[str, Any]:
    """Writes the questions to a file in `directory`, and returns the harness's configuration for them."""
    path = directory / "questions.jsonl"
    records = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {
        "task": TASK_NAME,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(directory)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }


def score_choices(task: dict[str, Any], backend: str, **model_arguments: Any) -> list[tuple[float, bool]]:
    """Returns the log-likelihood of every choice, and whether greedy decoding would generate it."""
    results = lm_eval.simple_evaluate(backend, model_arguments, [task], batch_size=4, device="cpu", bootstrap_iters=0)
    print(f"{backend}: accuracy {results['results'][TASK_NAME]['acc,none']:.3f}")
    samples = sorted(results["samples"][TASK_NAME], key=lambda sample: sample["doc_id"])
    return [(float(score), bool(is_greedy)) for sample in samples for score, is_greedy in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help="Hub name or directory of the model")
    model = parser.parse_args().model

    with tempfile.TemporaryDirectory() as directory:
        task = write_task(Path(directory))
        with Server(model, "--precise") as server:
            base_url = f"http://{server.address}/v1/completions"
            actual = score_choices(
                task, "local-completions", model=model, base_url=base_url, tokenizer_backend="huggingface"
            )
        expected = score_choices(task, "hf", pretrained=model, dtype="float32")

    actual_scores, actual_flags = zip(*actual, strict=True)
    expected_scores, expected_flags = zip(*expected, strict=True)
    difference = max(abs(score - other) for score, other in zip(actual_scores, expected_scores, strict=True))
    print(f"{len(actual)} choices; the largest difference in log-likelihood is {difference:.5f}")
    if difference > MAX_DIFFERENCE:
        sys.exit(f"the difference exceeds {MAX_DIFFERENCE}")
    if actual_flags != expected_flags:
        sys.exit("the backends disagree on which choices are greedy")


if __name__ == "__main__":
    main()
