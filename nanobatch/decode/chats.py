"""A conversation's ids: cut to fit, and with a note of whatever the model's template leaves out."""

import bisect
import re
from contextlib import suppress
from typing import Any

from nanobatch.decode.messages import REASONING_KEYS, for_template, reasoning_keys, source_of
from nanobatch.decode.reasoning import opening_tag
from nanobatch.request.options import Request
from nanobatch.request.token_text import encode_continuation, spelled
from nanobatch.tokenizer import MARK, Json, Tokenizer, is_continued, plain_messages, quote, quote_all

THINK, END_THINK = "<think>", "</think>"
OUR_VARIABLES = ("add_generation_prompt", "continue_final_message")  # Tokenizer.render_chat reads these itself
BESIDE_CONTENT = ("tool_calls", "function_call", "images", "audio")  # fields of a message that the model is to see


def messages_of(request: Request, tokenizer: Tokenizer) -> list[Json]:
    """The system message comes first, unless the conversation has its own."""
    given = [{"role": "user", "content": request.prompt}] if request.messages is None else request.messages
    chat = [for_template(message, tokenizer) for message in plain_messages(given)]
    if request.system is None or any(message["role"] == "system" for message in chat):
        return chat
    return [{"role": "system", "content": request.system}, *chat]


def template_inputs(request: Request) -> dict[str, Any]:
    variables = dict(request.chat_template_kwargs or {})
    if "messages" in variables or "self" in variables:
        raise ValueError("chat_template_kwargs cannot set messages or self")
    return {"tools": request.tools} | variables


def encode_chat(chat: list[Json], inputs: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    """As tokenizer.encode_chat, but an assistant's <think> tags stay special tokens where they have a job to do.

    A template finds earlier reasoning by them, to take it out; and a message that is continued may open its own.
    """
    tags = [tag for tag in (THINK, END_THINK) if tag in tokenizer.control_ids]
    if not tags:
        return tokenizer.encode_chat(chat, **inputs)
    quoted = quote_all(tokenizer, chat)
    for message in quoted if END_THINK in source_of(tokenizer) else quoted[-1:]:
        for tag in tags if message["role"] == "assistant" else ():
            message["content"] = message["content"].replace(quote(tokenizer, tag), tag)
    inputs = inputs | quote_all(tokenizer, {key: inputs[key] for key in inputs.keys() - tokenizer.named_tokens})
    return tokenizer.encode(tokenizer.render_chat(quoted, **inputs), add_special_tokens=False)


def encode_within(chat: list[Json], request: Request, tokenizer: Tokenizer) -> tuple[list[int], int]:
    """The ids, and how many max_prompt_tokens has cut. The longest messages lose their middles; every turn stays."""
    inputs, most = template_inputs(request), request.max_prompt_tokens
    whole = encode_chat(chat, inputs, tokenizer)
    if most is None or len(whole) <= most:
        return whole, 0
    contents = [encode_continuation(tokenizer, message.get("content", "")) for message in chat]

    def text_of(ids: list[int]) -> str:
        return b"".join(tokenizer.token_bytes[i] for i in ids).decode(errors="ignore")  # a cut may split a character

    def capped(cap: int) -> list[int]:
        cut = [
            message | {"content": text_of(ids[: cap // 2]) + text_of(ids[len(ids) - (cap + 1) // 2 :])}
            if len(ids) > cap
            else message
            for message, ids in zip(chat, contents, strict=True)
        ]
        return encode_chat(cut, inputs, tokenizer)

    if (least := len(capped(0))) > most:
        raise ValueError(f"max_prompt_tokens is {most}, but the chat takes {least} tokens even with empty messages")
    ids = capped(bisect.bisect_right(range(most + 1), most, lo=1, key=lambda cap: len(capped(cap))) - 1)
    return ids, len(whole) - len(ids)


def passed_over(chat: list[Json], request: Request, tokenizer: Tokenizer) -> list[str]:
    """What the model will not see. Templates skip unknown roles silently, so tag each message and look for the tags."""
    inputs, source = template_inputs(request), source_of(tokenizer)
    unused = [
        name for name in inputs if name not in ("tools", *OUR_VARIABLES) and name not in re.findall(r"\w+", source)
    ]
    missed = [f"{name!r} of chat_template_kwargs" for name in unused]
    missed += [key for key in BESIDE_CONTENT if key not in source and any(message.get(key) for message in chat)]
    if not reasoning_keys(source):
        missed += [f"a message's {key}" for key in REASONING_KEYS if any(message.get(key) for message in chat)]
    tags = {i: f"{MARK}-{i}-" for i, message in enumerate(chat) if message.get("content")}
    tagged = [
        message | {"content": message["content"] + tags[i]} if i in tags else message for i, message in enumerate(chat)
    ]
    with suppress(ValueError):  # a template that parses content may not take the tags
        text = tokenizer.render_chat(tagged, **inputs)
        seen = set(re.findall(MARK + r"-\d+-", text))
        missed += [f"a message whose role is {chat[i]['role']!r}" for i, tag in tags.items() if tag not in seen]
        if any("tool_calls" in message for message in chat) and text == without_calls(tagged, inputs, tokenizer):
            missed.append("tool_calls")
        if inputs["tools"] and text == tokenizer.render_chat(tagged, **inputs | {"tools": None}):
            missed.append("tools")
    return [f"the model's chat template passes over {what}" for what in dict.fromkeys(missed)]


def without_calls(chat: list[Json], inputs: dict[str, Any], tokenizer: Tokenizer) -> str | None:
    with suppress(ValueError):  # a template may refuse a tool's answer to no call
        return tokenizer.render_chat([{k: v for k, v in m.items() if k != "tool_calls"} for m in chat], **inputs)
    return None


def ends_thinking(chat: list[Json], ids: list[int], request: Request, tokenizer: Tokenizer) -> bool:
    """Whether the prompt ends inside a <think> that the template or the assistant has opened."""
    continued = is_continued(chat, request.chat_template_kwargs or {})
    if continued and THINK in (begun := chat[-1]["content"]):
        return bool(begun.rfind(THINK) > begun.rfind(END_THINK))
    if THINK not in source_of(tokenizer):
        return False
    _, found, rest = spelled(tokenizer, ids).rpartition(THINK)
    if not found or END_THINK in rest or tokenizer.control.search(rest):
        return False
    return not rest.strip() or not any(THINK in message.get("content", "") for message in chat)


def has_reasoned(ids: list[int], request: Request, tokenizer: Tokenizer) -> bool:
    """Whether the prompt has closed the reasoning already, as a template does when thinking is off."""
    marker = request.reasoning_end or ""
    if not (opening := opening_tag(marker)):  # a marker such as a blank line may end any prompt
        return False
    _, found, rest = spelled(tokenizer, ids).rpartition(marker)
    if not found or opening in rest:
        return False
    last = plain_messages(request.messages)[-1:] if request.messages else []
    if last and is_continued(last, request.chat_template_kwargs or {}) and marker in last[0]["content"]:
        return True
    return not rest.strip()
