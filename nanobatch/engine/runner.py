"""One forward pass over a step's chunks, by the fastest way that gives what the model's own Python gives.

where              blocks and head                                          attention
CPU                kernels.c; PyTorch for those that compiled.py leaves     kernels.c
CPU, other blocks  their own Python, with kernels.c for each part           kernels.c
CPU, bridged       its own modules, with kernels.c for each linear layer    kernels.c
GPU, no compiler   PyTorch                                                  attention.py
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from nanobatch.checkpoint.bridge import Bridged, with_forwards
from nanobatch.decode.callbacks import run_hook
from nanobatch.engine.attention import FLASH_PAGE, has_flash, paged_attend
from nanobatch.engine.changes import fingerprint, hooks_ever, is_hooked, read_tensors, version
from nanobatch.engine.compiled import (
    MADE,
    compile_block,
    compile_linear,
    compile_norm,
    linear_in_c,
    made_of,
    with_parts_in_c,
    with_rope,
)
from nanobatch.engine.edits import network_edits
from nanobatch.engine.paged import Chunk, Layout, step_for
from nanobatch.kernels import bindings as kernels
from nanobatch.kernels import blocks as in_c
from nanobatch.kernels.bindings import PAGE
from nanobatch.kernels.build import library
from nanobatch.kernels.memory import free_memory, to_device, uninitialised
from nanobatch.kernels.packed import PackedEmbedding
from nanobatch.kernels.quantize import QuantizedLinear
from nanobatch.model import Transformer
from nanobatch.models.variants import CachedTransformer
from nanobatch.warn import warn

ROPE_PIECE = 256  # positions. Tables are always computed in these pieces, so that their rounding is always the same
WIDEST_HEAD = 1024  # channels; kernels.c keeps a tile's heads on the stack

AfterBlock = Callable[[int, Tensor], Tensor]  # (layer, x) -> x


@dataclass
class FlatRun:
    """The model's `attend` for one step. Recurrent layers find their rows and states in its chunks."""

    chunks: list[Chunk]
    attend: Callable[..., Tensor]

    def __call__(self, layer: int, q: Tensor, k: Any, v: Any, window: int | None, *more: Any, **named: Any) -> Tensor:
        if more or named:
            raise ValueError(
                "the model gives attend an argument that the engine's own attention lacks; "
                "--plain (generate_batch) and --reference run kvcache.py's"
            )
        return self.attend(layer, q, k, v, window)


