"""Short ways to finish a text. A row asks for one after every token, to learn whether it can still end in time.

An ending may be thousands of bytes long, but the next token changes only its start. So endings are linked lists that
share their tails, and each link remembers how many tokens spell the text from there on.
"""

from __future__ import annotations

import heapq
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakKeyDictionary

from nanobatch.schema.automaton import Automaton
from nanobatch.schema.cache import Cache
from nanobatch.schema.nodes import Node, Repeat, Symbol, Text
from nanobatch.schema.stacks import DONE, State, enter, size
from nanobatch.schema.vocabulary import Vocabulary

BLOCK = 64  # turns of a repeat in one link
SHORT = 24  # bytes. Endings up to this long are compared by their tokens


@dataclass(eq=False, slots=True, repr=False)
class Ending:
    text: bytes
    rest: Ending | None  # None in END alone
    length: int  # in bytes, with the rest
    head: bytes  # its first bytes: as many as a token can have
    checksum: int
    has_mark: bool  # whether the marked node is in it
    n_tokens: dict[int, float] = field(default_factory=dict)  # from this offset in `text` on; infinite if stuck

    def order(self) -> tuple[int, bytes, int]:
        """Shortest first. The checksum breaks ties the same way in every run."""
        return self.length, self.head, self.checksum

    def __bytes__(self) -> bytes:
        link, texts = self, []
        while link.rest:
            texts.append(link.text)
            link = link.rest
        return b"".join(texts)


END = Ending(b"", None, 0, b"", 0, False)
Key = tuple[Node, int, Ending]  # a node, the place in it, and what follows it


class Endings:
    def __init__(self, automaton: Automaton, vocabulary: Vocabulary, mark: Node | None = None) -> None:
        self.automaton, self.vocabulary, self.mark = automaton, vocabulary, mark
        self._of_state: WeakKeyDictionary[State, Ending] = WeakKeyDictionary({DONE: END})
        self._of_frame: Cache[Key, Ending] = Cache(capacity=2_000_000)  # this and the next: in hundreds of bytes
        self._best: Cache[State, Ending] = Cache(capacity=200_000)

    def link(self, text: bytes, rest: Ending, has_mark: bool = False) -> Ending:
        longest = self.vocabulary.longest
        head = (text[:longest] + rest.head)[:longest]
        checksum = zlib.crc32(text, rest.checksum)
        return Ending(text, rest, len(text) + rest.length, head, checksum, has_mark or rest.has_mark)

    # ---- Fewest bytes ----

    def shortest(self, state: State) -> Ending:
        """The shortest text that finishes one of the state's stacks."""
        known = self._of_state
        todo = [state]  # in place of recursion, as stacks can be deep
        while (ending := known.get(state)) is None:
            if todo[-1] in known:
                todo.pop()
            elif missing := [below for *_, below in todo[-1] if below and below not in known]:
                todo += missing
            else:
                endings = [self.of_frame(node, at, known[below]) if below else END for node, at, _, below in todo[-1]]
                known[todo.pop()] = min(endings, key=Ending.order)
        return ending

    def of_frame(self, node: Node, at: int, ending: Ending) -> Ending:
        """The shortest text that finishes the node, put before the ending. It is built from back to front."""
        # Each task is a frame to write, or the key of one whose parts are written, with the text left to put first.
        todo: list[tuple[Node, int] | tuple[Key, bytes, bool]] = [(node, at)]
        while todo:
            task = todo.pop()
            if len(task) == 3:
                key, text, has_mark = task
                ending = self.link(text, ending, has_mark) if text else ending
                self._of_frame.keep(key, ending, 4 + len(text) // 100)
                continue
            node, at = task
            key = (node, at, ending)
            if known := self._of_frame.get(key):
                ending = known
            elif isinstance(node, Symbol):
                todo.append((key, self.vocabulary.filler(node.members), False))
            elif isinstance(node, Text):
                todo.append((key, bytes(node.symbols[at:]), node is self.mark and at == 0))
            elif isinstance(node, Repeat) and at > 1:
                turns = at % BLOCK or BLOCK
                body = self.of_frame(*enter(node.body)[:2], END)
                todo += [(key, bytes(body) * turns, body.has_mark), (node, at - turns)]
            else:
                way = self.automaton.shortest_way((node, at, math.inf))  # if any way fits the room, the shortest does
                todo += [(key, b"", False), *(frame[:2] for frame in reversed(way))]
        return ending

    # ---- Fewest tokens ----

    def best(self, state: State) -> Ending:
        """Fewest bytes is nearly fewest tokens. Among short texts, count: "positive" is one token and "n/a" three."""
        if known := self._best.get(state):
            return known
        endings = [self.shortest(state)]
        if not 0 < endings[0].length <= SHORT:
            return endings[0]
        threads = self.automaton.unfold_all(state, factor_last=False)  # so that each of many labels is compared
        for members, target in self.automaton.moves_of(threads).edges:
            for node, at, _, below in target:
                rest = self.of_frame(node, at, self.shortest(below)) if below else END
                if rest.length < SHORT:
                    endings.append(self.link(self.vocabulary.filler(members), rest))
        best = min(heapq.nsmallest(64, endings, key=Ending.order), key=self.count)
        return self._best.keep(state, best, size(state))

    def walk(self, link: Ending) -> Iterator[tuple[Ending, int, int | None]]:
        """Spell by longest match. For each token: its link, its offset there, and its id; None if no token fits."""
        at = 0
        while link.rest:
            text = link.text + link.rest.head
            while at < len(link.text):
                token = self.vocabulary.longest_match(text, at)
                yield link, at, token
                if token is None:
                    return
                at += len(self.vocabulary.pieces[token])
            at -= len(link.text)
            link = link.rest

    def count(self, ending: Ending) -> float:
        """How many tokens spell it; infinite if none do. Only the part that is new is spelled."""
        new: list[tuple[Ending, int]] = []
        count = 0.0
        for link, at, token in self.walk(ending):
            if token is None or at in link.n_tokens:
                count = link.n_tokens.get(at, math.inf)
                break
            new.append((link, at))
        for link, at in reversed(new):
            count += 1
            link.n_tokens[at] = count
        return count

    def spell(self, ending: Ending, most: int | None = None) -> list[int] | None:
        if self.vocabulary.has_gaps and self.count(ending) == math.inf:
            return None
        return [token for _, _, token in islice(self.walk(ending), most) if token is not None]
