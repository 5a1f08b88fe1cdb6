"""tok/s against batch size, free and constrained, beside the machine's limit: python bench/batch_size.py"""

import copy
import warnings

import matplotlib.pyplot as plt
from measuring import ROOT, bandwidth, matmul_rate, publish, table, timed
from workloads import SCHEMA, SMOLLM

from generate import generate, load

SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256]
NEW_TOKENS = 32

warnings.filterwarnings("ignore", "some constrained rows")  # a few objects are closed at the limit
model, tokenizer = load(SMOLLM, device="cpu")
endless = copy.copy(tokenizer)
endless.eos_ids = frozenset()  # every free row writes NEW_TOKENS, so that the batch keeps its size
weights = sum(parameter.numel() for parameter in model.parameters())


def rate(size, tokenizer, **options):
    prompts = [{"prompt_ids": [1000 + i, 1001 + i]} for i in range(size)]  # so short that writing is all the work
    seconds, results = timed(lambda: generate(model, tokenizer, prompts, batch_size=size, quiet=True, **options))
    return sum(result.completion_tokens for result in results) / seconds


def rates(size):
    runs = 3 if size <= 64 else 1
    free = max(rate(size, endless, max_new_tokens=NEW_TOKENS) for _ in range(runs))
    return free, max(rate(size, tokenizer, json_schema=SCHEMA, max_new_tokens=96) for _ in range(runs))


rates(2)  # warm up
flops, bytes_a_second = matmul_rate(), bandwidth()
free, constrained = zip(*map(rates, SIZES), strict=True)
flops, bytes_a_second = max(flops, matmul_rate()), max(bytes_a_second, bandwidth())
# A step reads each weight once (2 bytes, as packed), and multiplies and adds it once for each row.
limit = [size / max(2 * weights / bytes_a_second, 2 * weights * size / flops) for size in SIZES]

figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
axes.plot(SIZES, limit, "--", color="grey", label="the machine's limit, for free text")
axes.plot(SIZES, free, "o-", label="free text")
axes.plot(SIZES, constrained, "s-", label="under a JSON schema")
axes.set_xscale("log", base=2)
axes.set_xticks(SIZES, map(str, SIZES))
axes.set(xlabel="rows in the batch", ylabel="tokens a second", ylim=0, title="SmolLM2-135M in float32 on a CPU")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(ROOT / "docs/img/batch_size.png", dpi=110)

rows = [
    ["free, tok/s", *(f"{value:.0f}" for value in free)],
    ["schema, tok/s", *(f"{value:.0f}" for value in constrained)],
    ["free, share of the limit", *(f"{value / most:.0%}" for value, most in zip(free, limit, strict=True))],
]
machine = f"The machine multiplies at {flops / 1e9:.0f} GFLOP/s and reads memory at {bytes_a_second / 1e9:.0f} GB/s."
publish("batch_size", f"{table(['rows', *SIZES], rows)}\n\n{machine}")
