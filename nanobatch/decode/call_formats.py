"""How a model writes a tool call, learnt by rendering a made-up one through its chat template.

A call is the tool's name and its arguments, with fixed text around them. Granite's and Qwen3's template gives

    <tool_call>\\n{"name": "  NAME  ", "arguments":   ARGUMENTS  }\\n</tool_call>
    opening                        inner                        closing

and two calls show what goes between them. The arguments are JSON, or in a syntax of call_arguments.py.
With the tools' schemas that makes a grammar, which tool_calls.py follows.
"""

import json
import re
from dataclasses import astuple, dataclass
from functools import lru_cache, partial
from os.path import commonprefix
from typing import Any

from nanobatch.decode.call_arguments import Arguments, JsonArguments, OtherArguments, Syntax
from nanobatch.decode.messages import CALL_ID, NAME, arguments_for_template, made_up_calls, render_answer, source_of
from nanobatch.decode.row import Stops
from nanobatch.decode.tool_calls import Toolbox
from nanobatch.request.openai_bodies import arguments_schema
from nanobatch.request.options import Request
from nanobatch.request.token_text import marker_ids, showing
from nanobatch.schema import Guide, from_regex
from nanobatch.schema.automaton import Automaton, Grammar
from nanobatch.schema.nodes import Choice, Node, Repeat, Sequence, literal
from nanobatch.tokenizer import MARK, Json, Tokenizer

KEY, EARLIER_KEY, NUMBER, STRING = "made_up_key", "made_up_first", 918273645, "made up value"
TRICKY = {KEY: " \"a\" 'b'\n\\é ", EARLIER_KEY: [{"c": "d"}, 1.5, None], "made_up_flag": True}
UNKNOWN_FORMAT = (
    "the model's chat template writes tool calls in no form that can be read, so any call stays in the text; "
    "set skip_special_tokens to false to keep its markers, or force a call with tool_choice"
)


@dataclass
class CallFormat:
    opening: str
    inner: str
    closing: str
    between: str | None  # None if the template takes one call at a time
    name_first: bool = True
    syntax: Syntax | None = None  # of the arguments; None for JSON


def toolbox_for(request: Request, tokenizer: Tokenizer) -> tuple[Toolbox | None, list[str]]:
    """What lets the request's rows call its tools, if they can; and what to warn of."""
    if request.constraint:
        return None, [
            "the model cannot call tools under a format or a constraint; ask for that once it has called them"
        ]
    if request.num_beams > 1:
        return None, ["under num_beams, any tool call stays in the text"]
    return cached_toolbox(json.dumps(request.tools), request.max_calls, tokenizer, source_of(tokenizer))


@lru_cache(maxsize=16)  # an agent sends the same tools in every turn. `source` is for the key
def cached_toolbox(tools: str, max_calls: float, tokenizer: Tokenizer, source: str) -> tuple[Toolbox | None, list[str]]:
    if (form := learn_format(tokenizer)) is None:
        return None, [UNKNOWN_FORMAT]
    # Where the template sorts the keys, the model has learnt to write them in that order.
    listed = json.loads(tools, object_pairs_hook=in_order if sorts_keys(tokenizer) else None)
    arguments, notes = arguments_of([tool["function"] for tool in listed], form.syntax)
    triggers = triggers_of(form, list(arguments), tokenizer)
    reopens = form.between is not None and form.between.startswith(form.closing) and form.opening in form.between
    more = 0 if reopens or form.between is None else max_calls - 1

    fixed_text, added = str(astuple(form)), tokenizer.splitter.get_added_tokens_decoder().values()
    markers = frozenset(token.content for token in added if token.content in fixed_text)
    shown, encode = showing(tokenizer, markers), partial(encode_call, tokenizer, Stops(markers))
    guide = Guide(grammar_of(form, arguments, more), shown.token_bytes, shown.eos_ids, encode)

    name = "(" + "|".join(map(re.escape, sorted(arguments, key=len, reverse=True))) + ")"
    lead = f"(?:^{pattern(form.opening)}" + (f"|{pattern(form.between or '')})" if more else ")")
    inner = pattern(form.inner)
    before, after = (lead + name + inner, "") if form.name_first else (lead + r"(?=\{)", inner + name)
    return Toolbox(Stops(triggers), guide, shown, re.compile(before), re.compile(after), arguments, reopens), notes


def encode_call(tokenizer: Tokenizer, markers: Stops, text: str) -> list[int]:
    """The ids of part of a call. It may end within a marker, which joins nothing before it: "}<end" starts with "}"."""
    data = text.encode()
    at = markers.partial(data)
    return marker_ids(tokenizer, data[:at].decode()) + marker_ids(tokenizer, data[at:].decode())


# ------------------------------------------------------------------------------------------- reading the template


def learn_format(tokenizer: Tokenizer) -> CallFormat | None:
    as_json = rf'({NAME}|\{{\s*"{KEY}"\s*:\s*"{STRING}"\s*\}})'
    one, two = (re.split(as_json, rendered_calls(tokenizer, {KEY: STRING}, count)) for count in (1, 2))
    if len(one) != 5 or (one[1] == NAME) == (one[3] == NAME):
        return learn_other_format(tokenizer)
    opening, first, inner, _, closing = one
    if first != NAME and not opening_word(opening):  # nothing would tell a call from other JSON
        return None
    return CallFormat(opening, inner, closing, two[4] if len(two) == 9 else None, first == NAME)


