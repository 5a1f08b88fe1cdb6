"""Special tokens as text: for skip_special_tokens=False, and for the markers of reasoning and of tool calls."""

import copy
import re
from functools import lru_cache

from tokenizer import Tokenizer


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
    spellings = ([tokenizer.control_ids[p]] if i % 2 else tokenizer.encode_continuation(p) for i, p in enumerate(parts))
    return [token for spelling in spellings for token in spelling]


def spelled(tokenizer: Tokenizer, ids: list[int]) -> str:
    """The text of some ids, with the names of all special tokens."""
    pieces = (tokenizer.control_names.get(i, "").encode() or b"".join(tokenizer.token_bytes[i : i + 1]) for i in ids)
    return b"".join(pieces).decode(errors="replace")
