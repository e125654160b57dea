"""Generates a chat response and an embedding for each input line, on a Ray cluster (RAY_ADDRESS) or locally."""

import argparse
from typing import Any

import lowbit
import ray


class Worker:
    """A Ray actor that loads its models once and then processes batches."""

    def __init__(self, model_name: str, encoder_name: str, thread_count: int) -> None:
        self.model = lowbit.Model(model_name, threads=thread_count)
        self.encoder = lowbit.Encoder(encoder_name, threads=thread_count)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        texts = list(batch["text"])
        responses = self.model.batch([[{"role": "user", "content": text}] for text in texts], max_tokens=64)
        return {"text": texts, "answer": responses, "embedding": self.encoder.embed(texts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a text file, or a directory of them")
    parser.add_argument("output", help="the output directory for Parquet files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="CPU threads per worker")
    arguments = parser.parse_args()
    # The lines are read before the workers start, since they may reserve every core.
    lines = ray.data.read_text(arguments.source).repartition(4 * arguments.workers).materialize()
    results = lines.map_batches(
        Worker,
        fn_constructor_args=(arguments.model, arguments.encoder, arguments.threads),
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_cpus=arguments.threads,
        batch_size=32,
    )
    results.write_parquet(arguments.output, ray_remote_args={"num_cpus": 0})


if __name__ == "__main__":
    main()
