"""Writes tests/fixtures/vocabularies: tiny vocabularies in each file format, and their own tokenizers' encodings."""

import argparse
import base64
import importlib
import io
import itertools
import json
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
from fixture_tools.llama import LlamaCpp

OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "vocabularies"
# Between them, these texts are split differently by every pre-tokenizer.
TEXTS = [
    "Hello world, it's McDonald's HTTPServer. THEY'LL see",
    "  two spaces,\ttab\n\n\nlines \r\n   end   ",
    "1234567 + 89 = 3.14159; x2y",
    "a/b.//\n/c ((nested))\n.call $var #tag",
    "中文字符abc混合ひらがなカタカナ 한국어",
    "naïve cafe\u0301 नमस्ते Ünïcödé 🦀 ¿qué?",
    "aaaaaaa ======= -----",
]
# llama.cpp splits words at combining marks under `kimi-k2`, unlike Kimi's pattern, so tiktoken is that one's reference.
PRE_TOKENIZER_NAMES = ["qwen35", "gpt-4o", "llama4", "minimax-m2", "deepseek-v3", "tekken"]
PRE_TOKENIZER_NAMES += ["lfm2", "glm4", "dbrx", "olmo"]
LETTER_PREFIX = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WHITESPACE_ALTERNATIVES = [r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
TEKKEN_ALTERNATIVES = [
    f"{LETTER_PREFIX}[{UPPER}]*[{LOWER}]+",
    f"{LETTER_PREFIX}[{UPPER}]+[{LOWER}]*",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
]
KIMI_ALTERNATIVES = [
    r"[\p{Han}]+",
    rf"{LETTER_PREFIX}[{UPPER}&&[^\p{{Han}}]]*[{LOWER}&&[^\p{{Han}}]]+{CONTRACTION}",
    rf"{LETTER_PREFIX}[{UPPER}&&[^\p{{Han}}]]+[{LOWER}&&[^\p{{Han}}]]*{CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
]
SPECIAL_TOKEN_COUNT = 24


def train_merges() -> list[tuple[bytes, bytes]]:
    """Runs byte-level BPE on the unsplit texts until each is one token, so that every split changes an encoding."""
    sequences = [[bytes([byte]) for byte in text.encode()] for text in TEXTS]
    merges = []
    while pairs := [pair for sequence in sequences for pair in itertools.pairwise(sequence)]:
        merge = min(pairs, key=lambda pair: (-pairs.count(pair), len(b"".join(pair)), pair))
        merges.append(merge)
        for sequence in sequences:
            for index in range(len(sequence)):
                if tuple(sequence[index : index + 2]) == merge:
                    sequence[index : index + 2] = [b"".join(merge)]
    return merges


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def write_tekken(tokens: list[bytes]) -> list[list[int]]:
    """The file lists more tokens than it uses, as Mistral's do, and has the default special tokens."""
    config = {
        "pattern": "|".join(TEKKEN_ALTERNATIVES + WHITESPACE_ALTERNATIVES),
        "num_vocab_tokens": len(tokens),
        "default_vocab_size": len(tokens) - 100,
        "default_num_special_tokens": SPECIAL_TOKEN_COUNT,
        "version": "v3",
    }
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    path = OUTPUT_DIRECTORY / "tekken" / "tekken.json"
    write_json(path, {"config": config, "vocab": vocab})
    tokenizer = importlib.import_module("mistral_common.tokens.tokenizers.tekken").Tekkenizer.from_file(path)
    return [tokenizer.encode(text, bos=True, eos=False) for text in TEXTS]


def write_tiktoken(tokens: list[bytes]) -> list[list[int]]:
    added_tokens = {
        len(tokens): {"content": "[BOS]", "special": True},
        len(tokens) + 2: {"content": "<|im_end|>", "special": True},
        len(tokens) + 5: {"content": "<think>", "special": False},
    }
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added_tokens, "eos_token": "<|im_end|>"}
    write_json(OUTPUT_DIRECTORY / "tiktoken" / "tokenizer_config.json", config)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (OUTPUT_DIRECTORY / "tiktoken" / "tiktoken.model").write_text("".join(lines))

    pattern = "|".join(KIMI_ALTERNATIVES + WHITESPACE_ALTERNATIVES)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    tokenizer = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return [tokenizer.encode(text) for text in TEXTS]


