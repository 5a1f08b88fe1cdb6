"""The engine's KV cache: keys and values in pages, and for each row a table of its pages.

    pages    0 [a shared prefix] 1 [rest of A...    ] 2 [idle: an old row's] 3 [rest of B.......]
    tables   A: 0 1      B: 0 3

Rows of any length fit side by side, and rows that begin alike point at the same pages. A shared page is never written
to: the row that needs to gets a copy first. A page that no row holds any more is idle. It keeps its contents, for later
prompts that begin alike (prefix caching), until it is the least recently used and another row needs the room.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nanobatch.decode.row import Row
from nanobatch.engine.prefix_cache import ROOT, PrefixTree, Tokens
from nanobatch.engine.states import State, States
from nanobatch.kernels.bindings import PAGE, address, call
from nanobatch.kernels.blocks import CACHE_KINDS, Step, head_width
from nanobatch.kernels.memory import to_device, uninitialised

FIRST_PAGES = 1024  # on a CPU, where memory costs nothing until it is touched, and copying it does
WORTH_SHARING = 8  # tokens; a shorter prefix is not worth a page's copy or a step's wait
GRACE = 4  # steps for which an idle page is not evicted, as the next turn of its chat may be on its way
TREE_BYTES = 64  # for a token of a model without keys and values: about what the prefix cache's index takes
SCRAP_PAGES = 64  # past this size the cache does not grow to keep a text shorter than a page, which saves little


@dataclass
class Chunk:
    """The tokens that one row feeds in a step."""

    ids: list[int]
    start: int  # the first one's position
    pages: list[int]  # all that these tokens can see
    n_logits: int  # this many of the last ones get logits
    hooked: Row | None = None  # the row, if it has hooks to run
    state: State = field(default_factory=dict)  # of recurrent layers: before these tokens, and then after them
    owns_state: bool = False  # so its tensors may be written to

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.ids))


@dataclass(frozen=True)
class Layout:
    devices: tuple[torch.device, ...]  # of each layer
    dtype: torch.dtype
    widths: tuple[int, ...]  # numbers for one token in each layer: about 2 KV D, or 0. Attention decides how they lie
    size: int = PAGE
    state_bytes: int = 0  # of one row's recurrent state, if it has one
    token_bytes: int = 0  # what each token adds to that, as in transformers' own cache. It is counted in pages
    shares_prefixes: bool = True


def step_for(chunks: Sequence[Chunk], layers: Sequence[Tensor], n_heads: int, head_dim: int) -> Step:
    """layers: the pages, each (pages, ...) with the numbers of all KV heads."""
    tables: list[int] = []
    positions: list[int] = []
    table_at: list[int] = []
    keep: list[int] = []
    for chunk in chunks:
        if len(chunk.pages) * PAGE < chunk.positions.stop:
            raise IndexError("a token has no page")
        positions += chunk.positions
        table_at += [len(tables)] * len(chunk.ids)
        tables += chunk.pages
        keep += range(len(positions) - chunk.n_logits, len(positions))
    lists = {"tables": tables, "positions": positions, "table_at": table_at, "keep": keep}
    dtype = layers[0].dtype
    step = Step(
        N=len(positions), H=n_heads, KV=layers[0].shape[1] // (PAGE * head_width(dtype, head_dim)), D=head_dim,
        kind=CACHE_KINDS[dtype], n_pages=min(layer.shape[0] for layer in layers),
        n_tables=len(tables), n_kept=len(keep), longest=(max(positions) // PAGE + 1) * PAGE,
        layers=to_device(list(map(address, layers)), "cpu"),
        **{name: torch.from_numpy(np.array(values, np.int32)) for name, values in lists.items()},
    )  # fmt: skip
    step.pages = list(layers)
    if not call("is_sound", step):
        raise IndexError("a position or a page is out of range")
    return step


class PagedCache:
    def __init__(self, layout: Layout, max_bytes: int, ample_bytes: int, batch_size: int = 1) -> None:
        """Past ample_bytes, the cache gives up old prefixes rather than take more memory."""
        self.layout, self.size = layout, layout.size
        self.layers = [
            uninitialised((0, self.size * width), layout.dtype, device)
            for width, device in zip(layout.widths, layout.devices, strict=True)
        ]
        token_bytes = sum(layout.widths) * layout.dtype.itemsize + layout.token_bytes
        self.page_bytes = self.size * (token_bytes or TREE_BYTES)
        self.states: States | None = None
        if size := layout.state_bytes:  # states get what the batch needs of them, up to half of the memory
            most_snapshots = max(ample_bytes // 4 // size, 2)
            most = max(min(max_bytes // 2 // size, batch_size + most_snapshots), 1)
            self.states, max_bytes = States(most, most_snapshots), max(max_bytes - most * size, 0)
        self.max_pages, self.ample_pages = max_bytes // self.page_bytes, ample_bytes // self.page_bytes
        self.tables: dict[Row, list[int]] = {}
        self.users: list[int] = []  # for each page that has ever been used, how many tables hold it
        self.free: list[int] = []  # hold nothing
        self.idle: OrderedDict[int, int] = OrderedDict()  # page -> the step since which it is, the oldest first
        self.tree = PrefixTree()
        self.clock = 0  # steps

    def clear(self) -> None:
        """Give back all memory."""
        for row in self.tables:
            row.n_cached = 0
        self.layers = [layer.new_empty(0, layer.shape[1]) for layer in self.layers]
        self.tables, self.users, self.free, self.idle, self.tree = {}, [], [], OrderedDict(), PrefixTree()
        self.states = self.states and States(self.states.most, self.states.most_snapshots)

    def pages_for(self, n_tokens: int) -> int:
        return -(-n_tokens // self.size)

    @property
    def available(self) -> int:
        """Pages that no row holds, or that the cache may still grow by."""
        return len(self.free) + len(self.idle) + self.max_pages - len(self.users)

    # --------------------------------------------------------------------------------------------- a row's own pages

    def needs(self, row: Row, n_tokens: int) -> int:
        """How many of the available pages `reserve` would take."""
        table, (last, used) = self.tables.get(row, []), divmod(row.n_cached, self.size)
        return self.pages_for(n_tokens) - len(table) + (used > 0 and self.users[table[last]] > 1)

    def reserve(self, row: Row, n_tokens: int) -> None:
        """Give the row pages of its own to write to, from n_cached up to n_tokens."""
        table, (last, used) = self.tables.setdefault(row, []), divmod(row.n_cached, self.size)
        if used and (self.users[table[last]] > 1 or self.tree.length(table[last]) > used):  # copy on write
            self.grow()  # first, as this may run out of memory
            shared = table[last]
            self.drop(shared)
            table[last] = self.take()
            for layer in self.layers if table[last] != shared else []:
                layer[table[last]] = layer[shared]
        while len(table) < self.pages_for(n_tokens):
            table.append(self.take())

    def commit(self, row: Row, n_tokens: int) -> None:
        """The row's pages are right up to here. Others may borrow its prompt at once, and the rest page by page."""
        before, row.n_cached = row.n_cached, n_tokens
        if before < row.n_prompt or before // self.size < n_tokens // self.size:
            self.publish(row, before // self.size)
        if self.states and self.may_share(row) and n_tokens % self.size == 0 and n_tokens < row.n_prompt:
            self.states.take_snapshot(row, self.tables[row][n_tokens // self.size - 1])

    def release(self, row: Row) -> None:
        """Take a row's pages back. If it runs again, it borrows what is left of them, and computes the rest afresh."""
        self.publish(row, row.n_cached // self.size)
        row.n_cached = 0
        if self.states:
            self.states.release(row)
        for page in reversed(self.tables.pop(row, [])):  # so no page is evicted before those that follow it
            self.drop(page)

    # ---------------------------------------------------------------------------------------------------- sharing

    def fork(self, parent: Row, child: Row) -> None:
        """Let a new row start from all that is cached of its parent: nothing, if that was preempted."""
        self.tables[child] = list(map(self.hold, self.tables.get(parent, [])[: self.pages_for(parent.n_cached)]))
        child.n_cached = parent.n_cached
        if self.states and parent.n_cached:
            self.states.start_from(child, self.states.share(parent))

    def may_share(self, row: Row) -> bool:
        """A row's hooks see every position, and may change its keys and values."""
        return self.layout.shares_prefixes and not row.request.hooks

    def prefix_key(self, row: Row, index: int, end: int) -> tuple[int, Tokens]:
        """The prefix cache's key for a row's page: (parent page, its tokens up to `end`)."""
        return self.tables[row][index - 1] if index else ROOT, tuple(row.tokens[index * self.size : end])

    def borrow(self, row: Row) -> None:
        """Move the row on to the end of its longest cached prefix. What it needs logits for, it has to compute."""
        self.tables.setdefault(row, [])
        if not self.may_share(row):
            return
        if self.states:
            return self.borrow_snapshot(row, self.states)
        index, wanted = row.n_cached // self.size, row.next_logits_at
        while index * self.size < wanted:
            length, page = self.tree.closest(*self.prefix_key(row, index, min((index + 1) * self.size, wanted)))
            gain = index * self.size + length - row.n_cached
            if gain < 1 or (length < self.size and row.n_cached + gain < WORTH_SHARING):
                return
            replaced, self.tables[row][index:] = self.tables[row][index:], [self.hold(page)]
            for own in reversed(replaced):
                self.drop(own)
            row.n_cached += gain
            if length < self.size:
                return
            index += 1

    def known_pages(self, row: Row) -> list[int]:
        """The whole pages of the prefix cache that the row begins with."""
        pages = [ROOT]
        for end in range(self.size, row.next_logits_at + 1, self.size):
            length, page = self.tree.closest(pages[-1], tuple(row.tokens[end - self.size : end]))
            if length < self.size:
                break
            pages.append(page)
        return pages[1:]

    def borrow_snapshot(self, row: Row, states: States) -> None:
        pages = self.known_pages(row)
        while pages and pages[-1] not in states.snapshots:
            pages.pop()
        if len(pages) * self.size > row.n_cached:
            replaced, self.tables[row] = self.tables[row], list(map(self.hold, pages))
            for own in reversed(replaced):
                self.drop(own)
            row.n_cached = len(pages) * self.size
            states.start_from(row, states.snapshots[pages[-1]])
            states.snapshots.move_to_end(pages[-1])

    def next_stop(self, row: Row, end: int) -> int:
        """A prefill stops for a snapshot where it leaves a known text, and at its prompt's last whole page."""
        if not (self.states and self.may_share(row) and row.n_cached < row.next_logits_at):
            return end
        stops = len(self.known_pages(row)) * self.size, (row.n_prompt - 1) // self.size * self.size
        return min([end, *(stop for stop in stops if stop > row.n_cached)])

    def publish(self, row: Row, first: int) -> None:
        """Enter the row's pages in the tree, from the first-th on."""
        if not self.may_share(row):
            return
        for index in range(first, self.pages_for(row.n_cached)):
            parent, tokens = self.prefix_key(row, index, min((index + 1) * self.size, row.n_cached))
            own, (length, other) = self.tables[row][index], self.tree.closest(parent, tokens)
            if length < len(tokens):
                self.tree.put(own, parent, tokens)
            elif length == self.size:  # another row has computed the same page: keep one
                self.tables[row][index] = self.hold(other)
                self.drop(own)

    # ------------------------------------------------------------------------------------------------------ the pool

    def hold(self, page: int) -> int:
        self.users[page] += 1
        self.idle.pop(page, None)
        return page

    def drop(self, page: int) -> None:
        self.users[page] -= 1
        if self.users[page] == 0 and self.tree.length(page):
            self.idle[page] = self.clock
        elif self.users[page] == 0:
            self.free.append(page)

    def must_grow(self) -> bool:
        if self.free or len(self.users) >= self.max_pages:
            return False
        if not self.idle:
            return True
        oldest, since = next(iter(self.idle.items()))
        parent, tokens = self.tree.places[oldest]
        if parent == ROOT and len(tokens) < self.size and len(self.users) >= SCRAP_PAGES:
            return False
        return len(self.users) < self.ample_pages or since + GRACE >= self.clock

    def take(self) -> int:
        """A page as it was left, NaN and all. Attention sees to it that unwritten places count for nothing."""
        self.grow()
        page = self.free.pop() if self.free else self.idle.popitem(last=False)[0]
        self.tree.remove(page)
        if self.states:
            self.states.snapshots.pop(page, None)
        return self.hold(page)

    def grow(self) -> None:
        """Add one page that has never been used, if that is better than to evict one."""
        if not self.must_grow():
            return
        size = len(self.users)
        if size == min(map(len, self.layers)):
            least = FIRST_PAGES if all(layer.is_cpu for layer in self.layers) else 16
            try:  # fourfold keeps the copying rare
                self.resize(min(max(4 * size, least), self.max_pages))
            except (RuntimeError, MemoryError):
                if self.idle:
                    return
                self.resize(size + 1 + size // 16)
        self.users.append(0)
        self.free.append(size)

    def resize(self, n_pages: int) -> None:
        size = len(self.users)
        for i, old in enumerate(self.layers):  # a layer at a time, so that only one exists twice
            new = uninitialised((n_pages, old.shape[1]), old.dtype, old.device)
            new[:size] = old[:size]
            self.layers[i] = new
