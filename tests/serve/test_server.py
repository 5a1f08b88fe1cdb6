"""The real `openai` client against a real server on this computer. The library itself is the oracle for texts."""

import asyncio
import json
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import accumulate
from types import SimpleNamespace
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
import uvicorn
from fastapi.testclient import TestClient
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from scripted import byte_by_byte, watching
from stand_ins import ROOT
from tiny import CHAT_TEMPLATE, EOS_ID, save_tiny, save_tokenizer, tiny_reference

from generate import main
from nanobatch import Engine, generate, load
from nanobatch.kernels.quantize import int16_is_faster
from nanobatch.request.spellings import OPTION_KEYS
from nanobatch.serve import streams
from nanobatch.serve.app import make_app
from nanobatch.serve.command import bound_socket
from nanobatch.serve.connection import Connection

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:deprecated")

PATIENCE = 30  # seconds; only a hang takes that long
KEY, CHAT, COMPLETIONS = "sesame", "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{% for c in m.tool_calls or [] %}({{ c.function.arguments.city }}){% endfor %}{% endfor %}"
) + CHAT_TEMPLATE


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


class Trip(pydantic.BaseModel):
    to: Place  # by way of a $ref
    by_train: bool


TOOLS = [openai.pydantic_function_tool(Trip), {"type": "function", "function": {"name": "rest"}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def server(folder):
    pair = load(folder, device="cpu")
    with Engine(*pair, quiet=True) as engine, bound_socket("127.0.0.1", 0) as listener:
        app = make_app(engine, "org/tiny", KEY, max_body=100_000, max_queue=40)
        running = uvicorn.Server(uvicorn.Config(app, http=Connection, log_level="warning"))
        listener.listen()
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        port = listener.getsockname()[1]
        with client_for(port) as client:
            yield SimpleNamespace(
                pair=pair, engine=engine, port=port, client=client, app=app, state=running.server_state
            )
        running.should_exit = True
        thread.join()


def client_for(port, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=direct)


def chat(server, messages=HI, **fields):
    return server.client.chat.completions.create(model="org/tiny", messages=messages, **fields)


def complete(server, prompt="Hi", **fields):
    return server.client.completions.create(model="org/tiny", prompt=prompt, **fields)


def sent(port, path, body=None, key=KEY, **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"} | headers)
    return connection


def fetch(port, path, body=None, **more):
    connection = sent(port, path, body, **more)
    with connection.getresponse() as response:
        text = response.read().decode()
    connection.close()
    return response.status, text if text.startswith("data:") else json.loads(text)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows_in(engine):
    return engine.stats.running + engine.stats.waiting


@contextmanager
def saying(server, text):
    """The next request alone writes this text, a byte a step, and then EOS."""
    script = iter(byte_by_byte(server.pair[1], text))

    def steer(module, inputs, logits):
        logits[..., next(script, EOS_ID)] += 50 if logits.numel() else 0

    with server.pair[0].head.register_forward_hook(steer):
        yield


@contextmanager
def held(server):
    """No step passes the first until the event is set."""
    opened = threading.Event()
    with watching(server.pair[0], lambda steps: len(steps) < 2 or opened.wait(PATIENCE)) as steps:
        try:
            yield opened, steps
        finally:
            opened.set()


# ------------------------------------------------------------------------------------------------------- protocol


def test_models(server):
    assert [model.id for model in server.client.models.list()] == ["org/tiny"]
    assert server.client.models.retrieve("org/tiny").max_model_len == 256
    for ask in (lambda: server.client.models.retrieve("x"), lambda: complete(server, extra_body={"model": "x"})):
        with pytest.raises(openai.NotFoundError) as caught:
            ask()
        assert caught.value.code == "model_not_found" and "org/tiny" in caught.value.message


def test_completions_have_openais_defaults_and_take_every_kind_of_prompt(server):
    ids = server.pair[1].encode("Hello")
    for given, prompts in [("Hello", 1), (["Hello"] * 2, 2), (ids, 1), ([ids] * 3, 3)]:
        reply = complete(server, given, n=2, seed=5)
        Completion.model_validate(reply.to_dict())
        wanted = generate(*server.pair, {"prompt_ids": ids, "seed": 5}, n=2, temperature=1, max_new_tokens=16)
        assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
            (i, result.text, result.finish_reason) for i, result in enumerate(wanted * prompts)
        ]
        assert reply.usage.prompt_tokens == len(ids) * prompts
        assert reply.usage.completion_tokens == sum(result.completion_tokens for result in wanted) * prompts
    assert len({complete(server, seed=seed).choices[0].text for seed in (None, None, -1, 1)}) == 4
    assert complete(server, top_p=0).choices[0].text == complete(server, temperature=0).choices[0].text


def test_a_chat_goes_on_to_the_end_of_the_context(server):
    reply = chat(server, logit_bias={str(EOS_ID): -100}, user="me", store=False, stop=[], tools=[])
    ChatCompletion.model_validate(reply.to_dict())
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


def test_no_reply_tells_how_much_of_its_prompt_was_cached(server):
    asked = {"messages": [{"role": "user", "content": "Tell me of ducks. " * 8}], "max_tokens": 2, "temperature": 0}
    with watching(server.pair[0]) as steps:
        first, second = (chat(server, **asked).usage for _ in range(2))
    assert first == second and sum(steps) < 1.2 * first.prompt_tokens  # although the cache was used
    *_, last = chat(server, **asked, stream=True, stream_options={"include_usage": True})
    assert last.usage == first and first.prompt_tokens_details is None
    assert "cached_tokens" not in fetch(server.port, "/", asked)[1]["results"][0]


def test_best_of_keeps_the_likeliest(server):
    everything = complete(server, n=6, seed=1, logprobs=0)
    ranked = sorted(everything.choices, key=lambda c: -sum(c.logprobs.token_logprobs) / len(c.logprobs.tokens))
    reply = complete(server, n=2, best_of=6, seed=1)
    assert [(c.text, c.logprobs) for c in reply.choices] == [(c.text, None) for c in ranked[:2]]
    assert reply.usage.completion_tokens == everything.usage.completion_tokens


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(server, max_tokens):
    model, prompt = server.pair[0], "Hello there é 🦆"
    fields = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    [choice] = complete(server, prompt, **fields).choices
    [result] = generate(*server.pair, prompt, max_new_tokens=max_tokens, chat=False)
    ids = torch.tensor(result.prompt_ids + result.token_ids)
    logprobs = model(ids[None])[0, :-1].log_softmax(-1)
    got = choice.logprobs
    assert choice.text == prompt + result.text
    assert got.token_logprobs[0] is got.top_logprobs[0] is None
    assert got.token_logprobs[1:] == pytest.approx(logprobs.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-3)
    assert [max(top.values()) for top in got.top_logprobs[1:]] == pytest.approx(logprobs.amax(1).tolist(), abs=1e-3)
    assert all(token in top for token, top in zip(got.tokens[1:], got.top_logprobs[1:], strict=True))
    assert got.tokens[:2] == ["Hello", " there"] and "bytes:\\xf0" in got.tokens
    assert got.text_offset[:9] == [0, 5, 11, 12, 13, 14, 14, 14, 14]


def test_a_chats_logprobs_spell_its_message(server):
    with saying(server, "a🦆bENDc"):
        [choice] = chat(server, stop="END", logprobs=True, top_logprobs=3, temperature=0).choices
    assert (choice.message.content, choice.finish_reason) == ("a🦆b", "stop")
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "a🦆b"
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].bytes == e.bytes for e in choice.logprobs.content)


