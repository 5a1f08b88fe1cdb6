"""JSON Schema -> grammar: the texts that `json.dumps(value, ensure_ascii=False)` writes for the valid values.

logic.py and negation.py reduce a schema to shapes, which have no "and", "or" or "not" left. This file turns a shape
into nodes, one JSON type at a time, with strings.py, numbers.py and containers.py for each type's text.

The rule throughout: a grammar may allow fewer values than its schema, and never more. A keyword that cannot be
enforced is refused by name.
"""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from typing import Any

from nanobatch.schema import containers, distinct, ecma, logic, lookaround, negation, numbers, repeats, strings
from nanobatch.schema.automaton import Automaton, Grammar
from nanobatch.schema.nodes import (
    EMPTY,
    EVERY,
    NOTHING,
    Choice,
    Node,
    Repeat,
    Sequence,
    Spell,
    Symbol,
    children,
    literal,
    shortest_lengths,
)
from nanobatch.schema.product import Product, side_by_side
from nanobatch.schema.python_types import is_python_type, json_schema_of

MAX_VALUES = 100_000  # JSON values in the schema document
MAX_TEXT = 2_000_000  # characters in its strings
MAX_NESTING = 128  # levels of the document; and levels of the values that it describes, without recursion
MAX_DIVISOR = 1_000
MAX_QUOTA = 100  # distinct items or unnamed keys that a value may need
MAX_TALLIES = 4  # `contains` on one array

Bounds = tuple[numbers.Bound, ...]
QUOTE, COLON = literal('"'), literal(": ")


def from_schema(schema: Any) -> Grammar:
    """The grammar of a JSON Schema, given as a dict, a bool or a Python type."""
    if is_python_type(schema):
        schema = json_schema_of(schema)
    if not isinstance(schema, dict | bool):
        raise ValueError(f"json_schema must be a dict, a bool or a Python type, not {type(schema).__name__}")
    try:
        return Compiler(logic.read_document(plain_json(schema))).grammar()
    except RecursionError:
        raise ValueError("json_schema: $ref, allOf and the like nest too deep") from None
    except ValueError as error:
        raise ValueError(f"json_schema: {error}") from None


def plain_json(schema: Any) -> Any:
    """A copy in JSON's own types, once it is known to be JSON and within the limits."""
    todo = [(schema, "#", 0)]
    n_values = n_characters = 0
    while todo:
        value, pointer, depth = todo.pop()
        n_values += 1
        n_characters += len(value) if isinstance(value, str) else 0
        if depth > MAX_NESTING:
            raise ValueError(f"nesting is past the limit of {MAX_NESTING} levels at {pointer:.200}")
        if n_values + len(todo) > MAX_VALUES or n_characters > MAX_TEXT:
            raise ValueError(f"its size is past the limit of {MAX_VALUES:,} values or {MAX_TEXT:,} characters")
        if isinstance(value, dict):
            if not all(isinstance(key, str) for key in value):
                raise ValueError(f"the keys at {pointer} must be strings")
            n_characters += sum(map(len, value))
            todo += [(item, f"{pointer:.200}/{key}", depth + 1) for key, item in value.items()]
        elif isinstance(value, list | tuple):
            todo += [(item, f"{pointer:.200}/{i}", depth + 1) for i, item in enumerate(value[: MAX_VALUES + 1])]
        elif not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{value!r:.60} at {pointer} is not a JSON value")
    return json.loads(json.dumps(schema))


def dumps(value: Any) -> Node:
    return literal(json.dumps(value, ensure_ascii=False))


def distinct_list(items: Node) -> Node:
    return Sequence([distinct.OPEN_LIST, items, distinct.CLOSE_LIST])


@contextmanager
def naming_keywords(shape: logic.Shape, *keywords: str) -> Iterator[None]:
    """Add the keywords and their place to an error from further down."""
    try:
        yield
    except ValueError as error:
        found = [(place, keyword) for place in shape for keyword in keywords if keyword in place.keywords]
        names = " with ".join(dict.fromkeys(repr(keyword) for _, keyword in found))
        raise ValueError(f"{names} at {found[0][0].pointer}: {error}" if found else str(error)) from None


