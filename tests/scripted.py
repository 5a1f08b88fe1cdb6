"""Models that say what a test tells them to, and ways to watch a model at work."""

import copy
from contextlib import contextmanager

import pytest
import torch

from nanobatch import generate, generate_batch

both_loops = pytest.mark.parametrize("loop", [generate, generate_batch])


def say(*tokens):
    """A logits processor that favours these tokens in turn, and the last one from then on."""

    def favour(row, logits):
        logits[tokens[min(len(row.tokens) - row.n_prompt, len(tokens) - 1)]] += 1000
        return logits

    return favour


def spell(tokenizer, *pieces):
    return [tokenizer.token_bytes.index(piece.encode() if isinstance(piece, str) else piece) for piece in pieces]


def byte_by_byte(tokenizer, text):
    return spell(tokenizer, *(bytes([byte]) for byte in text.encode()))


def with_token(tokenizer, piece):
    """A copy of the tokenizer with one more token, and that token's id."""
    longer = copy.copy(tokenizer)
    object.__setattr__(longer, "token_bytes", [*tokenizer.token_bytes, piece.encode()])
    return longer, len(tokenizer.token_bytes)


def with_eos(tokenizer, *ids):
    other = copy.copy(tokenizer)
    object.__setattr__(other, "eos_ids", frozenset(ids))
    return other


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [{"prompt_ids": torch.randint(3, 250, (length,), generator=generator).tolist()} for length in lengths]


def tokens(results):
    return [result.token_ids for result in results]


@contextmanager
def watching(model, before_step=lambda sizes: None):
    """Gives a list that grows by each step's number of tokens, padding included. `before_step` may raise or wait."""
    sizes = []

    def note(module, inputs):
        sizes.append(inputs[0].numel())
        before_step(sizes)

    handle = model.embed.register_forward_pre_hook(note)
    try:
        yield sizes
    finally:
        handle.remove()
