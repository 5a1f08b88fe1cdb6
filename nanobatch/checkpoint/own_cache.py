"""Any other causal language model of transformers', over the cache that its own `generate` uses.

That cache is made for one fixed batch, and here rows come and go. So each row remembers its place in the cache of the
last batch that it ran in, and a new batch begins by stacking its rows into a new one. Only rows with equally many new
tokens run together, so no padding goes through a recurrent layer. Only the stored keys and values are padded:

                 in the cache    new
        row 0    0 1 2 3 4 5  |   6
        row 1    . . . 0 1 2  |   3
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from nanobatch.checkpoint.bridge import Bridged, for_inference
from nanobatch.model import Config

ALIKE = 512  # tokens. Past this, a row is padded to at most twice its length
FEW = 32  # tokens that are sooner fed one by one than the whole text again


class Chunk(Protocol):
    """The engine's: the tokens that one row feeds in a step."""

    ids: list[int]
    start: int
    n_logits: int
    hooked: Any
    state: dict[str, Any]
    owns_state: bool  # no beam or cached prefix shares it


@dataclass(eq=False)
class Past:
    """A row's tokens so far, and its place in a cache."""

    ids: list[int]
    cache: Any = None
    row: int = 0
    n_rows: int = 1


class OwnCache(Bridged):
    way = "transformers' own cache"

    def __init__(self, live: nn.Module, config: Config, cache_name: str | None) -> None:
        super().__init__(live, config)
        self.cache_name = cache_name  # of the argument. A model that has none reads its whole text at each step
        self.in_batches: WeakSet[Past] = WeakSet()  # those whose cache holds other rows too
        # probe.py finds these out.
        self.pads_below = 0  # rows shorter than this may be padded. Others run only beside rows of their own length
        self.batches = True  # whether several rows may share a cache at all
        self.continues = False  # whether a cache that holds something takes several tokens at once
        self.state_bytes = self.token_bytes = 0

    @property
    def shares_prefixes(self) -> bool:
        """What follows a cached prefix is several tokens on a cache that holds something."""
        return self.cache_name is not None and self.continues

    def forward(self, ids: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """The logits of whole texts: (..., T) -> (..., T, V)."""
        if arguments or options:
            raise ValueError(self.cannot("run in the plain loop, or take positions; use generate"))
        logits: Tensor = self.call(input_ids=torch.atleast_2d(ids), use_cache=False).logits
        return logits.view(*ids.shape, -1)

    def call(self, **inputs: Any) -> Any:
        return for_inference(self.live, None, partial(self.live, return_dict=True, **inputs))

    def cannot(self, what: str) -> str:
        return f"this {self.hf.config.model_type} model runs on {self.way}, so it cannot {what}"

    def run_chunks(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits (kept tokens, V) that the chunks ask for. Their states become those after their tokens."""
        # A row that waits, or a cached prefix, must not keep the cache of its whole batch alive.
        for past in set(self.in_batches) - {chunk.state.get("past") for chunk in chunks}:
            past.cache, past.row, past.n_rows = stacked([past]), 0, 1
            self.in_batches.remove(past)

        groups: dict[object, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            if chunk.hooked:
                chunk.hooked.error = self.cannot("take hooks; register PyTorch's on its modules")
            length = ("about", (chunk.start // ALIKE).bit_length()) if self.may_pad(chunk) else chunk.start
            groups[(length, len(chunk.ids)) if self.batches else id(chunk)].append(chunk)
        kept = {}
        for group in groups.values():
            for chunk, logits in zip(group, self.run_batch(group), strict=True):
                kept[id(chunk)] = logits[len(logits) - chunk.n_logits :]
        return torch.cat([kept[id(chunk)] for chunk in chunks]).to(self.device)

    def uses_cache(self, chunk: Chunk) -> bool:
        return self.cache_name is not None and chunk.start > 0 and (self.continues or len(chunk.ids) <= FEW)

    def may_pad(self, chunk: Chunk) -> bool:
        return self.uses_cache(chunk) and chunk.start + len(chunk.ids) < self.pads_below

    def run_batch(self, chunks: list[Chunk]) -> Tensor:
        """The logits (B, at least n_logits, V) of chunks of one length."""
        pasts = [chunk.state.get("past", Past([])) for chunk in chunks]
        texts = [past.ids + chunk.ids for past, chunk in zip(pasts, chunks, strict=True)]
        cache = pasts[0].cache if self.uses_cache(chunks[0]) else None
        is_same_batch = all(p.cache is cache and (p.row, p.n_rows) == (row, len(pasts)) for row, p in enumerate(pasts))
        if cache is not None and not (is_same_batch and all(chunk.owns_state for chunk in chunks)):
            cache = stacked(pasts)  # a copy, as the forward writes to it
        ids = torch.tensor(texts if cache is None else [chunk.ids for chunk in chunks], device=self.device)  # (B, T)
        width = max(map(len, texts))
        padding = torch.tensor([width - len(text) for text in texts], device=self.device)
        positions = torch.arange(width, device=self.device) - padding[:, None]  # (B, width), negative for padding

        pieces, end = [], width - ids.shape[1]
        for piece in ids.split(width if cache is None or self.continues else 1, dim=1):
            start, end = end, end + piece.shape[1]
            inputs: dict[str, Any] = {self.cache_name: cache} if self.cache_name else {}
            if self.pads_below and self.token_bytes:  # without keys and values, there is nothing to pad
                inputs |= {"position_ids": positions[:, start:end], "attention_mask": (positions[:, :end] >= 0).long()}
            if self.keeps_logits:
                inputs["logits_to_keep"] = max(1, *(chunk.n_logits for chunk in chunks))
            output = self.call(input_ids=piece, use_cache=self.cache_name is not None, **inputs)
            cache = output.get(self.cache_name)
            pieces.append(output.logits)

        for row, (chunk, text) in enumerate(zip(chunks, texts, strict=True)):
            chunk.state["past"] = Past(text, cache, row, len(chunks))
            if len(chunks) > 1:
                self.in_batches.add(chunk.state["past"])
        return torch.cat(pieces, dim=1)


def stacked(pasts: list[Past]) -> Any:
    """A new cache with these rows. Each family nests its tensors in its own way, so this follows whatever it finds."""
    width = max(len(past.ids) for past in pasts)
    caches = {id(past.cache): past.cache for past in sorted(pasts, key=lambda past: -len(past.ids))}
    places = [(list(caches).index(id(past.cache)), past.row) for past in pasts]

    def stack(path: str, parts: list[Any]) -> Any:
        """parts: the same part of each cache, that of the longest row first."""
        first = parts[0]
        if "cumulative_length" in path:
            return first * 0 + width  # a number or a tensor, as it was
        if isinstance(first, Tensor) and first.dim() > 1:
            return stack_rows(path, [parts[cache][row] for cache, row in places], width)
        if isinstance(first, Tensor):
            return first.clone()
        if isinstance(first, list | tuple):
            return type(first)(stack(path, list(items)) for items in zip(*parts, strict=True))
        if isinstance(first, dict):
            new = copy.copy(first)
            new.update({key: stack(f"{path}.{key}", [part[key] for part in parts]) for key in first})
            return new
        if hasattr(first, "__dict__") and not callable(first):
            new = copy.copy(first)
            vars(new).update(stack(path, [vars(part) for part in parts]))
            return new
        return first

    return stack("", list(caches.values()))


def stack_rows(path: str, rows: list[Tensor], width: int) -> Tensor:
    """What grows with the text is (..., tokens, channels). It is padded with zeros, or loses padding, to fit."""
    is_kv = path.endswith((".keys", ".values"))
    if not is_kv and ".compressed_states" not in path:
        return torch.stack(rows)
    length = min(width, max(row.shape[-2] for row in rows))  # a sliding window holds fewer than `width`
    batch = rows[0].new_zeros(len(rows), *rows[0].shape[:-2], length, rows[0].shape[-1])
    for new, row in zip(batch, rows, strict=True):
        n = min(length, row.shape[-2])
        columns = slice(-n, None) if is_kv else slice(n)  # sparse attention keeps its own keys from the left
        new[..., columns, :] = row[..., columns, :]
    return batch


def tensors_in(part: Any) -> Iterator[Tensor]:
    """Of a cache."""
    if isinstance(part, Tensor):
        yield part
    else:
        members = part if isinstance(part, dict) else getattr(part, "__dict__", {})
        for member in part if isinstance(part, list | tuple) else members.values():
            yield from tensors_in(member)
