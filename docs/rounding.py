"""Measure how far the shape of a batch moves a row's logits, for options.md: python docs/rounding.py"""

import sys
from collections import defaultdict
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from generate import generate, generate_batch, load

TEXT = """The ferry left the harbour at six, before the bakers had opened. Most of the passengers were asleep, but a
girl in a yellow coat stood at the rail and counted the gulls. Her uncle had promised that the island had a library."""
N_PROMPTS, NEW_TOKENS = 16, 8


def logits_of(loop, model, tokenizer, prompts, script=None, **options):
    """Each row's logits in each step, (rows, steps, V). With a script, rows take its tokens, so runs cannot part."""
    seen = defaultdict(list)

    def note(row, logits):
        logits[list(tokenizer.eos_ids)] = logits.min()  # so that every row takes all its steps
        seen[row.index].append(logits.clone())
        if script is not None:
            logits[script[row.index, len(seen[row.index]) - 1]] = torch.inf
        return logits

    loop(model, tokenizer, prompts, max_new_tokens=NEW_TOKENS, logits_processor=note, quiet=True, **options)
    return torch.stack([torch.stack(seen[index]) for index in range(len(prompts))])


print("| model | dtype | batch | largest logit | largest change | another token wins |\n|---|---|---|---|---|---|")
for name in ("openai-community/gpt2", "EleutherAI/pythia-70m"):
    for dtype in ("float32", "bfloat16"):
        model, tokenizer = load(name, "cpu", dtype)
        prompts = [{"prompt_ids": tokenizer.encode(TEXT)[i : 3 * i + 2]} for i in range(N_PROMPTS)]
        alone = logits_of(generate_batch, model, tokenizer, prompts, batch_size=1)
        for batch, loop in [("plain loop", generate_batch), ("engine", generate)]:
            together = logits_of(loop, model, tokenizer, prompts, script=alone.argmax(-1))
            flips = together.argmax(-1) != alone.argmax(-1)
            sizes = f"{alone.abs().max():,.0f} | {(together - alone).abs().max():.2g}"
            print(f"| {name.split('/')[1]} | {dtype} | {batch} | {sizes} | {flips.sum()} of {flips.numel()} |")
