"""Regexes with lookahead, lookbehind, word boundaries or anchors anywhere -> a finite automaton.

A lookahead is a *condition* on the rest of the text. `(?!ab)\\w+` starts as `\\w+` with the condition that "ab" does
not come, and after "a" it is `\\w*` with the condition that "b" does not. So a state is a set of *ways*, each a state
of the plain automaton with its open conditions; and a condition is itself such a set, which must or must not match.
A lookbehind is a pattern that runs alongside from the start of the text. Anchors and boundaries are rewritten as these.

Whether a way can still meet its conditions shows only further on, so all the states are built at once, within a limit.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from nanobatch.schema.automaton import Automaton, partition
from nanobatch.schema.nodes import EVERY, NOTHING, Choice, Node, Repeat, Sequence, Spell, Symbol
from nanobatch.schema.product import Product
from nanobatch.schema.regex import MAX_GROUP_DEPTH, Regex, parse_regex
from nanobatch.schema.stacks import DEAD, State, Thread, push

MAX_WORK = 150_000  # steps to build the automaton
MAX_LOOKS = 200

NOT_EMPTY = r"(?:(?<=[\s\S])|(?=[\s\S]))"
MEANINGS = {
    "AT_BEGINNING": r"(?<![\s\S])",
    "AT_BEGINNING_STRING": r"(?<![\s\S])",
    "AT_END": r"(?![\s\S])",
    "AT_END_STRING": r"(?![\s\S])",
    "AT_BOUNDARY": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    "AT_NON_BOUNDARY": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)" + ("" if re.match(r"\B", "") else NOT_EMPTY),  # as of 3.14
}
EXACT_MEANINGS = MEANINGS | {"AT_END": r"(?=\n?(?![\s\S]))"}
MULTILINE_MEANINGS = MEANINGS | {"AT_BEGINNING": r"(?<![^\n])", "AT_END": r"(?![^\n])"}

Conditions = frozenset[tuple[bool, "Ways"]]  # whether it must match, and what
Ways = frozenset[tuple[State, Conditions]]
MATCHED = DEAD  # in a way: its own pattern has matched, and only its conditions are left
ALWAYS: Ways = frozenset({(MATCHED, frozenset())})
NEVER: Ways = frozenset()


def translate(parsed: Any, spell: Spell, exact: bool, is_search: bool) -> Node:
    """The texts that the pattern matches, in a search with any text before or after it."""
    reader = Reader(exact, any_width=is_search)  # a schema's pattern is a search, in ECMA-262
    items = list(parsed) if is_search else [*parsed, *parse_regex(r"\Z")]
    body = reader.regex(exact).sequence(items, parsed.state.flags, None, None, depth=0)
    root = Sequence([Repeat(reader.symbol(EVERY)), body]) if is_search else body
    builder = Builder(reader)
    return Built([builder.product(root).node(frozenset(), spell)], builder.work)


@dataclass(eq=False)
class Built(Sequence):
    work: int  # which counts towards the limit of a schema with many patterns


@dataclass
class Look:
    body: Node
    is_ahead: bool
    must_match: bool
    symbol: Symbol = field(default_factory=lambda: Symbol(0))  # stands for it in the pattern


class Reader:
    """Collects a pattern's sets of characters and its looks, the inner ones first."""

    def __init__(self, exact: bool, any_width: bool) -> None:
        self.any_width = any_width  # whether a lookbehind may vary in width, which `re` refuses
        self.symbols: dict[int, Symbol] = {}
        self.looks: dict[tuple[str, int, bool], Look] = {}
        self.regexes = {exact: LookingRegex(self.symbol, exact, reader=self) for exact in {exact, True}}

    def regex(self, exact: bool) -> LookingRegex:
        return self.regexes[exact]

    def symbol(self, characters: int) -> Symbol:
        return self.symbols.setdefault(characters, Symbol(characters))


