"""JSON Schema's patterns are in JavaScript's dialect, ECMA-262. This rewrites the parts that Python's `re` lacks.

    \\p{L}  \\P{Script=Greek}  \\u{1F986}  \\ud83e\\udd86  \\cJ  (?<name>...)  [^]  []  [\\w-.]

Pydantic's patterns are Rust's, which adds \\pL, \\p{Greek}, \\x{1F986} and \\z. Everything else is left as it is.
"""

import re
from functools import lru_cache

import numpy as np

from nanobatch.schema.nodes import MAX_CHARACTERS

MAX_PROPERTIES = 40  # in a pattern. Written out, each may be 2,000 characters

SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
ESCAPE = r"\\[pP](?:\{[^{}]*\}|[A-Z]) | \\[ux]\{[0-9a-fA-F]+\} | \\c[a-zA-Z] | \\k< | " + SURROGATE_PAIR + r" | \\."
# In ECMA-262, `[^]` is any character and `[]` is none. In `[^]]` and `[^][]`, people mean the bracket itself.
PART = re.compile(
    rf"""(?P<empty> \[\^?\] (?! (?:\\.|[^\[\]\\])*+ \] | \[\] ) )
       | (?P<set>   \[ (?P<negation>\^?) (?P<members>\]?(?:\\.|[^\]\\])*+) (?P<end>\]?) )
       | (?P<group> \(\?<(?![=!])[\w$]+> )
       | {ESCAPE}""",
    re.VERBOSE | re.DOTALL,
)
MEMBER = re.compile(f"{ESCAPE} | .", re.VERBOSE | re.DOTALL)
CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP]")
PROPERTY = re.compile(r"(?:(?:General_Category|gc|Script|sc)=)?([A-Za-z][A-Za-z0-9_]*)")


def to_python(pattern: str) -> str:
    if len(pattern) > MAX_CHARACTERS:
        return pattern  # to be refused
    if len(properties_in(pattern)) > MAX_PROPERTIES:
        raise ValueError(f"it is past the limit of {MAX_PROPERTIES} Unicode properties")
    return PART.sub(rewritten, pattern)


def properties_in(pattern: str) -> list[str]:
    return re.findall(r"\\[pP](?:\{[\w=]*\}|[A-Z])", pattern)


def rewritten(part: re.Match[str]) -> str:
    text = part[0]
    if part["empty"]:
        return r"[\s\S]" if "^" in text else r"[^\s\S]"
    if part["group"]:
        return "("
    if part["set"]:
        members = MEMBER.findall(part["members"])
        for i, member in enumerate(members):
            if member == "-" and any(map(CLASS_ESCAPE.match, members[max(i - 1, 0) : i + 2])):
                members[i] = r"\-"  # beside a class it makes no range
        return f"[{part['negation']}{''.join(map(escape, members))}{part['end']}"
    if text == r"\k<":
        raise ValueError("a backreference is not supported")
    if text == r"\z":
        return r"\Z"
    return f"[{escape(text)}]" if text[1] in "pP" and len(text) > 2 else escape(text)


def escape(text: str) -> str:
    """An escape as Python writes it within a class."""
    if len(text) <= 2:
        return text
    if text[1] in "pP":
        return members_of(text[2:].strip("{}"), is_negated=text[1] == "P")
    if text[1] == "c":
        return f"\\x{ord(text[2]) % 32:02x}"
    if text[2] == "{":
        if (code := int(text[3:-1], 16)) > 0x10FFFF:
            raise ValueError(f"invalid syntax: {text:.40} is not a character")
        return f"\\U{code:08x}"
    if text[1] == "u":  # a surrogate pair
        return bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be")
    return text


@lru_cache(maxsize=256)
def members_of(name: str, is_negated: bool) -> str:
    """The ranges of a Unicode property. Python has no table of scripts, but the regex engine of `tokenizers` has."""
    from tokenizers import Regex, normalizers

    found = PROPERTY.fullmatch(name)
    try:
        others = Regex((r"\p{" if is_negated else r"\P{") + (found[1] if found else "?") + "}+")
    except Exception:  # tokenizers raises nothing more specific
        raise ValueError(f"the Unicode property \\p{{{name:.60}}} is not supported") from None
    codes = np.r_[0:0xD800, 0xE000:0x110000].astype("<u4")
    kept = normalizers.Replace(others, "").normalize_str(codes.tobytes().decode("utf-32-le"))
    if not kept:
        return "\ud800"  # a class needs a member, and this one is never written
    codes = np.frombuffer(kept.encode("utf-32-le"), "<u4")
    runs = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    return "".join(f"{re.escape(chr(run[0]))}-{re.escape(chr(run[-1]))}" for run in runs)
