"""Speed, memory and perplexity in int8 and int4: python bench/precision.py [--device cuda]"""

import math

from measuring import common_flags, publish, table
from table import measure
from workloads import QUESTIONS, SMOLLM

from generate import load, score

TEXTS = ["\n\n".join(QUESTIONS[start : start + 8]) for start in range(0, 64, 8)]

flags, rows = common_flags(__doc__).parse_args(), []
for kind in None, "int8", "int4":
    [report] = measure("nanobatch", SMOLLM, ["chat"], flags.device, flags.dtype, kind)
    model, tokenizer = load(SMOLLM, flags.device, flags.dtype, kind)
    texts = [tokenizer.encode(text) for text in TEXTS]
    scores = score(model, tokenizer, [{"prompt_ids": ids[:1]} for ids in texts], [ids[1:] for ids in texts], quiet=True)
    logprobs = [logprob for own in scores for logprob in own]
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    if not rows:
        base_rate, base_perplexity = report["rate"], perplexity
    speed = [f"{report['rate']:.0f}", f"{report['rate'] / base_rate:.2f}x", f"{report['peak']:.2f}"]
    rows.append([kind or flags.dtype, *speed, f"{perplexity:.2f}", f"{perplexity / base_perplexity - 1:+.1%}"])

header = ["weights", "chat, tok/s", "gain", "peak (GiB)", "perplexity", "loss"]
publish("precision", f"{table(header, rows)}\n\nPerplexity is over {len(logprobs):,} tokens.")