def write_sentencepiece() -> Any:
    """Trains with Llama 2's settings. The last texts are left out, so that they need byte fallback."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:5]),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    write_json(OUTPUT_DIRECTORY / "sentencepiece" / "tokenizer_config.json", {"add_bos_token": True})
    (OUTPUT_DIRECTORY / "sentencepiece" / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_gguf_vocabulary(path: Path, model: str, pre: str, tokens: list[str], merges: list[str]) -> None:
    """Writes `tokens`, followed by a BOS and an EOS token."""
    gguf = importlib.import_module("gguf")
    types = [gguf.TokenType.BYTE if token.startswith("<0x") else gguf.TokenType.NORMAL for token in tokens]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*tokens, "<bos>", "<eos>"])
    writer.add_token_types([*types, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(len(tokens))
    writer.add_eos_token_id(len(tokens) + 1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def write_byte_level_gguf(llama_cpp: LlamaCpp, tokens: list[bytes], merges: list[tuple[bytes, bytes]]) -> Any:
    symbols = importlib.import_module("gguf.vocab").bytes_to_unicode()

    def encode_token(token: bytes) -> str:
        return "".join(symbols[byte] for byte in token)

    # No merge produces this token, so only a pre-tokenizer that ignores merges emits it.
    token_texts = list(dict.fromkeys(encode_token(token) for token in [*tokens, b" see"]))
    merge_texts = [" ".join(map(encode_token, merge)) for merge in merges if b"".join(merge) != b" see"]
    path = OUTPUT_DIRECTORY / "byte-level.gguf"
    encodings = {}
    for name in PRE_TOKENIZER_NAMES:
        write_gguf_vocabulary(path, "gpt2", name, token_texts, merge_texts)
        encodings[name] = [llama_cpp.tokenize_text(path, text) for text in TEXTS]
    return encodings


def write_gemma4_gguf(llama_cpp: LlamaCpp, processor: Any) -> list[list[int]]:
    pieces = [processor.id_to_piece(piece_id) for piece_id in range(3, processor.vocab_size())]
    # As in Gemma 4's vocabulary, no piece mixes "\n" with other characters. llama.cpp relies on that: it splits the
    # text at newlines before merging, and lowbit, like transformers, does not.
    pieces = [piece for piece in pieces if "\n" not in piece or not piece.strip("\n")]
    splits = [(piece[:index], piece[index:]) for piece in pieces for index in range(1, len(piece))]
    merges = [f"{left} {right}" for left, right in splits if left in pieces and right in pieces]
    path = OUTPUT_DIRECTORY / "gemma4.gguf"
    write_gguf_vocabulary(path, "gemma4", "gemma4", pieces, merges)
    return [llama_cpp.tokenize_text(path, text) for text in TEXTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the llama.cpp source directory")
    parser.add_argument("libraries", type=Path, help="the directory of the libllama library built from that source")
    arguments = parser.parse_args()
    llama_cpp = LlamaCpp(arguments.llama_cpp, arguments.libraries)

    merges = train_merges()
    tokens = list(dict.fromkeys([bytes([byte]) for byte in range(256)] + [b"".join(merge) for merge in merges]))
    processor = write_sentencepiece()
    expected = {
        "texts": TEXTS,
        "directories": {
            "tekken": write_tekken(tokens),
            "tiktoken": write_tiktoken(tokens),
            "sentencepiece": processor.encode(TEXTS, add_bos=True),
        },
        "pre_tokenizers": write_byte_level_gguf(llama_cpp, tokens, merges),
        "gemma4": write_gemma4_gguf(llama_cpp, processor),
    }
    write_json(OUTPUT_DIRECTORY / "expected.json", expected)


if __name__ == "__main__":
    main()