def test_a_stream_sends_whole_characters_and_no_stop_string(server):
    body = {"messages": HI, "stop": "END", "stream": True, "stream_options": {"include_usage": True}}
    with saying(server, "a🦆ENxENDc"):
        status, text = fetch(server.port, CHAT, body)
    *events, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    *chunks, last = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    texts = list(accumulate(chunk.choices[0].delta.content or "" for chunk in chunks))
    assert set(texts) <= {"", "a", "a🦆", "a🦆ENx"} and texts[-1] == "a🦆ENx"  # a busy server joins some
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[0].choices[0].delta.role == "assistant" and len({chunk.id for chunk in [*chunks, last]}) == 1
    assert (last.choices, last.usage.completion_tokens) == ([], 11)


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"stop": ["e", "aa"]},
        {"regex": "é[a-z]{3} is the [0-9]{4}"},
        {"num_beams": 3},
        {"reasoning_end": "</think>", "max_reasoning_tokens": 5, "choices": ["yes", "no"]},
    ],
)
def test_streams_add_up_to_the_whole_reply(server, extra):
    fields = {"n": 3, "seed": 2, "max_tokens": 30, "extra_body": extra}
    whole = chat(server, logprobs=True, top_logprobs=2, **fields).choices
    chunks = [chunk.choices[0] for chunk in chat(server, logprobs=True, top_logprobs=2, stream=True, **fields)]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.delta.content or "" for chunk in own) == choice.message.content
        assert "".join(getattr(c.delta, "reasoning", "") for c in own) == getattr(choice.message, "reasoning", "")
        entries = [entry for chunk in own if chunk.logprobs for entry in chunk.logprobs.content]
        assert [entry.token for entry in entries] == [entry.token for entry in choice.logprobs.content]
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + [choice.finish_reason]

    fields |= {"prompt": ["Hello there", "Hi "], "echo": True, "logprobs": 1}
    chunks = [chunk.choices[0] for chunk in complete(server, stream=True, **fields)]
    for choice in complete(server, **fields).choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text and own[-1].finish_reason == choice.finish_reason
        for name in ("tokens", "text_offset"):
            joined = [item for chunk in own if chunk.logprobs for item in getattr(chunk.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)


def test_a_short_samples_text_does_not_wait_for_the_long_ones(server, monkeypatch):
    monkeypatch.setattr("nanobatch.serve.streams.PAUSE", 0)
    fields = {"n": 16, "seed": 0, "temperature": 2, "max_tokens": 50, "extra_body": {"regex": "1|2[0-9]{30}"}}
    chunks = [chunk.choices[0] for chunk in complete(server, "Hi\n", stream=True, **fields)]
    firsts = {chunk.index: (place, chunk.text) for place, chunk in reversed(list(enumerate(chunks)))}
    assert {text[0] for _, text in firsts.values()} == {"1", "2"}
    assert max(place for place, _ in firsts.values()) < len(chunks) / 2


def test_streamed_choices_begin_in_their_order(server):
    """Here some hold their text back for long, as the start of a stop string."""
    letters = dict.fromkeys(map(str, byte_by_byte(server.pair[1], "ab")), 100)
    asked = {"model": "org/tiny", "messages": HI, "n": 8, "seed": 0, "max_tokens": 40, "stop": "a" * 99}
    asked |= {"logit_bias": letters, "frequency_penalty": -2}
    with server.client.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    whole = server.client.chat.completions.create(**asked).choices
    assert [choice.message.content for choice in streamed] == [choice.message.content for choice in whole]


def test_parse(server):
    asked = {"model": "org/tiny", "messages": HI, "response_format": Trip}
    assert isinstance(server.client.chat.completions.parse(**asked).choices[0].message.parsed, Trip)
    with server.client.chat.completions.stream(**asked) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Trip)
    text = chat(server, response_format={"type": "json_object"}, max_tokens=30).choices[0].message.content
    assert isinstance(json.loads(text), dict)


