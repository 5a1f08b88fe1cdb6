"""Between text and ids, beyond the lesson: text that follows other text, huge text, and special tokens as text."""

import copy
import json
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import cycle
from typing import Any

import tokenizers

from nanobatch.tokenizer import SPACE, Tokenizer, checked, make_splitter, split, stages

TAG = re.compile(r"<[^<>\s'{}]+>|\[/?[A-Z_]+\]")  # such as <|im_end|>, </think> or [INST]
LONG = 2**16  # characters at each end of a text that are always tokenised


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


def encode_ends(encode: Callable[[str], list[int]], text: str, most: int) -> tuple[list[int], int]:
    """The text's ids, and 0. If it has far more than `most`: the ids of its two ends, and about how many lie between.

    Tokenising takes some 200 bytes for each character, so a huge text is never tokenised whole.
    """
    size = LONG
    while 2 * size < len(text):
        head, tail = encode(text[:size]), encode(text[-size:])
        if min(len(head), len(tail)) > most // 2 + 100:  # the margin is for tokens that the cuts have changed
            return head + tail, round(len(head + tail) * (len(text) / (2 * size) - 1))
        size *= 2
    return encode(text), 0


@lru_cache(maxsize=8)
def n_appended(tokenizer: Tokenizer) -> int:
    """How many tokens `encode` puts after a text. A tokenizer that was saved for training ends each with EOS."""
    added = split(tokenizer.splitter, "a", add_special_tokens=True).special_tokens_mask
    return int(added[::-1].index(0)) if 0 in added else 0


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
    ids = []
    for part in filter(None, re.split(f"({tokenizer.control.pattern})", marker)):  # text and special tokens in turn
        is_tag = part in tokenizer.control_ids or TAG.fullmatch(part)  # looking it up saves building a second splitter
        token = tokenizer.splitter.token_to_id(part) if is_tag else None
        ids += encode_continuation(tokenizer, part) if token is None else [token]
    return ids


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
    try:
        return tokenizer.render_chat(chat, add_generation_prompt=chat[-1]["role"] == "user", **variables)
    except ValueError:
        return ""
