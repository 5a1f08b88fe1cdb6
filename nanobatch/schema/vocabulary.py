"""A tokenizer's vocabulary as a trie, and a DFA table that reads all its tokens at once with numpy."""

from __future__ import annotations

import bisect
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nanobatch.schema.automaton import Automaton
from nanobatch.schema.cache import Cache
from nanobatch.schema.stacks import DEAD, State

MAX_MASK_THREADS = 150_000  # in all the new states that one mask needs, beyond those that the grammar's size explains


class Vocabulary:
    """What all guides for one tokenizer share. Above all a trie of the tokens, stored level by level for numpy."""

    def __init__(self, pieces: tuple[bytes, ...]) -> None:
        if not all(isinstance(piece, bytes) for piece in pieces):
            raise ValueError("token_bytes must be a list of bytes objects")
        self.pieces = pieces
        # Where two tokens have the same bytes, the earlier is a byte fallback that the model rarely sees.
        self.ids = {piece: token for token, piece in enumerate(pieces) if piece}
        self.sorted_pieces = sorted(self.ids)
        self.reach = {piece[:2]: len(piece) for piece in sorted(self.ids, key=len)}  # the longest with this start
        self.lengths = np.array([len(piece) for piece in pieces])
        self.longest = int(self.lengths.max(initial=0))

        data = np.frombuffer(b"".join(pieces), np.uint8)
        present = [int(byte) for byte in np.flatnonzero(np.bincount(data))]
        self.alphabet = sum(1 << byte for byte in present)
        # Where each byte is also a token, every text in the alphabet can be spelled. Otherwise it takes a search.
        self.has_gaps = any(bytes([byte]) not in self.ids for byte in present)
        runs = {piece[0]: len(piece) for piece in self.sorted_pieces if not piece.strip(piece[:1])}
        self._best_first = sorted(present, key=lambda byte: (not 0x20 < byte < 0x7F, -runs.get(byte, 0)))
        self._fillers: Cache[int, bytes] = Cache(capacity=4096)

        self.levels: list[tuple[NDArray[np.intp], NDArray[np.intp]]] = []  # each node's parent, and its last byte
        self.node_of_token = np.zeros(len(pieces), np.intp)  # special tokens stay at the root, node 0
        self.n_nodes = 1
        starts, tokens = np.cumsum(self.lengths) - self.lengths, np.arange(len(pieces))
        for depth in range(self.longest):
            tokens = tokens[self.lengths[tokens] > depth]
            keys = self.node_of_token[tokens] * 256 + data[starts[tokens] + depth]
            edges, edge_of_token = np.unique(keys, return_inverse=True)
            self.levels.append((edges // 256, edges % 256))
            self.node_of_token[tokens] = self.n_nodes + edge_of_token
            self.n_nodes += len(edges)

    def longest_match(self, text: bytes, start: int) -> int | None:
        """The longest token that the text has at this place."""
        for end in range(min(len(text), start + self.reach.get(text[start : start + 2], 1)), start, -1):
            if (token := self.ids.get(text[start:end])) is not None:
                return token
        return None

    def spell(self, text: bytes) -> list[int] | None:
        """Tokens for the text, by longest match; None if that gets stuck."""
        tokens, start = [], 0
        while start < len(text):
            if (token := self.longest_match(text, start)) is None:
                return None
            tokens.append(token)
            start += len(self.pieces[token])
        return tokens

    def filler(self, members: int) -> bytes:
        """The byte of a set that a closing writes: a visible one, whose runs take few tokens."""
        if known := self._fillers.get(members):
            return known
        return self._fillers.keep(members, bytes([next(byte for byte in self._best_first if members >> byte & 1)]))

    def extends(self, text: bytes) -> bool:
        """Whether some token starts with the text and is longer."""
        following = bisect.bisect_right(self.sorted_pieces, text)
        return following < len(self.sorted_pieces) and self.sorted_pieces[following].startswith(text)


vocabulary_of = lru_cache(maxsize=4)(Vocabulary)


@lru_cache(maxsize=1024)
def byte_values(members: int) -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(members.to_bytes(32, "little"), np.uint8), bitorder="little"))


class Table:
    """The automaton as numbers: `rows[state, byte]` is the next state, 0 for dead, and -1 until someone asks."""

    def __init__(self, automaton: Automaton) -> None:
        self.automaton = automaton
        self.states, self.numbers = [DEAD], {DEAD: 0}
        self.rows = np.full((64, 256), -1, np.int32)
        self.size = 0

    def number(self, state: State) -> int:
        if (number := self.numbers.get(state)) is None:
            number = self.numbers[state] = len(self.states)
            self.states.append(state)
            self.size += 320 + 16 * len(state)  # roughly, in words
            if number == len(self.rows):
                self.rows = np.concatenate([self.rows, np.full_like(self.rows, -1)])
        return number

    def fill(self, number: int) -> None:
        row = np.zeros(256, np.int32)
        for members, target in self.automaton.moves(self.states[number]).edges:
            row[byte_values(members)] = self.number(target)
        self.rows[number] = row

    def walk(self, state: State, vocabulary: Vocabulary) -> NDArray[np.int32]:
        """The number of the state after each token. One level of the trie is one look-up for all of its nodes."""
        work_limit = self.automaton.work + MAX_MASK_THREADS + 30 * len(self.automaton.lengths)
        reached = np.zeros(vocabulary.n_nodes, np.int32)
        reached[0], start = self.number(state), 1
        for parents, last_bytes in vocabulary.levels:
            sources = reached.take(parents)
            if not sources.any():
                break
            cells = sources * 256 + last_bytes
            targets = self.rows.take(cells)
            if targets.min() < 0:
                for number in set(sources[targets < 0].tolist()):
                    self.fill(number)
                    if self.automaton.work > work_limit:
                        raise ValueError("the constraint is too ambiguous: one mask is past the limit on states")
                targets = self.rows.take(cells)
            reached[start : start + len(targets)] = targets
            start += len(targets)
        reached[0] = 0  # special tokens spell nothing
        return reached.take(vocabulary.node_of_token)
