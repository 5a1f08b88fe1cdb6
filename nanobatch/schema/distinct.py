"""No key twice in an object, and no item twice under `uniqueItems`: a rule that no grammar can state.

The grammar only marks where the rule holds, with punctuation nodes of its own. While the text is inside such an
object or list, a state also has a *memory*: for each open bracket, a trie of the items or keys written there. The
automaton follows the present item down that trie, for as long as it may still turn out to be a repeat:

    ["tea", "toast", "t      may repeat tea or toast
    ["tea", "toast", "te     may repeat tea. If only "tea" fits from here, this is a dead end, and so is never entered

repeats.py applies the rule to masks and endings.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from nanobatch.schema import numbers
from nanobatch.schema.automaton import Automaton, Moves
from nanobatch.schema.cache import Cache
from nanobatch.schema.nodes import EMPTY, EVERY, Choice, Node, Repeat, Sequence, Symbol, literal
from nanobatch.schema.stacks import ACCEPT, DEAD, Frame, Rewriter, State, interned, push, size
from nanobatch.schema.vocabulary import byte_values

MAX_SEARCH = 20_000  # steps to learn whether an item can still differ from the earlier ones

OPEN_LIST, OPEN_OBJECT = literal("["), literal("{")  # from here on, remember
NEXT, CLOSE_LIST, COLON = literal(", "), literal("]"), literal(": ")  # only after something new
OPENERS, DELIMITERS = {OPEN_LIST, OPEN_OBJECT}, {NEXT, CLOSE_LIST, COLON}
COMMA = 1 << ord(",")


# ---- The items so far ----


class AllFinite(dict[Node, float]):
    def __missing__(self, node: Node) -> float:
        return 0


SPELLINGS = Automaton(EMPTY)  # follows the nodes of `spellings`, which are made as items are written
SPELLINGS.lengths, SPELLINGS.max_stack, SPELLINGS.prefixes = AllFinite(), math.inf, None
ANY_DELIMITER = Symbol(sum(1 << byte for byte in b",]:"))


def spellings(value: Any) -> Node:
    """Any text that JSON holds equal to the value."""
    if isinstance(value, dict) and value:  # the keys in any order; that none comes twice is checked anyway
        member = Choice([Sequence([spellings(key), COLON, spellings(item)]) for key, item in value.items()])
        others = Repeat(Sequence([NEXT, member]), len(value) - 1, len(value) - 1)
        return Sequence([OPEN_OBJECT, member, others, literal("}")])
    if isinstance(value, list):
        items = [part for item in value for part in (NEXT, spellings(item))]
        return Sequence([OPEN_LIST, *items[1:], CLOSE_LIST])
    if isinstance(value, int | float) and not isinstance(value, bool):
        return numbers.spellings(value)
    return literal(json.dumps(value, ensure_ascii=False))


class Seen:
    """A node of a persistent trie: an earlier version of it, and one more item. Its children are made on demand."""

    __slots__ = ("_children", "_next_bytes", "count", "earlier", "is_repeat", "newest")

    def __init__(self, newest: State, earlier: Seen | None) -> None:
        self.newest, self.earlier = newest, earlier
        self.count: int = 1 + (earlier.count if earlier else 0)
        self.is_repeat: bool = ACCEPT in newest or bool(earlier and earlier.is_repeat)
        self._children: dict[int, Seen] | None = None
        self._next_bytes = 0

    def children(self) -> dict[int, Seen]:
        if self._children is not None:
            return self._children
        versions = [self]
        while (earlier := versions[-1].earlier) and earlier._children is None:
            versions.append(earlier)
        children, members_so_far = (earlier.children(), earlier._next_bytes) if earlier else ({}, 0)
        for version in reversed(versions):
            children = dict(children)  # the branches that the new item does not take are shared
            for members, target in SPELLINGS.moves(version.newest).edges:
                members_so_far |= members
                for byte in byte_values(members).tolist():
                    children[byte] = Seen(target, children.get(byte))
            version._next_bytes = members_so_far
            version._children = children
        return children

    def next_bytes(self) -> int:
        return self._next_bytes if self.children() else 0

    def has(self, text: bytes) -> bool:
        """Whether the text, from just after a comma, starts with one of the items."""
        node: Seen | None = self
        for byte in text:
            if node is None or node.is_repeat:
                break
            node = node.children().get(byte)
        return node is not None and node.is_repeat


@lru_cache(maxsize=4096)  # so that rows with equal texts have equal states
def with_item(seen: Seen | None, text: bytes) -> Seen:
    """The trie with the JSON value that starts the text. A path in it goes from one comma to the next delimiter."""
    value, _ = json.JSONDecoder().raw_decode(text.decode().lstrip())
    return Seen(push(Sequence([literal(" "), spellings(value), ANY_DELIMITER])), seen)


# ---- The automaton ----


class Level(NamedTuple):
    """An open bracket."""

    outer: Level | None
    is_checked: bool = False  # False where repeats are allowed
    seen: Seen | None = None
    start: int | None = None  # where the present item or key starts in `Inside.text`; None in a key's value


class Inside(NamedTuple):
    """A state with memory."""

    threads: State
    level: Level | None = None  # the innermost
    text: bytes | None = None  # the outermost item that is being checked, so far
    matches: tuple[Seen, ...] = ()  # for each level whose item may still be a repeat, the place in its trie
    quoting: int = 0  # 1 in a string, and 2 there after a backslash

    def risky(self) -> int:
        """The bytes with which some earlier item goes on."""
        risky = 0
        for match in self.matches:
            risky |= match.next_bytes()
        return risky


LocalKey = tuple[State, tuple[Seen, ...], int]


def with_memory(state: State | Inside) -> Inside:
    return state if isinstance(state, Inside) else Inside(state)


def without_memory(state: State | Inside) -> State:
    return state.threads if isinstance(state, Inside) else state


def next_bytes(moves: Moves) -> int:
    return sum(members for members, _ in moves.edges)


def counts_items(node: Node) -> bool:
    """Whether the node is the repeat of a comma and an item (or a member), all distinct."""
    return isinstance(node, Repeat) and isinstance(node.body, Sequence) and node.body.parts[:1] == [NEXT]


def without_item_counts(node: Node, at: int, room: float) -> Frame:
    return (node, min(at, 1), min(room, 1)) if counts_items(node) else (node, at, room)


class Remembering(Automaton):
    """Its `read` keeps to the rule. Its `moves` do not: they are the grammar's alone, and lead to plain states."""

    marked = frozenset(OPENERS | DELIMITERS)

    def __init__(self, root: Node, alphabet: int = EVERY) -> None:
        super().__init__(root, alphabet)
        self._marks: Cache[State, set[Node]] = Cache(capacity=200_000)
        self._dead_ends: Cache[LocalKey, bool] = Cache(capacity=200_000)
        self._without_counts = Rewriter(without_item_counts)

    def moves(self, state: State | Inside) -> Moves:
        return super().moves(without_memory(state))

    def read(self, state: State | Inside, symbols: Iterable[int]) -> Any:
        after = with_memory(state)
        for byte in symbols:
            if not (after := self.step(after, byte)).threads:
                return DEAD
        if after.level is None:
            return after.threads
        return after if self.can_finish(after) else DEAD

    def marks(self, threads: State) -> set[Node]:
        """The marked punctuation that may come next."""
        if (marks := self._marks.get(threads)) is None:
            marks = {thread[0] for thread in self.unfold_all(threads)} & self.marked
            self._marks.keep(threads, marks, size(threads))
        return marks

    def step(self, state: Inside, byte: int) -> Inside:
        """The state after one byte, which may still be a dead end."""
        threads, level, text, matches, quoting = state
        piece = bytes([byte])
        if level is None and piece not in b"[{":
            return Inside(super().read(threads, piece))
        text = None if text is None else text + piece
        if matches:
            matches = tuple([child for match in matches if (child := match.children().get(byte))])
        if quoting == 2:
            quoting = 1
        elif piece == b'"':
            quoting = 1 - quoting
        elif quoting:
            quoting = 2 if piece == b"\\" else 1
        elif piece in b"[{":
            if (OPEN_LIST if piece == b"[" else OPEN_OBJECT) in self.marks(threads):
                text = text or b""
                level = Level(level, True, start=len(text))
            elif level:
                level = Level(level)
        elif level and piece in b",:]}":
            return self.end_item(Inside(threads, level, text, matches), level, piece)
        return Inside(super().read(threads, piece), level, text, matches, quoting)

    def end_item(self, state: Inside, level: Level, delimiter: bytes) -> Inside:
        """The rest of a step that reads a comma, a colon or a closing bracket."""
        threads, _, text, matches, _ = state
        outer, is_checked, seen, start = level
        is_repeat = any(match.is_repeat for match in matches)
        if is_repeat:  # only the threads that allow repeats go on
            threads = interned(thread for thread in self.unfold_all(threads) if thread[0] not in DELIMITERS)
            matches = tuple(match for match in matches if not match.is_repeat)
        after = super().read(threads, delimiter)
        if after and text and start is not None and delimiter in b",:" and self.marks(threads) & DELIMITERS:
            seen = with_item(seen, text[start:])
        if start == 0:  # no outer level needs the text
            text = None
        if delimiter in b"]}":
            return Inside(after, outer, text, matches)
        if delimiter == b":" or not is_checked:
            return Inside(after, Level(outer, is_checked, seen), text, matches)
        text = text or b""
        return Inside(after, Level(outer, True, seen, len(text)), text, (*matches, seen) if seen else matches)

    def local_key(self, state: Inside) -> LocalKey:
        """All that matters up to the next bracket or delimiter. A fact about that stretch holds for later items too."""
        return self._without_counts(state.threads), state.matches, state.quoting

    def can_finish(self, state: Inside) -> bool:
        """Whether there is a way on that repeats nothing."""
        return self.search(state)[0] if state.matches else bool(state.threads)

    def search(self, start: Inside) -> tuple[bool, bool]:
        """`can_finish`, depth first; and whether the answer depends on the local key alone."""
        todo, is_local = [(start, False)], True
        for _ in range(2 * MAX_SEARCH):
            if not todo:
                return False, is_local
            state, is_exhausted = todo.pop()
            if is_exhausted:
                if is_local:
                    self._dead_ends.keep(self.local_key(state), True, size(state.threads))
                continue
            if not state.threads:
                continue
            is_local &= state.level is start.level
            allowed, risky = next_bytes(self.moves(state)), state.risky()
            if not risky or allowed & ~(risky | COMMA):  # after a comma, the next item may have to be a repeat
                return True, is_local
            if self.local_key(state) not in self._dead_ends:
                todo.append((state, True))
                todo += [(self.step(state, byte), False) for byte in byte_values(allowed).tolist()]
        raise ValueError(f"finding an item that is not a repeat is past the limit of {MAX_SEARCH:,} steps")
