"""Constrained decoding: from a regex to a finite-state machine (FSM) to a mask over tokens.

    fsm = FSM(r"(yes|no)!", tokenizer.token_bytes, tokenizer.eos_ids)
    state = fsm.start
    logits[~fsm.mask(state, len(logits))] = -inf  # before sampling
    state = fsm.advance(state, token)             # after it

It takes three steps, one for each section below:

    1. regex -> NFA   a graph whose paths spell the valid texts (Thompson's construction)
    2. NFA -> DFA     a state is the set of nodes that the text so far can have reached (subset construction)
    3. DFA -> mask    a token is allowed if the DFA can read all its bytes

The machine reads bytes and not characters, because a token may hold half a character.
nanobatch/schema/ does the same for JSON Schema and grammars, and is tested against this file.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

re_parser = import_module("re._parser")  # Python's own. It gives a list of (operator, argument)
Ranges = list[tuple[int, int]]  # a set of characters, as (first, last) code points
LAST = 0x10FFFF  # the last code point
MAX_SIZE = 300_000  # of an NFA, roughly in edges

# ------------------------------------------------------------------------------------------------- 1. regex -> NFA


@dataclass(eq=False, repr=False)
class NFANode:
    edges: list[tuple[range, "NFANode"]] = field(default_factory=list)  # taken on one of these bytes
    epsilon: list["NFANode"] = field(default_factory=list)  # taken without reading anything


class NFA:
    """It is built from back to front: each method gets the node to go on to, and returns the node to start from."""

    def __init__(self, pattern: str) -> None:
        parsed = re_parser.parse(pattern)
        if parsed.state.flags != re.UNICODE:
            raise ValueError("constrain.py does not support flags such as (?i)")
        self.size = 0
        self.accept = NFANode()
        self.start = self.build(parsed, self.accept, at_start=True)

    def build(self, items: Any, end: NFANode, at_start: bool = False) -> NFANode:
        self.grow(1 + len(items))
        for i, (operator, argument) in reversed(list(enumerate(items))):
            is_first = at_start and i == 0
            match str(operator):
                case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":  # a  [^a]  .  [a-z]
                    end = self.one_of(characters(operator, argument), end)
                case "BRANCH":  # a|b
                    end = NFANode(epsilon=[self.build(branch, end, is_first) for branch in argument[1]])
                case "SUBPATTERN" if not (argument[1] or argument[2]):  # (a), without flags
                    end = self.build(argument[3], end, is_first)
                case "MAX_REPEAT" | "MIN_REPEAT":  # a*  a+  a?  a{2,5}
                    end = self.repeat(argument[0], argument[1], argument[2], end)
                case "AT" if "BEGINNING" in str(argument) and is_first:  # ^
                    pass  # the whole text must match anyway
                case "AT" if "END" in str(argument) and end is self.accept:  # $
                    pass
                case _:
                    raise ValueError("constrain.py supports only characters, classes, |, groups, repeats and outer ^ $")
        return end

    def repeat(self, least: int, most: int, body: Any, end: NFANode) -> NFANode:
        if most == re_parser.MAXREPEAT:  # a loop: go round again, or leave
            start = NFANode()
            start.epsilon = [self.build(body, start), end]
        else:  # a chain of optional copies
            start = end
            for _ in range(most - least):
                start = NFANode(epsilon=[self.build(body, start), end])
        for _ in range(least):
            start = self.build(body, start)
        return start

    def one_of(self, ranges: Ranges, end: NFANode) -> NFANode:
        """Any one of these characters: a path of one to four bytes."""
        start = NFANode()
        for first, last in ranges:
            for lead, *rest in utf8_ranges(first, last):
                node = end
                for values in reversed(rest):
                    node = NFANode(edges=[(values, node)])
                start.edges.append((lead, node))
                self.grow(1 + len(rest))
        if not start.edges:  # refused, so that every node leads to `accept`: there are no dead ends
            raise ValueError("a character class matches nothing")
        return start

    def grow(self, n: int) -> None:
        self.size += n
        if self.size > MAX_SIZE:
            raise ValueError(f"its NFA is past the limit of {MAX_SIZE:,} edges")


def characters(operator: Any, argument: Any, negated: bool = False) -> Ranges:
    """The characters that a parsed literal, dot or class matches. `negated` is for the members of [^...]."""
    match str(operator):
        case "LITERAL":
            return [(argument, argument)]
        case "RANGE":
            return [argument]
        case "NOT_LITERAL":
            return complement([(argument, argument)])
        case "ANY":
            return complement([(ord("\n"), ord("\n"))])
        case "CATEGORY" if str(argument) == "CATEGORY_DIGIT" and not negated:
            return [(ord("0"), ord("9"))]  # `re` takes the digits of every script, but nobody means those
        case "CATEGORY":  # such as CATEGORY_NOT_WORD, which is \W
            letter = str(argument).split("_")[-1][0].lower()
            return category(letter.upper() if "NOT" in str(argument) else letter)
    negated = str(argument[0][0]) == "NEGATE"
    members = argument[1:] if negated else argument
    ranges = [pair for kind, value in members for pair in characters(kind, value, negated)]
    return complement(ranges) if negated else ranges


def complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for first, last in [*sorted(ranges), (LAST + 1, LAST + 1)]:
        if start < first:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return gaps


@cache
def category(letter: str) -> Ranges:
    """The characters of \\s, \\w, \\D and so on, according to `re`."""
    everything = "".join(map(chr, range(LAST + 1)))
    return [(run.start(), run.end() - 1) for run in re.finditer(rf"\{letter}+", everything)]


def utf8_ranges(first: int, last: int) -> Iterator[list[range]]:
    """Cut a range of characters into pieces in which each byte varies on its own: à-ÿ is [C3][A0-BF]."""
    if 0xD800 <= first <= last <= 0xDFFF:  # UTF-8 has no surrogates
        return
    cuts = [0x80, 0x800, 0xD800, 0xE000, 0x10000]  # where the number of bytes changes, and around the surrogates
    for block in (64, 64**2, 64**3):  # each byte after the first holds six bits
        if first >= 0x80 and first // block != last // block:
            cuts += [first + -first % block, (last + 1) // block * block]  # whole blocks lie between these two
    for cut in cuts:
        if first < cut <= last:
            yield from utf8_ranges(first, cut - 1)
            yield from utf8_ranges(cut, last)
            return
    lows, highs = chr(first).encode(), chr(last).encode()
    yield [range(low, high + 1) for low, high in zip(lows, highs, strict=True)]


# --------------------------------------------------------------------------------------------------- 2. NFA -> DFA

DFAState = frozenset[NFANode]


def closure(nodes: Iterable[NFANode]) -> DFAState:
    """These nodes, and all that they reach without reading anything."""
    found, todo = set(), list(nodes)
    while todo:
        node = todo.pop()
        if node not in found:
            found.add(node)
            todo += node.epsilon
    return frozenset(found)


def transitions(state: DFAState) -> dict[int, DFAState]:
    """For each byte that can come next, the state after it."""
    targets: dict[int, list[NFANode]] = {}
    for node in state:
        for values, target in node.edges:
            for byte in values:
                targets.setdefault(byte, []).append(target)
    close = cache(closure)  # many bytes lead to the same nodes
    return {byte: close(tuple(nodes)) for byte, nodes in targets.items()}


# -------------------------------------------------------------------------------------------------- 3. DFA -> mask


@dataclass
class Trie:
    """The vocabulary as a tree of bytes, so that tokens which begin alike are read once."""

    tokens: list[int] = field(default_factory=list)  # those that end here
    children: dict[int, "Trie"] = field(default_factory=dict)


class FSM:
    """One regex for one vocabulary. Each row keeps its own state, so a batch shares one FSM."""

    def __init__(self, pattern: str, token_bytes: list[bytes], eos_ids: Iterable[int]) -> None:
        try:
            self.nfa = NFA(pattern)
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(f"regex {pattern!r:.80}: {error}") from None
        self.start = closure([self.nfa.start])
        self.token_bytes = token_bytes
        self.eos_ids = list(eos_ids)
        self.trie = Trie()
        for token, piece in enumerate(token_bytes):
            node = self.trie
            for byte in piece:
                node = node.children.setdefault(byte, Trie())
            if piece:  # a special token has no bytes, and is never text
                node.tokens.append(token)
        # A DFA can be huge, so a state is worked out only when a text first reaches it.
        self.transitions = lru_cache(maxsize=16384)(transitions)
        self.mask = lru_cache(maxsize=1024)(self.compute_mask)

    def compute_mask(self, state: DFAState, vocab_size: int) -> NDArray[np.bool_]:
        """For each token, whether it may come next: walk the trie and the DFA in step."""
        allowed = np.zeros(max(vocab_size, len(self.token_bytes)), bool)
        todo = [(self.trie, state)]
        while todo:
            node, at = todo.pop()
            for token in node.tokens:
                allowed[token] = True
            after = self.transitions(at)
            todo += [(child, after[byte]) for byte, child in node.children.items() if byte in after]
        allowed[self.eos_ids] = self.nfa.accept in state  # EOS may follow a valid text, and no other
        if not allowed.any():
            raise ValueError("the regex needs a byte that no token of this vocabulary has")
        return allowed[:vocab_size]

    def advance(self, state: DFAState, token: int) -> DFAState:
        """The state after a token that the mask allows."""
        for byte in self.token_bytes[token]:
            state = self.transitions(state)[byte]
        return state
