"""Records transformers' outputs on SmolLM2-135M-Instruct, which the test on real weights compares against."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
ANSWER_TOKEN_COUNT = 48
OUTPUT_PATH = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "smollm2-135m-reference.json"


@torch.inference_mode()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    token_ids = model.generate(**prompt, do_sample=False, max_new_tokens=ANSWER_TOKEN_COUNT)[0]

    # Position i predicts token i + 1.
    logprobs = model(token_ids[None]).logits[0, :-1].log_softmax(-1)
    next_token_logprobs = logprobs.gather(-1, token_ids[1:, None])[:, 0]
    reference = {
        "model": MODEL_NAME,
        "question": QUESTION,
        "answer_token_count": ANSWER_TOKEN_COUNT,
        "answer": tokenizer.decode(token_ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True),
        "token_ids": token_ids.tolist(),
        "next_token_logprobs": [round(logprob, 6) for logprob in next_token_logprobs.tolist()],
    }
    OUTPUT_PATH.write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
