"""Evaluates fan-out search on WordNet (Debian's wordnet-base), and benchmarks its index on a million documents.

`prepare DIR` writes the glosses, the training sets and the test words. `score DIR TRAINED...` and `million DIR TRAINED`
take output directories of `lowbit fanout train DIR/glosses.txt`, with or without `--sets DIR/sets.jsonl`.
"""

import argparse
import json
import random
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

Vectors = NDArray[np.float32]
Indices = NDArray[np.intp]

LOWBIT_PATH = Path(__file__).resolve().parent.parent / "target/release/lowbit"
WORDNET_DIRECTORY = Path("/usr/share/wordnet")
TEST_WORD_COUNT = 3000
MIN_TEST_SENSE_COUNT = 3
TOP_K = 10
MMR_POOL_SIZE = 100
# A relevance of 1 is nearest-neighbor search.
MMR_RELEVANCES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
# Exact search runs in batches of about this many queries, to bound the size of the score matrix.
EXACT_SEARCH_BATCH_SIZE = 100
LARGE_CORPUS_SIZE = 10**6
# A synthetic document is a sum of random gloss vectors with these weights.
SYNTHETIC_MIXTURE_WEIGHTS = (1, 0.6, 0.4)
RECALL_QUERY_COUNT = 200
LATENCY_QUERY_COUNT = 15


@dataclass(frozen=True)
class WordNet:
    # The gloss of each sense.
    glosses: list[str]
    # For each word, the indices of its senses in `glosses`.
    senses_by_word: dict[str, list[int]]


def run_lowbit(*arguments: object) -> Any:
    """Run the lowbit command with --json, and return the parsed output."""
    command = [str(argument) for argument in (LOWBIT_PATH, *arguments, "--json")]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def read_wordnet() -> WordNet:
    glosses: list[str] = []
    senses_by_word = defaultdict(set)
    for part_of_speech in ("noun", "verb", "adj", "adv"):
        for line in (WORDNET_DIRECTORY / f"data.{part_of_speech}").read_text().splitlines():
            # The license header is indented.
            if line.startswith(" "):
                continue
            synset, gloss = line.split("|", 1)
            # The fields are: offset, file number, type, hexadecimal word count, and then pairs of word and ID.
            fields = synset.split()
            word_count = int(fields[3], 16)
            for word in fields[4::2][:word_count]:
                senses_by_word[word.split("(")[0].replace("_", " ").lower()].add(len(glosses))
            glosses.append(gloss.strip())
    return WordNet(glosses, {word: sorted(senses) for word, senses in senses_by_word.items()})


def select_test_words(wordnet: WordNet) -> list[str]:
    words = sorted(word for word, senses in wordnet.senses_by_word.items() if len(senses) >= MIN_TEST_SENSE_COUNT)
    return random.Random(0).sample(words, TEST_WORD_COUNT)


def prepare_dataset(data_directory: Path) -> None:
    wordnet = read_wordnet()
    test_words = select_test_words(wordnet)
    ambiguous_words = {word for word, senses in wordnet.senses_by_word.items() if len(senses) > 1}
    training_words = sorted(ambiguous_words - set(test_words))
    training_sets = (json.dumps({"query": word, "results": wordnet.senses_by_word[word]}) for word in training_words)

    data_directory.mkdir(parents=True, exist_ok=True)
    (data_directory / "glosses.txt").write_text("\n".join(wordnet.glosses))
    (data_directory / "words.txt").write_text("\n".join(test_words))
    (data_directory / "sets.jsonl").write_text("\n".join(training_sets))


def read_index_vectors(model_directory: Path) -> Vectors:
    with safe_open(model_directory / "index.safetensors", "numpy") as index:
        return np.asarray(index.get_tensor("vectors"))


