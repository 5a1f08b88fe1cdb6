"""Tokens for text that follows other text, such as what a constraint forces or a continuation to score."""

import json
from functools import lru_cache

import tokenizers

from tokenizer import SPACE, Tokenizer, checked, make_splitter, split, stages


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
