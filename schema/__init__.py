"""Constrained decoding in full: regexes, JSON Schema and context-free grammars. constrain.py is the small version.

From a grammar to tokens. Read these first, in this order:

    nodes.py         six kinds of node that describe the valid texts
    stacks.py        sets of stacks that share their frames
    automaton.py     a pushdown automaton that follows a grammar byte by byte
    prefixes.py      wide choices as tries
    vocabulary.py    a trie of the tokens, and a DFA table that reads them all at once
    guide.py         masks, jump-forward tokens and closings
    endings.py       short ways to finish a text
    cache.py         a cache of bounded size

From a regex to a grammar:

    patterns.py      the way in
    regex.py         plain regexes
    lookaround.py    regexes that look ahead or behind
    product.py       several automata at once

From a JSON Schema:

    compiler.py      a schema's values as nodes
    logic.py         drafts, references, "and" and "or"
    negation.py      "not"
    containers.py    items and members: their order and their number
    distinct.py      no key or item twice: the automaton
    repeats.py       the same for masks and endings
    strings.py       escapes, formats and patterns
    ecma.py          the regex dialect of JSON Schema
    numbers.py       digits within bounds
    multiples.py     multiples of a fraction
    python_types.py  a Python type's schema, and a text's instance

From GBNF:

    gbnf.py          context-free grammars, as llama.cpp writes them
    rules.py         left recursion and common prefixes, rewritten
"""

from schema.automaton import Automaton, Grammar, from_choices
from schema.compiler import dumps, from_schema
from schema.gbnf import from_gbnf
from schema.guide import Guide
from schema.nodes import (
    EMPTY,
    EVERY,
    NOTHING,
    Choice,
    Junction,
    Node,
    Repeat,
    Sequence,
    Symbol,
    Text,
    literal,
    span,
    utf8,
)
from schema.patterns import from_regex
from schema.python_types import is_python_type, json_schema_of, validated
from schema.stacks import DEAD, State
from schema.vocabulary import Table, Vocabulary

__all__ = [
    "DEAD", "EMPTY", "EVERY", "NOTHING", "Automaton", "Choice", "Grammar", "Guide", "Junction", "Node", "Repeat",
    "Sequence", "State", "Symbol", "Table", "Text", "Vocabulary", "dumps", "from_choices", "from_gbnf", "from_regex",
    "from_schema", "is_python_type", "json_schema_of", "literal", "span", "utf8", "validated",
]  # fmt: skip
