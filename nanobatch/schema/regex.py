"""From a parsed regex to nodes.

Python's own parser reads the pattern, so the syntax is exactly Python's. It gives a list of (operator, argument).
"""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import numpy as np

from nanobatch.schema.nodes import EMPTY, EVERY, MAX_CHARACTERS, Choice, Node, Repeat, Sequence, span

MAX_GROUP_DEPTH = 100
MAX_CLASSES = 300  # different ones in a regex
ECMA = re.LOCALE  # a flag that no text pattern can have marks a schema's: write only what JavaScript's classes match
NOT_IN_ECMA = {  # what they lack of Python's
    "ANY": span(0x0D, 0x0D) | span(0x2028, 0x2029),
    "CATEGORY_WORD": span(0x80, 0x10FFFF),
    "CATEGORY_SPACE": span(0x1C, 0x1F) | span(0x85, 0x85),
    "CATEGORY_NOT_SPACE": span(0xFEFF, 0xFEFF),
}

re_parser = importlib.import_module("re._parser")
re_compiler = importlib.import_module("re._compiler")
UNSUPPORTED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional backreference",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


class LooksAround(ValueError):
    """A part of the pattern matches no text of its own, but depends on the text around it."""


def parse_regex(pattern: str) -> Any:
    if len(pattern) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
    try:
        return re_parser.parse(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"invalid syntax: {error}") from None
    except RecursionError:
        raise ValueError(f"its groups nest deeper than the limit of {MAX_GROUP_DEPTH}") from None


def anchor_of(item: Any) -> str | None:
    return str(item[1]) if str(item[0]) == "AT" else None


@dataclass
class Regex:
    """Translates parsed regexes to nodes."""

    spell: Callable[[int], Node]  # how to write one character of a set
    exact: bool = False  # also take what we prefer not to write: digits beyond ASCII, and a newline after `$`
    spelled: dict[tuple[Any, int], Node] = field(default_factory=dict)
    n_classes: int = 0

    def translate(self, parsed: Any, before: Node, after: Node) -> Node:
        """`before` and `after` match the text around the pattern, except where an anchor forbids any."""
        return self.sequence(list(parsed), parsed.state.flags, before, after, depth=0)

    def sequence(self, items: list[Any], flags: int, before: Node | None, after: Node | None, depth: int) -> Node:
        """`before` is None where the items do not start the pattern, and `after` where they do not end it."""
        if depth > MAX_GROUP_DEPTH:
            raise ValueError(f"its groups nest deeper than the limit of {MAX_GROUP_DEPTH}")
        while before and items and anchor_of(items[0]) in ("AT_BEGINNING", "AT_BEGINNING_STRING"):
            before, items = EMPTY, items[1:]
        while after and items and anchor_of(items[-1]) in ("AT_END", "AT_END_STRING"):
            takes_newline = self.exact and after is not EMPTY and anchor_of(items[-1]) == "AT_END"
            after, items = Repeat(self.spell(1 << ord("\n")), 0, 1) if takes_newline else EMPTY, items[:-1]
        if self.exact and flags & re.MULTILINE:
            raise LooksAround("the flag (?m) needs schema/lookaround.py here")
        if not items:
            return Sequence([before or EMPTY, after or EMPTY])
        last = len(items) - 1
        parts = [
            self.item(item, flags, before if i == 0 else None, after if i == last else None, depth)
            for i, item in enumerate(items)
        ]
        return parts[0] if len(parts) == 1 else Sequence(parts)

    def item(self, item: Any, flags: int, before: Node | None, after: Node | None, depth: int) -> Node:
        operator, argument = str(item[0]), item[1]
        node: Node
        if operator == "BRANCH":
            return Choice([self.sequence(list(branch), flags, before, after, depth + 1) for branch in argument[1]])
        if operator == "SUBPATTERN":
            _, added, removed, body = argument
            flags &= ~(removed | (re.ASCII if added & re.UNICODE else 0))
            return self.sequence(list(body), flags | added, before, after, depth + 1)
        if operator in ("MAX_REPEAT", "MIN_REPEAT"):  # greedy or lazy, the same whole texts match
            least, most, body = argument
            node = self.sequence(list(body), flags, None, None, depth + 1)
            least = least if body.getwidth()[0] else 0  # a body that can be empty needs no counting up
            node = Repeat(node, least, math.inf if most == re_parser.MAXREPEAT else most)
        elif operator in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            node = self.character((item[0], tuple(argument)) if operator == "IN" else item, flags)
        elif operator in ("ASSERT", "ASSERT_NOT", "FAILURE", "AT"):
            raise LooksAround(
                "a lookahead, a lookbehind, a word boundary or an inner anchor needs schema/lookaround.py"
            )
        else:
            raise ValueError(f"{UNSUPPORTED.get(operator, operator)} is not supported")
        parts = [part for part in (before, node, after) if part and part is not EMPTY]
        return parts[0] if len(parts) == 1 else Sequence(parts)

    def character(self, item: Any, flags: int) -> Node:
        if (item, flags) not in self.spelled:
            self.n_classes += str(item[0]) != "LITERAL"
            if self.n_classes > MAX_CLASSES:
                raise ValueError(f"it is past the limit of {MAX_CLASSES} different character classes")
            self.spelled[item, flags] = self.spell(characters_of(item, flags, self.exact))
        return self.spelled[item, flags]


