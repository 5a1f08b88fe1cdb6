"""ShareGPT's way to write a chat: {"conversations": [{"from": "human", "value": "Hello"}, ...]}."""

import json
from contextlib import suppress
from typing import Any

SPEAKERS = {
    "system": ("system",),
    "user": ("human", "user"),
    "assistant": ("gpt", "assistant", "chatgpt", "bing", "bard"),
    "tool": ("tool", "observation"),
}
ROLES = {speaker: role for role, speakers in SPEAKERS.items() for speaker in speakers}


def as_messages(conversation: Any) -> list[dict[str, Any]]:
    """The turns before the last answer: a data set records that one, and the model is to write its own."""
    if not isinstance(conversation, list):
        raise ValueError(f"conversations must be a list of turns, not {conversation!r:.80}")
    messages = list(map(as_message, conversation))
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise ValueError('conversations has no turn from "human" to answer')
    return messages


def as_message(turn: Any) -> dict[str, Any]:
    match turn:
        case {"from": str(speaker), "value": str(text)} | {"role": str(speaker), "content": str(text)}:
            if speaker.strip().lower() == "function_call":
                return {"role": "assistant", "content": "", "tool_calls": calls_in(text)}
            if role := ROLES.get(speaker.strip().lower()):
                return {"role": role, "content": text}
            raise ValueError(f"conversations has a turn from {speaker!r:.40}, who is none of {', '.join(ROLES)}")
    raise ValueError(f'a turn of conversations must be like {{"from": "human", "value": "Hi"}}, not {turn!r:.80}')


def calls_in(text: str) -> list[dict[str, Any]]:
    """The JSON of a call, or of a list of them."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        calls = value if isinstance(value := json.loads(text), list) else [value]
        functions = [{"name": call["name"], "arguments": call.get("arguments", {})} for call in calls]
        return [{"type": "function", "function": function} for function in functions]
    raise ValueError(f'a function_call must be JSON like {{"name": "f", "arguments": {{}}}}, not {text!r:.80}')
