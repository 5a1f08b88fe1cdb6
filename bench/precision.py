"""What quantised weights cost and gain: python bench/precision.py [--model NAME] [--quantize int16] [--no-timing]"""

import torch
from measuring import QUANTIZE, common_flags, publish, table
from table import measure
from workloads import QUESTIONS, SMOLLM

from nanobatch import load, score

TEXTS = ["\n\n".join(QUESTIONS[start : start + 8]) for start in range(0, 64, 8)]


def logprobs(kind):
    model, tokenizer = load(flags.model, flags.device, flags.dtype, kind, trainable=False)
    texts = [tokenizer.encode(text) for text in TEXTS[: flags.texts]]
    scores = score(model, tokenizer, [ids[:1] for ids in texts], [ids[1:] for ids in texts], quiet=True)
    return torch.tensor([logprob for own in scores for logprob in own])


def losses():
    """In perplexity, rises and falls cancel; so their mean size is given too."""
    exact = logprobs(None)
    for kind in flags.quantize:
        change = logprobs(kind) - exact
        yield kind, f"{(-change.mean()).expm1():+z.1%}", f"{change.abs().mean():.2g}"


def speeds():
    kinds = [None, *flags.quantize]
    reports = [measure("nanobatch", flags.model, ["chat"], flags.device, flags.dtype, kind)[0] for kind in kinds]
    for kind, report in zip(kinds, reports, strict=True):
        gain = report["rate"] / reports[0]["rate"]
        yield kind or flags.dtype, f"{report['rate']:.0f}", f"{gain:.2f}x", f"{report['peak']:.2f}"


parser = common_flags(__doc__)
parser.add_argument("--model", default=SMOLLM)
parser.add_argument("--quantize", nargs="+", choices=QUANTIZE, default=QUANTIZE)
parser.add_argument("--texts", type=int, default=len(TEXTS), help="only so many, for a quick try")
parser.add_argument("--no-timing", action="store_true", help="leave out the chat job")
flags = parser.parse_args()
print(table(["weights", "perplexity", "mean change in a log-probability"], losses()), end="\n\n")  # for docs/models.md
if not flags.no_timing:
    publish("precision", table(["weights", "chat, tok/s", "gain", "peak (GiB)"], speeds()), flags.device)
