"""Between text and ids, past the prompt: text that follows other text, and special tokens written as text."""

import copy
import json
import re
from functools import lru_cache
from itertools import cycle
from typing import Any

import tokenizers

from nanobatch.tokenizer import SPACE, Tokenizer, checked, make_splitter, split, stages

TAG = re.compile(r"<[^<>\s'{}]+>|\[/?[A-Z_]+\]")  # such as <|im_end|>, </think> or [INST]


def encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Ids whose bytes are exactly `text`: no BOS, no added space, no special tokens."""
    data = checked(text).encode()
    ids: list[int] = split(exact_splitter(tokenizer), text, add_special_tokens=False).ids
    pieces = [tokenizer.token_bytes[i] for i in ids]
    return ids if all(pieces) and b"".join(pieces) == data else tokenizer.spell(data)


@lru_cache(maxsize=8)
def exact_splitter(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """The tokenizer's splitter without what it does to a prompt: normalise it, add a space, read special tokens."""
    spec = json.loads(tokenizer.source)
    spell_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    spec["normalizer"] = None if tokenizer.byte_level else spell_spaces
    for stage in stages(spec.get("pre_tokenizer"), "pretokenizers"):
        if stage["type"] == "ByteLevel":
            stage["add_prefix_space"] = False
        elif stage["type"] == "Metaspace":
            stage.pop("add_prefix_space", None)
            stage["prepend_scheme"] = "never"
    splitter = make_splitter(json.dumps(spec))
    splitter.encode_special_tokens = True
    return splitter


@lru_cache(maxsize=16)
def showing(tokenizer: Tokenizer, names: frozenset[str] | None = None) -> Tokenizer:
    """A copy in which these special tokens, or all, have their names as their bytes. EOS is never text."""
    shown = copy.copy(tokenizer)
    shown.token_bytes = list(tokenizer.token_bytes)
    for token, name in tokenizer.control_names.items():
        if token not in tokenizer.eos_ids and (names is None or name in names):
            shown.token_bytes[token] = name.encode()
    return shown


@lru_cache(maxsize=256)
def marker_ids(tokenizer: Tokenizer, marker: str) -> list[int]:
    """The ids of a text in which the name of a special token stands for that token."""
    parts = re.split(f"({tokenizer.control.pattern})", marker)  # text, a special token, text, ...
    spellings = (
        [tokenizer.control_ids[p]] if i % 2 else encode_continuation(tokenizer, p) for i, p in enumerate(parts)
    )
    return [token for spelling in spellings for token in spelling]


def spelled(tokenizer: Tokenizer, ids: list[int]) -> str:
    """The text of some ids, with the names of all special tokens."""
    pieces = (tokenizer.control_names.get(i, "").encode() or b"".join(tokenizer.token_bytes[i : i + 1]) for i in ids)
    return b"".join(pieces).decode(errors="replace")


def sample_chat(tokenizer: Tokenizer, *turns: Any, **variables: Any) -> str:
    """What the chat template makes of a user's and an assistant's turns, to learn its habits. Empty if it refuses.

    A turn is a message's content, or a dict of its fields.
    """
    fields = (turn if isinstance(turn, dict) else {"content": turn} for turn in turns)
    chat = [{"role": role} | turn for role, turn in zip(cycle(["user", "assistant"]), fields)]
    usual = {"add_generation_prompt": chat[-1]["role"] == "user", "continue_final_message": False}
    try:
        return tokenizer.render_chat(chat, **usual | variables)
    except ValueError:
        return ""