def test_forced_tool_calls(server):
    choices = chat(server, tools=TOOLS, tool_choice="required", n=20, seed=0, temperature=2).choices
    for choice in choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        schema = Trip.model_json_schema() if call.function.name == "Trip" else {"const": {}}
        jsonschema.validate(json.loads(call.function.arguments), schema)
    assert {choice.message.tool_calls[0].function.name for choice in choices} == {"Trip", "rest"}

    named = {"type": "function", "function": {"name": "Trip"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        asked = {"model": "org/tiny", "messages": HI, "tools": TOOLS, "tool_choice": choice}
        with server.client.chat.completions.stream(**asked) as stream:
            [call] = stream.get_final_completion().choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Trip) and call.id

    several = chat(server, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=True, n=20, seed=0)
    assert max(len(choice.message.tool_calls) for choice in several.choices) > 1


def test_tools_and_their_calls_reach_the_template(server):
    call = {"id": "1", "type": "function", "function": {"name": "Trip", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "developer", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "ok"}]}]
    for choice, shown in (("auto", "[Trip][rest]"), ("none", "")):
        reply = chat(server, messages, tools=TOOLS, tool_choice=choice, max_tokens=5, temperature=0)
        prompt = f"{shown}(Oslo)<s>system: Go</s>assistant: </s>tool: ok</s>assistant:"
        [wanted] = generate(*server.pair, prompt, chat=False, max_new_tokens=5)
        assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (wanted.prompt_tokens, wanted.text)


