"""A pushdown automaton that follows a grammar byte by byte. Read it from `Automaton.read` outwards.

A state is the set of ways for the text to go on. Each is a stack of the nodes that are still to be matched, the next
one on top (stacks.py stores them). After "ab", the regex `(abc){1,3}!` has one:

    top     Sequence a b c      at part 2
            Repeat (abc)        0 more needed, room for 2
            Sequence (...) !    at part 1

The stack gives recursion (JSON within JSON) and the counters keep `{1,5000}` small. States are worked out when
they are first reached and are plain values, so any cache can be emptied at any time. A stack that could never
finish is never started, which is why no allowed token leads to a dead end.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nanobatch.schema.cache import Cache, Value
from nanobatch.schema.nodes import (
    EVERY,
    Choice,
    Junction,
    Node,
    Repeat,
    Sequence,
    Symbol,
    Text,
    literal,
    shortest_lengths,
)
from nanobatch.schema.prefixes import Prefixes
from nanobatch.schema.stacks import ACCEPT, DEAD, DONE, Frame, Merger, State, Thread, enter, push, single

MAX_CHOICES = 20_000
MAX_THREADS = 100_000  # in one state
MAX_STACK = 400  # a stack this deep takes the shortest way on, so that JSON stays shallow enough to parse


Way = tuple[Frame, ...]  # what replaces a frame: none, one or two frames, the top one last


TERMINALS = (Symbol, Text)


class Moves(NamedTuple):
    is_complete: bool  # whether the text may end here
    edges: list[tuple[int, State]]  # disjoint sets of symbols, each with the state that it leads to


def partition(items_of_set: dict[int, list[Value]]) -> list[tuple[int, list[Value]]]:
    """Cut overlapping sets into disjoint ones, each with the items of all the sets that cover it."""
    pieces: list[tuple[int, list[Value]]] = []
    covered = 0
    for members, items in items_of_set.items():
        if members & covered:
            inside = [(piece & members, old + items) for piece, old in pieces if piece & members]
            pieces = inside + [(piece & ~members, old) for piece, old in pieces if piece & ~members]
        if members & ~covered:
            pieces.append((members & ~covered, items))
        covered |= members
    return pieces


class Lengths(dict[Node, float]):
    """For each node, the length of its shortest text."""

    def __init__(self, root: Node, alphabet: int) -> None:
        super().__init__(shortest_lengths(root, alphabet))
        self.alphabet = alphabet

    def __missing__(self, node: Node) -> float:  # in a state from another automaton, whose tries have their own nodes
        self.update(shortest_lengths(node, self.alphabet))
        return self[node]


class Automaton:
    """Follows a grammar one symbol at a time, keeping to the texts that the alphabet can write."""

    marked: frozenset[Node] = frozenset()  # Text nodes that a subclass looks for, and that must stay whole

    def __init__(self, root: Node, alphabet: int = EVERY) -> None:
        self.alphabet = alphabet
        self.lengths: dict[Node, float] = Lengths(root, alphabet)
        self.start = push(root) if self.lengths[root] < math.inf else DEAD
        self.work = 0  # threads followed so far, for callers that set a limit
        self.max_stack: float = MAX_STACK
        self._moves: Cache[State, Moves] = Cache(capacity=500_000)  # in hundreds of bytes
        self._shortest: Cache[Node, Way] = Cache(capacity=200_000)
        self.merger = Merger()
        self.prefixes: Prefixes | None = Prefixes(self.lengths, self.marked)

    def unfold(self, frame: Frame, factor: bool = False) -> list[Way]:
        """The ways to replace a frame by smaller ones, without those that could never finish."""
        node, at, room = frame
        lengths = self.lengths
        ways: list[Way] = []
        match node:
            case Sequence():
                rest = ((node, at + 1, 0),) if at + 1 < len(node.parts) else ()
                ways.append((*rest, enter(node.parts[at])) if node.parts else ())
            case Choice():
                options = self.prefixes.options(node) if factor and self.prefixes else node.options
                ways += [(enter(option),) for option in options if lengths[option] < math.inf]
            case Repeat():
                if at == 0:
                    ways.append(())
                if room > 0 and lengths[node.body] < math.inf:
                    ways.append(((node, max(at - 1, 0), room - 1), enter(node.body)))
            case Junction():
                if node.is_final:
                    ways.append(())
                for label, target in node.edges:
                    if lengths[label] < math.inf and lengths[target] < room:
                        ways.append(((target, 0, room - 1), enter(label)))
        return ways

    def shortest_way(self, frame: Frame) -> Way:
        if (way := self._shortest.get(frame[0])) is None:
            way = min(self.unfold(frame), key=lambda way: [self.lengths[node] for node, _, _ in way])
            if isinstance(frame[0], Choice):  # it may have thousands of options
                self._shortest.keep(frame[0], way)
        return way

    def unfold_all(self, state: State, factor_last: bool = True) -> list[Thread]:
        """Unfold the threads until each has a Symbol or a Text on top.

        Wide choices become tries. Without `factor_last`, not one that ends the text.
        """
        ready, todo = [], list(state)
        room_seen: dict[tuple[Node, int, State], float] = {}
        popped: set[State] = set()
        while todo:
            node, at, room, below = thread = todo.pop()
            if isinstance(node, TERMINALS):
                ready.append(thread)
                continue
            if room_seen.get((node, at, below), -1) >= room:  # nothing new, as after an empty turn of `(a?)*`
                continue
            room_seen[node, at, below] = room
            top, factor = (node, at, room), factor_last or below is not DONE
            for way in self.unfold(top, factor) if below.depth + 1 < self.max_stack else [self.shortest_way(top)]:
                if len(way) == 2:
                    todo.append((*way[1], single((*way[0], below))))
                elif way:
                    todo.append((*way[0], below))
                elif below not in popped:
                    popped.add(below)
                    todo += below
            if len(room_seen) + len(ready) + len(todo) > MAX_THREADS:
                raise ValueError(f"the constraint is too ambiguous: past the limit of {MAX_THREADS:,} ways to go on")
        self.work += len(room_seen) + len(ready)
        return ready

    def moves(self, state: State) -> Moves:
        if known := self._moves.get(state):
            return known
        work = self.work
        moves = self.moves_of(self.unfold_all(state))
        return self._moves.keep(state, moves, 4 * (1 + len(moves.edges) + self.work - work))

    def moves_of(self, threads: list[Thread]) -> Moves:
        """Read the Symbol or Text on top of each thread."""
        merging = self.merger.work
        after: dict[int, list[Thread]] = defaultdict(list)
        for node, at, _, below in threads:
            if isinstance(node, Text):
                after[1 << node.symbols[at]] += [(node, at + 1, 0, below)] if at + 1 < len(node.symbols) else below
            elif isinstance(node, Symbol):
                after[node.members & self.alphabet] += below
        edges = [(symbols, self.merger.merged(target)) for symbols, target in partition(after)]
        self.work += self.merger.work - merging
        return Moves(ACCEPT in threads, edges)

    def read(self, state: State, symbols: Iterable[int]) -> State:
        """The state after these symbols; DEAD if they do not fit."""
        for symbol in symbols:
            for members, target in self.moves(state).edges:
                if members >> symbol & 1:
                    state = target
                    break
            else:
                return DEAD
        return state

    def accepts(self, symbols: Iterable[int]) -> bool:
        return self.moves(self.read(self.start, symbols)).is_complete


class Grammar:
    """A set of texts, the same for every tokenizer."""

    def __init__(self, root: Node, kind: type[Automaton] = Automaton) -> None:
        self.root = root
        self.automaton = kind(root)
        self.automaton.moves(self.automaton.start)  # a first state that is too large is refused now

    def matches(self, text: str) -> bool:
        if not isinstance(text, str):
            raise ValueError(f"the text to match must be a string, not {type(text).__name__}")
        return self.automaton.accepts(text.encode(errors="surrogatepass"))

    def can_start_with_space(self) -> bool:
        return bool(self.automaton.read(self.automaton.start, b" "))

    def after_space(self, optional: bool, space: str = " ") -> Grammar:
        """The same texts, after some white space."""
        return Grammar(Sequence([Repeat(literal(space), 0 if optional else 1, 1), self.root]), type(self.automaton))


def from_choices(choices: list[str] | tuple[str, ...]) -> Grammar:
    """The grammar of exactly these texts."""
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(text, str) for text in choices):
        raise ValueError(f"choices must be a list of one or more strings, not {choices!r:.80}")
    if len(choices) > MAX_CHOICES:
        raise ValueError(f"{len(choices):,} choices are past the limit of {MAX_CHOICES:,}")
    try:
        return Grammar(Choice([literal(text) for text in dict.fromkeys(choices)]))
    except ValueError as error:
        raise ValueError(f"choices: {error}") from None
