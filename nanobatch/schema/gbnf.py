"""GBNF, the notation for context-free grammars that llama.cpp and vLLM take -> nodes.

    root ::= item ("," item)*    # the whole text
    item ::= [a-z]+ | "(" root ")"

Each rule is a Choice that is created empty and filled in when its definition comes, so rules can refer to each
other in any order. rules.py then puts them in a form that the automaton can follow.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from nanobatch.schema import rules
from nanobatch.schema.automaton import Grammar
from nanobatch.schema.nodes import EMPTY, EVERY, Choice, Node, Repeat, Sequence, literal, span, utf8
from nanobatch.schema.regex import MAX_CLASSES, MAX_GROUP_DEPTH

MAX_TEXT = 1_000_000  # characters
MAX_WORDS = 50_000  # names, strings, classes and operators
MAX_MEMBERS = 20_000  # of all the different classes

WORD = re.compile(
    r"""(?P<space>    [\s\ufeff]+ | \#[^\r\n]* )
      | (?P<name>     [a-zA-Z0-9_-]+ )
      | (?P<string>   " (?: [^"\\] | \\. )*+ " )
      | (?P<set>      \[ (?: [^\]\\] | \\. )*+ \] )
      | (?P<repeat>   [*+?] | \{ [^{}]* \} )
      | (?P<operator> ::= | [|().] )""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
COUNTS = re.compile(r"\{\s*([0-9]{0,9})\s*(?:(,)\s*([0-9]{0,9})\s*)?\}")
ESCAPES = dict(zip("tnrabfv0e", "\t\n\r\a\b\f\v\0\x1b", strict=True))
REPEATS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
STRAY = {
    '"': "this string is never closed",
    "[": "this class is never closed",
    "{": "this repeat is never closed",
    "'": 'a string takes double quotes: "text"',
    **dict.fromkeys("<!", "a token such as <think> or <[7]> is not supported: a grammar describes text"),
    **dict.fromkeys(":=", "a rule is written name ::= ..., and a lookahead (= ...) is not supported"),
}


def from_gbnf(text: str) -> Grammar:
    """The grammar of the texts that the rule `root` describes."""
    if not isinstance(text, str):
        raise ValueError(f"grammar must be a string in GBNF, not {type(text).__name__}")
    try:
        named = Parser(text).grammar()
        rules.prepare(named)
        grammar = Grammar(named["root"])
    except ValueError as error:
        raise ValueError(f"grammar: {error}") from None
    except RecursionError:
        raise ValueError("grammar: its rules nest too deep") from None
    if not grammar.automaton.start:
        raise ValueError("grammar: 'root' matches no text, as when a rule has no way out of its recursion")
    return grammar


class Word(NamedTuple):
    kind: str  # a group of WORD, or "end"
    text: str
    at: int


