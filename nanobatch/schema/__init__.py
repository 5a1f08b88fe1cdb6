"""Constrained decoding in full: regexes, JSON Schema and context-free grammars. constrain.py is the small version.

A compiler makes a grammar of nodes.py's nodes, automaton.py follows it byte by byte, and guide.py makes masks of that.
"""

from nanobatch.schema.automaton import from_choices
from nanobatch.schema.compiler import from_schema
from nanobatch.schema.gbnf import from_gbnf
from nanobatch.schema.guide import Guide
from nanobatch.schema.patterns import from_regex

__all__ = ["Guide", "from_choices", "from_gbnf", "from_regex", "from_schema"]
