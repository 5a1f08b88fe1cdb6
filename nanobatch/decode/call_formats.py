"""How a model writes a tool call, learnt by rendering a made-up one through its chat template.

A call is the tool's name and its arguments as JSON, with fixed text around them. Granite's and Qwen's template gives

    <tool_call>\\n{"name": "  NAME  ", "arguments":   ARGUMENTS  }\\n</tool_call>
    opening                        inner                        closing

and two calls show what goes between them. With the tools' schemas that makes a grammar, which row/calls.py follows.
"""

import json
import re
from dataclasses import dataclass
from functools import lru_cache, partial
from os.path import commonprefix

from nanobatch.decode.messages import (
    ARGUMENTS,
    CALL_ID,
    NAME,
    arguments_for_template,
    made_up_calls,
    render_answer,
    source_of,
)
from nanobatch.decode.row import Stops
from nanobatch.decode.tool_calls import Toolbox
from nanobatch.request.openai_bodies import arguments_schema
from nanobatch.request.options import Request
from nanobatch.request.token_text import marker_ids, showing
from nanobatch.schema import Guide, from_regex, from_schema
from nanobatch.schema.automaton import Automaton, Grammar
from nanobatch.schema.nodes import Choice, Node, Repeat, Sequence, literal
from nanobatch.tokenizer import MARK, Json, Tokenizer

NOT_JSON = (
    "the model's chat template does not write tool calls as JSON, so any call stays in the text; "
    "set skip_special_tokens to false to keep its markers, or force a call with tool_choice"
)


@dataclass
class CallFormat:
    opening: str
    inner: str
    closing: str
    between: str | None  # None if the template takes one call at a time
    name_first: bool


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
        return None, [NOT_JSON]
    arguments, notes = argument_grammars([tool["function"] for tool in json.loads(tools)])
    triggers = triggers_of(form, list(arguments), tokenizer)
    reopens = form.between is not None and form.opening in form.between
    more = 0 if reopens or form.between is None else max_calls - 1

    markers = tokenizer.control.findall(f"{form.opening} {form.inner} {form.closing} {form.between}")
    shown = showing(tokenizer, frozenset(markers))
    guide = Guide(grammar_of(form, arguments, more), shown.token_bytes, shown.eos_ids, partial(marker_ids, tokenizer))

    name = "(" + "|".join(map(re.escape, sorted(arguments, key=len, reverse=True))) + ")"
    lead = f"(?:^{pattern(form.opening)}" + (f"|{pattern(form.between or '')})" if more else ")")
    inner = pattern(form.inner)
    before, after = (lead + name + inner, "") if form.name_first else (lead, inner + name)
    return Toolbox(Stops(triggers), guide, shown, re.compile(before + r"(?=\{)"), re.compile(after), reopens), notes


# ------------------------------------------------------------------------------------------- reading the template


def learn_format(tokenizer: Tokenizer) -> CallFormat | None:
    one, two = (rendered_calls(tokenizer, count) for count in (1, 2))
    if len(one) != 5 or (one[1] == NAME) == (one[3] == NAME):
        return None
    opening, first, inner, _, closing = one
    opening = opening.rpartition("</think>")[2].lstrip()  # some templates write empty reasoning first
    if first != NAME and not opening_word(opening):  # nothing would tell a call from other JSON
        return None
    return CallFormat(opening, inner, closing.rstrip(), two[4] if len(two) == 9 else None, first == NAME)


def rendered_calls(tokenizer: Tokenizer, count: int) -> list[str]:
    """What the template writes for calls in place of an answer's text, split at each name and arguments."""
    head, _, tail = render_answer(tokenizer, {"role": "assistant", "content": MARK}).partition(MARK)
    text = render_answer(tokenizer, made_up_calls(arguments_for_template(ARGUMENTS, tokenizer), count))
    start = len(commonprefix([head, text]))
    inside = (token.start() for token in tokenizer.control.finditer(text) if token.start() < start < token.end())
    text = text[next(inside, start) :].removesuffix(tail)
    [(key, value)] = ARGUMENTS.items()
    pieces = re.split(rf'({NAME}|\{{\s*"{key}"\s*:\s*"{value}"\s*\}})', text)
    for eos in filter(None, map(tokenizer.control_names.get, tokenizer.eos_ids)):  # a call may have an EOS of its own
        pieces[-1] = pieces[-1].partition(eos)[0]
    return pieces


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


def argument_grammars(functions: list[Json]) -> tuple[dict[str, Grammar], list[str]]:
    """By the tools' names. A schema that cannot be enforced costs a warning, as the model may never call that tool."""
    grammars, notes = {}, []
    for function in functions:
        name = function["name"]
        try:
            grammars[name] = from_schema(arguments_schema(function))
        except ValueError as error:
            grammars[name] = from_schema({"type": "object"})
            notes.append(f"the arguments of the tool {name!r:.80} may be any JSON object: {error}")
    return grammars, notes


def grammar_of(form: CallFormat, arguments: dict[str, Grammar], more: float) -> Grammar:
    """One call, and up to `more` others in the same list."""
    opening, inner, closing, between = (
        from_regex(pattern(text)).root for text in (form.opening, form.inner, form.closing, form.between or "")
    )
    calls: list[Node] = []
    for name, grammar in arguments.items():
        parts = [literal(name), inner, grammar.root]
        calls.append(Sequence(parts if form.name_first else parts[::-1]))
    call = Choice(calls)
    kinds = {type(grammar.automaton) for grammar in arguments.values()} - {Automaton}  # for keys that must differ
    root = Sequence([opening, call, Repeat(Sequence([between, call]), 0, more), closing])
    return Grammar(root, kinds.pop() if kinds else Automaton)


def pattern(text: str) -> str:
    """A regex for the template's fixed text. The model may leave out white space, and write any id or none."""

    def loosely(text: str) -> str:
        return "".join(f"(?:{re.escape(p)})?" if p.isspace() else re.escape(p) for p in re.split(r"(\s+)", text))

    id_member = loosely(f', "id": "{CALL_ID}"')
    return loosely(text).replace(id_member, f"(?:{id_member})?").replace(CALL_ID, "[A-Za-z0-9_-]{1,40}")
