"""A grammar for one vocabulary: the token mask, jump-forward tokens, and a short way to finish the text."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nanobatch.schema.automaton import Grammar
from nanobatch.schema.cache import Cache
from nanobatch.schema.distinct import NEXT, Remembering, without_memory
from nanobatch.schema.endings import Ending, Endings
from nanobatch.schema.natural import unnatural
from nanobatch.schema.nodes import Junction, Node, wrong_kind
from nanobatch.schema.repeats import RepeatGuard
from nanobatch.schema.stacks import Frame, Rewriter, State, size
from nanobatch.schema.vocabulary import Table, vocabulary_of

MAX_TABLE_WORDS = 4_000_000  # then a guide starts its table of states afresh
NO_ENDING = "this tokenizer's vocabulary cannot spell any text that satisfies the constraint"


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
        horizon = self.vocabulary.longest + int(max(ways_out, default=0)) + 1
        self._within_horizon = Rewriter(partial(without_far_limits, horizon))
        self._table, self._table_lock = Table(self.automaton), threading.Lock()
        self._masks: Cache[State, NDArray[np.bool_]] = Cache(capacity=512 * (len(pieces) + 1000))  # bytes
        self._forced: Cache[State, list[int]] = Cache(capacity=200_000)
        self._unnatural: Cache[State, list[int]] = Cache(capacity=200_000)
        self._searched: Cache[State, list[int]] = Cache(capacity=200_000)
        self._endings = Endings(self.automaton, self.vocabulary, mark=NEXT)
        self._guard = RepeatGuard(self.automaton, self._endings) if isinstance(self.automaton, Remembering) else None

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
        if self._guard is None:
            return self._mask(state)
        threads = without_memory(state)
        return self._guard.mask(state, self._mask(threads), self._within_horizon(threads))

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
        return self._masks.keep(state, mask, 100 * size(state))

    def _walk(self, state: State) -> tuple[NDArray[np.int32], list[State]]:
        with self._table_lock:
            if self._table.size > MAX_TABLE_WORDS:
                self._table = Table(self.automaton)
            return self._table.walk(state, self.vocabulary), self._table.states

    def unnatural(self, state: State) -> list[int]:
        """The tokens of the mask that `encode` would never write here, as far as that is cheap to tell."""
        state = without_memory(state)
        if (tokens := self._unnatural.get(state)) is None:
            tokens = unnatural(self.automaton, state, self.vocabulary, self.encode) if self.encode else []
            self._unnatural.keep(state, tokens, len(tokens) + size(state))
        return list(tokens)

    def forced(self, state: State) -> list[int]:
        """Jump-forward: the tokens that must come next, as far as the model has no better way to spell them."""
        state = without_memory(state)  # where the grammar has one way on, that is the way which avoids a repeat
        if (tokens := self._forced.get(state)) is None:
            tokens = [] if self.vocabulary.has_gaps else self._force(state)
            self._forced.keep(state, tokens, len(tokens) + size(state))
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

    def closing(self, state: State, most: int | None = None) -> list[int]:
        """Few tokens that complete the text, without EOS. With `most`, only the first so many of them."""
        if self.vocabulary.has_gaps:
            tokens = self._close(without_memory(state))
            text = b"".join(self.vocabulary.pieces[token] for token in tokens or ())
            if tokens is not None and self.is_complete(self.automaton.read(state, text)):  # it repeats no item
                return tokens[:most]
        ending = self._without_repeats(state) or self._endings.best(without_memory(state))
        if (tokens := self._endings.spell(ending, most)) is None:
            raise ValueError(NO_ENDING)
        return tokens

    def can_close(self, state: State, n_tokens: int) -> bool:
        """Whether `len(closing(state)) <= n_tokens`, in a time that does not grow with the closing."""
        if self.vocabulary.has_gaps:
            return len(self.closing(state)) <= n_tokens
        special, threads = self._without_repeats(state), without_memory(state)
        if (special or self._endings.shortest(threads)).length <= n_tokens:  # a token has at least one byte
            return True
        return self._endings.count(special or self._endings.best(threads)) <= n_tokens

    def _without_repeats(self, state: State) -> Ending | None:
        """The ending, if the grammar's shortest might repeat an item or a key. Otherwise None."""
        if not state:
            raise ValueError(NO_ENDING)
        if self._guard is None or not self._guard.may_repeat(state):
            return None
        if (ending := self._guard.ending(state)) is None:
            raise ValueError(NO_ENDING)
        return ending

    def _close(self, state: State) -> list[int] | None:
        """A closing in a vocabulary with gaps, where longest match can get stuck."""
        if (tokens := self._searched.get(state)) is None and state:
            tokens = self._endings.spell(self._endings.best(state))
            if tokens is None:
                tokens = self._search_ending(state)
            if tokens is not None:
                self._searched.keep(state, tokens, len(tokens) + size(state))
        return tokens

    def _search_ending(self, state: State) -> list[int] | None:
        """Try token after token, breadth first, until the rest can be spelled."""
        paths: dict[State, list[int]] = {state: []}
        queue = deque([state])
        while queue and len(paths) < 1000:
            source = queue.popleft()
            numbers, states = self._walk(source)
            for token in sorted(np.unique(numbers, return_index=True)[1].tolist()):
                target = states[numbers[token]]
                if target and target not in paths:
                    paths[target] = [*paths[source], token]
                    if (rest := self._endings.spell(self._endings.best(target))) is not None:
                        return paths[target] + rest
                    queue.append(target)
        return None


def without_far_limits(horizon: int, node: Node, at: int, room: float) -> Frame:
    """So that thousands of places in a long string share one mask."""
    return (node, min(at, horizon), math.inf) if room > horizon else (node, at, room)