def search_exact(queries: Vectors, documents: Vectors, top_k: int) -> Indices:
    """Return the indices of each query's `top_k` nearest documents, unordered."""
    batches = np.array_split(queries, len(queries) // EXACT_SEARCH_BATCH_SIZE + 1)
    return np.concatenate([np.argpartition(batch @ documents.T, -top_k)[:, -top_k:] for batch in batches])


def rerank_mmr(queries: Vectors, pools: Vectors, relevance: float) -> Indices:
    """Return TOP_K indices into each query's pool. `pools` is [query_count, pool_size, dimension]."""
    scores = np.einsum("nd,npd->np", queries, pools)
    query_indices = np.arange(len(pools))
    max_similarities = np.full_like(scores, -1)
    selections = []
    for _ in range(TOP_K):
        selection = (relevance * scores - (1 - relevance) * max_similarities).argmax(axis=1)
        selections.append(selection)
        scores[query_indices, selection] = -np.inf
        max_similarities = np.maximum(max_similarities, (pools @ pools[query_indices, selection, :, None])[..., 0])
    return np.stack(selections, axis=1)


def search_with_lowbit(model_directory: Path, queries_path: Path, *flags: str) -> list[list[int]]:
    searches = run_lowbit("fanout", "search", model_directory, "--queries", queries_path, *flags)["searches"]
    return [[result["index"] for result in search["results"]] for search in searches]


def evaluate_sense_coverage(data_directory: Path, model_directories: list[Path]) -> None:
    """Print the mean number of senses in the top ten. The two baselines are exact searches in NumPy."""
    wordnet = read_wordnet()
    expected_senses = [set(wordnet.senses_by_word[word]) for word in select_test_words(wordnet)]

    def print_coverage(label: str, results: Any) -> None:
        counts = np.array([len(senses & set(hits)) for senses, hits in zip(expected_senses, results, strict=True)])
        print(f"| {label} | {counts.mean():.3f} ± {counts.std() / len(counts) ** 0.5:.3f} |", flush=True)

    run_lowbit("fanout", "embed", data_directory / "words.txt", "-o", data_directory / "words.npy")
    queries = np.load(data_directory / "words.npy")
    documents = read_index_vectors(model_directories[0])
    pools = search_exact(queries, documents, MMR_POOL_SIZE)
    for relevance in MMR_RELEVANCES:
        pool_indices = rerank_mmr(queries, documents[pools], relevance)
        label = "nearest" if relevance == 1 else f"mmr, {relevance}"
        print_coverage(label, np.take_along_axis(pools, pool_indices, axis=1))

    for model_directory in model_directories:
        for flags in ([], ["--precise"]):
            results = search_with_lowbit(model_directory, data_directory / "words.txt", "--method", "fanout", *flags)
            print_coverage(" ".join([model_directory.name, *flags]), results)


def synthesize_large_corpus(gloss_vectors: Vectors) -> Vectors:
    """Pad the gloss vectors to LARGE_CORPUS_SIZE with random mixtures of them."""
    rng = np.random.default_rng(0)
    mixtures = np.zeros((LARGE_CORPUS_SIZE - len(gloss_vectors), gloss_vectors.shape[1]), np.float32)
    for weight in SYNTHETIC_MIXTURE_WEIGHTS:
        mixtures += np.float32(weight) * gloss_vectors[rng.integers(len(gloss_vectors), size=len(mixtures))]
    return np.concatenate([gloss_vectors, mixtures / np.linalg.norm(mixtures, axis=1, keepdims=True)])


def print_recall(label: str, queries_path: Path, model_directory: Path, documents: Vectors) -> None:
    exact_results = search_exact(np.load(queries_path), documents, TOP_K)
    lowbit_results = search_with_lowbit(model_directory, queries_path, "--method", "nearest")
    overlaps = [len({*expected} & {*actual}) for expected, actual in zip(exact_results, lowbit_results, strict=True)]
    print(f"recall@{TOP_K} of {label} among {len(documents)}: {np.mean(overlaps) / TOP_K:.3f}")


def print_latency(method: str, queries: Vectors, queries_path: Path, model_directory: Path) -> None:
    search_seconds = []
    command_seconds = []
    for query in queries:
        np.save(queries_path, query)
        start = time.perf_counter()
        report = run_lowbit("fanout", "search", model_directory, "--queries", queries_path, "--method", method)
        command_seconds.append(time.perf_counter() - start)
        search_seconds.append(report["seconds"])

    search_milliseconds = 1e3 * np.median(search_seconds)
    command_milliseconds = 1e3 * np.median(command_seconds)
    print(f"{method}: {search_milliseconds:.1f} ms per search, {command_milliseconds:.0f} ms for the whole command")


def benchmark_large_index(data_directory: Path, model_directory: Path) -> None:
    """Print the recall and the latency of an index of a million documents, with the model of `model_directory`."""
    gloss_vectors = read_index_vectors(model_directory)
    large_corpus = synthesize_large_corpus(gloss_vectors)
    large_directory = data_directory / "million"
    np.save(data_directory / "million.npy", large_corpus)
    run_lowbit("fanout", "train", data_directory / "million.npy", "-o", large_directory, "--steps", 1)
    for name in ("model.bin", "model.bin.json"):
        (large_directory / name).write_bytes((model_directory / name).read_bytes())

    queries = np.load(data_directory / "words.npy")[:RECALL_QUERY_COUNT]
    queries_path = data_directory / "queries.npy"
    directions_path = data_directory / "directions.npy"
    np.save(queries_path, queries)
    run_lowbit("fanout", "run", large_directory, "--queries", queries_path, "-o", directions_path)
    directions = np.load(directions_path).reshape(-1, queries.shape[1])[:RECALL_QUERY_COUNT]

    for label, vectors in [("queries", queries), ("directions", directions)]:
        np.save(queries_path, vectors)
        print_recall(label, queries_path, model_directory, gloss_vectors)
        print_recall(label, queries_path, large_directory, large_corpus)
    for method in ("fanout", "nearest", "mmr"):
        print_latency(method, queries[:LATENCY_QUERY_COUNT], queries_path, large_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prepare", "score", "million"])
    parser.add_argument("data_directory", type=Path, metavar="DIR")
    parser.add_argument("model_directories", type=Path, nargs="*", metavar="TRAINED")
    arguments = parser.parse_args()

    if arguments.action == "prepare":
        prepare_dataset(arguments.data_directory)
    elif not arguments.model_directories:
        parser.error(f"{arguments.action} needs a TRAINED directory")
    elif arguments.action == "score":
        evaluate_sense_coverage(arguments.data_directory, arguments.model_directories)
    else:
        benchmark_large_index(arguments.data_directory, arguments.model_directories[0])


if __name__ == "__main__":
    main()
