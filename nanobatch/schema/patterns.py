"""Regexes of any kind: by regex.py where that can do it, otherwise by lookaround.py."""

from __future__ import annotations

from nanobatch.schema import lookaround
from nanobatch.schema.automaton import Grammar
from nanobatch.schema.nodes import EMPTY, Node, Spell, utf8
from nanobatch.schema.regex import ECMA, LooksAround, Regex, parse_regex


def translate(pattern: str, spell: Spell, exact: bool = False, around: Node = EMPTY) -> Node:
    """`around` matches the text before and after the pattern, except where an anchor forbids any."""
    parsed = parse_regex(pattern)
    parsed.state.flags |= 0 if around is EMPTY else ECMA
    try:
        return Regex(spell, exact).translate(parsed, before=around, after=around)
    except LooksAround:
        return lookaround.translate(parsed, spell, exact, is_search=around is not EMPTY)


def from_regex(pattern: str) -> Grammar:
    """The grammar of the texts for which `re.fullmatch(pattern, text)` succeeds."""
    if not isinstance(pattern, str):
        raise ValueError(f"regex must be a string, not {type(pattern).__name__}")
    try:
        grammar = Grammar(translate(pattern, utf8))
    except ValueError as error:
        raise ValueError(f"regex {pattern!r:.80}: {error}") from None
    if not grammar.automaton.start:
        raise ValueError(f"regex {pattern!r:.80} matches no text")
    return grammar
