"""A grammar for one vocabulary: the token mask, jump-forward tokens, and a short way to finish the text."""

from __future__ import annotations

import heapq
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from schema.automaton import Frame, Grammar, State, Thread, enter
from schema.cache import Cache
from schema.nodes import Choice, Junction, Node, Repeat, Symbol, Text, wrong_kind
from schema.vocabulary import Table, vocabulary_of

MAX_TABLE_WORDS = 4_000_000  # then a guide starts its table of states afresh


class Guide:
    """A grammar for one vocabulary. It holds only caches, so any number of rows and threads can share it.

    `token_bytes` has b"" for special tokens. `encode` is the tokenizer's way to split a text, for forced tokens.
    """

    def __init__(
        self,
        grammar: Grammar,
        token_bytes: Iterable[bytes],
        eos_ids: Iterable[int],
        encode: Callable[[str], list[int]] | None = None,
    ) -> None:
        if not isinstance(grammar, Grammar):
            raise ValueError(wrong_kind(grammar, "grammar must come from from_regex, from_schema or the like"))
        try:
            pieces, self.eos_ids = list(token_bytes), list(eos_ids)
            for token in self.eos_ids:
                pieces[token] = b""
            self.vocabulary = vocabulary_of(tuple(pieces))
        except (TypeError, IndexError):
            raise ValueError("token_bytes must be a list of bytes objects, and eos_ids a list of ids in it") from None
        self.encode = encode
        self.automaton = type(grammar.automaton)(grammar.root, self.vocabulary.alphabet)
        self.start = self.automaton.start
        # A limit that is further off than a token, and then the way out of any pattern, cannot change a mask.
        ways_out = [n for node, n in self.automaton.lengths.items() if isinstance(node, Junction) and n < math.inf]
        self._horizon = self.vocabulary.longest + int(max(ways_out, default=0)) + 1
        self._table, self._table_lock = Table(self.automaton), threading.Lock()
        self._masks: Cache[State, NDArray[np.bool_]] = Cache(capacity=512 * (len(pieces) + 1000))  # bytes
        self._forced: Cache[State, list[int]] = Cache(capacity=200_000)  # this and the rest: tokens, frames or bytes
        self._closings: Cache[State, list[int]] = Cache(capacity=500_000)
        self._spellings: Cache[bytes, list[int] | None] = Cache(capacity=500_000)
        self._endings: Cache[tuple[Node, int], bytes] = Cache(capacity=2_000_000)
        self._chosen: dict[Choice, Node] = {}
        self._referee = self.automaton.referee and self.automaton.referee(self.automaton, self.vocabulary)

    def is_complete(self, state: State) -> bool:
        """Whether the text is valid as it stands, so that EOS is allowed."""
        return self.automaton.moves(state).is_complete

    def is_final(self, state: State) -> bool:
        """Whether the text is valid and nothing can be added."""
        is_complete, edges = self.automaton.moves(state)
        return is_complete and not edges

    def advance(self, state: State, token: int) -> State:
        if token in self.eos_ids and self.is_complete(state):
            return state
        pieces = self.vocabulary.pieces
        piece = pieces[token] if isinstance(token, int | np.integer) and 0 <= token < len(pieces) else b""
        after = self.automaton.read(state, piece)
        if not piece or not after or (self.vocabulary.has_gaps and not self.mask(state)[token]):
            raise ValueError(f"the constraint does not allow token {token} ({piece!r}) here")
        return after

    def mask(self, state: State) -> NDArray[np.bool_]:
        """For each token, whether it may come next. Read-only, as it is shared."""
        return self._referee.mask(state, self._mask) if self._referee else self._mask(state)

    def _mask(self, state: State) -> NDArray[np.bool_]:
        if (mask := self._masks.get(state)) is not None:
            return mask
        near = state if self.vocabulary.has_gaps else self._within_horizon(state)
        if (mask := self._masks.get(near)) is None:
            numbers, states = self._walk(near)
            mask = numbers > 0
            if self.vocabulary.has_gaps:
                mask &= np.isin(numbers, [n for n in np.unique(numbers) if self._close(states[n]) is not None])
            mask[self.eos_ids] = self.is_complete(near)
            mask.flags.writeable = False
            self._masks.keep(near, mask, mask.size)
        return self._masks.keep(state, mask, 100 * _size(state))

    def _within_horizon(self, state: State) -> State:
        """The state without its far limits, so that thousands of places in a long string share one mask."""

        def blur(node: Node, at: int, room: float) -> Frame:
            return (node, min(at, self._horizon), math.inf) if room > self._horizon else (node, at, room)

        return frozenset(tuple(blur(*frame) for frame in thread) for thread in state)

    def _walk(self, state: State) -> tuple[NDArray[np.int32], list[State]]:
        with self._table_lock:
            if self._table.size > MAX_TABLE_WORDS:
                self._table = Table(self.automaton)
            return self._table.walk(state, self.vocabulary), self._table.states

    def forced(self, state: State) -> list[int]:
        """Jump-forward: the tokens that must come next, as far as the model has no better way to spell them."""
        state = self._referee.forget(state) if self._referee else state
        if (tokens := self._forced.get(state)) is None:
            tokens = [] if self.vocabulary.has_gaps else self._force(state)
            self._forced.keep(state, tokens, len(tokens) + _size(state))
        return list(tokens)

    def _force(self, state: State) -> list[int]:
        text, states = b"", [state]
        while len(text) < 1024:  # the rest comes with the next call
            is_complete, edges = self.automaton.moves(states[-1])
            if is_complete or len(edges) != 1 or edges[0][0].bit_count() != 1:
                break
            text += bytes([edges[0][0].bit_length() - 1])
            states.append(edges[0][1])
        if not text:
            return []
        vocabulary = self.vocabulary
        tokens = list(self.encode(text.decode(errors="ignore"))) if self.encode else []
        pieces = [vocabulary.pieces[token] for token in tokens]
        if not all(pieces) or b"".join(pieces) != text:
            tokens = vocabulary.spell(text) or []
        # Stop where an allowed token could reach past the forced text: the model may prefer `": "` whole, or `":`.
        start = 0
        for i, token in enumerate(tokens):
            rest = text[start:]
            if vocabulary.extends(rest) and (self.mask(states[start]) & (vocabulary.lengths > len(rest))).any():
                return tokens[:i]
            start += len(vocabulary.pieces[token])
        return tokens

    def closing(self, state: State) -> list[int]:
        """Few tokens that complete the text, without EOS."""
        tokens = self._referee.close(state, self._close) if self._referee else self._close(state)
        if tokens is None:
            raise ValueError("this tokenizer's vocabulary cannot spell any text that satisfies the constraint")
        return list(tokens)

    def _close(self, state: State) -> list[int] | None:
        if (tokens := self._closings.get(state)) is None:
            tokens = self._spell_ending(state)
            if tokens is None:
                tokens = self._search_ending(state)
            if tokens is not None:
                self._closings.keep(state, tokens, len(tokens) + _size(state))
        return tokens

    def _spell_ending(self, state: State) -> list[int] | None:
        is_complete, edges = self.automaton.moves(state)
        if is_complete:
            return []
        filler = self.vocabulary.filler
        endings = {filler(members) + self._ending(thread) for members, target in edges for thread in target}
        texts = heapq.nsmallest(64, endings, key=lambda text: (len(text), text))
        # Fewest bytes is nearly fewest tokens. Among short texts, count: "positive" is one token and "n/a" three.
        spellings = [self._spell(text) for i, text in enumerate(texts) if i == 0 or len(text) <= 24]
        return min(filter(None, spellings), key=len, default=None)

    def _spell(self, text: bytes) -> list[int] | None:
        return self._spellings.get(text) or self._spellings.keep(text, self.vocabulary.spell(text), len(text) + 20)

    def _ending(self, thread: Thread) -> bytes:
        """The shortest text that finishes a thread."""
        return b"".join([self._frame_ending(node, at) for node, at, _ in reversed(thread)])

    def _frame_ending(self, node: Node, at: int) -> bytes:
        if (known := self._endings.get((node, at))) is not None:
            return known
        text = bytearray()
        stack: list[Frame] = [(node, at, math.inf)]  # if any way fits the room, the shortest does
        while stack:
            top, place, _ = frame = stack.pop()
            if isinstance(top, Symbol):
                text += self.vocabulary.filler(top.members)
            elif isinstance(top, Text):
                text.extend(top.symbols[place:])
            elif isinstance(top, Repeat) and place > 1:
                text += self._ending((enter(top.body),)) * place
            else:
                stack += [enter(self._choose(top))] if isinstance(top, Choice) else self.automaton.shortest_way(frame)
        return self._endings.keep((node, at), bytes(text), len(text) + 100)

    def _choose(self, node: Node) -> Node:
        """Where the shortest options lead. A run of optional keys is a long chain of choices: follow it only once."""
        chain = []
        while isinstance(node, Choice):
            chain.append(node)
            node = self._chosen.get(node) or self.automaton.shortest_way(enter(node))[0][0]
        self._chosen.update(dict.fromkeys(chain, node))
        return node

    def _search_ending(self, state: State) -> list[int] | None:
        """For a vocabulary with gaps: try token after token, breadth first, until the rest can be spelled."""
        paths: dict[State, list[int]] = {state: []}
        queue = deque([state])
        while queue and len(paths) < 1000:
            source = queue.popleft()
            numbers, states = self._walk(source)
            for token in sorted(np.unique(numbers, return_index=True)[1].tolist()):
                target = states[numbers[token]]
                if target and target not in paths:
                    paths[target] = [*paths[source], token]
                    if (rest := self._spell_ending(target)) is not None:
                        return paths[target] + rest
                    queue.append(target)
        return None


def _size(state: State) -> int:
    """Roughly what it costs to keep a state in a cache."""
    return 10 + sum(map(len, state))
