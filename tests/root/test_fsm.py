"""constrain.py alone, held against `re`. No folder is imported."""

import itertools
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import constrain
from constrain import FSM, utf8_ranges

WORDS = [b"ab", b"ba", b"aaa", b"12", b"a\n", "é".encode(), "a水".encode(), "🦆".encode()[:2], b"a"]
PIECES = [b"", b"", *(bytes([byte]) for byte in range(256)), *WORDS]
EOS, PAD = 0, 1
V = len(PIECES)
ATOMS = ["a", "b", "é", "水", "1", ".", r"\n", "[ab]", "[^a]", "[a-é]", r"\d", r"\D", r"\w", r"\W", r"\s", r"[^\d]"]


def random_regex(rng, depth=3):
    kind = rng.randrange(5) if depth else 0
    if kind == 0:
        return rng.choice(ATOMS)
    left, right = random_regex(rng, depth - 1), random_regex(rng, depth - 1)
    if kind == 1:
        return f"({left}|{rng.choice([right, right, ''])})"
    if kind == 2:
        return f"(?:{left}){rng.choice(['*', '+', '?', '*?', '{2}', '{0,2}', '{1,3}', '{2,}', '{0}'])}"
    return left + right


def matches(fsm, text):
    """Whether the masks let the text through, byte by byte, and then EOS."""
    state = fsm.start
    for byte in text.encode():
        if not fsm.mask(state, V)[2 + byte]:
            return False
        state = fsm.advance(state, 2 + byte)
    return bool(fsm.mask(state, V)[EOS])


@pytest.mark.parametrize("seed", range(3))
def test_random_regexes_agree_with_re(seed):
    rng = random.Random(seed)
    texts = ["".join(text) for n in range(4) for text in itertools.product("abé水1\n", repeat=n)]
    for _ in range(15):
        pattern = rng.choice(["", "^"]) + random_regex(rng) + rng.choice(["", "$"])
        fsm = FSM(pattern, PIECES, [EOS])
        assert [t for t in texts if matches(fsm, t)] == [t for t in texts if re.fullmatch(pattern, t)], pattern
        state, written = fsm.start, b""
        while not (mask := fsm.mask(state, V))[EOS] or (len(written) < 4 and mask.sum() > 1):
            token = rng.choice([token for token in np.flatnonzero(mask) if token != EOS])
            state, written = fsm.advance(state, token), written + PIECES[token]
            if len(written) > 60:  # a random walk may never find the way out of a loop
                break
        else:
            assert re.fullmatch(pattern, written.decode()), (pattern, written)


def test_a_mask_allows_exactly_the_tokens_that_keep_to_a_valid_text():
    texts = [text.encode() for text in ("a", "ab", "aaab", "a水", "é12", "🦆")]
    starts = {text[:n] for text in texts for n in range(len(text) + 1)}
    fsm = FSM("a(b|aab|水)?|é12|🦆", PIECES, [EOS])
    for start in starts:
        state = fsm.start
        for byte in start:
            state = fsm.advance(state, 2 + byte)
        assert fsm.mask(state, V).tolist() == [start in texts, False, *(start + p in starts for p in PIECES[2:])]


def test_utf8_ranges_spell_each_character_once():
    rng = random.Random(0)
    for edge in (0x80, 0x800, 0x1000, 0xD800, 0xE000, 0x10000, 0x40000):
        first, last = edge - rng.randrange(1, 128), edge + rng.randrange(5000)
        spelled = [bytes(path) for piece in utf8_ranges(first, last) for path in itertools.product(*piece)]
        assert spelled == [chr(code).encode() for code in range(first, last + 1) if not 0xD800 <= code <= 0xDFFF]


@pytest.mark.parametrize("pattern", ["^a$|^b$", r"\A(a|b)\Z", "(^a|^b)$", "^(a$|b$)"])
def test_outer_anchors_change_nothing(pattern):
    fsm = FSM(pattern, PIECES, [EOS])
    assert [text for text in ("", "a", "b", "ab", "a\n") if matches(fsm, text)] == ["a", "b"]


def test_digits_are_ascii_but_their_negation_bars_all():
    assert not any(matches(FSM(pattern, PIECES, [EOS]), "٣") for pattern in (r"\d", r"\D", r"[^\d]"))


def test_a_mask_is_as_long_as_the_logits():
    fsm = FSM(".", PIECES, [EOS])
    assert fsm.mask(fsm.start, V + 3).tolist() == [*fsm.mask(fsm.start, V), False, False, False]
    assert len(fsm.mask(fsm.start, 100)) == 100


def test_a_vocabulary_without_the_next_byte_is_an_error():
    fsm = FSM("é", [b"", b"e"], [EOS])
    with pytest.raises(ValueError, match="no token"):
        fsm.mask(fsm.start, 2)


REFUSED = {
    "unterminated": ["(a", "[a"],
    "supports only": [r"(a)\1", "(?=a)a", r"a\b", "a^b", "a$b", "(^a)+", "(a$)+", "(?i:a)", "a*+"],
    "flags": ["(?i)a"],
    "matches nothing": [r"[^\s\S]", r"\ud800"],
    "limit": ["((a{999}){999}){999}", "(){4000000000}"],
    "too large": ["a{99999999999}"],
    "recursion": ["(" * 2000 + ")" * 2000],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_is_one_short_line(cause):
    for pattern in REFUSED[cause]:
        with pytest.raises(ValueError, match=f"^regex .{{1,80}}: .*{cause}.*$"):
            FSM(pattern, PIECES, [EOS])


def test_the_file_works_alone_and_without_torch(tmp_path):
    shutil.copy(constrain.__file__, tmp_path)
    code = """import constrain, sys
fsm = constrain.FSM("a+", [b"", b"a", b"b"], [0])
assert fsm.mask(fsm.start, 3).tolist() == [False, True, False] and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-E", "-c", code], cwd=tmp_path, check=True)
