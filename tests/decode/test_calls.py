"""Tool calls that the model chooses. Each template has the habits of a published one; jsonschema judges arguments."""

import json
import random
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import jsonschema
import openai
import pytest
from fastapi.testclient import TestClient
from scripted import say
from tiny import BOS, EOS, PAD, WORDS, byte_level_tokenizer, save_tiny

from nanobatch import Engine, load, score
from nanobatch.decode.call_formats import cached_toolbox
from nanobatch.decode.prompts import encode_prompt
from nanobatch.request.openai_bodies import CHAT, read_body
from nanobatch.request.reading import job_defaults, make_request
from nanobatch.request.token_text import marker_ids, spelled
from nanobatch.serve.app import make_app
from tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
QUOTE, CALL_END, REPLY = '<|"|>', "<call_end|>", "<|reply>"
SPECIAL = [QUOTE, CALL_END, REPLY, "<|channel>", "<channel|>"]
MACROS = """{% macro bare(v) %}{{ v | tojson if v is iterable and v is not string else v }}{% endmacro %}
{% macro pairs(d) %}{% for k, v in d | dictsort %}{{ k }}:{{ own(v) }}{{ ',' * (not loop.last) }}
{%- endfor %}{% endmacro %}
{% macro own(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' ~ pairs(v) ~ '}' }}
{%- elif v is iterable %}[{% for x in v %}{{ own(x) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def each(argument):
    return "{% for k, v in c.function.arguments | items %}" + argument + "{% endfor %}"


FORMATS = {  # before all calls, a call, between two, after all. PAD and BOS stand for markers that are special tokens
    "qwen3": ("", '<call>\n{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}\n</call>", "\n", ""),
    "special": ("", PAD + "{{ c.function | tojson }}" + BOS, "", ""),
    "mistral": (PAD + "[", '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", ", "]"),
    "deepseek": (PAD, "<one>" + NAME + BOS + "{{ '' + c.function.arguments }}</one>", "", "<end>"),
    "llama": ("", '{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}", "{{ raise_exception('one') }}", ""),
    "sorted": ("Calls: [", "{{ c.function | tojson(sort_keys=True) }}", ", ", "]"),
    "qwen3.5": ("", f"<call>\n<f={NAME}>\n" + each("<p={{ k }}>\n{{ bare(v) }}\n</p>\n") + "</f>\n</call>", "\n", ""),
    "gemma4": ("", PAD + "call:" + NAME + "{{ '{' ~ pairs(c.function.arguments) ~ '}' }}" + CALL_END, "", REPLY),
    "glm": ("", "<call>" + NAME + each("<k>{{ k }}</k><v>{{ bare(v) }}</v>") + "</call>", "", ""),
    "olmo": (
        "<calls>",
        NAME + "(" + each("{{ ', ' * (not loop.first) }}{{ k }}={{ v | tojson }}") + ")",
        "\n",
        "<end>",
    ),
}
NOT_JSON = ["qwen3.5", "gemma4", "glm", "olmo"]
UNREADABLE = ("", "<f=" + NAME + ">" + each("<p={{ k }}>{{ v }}"), "", "")
SCHEMAS = {
    "get": {"properties": {"city": {"type": "string"}}, "required": ["city"]},
    "get_all": {"properties": {"days": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}}},
}
CALLS = [{"name": "get", "arguments": '{"city": "Tromsø </call>"}'}, {"name": "get_all", "arguments": '{"days": [2]}'}]
HI = [{"role": "user", "content": "Hi"}]
each_format = pytest.mark.parametrize("kind", FORMATS)


def tools_of(schemas):
    return [{"type": "function", "function": {"name": name, "parameters": schemas[name]}} for name in schemas]


TOOLS = tools_of(SCHEMAS)


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    """One model, and a tokenizer for each form of call. `thought` stands before an answer, `ending` ends a prompt."""
    folder = save_tiny(tmp_path_factory.mktemp("calls"), num_hidden_layers=1, max_position_embeddings=512)
    model, plain = load(folder, trainable=False)

    @cache
    def with_template(form, thought="", ending="", reply_ends=True):
        first, call, between, last = form
        calls = "{% for c in m.tool_calls %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
        calls = "{% if m.tool_calls %}" + first + calls.replace("%}\n", "%}{{ '\\n' }}") + last + "{% endif %}"
        template = MACROS + "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
        template += "{% for m in messages %}{{ m.role }}:" + thought + "{{ m.content }}" + calls + EOS + "{% endfor %}"
        template += "{% if add_generation_prompt %}assistant:" + ending + "{% endif %}"
        settings = plain.settings | {"chat_template": template, "additional_special_tokens": SPECIAL}
        ends = [len(plain.token_bytes) + SPECIAL.index(REPLY)] if last == REPLY and reply_ends else []
        return model, Tokenizer(plain.source, settings, ends)

    return with_template


def as_written(tokenizer, kind, calls):
    """What the template makes of these calls, which is what a model has learnt to write."""
    parse = str if kind == "deepseek" else json.loads
    calls = [{"id": "a1b2c3d4e", "function": call | {"arguments": parse(call["arguments"])}} for call in calls]
    text = tokenizer.render_chat(
        [{"role": "assistant", "content": "", "tool_calls": calls}], add_generation_prompt=False
    )
    return text.removeprefix("assistant:").removesuffix(EOS)


def writing(tokenizer, text):
    """A logits processor that favours every token with which the text goes on, the longest most."""
    pieces = [tokenizer.control_names.get(i, "").encode() or piece for i, piece in enumerate(tokenizer.token_bytes)]
    wanted = (text + EOS).encode()

    def favour(row, logits):
        rest = wanted.removeprefix(b"".join(pieces[token] for token in row.tokens[row.n_prompt :]))
        for token, piece in enumerate(pieces):
            if rest.startswith(piece):
                logits[token] += 100 * len(piece)
        return logits

    return favour


@contextmanager
def serving(pair, processor=None):
    """OpenAI's client, for a server whose model is steered."""
    with Engine(*pair, quiet=True) as engine, TestClient(make_app(engine, "tiny")) as http:
        start = engine.astart
        engine.astart = lambda request: start(replace(request, logits_processor=processor))
        yield openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=http).chat.completions


