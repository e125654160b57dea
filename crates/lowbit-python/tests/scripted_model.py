"""A one-layer Llama whose weights make it follow a script, so that a test knows every token of a response.

The residual stream is a one-hot token followed by a one-hot turn. The only attention head finds the last turn whose cue
is in the prompt. The LM head scores the tokens that follow the current token in any turn, and the turn breaks ties.
"""

import itertools
import json
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ASSISTANT_TOKEN = "<|assistant|>"
EOS_TOKEN = "<|end|>"
SPECIAL_TOKENS = ["<|system|>", "<|user|>", "<|tool|>", ASSISTANT_TOKEN, EOS_TOKEN]
HEAD_DIM = 32
# RoPE rotates this channel the most slowly, so attention scores do not depend on the distance to a cue.
CUE_CHANNEL = HEAD_DIM // 2 - 1
# Each cue's attention score exceeds the previous cue's by this much.
CUE_SCORE = 30
SUCCESSOR_LOGIT = 40
TURN_LOGIT = 20

# With `dump`, the template reports its inputs in an error.
TEMPLATE = """
{{- raise_exception({'messages': messages, 'tools': tools} | tojson) if dump }}
{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}
  {{- '<|' + message.role + '|>' }}
  {%- if message.role == 'assistant' %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] -%}
    <tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
  {%- endfor -%}
  <|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ '<think></think>' if enable_thinking is false }}{% endif %}"""


@dataclass(frozen=True)
class Turn:
    """A response. Each string of `reasoning` and `output` is one token, which must be unique within the turn."""

    # The text in a prompt that selects this turn.
    cue: str
    reasoning: list[str]
    output: list[str]

    def list_tokens(self):
        return [ASSISTANT_TOKEN, "<think>", *self.reasoning, "</think>", *self.output, EOS_TOKEN]


def create_tokenizer(turns):
    """Returns a byte-level tokenizer, and the ID of each token of `turns` by its text."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(splitter.alphabet()))}
    token_ids = {}
    # No merge produces these tokens, so only the model uses them.
    for text in itertools.chain.from_iterable(turn.reasoning + turn.output for turn in turns):
        [(symbols, _)] = splitter.pre_tokenize_str(text)
        token_ids[text] = vocabulary.setdefault(symbols, len(vocabulary))

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(["<think>", "</think>", *(turn.cue for turn in turns if turn.cue not in SPECIAL_TOKENS)])
    added_tokens = tokenizer.get_added_tokens_decoder().items()
    return tokenizer, token_ids | {token.content: token_id for token_id, token in added_tokens}


def create_weights(turns, token_ids, vocab_size):
    hidden_size = vocab_size + HEAD_DIM
    # RMSNorm scales one one-hot vector by `input_scale`, and the sum of two by `output_scale`.
    input_scale = np.sqrt(hidden_size)
    output_scale = np.sqrt(hidden_size / 2)
    query, key, value, zeros = np.zeros((4, HEAD_DIM, hidden_size))
    lm_head = np.zeros((vocab_size, hidden_size))

    query[CUE_CHANNEL] = np.sqrt(HEAD_DIM) / input_scale
    for turn_index, turn in enumerate(turns):
        key[CUE_CHANNEL, token_ids[turn.cue]] = CUE_SCORE * (turn_index + 1) / input_scale
        value[turn_index, token_ids[turn.cue]] = 1 / input_scale
        for previous_id, next_id in itertools.pairwise(token_ids[text] for text in turn.list_tokens()):
            lm_head[next_id, previous_id] = SUCCESSOR_LOGIT / output_scale
            lm_head[next_id, vocab_size + turn_index] = TURN_LOGIT / output_scale
        # Where a grammar forbids the script, the response ends as soon as it can.
        lm_head[token_ids[EOS_TOKEN], vocab_size + turn_index] += 1 / output_scale

    layer = {
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": np.eye(hidden_size, HEAD_DIM, k=-vocab_size),
        "mlp.gate_proj": zeros,
        "mlp.up_proj": zeros,
        "mlp.down_proj": zeros.T,
        "input_layernorm": np.ones(hidden_size),
        "post_attention_layernorm": np.ones(hidden_size),
    }
    weights = {f"model.layers.0.{name}": tensor for name, tensor in layer.items()} | {
        "model.embed_tokens": np.eye(vocab_size, hidden_size),
        "model.norm": np.ones(hidden_size),
        "lm_head": lm_head,
    }
    return {f"{name}.weight": np.ascontiguousarray(tensor, np.float32) for name, tensor in weights.items()}


def create_scripted_model(model_directory, turns, max_context_length=4096):
    """Writes a model that answers with the last of `turns` whose cue is in the prompt, and returns its directory."""
    tokenizer, token_ids = create_tokenizer(turns)
    vocab_size = -(-tokenizer.get_vocab_size() // HEAD_DIM) * HEAD_DIM
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": vocab_size + HEAD_DIM,
        "intermediate_size": HEAD_DIM,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": HEAD_DIM,
        "rope_theta": 1e9,
        "rms_norm_eps": 1e-9,
        "max_position_embeddings": max_context_length,
        "tie_word_embeddings": False,
        "eos_token_id": token_ids[EOS_TOKEN],
    }

    model_directory.mkdir(exist_ok=True)
    tokenizer.save(str(model_directory / "tokenizer.json"))
    save_file(create_weights(turns, token_ids, vocab_size), model_directory / "model.safetensors")
    (model_directory / "config.json").write_text(json.dumps(config))
    (model_directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS_TOKEN}))
    (model_directory / "chat_template.jinja").write_text(TEMPLATE)
    return model_directory
