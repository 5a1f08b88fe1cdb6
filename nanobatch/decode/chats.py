"""A conversation's ids: with its reasoning on or off, cut to fit, and with nothing left out unsaid."""

import bisect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from nanobatch.decode.chat_template import grades_answer, is_continued, plain_messages, render
from nanobatch.decode.markers import SWITCHES, THINK, Markers, markers_of, opening_tag
from nanobatch.decode.messages import REASONING_KEYS, for_template, reasoning_keys, source_of, with_open_turn
from nanobatch.request.options import Request
from nanobatch.request.token_text import encode_continuation, encode_ends, spelled
from nanobatch.tokenizer import MARK, Json, Tokenizer, quote, quote_all

OUR_VARIABLES = ("tools", "add_generation_prompt", "continue_final_message", "strftime_now")
BESIDE_CONTENT = ("tool_calls", "function_call", "images", "audio")  # fields of a message that the model is to see
ENDS_WITH_ANSWER = (
    "a chat ends with the assistant's message, which the model continues; to have it write its own answer instead, "
    'set chat_template_kwargs to {"continue_final_message": false}, or to true if you mean this'
)


def messages_of(request: Request, tokenizer: Tokenizer) -> list[Json]:
    """The system message comes first, unless the conversation has its own."""
    given = [{"role": "user", "content": request.prompt}] if request.messages is None else request.messages
    chat = with_open_turn([for_template(message, tokenizer) for message in plain_messages(given)], tokenizer)
    if request.system is None or any(message["role"] == "system" for message in chat):
        return chat
    return [{"role": "system", "content": request.system}, *chat]


def template_inputs(request: Request, tokenizer: Tokenizer) -> dict[str, Any]:
    variables = dict(request.chat_template_kwargs or {})
    if "messages" in variables or "self" in variables:
        raise ValueError("chat_template_kwargs cannot set messages or self")
    switches = [] if request.thinking is None else [name for name in SWITCHES if name in source_of(tokenizer)]
    usual = {"tools": request.tools, "strftime_now": (request.now or datetime.now()).strftime}
    return usual | dict.fromkeys(switches, request.thinking) | variables


def settle_last_answer(request: Request, chat: list[Json], inputs: Json, tokenizer: Tokenizer) -> Request:
    """A last message of the assistant may be a start to go on from, a text to grade, or a training row's answer.

    `chat` and `inputs` are changed to say which.
    """
    if len(chat) < 2 or not is_continued(chat, inputs | {"continue_final_message": True}):
        return request
    if "continue_final_message" in inputs:
        if not inputs["continue_final_message"] and "add_generation_prompt" not in inputs:
            chat.pop()
    elif grades_answer(tokenizer, chat, inputs):
        inputs["add_generation_prompt"] = True
    elif re.search(r"\A\w+\Z|[\d.!?。)\]}`]\Z", chat[-1]["content"]):  # a label or a sentence, unlike "It is" or "{"
        return request.noting(ENDS_WITH_ANSWER)
    return request


def chat_text(chat: list[Json], inputs: Json, tokenizer: Tokenizer) -> str:
    """What tokenizer.encode_chat encodes, but an assistant's <think> tags stay special where they have a job to do.

    A template finds earlier reasoning by them, to take it out; and a message that is continued may open its own.
    """
    closing = (markers_of(tokenizer) or THINK).closing
    tags = [opening_tag(closing), closing] if opening_tag(closing) else []
    quoted = quote_all(tokenizer, chat)
    for message in quoted if closing in source_of(tokenizer) else quoted[-1:]:
        for tag in tags if message["role"] == "assistant" else ():
            message["content"] = message["content"].replace(quote(tokenizer, tag), tag)
    inputs = inputs | quote_all(tokenizer, {key: inputs[key] for key in inputs.keys() - tokenizer.named_tokens})
    return render(tokenizer, quoted, inputs)