class Parser:
    """Recursive descent. Line breaks are plain white space: a rule runs up to the next `name ::=`."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEXT:
            raise ValueError(f"it is longer than the limit of {MAX_TEXT:,} characters")
        self.text = text
        self.words = self.split()[::-1]  # the next one is last
        self.rules: dict[str, Choice] = {}
        self.first_use: dict[str, int] = {}
        self.terminals: dict[str, Node] = {}  # equal ones are one node, so that rules.py can see that they are
        self.wide_classes: set[int] = set()
        self.n_members = 0

    def error(self, at: int, cause: str) -> ValueError:
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        return ValueError(f"line {line}, column {column}: {cause}")

    def split(self) -> list[Word]:
        words, at = [], 0
        while at < len(self.text):
            if not (found := WORD.match(self.text, at)):
                raise self.error(at, STRAY.get(self.text[at], f"{self.text[at]!r} has no meaning here"))
            if found.lastgroup != "space":
                words.append(Word(str(found.lastgroup), found[0], at))
            if len(words) > MAX_WORDS:
                raise ValueError(f"it is past the limit of {MAX_WORDS:,} names, strings, classes and operators")
            at = found.end()
        return [*words, Word("end", "", at)]

    def at_rule(self) -> bool:
        return self.words[-1].kind == "name" and self.words[-2].text == "::="

    def grammar(self) -> dict[str, Choice]:
        defined: dict[str, Choice] = {}
        while self.words[-1].kind != "end":
            if not self.at_rule():
                word = self.words[-1]
                raise self.error(word.at, f"expected a rule, name ::= ..., and found {word.text!r:.40}")
            name, _ = self.words.pop(), self.words.pop()
            if name.text in defined:
                raise self.error(name.at, f"the rule {name.text!r} is defined twice")
            defined[name.text] = self.rule(name)
            defined[name.text].options = self.alternatives(depth=0)
        for missing in (name for name in self.rules if name not in defined):
            raise self.error(self.first_use[missing], f"the rule {missing!r} is not defined")
        if "root" not in defined:
            raise ValueError("there is no rule named 'root', where the text starts")
        return defined

    def rule(self, name: Word) -> Choice:
        self.first_use.setdefault(name.text, name.at)
        return self.rules.setdefault(name.text, Choice([]))

    def alternatives(self, depth: int) -> list[Node]:
        options = [self.sequence(depth)]
        while self.words[-1].text == "|":
            self.words.pop()
            options.append(self.sequence(depth))
        return options

    def sequence(self, depth: int) -> Node:
        parts: list[Node] = []
        while self.words[-1].text not in ("|", ")", "") and not self.at_rule():
            word = self.words.pop()
            if word.kind == "repeat" and parts:
                counts = self.counts(word)  # a Choice leaves no frame behind, so `x ::= "a" x?` may go on for ever
                parts[-1] = Choice([parts[-1], EMPTY]) if counts == (0, 1) else Repeat(parts[-1], *counts)
            elif word.kind == "name":
                parts.append(self.rule(word))
            elif word.text == "(":
                parts.append(self.group(word, depth + 1))
            elif word.kind in ("string", "set") or word.text == ".":
                if word.text not in self.terminals:
                    self.terminals[word.text] = self.terminal(word)
                parts.append(self.terminals[word.text])
            else:
                raise self.error(word.at, f"expected a name, a string, a class or a group before {word.text!r:.40}")
        return Sequence(parts)

    def group(self, opening: Word, depth: int) -> Node:
        if depth > MAX_GROUP_DEPTH:
            raise self.error(opening.at, f"groups nest deeper than the limit of {MAX_GROUP_DEPTH}")
        options = self.alternatives(depth)
        if self.words.pop().text != ")":
            raise self.error(opening.at, "this group is never closed")
        return Choice(options)

    def counts(self, word: Word) -> tuple[int, float]:
        if word.text in REPEATS:
            return REPEATS[word.text]
        if not (found := COUNTS.fullmatch(word.text)) or not (found[1] or found[3]):
            raise self.error(word.at, "a repeat is written {m}, {m,} or {m,n}, with up to 9 digits")
        least = int(found[1] or 0)
        most = least if not found[2] else int(found[3]) if found[3] else math.inf
        if least > most:
            raise self.error(word.at, f"the repeat {word.text} has its larger number first")
        return least, most

    def terminal(self, word: Word) -> Node:
        if word.text == ".":
            return utf8(EVERY)
        is_negated = word.text.startswith("[^")
        written = list(CHARACTER.finditer(self.text, word.at + 1 + is_negated, word.at + len(word.text) - 1))
        codes = [self.code(character, in_class=word.kind == "set") for character in written]
        if word.kind == "string":
            return literal("".join(map(chr, codes)))
        self.n_members += len(codes)
        if self.n_members > MAX_MEMBERS:
            raise self.error(word.at, f"past the limit of {MAX_MEMBERS:,} characters written in classes")
        characters = i = 0
        while i < len(codes):
            last = i + 2 if i + 2 < len(codes) and written[i + 1][0] == "-" else i
            if codes[i] > codes[last]:
                raise self.error(written[i].start(), "this range has its larger character first")
            characters |= span(codes[i], codes[last])
            i = last + 1
        if characters >> 0x800:  # these take long to spell in UTF-8
            self.wide_classes.add(characters)
        if len(self.wide_classes) > MAX_CLASSES:
            raise self.error(word.at, f"past the limit of {MAX_CLASSES} different classes beyond U+07FF")
        return utf8(~characters if is_negated else characters)

    def code(self, character: re.Match[str], in_class: bool) -> int:
        text = character[0]
        if len(text) == 2 and text[1].isalnum() and text[1] not in ESCAPES:
            hint = "it takes 2, 4 or 8 hex digits" if text[1] in "xuU" else "write a class out, as in [0-9]"
            raise self.error(character.start(), f"{text} is not an escape of GBNF: {hint}")
        code = int(text[2:], 16) if len(text) > 2 else ord(ESCAPES.get(text[1:], text[-1]))
        if code > 0x10FFFF or (0xD800 <= code <= 0xDFFF and not in_class):
            raise self.error(character.start(), f"{text!a} is not a character that UTF-8 can write")
        return code
