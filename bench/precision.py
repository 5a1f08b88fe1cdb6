"""Speed, memory and perplexity in bfloat16, int8 and int4: python bench/precision.py"""

import math

from measuring import publish, table
from table import measure
from workloads import QUESTIONS, SMOLLM, WORKLOADS

from generate import load, score

KINDS = {"float32": {}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}, "bfloat16": {"dtype": "bfloat16"}}
TEXTS = ["\n\n".join(QUESTIONS[start : start + 8]) for start in range(112, 176, 8)]

rows = []
for kind, options in KINDS.items():
    report = measure("nanobatch", *WORKLOADS["chat"], **options)
    # score runs through the engine, and so through the kernels that were just timed.
    scores = score(*load(SMOLLM, device="cpu", **options), [""] * len(TEXTS), TEXTS, chat=False, quiet=True)
    logprobs = [logprob for text in scores for logprob in text]
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    if not rows:
        base_rate, base_perplexity = report["rate"], perplexity
    speed = [f"{report['rate']:.0f}", f"{report['rate'] / base_rate:.2f}x", f"{report['peak']:.2f}"]
    rows.append([kind, *speed, f"{perplexity:.2f}", f"{perplexity / base_perplexity - 1:+.1%}"])

header = ["weights", "chat, tok/s", "against float32", "peak (GiB)", "perplexity", "loss"]
publish("precision", f"{table(header, rows)}\n\nPerplexity is over {len(logprobs):,} tokens.")
