"""Wide choices as radix tries, so that a byte costs no more in a large enum or among many optional keys.

    "tea" | "toast" | "jam"      ->      "t" ("ea" | "oast") | "jam"

One level is factored at a time, when a text gets there. Optional keys are a chain of choices, "this key, or the choice
that follows it". Each link reuses the trie of the next, so the whole chain takes linear time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container
from os.path import commonprefix
from typing import Any, NamedTuple

from nanobatch.schema.cache import Value
from nanobatch.schema.nodes import EMPTY, Choice, Node, Sequence, Text

WIDE = 32  # options
MAX_SIZE = 40_000_000  # bytes of new nodes, roughly. Past that, choices stay as they are, which is only slower


class Branch(NamedTuple):
    prefix: Any  # the symbols of a Text; empty for the options that start with none
    rest: Node
    whole: Node


class Prefixes:
    def __init__(self, lengths: dict[Node, float], unsplit: Container[Node]) -> None:
        self.lengths, self.unsplit = lengths, unsplit
        self.widths: dict[Choice, int] = {}
        self.branches: dict[Choice, list[Branch]] = {}
        self.size = 0

    def options(self, choice: Choice) -> list[Node]:
        """Options for the same texts as the choice's own, but few."""
        if (width := self.widths.get(choice)) is None:
            width = bottom_up(choice, self.widths, self.width)
        if width <= WIDE or (self.size > MAX_SIZE and choice not in self.branches):
            return choice.options
        return [branch.whole for branch in bottom_up(choice, self.branches, self.factored)]

    def width(self, choice: Choice) -> int:
        """How many options it has, with those of the choices among them."""
        widths = [self.widths.get(option, 1) if isinstance(option, Choice) else 1 for option in choice.options]
        return min(sum(widths), WIDE + 1)

    def factored(self, choice: Choice) -> list[Branch]:
        by_first: dict[int | None, list[Branch]] = defaultdict(list)
        for option in dict.fromkeys(choice.options):
            if self.lengths[option] < math.inf:
                inner = self.branches.get(option) if isinstance(option, Choice) else None
                for branch in inner or [self.split(option)]:
                    by_first[branch.prefix[0] if branch.prefix else None].append(branch)
        self.size += 100 + 8 * len(by_first)
        return [self.joined(branches) for branches in by_first.values()]

    def split(self, option: Node) -> Branch:
        rest: list[Node] = []
        first = option
        while isinstance(first, Sequence) and first.parts:
            rest = first.parts[1:] + rest
            first = first.parts[0]
        if not isinstance(first, Text) or first in self.unsplit:
            return Branch(b"", option, option)
        return Branch(first.symbols, self.sequence(b"", rest), option)

    def joined(self, branches: list[Branch]) -> Branch:
        if len(branches) == 1:
            return branches[0]
        prefix = commonprefix([tuple(branch.prefix) for branch in branches])
        rests = [self.sequence(branch.prefix[len(prefix) :], [branch.rest]) for branch in branches]
        rest = Choice(rests)
        self.add(rest, min(self.lengths[option] for option in rests))
        if not prefix:
            self.widths[rest] = 1  # there is nothing more to factor
        return Branch(prefix, rest, self.sequence(prefix, [rest]))

    def sequence(self, symbols: Any, parts: list[Node]) -> Node:
        parts = [part for part in parts if part is not EMPTY]
        if symbols:
            parts.insert(0, self.add(Text(symbols), len(symbols)))
            self.size += 8 * len(symbols)
        if len(parts) == 1:
            return parts[0]
        return self.add(Sequence(parts) if parts else EMPTY, sum(self.lengths[part] for part in parts))

    def add(self, node: Node, length: float) -> Node:
        self.lengths[node] = length
        self.size += 200
        return node


def bottom_up(root: Choice, known: dict[Choice, Value], compute: Callable[[Choice], Value]) -> Value:
    """Compute a value for the choice, and first for the choices among its options. Chains are too long to recurse."""
    todo, opened = [root], set()
    while root not in known:
        choice = todo.pop()
        if choice in known:
            continue
        if choice in opened:
            known[choice] = compute(choice)
        else:
            opened.add(choice)
            todo.append(choice)
            todo += [option for option in choice.options if isinstance(option, Choice) and option not in opened]
    return known[root]
