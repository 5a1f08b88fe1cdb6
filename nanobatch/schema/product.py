"""The product of several automata: they run side by side, and a state of the whole is one state of each.

That answers "matches both", "matches this but not that" and "which of these patterns does the key match".
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from nanobatch.schema.automaton import Automaton, partition
from nanobatch.schema.nodes import Junction, Node, Spell
from nanobatch.schema.stacks import DEAD, State

MAX_WORK = 120_000  # steps to build the automaton for one string


@dataclass
class Product:
    """Automata run side by side, as a list of states. The first is the start."""

    matched: list[frozenset[int] | None]  # which watched automata accept; None unless all the required ones do
    edges: list[list[tuple[int, int]]]  # a set of symbols, and the state that it leads to
    work: int

    def node(self, wanted: frozenset[int], spell: Spell, most: float = math.inf) -> Node:
        """The texts of at most `most` symbols that exactly the `wanted` watched automata accept."""
        junctions = [Junction(matched == wanted, most) for matched in self.matched]
        for junction, edges in zip(junctions, self.edges, strict=True):
            junction.edges = [(spell(symbols), junctions[target]) for symbols, target in edges]
        return junctions[0]


def side_by_side(required: list[Node], watched: list[Node]) -> Product:
    automata = [Automaton(node) for node in required + watched]
    states = [tuple(automaton.start for automaton in automata)]
    numbers = {states[0]: 0}
    product = Product([], [], 0)
    for state in states:
        moves = [automaton.moves(part) for automaton, part in zip(automata, state, strict=True)]
        matched = frozenset(i for i, move in enumerate(moves[len(required) :]) if move.is_complete)
        product.matched.append(matched if all(move.is_complete for move in moves[: len(required)]) else None)

        steps: dict[int, list[tuple[int, State]]] = defaultdict(list)
        for i, move in enumerate(moves):
            for symbols, part in move.edges:
                steps[symbols].append((i, part))
        symbols_to: dict[int, int] = defaultdict(int)
        for symbols, parts in partition(steps):
            alive = dict(parts)
            target = tuple(alive.get(i, DEAD) for i in range(len(automata)))
            if all(target[: len(required)]):
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
                symbols_to[numbers[target]] |= symbols
            product.work += len(automata) + symbols.bit_length() // 10_000  # a set such as \w is a long int
        product.edges.append([(symbols, target) for target, symbols in symbols_to.items()])
        if product.work + sum(automaton.work for automaton in automata) > MAX_WORK:
            raise ValueError(f"needs an automaton past the limit of {MAX_WORK:,} steps to build")
    product.work += sum(automaton.work for automaton in automata)
    return product
