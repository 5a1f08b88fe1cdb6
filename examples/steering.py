"""Find the direction from gloom to joy in a model's hidden states, and steer along it: python examples/steering.py"""

import torch

from nanobatch import generate, load

LAYER = 6
JOY = ["I love it", "What a wonderful day", "We are so happy", "This is delightful", "It was great"]
GLOOM = ["I regret it", "What a horrible day", "We are so miserable", "This is dreadful", "It was awful"]
PROMPT = "I tried the new restaurant last night. The food was"

model, tokenizer = load("openai-community/gpt2", trainable=False)


def mean_state(texts):
    """The residual stream (C,) at the texts' last tokens."""
    last = {}

    def read(row, positions, hidden):  # hidden is (T, C), for this row's T positions
        last[row.index] = hidden[-1]

    generate(model, tokenizer, texts, hooks={LAYER: read}, max_new_tokens=1, token_healing=False, quiet=True)
    return torch.stack(list(last.values())).mean(0)


def adding(vector):
    return lambda row, positions, hidden: hidden + vector


direction = mean_state(JOY) - mean_state(GLOOM)
strengths = [-1, 0, 1]
rows = [{"prompt": PROMPT, "hooks": {LAYER: adding(strength * direction)}} for strength in strengths]
results = generate(model, tokenizer, rows, max_new_tokens=20, repetition_penalty=1.2, stop="\n", quiet=True)
for strength, result in zip(strengths, results, strict=True):  # one batch, in which each row has its own hook
    print(f"{strength:+}  {PROMPT}{result.text}")
