"""Grammars: six kinds of node that describe the valid texts.

A set of bytes or characters is an int with one bit for each. So | is union, & intersection and ~ complement.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

MAX_CHARACTERS = 100_000  # in a regex, and in the shortest text of any part of a grammar


@dataclass(eq=False, slots=True)
class Symbol:
    """Any one member of a set."""

    members: int


@dataclass(eq=False, slots=True)
class Text:
    """Exactly these symbols, at least one."""

    symbols: bytes | tuple[int, ...]


@dataclass(eq=False, slots=True)
class Sequence:
    parts: list[Node]


@dataclass(eq=False, slots=True, repr=False)  # written out, shared parts would make it exponentially long
class Choice:
    """Any of the options. They can be filled in later, which is how a grammar refers to itself."""

    options: list[Node]


@dataclass(eq=False, slots=True)
class Repeat:
    body: Node
    least: int = 0
    most: float = math.inf


@dataclass(eq=False, slots=True, repr=False)
class Junction:
    """A state of a finite automaton, to be left along at most `most` edges in all: a pattern with a length limit."""

    is_final: bool
    most: float = math.inf
    edges: list[tuple[Node, Junction]] = field(default_factory=list)


Node = Symbol | Text | Sequence | Choice | Repeat | Junction
Spell = Callable[[int], Node]  # how to write one character of a set; `Symbol` leaves it a character
EMPTY = Sequence([])  # matches the empty text
NOTHING = Choice([])  # matches no text at all
EVERY = -1  # the set with every bit


def span(first: int, last: int) -> int:
    """The set of the symbols from first to last, both included."""
    return (1 << last + 1) - (1 << first)


def literal(text: str) -> Node:
    try:
        return Text(text.encode()) if text else EMPTY
    except UnicodeEncodeError:
        raise ValueError(f"{text[:80]!r} has a lone surrogate, which UTF-8 cannot write") from None


@lru_cache(maxsize=512)
def utf8(characters: int) -> Node:
    """The bytes of any one of these characters. Overlong forms and surrogates are left out."""
    last = characters.bit_length() - 1
    if characters > 0 and characters == 1 << last and last < 0x110000 and not 0xD800 <= last <= 0xDFFF:
        return literal(chr(last))
    ascii_part = Symbol(characters & span(0, 0x7F))
    return Choice([ascii_part, _beyond_ascii(characters >> 0x80)]) if characters >> 0x80 else ascii_part


@lru_cache(maxsize=64)
def _beyond_ascii(shifted: int) -> Node:
    characters = shifted << 0x80
    two = _utf8_bytes(characters & span(0x80, 0x7FF), 0xC0, 1)
    three = _utf8_bytes(characters & span(0x800, 0xFFFF) & ~span(0xD800, 0xDFFF), 0xE0, 2)
    four = _utf8_bytes(characters & span(0x10000, 0x10FFFF), 0xF0, 3)
    return Choice([two, three, four])


@lru_cache(maxsize=512)
def _utf8_bytes(characters: int, byte: int, n_more: int) -> Node:
    """Each value from `byte` up picks a block of characters, within which `n_more` bytes pick six bits each."""
    if n_more == 0:
        return Symbol(characters << byte)
    block_size = 64**n_more
    bytes_of_block: dict[int, int] = defaultdict(int)
    while characters:
        if block := characters & span(0, block_size - 1):
            bytes_of_block[block] |= 1 << byte
        characters >>= block_size
        byte += 1
    return Choice([Sequence([Symbol(b), _utf8_bytes(block, 0x80, n_more - 1)]) for block, b in bytes_of_block.items()])


def children(node: Node) -> list[Node]:
    match node:
        case Sequence():
            return node.parts
        case Choice():
            return node.options
        case Repeat():
            return [node.body]
        case Junction():
            return [child for edge in node.edges for child in edge]
        case Symbol() | Text():
            return []
    raise ValueError(wrong_kind(node, "a grammar is made of nodes"))


def wrong_kind(thing: object, wanted: str) -> str:
    name = type(thing).__name__
    return f"{wanted}, not {name}"


def shortest_lengths(root: Node, alphabet: int) -> dict[Node, float]:
    """For each node, the length of its shortest text in this alphabet: infinite if it has none."""

    def measure(node: Node) -> float:
        match node:
            case Sequence():
                return sum(lengths[part] for part in node.parts)
            case Choice():
                return min((lengths[option] for option in node.options), default=math.inf)
            case Symbol():
                return 1 if node.members & alphabet else math.inf
            case Text():
                return len(node.symbols) if missing.isdisjoint(node.symbols) else math.inf
            case Repeat():
                if node.least > node.most:
                    return math.inf
                return min(node.least, MAX_CHARACTERS + 1) * lengths[node.body] if node.least else 0
            case Junction():  # counted in edges, as its limit is
                ways = [1 + lengths[target] for label, target in node.edges if lengths[label] < math.inf]
                steps = 0 if node.is_final else min(ways, default=math.inf)
                return steps if steps <= node.most else math.inf

    missing = {byte for byte in range(256) if not alphabet >> byte & 1}
    nodes = [root]
    parents: dict[Node, list[Node]] = {root: []}
    for node in nodes:
        for child in children(node):
            if child not in parents:
                parents[child] = []
                nodes.append(child)
            parents[child].append(node)

    # The graph has cycles, so start from "no text" and pass each improvement up until there is none.
    lengths = dict.fromkeys(nodes, math.inf)
    queue, queued = deque(reversed(nodes)), set(nodes)
    while queue:
        node = queue.popleft()
        queued.remove(node)
        if (length := measure(node)) < lengths[node]:
            lengths[node] = min(length, MAX_CHARACTERS + 1)
            for parent in parents[node]:
                if parent not in queued:
                    queued.add(parent)
                    queue.append(parent)
    if MAX_CHARACTERS + 1 in lengths.values():
        raise ValueError(f"the constraint asks for a text longer than the limit of {MAX_CHARACTERS:,} bytes")
    return lengths
