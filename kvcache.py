"""The KV cache of a left-padded batch, and attention over it.

No token sees a later one, so its keys and values never change: they are computed once, and kept here.
Each step adds a chunk of columns, and a row with fewer new tokens than the others is padded at the left of the chunk.
Here are the positions of three rows after four steps, with "." for padding:

              prefill      decode   decode    decode
    row 0   0 1 2 3 4   |    5    |  . . 6  |   7
    row 1   . . . 0 1   |    2    |  3 4 5  |   6       fed three tokens at once, two of them forced
    row 2   . . 0 1 2   |    .    |  . . .  |   .       finished after its first token

So a column says nothing about where a token stands in its text. Who sees whom is decided by positions alone.

    cache = KVCache()
    logits = model(ids, positions, cache.step(positions))  # again for each step, with the new tokens only
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class KVCache:
    def __init__(self) -> None:
        self.positions: Tensor | None = None  # (B, S): the position of every column so far, -1 for padding
        self.keys: dict[int, Tensor] = {}  # layer -> (B, KV, room, D), of which the first S columns are in use
        self.values: dict[int, Tensor] = {}
        self.states: dict[int, Any] = {}  # row -> what recurrent layers keep in place of keys, if the model has any

    def step(self, positions: Tensor) -> Self:
        """Add columns for new tokens at `positions` (B, T). The cache is then the `attend` for the model's run."""
        self.new = positions
        self.positions = positions if self.positions is None else torch.cat([self.positions, positions], dim=1)
        self.masks: dict[int | None, Tensor] = {}  # layers with the same window share one
        return self

    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, window: int | None) -> Tensor:
        """q (B, T, H, D) -> (B, T, H, D). Without k and v, it reads those that `layer` has stored."""
        assert self.positions is not None
        S, T = self.positions.shape[1], self.new.shape[1]
        if k is not None and v is not None:
            append(self.keys, layer, S - T, k.transpose(1, 2))  # (B, T, KV, D) -> (B, KV, T, D)
            append(self.values, layer, S - T, v.transpose(1, 2))
        if window not in self.masks:
            self.masks[window] = visible(self.new, self.positions, window)
        k, v, mask = self.keys[layer][:, :, :S], self.values[layer][:, :, :S], self.masks[window].to(q.device)
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, enable_gqa=True)  # (B, H, T, D)
        return mixed.transpose(1, 2)


def visible(new: Tensor, stored: Tensor, window: int | None) -> Tensor:
    """Which stored columns (B, S) each new token (B, T) may see: (B, 1, T, S), the same for every head."""
    query, key = new[:, None, :, None], stored[:, None, None, :]
    mask = (key >= 0) & (key <= query)
    if window is not None:
        mask &= key > query - window
    return mask | (query < 0)  # a softmax over nothing is NaN, so padding looks at everything; nobody reads its result


def append(buffers: dict[int, Tensor], layer: int, start: int, new: Tensor) -> None:
    """Write `new` (B, KV, T, D) into the layer's buffer from column `start`."""
    B, KV, T, D = new.shape
    end = start + T
    if layer not in buffers or end > buffers[layer].shape[2]:
        # Growing by half at a time copies each column a few times in all, rather than once in every step.
        larger = new.new_empty(B, KV, end + end // 2, D)
        if layer in buffers:
            larger[:, :, :start] = buffers[layer][:, :, :start]
        buffers[layer] = larger
    buffers[layer][:, :, start:end] = new