class Runner:
    """Runs the model as it was when this was made."""

    def __init__(self, model: Transformer) -> None:
        self.model, config = model, model.config
        known: dict[int, Hashable] = {}
        self.modules, self.tensors = list(model.modules()), [*model.parameters(), *model.buffers()]
        self.state, self.versions, self.hooks_ever = self.read_state(known), self.read_versions(), hooks_ever()
        # What a hook does may change from call to call, unseen. One before the embedding has only ids to look at.
        hooked = [module for module in self.modules if is_hooked(module)]
        embeddings = nn.Embedding, PackedEmbedding
        self.is_opaque = any(module._forward_hooks or not isinstance(module, embeddings) for module in hooked)
        on_cpu = all(parameter.is_cpu for parameter in model.parameters())
        self.kv_shapes = kv_shapes(model)
        self.has_kernels = on_cpu and all(D <= WIDEST_HEAD for _, D in self.kv_shapes) and library() is not None
        self.dtype = next(model.parameters()).dtype
        self.layout = self.choose_layout()

        self.blocks: list[in_c.Block | None] = []  # None for each that runs in Python; empty if the model does
        self.in_python: nn.Module = model  # what runs if there are no such blocks
        self.head: tuple[kernels.Norm, kernels.Linear] | None = None
        self.linears: dict[nn.Module, Callable[[Tensor], Tensor]] = {}  # a bridged model's, and what runs for each
        if isinstance(model, Transformer):
            edited = network_edits()
            self.is_opaque |= bool(edited)
            if self.has_kernels and edited:
                warn(f"the network has been edited ({', '.join(edited):.200}), so it runs in PyTorch, which is slower")
            elif self.has_kernels and not is_hooked(model):
                self.compile(known)
        elif isinstance(model, Bridged) and self.has_kernels and not self.is_opaque:  # a hook might change weights
            self.compile_linears(known)
        self.stages: list[tuple[int, in_c.Stretch | None]] = []  # last layer, and None if it runs in Python
        self.hooked_layers: set[int] = set()  # that the stages were planned for
        self.n_positions = 0  # in the compiled blocks' RoPE tables
        self.logits = uninitialised((0, config.vocab_size), torch.float32)
        # Memory is slow beside the kernels, so a step of a few tokens takes no longer than a step of one.
        # Not so with experts, of which each token reads its own.
        is_dense = all(block and not block.experts.count for block in self.blocks)
        self.spare_tokens = 6 if self.head and is_dense and not hooked else 0

    def read_state(self, known: dict[int, Hashable]) -> object:
        """All that the model computes with. Unless `load` has frozen it, this takes a pass over its weights."""
        is_frozen = getattr(self.model, "is_frozen", False) and not any(tensor.requires_grad for tensor in self.tensors)
        known |= read_tensors(self.tensors, is_frozen)
        return fingerprint(self.model, known), network_edits(), is_hooked(self.model)

    def read_versions(self) -> object:
        """Cheap staleness check: tensor versions and hooks."""
        return list(map(version, self.tensors)), list(map(is_hooked, self.modules))

    def is_current(self, was_idle: bool, has_new_tasks: bool) -> bool:
        """An idle engine reads the weights. A busy one does only if the cheap check finds a change."""
        hooks_before, self.hooks_ever = self.hooks_ever, hooks_ever()
        may_differ = has_new_tasks or hooks_before != self.hooks_ever
        if was_idle or (may_differ and self.read_versions() != self.versions):
            self.versions = self.read_versions()
            return self.read_state({}) == self.state
        return True

    def choose_layout(self) -> Layout:
        model, config = self.model, self.model.config
        heads = {(config.n_heads, KV, D) for KV, D in self.kv_shapes if KV}
        blocks = getattr(model, "blocks", [])
        devices = [next(block.parameters(), next(model.parameters())).device for block in blocks]
        devices += [model.device] * (config.n_layers - len(devices))
        dtype, size = self.dtype, PAGE
        if self.has_kernels:
            dtype = self.cache_dtype()
        elif dtype.itemsize == 2 and heads and all(device.type == "cuda" for device in devices):
            size = FLASH_PAGE if all(has_flash(d, dtype, *shape) for d in set(devices) for shape in heads) else PAGE
        widths = tuple(KV * in_c.head_width(dtype, D) for KV, D in self.kv_shapes)
        state_bytes = max(getattr(model, "state_bytes", 0), hasattr(model, "run_chunks"))
        token_bytes, shares = getattr(model, "token_bytes", 0), getattr(model, "shares_prefixes", True)
        return Layout(tuple(devices), dtype, widths, size, state_bytes, token_bytes, shares)

    def cache_dtype(self) -> torch.dtype:
        """Beside quantised weights, float32 keys and values are a waste of memory and of the time to read them."""
        bits = min((module.bits for module in self.modules if isinstance(module, QuantizedLinear)), default=32)
        # A bias can give all scores so large a common part that 16 bits lose the rest.
        has_bias = self.model.config.qkv_bias or any(isinstance(module, nn.LayerNorm) for module in self.modules)
        if self.dtype == torch.float16 or (bits < 16 and not has_bias):
            return torch.float16
        # Keys in float16 would add as much error as all of int16's linear layers.
        is_int16 = bits == 16 and not has_bias and all(D % 8 == 0 for _, D in self.kv_shapes)
        return torch.int16 if is_int16 else torch.float32

    def compile(self, known: dict[int, Hashable]) -> None:
        model, C = self.model, self.model.config.width
        if isinstance(model, CachedTransformer) and has_room([model]):
            self.in_python = made_of(model, known[id(model)], partial(with_parts_in_c, model, C)) or model
        if type(model) is not Transformer or not has_room([*model.blocks, model.head]):
            return
        for block in model.blocks:
            stamp = known[id(block)], model.config
            self.blocks.append(made_of(block, stamp, partial(compile_block, block, model.config, self.dtype)))
        outputs = getattr(model.head, "out_features", 0)
        head = made_of(model.head, known[id(model.head)], partial(compile_linear, model.head, C, outputs))
        norm = made_of(model.norm, known[id(model.norm)], partial(compile_norm, model.norm, C))
        self.head = (norm, head) if norm and head else None

    def compile_linears(self, known: dict[int, Hashable]) -> None:
        linears = [module for module in self.modules if type(module) is nn.Linear]
        for linear in linears if has_room(linears) else []:
            make = partial(compile_linear, linear, linear.in_features, linear.out_features)
            if packed := made_of(linear, known[id(linear)], make):
                self.linears[linear] = partial(linear_in_c, packed)

    def __call__(self, chunks: list[Chunk], layers: list[Tensor]) -> Tensor:
        """The logits (kept tokens, V) that the chunks ask for, which the caller may change. layers: the pages."""
        model, config = self.model, self.model.config
        if run_chunks := getattr(model, "run_chunks", None):
            logits: Tensor = with_forwards(self.linears, partial(run_chunks, chunks))
            return logits.clone()
        ids, positions, keep = flat_run(chunks, model.device)
        hooked_layers = {layer for chunk in chunks if chunk.hooked for layer in chunk.hooked.request.hooks or ()}
        after_block = partial(run_hooks, chunks, hooked_layers, self.dtype)
        step = step_for(chunks, layers, config.n_heads, config.head_dim) if self.has_kernels else None
        attention = partial(in_c.run_attention, step) if step else paged_attend(chunks, layers, self.layout.size)
        attend = FlatRun(chunks, attention)
        if step and self.blocks:
            self.plan_stages(step.longest, hooked_layers)
            logits = self.forward(ids, positions, keep, step, attend, after_block)
        else:
            hooks = {"after_block": after_block} if hooked_layers else {}
            call = partial(self.in_python, ids, positions=positions, attend=attend, keep=keep, **hooks)
            logits = with_forwards(self.linears, call)
        return logits.clone() if self.is_opaque and not self.head else logits  # a hook may have kept them

    def forward(
        self, ids: Tensor, positions: Tensor, keep: Tensor, step: in_c.Step, attend: FlatRun, after_block: AfterBlock
    ) -> Tensor:
        """Transformer.forward, with each stretch of compiled blocks as one call."""
        model, last = self.model, len(self.blocks) - 1
        x = model.embedded(ids, positions)  # (N, C)
        dtype = x.dtype
        ropes = [] if all(self.blocks) else model.ropes(positions, dtype)
        c_selects = self.blocks[last] is not None and last not in self.hooked_layers  # the tokens that get logits
        for layer, stretch in self.stages:
            if stretch is None:
                x = model.blocks[layer](x.to(dtype), ropes[layer], attend)
            else:
                x = stretch.run(x, step, end_the_model=c_selects and layer == last)
            x = after_block(layer, x)
        if not c_selects:
            x = x[keep]
        if self.head is None:
            logits: Tensor = model.head(model.norm(x.to(dtype)))
            return logits
        norm, head = self.head
        if len(x) > len(self.logits) or head.outputs != self.logits.shape[1]:
            self.logits = uninitialised((2 * len(x), head.outputs), torch.float32)
        return kernels.run_linear(head, x, norm, out=self.logits[: len(x)])

    def plan_stages(self, n_positions: int, hooked_layers: set[int]) -> None:
        """Join compiled blocks into stretches. One ends at a block that runs in Python, or where a row has a hook."""
        if n_positions > self.n_positions:
            self.extend_ropes(n_positions)
        elif self.stages and hooked_layers == self.hooked_layers:
            return
        stages: list[tuple[int, in_c.Stretch | None]] = []
        stretch: list[in_c.Block] = []
        for layer, (block, following) in enumerate(pairwise([*self.blocks, None])):
            if block is None:
                stages.append((layer, None))
                continue
            stretch.append(block)
            if following is None or layer in hooked_layers:
                stages.append((layer, in_c.Stretch(stretch)))
                stretch = []
        self.stages, self.hooked_layers = stages, hooked_layers

    def extend_ropes(self, n_positions: int) -> None:
        """Give the compiled blocks RoPE tables of at least this length."""
        n_positions = max(1 << (n_positions - 1).bit_length(), ROPE_PIECE)
        ranges = torch.arange(n_positions, device="cpu").split(ROPE_PIECE)
        pieces = [self.model.ropes(positions, torch.float32) for positions in ranges]
        tables, blocks = {}, []
        for block, own in zip(self.blocks, zip(*pieces, strict=True), strict=True):
            if own[0] is not None and id(own[0]) not in tables:  # layers that turn alike share their tables
                tables[id(own[0])] = torch.cat([cos for cos, _ in own]), torch.cat([sin for _, sin in own])
            blocks.append(block and with_rope(block, tables.get(id(own[0])), n_positions, self.model.config.head_dim))
        self.blocks, self.stages, self.n_positions = blocks, [], n_positions


