"""No key twice in an object, and no item twice under `uniqueItems`: a rule that no grammar can state.

The grammar only marks where the rule holds, with punctuation nodes of its own. While the text is inside such an
object or list, a state also has a *memory*: for each open bracket, what has been written there. The earlier items
that the present one may still turn out to equal are its *rivals*:

    ["tea", "toast", "t      rivals: tea and toast
    ["tea", "toast", "te     rivals: tea. If only "tea" fits from here, this is a dead end, and so is never entered

Masks are still worked out without memory, and shared. The `Referee` then strikes the few tokens that follow a rival
into a dead end, or that write a comma when no new item is left.
"""

from __future__ import annotations

import bisect
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from schema import numbers
from schema.automaton import DEAD, Automaton, Grammar, Moves, State, Thread, enter
from schema.cache import Cache
from schema.guide import Guide
from schema.nodes import EMPTY, EVERY, Choice, Node, Repeat, Sequence, Symbol, literal
from schema.vocabulary import Vocabulary, byte_values

MAX_SEARCH = 20_000  # steps to learn whether an item can still differ from its rivals

OPEN_LIST, OPEN_OBJECT = literal("["), literal("{")  # from here on, remember
NEXT, CLOSE_LIST, COLON = literal(", "), literal("]"), literal(": ")  # only after something new
OPENERS, FENCES = {OPEN_LIST, OPEN_OBJECT}, {NEXT, CLOSE_LIST, COLON}
COMMA = 1 << ord(",")
Mask = NDArray[np.bool_]


class Quota(Choice):
    """A list or an object that needs several distinct things, so that even its shortest text may repeat one."""


# ---- Rivals ----


class AllFinite(dict[Node, float]):
    def __missing__(self, node: Node) -> float:
        return 0


RIVALS = Automaton(EMPTY)  # follows the nodes of `rival`, which are made as items are written
RIVALS.lengths, RIVALS.max_stack = AllFinite(), math.inf
ENDINGS = Symbol(sum(1 << byte for byte in b",]:"))


@lru_cache(maxsize=4096)
def rival(text: bytes) -> Thread:
    """From one comma to the next, any text that JSON holds equal to this one."""
    return (enter(Sequence([literal(" "), spellings(json.loads(text)), ENDINGS])),)


def spellings(value: Any) -> Node:
    if isinstance(value, dict) and value:  # the keys in any order; that none comes twice is seen to anyway
        member = Choice([Sequence([spellings(key), COLON, spellings(item)]) for key, item in value.items()])
        others = Repeat(Sequence([NEXT, member]), len(value) - 1, len(value) - 1)
        return Sequence([OPEN_OBJECT, member, others, literal("}")])
    if isinstance(value, list):
        items = [part for item in value for part in (NEXT, spellings(item))]
        return Sequence([OPEN_LIST, *items[1:], CLOSE_LIST])
    if isinstance(value, int | float) and not isinstance(value, bool):
        return numbers.spellings(value)
    return literal(json.dumps(value, ensure_ascii=False))


def next_bytes(moves: Moves) -> int:
    return sum(members for members, _ in moves.edges)


# ---- The automaton ----


class Level(NamedTuple):
    """An open bracket."""

    opener: int = 0  # "[" or "{"; 0 where repeats are allowed
    seen: State = DEAD  # a thread for each earlier item or key
    text: bytes | None = None  # the present one so far; None in a key's value
    rivals: State = DEAD  # the threads of `seen` after that text


class Inside(NamedTuple):
    """A state with memory."""

    threads: State
    levels: tuple[Level, ...] = ()
    quoting: int = 0  # 1 in a string, and 2 there after a backslash

    def risky(self) -> int:
        """The bytes with which some rival goes on."""
        risky = 0
        for level in self.levels:
            risky |= next_bytes(RIVALS.moves(level.rivals)) if level.rivals else 0
        return risky


def with_memory(state: State | Inside) -> Inside:
    return state if isinstance(state, Inside) else Inside(state)


