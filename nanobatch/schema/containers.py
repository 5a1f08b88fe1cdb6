"""What stands between the brackets of a JSON array or object, given the nodes for its items or members.

Each is a small state machine over whole values: how many have been written, and which may come next.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nanobatch.schema.cache import Key
from nanobatch.schema.nodes import EMPTY, Choice, Node, Repeat, Sequence, literal

COMMA = literal(", ")


class States(dict[Key, Choice]):
    """A node for each state, created empty. `fill` then gives each its options."""

    def __init__(self) -> None:
        self.unfilled: list[Key] = []

    def __missing__(self, state: Key) -> Choice:
        self.unfilled.append(state)
        return self.setdefault(state, Choice([]))

    def fill(self, start: Key, options_of: Callable[[Key], Iterator[Node]], spend: Callable[[int], None]) -> Node:
        first = self[start]
        for state in self.unfilled:
            self[state].options = list(options_of(state))
            spend(1 + len(self[state].options))
        return first


class Tally(NamedTuple):
    """How many items must match a `contains`."""

    least: int
    most: float


@dataclass
class Items:
    item: Callable[[int, tuple[bool, ...]], Node]  # for its index, and whether it counts towards each tally
    n_listed: int  # from this index on, all items are alike
    least: int
    most: float
    tallies: list[Tally]
    comma: Node
    states: States[tuple[int, tuple[int, ...]]] = field(default_factory=States)

    def node(self, spend: Callable[[int], None]) -> Node:
        return self.states.fill((0, (0,) * len(self.tallies)), self.options, spend)

    def options(self, state: tuple[int, tuple[int, ...]]) -> Iterator[Node]:
        i, counts = state
        tallies = list(zip(counts, self.tallies, strict=True))
        is_met = all(count >= tally.least for count, tally in tallies)
        is_open = [count < tally.most and (count < tally.least or tally.most < math.inf) for count, tally in tallies]
        if i >= self.n_listed and is_met and not any(is_open):  # a counter does the rest
            item = Sequence([self.comma, self.item(i, (False,) * len(counts))])
            yield Repeat(item, max(self.least - i, 0), self.most - i)
            return
        if is_met and self.least <= i:
            yield EMPTY
        following = i + 1 if self.most < math.inf else min(i + 1, max(self.n_listed, self.least))
        for counted in itertools.product(*[(False, True)[: 1 + may] for may in is_open]) if i < self.most else ():
            after = tuple(count + more for count, more in zip(counts, counted, strict=True))
            yield Sequence([self.comma if i else EMPTY, self.item(i, counted), self.states[following, after]])


@dataclass(eq=False)
class Keys:
    """The keys that are left in one order. Orders that end alike share that end."""

    first: str
    rest: Keys | None


@dataclass
class Members:
    named: dict[str, Node]
    required: set[str]
    least: int
    most: float
    ending: Callable[[int], Node]  # what follows the named members, for how many of them were written
    states: States[tuple[tuple[Keys | None, ...], int]] = field(default_factory=States)

    def node(self, orders: list[list[str]], spend: Callable[[int], None]) -> Node:
        ends: dict[tuple[str, Keys | None], Keys] = {}
        starts = []
        for order in orders:
            keys = None
            for name in reversed(order):
                keys = ends.setdefault((name, keys), Keys(name, keys))
            starts.append(keys)
        return self.states.fill((tuple(dict.fromkeys(starts)), 0), self.options, spend)

    def options(self, state: tuple[tuple[Keys | None, ...], int]) -> Iterator[Node]:
        """A key leads to one state for all the orders that allow it. Else the threads would double at each level."""
        orders, n = state
        left_after: dict[str, list[Keys | None]] = defaultdict(list)
        if len(orders) == 1 and (only := orders[0]):
            left_after[only.first].append(only.rest)
            if only.first not in self.required:
                yield self.states[(only.rest,), n]
        else:
            ways = [list(self.up_to_required(keys)) for keys in orders]
            for keys in filter(None, itertools.chain(*ways)):
                left_after[keys.first].append(keys.rest)
            if any(way[-1] is None for way in ways):
                yield self.ending(n)
        following = n + 1 if self.most < math.inf else min(n + 1, max(self.least, 1))  # as far as it matters
        for name, left in left_after.items() if n < self.most else ():
            after = self.states[tuple(dict.fromkeys(left)), following]
            yield Sequence([COMMA, self.named[name], after] if n else [self.named[name], after])

    def up_to_required(self, keys: Keys | None) -> Iterator[Keys | None]:
        yield keys
        while keys and keys.first not in self.required:
            keys = keys.rest
            yield keys