@dataclass(kw_only=True)
class LookingRegex(Regex):
    reader: Reader

    def sequence(self, items: list[Any], flags: int, before: Any, after: Any, depth: int) -> Node:
        if depth > MAX_GROUP_DEPTH:
            raise ValueError(f"its groups nest deeper than the limit of {MAX_GROUP_DEPTH}")
        parts = [self.item(item, flags, None, None, depth) for item in items]
        return parts[0] if len(parts) == 1 else Sequence(parts)

    def item(self, item: Any, flags: int, before: Any, after: Any, depth: int) -> Node:
        operator, argument = str(item[0]), item[1]
        if operator == "FAILURE":
            return NOTHING
        if operator == "AT":
            meanings = MULTILINE_MEANINGS if flags & re.MULTILINE else EXACT_MEANINGS if self.exact else MEANINGS
            meaning = list(parse_regex(meanings[str(argument)]))
            return self.sequence(meaning, flags & ~re.IGNORECASE, None, None, depth)
        if operator in ("ASSERT", "ASSERT_NOT"):
            return self.look(argument[1], argument[0] > 0, operator == "ASSERT", flags, depth)
        node = super().item(item, flags, None, None, depth)
        if operator in ("MAX_REPEAT", "MIN_REPEAT") and isinstance(node, Repeat):
            node.least = argument[0]  # a body without width may still fail, so each turn counts
        return node

    def look(self, parsed: Any, is_ahead: bool, must_match: bool, flags: int, depth: int) -> Node:
        if not is_ahead and not self.reader.any_width and len(set(parsed.getwidth())) > 1:
            raise ValueError("invalid syntax: a lookbehind needs a fixed width")
        regex = self.reader.regex(self.exact or not must_match)  # a negated class must exclude all that `re` matches
        key = (repr((parsed, is_ahead, must_match)), flags, regex.exact)
        if key not in self.reader.looks:
            body = regex.sequence(list(parsed), flags, None, None, depth + 1)
            body = body if is_ahead else Sequence([Repeat(self.reader.symbol(EVERY)), body])
            self.reader.looks[key] = Look(body, is_ahead, must_match)
        if len(self.reader.looks) > MAX_LOOKS:
            raise ValueError(f"it is past the limit of {MAX_LOOKS} different lookaheads and lookbehinds")
        return self.reader.looks[key].symbol


Behind = tuple[Ways, ...]  # for each look, where its lookbehind stands


