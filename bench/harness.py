"""NanobatchLM against the harness's transformers back end, on the same requests, both in float32.

python bench/harness.py [questions]      with a number, it tries that many and records nothing
"""

import logging
import sys
from functools import partial

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from measuring import hardware, publish, table, timed
from transformers import PreTrainedTokenizerFast
from workloads import GSM8K, QUESTIONS, SMOLLM

from nanobatch.serve.harness import NanobatchLM

logging.disable(logging.WARNING)
count = int(sys.argv[1]) if sys.argv[1:] else 32
TOPICS = ["money and prices", "time and speed", "food and cooking", "something else"]
SHOTS = "".join(
    f"Question: {turn['content']}\n" if turn["role"] == "user" else f"Answer: {turn['content']}\n\n"
    for turn in GSM8K["shots"]
)
MENU = "".join(f"{letter}. {topic}\n" for letter, topic in zip("ABCD", TOPICS, strict=True))
UNTIL = {"until": ["Question:"], "max_gen_toks": 64}
asked = [f"Question: {question}\n" for question in QUESTIONS[:count]]

CASES = {  # name -> the kind of request, the requests, and the batch sizes of which transformers gets its best
    f"{count} questions, four phrases to choose from": (
        "loglikelihood",
        [(f"{question}This is about", f" {topic}") for question in asked for topic in TOPICS],
        (8, 32),
    ),
    f"{count} questions behind the same worked examples, four letters to choose from": (
        "loglikelihood",
        [(f"{SHOTS}{question}{MENU}Topic:", f" {letter}") for question in asked for letter in "ABCD"],
        (1, 4),
    ),
    f"perplexity of {count} texts of four questions each": (
        "loglikelihood_rolling",
        [("\n\n".join(QUESTIONS[4 * i : 4 * i + 4]),) for i in range(count)],
        (1, 8),
    ),
    f"{count} answers of up to 64 tokens": (
        "generate_until",
        [(f"{question}Answer:", UNTIL) for question in asked],
        (16, 32),
    ),
}


def agreement(ours, theirs):
    pairs = list(zip(ours, theirs, strict=True))
    if isinstance(ours[0], str):
        return f"{sum(a == b for a, b in pairs)} of {len(pairs)} texts equal"
    gaps = [abs(a[0] - b[0]) if isinstance(a, tuple) else abs(a - b) for a, b in pairs]
    return f"log-likelihoods within {max(gaps):.0e}"


ours = NanobatchLM(SMOLLM, device="cpu", dtype="float32")
# AutoTokenizer departs from this model's tokenizer.json on spaces before a digit, so hf would score other tokens.
theirs = HFLM(SMOLLM, tokenizer=PreTrainedTokenizerFast.from_pretrained(SMOLLM), device="cpu", dtype="float32")
for lm in (ours, theirs):
    lm.generate_until([Instance("generate_until", {}, ("Warm up", {"max_gen_toks": 2}), 0)], disable_tqdm=True)

rows = []
for name, (kind, arguments, batch_sizes) in CASES.items():
    requests = [Instance(kind, {}, args, index) for index, args in enumerate(arguments)]
    seconds, answers = timed(partial(getattr(ours, kind), requests, disable_tqdm=True))
    runs = []
    for batch_size in batch_sizes:
        theirs.batch_size_per_gpu = batch_size
        runs.append((*timed(partial(getattr(theirs, kind), requests, disable_tqdm=True)), batch_size))
    best, expected, batch_size = min(runs)
    hf = f"{best:.1f} s (batch {batch_size})"
    rows.append((name, f"{seconds:.1f} s", hf, f"{best / seconds:.1f}×", agreement(answers, expected)))

text = f"{hardware()}\n\n" + table(["requests", "nanobatch", "hf", "speed", "agreement"], rows)
print(text) if sys.argv[1:] else publish("harness", text)