def test_a_reply_with_a_call_can_be_sent_back(server):
    """Its content is null, which a template would print as None, or fail on."""
    called = chat(server, tools=TOOLS[1:], tool_choice="required").choices[0].message
    answer = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "ok"}
    for message in (called, called.model_dump()):
        reply = chat(server, [*HI, message, answer], max_tokens=1)
        prompt = "()<s>user: Hi</s>assistant: </s>tool: ok</s>assistant:"
        assert reply.usage.prompt_tokens == len(server.pair[1].encode(prompt))


def test_our_own_options_are_extra_fields(server):
    [choice] = chat(server, extra_body={"choices": ["yes", "no"], "rank_choices": True}).choices
    assert choice.message.content == max(choice.choice_probs, key=choice.choice_probs.get)
    assert choice.probability == pytest.approx(max(choice.choice_probs.values()))


@pytest.mark.parametrize("n", [1, 2])
def test_a_search_among_choices_keeps_to_the_protocol(server, n):
    labels = ["yes", "yes and no", "no", "é"]
    fields = {"temperature": 0, "n": n, "logprobs": True, "top_logprobs": 2, "extra_body": {"choices": labels}}
    [wanted] = generate(*server.pair, [HI], choices=labels)
    reply, chunks = chat(server, **fields), [chunk.choices[0] for chunk in chat(server, **fields, stream=True)]
    ChatCompletion.model_validate(reply.to_dict())
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (i, wanted.text, "stop") for i in range(n)
    ]
    assert reply.usage.completion_tokens == n * wanted.completion_tokens
    for choice in reply.choices:
        assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == wanted.text
        assert "".join(chunk.delta.content or "" for chunk in chunks if chunk.index == choice.index) == wanted.text
        assert choice.to_dict().get("probability") == wanted.probability


def test_samples_differ_unless_the_temperature_is_0(server):
    for fields, count in [({}, 4), ({"temperature": 0}, 1)]:
        assert len({c.message.content for c in chat(server, n=4, seed=0, max_tokens=8, **fields).choices}) == count


def test_what_cannot_be_done_is_named_in_the_reply(server):
    assert "warnings" not in chat(server, max_tokens=1).to_dict()
    for _ in range(2):  # to every client
        [warning] = chat(server, max_tokens=1, logit_bias={"99999": 1}).warnings
        assert "logit_bias" in warning


def test_the_root_takes_a_row(server):
    status, body = fetch(server.port, "/", {"prompt": "Hi", "max_new_tokens": 5})
    [wanted] = generate(*server.pair, "Hi", chat=True, max_new_tokens=5)
    assert (status, body["results"][0]["text"], body["results"][0]["token_ids"]) == (200, wanted.text, wanted.token_ids)
    for bad, cause in (("{", "must be JSON"), ({"temperature": -1}, "temperature"), ({"stop": ["a"] * 33}, "32")):
        status, body = fetch(server.port, "/", bad if isinstance(bad, str) else {"prompt": "Hi"} | bad)
        assert status == 400 and cause in body["error"]


