"""Records which generation and tokenizer settings transformers reads, and what it does with them, in tests/fixtures."""

import inspect
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from make_text_fixtures import FIXTURES_DIRECTORY, write_json
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

Files = dict[str, Any]

TOKENIZER_CLASSES = ["TokenizersBackend", "LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer"]

MODEL_FIXTURE = "llama-bf16"
PROMPT_IDS = [1, 70, 71, 72, 70, 71, 90, 70]
NEW_TOKEN_COUNT = 24
# A case is rejected if lowbit's rounding could change which token is the most probable.
MIN_LOGIT_MARGIN = 2e-3

BYTE_LEVEL = "tokenizer"
SENTENCEPIECE = "tokenizer-sentencepiece"
TOKENIZER_TEXTS = ["the end", " in the<s>the </s> end", "a <extra> b<more> <pad>the<EXTRA>", "Thé HeN 中文 aEDb\n/in"]
# The vocabulary must exceed 100,000 tokens for `fix_mistral_regex` to apply.
MISTRAL_FILLER_TOKEN_COUNT = 100_000


def list_tokenizer_keys() -> list[str]:
    """Lists the keys that the loader and the constructors of `TOKENIZER_CLASSES` read from tokenizer_config.json."""
    base_class: Any = transformers.PreTrainedTokenizerBase
    backend_class: Any = transformers.TokenizersBackend
    functions = [base_class.__init__, base_class._from_pretrained, backend_class.__init__]
    source = "".join(map(inspect.getsource, functions))
    keys = set(re.findall(r"""kwargs\.(?:pop|get|setdefault)\(\s*"([a-z]\w*)""", source))

    for class_name in TOKENIZER_CLASSES:
        keys.update(inspect.signature(getattr(transformers, class_name).__init__).parameters)
    return sorted(keys.union(base_class.SPECIAL_TOKENS_ATTRIBUTES) - {"self", "args", "kwargs"})


def list_generation_keys() -> list[str]:
    return sorted(set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)', inspect.getsource(GenerationConfig.__init__))))


def copy_fixtures(directory: Path, fixture_names: list[str], files: Files) -> None:
    """Copies fixtures to `directory`, and merges each JSON object of `files` into the file of that name."""
    for name in fixture_names:
        shutil.copytree(FIXTURES_DIRECTORY / name, directory, dirs_exist_ok=True)
    for name, entries in files.items():
        path = directory / name
        write_json(path, (json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}) | entries)


def generate_greedily(settings: dict[str, Any], prompt_ids: list[int]) -> list[int]:
    with tempfile.TemporaryDirectory() as directory:
        copy_fixtures(Path(directory), [MODEL_FIXTURE], {"generation_config.json": settings})
        model: Any = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        output = model.generate(torch.tensor([prompt_ids]), output_scores=True, return_dict_in_generate=True)

    top_scores = torch.cat(output.scores).topk(2).values
    assert (top_scores[:, 0] - top_scores[:, 1]).min() > MIN_LOGIT_MARGIN, settings
    output_ids: list[int] = output.sequences[0, len(prompt_ids) :].tolist()
    return output_ids


def build_generation_cases() -> list[dict[str, object]]:
    """Derives each setting from the unconstrained output, and checks that it changes that output."""
    limit = {"max_new_tokens": NEW_TOKEN_COUNT}
    ids = generate_greedily(limit, PROMPT_IDS)
    early_eos = limit | {"eos_token_id": [2, ids[3]]}
    # These biases make the output repeat itself, or repeat the prompt.
    looping = limit | {"sequence_bias": [[[70], 8.0], [[70, 71], 20.0], [[71, 72], 20.0]]}

    # Each element is a pair of base settings and the settings under test.
    changes: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (limit, {"max_new_tokens": 5}),
        ({"max_length": len(PROMPT_IDS) + 6}, {"max_length": len(PROMPT_IDS) + 7}),
        (limit, {"suppress_tokens": [ids[0], ids[5], 9999]}),
        (limit, {"begin_suppress_tokens": [ids[0]]}),
        (limit, {"bad_words_ids": [ids[2:5], [ids[9]]]}),
        (limit, {"bad_words_ids": [[PROMPT_IDS[-1], ids[0]]]}),
        (early_eos, {"bad_words_ids": [[ids[3]], [ids[1]]]}),
        (limit, {"sequence_bias": [[[ids[1]], -3.0], [[ids[0], 100], 30.0], [[100, 101], 30.0]]}),
        (looping, {"no_repeat_ngram_size": 2}),
        (looping, {"no_repeat_ngram_size": 1}),
        (looping, {"encoder_no_repeat_ngram_size": 3}),
        (looping, {"repetition_penalty": 9.0}),
        (limit, {"encoder_repetition_penalty": 4.0}),
        (early_eos, {"min_new_tokens": 4}),
        (early_eos, {"min_length": len(PROMPT_IDS) + 4}),
        (limit, {"forced_eos_token_id": 2}),
        (early_eos | {"eos_token_id": 2, "repetition_penalty": 1.3}, {"exponential_decay_length_penalty": [3, 1.6]}),
    ]
    cases: list[dict[str, object]] = []
    for base_settings, change in changes:
        settings = base_settings | change
        output_ids = generate_greedily(settings, PROMPT_IDS)
        assert output_ids != generate_greedily(base_settings, PROMPT_IDS), change
        cases.append({"settings": settings, "prompt_ids": PROMPT_IDS, "output_ids": output_ids})

    # A forced first token applies only to a prompt of one token, and delays `begin_suppress_tokens`.
    settings = limit | {"forced_bos_token_id": 80}
    settings |= {"begin_suppress_tokens": [generate_greedily(settings, [1])[1]]}
    cases.append({"settings": settings, "prompt_ids": [1], "output_ids": generate_greedily(settings, [1])})
    return cases