def ask(pair, text, **fields):
    """The reply's choice, once a stream has given the same."""
    asked = {"model": "tiny", "messages": HI, "tools": TOOLS, "temperature": 0, "max_tokens": 250} | fields
    with serving(pair, writing(pair[1], text)) as completions:
        reply, chunks = completions.create(**asked), list(completions.create(**asked, stream=True))
    [choice], parts = reply.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content or "" for part in parts) == (choice.message.content or "")
    assert "".join(getattr(part.delta, "reasoning", "") for part in parts) == getattr(choice.message, "reasoning", "")
    streamed = [call.function.to_dict() for part in parts for call in part.delta.tool_calls or []]
    assert (streamed, parts[-1].finish_reason) == (calls_of(choice), choice.finish_reason)
    if choice.logprobs:
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
    choice.warnings = " ".join(reply.to_dict().get("warnings", []))
    return choice


def calls_of(choice):
    return [call.function.to_dict() for call in choice.message.tool_calls or []]


@each_format
def test_calls_come_back_as_the_template_wrote_them(model_for, kind):
    pair, calls = model_for(FORMATS[kind]), CALLS[:1] if kind == "llama" else CALLS
    text = as_written(pair[1], kind, calls)
    for said in ("", "Let me see."):
        choice = ask(pair, f"{said}\n{text}", logprobs=True)
        assert (choice.message.content, calls_of(choice), choice.finish_reason) == (said or None, calls, "tool_calls")
        assert not choice.warnings or (kind == "gemma4" and "uniqueItems" in choice.warnings)
    answers = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in choice.message.tool_calls]
    plain = 'Wet <c {"name": "Ann"} Calls '
    choice = ask(pair, plain, messages=[*HI, choice.message, *answers])
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (plain, None, "stop")
    assert calls_of(ask(pair, text, parallel_tool_calls=False)) == calls[:1]
    assert calls_of(ask(pair, text, tool_choice="none")) == []


