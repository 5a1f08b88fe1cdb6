"""Measure how far the shape of a batch moves a row's logits, for options.md: python docs/rounding.py"""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nanobatch import generate, generate_batch, load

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


print("| model | dtype | compared | largest logit | largest change | another token wins |\n|---|---|---|---|---|---|")
for name in ("openai-community/gpt2", "EleutherAI/pythia-70m"):
    for dtype in ("float32", "bfloat16"):
        model, tokenizer = load(name, "cpu", dtype)
        prompts = [{"prompt_ids": tokenizer.encode(TEXT)[i : 3 * i + 2]} for i in range(N_PROMPTS)]
        plain = logits_of(generate_batch, model, tokenizer, prompts, batch_size=1)
        follow = partial(logits_of, model=model, tokenizer=tokenizer, prompts=prompts, script=plain.argmax(-1))
        engine = follow(generate, batch_size=1)
        for compared, one, other in [
            ("engine, alone and in a batch", engine, follow(generate)),
            ("plain loop, alone and in a batch", plain, follow(generate_batch)),
            ("plain loop and engine", plain, engine),
        ]:
            flips = one.argmax(-1) != other.argmax(-1)
            sizes = f"{one.abs().max():,.0f} | {(one - other).abs().max():.2g}"
            print(f"| {name.split('/')[1]} | {dtype} | {compared} | {sizes} | {flips.sum()} of {flips.numel()} |")
