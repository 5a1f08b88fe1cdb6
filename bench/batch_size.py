"""tok/s against batch size, beside the machine's limit: python bench/batch_size.py [--device cuda]"""

import sys
import warnings

import matplotlib.pyplot as plt
import torch
from measuring import ROOT, bandwidth, common_flags, matmul_rate, publish, table, timed
from workloads import SMOLLM, SMOLLM_360M

from nanobatch import generate, load

SIZES = [1, 2, 4, 8, 16, 32, 64, 128]
NEW_TOKENS = 32

flags = common_flags(__doc__).parse_args()
device, dtype = flags.device, getattr(torch, flags.dtype)
warnings.simplefilter("ignore")


def rate(model, tokenizer, size):
    prompts = [{"prompt_ids": [1000 + i]} for i in range(size)]  # so short that decoding is all the work
    options = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "batch_size": size, "quiet": True}
    # A hook turns speculation off, which would beat the limit on text that repeats itself.
    with model.embed.register_forward_pre_hook(lambda *_: None):
        runs = [timed(lambda: generate(model, tokenizer, prompts, **options))[0] for _ in range(3 if size < 32 else 1)]
    return size * NEW_TOKENS / min(runs)


rates, weights, limits = {}, {}, [(matmul_rate(device, dtype), bandwidth(device))]
for name in SMOLLM, SMOLLM_360M:
    model, tokenizer = load(name, device, dtype)
    label = name.split("-")[1]
    rates[label] = [rate(model, tokenizer, size) for size in SIZES]
    weights[label] = sum(parameter.numel() for parameter in model.parameters())
    limits.append((matmul_rate(device, dtype), bandwidth(device)))
flops, bytes_a_second = map(max, zip(*limits, strict=True))
weight_bytes = 2 if device == "cpu" else dtype.itemsize  # as packed

rows, (figure, axes) = [], plt.subplots(figsize=(7, 3.8), layout="constrained")
for label, count in weights.items():
    # A step reads each weight once, and multiplies and adds it once for each row.
    limit = [size / max(weight_bytes * count / bytes_a_second, 2 * count * size / flops) for size in SIZES]
    [line] = axes.plot(SIZES, rates[label], "o-", label=f"SmolLM2-{label}")
    axes.plot(SIZES, limit, "--", color=line.get_color(), alpha=0.5, label="the machine's limit for it")
    rows.append([f"{label}, tok/s", *(f"{value:.0f}" for value in rates[label])])
    rows.append(["share of the limit", *(f"{a / b:.0%}" for a, b in zip(rates[label], limit, strict=True))])
axes.set_xscale("log", base=2)
axes.set_xticks(SIZES, map(str, SIZES))
axes.set(xlabel="rows in the batch", ylabel="tokens a second", ylim=0, title="Decoding in float32 on two CPU cores")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
if not sys.argv[1:]:
    figure.savefig(ROOT / "docs/img/batch_size.png", dpi=110)

machine = f"The machine multiplies at {flops / 1e9:.0f} GFLOP/s and reads memory at {bytes_a_second / 1e9:.0f} GB/s."
publish("batch_size", f"{table(['rows', *SIZES], rows)}\n\n{machine}")