class Referee:
    """Holds one guide's masks and closings to the rule. It is handed the guide's own, which know nothing of it."""

    def __init__(self, automaton: Remembering, vocabulary: Vocabulary) -> None:
        self.automaton, self.vocabulary = automaton, vocabulary
        self.has_quota = any(isinstance(node, Quota) for node in automaton.lengths)
        self.struck: Cache[Inside, list[int]] = Cache(capacity=500_000)  # this and the next: tokens and frames
        self.closings: Cache[Inside, list[int] | None] = Cache(capacity=500_000)
        self.comma_groups: Cache[State, list[list[int]]] = Cache(capacity=500_000)

    def forget(self, state: State | Inside) -> State:
        """Enough for forced text: where the grammar has one way on, that is the way which avoids a repeat."""
        return with_memory(state).threads

    def mask(self, state: State | Inside, plain_mask: Callable[[State], Mask]) -> Mask:
        state = with_memory(state)
        mask = plain_mask(state.threads)
        if (struck := self.struck.get(state)) is None:
            struck = self.into_rivals(state)
            struck += self.one_comma_too_many(state, mask, set(struck))
            self.struck.keep(state, struck, len(struck) + size(state))
        if struck:
            mask = mask.copy()
            mask[struck] = False
            mask.flags.writeable = False
        return mask

    def into_rivals(self, start: Inside) -> list[int]:
        """The tokens that follow a rival too far. Only its bytes need trying, as any other sets the item apart."""
        struck: list[int] = []
        todo = [(b"", start)]
        for prefix, state in todo:
            for byte in byte_values(state.risky() & next_bytes(self.automaton.moves(state))).tolist():
                text = prefix + bytes([byte])
                if text in self.vocabulary.ids or self.vocabulary.extends(text):
                    if self.automaton.can_finish(after := self.automaton.step(state, byte)):
                        todo.append((text, after))
                    else:
                        struck += starting_with(text, self.vocabulary)
        return struck

    def one_comma_too_many(self, state: Inside, mask: Mask, struck: set[int]) -> list[int]:
        """Whether a new item is left does not depend on how this one ends, so one token answers for its group."""
        pieces = self.vocabulary.pieces
        if (groups := self.comma_groups.get(state.threads)) is None:
            alike: dict[State | int, list[int]] = defaultdict(list)
            commas = with_commas(self.vocabulary)
            for token in commas[mask[commas]].tolist():
                if b", " in pieces[token]:  # it may reach into the next item, so it answers for itself
                    alike[token].append(token)
                else:
                    after = Automaton.read(self.automaton, state.threads, pieces[token])
                    if any(thread and thread[-1][0] is NEXT for thread in after):
                        alike[after].append(token)
            groups = list(alike.values())
            self.comma_groups.keep(state.threads, groups, sum(map(len, groups)) + size(state))
        groups = [[token for token in group if token not in struck] for group in groups] if struck else groups
        return [t for group in groups if group and not self.automaton.read(state, pieces[group[0]]) for t in group]

    def close(self, state: State | Inside, plain_close: Callable[[State], list[int] | None]) -> list[int] | None:
        state = with_memory(state)
        tokens = plain_close(state.threads)
        if tokens is None or not (self.has_quota or state.risky()):
            return tokens
        if known := self.closings.get(state):
            return known

        def shortest(state: Inside) -> bytes:
            return b"".join(self.vocabulary.pieces[token] for token in plain_close(state.threads) or ())

        text = self.ending(state, shortest)
        if text != shortest(state):
            tokens = None if text is None else self.vocabulary.spell(text)
        return self.closings.keep(state, tokens, len(text or b"") + size(state))

    def ending(self, state: Inside, shortest: Callable[[Inside], bytes]) -> bytes | None:
        """Follow the shortest ending. Where it would repeat something, take the best other byte and start anew."""
        automaton, text = self.automaton, bytearray()
        while not automaton.moves(state).is_complete:
            if not (planned := shortest(state)):
                return None
            for byte in planned:
                if not (self.has_quota or state.risky()):
                    return bytes(text + shortest(state))
                if not automaton.can_finish(after := automaton.step(state, byte)):
                    break
                state = after
                text.append(byte)
            else:
                break
            risky, others = state.risky(), []
            for members, _ in automaton.moves(state).edges:
                fresh = self.vocabulary.filler(members & ~risky) if members & ~risky else b""
                for byte in [*fresh, *byte_values(members & risky).tolist()]:
                    if automaton.can_finish(after := automaton.step(state, byte)):
                        others.append((len(shortest(after)), risky >> byte & 1, byte, after))
            if not others:
                return None
            *_, byte, state = min(others)
            text.append(byte)
        return bytes(text)


