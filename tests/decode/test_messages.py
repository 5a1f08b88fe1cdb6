"""Messages as clients send them reach each template in its own form. transformers renders that form, as the oracle."""

import json

import pytest
import transformers
from test_chats import chat, prompt_of
from tiny import save_tokenizer

from nanobatch.decode.messages import with_open_turn
from tokenizer import load_tokenizer

CITY = {"city": "Tromsø"}
PAIRS = "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"


def template(call="", message="m.content + ' '"):
    calls = "{% if 'tool_calls' in m %}calls:{% for c in m.tool_calls %}" + call + "{% endfor %}{% endif %}"
    return "{% for m in messages %}{{ m.role }}:{{ " + message + " }}" + calls + "{{ m.tool_call_id }}{% endfor %}"


def exchange(arguments, call_id="call_1", **fields):
    call = {"id": call_id, "type": "function", "function": {"name": "forecast", "arguments": arguments}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]} | fields
    return [*chat(user="Rain?"), called, {"role": "tool", "tool_call_id": call_id, "content": "wet"}]


@pytest.mark.parametrize(
    ("source", "given", "meant"),
    [
        (template(PAIRS), exchange(json.dumps(CITY), content=None), exchange(CITY)),
        (template(PAIRS), exchange(""), exchange({})),
        (template("{{ c.function.arguments | tojson }}"), exchange(json.dumps(CITY)), exchange(CITY)),
        (template("{{ c.function.arguments | tojson }}"), exchange("{cut"), exchange("{cut")),
        (template("{{ '' + c.function.arguments }}"), exchange(CITY), exchange('{"city": "Tromsø"}')),
        (template("{{ c.function.arguments }}"), exchange(CITY), exchange('{"city": "Tromsø"}')),
        (template(), [{"role": "assistant", "content": "a", "tool_calls": []}, *chat(user="b")], None),
        (template(), chat(developer="a", user="b"), chat(system="a", user="b")),
        (
            template(PAIRS, "m.content ~ m.reasoning_content"),
            exchange(CITY, reasoning="a"),
            exchange(CITY, reasoning_content="a"),
        ),
        (
            template(PAIRS, "m.content ~ m['thinking']"),
            exchange(CITY, reasoning_content="a"),
            exchange(CITY, thinking="a"),
        ),
    ],
)
def test_the_template_gets_its_own_form(tmp_path, source, given, meant):
    folder, before = save_tokenizer(tmp_path, chat_template=source), json.dumps(given)
    wanted = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        meant or chat(assistant="a", user="b")
    )
    assert prompt_of(load_tokenizer(folder), {"messages": given}).ids == wanted["input_ids"]
    assert json.dumps(given) == before


def test_words_before_a_call_stay_before_it(tmp_path):
    """The second template has a habit of Gemma 4's: it writes replies within the calling message, before its words."""
    replies = "{% if m.tool_calls %}call{{ messages[loop.index:] | map(attribute='content') | join }}{% endif %}"
    late = "{% for m in messages %}" + replies + "{{ m.content if m.role != 'tool' }}{% endfor %}"
    given = exchange(CITY, content="Wait.")
    assert with_open_turn(given, load_tokenizer(save_tokenizer(tmp_path, chat_template=template()))) == given
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, chat_template=late))
    assert tokenizer.render_chat(given) == "Rain?callwetWait."
    assert tokenizer.render_chat(with_open_turn(given, tokenizer)) == "Rain?Wait.callwet"


def test_ids_are_shortened_only_for_a_template_that_needs_it(tmp_path):
    def text(call, call_id, **more):
        tokenizer = load_tokenizer(save_tokenizer(tmp_path, chat_template=template(call, **more)))
        return tokenizer.decode(prompt_of(tokenizer, {"messages": exchange({}, call_id)}).ids)

    picky = "{{ c.id if c.id | length == 9 else raise_exception('nine') }}"
    short = text(picky, "call_0123456789")[-9:]
    assert short.isalnum() and text(picky, "call_0123456789") == text("{{ c.id }}", short)
    in_reply = "raise_exception('nine') if m.role == 'tool' and m.tool_call_id | length != 9 else m.content + ' '"
    assert text("{{ c.id }}", "call_0123456789", message=in_reply) == text("{{ c.id }}", short)
    assert text("{{ c.id }}", "call_0123456789").count("call_0123456789") == 2


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (template(PAIRS), "reasoning"),
        (template(message="m.content ~ m.reasoning").replace("in m %", "in [] %"), "calls"),
    ],
)
def test_reasoning_or_calls_that_a_template_drops_are_named(tmp_path, source, named):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, chat_template=source))
    [note] = prompt_of(tokenizer, {"messages": exchange({}, reasoning="Hm")}).request.notes
    assert named in note


def test_a_template_finds_earlier_reasoning_by_its_special_tags(tmp_path):
    source = template(message="m.content.split('</think>')[-1] if m.role == 'assistant' else m.content")
    oracle = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, chat_template=source))
    oracle.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    oracle.save_pretrained(tmp_path)
    tokenizer, messages = load_tokenizer(tmp_path), chat(assistant="<think>Hm</think>Yes", user="</think></s>")
    ids = prompt_of(tokenizer, {"messages": messages}).ids
    assert tokenizer.decode(ids) == "assistant:Yesuser:</think></s>"  # a user's tags stay text