def kv_shapes(model: Transformer) -> list[tuple[int, int]]:
    """For each layer, the KV heads that it has in the pages, and their channels."""
    config = model.config
    if isinstance(model, CachedTransformer):
        return model.kv_shapes()
    return [(0, 0) if hasattr(model, "run_chunks") else (config.n_kv_heads, config.head_dim)] * config.n_layers


def run_hooks(chunks: list[Chunk], hooked_layers: set[int], dtype: torch.dtype, layer: int, x: Tensor) -> Tensor:
    """Give each row's hook its own part of a block's output x (N, C), in the model's dtype."""
    if layer not in hooked_layers:
        return x
    hidden = x.to(dtype, copy=True)  # a module's hook may have kept x
    for chunk, end in zip(chunks, accumulate(len(chunk.ids) for chunk in chunks), strict=True):
        if chunk.hooked:
            run_hook(chunk.hooked, layer, chunk.positions, hidden[end - len(chunk.ids) : end])
    # The kernels compute in float32 for a 16-bit model too. What no hook has changed keeps those bits.
    return hidden if x.dtype == dtype else torch.where(hidden == x.to(dtype), x, hidden)


def has_room(parts: Sequence[nn.Module]) -> bool:
    """For a second copy of their weights."""
    size = sum(parameter.nbytes for part in parts if part not in MADE for parameter in part.parameters())
    if size > free_memory(torch.device("cpu")):
        warn("too little memory to pack the weights, so they run in PyTorch, which is slower; try quantize")
        return False
    return True


def flat_run(chunks: list[Chunk], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The chunks end to end, without padding: ids (N,), positions (N,), and which of the N get logits."""
    ids: list[int] = []
    positions: list[int] = []
    keep: list[int] = []
    for chunk in chunks:
        ids += chunk.ids
        positions += chunk.positions
        keep += range(len(ids) - chunk.n_logits, len(ids))
    return to_device(ids, device), to_device(positions, device), to_device(keep, device)
