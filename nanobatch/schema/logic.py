"""The logic of JSON Schema: references and "and", "or", "not", reduced to a list of plain alternatives.

A `Place` is one subschema, with its keywords in today's spelling. A *shape* is a tuple of places that a value must
satisfy all at once. Multiplying out turns any schema into shapes, whose keywords only describe one value:

    {A, "allOf": [B], "anyOf": [C, D]}     ->     (A, B, C) or (A, B, D)

`oneOf` is "this branch, and not the others", and `if` is "if and then, or not if and else". The "not"s that this leaves
in a shape are for negation.py.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

MAX_WORK = 200_000  # steps to compile one schema, each a few microseconds
MAX_SHAPES = 1_000  # for one value
MAX_SHUFFLED = 4  # keys that may come in any order
MAX_REORDERED = 50  # keys; the nodes for two orders of optional keys grow with the square of their number
BRANCHING = {"allOf", "anyOf", "oneOf", "if"}

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
KEYWORDS_OF_TYPE = {
    "null": [],
    "boolean": [],
    "number": ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
    "string": ["minLength", "maxLength", "pattern", "format"],
    "array": ["prefixItems", "items", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"],
    "object": ["properties", "required", "patternProperties", "additionalProperties", "propertyNames"]
    + ["minProperties", "maxProperties", "unevaluatedProperties", "dependencies"]
    + ["dependentRequired", "dependentSchemas"],
}
KEYWORDS_OF_TYPE["integer"] = KEYWORDS_OF_TYPE["number"]

# What each keyword's value must be. A keyword that is not here is an annotation, or unknown, and is ignored.
FORMS = {
    "a schema": "not if then else items contains additionalProperties propertyNames "
    "unevaluatedItems unevaluatedProperties",
    "a list of schemas": "allOf anyOf oneOf prefixItems",
    "an object": "properties patternProperties dependencies dependentRequired dependentSchemas",
    "a count": "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
    "a number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "a string": "$ref $dynamicRef $recursiveRef pattern format",
    "a list of strings": "required",
    "a list": "enum",
    "a boolean": "uniqueItems",
    "a JSON type, or a list of them": "type",
    "anything": "const",
}
FORM_OF = {keyword: form for form, keywords in FORMS.items() for keyword in keywords.split()}
FIRST_DRAFT = {"const": 6, "contains": 6, "propertyNames": 6, "if": 7, "prefixItems": 2020}
FIRST_DRAFT |= dict.fromkeys(
    [
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedItems",
        "unevaluatedProperties",
        "minContains",
        "maxContains",
    ],
    2019,
)
DRAFT = re.compile(r"(?:http://json-schema\.org/draft-0([3467])|https://json-schema\.org/draft/(20\d\d)-\d\d)/schema#?")


def has_form(value: Any, form: str) -> bool:
    match form:
        case "a schema":
            return isinstance(value, dict | bool)
        case "a list of schemas" | "a list":
            return isinstance(value, list)
        case "an object":
            return isinstance(value, dict)
        case "a count":
            return type_of(value) == "integer" and value >= 0
        case "a number":
            return type_of(value) in ("integer", "number")
        case "a string":
            return isinstance(value, str)
        case "a list of strings":
            return isinstance(value, list) and all(isinstance(item, str) for item in value)
        case "a boolean":
            return isinstance(value, bool)
        case "a JSON type, or a list of them":
            return has_form(value, "a list of strings") and TYPES.issuperset(value)
    return True


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names[type(value)]


def identity(value: Any) -> Hashable:
    """Equal for values that JSON holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return type_of(value), tuple(map(identity, value)) if isinstance(value, list) else value


@dataclass
class Document:
    """What the places of one schema share."""

    named: dict[str, Place] = field(default_factory=dict)  # by $id or $anchor
    work: int = 0

    def spend(self, steps: int, place: Place) -> None:
        self.work += steps
        if self.work > MAX_WORK:
            raise ValueError(f"the schema is past the limit of {MAX_WORK:,} steps to compile, at {place.pointer}")