@pytest.mark.parametrize(
    "options",
    [
        {"n": 129},
        {"num_beams": 129},
        {"logprobs": 21},
        {"logprobs": True, "top_logprobs": 21},
        {"stop": "a" * 257, "max_new_tokens": 0},
        {"guided_choice": list(map(str, range(41))), "rank_choices": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_root_keeps_to_the_limits(server, options):
    status, body = fetch(server.port, "/", {"prompt": "Hi"} | options)
    assert status == 400 and re.search("at most|queue holds", body["error"])


def test_a_model_without_a_chat_template(tiny):
    with Engine(*tiny, quiet=True) as engine, TestClient(make_app(engine, "tiny")) as client:
        [result] = client.post("/", json={"prompt": "Hi", "max_new_tokens": 5}).json()["results"]
        assert result["text"] == generate(*tiny, "Hi", max_new_tokens=5)[0].text
        for path in (CHAT, "/"):
            reply = client.post(path, json={"messages": HI})
            assert reply.status_code == 400 and "no chat template" in reply.text


# ---------------------------------------------------------------------------------------------------------- guards


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 300}], "stream": True}, "messages"),
        (CHAT, {"temperature": 2.5}, "temperature"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"max_tokens": -1}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        (CHAT, {"stop": ["a"] * 33}, "stop"),
        (CHAT, {"stream_options": {"include_usage": True}}, "stream_options"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, {"reasoning_effort": "none", "thinking": True}, "reasoning_effort"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "fly"}}}, "tool_choice"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["Hi", "x" * 300]}, "prompt"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"n": 3, "best_of": 2}, "best_of"),
        (COMPLETIONS, {"logprobs": True}, "logprobs"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 21}, None),
        (COMPLETIONS, {"prompt": [999_999]}, None),
        (COMPLETIONS, {"prompt": "\ud800"}, None),
        (COMPLETIONS, {"regex": "("}, None),
    ],
)
def test_bad_fields_are_refused_by_name(server, path, fields, param):
    status, body = fetch(server.port, path, ({"messages": HI} if path == CHAT else {"prompt": "Hi"}) | fields)
    assert set(body["error"]) == {"message", "type", "param", "code"}
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert (body["error"]["code"] == "context_length_exceeded") == ("xxx" in str(fields))


def test_no_value_in_any_field_is_a_fault_of_the_server(server):
    own = ["model", "stream_options", "best_of", "prompt", "messages", "tool_choice", "parallel_tool_calls"]
    values = [True, 10**400, float("nan"), "\ud800", [], [[]], [{}], {"type": []}]
    for path, base in ((CHAT, {"messages": HI, "tools": TOOLS}), (COMPLETIONS, {"prompt": "Hi"})):
        for key, value in ((key, value) for key in sorted([*OPTION_KEYS, *own]) for value in values):
            status, body = fetch(server.port, path, base | {"max_tokens": 1} | {key: value})
            assert status in (200, 400, 404), (path, key, value, body)


def test_bad_bodies_and_paths(server):
    for body in ("", "{", "[]", b"\xff\xfe\xfd", "[" * 50_000):
        assert fetch(server.port, CHAT, body)[0] == 400
    assert fetch(server.port, CHAT, "", **{"Content-Length": str(10**12)})[0] == 413  # without waiting for it
    assert fetch(server.port, CHAT, iter([b" " * 10_000] * 11))[0] == 413  # chunked
    for path, status in (("/v1/responses", 404), ("/chat/completions", 404), (CHAT, 405)):
        got, body = fetch(server.port, path)
        assert got == status and path in body["error"]["message"] and f"POST {CHAT}" in body["error"]["message"]


def test_the_key_guards_all_but_health(server):
    for path, body in [("/v1/models", None), ("/v1/x", None), (CHAT, {}), (COMPLETIONS, {}), ("/", {})]:
        for key in ("", "sesam", "é"):
            status, reply = fetch(server.port, path, body, key=key)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
    assert fetch(server.port, "/health", key="")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_at_once_and_a_client_that_leaves_frees_its_rows(server, stream):
    body = {"prompt": ["Hi", "Ho"], "n": 20, "max_tokens": 200, "ignore_eos": True, "stream": stream}
    with held(server) as (opened, steps):
        connection = sent(server.port, COMPLETIONS, body)
        until(lambda: rows_in(server.engine) == 40)
        with pytest.raises(openai.RateLimitError):
            complete(server)
        connection.close()
        until(lambda: fetch(server.port, COMPLETIONS, {"prompt": "Hi", "n": 40, "max_tokens": 0})[0] == 200)
        opened.set()
        until(lambda: rows_in(server.engine) == 0)
    assert len(steps) <= 3