@each_format
def test_once_opened_a_call_is_valid_at_any_limit(model_for, kind):
    model, tokenizer = pair = model_for(FORMATS[kind])
    text = as_written(tokenizer, kind, CALLS[:1])
    opening = marker_ids(
        tokenizer, text[: text.index("get") + 4] if kind in ("llama", *NOT_JSON) else text[: text.index("{")]
    )

    def opens(row, logits):
        return say(*opening)(row, logits) if row.n_new < len(opening) else logits

    options = {"temperature": 2, "logprobs": 0, "logits_processor": opens, "seed": 0}
    call, found = read_body(CHAT, {"messages": HI, "tools": TOOLS}), 0
    limits = range(0, 100, 3)
    requests = [call.request(call.prompts[0] | options | {"max_new_tokens": n}, n, job_defaults()) for n in limits]
    with Engine(*pair, quiet=True) as engine:
        for limit, future in zip(limits, [engine.submit(request) for request in requests], strict=True):
            [result] = future.result()
            assert result.error is None and result.completion_tokens <= limit
            assert result.tool_calls or result.finish_reason == "length"
            if result.tool_calls:
                [wanted] = score(model, tokenizer, [{"prompt_ids": result.prompt_ids}], [result.token_ids])
                assert result.logprobs == pytest.approx(wanted, abs=1e-3)
            for made in result.tool_calls or []:
                jsonschema.validate(json.loads(made["arguments"]), SCHEMAS[made["name"]] | {"type": "object"})
                found += 1
    assert found > 5


def test_text_around_calls_stops_and_reasoning(model_for):
    pair = model_for(FORMATS["qwen3"])
    text = as_written(pair[1], "qwen3", CALLS[:1])
    choice = ask(pair, f"A{text} b. c", stop=[".", "city"])
    assert (choice.message.content, calls_of(choice)) == ("A b", CALLS[:1])
    choice = ask(pair, f"A <call>?</think>\n\n{text}", extra_body={"reasoning_end": "</think>"})
    assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("A <call>?", None, CALLS[:1])
    choice = ask(pair, f"<think>A <call> </think>{text}")
    assert (choice.message.content, calls_of(choice)) == ("<think>A <call> </think>", CALLS[:1])
    assert calls_of(ask(pair, '<call>{"name":"get_all","arguments":{}}</call>')) == [CALLS[1] | {"arguments": "{}"}]


def thought_in(opening, closing):
    return "{% if m.reasoning_content %}" + opening + "\n{{ m.reasoning_content }}" + closing + "{% endif %}"


def cue(when_on, when_off):
    return "{{ " + f"{when_off!r} if enable_thinking is false else {when_on!r}" + " }}"


THINKERS = {  # an answer's reasoning, the prompt's end, and what the model writes around its reasoning
    "qwen3.5": (thought_in("<think>", "</think>"), cue("<think>\n", "<think></think>\n"), "{}</think>\n\n"),
    "gemma4": (
        thought_in("<|channel>thought", "<channel|>"),
        cue("", "<|channel>thought\n<channel|>"),
        "<|channel>thought\n{}<channel|>",
    ),
}


