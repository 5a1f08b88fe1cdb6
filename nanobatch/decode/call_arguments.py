"""A tool's arguments in a template's own syntax: the grammar that holds a model to the schema, and the way to JSON.

    JSON      {"city": "Oslo", "days": [1, 2]}
    Qwen3.5   <parameter=city>\\nOslo\\n</parameter>\\n<parameter=days>\\n[1, 2]\\n</parameter>\\n
    Gemma 4   city:<|"|>Oslo<|"|>,days:[1,2]

These differ only in punctuation. So the schema is compiled for JSON, and that grammar is copied with other punctuation.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nanobatch.schema import compiler, distinct, from_regex, from_schema, logic
from nanobatch.schema.automaton import Automaton, Grammar
from nanobatch.schema.containers import States
from nanobatch.schema.nodes import NOTHING, Choice, Node, Repeat, Sequence, Spell, Symbol, Text, literal, utf8
from nanobatch.tokenizer import Json

WORDS = {"True": "true", "False": "false", "None": "null"}  # a template that prints a value spells it as Python does
FREE_KEY = r'(?! )[^"\\\n:=,<>(){}]+'  # one that the schema does not name. Without quotes, it can hold no punctuation


@dataclass
class Syntax:
    """An argument is before_key KEY after_key VALUE after_value, and `comma` stands between two."""

    before_key: str
    after_key: str
    after_value: str
    comma: str
    quote: str  # around a string, perhaps nothing. Only JSON's own goes with escapes
    nests: bool  # objects and lists are in this syntax too, within {} and []. Otherwise they are JSON

    @property
    def string_end(self) -> str:
        return self.quote or self.after_value.rstrip("<\n")

    @cached_property
    def key(self) -> re.Pattern[str]:
        comma, before, after = map(re.escape, (self.comma, self.before_key, self.after_key))
        return re.compile(rf"(?:{comma})?(?![}})]){before}(.*?){after}")

    def read_members(self, text: str, at: int) -> tuple[list[tuple[str, Any]], int]:
        members = []
        while key := self.key.match(text, at):
            value, end = self.read_value(text, key.end())
            members.append((key[1], value))
            at = end + len(self.after_value)
        return members, at

    def read_value(self, text: str, at: int) -> tuple[Any, int]:
        """The value that starts here, and where it ends. Where strings have no quotes, any value is read as one."""
        if self.quote != '"' and text.startswith(self.quote, at):
            end = text.index(self.string_end, at + len(self.quote))
            return text[at + len(self.quote) : end], end + len(self.quote)
        if self.nests and text[at] == "{":
            members, end = self.read_members(text, at + 1)
            return dict(members), end + 1
        if self.nests and text[at] == "[":
            items: list[Any] = []
            at += 1
            while text[at] != "]":
                item, at = self.read_value(text, at + len(self.comma) if items else at)
                items.append(item)
            return items, at + 1
        for word in WORDS:
            if text.startswith(word, at):
                return json.loads(WORDS[word]), at + len(word)
        return json.JSONDecoder().raw_decode(text, at)


class JsonArguments:
    def __init__(self, schema: Json) -> None:
        self.written = from_schema(schema)

    def read(self, text: str, at: int) -> tuple[str, int]:
        """The arguments that start here, as JSON, and where they end."""
        _, end = json.JSONDecoder().raw_decode(text, at)
        return text[at:end], end


class OtherArguments(compiler.Compiler):
    def __init__(self, schema: Json, syntax: Syntax) -> None:
        super().__init__(logic.read_document(compiler.plain_json(schema)))
        self.syntax = syntax
        self.shapes: dict[Node, logic.Shape] = {}  # what each string was compiled from
        self.copies: States[Choice] = States()  # filled in last, as a grammar may refer to itself
        root = self.grammar().root
        self.as_json = Automaton(root)
        top = self.without_braces(root)
        self.copies.fill(NOTHING, lambda choice: map(self.respelled, choice.options), self.spend)
        self.written = Grammar(top, Automaton if syntax.nests else self.kind)  # repeats can be found only in JSON
        if not self.written.automaton.start:
            raise ValueError("the chat template's syntax cannot write them")

    def string(self, shape: logic.Shape, spell: Spell) -> Node:
        node = super().string(shape, spell)
        self.shapes[node] = shape
        return node

    def without_braces(self, node: Node) -> Node:
        match node:
            case Choice(options):
                return Choice([self.without_braces(option) for option in options])
            case Sequence([Text(b"{"), members, _]):
                return self.respelled(members)
        return NOTHING

    def respelled(self, node: Node) -> Node:
        """A node of JSON's grammar in the other syntax. The cases are the nodes that schema/compiler.py makes."""
        syntax = self.syntax
        match node:
            case Sequence([compiler.QUOTE, text, compiler.QUOTE]) if syntax.quote != '"':
                no_end = self.root.derive({"not pattern": re.escape(syntax.string_end)})
                text = self.string((*self.shapes[text], no_end), utf8)
                return Sequence([literal(syntax.quote), text, literal(syntax.quote)])
            case Sequence([compiler.QUOTE, _, compiler.QUOTE]):
                return node
            case Sequence([Text(bytes(name)), compiler.COLON, value]):
                key = json.loads(name)
                if not syntax.key.fullmatch(syntax.before_key + key + syntax.after_key) or syntax.after_key in key:
                    raise ValueError(f"the chat template's syntax cannot write the key {key!r:.80}")
                return self.member(literal(key), value)
            case Sequence([compiler.QUOTE, key, compiler.QUOTE, distinct.COLON, value]):
                plain_key = self.side_by_side([key, from_regex(FREE_KEY).root], []).node(frozenset(), Symbol)
                return self.member(plain_key, value)
            case Sequence([Text(b"[" | b"{") as opener, inside, closer]):
                return Sequence([opener, self.respelled(inside), closer]) if syntax.nests else node
            case Text(b", "):
                return literal(syntax.comma)
            case Text(bytes(data)) if data[0] in b'"[{tfn':
                return self.constant(node, json.loads(data))
            case Sequence(parts):
                return Sequence([self.respelled(part) for part in parts])
            case Repeat(body, least, most):
                return Repeat(self.respelled(body), least, most)
            case Choice():
                return self.copies[node]
        return node  # part of a number

    def member(self, key: Node, value: Node) -> Node:
        before, after, end = map(literal, (self.syntax.before_key, self.syntax.after_key, self.syntax.after_value))
        return Sequence([before, key, after, self.respelled(value), end])

    def constant(self, as_json: Node, value: Any) -> Node:
        quote = self.syntax.quote
        if isinstance(value, bool | None):
            return Choice([as_json, literal(repr(value))])
        if isinstance(value, str) and quote != '"':
            return NOTHING if self.syntax.string_end in value else literal(quote + value + quote)
        if self.syntax.nests:
            raise ValueError(f"the chat template's syntax cannot be held to the constant {value!r:.80}")
        return as_json

    def read(self, text: str, at: int) -> tuple[str, int]:
        members, end = self.syntax.read_members(text, at)
        return json.dumps(dict(members) if self.syntax.quote else self.typed(members), ensure_ascii=False), end

    def typed(self, members: list[tuple[str, str]]) -> Any:
        """Without quotes, 5 may be a number or a string. It is a string only where the schema allows nothing else."""
        automaton = self.as_json
        texts = {automaton.read(automaton.start, b"{"): ""}  # the readings that are valid so far, the best first
        for key, value in members:
            earlier, texts = texts, {}
            for state, text in earlier.items():
                for reading in readings(value):
                    member = f"{', ' if text else ''}{json.dumps(key, ensure_ascii=False)}: {reading}"
                    texts.setdefault(automaton.read(state, member.encode()), text + member)
        for state, text in texts.items():
            if automaton.read(state, b"}"):
                return json.loads("{" + text + "}")
        raise ValueError(f"an argument of a tool call holds {self.syntax.string_end!r}, which ends an argument")


def readings(text: str) -> list[str]:
    """What a text without quotes may stand for, as JSON."""
    as_string, as_other = json.dumps(text, ensure_ascii=False), WORDS.get(text, text)
    with suppress(ValueError, RecursionError):
        if not isinstance(json.loads(as_other), str):
            return [as_other, as_string]
    return [as_string]


Arguments = JsonArguments | OtherArguments