def test_a_stalled_reader_gets_no_pile_of_copies_and_loses_its_rows(tiny, monkeypatch):
    body = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "stream": True}
    messages, copies, so_far = [{"type": "http.request", "body": json.dumps(body).encode()}], [], streams.so_far
    monkeypatch.setattr("nanobatch.serve.streams.so_far", lambda row: copies.append(row) or so_far(row))
    monkeypatch.setattr("nanobatch.serve.guards.READ_SECONDS", 1)

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        if "body" in message:
            await asyncio.Future()

    with Engine(*tiny, quiet=True) as engine:
        service = make_app(engine, "tiny").state.service
        scope = {"type": "http", "path": COMPLETIONS, "headers": []}
        asyncio.run(asyncio.wait_for(service(scope, receive, send), PATIENCE))
    assert service.queued == 0 and len(copies) < 10


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_hangs_up_on_a_stalled_reader(server, monkeypatch, stream):
    monkeypatch.setattr("nanobatch.serve.guards.READ_SECONDS", 0.2)
    body = {"prompt": "é" * 200, "n": 8, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": stream}
    before, connection = set(server.state.connections), HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.connect()
    until(lambda: server.state.connections - before)
    [own] = server.state.connections - before
    own.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    connection.request("POST", COMPLETIONS, json.dumps(body), {"Authorization": f"Bearer {KEY}"})
    until(lambda: own not in server.state.connections and server.app.state.service.queued == 0)
    assert own.hang_up.when() < time.monotonic() and not own.hang_up.cancelled()
    connection.close()


def test_a_failed_step_is_an_error_and_the_server_goes_on(server):
    with watching(server.pair[0], lambda _: 1 / 0):
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            complete(server)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(complete(server, stream=True))
    assert complete(server).choices


def test_clients_share_batches_and_bad_ones_harm_nobody(server):
    prompts = [f"Number {i}" for i in range(12)]
    wanted = [result.text for result in generate(*server.pair, prompts, chat=False, max_new_tokens=16, ignore_eos=True)]
    bodies = [{"prompt": prompt, "temperature": 0, "ignore_eos": True} for prompt in prompts]
    with held(server) as (opened, steps), ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda body: fetch(server.port, COMPLETIONS, body), bodies)
        until(lambda: rows_in(server.engine) == 12)
        assert fetch(server.port, COMPLETIONS, {"json_schema": {"type": "duck"}})[0] == 400
        opened.set()
        assert [body["choices"][0]["text"] for _, body in replies] == wanted
    assert len(steps) < 25


# --------------------------------------------------------------------------------------------------------- command


def test_the_manuals_command_and_program_and_then_sigterm(capsys):
    page = (ROOT / "docs/serve.md").read_text(encoding="utf-8")
    flags = shlex.split(re.search(r"^python generate\.py (serve.*)", page, re.MULTILINE)[1])
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    command = [sys.executable, ROOT / "generate.py", *flags, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            started = next(line for line in process.stderr if line.startswith("serving"))
            port = int(re.search(r"127.0.0.1:(\d+)/v1", started)[1])
            exec(program.replace(":8000", f":{port}"), {})
            assert capsys.readouterr().out.splitlines() == re.findall(r"  # (.*)", program)
            assert f"(ours in {'int16' if int16_is_faster() else 'float32'})" in started

            body = {"prompt": "Hi", "n": 2, "max_tokens": 20, "ignore_eos": True, "stream": True}
            with sent(port, COMPLETIONS, body, key=flags[flags.index("--api-key") + 1]).getresponse() as response:
                process.send_signal(signal.SIGTERM)
                text = response.read().decode()
            assert text.count('"finish_reason": "length"') == 2 and text.endswith("[DONE]\n\n")
            assert process.wait(PATIENCE) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize(("flags", "arithmetic"), [("--dtype=float32", "float32"), ("--quantize=int8", "int8")])
def test_a_flag_chooses_the_arithmetic(tmp_path, capsys, monkeypatch, flags, arithmetic):
    tiny_reference().bfloat16().save_pretrained(save_tokenizer(tmp_path))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["serve", "--model", str(tmp_path), "--port", "0", flags]) == 0
    assert f"(ours in {arithmetic})" in capsys.readouterr().err


def test_the_command_says_what_is_wrong_in_one_line(folder, capsys, monkeypatch):
    def fails(*flags):
        assert main(["serve", "--model", str(folder), *flags]) == 2
        [line] = capsys.readouterr().err.splitlines()
        return line

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in fails("--port", str(taken.getsockname()[1]))
    assert "empty" in fails("--api-key", "")
    assert "--prompts" in fails("--prompts", "a.txt")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install fastapi uvicorn" in fails()
