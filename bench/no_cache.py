"""Why batching without a cache can be slower than not batching at all: python bench/no_cache.py

Writes the same greedy tokens in four ways, and counts the tokens that each way pushes through the model.
"""

import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from kvcache import KVCache
from nanobatch import load

PROMPT_LENGTHS = {"eight of 32 tokens": [32] * 8, "seven of 16, one of 144": [16] * 7 + [144]}  # 256 tokens in each
NEW_TOKENS = 6
TEXT = "A batch is as wide as its longest prompt, and every shorter one is padded until it fits. " * 10


@torch.no_grad()
def write(model, prompts, cached):
    """The new tokens of each prompt, and how many tokens were fed, padding included."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])  # (B, T)
    positions = torch.tensor([[-1] * (width - len(prompt)) + list(range(len(prompt))) for prompt in prompts])
    cache, start, fed = KVCache(), 0, 0
    for _ in range(NEW_TOKENS):
        attend = cache.step(positions[:, start:]) if cached else None
        logits = model(ids[:, start:], positions[:, start:], attend, keep=slice(-1, None))  # (B, 1, V)
        fed += ids[:, start:].numel()
        start = ids.shape[1] if cached else 0  # the whole difference: without a cache, begin again from column 0
        ids = torch.cat([ids, logits.argmax(-1)], dim=1)
        positions = torch.cat([positions, positions[:, -1:] + 1], dim=1)
    return ids[:, width:].tolist(), fed


def main():
    model, tokenizer = load("openai-community/gpt2", device="cpu")
    write(model, [tokenizer.encode("Warm up")], cached=True)

    print("| prompts | cache | one at a time | in one batch |\n|---|---|---|---|")
    for name, lengths in PROMPT_LENGTHS.items():
        prompts = [tokenizer.encode(TEXT)[start : start + length] for start, length in enumerate(lengths)]
        answers = []
        for cached in (False, True):
            cells = []
            for batches in ([[prompt] for prompt in prompts], [prompts]):
                began = time.perf_counter()
                runs = [write(model, batch, cached) for batch in batches]
                cells.append(f"{time.perf_counter() - began:.1f} s, {sum(fed for _, fed in runs):,} tokens fed")
                answers.append([row for rows, _ in runs for row in rows])
            print(f"| {name} | {'yes' if cached else 'no'} | {' | '.join(cells)} |")
        assert all(answer == answers[0] for answer in answers), "all four ways must write the same tokens"


if __name__ == "__main__":
    main()