class Compiler:
    """Each value's node is created empty and filled in later, so a schema can refer to itself."""

    def __init__(self, root: logic.Place) -> None:
        self.root = root
        self.values: dict[tuple[logic.Shape, bool], Choice] = {}
        self.unfilled: deque[tuple[logic.Shape, bool, int]] = deque()
        self.unchecked: list[tuple[Choice, list[Any], Node]] = []  # constants, and the node they must match
        self.quotas: list[tuple[Choice, Node]] = []  # each stays only if the node has a text without repeats
        self.tuples: list[tuple[logic.Shape, Node, int]] = []  # an item that needs this many different values
        self.properties: set[str] = set()  # of Unicode. Each new one is slow to look up
        self.kind = Automaton  # until something must be distinct
        self.leaves: dict[Hashable, Node] = {}  # strings and numbers, by what they were made from
        self.place, self.depth = root, 0  # of the value that is being filled in
        self.is_compared = False  # whether that is in a list of distinct items

    def grammar(self) -> Grammar:
        node = self.value((self.root,))
        while self.unfilled:
            places, self.is_compared, self.depth = self.unfilled.popleft()
            self.place = places[0] if places else self.root
            if self.depth > MAX_NESTING:
                raise ValueError(f"values nest past the limit of {MAX_NESTING} levels at {self.place.pointer}")
            self.values[places, self.is_compared].options = [self.shape(shape) for shape in negation.shapes_of(places)]
        for choice, constants, rest in reversed(self.unchecked):  # inner values first
            automaton = self.automaton(rest, self.kind)
            texts = [json.dumps(value, ensure_ascii=False) for value in constants]
            choice.options = [literal(text) for text in texts if self.accepts(automaton, text.encode())]
        self.check_quotas()
        grammar = Grammar(node, self.kind)
        if not grammar.automaton.start:
            raise ValueError(self.why_empty(node, grammar.automaton.lengths))
        return grammar

    def check_quotas(self) -> None:
        """A list that needs more distinct items than there are would be a dead end from its first byte."""
        for quota, node in reversed(self.quotas):
            self.spend(1000 + len(shortest_lengths(node, EVERY)))
            if not repeats.can_be_filled(node):
                quota.options = []
        for shape, item, n in self.tuples:
            self.spend(1000)
            items = Sequence([item, Repeat(Sequence([distinct.NEXT, item]), n - 1, n - 1)])
            if self.automaton(item).start and not repeats.can_be_filled(distinct_list(items)):
                with naming_keywords(shape, "uniqueItems", "prefixItems"):
                    raise ValueError("each place must allow more values than there are places before it")

    def why_empty(self, node: Node, lengths: dict[Node, float]) -> str:
        """Follow the nodes that have no text down to the innermost value."""
        places_of: dict[Node, logic.Shape] = {choice: places for (places, _), choice in self.values.items()}
        nodes, seen, places = [node], {node}, places_of[node]
        for node in nodes:
            places = places_of.get(node, places)
            if not (isinstance(node, Repeat) and node.least > node.most):
                empty = [child for child in children(node) if lengths[child] == math.inf and child not in seen]
                seen.update(empty)
                nodes += empty
        stated = [place for place in places if not place.is_derived and not logic.is_false(place)]
        keywords = [keyword for place in stated for keyword in place.keywords]
        return f"no value can be written for {places[0].pointer} ({', '.join(dict.fromkeys(keywords)) or 'false'})"

    def spend(self, steps: int) -> None:
        self.root.document.spend(steps, self.place)

    def automaton(self, node: Node, kind: type[Automaton] = Automaton) -> Automaton:
        automaton = kind(node)
        self.spend(len(automaton.lengths))
        return automaton

    def accepts(self, automaton: Automaton, symbols: bytes | list[int]) -> bool:
        state = automaton.start
        for symbol in symbols:
            work = automaton.work
            state = automaton.read(state, [symbol])
            self.spend(automaton.work - work)
        self.spend(1 + len(symbols) // 4)
        return automaton.moves(state).is_complete

    def value(self, places: logic.Shape, is_compared: bool = False) -> Node:
        """The node for a value that satisfies all the places."""
        places = tuple(dict.fromkeys(place for place in places if place.keywords))
        if len(places) == 1 and list(places[0].keywords) == ["$ref"]:  # all references to a schema share its node
            places = (places[0].follow(places[0].keywords["$ref"]),)
        key = (places, is_compared or self.is_compared)
        if key not in self.values:
            self.values[key] = Choice([])
            self.unfilled.append((*key, self.depth + 1))
        return self.values[key]

    def shape(self, shape: logic.Shape) -> Node:
        self.spend(10 + len(shape))
        types = logic.types_of(shape)
        if (constants := logic.constants_of(shape)) is not None:
            return self.constants(shape, list(constants.values()))
        for value in logic.barred_of(shape):
            if logic.type_of(value) in types & {"array", "object"}:
                raise negation.cannot_negate(self.place, f"its 'enum' or 'const' of {value!r:.60} cannot be negated")
        barred = set(map(logic.identity, logic.barred_of(shape)))
        words = [value for value in (None, True, False) if logic.type_of(value) in types]
        options = [dumps(value) for value in words if logic.identity(value) not in barred]
        kinds = [kind for kind in ("integer", "string", "array", "object") if kind in types]
        return Choice(options + [self.of_type(shape, kind) for kind in kinds])

    def of_type(self, shape: logic.Shape, kind: str) -> Node:
        if kind == "string":
            return Sequence([QUOTE, self.string(shape, strings.json_character), QUOTE])
        if kind == "array":
            return self.array(shape)
        return self.object(shape) if kind == "object" else self.number(shape)

    def constants(self, shape: logic.Shape, values: list[Any]) -> Node:
        """The members of an `enum` that also satisfy the keywords beside it."""
        if "number" not in logic.types_of(shape):  # draft 4 does not take 1.0 for an integer
            values = [int(value) if isinstance(value, float) else value for value in values]
        if logic.values_of(shape, "fractional"):
            values = [value for value in values if logic.type_of(value) == "number"]
        options: list[Node] = []
        for kind in dict.fromkeys(map(logic.type_of, values)):
            members = [value for value in values if logic.type_of(value) == kind]
            with naming_keywords(shape, "enum", "const"):
                choice = Choice([dumps(value) for value in members])
            options.append(choice)
            if any(logic.values_of(shape, keyword) for keyword in (*logic.KEYWORDS_OF_TYPE[kind], "not pattern")):
                choice.options = []
                self.unchecked.append((choice, members, self.of_type(shape, kind)))
        return Choice(options)

    def number(self, shape: logic.Shape) -> Node:
        def bounds(sign: int, inclusive: str, exclusive: str) -> Bounds:
            found = [numbers.Bound(sign * value) for value in logic.values_of(shape, inclusive)]
            return (*found, *(numbers.Bound(sign * value, True) for value in logic.values_of(shape, exclusive)))

        lower, upper = bounds(1, "minimum", "exclusiveMinimum"), bounds(-1, "maximum", "exclusiveMaximum")
        self.spend(100 * len(lower + upper))
        is_whole = "number" not in logic.types_of(shape)
        integers = numbers.integers(lower, upper)
        floats = NOTHING if is_whole else numbers.floats(lower, upper)
        if divisors := logic.values_of(shape, "multipleOf"):
            with naming_keywords(shape, "multipleOf"):
                integers, floats = self.multiples(set(divisors), integers, floats)
        is_fractional = bool(logic.values_of(shape, "fractional"))
        barred = [value for value in logic.barred_of(shape) if logic.type_of(value) in ("integer", "number")]
        if floats is not NOTHING and (self.is_compared or is_fractional or barred):
            floats = self.exact(floats)  # which number a text is now matters
        node: Node = integers if floats is NOTHING else Choice([integers, floats])
        if not (is_fractional or barred):
            return node
        unwanted = [*map(numbers.spellings, barred), *[strings.search(r"^-?\d+(\.0*)?$")] * is_fractional]
        return self.side_by_side([node], [Choice(unwanted)]).node(frozenset(), Symbol)

    def exact(self, floats: Node) -> Node:
        """Only the texts that are too short to round to one float if they are different numbers."""
        if floats not in self.leaves:
            product = self.side_by_side([floats, strings.search(r"^[-\d.]*$")], [])
            self.leaves[floats] = product.node(frozenset(), Symbol, numbers.EXACT_DIGITS + 1)
        return self.leaves[floats]

    def multiples(self, divisors: set[float], integers: Node, floats: Node) -> tuple[Node, Node]:
        """Those of both that are multiples as decimals. 19.99 is one of 0.01, though 19.99 / 0.01 is not whole."""
        if all(logic.type_of(divisor) == "integer" and divisor > 0 for divisor in divisors):
            if (common := math.lcm(*map(int, divisors))) > MAX_DIVISOR:
                raise ValueError(f"it is past the limit of {MAX_DIVISOR:,}")
            self.spend(10 * common)
            return self.side_by_side([integers, numbers.multiples(common)], []).node(frozenset(), Symbol), NOTHING
        divisor = Fraction(repr(divisors.pop()))
        if divisors or divisor.numerator != 1 or divisor.denominator > MAX_DIVISOR:
            raise ValueError(f"it must be whole and positive, or a single 1/n with n up to {MAX_DIVISOR:,}")
        if floats is not NOTHING and (divisor, floats) not in self.leaves:
            product = self.side_by_side([floats, numbers.decimal_multiples(divisor.denominator)], [])
            self.leaves[divisor, floats] = product.node(frozenset(), Symbol, numbers.EXACT_DIGITS + 1)
        return integers, self.leaves.get((divisor, floats), NOTHING)

    def search(self, pattern: str, spell: Spell = Symbol, exact: bool = False) -> Node:
        if (key := (pattern, spell, exact)) not in self.leaves:
            properties = ecma.properties_in(pattern)
            self.spend(200 * len(properties) + 4000 * len(set(properties) - self.properties))
            self.properties.update(properties)
            node = self.leaves[key] = strings.search(*key)
            self.spend(node.work if isinstance(node, lookaround.Built) else 0)
        return self.leaves[key]

    def side_by_side(self, required: list[Node], watched: list[Node]) -> Product:
        product = side_by_side(required, watched)
        self.spend(product.work)
        return product

    def string(self, shape: logic.Shape, spell: Spell) -> Node:
        """What stands between the quotes."""
        least, most = logic.counts_of(shape, "Length")
        formats = [strings.FORMATS[name] for name in logic.values_of(shape, "format") if name in strings.FORMATS]
        most = min([most, *(limit for _, limit in formats)])
        patterns = logic.values_of(shape, "pattern") + [f"^({pattern})$" for pattern, _ in formats]
        barred = [value for value in logic.barred_of(shape) if isinstance(value, str)]
        negated = logic.values_of(shape, "not pattern")
        key = (spell, least, most, tuple(patterns), tuple(barred), tuple(negated))
        if key not in self.leaves:
            self.spend(sum(100 + 2 * len(pattern) for pattern in patterns + negated) + len(barred))
            with naming_keywords(shape, "pattern", "not pattern", "format", "minLength", "maxLength"):
                unwanted = [self.search(pattern, exact=True) for pattern in negated]
                unwanted += [strings.any_of(barred)] if barred else []
                if not patterns and not unwanted:
                    self.leaves[key] = Repeat(spell(EVERY), least, most)
                elif len(patterns) == 1 and not unwanted and (least, most) == (0, math.inf):
                    self.leaves[key] = self.search(patterns[0], spell)  # alone, it needs no states ahead
                else:
                    wanted = [self.search(pattern) for pattern in patterns]
                    product = self.side_by_side([Repeat(Symbol(EVERY), least), *wanted], unwanted)
                    self.leaves[key] = product.node(frozenset(), spell, most)
        return self.leaves[key]

    def array(self, shape: logic.Shape) -> Node:
        shape += tuple(logic.for_unevaluated(shape, "Items"))
        least, most = logic.counts_of(shape, "Items")
        n_listed = max(map(len, logic.values_of(shape, "prefixItems")), default=0)
        is_distinct = most > 1 and bool(logic.values_of(shape, "uniqueItems"))
        counting = [place.keywords for place in shape if "contains" in place.keywords]
        tallies = [containers.Tally(k.get("minContains", 1), k.get("maxContains", math.inf)) for k in counting]
        with naming_keywords(shape, "uniqueItems", "contains"):
            if len(tallies) > MAX_TALLIES:
                raise ValueError(f"more than {MAX_TALLIES} 'contains' on one array are not supported")
            if is_distinct and tallies and (n_listed or tallies != [(1, math.inf)]):
                raise ValueError("only one plain 'contains' is supported, without 'prefixItems'")

        def item(index: int, counted: tuple[bool, ...] = ()) -> Node:
            places = logic.places_for_item(shape, index)
            for keywords, counts in zip(counting, counted, strict=False):
                if counts or "maxContains" in keywords:
                    places += (keywords["contains"] if counts else keywords["contains"].negation,)
            return self.value(places, is_distinct)

        comma = distinct.NEXT if is_distinct else containers.COMMA
        items = containers.Items(item, max(n_listed, 1), least, most, tallies, comma).node(self.spend)
        if not is_distinct:
            return Sequence([literal("["), items, literal("]")])
        self.kind = distinct.Remembering
        if n_listed:  # no choice of earlier items may leave a later place without a value
            needed = [*range(1, n_listed + 1), max(least, n_listed + 1)]
            self.tuples += [(shape, item(i), n) for i, n in enumerate(needed) if 0 < i < most]
        node = distinct_list(items)
        return self.quota(shape, node, node, max(least, n_listed)) if least > 1 or tallies else node

    def quota(self, shape: logic.Shape, node: Node, probe: Node, n: int) -> Node:
        if n > MAX_QUOTA:
            with naming_keywords(shape, "uniqueItems", "minItems", "minProperties"):
                raise ValueError(f"it is past the limit of {MAX_QUOTA} distinct things that a value may need")
        self.spend(10 * n * n)
        self.quotas.append((Choice([node]), probe))
        return self.quotas[-1][0]

    def object(self, shape: logic.Shape) -> Node:
        shape += tuple(logic.for_unevaluated(shape, "Properties"))
        least, most = logic.counts_of(shape, "Properties")
        names = logic.names_of(shape)
        patterns = list(dict.fromkeys(p for found in logic.values_of(shape, "patternProperties") for p in found))
        key = self.key(shape)
        named = dict(zip(names, self.named_members(shape, names, patterns, key), strict=True))
        free = self.free_member(shape, patterns, key) if logic.has_free_keys(shape) else NOTHING
        if free is NOTHING and most >= len(names):
            most = math.inf  # nothing to count
        elif free is not NOTHING:
            self.kind = distinct.Remembering

        needs_free = bool(logic.values_of(shape, "unnamed key"))

        @cache
        def ending(n: int) -> Node:
            more = Sequence([free, Repeat(Sequence([distinct.NEXT, free]), max(least - n - 1, 0), most - n - 1)])
            if least - n > 1 and free is not NOTHING:
                probe = Sequence([distinct.OPEN_OBJECT, more, literal("}")])
                return Sequence([containers.COMMA if n else EMPTY, self.quota(shape, more, probe, least - n)])
            return Repeat(Sequence([containers.COMMA, more]) if n else more, int(least > n or needs_free), 1)

        required = set(logic.required_of(shape))
        members = containers.Members(named, required, least, most, ending).node(logic.orders_of(shape), self.spend)
        return Sequence([literal("{") if free is NOTHING else distinct.OPEN_OBJECT, members, literal("}")])

    def key(self, shape: logic.Shape) -> Node:
        """The keys that `propertyNames` allows, as characters."""
        options: list[Node] = []
        for names in negation.shapes_of(tuple(logic.values_of(shape, "propertyNames"))):
            if "string" in logic.types_of(names):
                node = self.string(names, Symbol)
                if (constants := logic.constants_of(names)) is not None:
                    texts = [value for value in constants.values() if isinstance(value, str)]
                    automaton = self.automaton(node)
                    node = strings.any_of([text for text in texts if self.accepts(automaton, list(map(ord, text)))])
                options.append(node)
        return Choice(options)

    def named_members(self, shape: logic.Shape, names: list[str], patterns: list[str], key: Node) -> list[Node]:
        with naming_keywords(shape, "patternProperties"):
            matchers = {pattern: self.automaton(self.search(pattern, exact=True)) for pattern in patterns}
        allowed = self.automaton(key) if logic.values_of(shape, "propertyNames") else None
        members: list[Node] = []
        for name in names:
            characters = list(map(ord, name))
            matching = {pattern for pattern, matcher in matchers.items() if self.accepts(matcher, characters)}
            with naming_keywords(shape, "properties", "required"):
                member = Sequence([dumps(name), COLON, self.value(logic.places_for_key(shape, name, matching))])
            members.append(member if not allowed or self.accepts(allowed, characters) else NOTHING)
        return members

    def free_member(self, shape: logic.Shape, patterns: list[str], key: Node) -> Node:
        """A key without a name, and its value. The value's schemas depend on which patterns the key matches."""
        taken = logic.names_of(shape) + [name for found in logic.values_of(shape, "properties") for name in found]
        with naming_keywords(shape, "patternProperties", "additionalProperties", "propertyNames"):
            # Regex dialects differ on \d and $. Watch both readings, and write only keys on which they agree.
            readings = [self.search(pattern, exact=exact) for pattern in patterns for exact in (False, True)]
            product = self.side_by_side([key], [*readings, strings.any_of(taken)])
        options: list[Node] = []
        for matched in dict.fromkeys(product.matched):
            if matched is not None and all(i ^ 1 in matched for i in matched):  # `taken` has no partner, so is out
                places = logic.places_for_key(shape, None, {patterns[i // 2] for i in matched})
                if not any(map(logic.is_false, places)):
                    self.spend(sum(map(len, product.edges)))
                    text = product.node(matched, strings.json_character)
                    options.append(Sequence([QUOTE, text, QUOTE, distinct.COLON, self.value(places)]))
        return Choice(options) if options else NOTHING
