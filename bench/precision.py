"""Speed, memory and perplexity in bfloat16, int8 and int4: python bench/precision.py"""

import math

from measuring import publish, table
from table import measure
from workloads import QUESTIONS, SMOLLM, WORKLOADS

from generate import generate, load

KINDS = {"float32": {}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}, "bfloat16": {"dtype": "bfloat16"}}
TEXTS = ["\n\n".join(QUESTIONS[start : start + 8]) for start in range(112, 176, 8)]


def logprobs_of_texts(model, tokenizer):
    """Made to write TEXTS a token a step, the model runs just as when it was timed: same kernels, same cache."""
    texts = [tokenizer.encode(text) for text in TEXTS]

    def dictate(row, logits):
        logits[texts[row.index][len(row.tokens)]] = math.inf
        return logits

    prompts = [{"prompt_ids": ids[:1], "max_new_tokens": len(ids) - 1} for ids in texts]
    results = generate(model, tokenizer, prompts, logits_processor=dictate, logprobs=0, chat=False, quiet=True)
    assert [result.prompt_ids + result.token_ids for result in results] == texts
    return [logprob for result in results for logprob in result.logprobs]


rows = []
for kind, options in KINDS.items():
    report = measure("nanobatch", *WORKLOADS["chat"], **options)
    logprobs = logprobs_of_texts(*load(SMOLLM, device="cpu", **options))
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    if not rows:
        base_rate, base_perplexity = report["rate"], perplexity
    speed = [f"{report['rate']:.0f}", f"{report['rate'] / base_rate:.2f}x", f"{report['peak']:.2f}"]
    rows.append([kind, *speed, f"{perplexity:.2f}", f"{perplexity / base_perplexity - 1:+.1%}"])

header = ["weights", "chat, tok/s", "against float32", "peak (GiB)", "perplexity", "loss"]
publish("precision", f"{table(header, rows)}\n\nPerplexity is over {len(logprobs):,} tokens.")
