"""JSON strings: escapes, formats and patterns.

Patterns and lengths speak of the decoded string, so they are combined as automata over characters, and only then is
each character given its JSON spelling.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import lru_cache

from nanobatch.schema.ecma import to_python
from nanobatch.schema.nodes import (
    EMPTY,
    EVERY,
    Choice,
    Node,
    Repeat,
    Sequence,
    Spell,
    Symbol,
    Text,
    literal,
    span,
    utf8,
)
from nanobatch.schema.patterns import translate

SHORT_ESCAPES = dict(zip(b'"\\\b\f\n\r\t', b'"\\bfnrt', strict=True))
ESCAPED = span(0, 0x1F) | 1 << ord('"') | 1 << ord("\\")


@lru_cache(maxsize=512)
def json_character(characters: int) -> Node:
    """One of these characters as `json.dumps(..., ensure_ascii=False)` writes it, so each has a single spelling."""
    last_bytes: dict[str, int] = defaultdict(int)
    for code in [code for code in (*range(0x20), *b'"\\') if characters >> code & 1]:
        escape = chr(SHORT_ESCAPES[code]) if code in SHORT_ESCAPES else f"u{code:04x}"
        last_bytes[escape[:-1]] |= 1 << ord(escape[-1])
    plain = utf8(characters & ~ESCAPED)
    escapes: list[Node] = [Sequence([literal(start), Symbol(last)]) for start, last in last_bytes.items()]
    return Choice([plain, Sequence([literal("\\"), Choice(escapes)])]) if escapes else plain


# ---- Formats: RFC 3339 (dates, durations), RFC 3986 (URIs), RFC 1123 (hosts) and the common part of RFC 5321 ----
# Each is narrowed: no leap second, time without an offset, IPv6 zone, quoted email, or bracketed host in a URI.

YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
FOURS = r"(0[48]|[2468][048]|[13579][26])"  # two digits that 4 divides, other than 00
MONTH_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = rf"({YEAR}-{MONTH_DAY}|(\d\d{FOURS}|{FOURS}00)-02-29)"
HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{HOUR_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{HOUR_MINUTE})"
DURATION_TIME = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({DURATION_TIME})?|{DURATION_TIME}|#W)".replace("#", r"\d{1,6}")
HEX = "[0-9a-fA-F]"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"{OCTET}(\.{OCTET}){{3}}"
LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,31}"
ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]"


def ipv6() -> str:
    """Eight groups, or up to seven around "::". The last two may be written as an IPv4 address."""
    group = f"{HEX}{{1,4}}"
    forms = [f"({group}:){{6}}({group}:{group}|{IPV4})"]
    for n_left in range(8):
        left = ":".join([group] * n_left)
        right = [f"{group}(:{group}){{0,{6 - n_left}}}"] if n_left <= 6 else []
        right += [f"({group}:){{0,{5 - n_left}}}{IPV4}"] if n_left <= 5 else []
        forms.append(f"{left}::({'|'.join(right)})?")
    return "|".join(forms)


def uri() -> str:
    def part(extra: str) -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={extra}-]|%{HEX}{HEX})"

    authority = rf"({part(':')}*@)?{part('')}+(:\d{{1,5}})?"
    path = f"//({authority})?(/{part(':@/')}*)?|/?{part(':@')}{part(':@/')}*|/"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:({path})(\?{part(':@/?')}*)?(#{part(':@/?')}*)?"


FORMATS = {  # the pattern, and a limit on the length
    "date": (DATE, math.inf),
    "time": (TIME, math.inf),
    "date-time": (f"{DATE}T{TIME}", math.inf),
    "duration": (DURATION, math.inf),
    "uuid": (f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}", math.inf),
    **{  # Pydantic's own
        f"uuid{version}": (f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}", math.inf)
        for version in range(1, 9)
    },
    "email": (rf"{ATOM}(\.?{ATOM}){{0,31}}@({LABEL}\.){{1,3}}[a-zA-Z]{{2,24}}", math.inf),
    "hostname": (rf"{LABEL}(\.{LABEL})*", 253),
    "ipv4": (IPV4, math.inf),
    "ipv6": (ipv6(), math.inf),
    "uri": (uri(), math.inf),
}


# ---- Patterns ----


@lru_cache(maxsize=128)
def search(pattern: str, spell: Spell = Symbol, exact: bool = False) -> Node:
    """The strings in which the pattern matches somewhere. To bar those, be `exact`: then none is left out."""
    return translate(to_python(pattern), spell, exact, around=Repeat(spell(EVERY)))


def any_of(texts: list[str]) -> Node:
    return Choice([Text(tuple(map(ord, text))) if text else EMPTY for text in texts])
