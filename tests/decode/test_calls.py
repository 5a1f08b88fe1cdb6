"""Tool calls that the model chooses. Each template has the habits of a published one; jsonschema judges arguments."""

import json
from contextlib import contextmanager
from dataclasses import replace

import jsonschema
import openai
import pytest
from fastapi.testclient import TestClient
from scripted import say
from tiny import BOS, EOS, PAD, save_tiny

from nanobatch import Engine, load, score
from nanobatch.request.openai_bodies import CHAT, read_body
from nanobatch.request.reading import job_defaults
from nanobatch.request.token_text import marker_ids
from nanobatch.serve.app import make_app

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
FORMATS = {  # before all calls, a call, between two, after all. PAD and BOS stand for markers that are special tokens
    "qwen": ("", '<call>\n{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}\n</call>", "\n", ""),
    "special": ("", PAD + "{{ c.function | tojson }}" + BOS, "", ""),
    "mistral": (PAD + "[", '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", ", "]"),
    "deepseek": (PAD, "<one>" + NAME + BOS + "{{ '' + c.function.arguments }}</one>", "", "<end>"),
    "llama": ("", '{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}", "{{ raise_exception('one') }}", ""),
    "sorted": ("Calls: [", "{{ c.function | tojson(sort_keys=True) }}", ", ", "]"),
}
XML = ("", "<f=" + NAME + ">{% for k, v in c.function.arguments | items %}<p={{ k }}>{{ v }}{% endfor %}", "", "")
SCHEMAS = {
    "get": {"properties": {"city": {"type": "string"}}, "required": ["city"]},
    "get_all": {"properties": {"days": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMAS[name]}} for name in SCHEMAS]
CALLS = [{"name": "get", "arguments": '{"city": "Tromsø </call>"}'}, {"name": "get_all", "arguments": '{"days": [2]}'}]
HI = [{"role": "user", "content": "Hi"}]
each_format = pytest.mark.parametrize("kind", FORMATS)


def model_for(folder, form):
    first, call, between, last = form
    calls = (
        "{% for c in m.tool_calls %}" + call + "{% if not loop.last %}" + between + "{{ '' }}{% endif %}{% endfor %}"
    )
    calls = "{% if m.tool_calls %}" + first + calls.replace("%}\n", "%}{{ '\\n' }}") + last + "{% endif %}"
    template = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    template += "{% for m in messages %}{{ m.role }}:{{ m.content }}" + calls + EOS + "{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    return load(save_tiny(folder, chat_template=template))


def as_written(tokenizer, kind, calls):
    """What the template makes of these calls, which is what a model has learnt to write."""
    parse = str if kind == "deepseek" else json.loads
    calls = [{"id": "a1b2c3d4e", "function": call | {"arguments": parse(call["arguments"])}} for call in calls]
    text = tokenizer.render_chat([{"role": "assistant", "content": "", "tool_calls": calls}])
    return text.removeprefix("assistant:").removesuffix(f"{EOS}assistant:")


def writing(tokenizer, text):
    """A logits processor that favours every token with which the text goes on, the longest most."""
    pieces = [tokenizer.control_names.get(i, "").encode() or piece for i, piece in enumerate(tokenizer.token_bytes)]
    wanted = (text + EOS).encode()

    def favour(row, logits):
        rest = wanted.removeprefix(b"".join(pieces[token] for token in row.tokens[row.n_prompt :]))
        for token, piece in enumerate(pieces):
            logits[token] += 100 * len(piece) * rest.startswith(piece)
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
    streamed = [call.function.to_dict() for part in parts for call in part.delta.tool_calls or []]
    assert (streamed, parts[-1].finish_reason) == (calls_of(choice), choice.finish_reason)
    if choice.logprobs:
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
    choice.warnings = " ".join(reply.to_dict().get("warnings", []))
    return choice


def calls_of(choice):
    return [call.function.to_dict() for call in choice.message.tool_calls or []]


@each_format
def test_calls_come_back_as_the_template_wrote_them(tmp_path, kind):
    pair, calls = model_for(tmp_path, FORMATS[kind]), CALLS[:1] if kind == "llama" else CALLS
    text = as_written(pair[1], kind, calls)
    for said in ("", "Let me see."):
        choice = ask(pair, f"{said}\n{text}", logprobs=True)
        assert (choice.message.content, calls_of(choice), choice.finish_reason) == (said or None, calls, "tool_calls")
        assert not choice.warnings
    answers = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in choice.message.tool_calls]
    plain = 'Wet <c {"name": "Ann"} Calls '
    choice = ask(pair, plain, messages=[*HI, choice.message, *answers])
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (plain, None, "stop")
    assert calls_of(ask(pair, text, parallel_tool_calls=False)) == calls[:1]
    assert calls_of(ask(pair, text, tool_choice="none")) == []


@each_format
def test_once_opened_a_call_is_valid_at_any_limit(tmp_path, kind):
    model, tokenizer = pair = model_for(tmp_path, FORMATS[kind])
    text = as_written(tokenizer, kind, CALLS[:1])
    opening = marker_ids(tokenizer, text[: text.index("get") + 4] if kind == "llama" else text[: text.index("{")])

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


def test_text_around_calls_stops_and_reasoning(tmp_path):
    pair = model_for(tmp_path, FORMATS["qwen"])
    text = as_written(pair[1], "qwen", CALLS[:1])
    choice = ask(pair, f"A{text} b. c", stop=[".", "city"])
    assert (choice.message.content, calls_of(choice)) == ("A b", CALLS[:1])
    choice = ask(pair, f"A <call>?</think>\n\n{text}", extra_body={"reasoning_end": "</think>"})
    assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("A <call>?", None, CALLS[:1])
    choice = ask(pair, f"<think>A <call> </think>{text}")
    assert (choice.message.content, calls_of(choice)) == ("<think>A <call> </think>", CALLS[:1])
    assert calls_of(ask(pair, '<call>{"name":"get_all","arguments":{}}</call>')) == [CALLS[1] | {"arguments": "{}"}]


def test_an_id_may_be_left_out(tmp_path):
    choice = ask(model_for(tmp_path, FORMATS["mistral"]), PAD + '[{"name": "get_all", "arguments": {"days": [2]}}]')
    assert calls_of(choice) == CALLS[1:]


def test_what_cannot_be_done_is_named(tmp_path):
    text = f"{PAD}<f=get><p=city>Oslo"
    choice = ask(model_for(tmp_path / "xml", XML), text, logprobs=True, extra_body={"skip_special_tokens": False})
    assert (choice.message.content, calls_of(choice)) == (text, []) and "as JSON" in choice.warnings
    assert "".join(entry.token for entry in choice.logprobs.content) == text

    pair = model_for(tmp_path / "qwen", FORMATS["qwen"])
    assert "cannot call tools" in ask(pair, "{}", response_format={"type": "json_object"}).warnings
    assert "num_beams" in ask(pair, "Hi", max_tokens=3, extra_body={"num_beams": 2}).warnings
    odd = [{"type": "function", "function": {"name": "get", "parameters": {"$ref": "#/nowhere"}}}]
    choice = ask(pair, as_written(pair[1], "qwen", CALLS[:1]), tools=odd)
    assert calls_of(choice) == CALLS[:1] and "'get' may be any JSON object" in choice.warnings