class Remembering(Automaton):
    """Its `read` keeps to the rule. Its `moves` do not: they are the grammar's alone, and lead to plain states."""

    referee = Referee

    def __init__(self, root: Node, alphabet: int = EVERY) -> None:
        super().__init__(root, alphabet)
        self._marks: Cache[State, set[Node]] = Cache(capacity=500_000)  # frames

    def moves(self, state: State | Inside) -> Moves:
        return super().moves(state.threads if isinstance(state, Inside) else state)

    def read(self, state: State | Inside, symbols: Iterable[int]) -> Any:
        after = with_memory(state)
        for byte in symbols:
            if not (after := self.step(after, byte)).threads:
                return DEAD
        return after.threads if not after.levels else after if self.can_finish(after) else DEAD

    def marks(self, threads: State) -> set[Node]:
        """The marked punctuation that may come next."""
        if (marks := self._marks.get(threads)) is None:
            marks = {thread[-1][0] for thread in self.unfold_all(threads) if thread} & (OPENERS | FENCES)
            self._marks.keep(threads, marks, size(Inside(threads)))
        return marks

    def step(self, state: Inside, byte: int) -> Inside:
        """The state after one byte, which may still be a dead end."""
        threads, levels, quoting = state
        piece = bytes([byte])
        if not levels and piece not in b"[{":
            return Inside(super().read(threads, piece))
        grown = [
            Level(opener, seen, text if text is None else text + piece, rivals and RIVALS.read(rivals, piece))
            for opener, seen, text, rivals in levels
        ]
        if quoting or piece == b'"':
            quoting = 1 if quoting == 2 else 2 if piece == b"\\" else 1 - quoting if piece == b'"' else 1
        elif piece in b"[{":
            if (OPEN_LIST if piece == b"[" else OPEN_OBJECT) in self.marks(threads):
                grown.append(Level(byte, text=b""))
            elif levels:
                grown.append(Level())
        elif piece in b",:]}":
            opener, seen, text, rivals = grown.pop()
            if rivals and RIVALS.moves(rivals).is_complete:  # a repeat: only threads that do not mind go on
                threads = frozenset(t for t in self.unfold_all(threads) if t and t[-1][0] not in FENCES)
            elif text and piece in b",:" and self.marks(threads) & FENCES and super().read(threads, piece):
                seen |= {rival(text[:-1].strip())}
            if piece in b",:":
                grown.append(Level(opener, seen, b"", seen) if opener and piece == b"," else Level(opener, seen))
        return Inside(super().read(threads, piece), tuple(grown), quoting)

    def can_finish(self, start: Inside) -> bool:
        """Whether there is a way on that leaves every rival behind."""
        todo = [start]
        for _ in range(MAX_SEARCH):
            if not todo:
                return False
            state = todo.pop()
            allowed, risky = next_bytes(self.moves(state)), state.risky()
            if state.threads and (not risky or allowed & ~(risky | COMMA)):  # a comma brings new rivals
                return True
            todo += [self.step(state, byte) for byte in byte_values(allowed).tolist()]
        raise ValueError(f"finding an item that is not a repeat is past the limit of {MAX_SEARCH:,} steps")


def can_be_filled(node: Node) -> bool:
    """Whether the node has a text without repeats."""
    guide = Guide(Grammar(Quota([node]), Remembering), [bytes([byte]) for byte in range(256)], [])
    try:
        guide.closing(guide.start)
    except ValueError:
        return False
    return True


def size(state: Inside) -> int:
    """Roughly what it costs to keep a state in a cache."""
    return 20 + sum(map(len, state.threads)) + sum(len(lv.seen) + len(lv.text or b"") // 16 for lv in state.levels)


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