@dataclass(eq=False)
class Place:
    """A part of a schema document, or a schema that we derived from one."""

    schema: Any
    document: Document
    pointer: str = "#"
    draft: int = 2020
    base: str = ""  # the URI that references are relative to
    is_derived: bool = False  # then it names no keys, and may use the keywords that negation.py makes up
    children: dict[str | int, Place] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.schema, dict) or self.is_derived:
            return
        if isinstance(uri := self.schema.get("$schema"), str) and (known := DRAFT.fullmatch(uri)):
            self.draft = int(known[1] or known[2])
        name = self.schema.get("id" if self.draft <= 4 else "$id")
        if isinstance(name, str) and not (self.draft <= 7 and "$ref" in self.schema):
            self.base, anchor = self.locate(name)
            self.document.named.setdefault(f"{self.base}#{anchor}", self)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := self.schema.get(keyword), str):
                self.document.named.setdefault(f"{self.base}#{name}", self)

    def refuse(self, keyword: str, reason: str = "is not supported") -> ValueError:
        return ValueError(f"{keyword!r} at {self.pointer} {reason}")

    def child(self, *path: str | int) -> Place:
        """The place further down in the document. Asking twice gives the same object, so recursion is recognised."""
        step, *rest = path
        if step not in self.children:
            value = self.schema[step]
            pointer = f"{self.pointer}/{str(step).replace('~', '~0').replace('/', '~1')}"
            if not isinstance(value, Place):
                value = Place(value, self.document, pointer, self.draft, self.base, self.is_derived)
            self.children[step] = value
        return self.children[step].child(*rest) if rest else self.children[step]

    def derive(self, schema: Any) -> Place:
        return Place(schema, self.document, self.pointer, is_derived=True)

    @cached_property
    def negation(self) -> Place:
        return self.derive({"not": self})

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The keywords that constrain, checked and as draft 2020-12 spells them. Subschemas are places."""
        if isinstance(self.schema, bool):
            return {} if self.schema else {"type": []}
        if not isinstance(self.schema, dict):
            raise ValueError(f"the schema at {self.pointer} must be an object or a boolean, not {self.schema!r:.60}")
        if self.draft == 3:
            raise self.refuse("$schema", "is draft 3, which is not supported")
        keywords: dict[str, Any] = {}
        for keyword, (spelling, value) in self.modern_keywords().items():
            form = FORM_OF.get(keyword, "anything")
            if not self.is_derived and not has_form(value, form):
                raise self.refuse(spelling, f"must be {form}, not {self.schema[spelling]!r:.60}")
            if keyword in ("$dynamicRef", "$recursiveRef"):
                raise self.refuse(keyword)
            if form == "a schema":
                value = self.child(spelling)
            elif form == "a list of schemas":
                value = [self.child(spelling, i) for i in range(len(value))]
            elif form == "an object":
                value = {key: self.child(spelling, key) for key in value}
            keywords[keyword] = int(value) if form == "a count" else value
        return keywords

    def modern_keywords(self) -> dict[str, tuple[str, Any]]:
        """For each keyword that counts in this draft: its spelling here, and its value."""
        schema = self.schema
        if self.draft <= 7 and "$ref" in schema:  # these drafts ignore whatever stands beside a reference
            return {"$ref": ("$ref", schema["$ref"])}
        found = {
            keyword: (keyword, value)
            for keyword, value in schema.items()
            if self.is_derived or (keyword in FORM_OF and self.draft >= FIRST_DRAFT.get(keyword, 0))
        }
        if isinstance(schema.get("type"), str):
            found["type"] = "type", [schema["type"]]
        if isinstance(schema.get("items"), list) and "prefixItems" not in found:
            found["prefixItems"] = found.pop("items")
            if "additionalItems" in schema:
                found["items"] = "additionalItems", schema["additionalItems"]
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(schema.get(exclusive), bool):
                del found[exclusive]
                if schema[exclusive] and bound in found:
                    found[exclusive] = found.pop(bound)
            elif exclusive in schema and self.draft == 4:
                raise self.refuse(exclusive, "must be a boolean in draft 4")
        for keyword, harmless in (("uniqueItems", False), ("unevaluatedItems", True), ("unevaluatedProperties", True)):
            if schema.get(keyword) is harmless:
                found.pop(keyword, None)
        return found

    def locate(self, uri: str) -> tuple[str, str]:
        address, _, fragment = uri.partition("#")
        try:
            return urljoin(self.base, address) if address else self.base, unquote(fragment)
        except ValueError:  # not a URI at all, but it can still serve as a name
            return address, unquote(fragment)

    def register_names(self) -> None:
        """Visit every subschema, so that those with an $id or an $anchor are known."""
        for keyword, value in self.schema.items() if isinstance(self.schema, dict) else ():
            form = "an object" if keyword in ("$defs", "definitions") else FORM_OF.get(keyword)
            if form in ("a schema", "a list of schemas") and isinstance(value, list):
                for i in range(len(value)):
                    self.child(keyword, i).register_names()
            elif form == "a schema" or keyword == "additionalItems":
                self.child(keyword).register_names()
            elif form == "an object" and isinstance(value, dict):
                for key in value:
                    self.child(keyword, key).register_names()

    def follow(self, reference: str) -> Place:
        address, fragment = self.locate(reference)
        anchor, *steps = fragment.split("/")
        try:
            place = self.document.named[f"{address}#{anchor}"]
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                place = place.child(int(key) if isinstance(place.schema, list) and key.isdecimal() else key)
        except (LookupError, TypeError):
            raise self.refuse("$ref", f"is {reference!r}, which is not in this schema; nothing is fetched") from None
        return place


Shape = tuple[Place, ...]


def read_document(schema: Any) -> Place:
    root = Place(schema, Document())
    root.document.named.setdefault(f"{root.base}#", root)
    root.register_names()
    return root


# ---- What a shape says ----


def values_of(shape: Shape, keyword: str) -> list[Any]:
    return [place.keywords[keyword] for place in shape if keyword in place.keywords]


def counts_of(shape: Shape, what: str) -> tuple[int, float]:
    """The least and the most "Length", "Items" or "Properties"."""
    return max(values_of(shape, f"min{what}"), default=0), min(values_of(shape, f"max{what}"), default=math.inf)


def types_of(shape: Shape) -> frozenset[str]:
    types = TYPES
    for names in values_of(shape, "type"):
        types &= {*names, "integer"} if "number" in names else set(names)
    return types


def constants_of(shape: Shape) -> dict[Hashable, Any] | None:
    """The values that `enum`, `const` and `type` leave, by identity; None if there is no such list."""
    lists = values_of(shape, "enum") + [[value] for value in values_of(shape, "const")]
    if not lists:
        return None
    shape[0].document.spend(sum(map(len, lists)), shape[0])
    types = types_of(shape)
    first, *others = [{identity(value): value for value in values} for values in lists]
    barred = set(map(identity, barred_of(shape)))
    kept = {key: value for key, value in first.items() if key not in barred and type_of(value) in types}
    return {key: value for key, value in kept.items() if all(key in other for other in others)}


def barred_of(shape: Shape) -> list[Any]:
    """The values that a negated `enum` or `const` forbids."""
    return [value for values in values_of(shape, "barred") for value in values]


def required_of(shape: Shape) -> list[str]:
    return [key for keys in values_of(shape, "required") for key in keys]


def names_of(shape: Shape) -> list[str]:
    """The keys that the schema names, in the order in which they are written."""
    names = [key for place in shape if not place.is_derived for key in place.keywords.get("properties", ())]
    return list(dict.fromkeys(names + required_of(shape)))


def orders_of(shape: Shape) -> list[list[str]]:
    """The orders in which the named keys may come: each of those in which the schema lists them."""
    names = names_of(shape)
    stated = tuple(place for place in shape if not place.is_derived)
    outer = tuple(place for place in stated if not BRANCHING.isdisjoint(place.keywords))
    required = list(dict.fromkeys(required_of(outer + stated)))
    if len(names) <= MAX_SHUFFLED and required != [name for name in names if name in required]:
        return [list(order) for order in itertools.permutations(names)]  # its lists disagree, so no order is meant
    orders = [names, required + names]
    if len(names) <= MAX_REORDERED:  # a schema's own keys before those of its branches
        orders.append(names_of(outer) + names)
    return [list(dict.fromkeys(order)) for order in orders]


def has_free_keys(shape: Shape) -> bool:
    """Whether we write keys that the schema does not name: only where it asks for them, or names none."""
    stated = [place.keywords for place in shape if not place.is_derived]
    if any(
        is_false(keywords.get("additionalProperties")) and not keywords.get("patternProperties") for keywords in stated
    ):
        return False
    asks = any("additionalProperties" in keywords or "patternProperties" in keywords for keywords in stated)
    asks |= not all(map(is_false, values_of(shape, "unevaluatedProperties")))
    return asks or not any(keywords.get("properties") for keywords in stated)


def is_false(place: Place | None) -> bool:
    return place is not None and place.schema is False


def places_for_key(shape: Shape, key: str | None, matching: set[str]) -> Shape:
    """The schemas for the value of a key (None: one without a name) that matches these `patternProperties`."""
    places: list[Place] = []
    for place in shape:
        keywords = place.keywords
        found = [keywords["properties"][key]] if key in keywords.get("properties", ()) else []
        found += [value for pattern, value in keywords.get("patternProperties", {}).items() if pattern in matching]
        places += found or values_of((place,), "additionalProperties")
    return tuple(places)


def places_for_item(shape: Shape, index: int) -> Shape:
    places: list[Place] = []
    for place in shape:
        prefix = place.keywords.get("prefixItems", [])
        places += [prefix[index]] if index < len(prefix) else values_of((place,), "items")
    return tuple(places)


def for_unevaluated(shape: Shape, what: str) -> Iterator[Place]:
    """Each `unevaluatedProperties` or `unevaluatedItems`, as the plain keywords that it comes to in this shape."""
    for place in shape:
        if not (rest := place.keywords.get(f"unevaluated{what}")):
            continue
        scope = applied_by(place, shape)
        if any(isinstance(p.schema, dict) and f"unevaluated{what}" in p.schema and p.draft >= 2019 for p in scope[1:]):
            continue  # which leaves nothing unevaluated
        if what == "Properties" and not values_of(scope, "additionalProperties"):
            kinds = ("properties", "patternProperties")
            evaluated = {kind: {key: True for keys in values_of(scope, kind) for key in keys} for kind in kinds}
            yield place.derive(evaluated | {"additionalProperties": rest})
        elif what == "Items" and not values_of(scope, "items"):
            n_listed = max(map(len, values_of(scope, "prefixItems")), default=0)
            found = values_of(scope, "contains") if place.draft >= 2020 else []
            yield place.derive(
                {"prefixItems": [True] * n_listed, "items": {"anyOf": [rest, *found]} if found else rest}
            )


def applied_by(place: Place, shape: Shape) -> Shape:
    """The place, and the branches and references of it that the shape satisfies."""
    place.document.spend(len(shape) // 4, place)
    scope, left = [place], set(shape) - {place}
    for outer in scope:
        for keyword, value in outer.keywords.items():
            for option in (option for options in choices_made_by(outer, keyword, value) for option in options):
                stated = [inner for inner in option if not inner.is_derived]
                if all(inner in shape for inner in stated):
                    scope += [inner for inner in stated if inner in left]
                    left.difference_update(stated)
    return tuple(scope)


# ---- And, or ----


def multiply_out(places: Shape, trail: Shape = ()) -> list[Shape]:
    """The shapes of which a value must have one to satisfy all the places. Their "not"s are still to be met."""
    shapes: list[Shape] = [()]
    for place in places:
        shapes = product(shapes, alternatives(place, trail), place)
    return shapes


def product(shapes: list[Shape], others: list[Shape], place: Place) -> list[Shape]:
    if len(shapes) * len(others) > MAX_SHAPES:
        raise ValueError(f"anyOf, oneOf and the like at {place.pointer} give more than {MAX_SHAPES:,} alternatives")
    joined = [tuple(dict.fromkeys(shape + other)) for shape in shapes for other in others]
    place.document.spend(1 + sum(map(len, joined)) // 2, place)
    return [shape for shape in joined if types_of(shape)]


def alternatives(place: Place, trail: Shape) -> list[Shape]:
    if place in trail:
        raise trail[-1].refuse("$ref", "leads in a circle without describing a value")
    trail += (place,)
    keywords = place.keywords
    # Keys are written in the order of the shape, so the place stands where its "properties" do.
    shapes: list[Shape] = [()] if "properties" in keywords else [(place,)]
    for keyword, value in keywords.items():
        if keyword == "properties":
            shapes = [(*shape, place) for shape in shapes]
        for options in choices_made_by(place, keyword, value):
            shapes = product(shapes, [shape for option in options for shape in multiply_out(option, trail)], place)
            if len(shapes) > 8:  # a run of `if`s on one key doubles them each time, and few are possible
                shapes = [shape for shape in shapes if not is_impossible((*shape, place))]
    return shapes


def is_impossible(shape: Shape) -> bool:
    """True if the shape needs a key for which it leaves no value. False may only mean that we see no proof."""
    shape[0].document.spend(len(shape) // 4, shape[0])
    negated = [other.keywords for other in values_of(shape, "not")]
    needed = required_of(shape) if types_of(shape) == {"object"} else []
    needed += [
        key for k in negated if list(k) == ["properties"] and len(k["properties"]) == 1 for key in k["properties"]
    ]
    for key in dict.fromkeys(needed):
        places = tuple(properties[key] for properties in values_of(shape, "properties") if key in properties)
        if not types_of(places) or (len(places) > 1 and constants_of(places) == {}):
            return True
    return False


def choices_made_by(place: Place, keyword: str, value: Any) -> Iterator[list[Shape]]:
    """A keyword as choices that must all be made. Each is a list of options, and an option is a tuple of places."""
    if keyword == "$ref":
        yield [(place.follow(value),)]
    elif keyword == "allOf":
        for branch in value:
            yield [(branch,)]
    elif keyword == "anyOf":
        yield [(branch,) for branch in value]
    elif keyword == "oneOf":
        yield [(branch, place.derive({"none of": others})) for branch, others in with_overlapping(value)]
    elif keyword == "if" and ("then" in place.keywords or "else" in place.keywords):
        yield [(value, *values_of((place,), "then")), (value.negation, *values_of((place,), "else"))]
    elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for key, needs in value.items():
            if keyword == "dependentRequired" and not has_form(needs.schema, "a list of strings"):
                raise place.refuse(keyword, f"must have a list of strings for {key!r}")
            needs = place.derive({"required": needs.schema}) if has_form(needs.schema, "a list of strings") else needs
            present = place.derive({"type": "object", "required": [key]})
            yield [(place.derive({"properties": {key: False}}),), (present, needs)]


def with_overlapping(branches: list[Place]) -> Iterator[tuple[Place, list[Place]]]:
    """Each branch of a `oneOf`, with the others that might take the same value: few, in a long list of constants."""
    constants = {branch: constants_of((branch,)) for branch in branches}
    unlisted = [branch for branch in branches if constants[branch] is None]
    holders: dict[Hashable, list[Place]] = defaultdict(list)
    for branch, values in constants.items():
        for value in values or ():
            holders[value].append(branch)
    for branch, values in constants.items():
        others = branches if values is None else unlisted + [other for value in values for other in holders[value]]
        branch.document.spend(len(others), branch)
        yield branch, [other for other in others if other is not branch]
