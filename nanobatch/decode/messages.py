"""Messages in the form that a chat template needs, for rows and for the server alike.

OpenAI's clients and logs have one form, and templates disagree with it and with each other. What a template needs is
learnt by rendering a made-up tool call through it.
"""

import hashlib
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nanobatch.tokenizer import MARK, Json, Tokenizer

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # one thing, under the names that it goes by

# The made-up call. Its id has nine letters and digits, the only kind that Mistral's templates take.
NAME, CALL_ID, ARGUMENTS = "made_up_tool", "madeUp123", {"made_up_key": "made up value"}
PARAMETERS = {"type": "object", "properties": {"made_up_key": {"type": "string", "description": "A key"}}}
TOOL = {"type": "function", "function": {"name": NAME, "description": "A tool", "parameters": PARAMETERS}}


def for_template(message: Json, tokenizer: Tokenizer) -> Json:
    source, message = source_of(tokenizer), dict(message)
    if message["role"] == "developer" and "developer" not in source:
        message["role"] = "system"
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message = dict.fromkeys(reasoning_keys(source), reasoning) | message
    if "tool_calls" in message:
        message.setdefault("content", "")  # it was null, on which templates fail
        calls = message.pop("tool_calls")
        if calls:  # some templates take the key of an empty list for a call
            is_list = isinstance(calls, list | tuple)
            message["tool_calls"] = [call_for_template(call, tokenizer) for call in calls] if is_list else calls
    if "tool_call_id" in message:
        message["tool_call_id"] = id_for_template(message["tool_call_id"], tokenizer)
    return message


def with_open_turn(chat: list[Json], tokenizer: Tokenizer) -> list[Json]:
    """The chat, with the words before its last calls as a message of their own if the template needs that.

    Gemma 4's writes such words after the tools' replies, and then ends the turn in which the model is to go on.
    """
    at = max((i for i, message in enumerate(chat) if message["role"] != "tool"), default=0)
    last = chat[at]
    if at == len(chat) - 1 or not (last.get("tool_calls") and last.get("content")):
        return chat
    calls = made_up_calls(arguments_for_template(ARGUMENTS, tokenizer)) | {"content": f"{MARK}words"}
    if f"{MARK}words" not in render_answer(tokenizer, calls, made_up_reply()).partition(f"{MARK}reply")[2]:
        return chat
    return [*chat[:at], {"role": "assistant", "content": last["content"]}, last | {"content": ""}, *chat[at + 1 :]]


def call_for_template(call: Any, tokenizer: Tokenizer) -> Any:
    """An odd call is left for the template to judge."""
    if not isinstance(call, dict):
        return call
    call = dict(call)
    if "id" in call:
        call["id"] = id_for_template(call["id"], tokenizer)
    if isinstance(call.get("function"), dict):
        call["function"] = call_for_template(call["function"], tokenizer)
    if "arguments" in call:
        call["arguments"] = arguments_for_template(call["arguments"], tokenizer)
    return call


def arguments_for_template(arguments: Any, tokenizer: Tokenizer) -> Any:
    """OpenAI's arguments are JSON text, and so are DeepSeek's. Most templates want the object."""
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        arguments = {}
    as_text, _ = needs_of(tokenizer, source_of(tokenizer))
    with suppress(TypeError, ValueError, RecursionError):
        if as_text and not isinstance(arguments, str):
            return json.dumps(arguments, ensure_ascii=False)
        if not as_text and isinstance(arguments, str):
            return json.loads(arguments)
    return arguments


def id_for_template(call_id: Any, tokenizer: Tokenizer) -> Any:
    _, short_ids = needs_of(tokenizer, source_of(tokenizer))
    if not short_ids or re.fullmatch("[A-Za-z0-9]{9}", str(call_id)):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]  # the same for a call and for its answer


def source_of(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.chat_template} {tokenizer.tool_template}"


@lru_cache(maxsize=8)
def reasoning_keys(source: str) -> list[str]:
    """Those that the template reads from a message, as in m.thinking or m["thinking"]."""
    return [key for key in REASONING_KEYS if re.search(rf"""\w\.{key}\b|["']{key}["']""", source)]


@lru_cache(maxsize=8)
def needs_of(tokenizer: Tokenizer, source: str) -> tuple[bool, bool]:
    """Whether the template needs arguments as text, and ids of nine characters. `source` is for the cache's key."""
    with_object = render_answer(tokenizer, made_up_calls(ARGUMENTS))
    with_text = render_answer(tokenizer, made_up_calls(json.dumps(ARGUMENTS)))
    as_text = bool(with_text) and (not with_object or repr(ARGUMENTS) in with_object)  # a repr is not JSON
    arguments = json.dumps(ARGUMENTS) if as_text else ARGUMENTS

    def takes(call_id: str) -> tuple[bool, bool]:
        """A template may check the id in the call, or only in the tool's reply."""
        calls = made_up_calls(arguments, call_id=call_id)
        return bool(render_answer(tokenizer, calls)), bool(render_answer(tokenizer, calls, made_up_reply(call_id)))

    return as_text, takes(CALL_ID) != takes(f"call_{CALL_ID}")


def made_up_calls(arguments: Json | str, count: int = 1, call_id: str = CALL_ID) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def made_up_reply(call_id: str = CALL_ID) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "name": NAME, "content": f"{MARK}reply"}


def render_answer(tokenizer: Tokenizer, *answer: Json) -> str:
    """A question and this answer, up to the end of its turn. Empty if the template refuses them."""
    chat = [{"role": "user", "content": "Hi"}, *answer]
    try:
        return tokenizer.render_chat(chat, [TOOL], add_generation_prompt=False)
    except ValueError:
        return ""