@lru_cache(maxsize=512)
def characters_of(item: Any, flags: int, exact: bool) -> int:
    """The characters that a parsed literal, dot or class matches."""
    operator, argument = str(item[0]), item[1]
    if flags & re.IGNORECASE and (operator != "LITERAL" or chr(argument) in _cased()):
        # The rules of case have corners, so ask `re` where the flag makes a difference.
        characters = characters_of(item, flags & ~re.IGNORECASE, exact)
        with_flag, without = (set(_finder(item, f).findall(_cased())) for f in (flags, flags & ~re.IGNORECASE))
        return characters ^ sum(1 << ord(character) for character in with_flag ^ without)
    lacking = NOT_IN_ECMA.get(str(argument) if operator == "CATEGORY" else operator)
    if lacking and flags & ECMA and not exact and not (operator == "ANY" and flags & re.DOTALL):
        return characters_of(item, flags & ~ECMA, exact) & ~lacking
    if operator == "ANY":
        return EVERY if flags & re.DOTALL else ~(1 << ord("\n"))
    if operator == "LITERAL":
        return span(argument, argument)
    if operator == "NOT_LITERAL":
        return ~span(argument, argument)
    if operator == "RANGE":
        return span(*argument)
    if operator == "CATEGORY":
        name = str(argument)
        if name == "CATEGORY_DIGIT" and not exact:
            return span(ord("0"), ord("9"))
        characters = _category(name.rpartition("_")[2][0].lower(), flags & re.ASCII)
        return ~characters if "NOT" in name else characters
    is_negated = str(argument[0][0]) == "NEGATE"
    characters = 0
    for member in argument[is_negated:]:
        characters |= characters_of(member, flags, exact or is_negated)  # [^\d] must bar every digit
    return ~characters if is_negated else characters


def _finder(item: Any, flags: int) -> Any:
    state = re_parser.State()
    state.flags = flags & ~(ECMA | (re.UNICODE if flags & re.ASCII else 0))
    return re_compiler.compile(re_parser.SubPattern(state, [item]))


def _all_characters() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _cased() -> str:
    return "".join(c for c in _all_characters()[:0x20000] if c.lower() != c or c.upper() != c)


@cache
def _category(letter: str, flags: int) -> int:
    """The characters of \\d, \\s or \\w."""
    return sum(span(run.start(), run.end() - 1) for run in re.finditer(rf"\{letter}+", _all_characters(), flags))