def build_tokenizer_case(fixture_name: str, files: Files, filler_token_count: int = 0) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as directory:
        model = json.loads((FIXTURES_DIRECTORY / fixture_name / "tokenizer.json").read_text(encoding="utf-8"))["model"]
        first_id = len(model["vocab"])
        model["vocab"] |= {f"filler{index}": first_id + index for index in range(filler_token_count)}
        copy_fixtures(Path(directory), [fixture_name], {"tokenizer.json": {"model": model}})
        copy_fixtures(Path(directory), [], {"config.json": {"model_type": "llama"}} | files)
        tokenizer: Any = AutoTokenizer.from_pretrained(directory)

    encodings = []
    for text in TOKENIZER_TEXTS:
        ids = tokenizer(text).input_ids
        encodings.append({"text": text, "ids": ids, "decoded": tokenizer.decode(ids, skip_special_tokens=True)})
    return {"tokenizer": fixture_name, "files": files, "filler_token_count": filler_token_count, "encodings": encodings}


def build_tokenizer_cases() -> list[dict[str, object]]:
    def make_files(**settings: object) -> Files:
        return {"tokenizer_config.json": settings}

    declared_tokens = {
        "257": {"content": "<more>", "special": False},
        "256": {"content": "<extra>", "special": True, "lstrip": True, "rstrip": True},
        "2": {"content": "</s>", "special": True, "lstrip": True, "normalized": False},
    }
    legacy_files = {
        "added_tokens.json": {"<more>": 257, "<extra>": 256},
        "special_tokens_map.json": {"pad_token": {"content": "<pad>", "lstrip": True}, "sep_token": "<more>"},
    }
    bert_normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": False}
    words = ["<unk>", "<s>", "</s>", "the", "The", "Thé", "thé", "hen", "HeN", "中", "文", "中文", "end"]
    bert_tokenizer = {
        "normalizer": bert_normalizer | {"strip_accents": None},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
        "model": {
            "type": "WordPiece",
            "unk_token": "<unk>",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: index for index, word in enumerate(words)},
        },
    }
    bert_tokens = {"cls_token": "<s>", "sep_token": "</s>"} | dict.fromkeys(
        ["unk_token", "pad_token", "mask_token"], "<unk>"
    )
    bert_options = {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    word_split = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+"}, "behavior": "Isolated", "invert": False}
    mistral_files = {
        "config.json": {"model_type": "mistral", "transformers_version": "4.50.0"},
        "tokenizer.json": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [word_split, byte_level]}},
    }

    cases = [
        (BYTE_LEVEL, make_files(added_tokens_decoder=declared_tokens)),
        (BYTE_LEVEL, legacy_files),
        (BYTE_LEVEL, legacy_files | make_files(added_tokens_decoder={})),
        (BYTE_LEVEL, make_files(pad_token="<pad>", additional_special_tokens=["<more>", "<extra>", "he"])),
        (BYTE_LEVEL, make_files(image_token="<more>", extra_special_tokens={"video_token": "<extra>"})),
        (BYTE_LEVEL, make_files(add_bos_token=False, add_eos_token=True, clean_up_tokenization_spaces=True)),
        (BYTE_LEVEL, make_files(add_prefix_space=True, tokenizer_class="GPT2Tokenizer", unk_token="<unk>")),
        (BYTE_LEVEL, make_files(add_prefix_space=True, tokenizer_class="PreTrainedTokenizerFast")),
        (BYTE_LEVEL, make_files(legacy=True, tokenizer_class="LlamaTokenizerFast")),
        (SENTENCEPIECE, make_files(legacy=True, tokenizer_class="LlamaTokenizer")),
        (SENTENCEPIECE, make_files(legacy=False, tokenizer_class="LlamaTokenizer")),
        (SENTENCEPIECE, make_files(add_prefix_space=False, tokenizer_class="LlamaTokenizerFast")),
        (SENTENCEPIECE, make_files(tokenizer_class="LlamaTokenizer") | {"config.json": {"model_type": "mistral"}}),
        (
            BYTE_LEVEL,
            make_files(tokenizer_class="BertTokenizer", **bert_tokens, **bert_options)
            | {"tokenizer.json": bert_tokenizer},
        ),
    ]
    mistral_cases = [
        build_tokenizer_case(BYTE_LEVEL, mistral_files | make_files(fix_mistral_regex=True), filler_token_count)
        for filler_token_count in [0, MISTRAL_FILLER_TOKEN_COUNT]
    ]
    assert mistral_cases[0]["encodings"] != mistral_cases[1]["encodings"]
    return [build_tokenizer_case(name, files) for name, files in cases] + mistral_cases


def main() -> None:
    output_directory = FIXTURES_DIRECTORY / "text"
    keys = {"generation_config.json": list_generation_keys(), "tokenizer_config.json": list_tokenizer_keys()}
    write_json(output_directory / "setting_keys.json", keys)
    write_json(output_directory / "generation_settings.json", build_generation_cases())
    write_json(output_directory / "tokenizer_settings.json", build_tokenizer_cases())


if __name__ == "__main__":
    main()