@pytest.mark.parametrize("kind", THINKERS)
def test_reasoning_and_then_calls(model_for, kind):
    thought, ending, written = THINKERS[kind]
    _, tokenizer = pair = model_for(FORMATS[kind], thought, ending)
    text = as_written(tokenizer, kind, CALLS)
    choice = ask(pair, written.format("Try <call>.") + text, logprobs=True)
    assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("Try <call>.", None, CALLS)

    answers = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in choice.message.tool_calls]
    request = make_request({"messages": [*HI, choice.message, *answers]}, 0, job_defaults())
    prompt = spelled(tokenizer, encode_prompt(request, tokenizer, pair[0].config).ids)
    assert written.format("Try <call>.").strip() + text + f"{EOS}tool:wet" in prompt

    ways = [{"thinking": False}, {"reasoning_effort": "none"}, {"enable_thinking": False}]
    ways += [{"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False}}]
    for off in ways:
        with serving(pair, writing(tokenizer, "No")) as completions:
            reply = completions.create(model="tiny", messages=HI, temperature=0, extra_body=off)
        assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": "No", "refusal": None}
        assert reply.usage.prompt_tokens == len(tokenizer.encode_chat(HI, enable_thinking=False))
    assert calls_of(ask(pair, text, reasoning_effort="none")) == CALLS


def test_a_model_that_may_reason_can_call_at_once(model_for):
    pair = model_for(FORMATS["gemma4"], *THINKERS["gemma4"][:2])
    choice = ask(pair, as_written(pair[1], "gemma4", CALLS))
    assert (choice.message.content, calls_of(choice)) == (None, CALLS) and "reasoning" not in choice.message.to_dict()


def test_an_id_may_be_left_out(model_for):
    choice = ask(model_for(FORMATS["mistral"]), PAD + '[{"name": "get_all", "arguments": {"days": [2]}}]')
    assert calls_of(choice) == CALLS[1:]


def test_what_cannot_be_done_is_named(model_for):
    text = f"{PAD}<f=get><p=city>Oslo"
    choice = ask(model_for(UNREADABLE), text, logprobs=True, extra_body={"skip_special_tokens": False})
    assert (choice.message.content, calls_of(choice)) == (text, []) and "no form that can be read" in choice.warnings
    assert "".join(entry.token for entry in choice.logprobs.content) == text

    pair = model_for(FORMATS["qwen3"])
    assert "cannot call tools" in ask(pair, "{}", response_format={"type": "json_object"}).warnings
    assert "num_beams" in ask(pair, "Hi", max_tokens=3, extra_body={"num_beams": 2}).warnings
    odd = [{"type": "function", "function": {"name": "get", "parameters": {"$ref": "#/nowhere"}}}]
    choice = ask(pair, as_written(pair[1], "qwen3", CALLS[:1]), tools=odd)
    assert calls_of(choice) == CALLS[:1] and "'get' may be any JSON object" in choice.warnings


# ------------------------------------------------------------------------------------- arguments that are not JSON

TEXT = {"type": "string"}
NODE = {"properties": {"name": TEXT, "kids": {"type": "array", "items": {"$ref": "#"}}}, "type": "object"}
TYPED = [  # a schema's properties, and arguments whose types only the schema tells
    ({"zip": TEXT, "n": {"type": "integer"}, "x": {"type": "number"}}, {"zip": "123", "n": 123, "x": -0.5}),
    ({"a": TEXT, "b": {"type": "boolean"}, "c": TEXT, "d": TEXT}, {"a": "True", "b": True, "c": "null", "d": "[1]"}),
    ({"a": {"type": ["string", "null"]}, "b": {"type": ["string", "null"]}}, {"a": None, "b": "5"}),
    ({"a": {"enum": ["1", 2, None]}, "b": {"anyOf": [{"minimum": 9, "type": "integer"}, TEXT]}}, {"a": "1", "b": "5"}),
    ({"code": TEXT, "none": TEXT, "said": TEXT}, {"code": '\n if a<b:\n\t"\\n" },é:\n', "none": "", "said": '"a"'}),
    ({"a": TEXT, "b": {"type": "integer"}}, {"a": '1, "b": 2'}),
    ({"unit": TEXT, "Town": TEXT, "area": TEXT}, {"unit": "C", "Town": "Oslo", "area": "all"}),
    ({"filter[a b]": {"format": "date", "type": "string"}}, {"filter[a b]": "2024-02-29"}),
    ({"any": {}, "map": {"type": "object"}}, {"any": [[], {}, False, None, "]"], "map": {"a b": {"c": "d\n"}}}),
    (NODE["properties"], {"name": "a", "kids": [{"name": "b", "kids": [{}]}]}),
    ({}, {}),
    ({}, {"free": 5, "keys": "five"}),
]


def toolbox_of(tokenizer, schemas):
    return cached_toolbox(json.dumps(tools_of(schemas)), 1, tokenizer, "")


@pytest.mark.parametrize("kind", NOT_JSON)
def test_arguments_come_back_with_the_schemas_types(model_for, kind):
    _, tokenizer = model_for(FORMATS[kind])
    toolbox, notes = toolbox_of(tokenizer, {f"t{i}": {"properties": named} for i, (named, _) in enumerate(TYPED)})
    assert not notes
    for i, (_, arguments) in enumerate(TYPED):
        text = as_written(tokenizer, kind, [{"name": f"t{i}", "arguments": json.dumps(arguments)}]).removesuffix(REPLY)
        assert toolbox.guide.automaton.accepts(text.encode()), text
        [call] = toolbox.parse(text)
        assert json.dumps(json.loads(call["arguments"]), sort_keys=True) == json.dumps(arguments, sort_keys=True)


@pytest.mark.parametrize("kind", NOT_JSON)
def test_whatever_the_mask_allows_is_valid(model_for, kind):
    limited = {"s": TEXT | {"minLength": 2, "maxLength": 4}, "p": TEXT | {"pattern": "^[<a]+$"}, "c": {"const": "x y"}}
    schemas = [{"properties": named, "required": list(named)} for named, _ in [*TYPED[:9], (limited, None)]]
    schemas += [NODE, {"additionalProperties": {"type": "integer"}, "minProperties": 1}]
    schemas += [
        {"oneOf": [{"properties": {"v": {"type": t}, t: {}}, "required": ["v", t]} for t in ("string", "null")]}
    ]
    _, tokenizer = model_for(FORMATS[kind])
    toolbox, notes = toolbox_of(tokenizer, {chr(ord("a") + i): schema for i, schema in enumerate(schemas)})
    guide, pieces, chance = toolbox.guide, toolbox.tokenizer.token_bytes, random.Random(0)
    weights = [30 if piece[:1] in b'<>/"[]{},:\n1' else 1 for piece in pieces]  # punctuation is what could go wrong
    assert not notes
    for _ in range(150):
        state, tokens = guide.start, []
        while not guide.is_final(state) and len(tokens) < 120:
            [token] = chance.choices(range(len(pieces)), guide.mask(state) * weights)
            step = [token] if chance.random() < 0.8 else guide.closing(state, 6)
            for token in step:
                state = guide.advance(state, token)
            tokens += step
        [call] = toolbox.parse(b"".join(pieces[token] for token in tokens + guide.closing(state)).decode())
        jsonschema.validate(json.loads(call["arguments"]), schemas[ord(call["name"]) - ord("a")] | {"type": "object"})


def test_the_tokenizers_own_spelling_of_a_call_is_natural(model_for, monkeypatch):
    monkeypatch.setattr("tiny.WORDS", [*WORDS, "}<"])  # which is not how a brace before a marker is written
    settings = model_for(FORMATS["gemma4"])[1].settings | {"additional_special_tokens": [*SPECIAL, BOS, EOS, PAD]}
    tokenizer = Tokenizer(byte_level_tokenizer().to_str(), settings)
    guide = toolbox_of(tokenizer, SCHEMAS)[0].guide
    state = guide.start
    for token in marker_ids(tokenizer, as_written(tokenizer, "gemma4", CALLS[:1])):
        assert token not in guide.unnatural(state)
        state = guide.advance(state, token)


def test_what_a_syntax_cannot_hold_is_named(model_for):
    schemas = {"key": {"properties": {"a:b": TEXT}}, "list": {"properties": {"a": {"const": [1]}}}} | SCHEMAS
    _, notes = toolbox_of(model_for(FORMATS["gemma4"])[1], schemas)
    assert [word in note for word, note in zip(["'a:b'", "[1]", "uniqueItems"], notes, strict=True)] == [True] * 3


def test_calls_end_the_turn_where_no_file_says_that_the_marker_after_them_does(model_for):
    pair = model_for(FORMATS["gemma4"], reply_ends=False)
    choice = ask(pair, as_written(pair[1], "gemma4", CALLS) + "a made-up reply")
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == (None, CALLS, "tool_calls")