def learn_other_format(tokenizer: Tokenizer) -> CallFormat | None:
    """Where arguments are not JSON, their punctuation is what calls with none, one and two of them differ in."""

    def fixed_texts(arguments: Json, count: int = 1) -> list[str]:
        return re.split(f"{NAME}|{KEY}|{EARLIER_KEY}|{NUMBER}|{STRING}", rendered_calls(tokenizer, arguments, count))

    match fixed_texts({}), fixed_texts({KEY: STRING}), fixed_texts({KEY: NUMBER, EARLIER_KEY: NUMBER}):
        case [opening, empty], [_, _, to_string, _], [_, to_key, after_key, to_next_key, _, to_end]:
            inner = commonprefix([empty, to_key])
            closing = empty.removeprefix(inner)
        case _:
            return None
    before_key, after_value = to_key.removeprefix(inner), to_end.removesuffix(closing)
    comma = to_next_key.removeprefix(after_value).removesuffix(before_key)
    tricky = rendered_calls(tokenizer, TRICKY).removeprefix(opening + NAME + inner)
    nests = json.dumps(TRICKY[EARLIER_KEY]) not in tricky
    syntax = Syntax(before_key, after_key, after_value, comma, to_string.removeprefix(after_key), nests)

    # That was a guess. It stands if it reads a tricky call back as it was given.
    arguments = OtherArguments({"type": "object"}, syntax)
    if (
        not arguments.written.matches(tricky.removesuffix(closing))
        or json.loads(arguments.read(tricky, 0)[0]) != TRICKY
    ):
        return None
    two = fixed_texts({}, 2)
    return CallFormat(opening, inner, closing, two[1].removeprefix(inner) if len(two) == 3 else None, syntax=syntax)


def rendered_calls(tokenizer: Tokenizer, arguments: Json, count: int = 1) -> str:
    """What the template writes for calls in place of an answer's text."""
    head, _, tail = render_answer(tokenizer, {"role": "assistant", "content": MARK}).partition(MARK)
    text = render_answer(tokenizer, made_up_calls(arguments_for_template(arguments, tokenizer), count))
    start = len(commonprefix([head, text]))
    inside = (token.start() for token in tokenizer.control.finditer(text) if token.start() < start < token.end())
    text = text[next(inside, start) :].removesuffix(tail)
    calls, name, last = text.rpartition("</think>")[2].rpartition(NAME)  # some templates write empty reasoning first
    for eos in filter(None, map(tokenizer.control_names.get, tokenizer.eos_ids)):  # a call may have an EOS of its own
        last = last.partition(eos)[0]
    return (calls + name + last).strip()


def sorts_keys(tokenizer: Tokenizer) -> bool:
    text = rendered_calls(tokenizer, {KEY: STRING, EARLIER_KEY: STRING})
    return text.find(EARLIER_KEY) < text.find(KEY)


def in_order(members: list[tuple[str, Any]]) -> Json:
    return dict(sorted(members, key=lambda member: member[0].lower()))  # as Jinja's dictsort does


def opening_word(opening: str) -> str:
    """Such as <tool_call>. Empty for a call that is bare JSON, as Llama 3's are."""
    word = re.split(r"[{\n]", opening)[0].strip()
    return word if re.search(r"\w", word) else ""


def triggers_of(form: CallFormat, names: list[str], tokenizer: Tokenizer) -> list[str]:
    if special := tokenizer.control.match(form.opening):
        return [special[0]]
    if word := opening_word(form.opening):
        return [word.partition(CALL_ID)[0]]
    openings = form.opening, "".join(form.opening.split())  # only a tool's name tells such a call from other JSON
    return [opening + name + form.inner[:1] for opening in openings for name in names]


# --------------------------------------------------------------------------------------------------- the grammar


def arguments_of(functions: list[Json], syntax: Syntax | None) -> tuple[dict[str, Arguments], list[str]]:
    """By the tools' names. A schema that cannot be enforced costs a warning, as the model may never call that tool."""

    def compiled(schema: Json) -> Arguments:
        return OtherArguments(schema, syntax) if syntax else JsonArguments(schema)

    arguments, notes = {}, []
    for function in functions:
        name = function["name"]
        try:
            arguments[name] = compiled(arguments_schema(function))
        except (ValueError, RecursionError) as error:
            arguments[name] = compiled({"type": "object"})
            notes.append(f"the arguments of the tool {name!r:.80} may be any JSON object: {error}")
        if syntax and syntax.nests and '"uniqueItems": true' in json.dumps(function):
            notes.append(f"a list for the tool {name!r:.80} may repeat an item: uniqueItems holds only in JSON")
    return arguments, notes


def grammar_of(form: CallFormat, arguments: dict[str, Arguments], more: float) -> Grammar:
    """One call, and up to `more` others in the same list."""
    opening, inner, closing, between = (
        from_regex(pattern(text)).root for text in (form.opening, form.inner, form.closing, form.between or "")
    )
    calls: list[Node] = []
    for name, own in arguments.items():
        parts = [literal(name), inner, own.written.root]
        calls.append(Sequence(parts if form.name_first else parts[::-1]))
    call = Choice(calls)
    kinds = {type(own.written.automaton) for own in arguments.values()} - {Automaton}  # for keys that must differ
    root = Sequence([opening, call, Repeat(Sequence([between, call]), 0, more), closing])
    return Grammar(root, kinds.pop() if kinds else Automaton)


def pattern(text: str) -> str:
    """A regex for the template's fixed text. The model may leave out white space, and write any id or none."""

    def loosely(text: str) -> str:
        return "".join(f"(?:{re.escape(p)})?" if p.isspace() else re.escape(p) for p in re.split(r"(\s+)", text))

    id_member = loosely(f', "id": "{CALL_ID}"')
    return loosely(text).replace(id_member, f"(?:{id_member})?").replace(CALL_ID, "[A-Za-z0-9_-]{1,40}")
