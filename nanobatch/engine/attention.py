"""Attention over the pages in PyTorch alone: for a GPU, or a CPU without the compiled kernels.

Here a page is (2, size, KV, D): keys, then values. KV and D may differ from layer to layer. A step's tokens are one
flat run of N, from many rows. Indices and masks are built once a step, into a function that every layer reads by.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from nanobatch.checkpoint.files import gist
from nanobatch.engine.paged import Chunk
from nanobatch.kernels.memory import is_out_of_memory, to_device
from nanobatch.model import Attend
from nanobatch.warn import warn

FLASH_PAGE = 256  # the least that FlashAttention 2 takes
MOST_GATHERED = 2**15  # keys in one call, which bounds the memory that their copies take

Reader = Callable[[Tensor, Tensor, int | None], Tensor]  # (one layer's pages, q (N, H, D), window) -> (N, H, D)


def paged_attend(chunks: list[Chunk], layers: list[Tensor], size: int) -> Attend:
    """The model's `attend` for one step. With no k and v, it reads what that layer has already written."""
    slots = [chunk.pages[p // size] * 2 * size + p % size for chunk in chunks for p in chunk.positions]

    @cache  # layers may be on different devices
    def prepare(device: torch.device) -> tuple[Tensor, Reader]:
        return to_device(slots, device), (in_place if size == FLASH_PAGE else gathering)(chunks, size, device)

    def attend(layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, window: int | None) -> Tensor:
        pages = layers[layer].view(len(layers[layer]), 2, size, -1, q.shape[-1])
        key_slots, read = prepare(pages.device)
        if k is not None and v is not None:
            pages.flatten(0, 2).index_copy_(0, key_slots, k.to(pages))
            pages.flatten(0, 2)[size:].index_copy_(0, key_slots, v.to(pages))
        return read(pages, q.to(pages), window).to(q)

    return attend


def padded_tables(chunks: list[Chunk]) -> list[list[int]]:
    longest = max(len(chunk.pages) for chunk in chunks)
    return [chunk.pages + [0] * (longest - len(chunk.pages)) for chunk in chunks]


def in_place(chunks: list[Chunk], size: int, device: torch.device) -> Reader:
    """One call of FlashAttention, which follows the page tables itself."""
    from torch.nn.attention.varlen import varlen_attn

    n_new, n_keys = [len(chunk.ids) for chunk in chunks], [chunk.positions.stop for chunk in chunks]
    lists = [0, *accumulate(n_new)], [0, *accumulate(n_keys)], n_keys, padded_tables(chunks)
    query_starts, key_starts, used, tables = (to_device(values, device, torch.int32) for values in lists)
    # A lone query has no later key to hide. Only with no limit on either side are a KV head's queries run together.
    unlimited = (-1, -1) if max(n_new) == 1 else (-1, 0)

    def read(pages: Tensor, q: Tensor, window: int | None) -> Tensor:
        mixed = varlen_attn(
            q.contiguous(), pages[:, 0], pages[:, 1], query_starts, key_starts, max(n_new), max(n_keys),
            window_size=(window - 1, 0) if window else unlimited, enable_gqa=True, seqused_k=used, block_table=tables,
            num_splits=1,  # with the keys split, torch 2.13 writes every row's result over row 0's (pytorch#194167)
        )  # fmt: skip
        assert isinstance(mixed, Tensor)
        return mixed

    return read


def gathering(chunks: list[Chunk], size: int, device: torch.device) -> Reader:
    """Copy the rows' keys and values into a padded batch. Rows of very unlike lengths go in different batches."""
    alike = defaultdict(list)
    for chunk, end in zip(chunks, accumulate(len(chunk.ids) for chunk in chunks), strict=True):
        alike[len(chunk.ids) > 1, len(chunk.ids) > 16, power_of_2(chunk.positions.stop, 256)].append((chunk, end))
    batches = []
    for (_, _, most_keys), group in alike.items():
        step = max(1, MOST_GATHERED // most_keys)
        batches += [padded_batch(group[i : i + step], size, device) for i in range(0, len(group), step)]

    @cache
    def masks(window: int | None, G: int, dtype: torch.dtype) -> list[Tensor]:
        return [additive_mask(age, window, G, dtype) for _, _, age, _, _ in batches]

    def read(pages: Tensor, q: Tensor, window: int | None) -> Tensor:
        (KV, D), mixed = pages.shape[-2:], q.new_empty(q.shape)
        G = q.shape[1] // KV
        for (queries, slots, _, real, tokens), mask in zip(batches, masks(window, G, q.dtype), strict=True):
            k, v = (
                pages.flatten(0, 2)[offset:].index_select(0, slots.flatten()).view(*slots.shape, KV, D).transpose(1, 2)
                for offset in (0, size)
            )  # each (B, KV, S, D)
            # The G heads that share a KV head go in as further queries, so that their keys are not repeated.
            padded = q[queries].unflatten(2, (KV, G)).transpose(1, 2)  # (B, KV, T, G, D)
            found = F.scaled_dot_product_attention(padded.flatten(2, 3), k, v, mask)  # with scores in float32
            found = found.reshape(padded.shape).transpose(1, 2).reshape(-1, *q.shape[1:])  # (B T, H, D)
            mixed.index_copy_(0, tokens, found.index_select(0, real).to(q.dtype))
        return mixed

    return read


def additive_mask(age: Tensor, window: int | None, G: int, dtype: torch.dtype) -> Tensor:
    """age (B, T, S) -> (B, 1, T G, S). PyTorch would make this from a mask of booleans anew in every call."""
    hidden = (age < 0) | (age >= window) if window else age < 0
    return torch.zeros_like(age, dtype=dtype).masked_fill_(hidden, -torch.inf).repeat_interleave(G, dim=1)[:, None]


def power_of_2(n: int, least: int = 1) -> int:
    return max(1 << (n - 1).bit_length(), least)


def batch_shape(chunks: list[Chunk], device: torch.device) -> tuple[int, int, int]:
    """Rows B, queries T and keys S. A GPU gets few shapes: for each, cuDNN builds a plan and MPS keeps buffers."""
    B, T, S = len(chunks), max(len(chunk.ids) for chunk in chunks), max(chunk.positions.stop for chunk in chunks)
    if device.type == "cpu":
        return B, T, S
    return power_of_2(B), power_of_2(T, 16 if T > 1 else 1), power_of_2(S, 128)


def padded_batch(group: list[tuple[Chunk, int]], size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Indices for chunks, each given with its end in the flat run, padded to B rows of T queries and S keys.

    Padding repeats the last row, and a row's last query and last key. What lies past that key may be NaN.
    """
    B, T, S = batch_shape([chunk for chunk, _ in group], device)
    real = [b * T + t for b, (chunk, _) in enumerate(group) for t in range(len(chunk.ids))]
    tokens = [token for chunk, end in group for token in range(end - len(chunk.ids), end)]
    group = group + group[-1:] * (B - len(group))
    columns = to_device([(end - len(chunk.ids), chunk.start, len(chunk.ids)) for chunk, end in group], device)
    first_token, start, n_new = columns.T[..., None]  # each (B, 1)
    new = torch.arange(T, device=device).minimum(n_new - 1)  # (B, T)
    key = torch.arange(S, device=device)  # (S,)
    written = key.minimum(start + n_new - 1)  # (B, S)
    tables = to_device(padded_tables([chunk for chunk, _ in group]), device)  # (B, pages)
    slots = tables.gather(1, written // size) * 2 * size + written % size  # (B, S)
    age = (start + new).int()[..., None] - key.int()  # (B, T, S)
    return first_token + new, slots, age, to_device(real, device), to_device(tokens, device)


@cache
def has_flash(device: torch.device, dtype: torch.dtype, H: int, KV: int, D: int) -> bool:
    """Whether FlashAttention runs here for such heads, and gives what the plain way gives."""
    try:
        if flash_agrees(device, dtype, H, KV, D):
            return True
        cause = "it gives other results than the plain way"
    except (ImportError, RuntimeError, TypeError, ValueError) as error:  # an older PyTorch, or an older GPU
        if is_out_of_memory(error):
            raise
        cause = gist(error)
    warn(f"attention runs without FlashAttention, which is slower ({cause}); it needs torch 2.13 and an Ampere GPU")
    return False


def flash_agrees(device: torch.device, dtype: torch.dtype, H: int, KV: int, D: int) -> bool:
    """A long row beside a short one, as a kernel may treat many keys in another way than few."""
    generator = torch.Generator().manual_seed(0)
    pages = torch.randn(9, 2, FLASH_PAGE, KV, D, generator=generator, device="cpu").to(device, dtype)
    pages[0, :, 9:] = pages[1, :, 4:] = torch.nan  # unwritten
    for n_new in 5, 1:  # a step with a prompt, and pure decoding
        long = Chunk([0] * n_new, 7 * FLASH_PAGE + 4 - n_new, [8, 7, 6, 5, 4, 3, 2, 1], 0)
        flash, plain = (reader([long, Chunk([0], 8, [0], 0)], FLASH_PAGE, device) for reader in (in_place, gathering))
        q = torch.randn(n_new + 1, H, D, generator=generator, device="cpu").to(device, dtype)
        if not all(torch.allclose(flash(pages, q, w), plain(pages, q, w), atol=0.02, rtol=0.02) for w in (None, 3)):
            return False
    return True