def encode_within(chat: list[Json], text_of: Callable[[list[Json]], str], most: int, tokenizer: Tokenizer) -> list[int]:
    """The ids of a chat that has more than `most`. The longest messages lose their middles; every turn stays."""
    encode_content = partial(encode_continuation, tokenizer)
    contents = [encode_ends(encode_content, message.get("content", ""), most)[0] for message in chat]

    def joined(ids: list[int]) -> str:
        return b"".join(tokenizer.token_bytes[i] for i in ids).decode(errors="ignore")  # a cut may split a character

    def capped(cap: int) -> list[int]:
        cut = [
            message | {"content": joined(ids[: cap // 2]) + joined(ids[len(ids) - (cap + 1) // 2 :])}
            if len(ids) > cap
            else message
            for message, ids in zip(chat, contents, strict=True)
        ]
        return encode_ends(partial(tokenizer.encode, add_special_tokens=False), text_of(cut), most)[0]

    if (least := len(capped(0))) > most:
        raise ValueError(f"max_prompt_tokens is {most}, but the chat takes {least} tokens even with empty messages")
    return capped(bisect.bisect_right(range(most + 1), most, lo=1, key=lambda cap: len(capped(cap))) - 1)


def passed_over(request: Request, chat: list[Json], inputs: Json, tokenizer: Tokenizer) -> list[str]:
    """What the model will not see. Templates skip unknown roles silently, so tag each message and look for the tags."""
    source = source_of(tokenizer)
    unused = [name for name in inputs if name not in OUR_VARIABLES and name not in re.findall(r"\w+", source)]
    missed = [f"{name!r} of chat_template_kwargs" for name in unused if name in (request.chat_template_kwargs or {})]
    missed += [key for key in BESIDE_CONTENT if key not in source and any(message.get(key) for message in chat)]
    if not reasoning_keys(source):
        missed += [f"a message's {key}" for key in REASONING_KEYS if any(message.get(key) for message in chat)]
    tags = {i: f"{MARK}-{i}-" for i, message in enumerate(chat) if message.get("content")}
    tagged = [
        message | {"content": message["content"] + tags[i]} if i in tags else message for i, message in enumerate(chat)
    ]
    skipped = []
    with suppress(ValueError):  # a template that parses content may not take the tags
        text = render(tokenizer, tagged, inputs)
        seen = set(re.findall(MARK + r"-\d+-", text))
        skipped = [chat[i] for i, tag in tags.items() if tag not in seen]
        if any("tool_calls" in message for message in chat) and text == without_calls(tagged, inputs, tokenizer):
            missed.append("tool_calls")
        if inputs["tools"] and text == render(tokenizer, tagged, inputs | {"tools": None}):
            missed.append("tools")
    for message in skipped:
        missed.append(f"a message whose role is {message['role']!r}")
        if "tool_calls" not in message and request.journal_version > 1:  # many templates drop the words beside a call
            raise ValueError(f"the model's chat template passes over {missed[-1]}; put its text into another message")
    return [f"the model's chat template passes over {what}" for what in dict.fromkeys(missed)]


def without_calls(chat: list[Json], inputs: Json, tokenizer: Tokenizer) -> str | None:
    with suppress(ValueError):  # a template may refuse a tool's answer to no call
        return render(tokenizer, [{k: v for k, v in m.items() if k != "tool_calls"} for m in chat], inputs)
    return None


# ------------------------------------------------------------------------------------------------------------ reasoning


def settle_reasoning(
    request: Request, text: str, chat: list[Json], inputs: Json, tokenizer: Tokenizer
) -> tuple[Request, str]:
    """The request with the markers that its rows must watch for, and what to add to the chat's text, if anything."""
    learnt = markers_of(tokenizer) if request.journal_version > 1 else None
    markers = learnt or THINK
    is_open = ends_open(text, chat, markers, tokenizer)
    if request.thinking and not learnt:
        request = request.noting("thinking does nothing, as the model's chat template knows of no reasoning")
    if continued := is_continued(chat, inputs):
        begun = chat[-1]["content"]
        is_open |= begun.rfind(markers.opening) > begun.rfind(markers.closing)
    may_open = learnt is not None and not (continued or is_open or text.rstrip().endswith(markers.closing))
    will_open = may_open and (markers.unbidden or any(map(inputs.get, SWITCHES)))
    if request.thinking is False and not continued and (is_open or will_open):
        return request, markers.skipping(is_open)
    if is_open:
        return replace(request, reasoning_end=request.reasoning_end or markers.closing), ""
    if may_open and request.reasoning_end is None and not (request.thinking is False and request.constraint):
        return replace(request, reasoning_start=markers.opening, reasoning_end=markers.closing), ""
    return request, ""


def ends_open(text: str, chat: list[Json], markers: Markers, tokenizer: Tokenizer) -> bool:
    """Whether the template has opened the reasoning at the end of the prompt."""
    _, found, rest = text.rpartition(markers.opening)
    if not found or markers.closing in rest or tokenizer.control.search(rest):
        return False
    return not rest.strip() or not any(markers.opening in message.get("content", "") for message in chat)


def has_reasoned(ids: list[int], request: Request, tokenizer: Tokenizer) -> bool:
    """Whether the prompt has closed the reasoning already, as a template does when thinking is off."""
    marker = request.reasoning_end or ""
    if request.reasoning_start or not marker.endswith((">", "]")):  # a marker such as a blank line may end any prompt
        return False
    _, found, rest = spelled(tokenizer, ids).rpartition(marker)
    if not found or (opening_tag(marker) or marker) in rest:
        return False
    last = plain_messages(request.messages)[-1:] if request.messages else []
    if last and is_continued(last, request.chat_template_kwargs or {}) and marker in last[0]["content"]:
        return True
    return not rest.strip()
