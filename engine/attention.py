"""Attention straight from the pages, for a flat run of N tokens that come from many rows.

A row that feeds a long chunk (a prompt) gathers its pages and calls PyTorch's attention. Rows that feed a token or
a few would spend all their time gathering, so they go together through F.embedding_bag, which sums chosen rows of a
table, each with a weight, and copies nothing:

    a key page is (D, PAGE):    its scores are the sum of its D rows, weighted by the query's channels
    a value page is (PAGE, D):  the output is the sum of its PAGE rows, weighted by the softmax

All indices and masks are the same in every layer, so they are built once a step.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .paged import PAGE, PagedCache, pages_for

if TYPE_CHECKING or __package__ == "engine":
    from model import Attend, Config
    from row import Row
else:
    from ..model import Attend, Config
    from ..row import Row

GATHER_ABOVE = 24  # tokens x pages from which a chunk is worth a call of its own
SHARERS = 4  # tokens that must read the same pages before one matmul beats a bag for each

# (one layer's pages, q (Q, KV, G, D), window) -> (Q, KV, G, D), where G query heads share each KV head
Reader = Callable[[Tensor, Tensor, int | None], Tensor]


@dataclass
class Chunk:
    """The tokens that one row feeds in a step."""

    row: Row
    positions: range
    pages: list[int]  # all that these tokens can see

    @property
    def is_long(self) -> bool:
        return len(self.positions) > 1 and len(self.positions) * len(self.pages) > GATHER_ABOVE


def make_chunk(row: Row, end: int, paged: PagedCache) -> Chunk:
    return Chunk(row, range(row.n_cached, end), paged.tables[row][: pages_for(end)])


def group_chunks(chunks: list[Chunk]) -> list[list[Chunk]]:
    """Long chunks go alone. Short ones go with those of the same prefix and of about the same length."""
    sharers = Counter(chunk.pages[0] for chunk in chunks if not chunk.is_long for _ in chunk.positions)
    groups: dict[object, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        prefix = chunk.pages[0] if len(chunk.pages) > 4 and sharers[chunk.pages[0]] >= SHARERS else None
        groups[chunk.row if chunk.is_long else (prefix, (len(chunk.pages) // 8).bit_length())].append(chunk)
    return list(groups.values())


def paged_attend(groups: list[list[Chunk]], paged: PagedCache, config: Config) -> Attend:
    """The model's `attend` for one step, whose tokens are those of the groups, in order."""
    KV, D = config.n_kv_heads, config.head_dim
    sizes = [sum(len(chunk.positions) for chunk in group) for group in groups]
    tokens = [(chunk.pages[p // PAGE], p % PAGE) for group in groups for chunk in group for p in chunk.positions]

    @cache  # layers may be on different devices
    def prepare(device: torch.device) -> tuple[Tensor, Tensor, list[Reader]]:
        page, slot = torch.tensor(tokens, device=device).T[..., None]  # each (N, 1)
        key_at = page * 2 * KV + torch.arange(KV, device=device)  # (N, KV): which (D, PAGE) sheet
        key_at = (key_at[..., None] * D + torch.arange(D, device=device)) * PAGE + slot[..., None]  # (N, KV, D)
        value_at = ((page * 2 + 1) * KV + torch.arange(KV, device=device)) * PAGE + slot  # (N, KV)
        readers = [(gathering if group[0].is_long else in_place)(group, config, device) for group in groups]
        return key_at.flatten(), value_at.flatten(), readers

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        pages = paged.layers[layer]
        key_at, value_at, readers = prepare(q.device)
        pages.view(-1).scatter_(0, key_at, k.reshape(-1).to(pages.dtype))
        pages.view(-1, D).index_copy_(0, value_at, v.reshape(-1, D).to(pages.dtype))
        parts = q.to(pages.dtype).unflatten(1, (KV, -1)).split(sizes)
        mixed = [read(pages, part, window) for read, part in zip(readers, parts, strict=True)]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).flatten(1, 2)

    return attend


def make_bias(positions: Tensor, n_keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """(Q, n_keys) to add to the scores: 0 where the query may see the key, -inf where not."""
    age = positions[:, None] - torch.arange(n_keys, device=positions.device)
    hidden = (age < 0) | (age >= (window or n_keys))
    return torch.zeros_like(age, dtype=dtype).masked_fill_(hidden, -math.inf)


def gather(pages: Tensor, table: Tensor, D: int) -> tuple[Tensor, Tensor]:
    """Copy the pages of a table into plain keys (KV, D, T) and values (KV, T, D)."""
    keys, values = pages.index_select(0, table).unbind(1)  # each (pages, KV, PAGE * D)
    keys = keys.unflatten(2, (D, PAGE)).permute(1, 2, 0, 3).flatten(2)
    return keys, values.unflatten(2, (PAGE, D)).transpose(0, 1).flatten(1, 2)


def gathering(group: list[Chunk], config: Config, device: torch.device) -> Reader:
    (chunk,) = group
    table, T = torch.tensor(chunk.pages, device=device), chunk.positions.stop
    positions = torch.tensor(chunk.positions, device=device)
    bias = cache(lambda window, dtype: make_bias(positions, T, window, dtype))

    def read(pages: Tensor, q: Tensor, window: int | None) -> Tensor:
        keys, values = gather(pages, table, config.head_dim)
        keys, values = keys[None, :, :, :T].mT.contiguous(), values[None, :, :T]  # (1, KV, T, D)
        heads = q.flatten(1, 2).transpose(0, 1)[None]  # (1, H, Q, D)
        mixed = F.scaled_dot_product_attention(heads, keys, values, bias(window, q.dtype), enable_gqa=True)
        return mixed[0].transpose(0, 1).unflatten(1, q.shape[1:3])

    return read


def in_place(group: list[Chunk], config: Config, device: torch.device) -> Reader:
    KV, G, D = config.n_kv_heads, config.n_heads // config.n_kv_heads, config.head_dim
    tables = [chunk.pages for chunk in group for _ in chunk.positions]  # one for each query
    positions = torch.tensor([p for chunk in group for p in chunk.positions], device=device)
    Q, longest = len(tables), max(map(len, tables))

    # The first S pages are the same for all queries, and get a matmul. The other M are each query's own.
    S = 0
    while Q >= SHARERS and all(len(table) - 1 > S and table[S] == tables[0][S] for table in tables):
        S += 1
    M = longest - S
    shared = torch.tensor(tables[0][:S], dtype=torch.int32, device=device)
    own = torch.tensor(
        [table[S:] + [-1] * (longest - len(table)) for table in tables], dtype=torch.int32, device=device
    )

    def count_to(n: int) -> Tensor:
        return torch.arange(n, dtype=torch.int32, device=device)

    # A bag is one head of one query on one page. Where a short row has no page the bag is empty, and costs nothing.
    own = own[None, :, None, :].expand(KV, Q, G, M)
    exists = (own >= 0).flatten()
    bags = exists.nonzero()[:, 0]
    sheets = (own * 2 * KV + count_to(KV)[:, None, None, None]).flatten()[bags, None]  # (bags, 1)
    key_rows, value_rows = (sheets * D + count_to(D)).flatten(), ((sheets + KV) * PAGE + count_to(PAGE)).flatten()
    bags_before = exists.cumsum(0, dtype=torch.int32) - exists.int()
    key_offsets, value_offsets, query_of_bag = bags_before * D, bags_before[::M] * PAGE, bags // M
    bias = cache(lambda window, dtype: make_bias(positions, longest * PAGE, window, dtype)[:, None])

    def read(pages: Tensor, q: Tensor, window: int | None) -> Tensor:
        q = (q.transpose(0, 1) * D**-0.5).reshape(KV, Q * G, D)
        channels = q.reshape(-1, D).index_select(0, query_of_bag).view(-1)
        scores = F.embedding_bag(key_rows, pages.view(-1, PAGE), key_offsets, mode="sum", per_sample_weights=channels)
        scores = scores.view(KV, Q * G, M * PAGE)
        if S:
            shared_keys, shared_values = gather(pages, shared, D)
            scores = torch.cat([q @ shared_keys, scores], dim=-1)
        probs = scores.view(KV, Q, G, -1).add_(bias(window, q.dtype)).softmax(-1).view(KV, Q * G, -1)
        weights = probs[..., S * PAGE :].reshape(-1, PAGE).index_select(0, bags).view(-1)
        mixed = F.embedding_bag(value_rows, pages.view(-1, D), value_offsets, mode="sum", per_sample_weights=weights)
        if S:
            mixed.view(KV, Q * G, D).baddbmm_(probs[..., : S * PAGE], shared_values)
        return mixed.view(KV, Q, G, D).transpose(0, 1)

    return read
