"""What the package adds to Tokenizer.render_chat: checked messages, content in parts, and an answer that is begun.

Templates differ in their habits. Each habit is learnt by rendering a made-up chat, never from the model's name.
"""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nanobatch.decode.messages import source_of
from nanobatch.request.options import Request
from nanobatch.request.token_text import TAG, sample_chat
from nanobatch.tokenizer import MARK, Json, Tokenizer

PART_FIELDS = "fields of the parts"  # the key under which a message keeps them, once its parts are one text


def plain_messages(messages: Any) -> list[Json]:
    """Copies in one form: a null field is left out, and content in parts is one text."""
    wanted = 'messages must be a non-empty list of {"role": text, "content": text or a list of text parts}'
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(wanted)
    chat = []
    for number, given in enumerate(messages):
        given = given.model_dump() if hasattr(given, "model_dump") else given  # as the openai package returns them
        message = {key: given[key] for key in given if given[key] is not None} if isinstance(given, Mapping) else {}
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list | tuple) and all(map(is_text_part, content)):
            message[PART_FIELDS] = [{key: part[key] for key in part if key not in ("type", "text")} for part in content]
            content = message["content"] = "".join(part["text"] for part in content)
        if not isinstance(message.get("role"), str) or not isinstance(content, str):
            raise ValueError(f"{wanted}; message {number} is {given!r:.200}")
        chat.append(message)
    return chat


def is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def is_continued(chat: list[Json], variables: Mapping[str, Any]) -> bool:
    """Whether the assistant has begun its answer in the last message, and no new turn is asked for."""
    begun = chat[-1]["role"] == "assistant" and "content" in chat[-1] and not chat[-1].get("tool_calls")
    return begun and not variables.get("add_generation_prompt") and variables.get("continue_final_message", True)


def render(tokenizer: Tokenizer, chat: list[Json], variables: Mapping[str, Any]) -> str:
    """Plain messages as text, up to where the assistant goes on: in a new turn, or in the last if that is its."""
    if not is_continued(chat, variables):
        return tokenizer.render_chat([with_parts(message, tokenizer) for message in chat], **variables)
    head, tail = around_answer(tokenizer, chat, variables)
    if tail is None:
        raise ValueError("the model's chat template leaves out the assistant's last message, so it cannot go on")
    return head if tail.startswith(" ") else head.rstrip()  # a template that trims would trim here too


def around_answer(tokenizer: Tokenizer, chat: list[Json], variables: Mapping[str, Any]) -> tuple[str, str | None]:
    """The text up to the end of the last message, and what would follow that and a space; None if it is left out."""
    marked = [*chat[:-1], chat[-1] | {"content": f"{chat[-1]['content']}{MARK}end "}]
    closed = {**variables, "add_generation_prompt": False, "continue_final_message": False}
    head, found, tail = render(tokenizer, marked, closed).rpartition(f"{MARK}end")
    return head, tail if found else None


def grades_answer(tokenizer: Tokenizer, chat: list[Json], variables: Mapping[str, Any]) -> bool:
    """Whether the template quotes the assistant's last message and then asks about it, as a safety model's does."""
    head, tail = around_answer(tokenizer, chat, variables)
    if len(chat) < 2 or not re.search(r"\w", TAG.sub("", tail or "")):
        return False
    with suppress(ValueError):  # words follow in any template that always opens a new turn. But there an answer fits
        return not head.startswith(render(tokenizer, chat[:-1], {**variables, "add_generation_prompt": True}).rstrip())
    return True


def with_parts(message: Json, tokenizer: Tokenizer) -> Json:
    """With its content as one part, if the template reads nothing else, or reads fields that the given parts have."""
    message, source = dict(message), source_of(tokenizer)
    parts = message.pop(PART_FIELDS, None) or [{}]
    fields, *others = (
        {key: part[key] for key in part if reads(source, key) and reads(source, "text")} for part in parts
    )
    if any(other != fields for other in others):
        raise ValueError("the parts of a message are joined, so they must have the same fields, apart from their text")
    if "content" in message and (fields or needs_parts(tokenizer, source)):
        message["content"] = [{"type": "text", **fields, "text": message["content"]}]
    return message


def reads(source: str, key: str) -> bool:
    """Whether a template has x.key or x["key"]."""
    return f".{key}" in source or f"'{key}'" in source or f'"{key}"' in source


@lru_cache(maxsize=8)
def needs_parts(tokenizer: Tokenizer, source: str) -> bool:
    """`source` is for the cache's key."""
    parts = [{"type": "text", "text": MARK}]
    return MARK not in sample_chat(tokenizer, MARK) and MARK in sample_chat(tokenizer, parts)


def with_turn_end(tokenizer: Tokenizer, request: Request) -> Tokenizer:
    """A model that was tuned on chats ends its answer as the template does, even if no file calls that token EOS."""
    is_due = tokenizer.has_chat_template and request.journal_version > 1
    return ending_turns(tokenizer, source_of(tokenizer)) if is_due else tokenizer


@lru_cache(maxsize=8)
def ending_turns(tokenizer: Tokenizer, source: str) -> Tokenizer:
    tag = None
    with suppress(ValueError):
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        tag = TAG.match((around_answer(tokenizer, chat, {})[1] or "").lstrip())
    token = tokenizer.splitter.token_to_id(tag[0]) if tag else None
    if token is None or token in tokenizer.eos_ids:
        return tokenizer
    ending = copy.copy(tokenizer)
    ending.eos_ids, ending.token_bytes = tokenizer.eos_ids | {token}, list(tokenizer.token_bytes)
    ending.token_bytes[token] = b""
    return ending
