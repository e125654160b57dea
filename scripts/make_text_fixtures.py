"""Writes two tiny tokenizers to tests/fixtures, with transformers' outputs for encoding, chat templates and sampling."""

import json
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedTokenizerFast,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

FIXTURES_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "fixtures"

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXTS = ["", "in the end", "  two  spaces\n\tand a tab ", "café 🦀🦀 中文\u00ad\ufffd!", "<s>user: the</s> end"]
CONVERSATIONS = [
    [("user", "Hello")],
    [
        ("system", " Be brief.\n"),
        ("user", 'Is "<é>" a tag?'),
        ("assistant", "<think>\nhm\n</think>\n\nNo. "),
        ("user", "<r>🦀\\</r>"),
    ],
    [("user", "One"), ("user", "Two")],
    [("system", "/no_think Be brief. "), ("user", "One"), ("assistant", "\nTwo"), ("user", "Three")],
]
SAMPLING_CONFIGS: list[dict[str, float]] = [
    {},
    {"top_k": 0, "temperature": 1.3},
    {"top_k": 3},
    {"top_k": 0, "top_p": 0.9},
    {"top_k": 0, "min_p": 0.05},
    {"top_k": 10, "repetition_penalty": 1.7},
    {"top_k": 40, "temperature": 2.5, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.2},
    {"top_k": 40, "temperature": 0.7, "top_p": 0.95, "min_p": 0.001, "repetition_penalty": 0.9},
    {"top_k": 0, "typical_p": 0.3},
    {"top_k": 0, "epsilon_cutoff": 0.01},
    {"top_k": 0, "eta_cutoff": 0.02},
    {"top_k": 0, "top_h": 0.6},
    {"top_k": 6, "top_h": 0.9, "temperature": 1.5},
    {"temperature": 1.4, "top_p": 0.97, "typical_p": 0.8, "epsilon_cutoff": 0.012, "eta_cutoff": 0.05},
]


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n", encoding="utf-8")


def build_bpe_tokenizer(symbols: list[str], merges: list[tuple[str, str]], byte_fallback: bool) -> Any:
    tokens = SPECIAL_TOKENS + symbols + [left + right for left, right in merges]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=byte_fallback))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def build_byte_level_tokenizer() -> Any:
    """Builds a vocabulary of 256 tokens. Special tokens and merges replace the 13 bytes that UTF-8 never uses."""
    unused_bytes = [0xC0, 0xC1, *range(0xF5, 0x100)]
    symbols = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(map(chr, unused_bytes)))
    # The last two merges end in an incomplete UTF-8 sequence.
    pairs = ["Ġ t", "h e", "Ġt he", "i n", "n d", "a E", "D b", "Ã ©", "Ġ ð", "ä ¸"]
    merges = [(left, right) for left, right in map(str.split, pairs)]

    tokenizer = build_bpe_tokenizer(symbols, merges, byte_fallback=False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    assert tokenizer.get_vocab_size() == 256
    return tokenizer


def build_sentencepiece_tokenizer() -> Any:
    symbols = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abdehintDEN")
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "n"), ("a", "E"), ("D", "b")]

    tokenizer = build_bpe_tokenizer(symbols, merges, byte_fallback=True)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    decoder_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(decoder_steps)

    # Some published tokenizers enable truncation and padding, which transformers ignores by default.
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=8, pad_token="<unk>")
    return tokenizer


def write_tokenizer(fixture_name: str, tokenizer: Any) -> Any:
    """Writes `tokenizer` as a fixture, and returns it as transformers loads it from there."""
    directory = FIXTURES_DIRECTORY / fixture_name
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    write_json(directory / "tokenizer.json", json.loads(tokenizer.to_str()))
    write_json(directory / "tokenizer_config.json", config)
    return PreTrainedTokenizerFast.from_pretrained(directory)


def build_encoding_case(fixture_name: str, tokenizer: Any, text: str) -> dict[str, object]:
    ids = tokenizer(text).input_ids
    return {
        "tokenizer": fixture_name,
        "text": text,
        "ids": ids,
        "ids_without_special_tokens": tokenizer(text, add_special_tokens=False).input_ids,
        "decoded": tokenizer.decode(ids, skip_special_tokens=True),
    }


def build_chat_case(tokenizer: Any, template_path: Path, turns: list[tuple[str, str]]) -> dict[str, object]:
    messages = [{"role": role, "content": content} for role, content in turns]
    source = template_path.read_text(encoding="utf-8")

    # `expected` uses serde's representation of a Rust `Result`.
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=source, add_generation_prompt=True, tokenize=False)
        expected = {"Ok": text}
    except TemplateError as error:
        expected = {"Err": str(error)}
    return {"template": template_path.name, "messages": messages, "expected": expected}


def build_sampling_case(config: dict[str, float] | None, scores: torch.Tensor) -> dict[str, object]:
    candidate_ids = scores.isfinite().nonzero()[:, 0]
    probabilities = scores.double()[candidate_ids].softmax(0).round(decimals=8)
    return {"config": config, "candidate_ids": candidate_ids.tolist(), "probabilities": probabilities.tolist()}


def build_sampling_fixture() -> dict[str, object]:
    """Passes fixed logits through `generate`, so that its defaults and its order of logits processors apply."""
    logits = (2 * torch.randn(256, generator=torch.Generator().manual_seed(0))).double().round(decimals=3)
    sorted_ids = logits.argsort(descending=True)
    # The third and fourth logits tie, to test the boundary of top_k=3.
    logits[sorted_ids[3]] = logits[sorted_ids[2]]
    previous_ids = sorted_ids[[0, 5, 0, 200, 0, 7]]

    model = AutoModelForCausalLM.from_pretrained(FIXTURES_DIRECTORY / "llama-bf16")
    model.lm_head.register_forward_hook(lambda *_: logits.float()[None, None])

    cases = []
    for sampling_config in SAMPLING_CONFIGS:
        config = {"do_sample": True, **sampling_config}
        output = model.generate(
            previous_ids[None], max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **config
        )
        cases.append(build_sampling_case(config, output.scores[0][0]))

    # A config of `None` stands for llama.cpp's default samplers, in its order.
    warpers = [TopKLogitsWarper(40), TopPLogitsWarper(0.95), MinPLogitsWarper(0.05), TemperatureLogitsWarper(0.8)]
    cases.append(build_sampling_case(None, LogitsProcessorList(warpers)(previous_ids[None], logits.float()[None])[0]))
    return {"logits": logits.tolist(), "previous_ids": previous_ids.tolist(), "cases": cases}


def main() -> None:
    tokenizers = {
        "tokenizer": write_tokenizer("tokenizer", build_byte_level_tokenizer()),
        "tokenizer-sentencepiece": write_tokenizer("tokenizer-sentencepiece", build_sentencepiece_tokenizer()),
    }
    output_directory = FIXTURES_DIRECTORY / "text"

    encoding_cases = [
        build_encoding_case(name, tokenizer, text) for name, tokenizer in tokenizers.items() for text in TEXTS
    ]
    write_json(output_directory / "encodings.json", encoding_cases)

    template_paths = sorted((output_directory / "templates").glob("*.jinja"))
    chat_cases = [
        build_chat_case(tokenizers["tokenizer"], path, turns) for path in template_paths for turns in CONVERSATIONS
    ]
    write_json(output_directory / "chats.json", chat_cases)

    write_json(output_directory / "sampling.json", build_sampling_fixture())


if __name__ == "__main__":
    main()
