"""A context-free grammar's rules, rewritten so that the automaton can follow them. The texts stay the same.

The automaton reads top down, with a stack for each way to go on. Two habits of grammar writers defeat that:

    left recursion    sum ::= sum "+" n | n      never reaches a byte     ->   sum ::= n ("+" n)*
    a common prefix   sum ::= n "+" sum | n      doubles the stacks       ->   sum ::= n ("+" sum | "")
"""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

from nanobatch.schema.nodes import EVERY, Choice, Node, Repeat, Sequence, children, shortest_lengths

MAX_WORK = 150_000  # nodes visited to remove left recursion, and again to find common prefixes
MAX_SHARED = 4  # common prefixes in a row that are looked for inside other rules; there may be no end to them

Parts = list[Node]


def prepare(named: dict[str, Choice]) -> None:
    """Rewrite, in place, the rules that `root` uses."""
    Unrolling(named).run()
    lengths = shortest_lengths(named["root"], EVERY)
    factoring = Factoring(lengths)
    for node in lengths:
        if isinstance(node, Choice):
            node.options = factoring.factored(ways_of(node))
        elif isinstance(node, Repeat) and lengths[node.body] == 0:
            node.least = 0  # a body that can be empty needs no counting up


def parts_of(node: Node) -> Parts:
    return node.parts if isinstance(node, Sequence) else [node]


def joined(parts: Parts) -> Node:
    return parts[0] if len(parts) == 1 else Sequence(parts)


def without_recursion(nodes: Iterable[Node]) -> set[Node]:
    """The nodes from which no rule leads back to itself. A topological sort gets just these done."""
    sorter = graphlib.TopologicalSorter({node: children(node) for node in nodes})
    with suppress(graphlib.CycleError):
        sorter.prepare()
    found: set[Node] = set()
    while ready := sorter.get_ready():
        found.update(ready)
        sorter.done(*ready)
    return found


def ways_of(node: Node) -> list[Parts]:
    if isinstance(node, Choice):
        return [parts_of(option) for option in node.options]
    return [node.parts] if isinstance(node, Sequence) else []


