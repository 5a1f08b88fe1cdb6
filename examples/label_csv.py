"""Label each row of a CSV file, with probabilities: python examples/label_csv.py > labelled.csv"""

import csv
import sys
from pathlib import Path

from nanobatch import generate, load

LABELS = ["positive", "negative"]
PROMPT = """Review: It broke on the first day.
Sentiment: negative

Review: Works perfectly, and arrived early.
Sentiment: positive

Review: {text}
Sentiment:"""

model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
with Path(__file__).with_name("reviews.csv").open(encoding="utf-8", newline="") as file:
    rows = list(csv.DictReader(file))

# rank_choices gives the probability of every label. The prompts' common start is computed once.
prompts = [PROMPT.format(**row) for row in rows]
results = generate(model, tokenizer, prompts, chat=False, choices=LABELS, rank_choices=True)

writer = csv.DictWriter(sys.stdout, [*rows[0], "label", *LABELS], lineterminator="\n")
writer.writeheader()
for row, result in zip(rows, results, strict=True):
    probabilities = {label: f"{p:.3f}" for label, p in result.choice_probs.items()}
    writer.writerow(row | {"label": result.text} | probabilities)