class Builder:
    """Its automaton's symbols are the classes of characters that the pattern tells apart, and then the looks."""

    def __init__(self, reader: Reader) -> None:
        self.looks = list(reader.looks.values())
        self.work = (
            len(reader.symbols) * sum(1 + characters.bit_length() // 10_000 for characters in reader.symbols) // 8
        )
        self.spend(0)
        classes = partition({characters: [symbol] for characters, symbol in reader.symbols.items()})
        self.classes = [characters for characters, _ in classes]
        for symbol in reader.symbols.values():
            symbol.members = 0
        for i, (_, symbols) in enumerate(classes):
            for symbol in symbols:
                symbol.members |= 1 << i
        for i, look in enumerate(self.looks):
            look.symbol.members = 1 << len(classes) + i
        self.settled: dict[tuple[Ways, Behind, bool], Ways] = {}

    def spend(self, steps: int) -> None:
        self.work += steps
        if self.work > MAX_WORK:
            raise ValueError(f"its lookarounds need an automaton past the limit of {MAX_WORK:,} steps to build")

    def product(self, root: Node) -> Product:
        self.automaton = Automaton(Choice([root, *(look.body for look in self.looks)]))
        self.automaton.max_stack = math.inf
        behind: Behind = ()
        for look in self.looks:
            behind += (self.start(look.body, behind, is_ahead=False) if not look.is_ahead else NEVER,)
        states = [(self.start(root, behind, is_ahead=True), behind)]
        numbers, product = {states[0]: 0}, Product([], [], 0)
        behind_after: dict[tuple[Behind, int], Behind] = {}
        for ways, behind in states:
            characters_to: dict[int, int] = defaultdict(int)
            for i, characters in enumerate(self.classes):
                if (behind, i) not in behind_after:
                    behind_after[behind, i] = self.step_behind(behind, i)
                if after := self.step(ways, i, behind_after[behind, i], is_ahead=True):
                    target = (after, behind_after[behind, i])
                    if numbers.setdefault(target, len(states)) == len(states):
                        states.append(target)
                    characters_to[numbers[target]] |= characters
                    self.spend(characters.bit_length() // 50_000)  # a set such as \w is a long int
            product.matched.append(frozenset() if holds_at_end(ways) else None)
            product.edges.append([(characters, target) for target, characters in characters_to.items()])
        return product

    def start(self, node: Node, behind: Behind, is_ahead: bool) -> Ways:
        if self.automaton.lengths[node] == math.inf:
            return NEVER
        return self.settle([(push(node), frozenset())], behind, is_ahead)

    def step_behind(self, behind: Behind, symbol: int) -> Behind:
        after: Behind = ()
        for ways in behind:  # each needs only those inside it, which come before
            running = frozenset(way for way in ways if way[0])  # a match that ended earlier no longer counts
            after += (self.step(running, symbol, after, is_ahead=False),)
        return after

    def step(self, ways: Ways, symbol: int, behind: Behind, is_ahead: bool) -> Ways:
        """The ways after one more character. `behind` has read it already."""
        self.spend(len(ways))
        moved = []
        for state, conditions in ways:
            if not state or (state := self.automaton.read(state, [symbol])):
                later = [(must_match, self.step(rest, symbol, behind, True)) for must_match, rest in conditions]
                if (kept := still_open(later)) is not None:
                    moved.append((state, kept))
        return self.settle(moved, behind, is_ahead)

    def settle(self, ways: list[tuple[State, Conditions]], behind: Behind, is_ahead: bool) -> Ways:
        if (key := (frozenset(ways), behind, is_ahead)) not in self.settled:
            self.settled[key] = self.pass_looks(ways, behind, is_ahead)
        return self.settled[key]

    def pass_looks(self, ways: list[tuple[State, Conditions]], behind: Behind, is_ahead: bool) -> Ways:
        """Pass each look that stands next, which takes no character but adds a condition."""
        seen, matched = set(ways), set()
        threads_of: dict[Conditions, list[Thread]] = defaultdict(list)
        for state, conditions in ways:
            work = self.automaton.work
            is_complete, edges = self.automaton.moves(state)
            self.spend(1 + len(conditions) + (self.automaton.work - work) // 2)
            if is_complete or not state:
                matched.add((MATCHED, conditions))
            for members, target in edges:
                if (i := members.bit_length() - 1 - len(self.classes)) >= 0:
                    kept = still_open([*conditions, (self.looks[i].must_match, self.asked_by(i, behind))])
                    if kept is not None and (target, kept) not in seen:
                        seen.add((target, kept))
                        ways.append((target, kept))
            threads_of[conditions] += state
        if is_ahead and matched >= ALWAYS:
            return ALWAYS
        return frozenset(
            matched | {(self.automaton.merger.merged(some), key) for key, some in threads_of.items() if some}
        )

    def asked_by(self, i: int, behind: Behind) -> Ways:
        """What a look at this place asks of the rest of the text."""
        if self.looks[i].is_ahead:
            return self.start(self.looks[i].body, behind, is_ahead=True)
        ended = frozenset(way for way in behind[i] if not way[0])
        return ALWAYS if ended >= ALWAYS else ended


def still_open(conditions: list[tuple[bool, Ways]]) -> Conditions | None:
    """The conditions that are not yet met; None if one has failed."""
    if any(ways == (NEVER if must_match else ALWAYS) for must_match, ways in conditions):
        return None
    return frozenset(condition for condition in conditions if condition[1] not in (ALWAYS, NEVER))


def holds_at_end(ways: Ways) -> bool:
    return any(
        not state and all(holds_at_end(rest) == must_match for must_match, rest in conditions)
        for state, conditions in ways
    )
