"""Speed, memory and perplexity in int8 and int4: python bench/precision.py [--device cuda]"""

import torch
from measuring import common_flags, publish, table
from table import measure
from workloads import QUESTIONS, SMOLLM

from nanobatch import load, score

TEXTS = ["\n\n".join(QUESTIONS[start : start + 8]) for start in range(0, 64, 8)]

parser = common_flags(__doc__)
parser.add_argument("--model", default=SMOLLM)
flags, speeds, losses = parser.parse_args(), [], []
for kind in None, "int8", "int4":
    [report] = measure("nanobatch", flags.model, ["chat"], flags.device, flags.dtype, kind)
    model, tokenizer = load(flags.model, flags.device, flags.dtype, kind, trainable=False)
    texts = [tokenizer.encode(text) for text in TEXTS]
    scores = score(model, tokenizer, [ids[:1] for ids in texts], [ids[1:] for ids in texts], quiet=True)
    logprobs = torch.tensor([logprob for own in scores for logprob in own])
    if kind is None:
        base_rate, base_logprobs = report["rate"], logprobs
    change = logprobs - base_logprobs  # in perplexity, rises and falls cancel; so their mean size is given too
    name = kind or flags.dtype
    speeds.append([name, f"{report['rate']:.0f}", f"{report['rate'] / base_rate:.2f}x", f"{report['peak']:.2f}"])
    losses.append([name, f"{(-change.mean()).expm1():+z.1%}", f"{change.abs().mean():.2f}"])

publish("precision", table(["weights", "chat, tok/s", "gain", "peak (GiB)"], speeds))
print("\n" + table(["weights", "perplexity", "change in a log-probability"], losses))  # for docs/models.md
