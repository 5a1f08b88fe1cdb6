"""The rule of distinct.py, applied to masks and endings.

Masks are worked out without memory, and shared. The few tokens that follow an earlier item into a dead end, or that
write a comma when no new item is left, are then removed. An ending follows the grammar's shortest one, and turns off
where that would repeat an item.
"""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from nanobatch.schema.automaton import Automaton
from nanobatch.schema.cache import Cache
from nanobatch.schema.distinct import (
    CLOSE_LIST,
    NEXT,
    Inside,
    Level,
    LocalKey,
    Remembering,
    Seen,
    counts_items,
    next_bytes,
    with_item,
    with_memory,
)
from nanobatch.schema.endings import Ending, Endings
from nanobatch.schema.nodes import Node, Sequence
from nanobatch.schema.stacks import State, push, size
from nanobatch.schema.vocabulary import Vocabulary, byte_values

Mask = NDArray[np.bool_]
CHECKPOINT = 16  # bytes between the states along an ending that are cached, for later endings to join


class RepeatGuard:
    def __init__(self, automaton: Remembering, plain: Endings) -> None:
        self.automaton, self.plain, self.vocabulary = automaton, plain, plain.vocabulary
        self._barred: Cache[Inside, list[int]] = Cache(capacity=500_000)
        self._barred_locally: Cache[tuple[LocalKey, bytes], list[int]] = Cache(capacity=500_000)
        self._comma_groups: Cache[State, list[list[int]]] = Cache(capacity=500_000)
        self._endings: Cache[tuple[Inside, bool], Ending] = Cache(capacity=500_000)
        self._spares: Cache[tuple[Node, int], list[bytes]] = Cache(capacity=2_000_000)  # bytes

    # ---- Masks ----

    def mask(self, state: State | Inside, mask: Mask, alike: State) -> Mask:
        """The grammar's mask, less the repeats. `alike` is a plain state that treats every token as this one does."""
        state = with_memory(state)
        if (barred := self._barred.get(state)) is None:
            barred, _ = self.into_dead_ends(state, b"")
            barred = barred + self.one_comma_too_many(state, self.comma_groups(alike, mask), set(barred))
            self._barred.keep(state, barred, len(barred) + cost(state))
        if barred:
            mask = mask.copy()
            mask[barred] = False
            mask.flags.writeable = False
        return mask

    def into_dead_ends(self, state: Inside, prefix: bytes) -> tuple[list[int], bool]:
        """The tokens with this prefix that follow an earlier item too far; and whether the local key decides that."""
        if not state.matches:
            return [], True
        key = (self.automaton.local_key(state), prefix)
        if (barred := self._barred_locally.get(key)) is not None:
            return barred, True
        barred, is_local = [], True
        for byte in byte_values(state.risky() & next_bytes(self.automaton.moves(state))).tolist():  # others are new
            text = prefix + bytes([byte])
            if text in self.vocabulary.ids or self.vocabulary.extends(text):
                more, is_known = self.after_byte(state, text)
                barred += more
                is_local &= is_known
        if is_local:
            self._barred_locally.keep(key, barred, len(barred) + size(state.threads))
        return barred, is_local

    def after_byte(self, state: Inside, text: bytes) -> tuple[list[int], bool]:
        after = self.automaton.step(state, text[-1])
        can_finish, is_local = self.automaton.search(after)
        is_local &= after.level is state.level or not after.threads
        if not can_finish:
            return starting_with(text, self.vocabulary), is_local
        barred, is_rest_local = self.into_dead_ends(after, text)
        return barred, is_local and is_rest_local

    def comma_groups(self, threads: State, mask: Mask) -> list[list[int]]:
        """The allowed tokens that end an item with a comma, grouped by the state that they lead to."""
        if (groups := self._comma_groups.get(threads)) is None:
            alike: dict[State | int, list[int]] = defaultdict(list)
            commas, pieces = with_commas(self.vocabulary), self.vocabulary.pieces
            for token in commas[mask[commas]].tolist():
                if b", " in pieces[token]:  # it may reach into the next item, so it is a group of its own
                    alike[token].append(token)
                else:
                    after = Automaton.read(self.automaton, threads, pieces[token])
                    if any(thread[0] is NEXT for thread in after):
                        alike[after].append(token)
            groups = list(alike.values())
            self._comma_groups.keep(threads, groups, sum(map(len, groups)) + size(threads))
        return groups

    def one_comma_too_many(self, state: Inside, groups: list[list[int]], barred: set[int]) -> list[int]:
        """Whether a new item is left does not depend on how this one ends, so one token is tried for each group."""
        too_many = []
        for group in groups:
            tokens = [token for token in group if token not in barred] if barred else group
            if tokens and not self.automaton.read(state, self.vocabulary.pieces[tokens[0]]):
                too_many += tokens
        return too_many

    # ---- Endings ----

    def may_repeat(self, state: State | Inside) -> bool:
        """Whether the grammar's shortest ending might repeat something: in the present item, or after a comma."""
        state = with_memory(state)
        return bool(state.matches) or self.plain.shortest(state.threads).has_mark

    def ending(self, state: State | Inside, use_spares: bool = True) -> Ending | None:
        """A short ending without repeats, if there is one."""
        state, text = with_memory(state), bytearray()
        checkpoints: list[tuple[Inside, int]] = []
        while (ending := self._endings.get((state, use_spares))) is None:
            ending = self.plain.shortest(state.threads)
            if not self.may_repeat(state):
                break
            if not text or ending.length % CHECKPOINT == 0:
                checkpoints.append((state, len(text)))
            byte, after = ending.head[0], self.automaton.step(state, ending.head[0])
            if not self.automaton.can_finish(after):
                if (other := self.best_other_byte(state)) is None:
                    return None
                byte, after = other
            text.append(byte)
            state = after
            if use_spares and byte == ord(",") and (filled := self.fill(state)):
                text += filled[0]
                state = filled[1]
        for state, at in reversed(checkpoints):
            ending = self.plain.link(bytes(text[at:]), ending)
            self._endings.keep((state, use_spares), ending, cost(state) + len(ending.text) // 100)
            del text[at:]
        return ending

    def best_other_byte(self, state: Inside) -> tuple[int, Inside] | None:
        """Of the bytes that are no dead end, the one with the shortest ending. A new byte wins ties."""
        risky, options = state.risky(), []
        for members, target in self.automaton.moves(state).edges:
            length = self.plain.shortest(target).length
            new = self.vocabulary.filler(members & ~risky) if members & ~risky else b""
            options += [(length, risky >> byte & 1, byte) for byte in [*new, *byte_values(members & risky).tolist()]]
        for *_, byte in sorted(options):
            if self.automaton.can_finish(after := self.automaton.step(state, byte)):
                return byte, after
        return None

    def fill(self, state: Inside) -> tuple[bytes, Inside] | None:
        """After a comma: all the items that `minItems` or `minProperties` still needs, without reading each byte."""
        seen = state.level and state.level.seen
        if not seen or state.matches != (seen,):  # an outer item may be a repeat, so each byte counts
            return None
        options = []
        for item, n, after in self.needed_items(state.threads):
            unused = (spare for spare in self.spares(item, seen.count + n) if not seen.has(spare + b","))
            if len(items := list(islice(unused, n))) == n:
                options.append((b",".join(items), after))
        if not options:
            return None
        text, after = min(options, key=lambda option: (option[0], self.plain.shortest(option[1]).order()))
        return text, Inside(after, state.level, (state.text or b"") + text)

    def needed_items(self, threads: State) -> Iterator[tuple[Node, int, State]]:
        """For the stacks [comma, item, repeat, ...] with the shortest ending: the item, how many, and what follows."""
        for turn, _, _, below in (thread for node, _, _, rest in threads if node is NEXT for thread in rest):
            for repeat, n_more, _, after in below:
                if isinstance(turn, Sequence) and counts_items(repeat) and n_more:
                    item = turn.parts[1]
                    rest = self.plain.of_frame(repeat, n_more, self.plain.shortest(after))
                    if self.plain.of_frame(turn, 1, rest).length < self.plain.shortest(threads).length:
                        yield item, 1 + n_more, after

    def spares(self, item: Node, n: int) -> list[bytes]:
        """Up to n short texts of the item that all differ, each with the space before it."""
        if (texts := self._spares.get((item, n))) is None:
            texts = []
            seen: Seen | None = None
            while len(texts) < n:
                matches = (seen.children()[ord(" ")],) if seen else ()
                start = Inside(push(item, push(CLOSE_LIST)), Level(None, True, seen, 0), b"", matches)
                if (ending := self.ending(start, use_spares=False)) is None:
                    break
                texts.append(b" " + bytes(ending)[:-1])
                seen = with_item(seen, texts[-1])
            self._spares.keep((item, n), texts, 100 + sum(map(len, texts)))
        return texts


def can_be_filled(node: Node) -> bool:
    """Whether the node has a text without repeats."""
    automaton = Remembering(node)
    guard = RepeatGuard(automaton, Endings(automaton, single_bytes(), mark=NEXT))
    try:
        return bool(automaton.start) and guard.ending(automaton.start, use_spares=False) is not None
    except ValueError:  # past a limit
        return False


@cache
def single_bytes() -> Vocabulary:
    return Vocabulary(tuple(bytes([byte]) for byte in range(256)))


def cost(state: Inside) -> int:
    """Roughly what it costs to keep a state in a cache."""
    return 10 + size(state.threads) + len(state.text or b"") // 100


@lru_cache(maxsize=4)
def with_commas(vocabulary: Vocabulary) -> NDArray[np.intp]:
    """The tokens that may have a comma after a JSON value."""
    after_value = re.compile(rb'(^|["\]}\del]),( |\Z)')
    return np.flatnonzero([b"," in piece and bool(after_value.search(piece)) for piece in vocabulary.pieces])


@lru_cache(maxsize=4)
def in_order(vocabulary: Vocabulary) -> list[int]:
    return sorted(range(len(vocabulary.pieces)), key=vocabulary.pieces.__getitem__)


def starting_with(text: bytes, vocabulary: Vocabulary) -> list[int]:
    def start(token: int) -> bytes:
        return vocabulary.pieces[token][: len(text)]

    tokens = in_order(vocabulary)
    return tokens[bisect.bisect_left(tokens, text, key=start) : bisect.bisect_right(tokens, text, key=start)]