class Factoring:
    """Left factoring: joins the options that start alike. It only saves work, so at its limits it just stops."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.flat = without_recursion(nodes)  # these cannot double the stacks again and again
        self.work = 0

    def factored(self, options: list[Parts], depth: int = 0) -> list[Node]:
        while depth < MAX_SHARED and (hiding := self.hiding_a_common_prefix(options)):
            options = [way for parts in options for way in self.opened(parts, hiding)]
        by_start: dict[Node | None, list[Parts]] = {}
        for parts in options:
            by_start.setdefault(parts[0] if parts else None, []).append(parts)
        factored = []
        for first, *others in by_start.values():
            n = 0  # parts that they all share
            while n < len(first) and all(parts[n : n + 1] == [first[n]] for parts in others):
                n += 1
            if all(len(parts) == n for parts in (first, *others)):
                factored.append(joined(first))
            else:
                rests = self.factored([parts[n:] for parts in (first, *others)], depth + 1)
                factored.append(Sequence([*first[:n], Choice(rests)]))
        return factored

    def hiding_a_common_prefix(self, options: list[Parts]) -> set[Node]:
        """The first parts that start as another does further in: `pair` in `e ::= t | pair`, `pair ::= t "," t`."""
        firsts = dict.fromkeys(parts[0] for parts in options if parts)
        if len(firsts) < 2 or self.flat.issuperset(firsts):
            return set()
        starts = {first: self.starts_of(first) for first in firsts}
        count = Counter(node for nodes in starts.values() for node in nodes)
        outermost = [first for first in firsts if count[first] == 1 and first not in self.flat]
        hiding = {first for first in outermost if any(count[node] > 1 for node in starts[first])}
        return hiding if self.work <= MAX_WORK else set()

    def starts_of(self, first: Node) -> set[Node]:
        """The node, the first part of each of its options, and so on."""
        todo, found = [first], {first}
        while todo and self.work <= MAX_WORK:
            ways = ways_of(todo.pop())
            self.work += 1 + len(ways)
            todo += {parts[0] for parts in ways if parts} - found
            found.update(parts[0] for parts in ways if parts)
        return found

    def opened(self, parts: Parts, hiding: set[Node]) -> list[Parts]:
        if not parts or parts[0] not in hiding or self.work > MAX_WORK:
            return [parts]
        rest = [joined(parts[1:])] if parts[1:] else []  # one node, where the stacks of all the ways meet again
        ways = [way + rest for way in ways_of(parts[0])]
        self.work += len(parts) + sum(map(len, ways))
        return ways


class Unrolling:
    """Turns left recursion into repeats."""

    def __init__(self, named: dict[str, Choice]) -> None:
        self.root = named["root"]
        self.names: dict[Node, str] = {rule: name for name, rule in named.items()}
        self.work = 0

    def run(self) -> None:
        for rule in list(self.names):  # first, and cheaply, each rule that starts with its own name
            assert isinstance(rule, Choice)
            if any(parts_of(option)[:1] == [rule] for option in rule.options):
                self.unroll(rule, through=())
        tried: set[Node] = set()
        while cycle := self.cycle():
            rules = [node for node in cycle if node in self.names and isinstance(node, Choice)]
            untried = [rule for rule in rules if rule not in tried]
            if not untried or self.work > MAX_WORK:
                names = ", ".join(sorted({repr(self.names[rule]) for rule in rules})[:10])
                cause = f"is past the limit of {MAX_WORK:,} steps to remove" if untried else "is not supported"
                raise ValueError(f"the left recursion through {names} {cause}: write it as a repeat")
            tried.add(untried[0])
            self.unroll(untried[0], through=set(cycle))

    def cycle(self) -> list[Node]:
        """Nodes that lead to each other without a byte in between, if there are any."""
        lengths = shortest_lengths(self.root, EVERY)
        self.work += len(lengths)
        starts = {node: children(node) for node in lengths}
        for node, parts in starts.items():
            if isinstance(node, Sequence):
                starts[node] = parts[: next((i + 1 for i, part in enumerate(parts) if lengths[part]), None)]
        try:
            graphlib.TopologicalSorter(starts).prepare()
        except graphlib.CycleError as error:
            return list(error.args[1])
        return []

    def unroll(self, rule: Choice, through: Container[Node]) -> None:
        """rule ::= rule tail | head   ->   rule ::= head tail*"""
        options = [parts for option in rule.options for parts in self.opened(parts_of(option), through, (rule,))]
        head, tail = Choice([]), Choice([])
        for parts in options:
            choice, rest = (tail, parts[1:]) if parts[:1] == [rule] else (head, parts)
            # Tails may follow anyway, so a rule that ends in itself needs only a head there: `e ::= e "+" e | n`
            choice.options.append(Sequence([*rest[:-1], head] if rest[-1:] == [rule] else rest))
        if tail.options:
            rule.options = [Sequence([head, Repeat(tail)])]
            self.names[head] = self.names[rule]

    def opened(self, parts: Parts, through: Container[Node], trail: tuple[Node, ...]) -> Iterator[Parts]:
        """The same texts, with a first part that is on the cycle replaced by what it stands for."""
        self.work += len(parts) + 1
        if not parts or parts[0] in trail or parts[0] not in through or self.work > MAX_WORK:
            yield parts
            return
        first, *rest = parts
        ways: list[Parts]
        if isinstance(first, Repeat):
            more = Repeat(first.body, max(first.least - 1, 0), first.most - 1)
            ways = [[]] * (first.least == 0) + [[first.body, *[more] * (more.most > 0)]] * (first.most > 0)
        else:
            ways = ways_of(first)
        for way in ways:
            yield from self.opened(way + rest, through, (*trail, first))
