"""Regexes, choices and token masks, held against `re` and against masks worked out one token at a time."""

import itertools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from nanobatch.schema import Guide, from_choices, from_regex, from_schema
from nanobatch.schema.cache import Cache
from nanobatch.schema.stacks import DEAD

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "data/grammars.jsonl").read_bytes().splitlines()]
BYTES = [bytes([byte]) for byte in range(256)]
WORDS = ["ab", "ba", "aaaa", "abc", " a", "no", "not", " sure", "positive", "é", "水", "a水", "12", "a\n", "<pad>"]
PIECES = [b"", b"", b"", *BYTES, *(word.encode() for word in WORDS), "🦆".encode()[:2], "🦆".encode()[2:] + b"a"]
EOS, OTHER_EOS, PAD = 0, 1, 2
ID = {piece: token for token, piece in enumerate(PIECES)}


def guide_for(pattern, pieces=PIECES, **options):
    return Guide(from_regex(pattern), pieces, [EOS], **options)


def spelled(tokens, pieces=PIECES):
    return b"".join(pieces[token] for token in tokens)


def after(guide, tokens, state=None):
    """The state after the tokens, each of which the mask must allow."""
    state = guide.start if state is None else state
    for token in tokens:
        assert guide.mask(state)[token]
        state = guide.advance(state, token)
    return state


def allowed(guide, state, pieces=PIECES):
    return {pieces[token] for token in np.flatnonzero(guide.mask(state))}


def naive_mask(automaton, state, pieces, eos_ids):
    """For each token, whether the automaton can read all its bytes."""
    mask = [piece != b"" and automaton.read(state, piece) != DEAD for piece in pieces]
    for token in eos_ids:
        mask[token] = automaton.moves(state).is_complete
    return mask


def random_text(guide, rng, steps, pieces=PIECES):
    """Random allowed tokens and forced ones, then the closing."""
    state, tokens = guide.start, []
    for _ in range(steps):
        new = guide.forced(state) or [int(rng.choice(np.flatnonzero(guide.mask(state))))]
        if new == [EOS]:
            break
        state, tokens = after(guide, new, state), tokens + new
    closing = guide.closing(state)
    assert guide.is_complete(after(guide, closing, state))
    return spelled(tokens + closing, pieces).decode()


@pytest.mark.parametrize("case", [case for case in CASES if "json_schema" not in case], ids=lambda case: case["id"])
def test_cases(case):
    compiler, source = (from_regex, case["regex"]) if "regex" in case else (from_choices, case["choices"])
    if "refuse" in case:
        with pytest.raises(ValueError, match=case["refuse"] or "."):
            compiler(source)
        return
    grammar = compiler(source)
    assert [text for text in case["accept"] if not grammar.matches(text)] == []
    assert [text for text in case["reject"] if grammar.matches(text)] == []
    guide, rng = Guide(grammar, PIECES, [EOS]), random.Random(0)
    for _ in range(5):
        text = random_text(guide, rng, 20)
        assert re.fullmatch(source, text) if "regex" in case else text in source


def random_regex(rng, depth=3):
    atoms = ["a", "b", "é", "水", "1", ".", r"\n", "[ab]", "[^a]", "[a-é]", r"\d", r"\D", r"\w", r"\W", r"\s", r"[^\d]"]
    kind = rng.randrange(6) if depth else 0
    if kind == 0:
        return rng.choice(atoms)
    left, right = random_regex(rng, depth - 1), random_regex(rng, depth - 1)
    if kind == 1:
        return f"({left}|{rng.choice([right, right, ''])})"
    if kind == 2:
        return f"(?:{left}){rng.choice(['*', '+', '?', '*?', '{2}', '{0,2}', '{1,3}', '{2,}', '{0}'])}"
    if kind == 3:
        return f"(?{rng.choice(['i', 's', 'a', 'ai', '-i'])}:{left})"
    return left + right


@pytest.mark.parametrize("seed", range(6))
def test_random_regexes_agree_with_re(seed):
    rng = random.Random(seed)
    texts = ["".join(text) for n in range(4) for text in itertools.product("abÉ水1\n", repeat=n)]
    for _ in range(25):
        pattern = rng.choice(["", "^"]) + random_regex(rng) + rng.choice(["", "$"])
        grammar = from_regex(pattern)
        for text in texts:
            assert grammar.matches(text) == bool(re.fullmatch(pattern, text)), (pattern, text)
        guide = Guide(grammar, PIECES, [EOS])
        for _ in range(3):
            text = random_text(guide, rng, 6)
            assert re.fullmatch(pattern, text), (pattern, text)


@pytest.mark.parametrize("pattern", [r"(?i)[k-sß]", r"(?i)[^\Wσ]", r"(?i)İ", r"(?ai)[^k]", r"[^\s\D]", r"\S", r"\D"])
def test_classes_agree_with_re_beyond_ascii(pattern):
    grammar = from_regex(pattern)
    for code in [*range(0x700), *range(0x1E00, 0x2200), 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x10400, 0x10FFFF]:
        assert grammar.matches(chr(code)) == bool(re.fullmatch(pattern, chr(code))), hex(code)


def test_digits_are_written_in_ascii():
    assert from_regex(r"\d").matches("3")
    assert not from_regex(r"\d").matches("٣")


@pytest.mark.parametrize("pattern", [r"[ab水]{7,30}c", r"a{40}", r".{0,25}\n", r"(ab?){3,20}", r"(\w+ ?){1,12}"])
def test_masks_equal_trying_each_token(pattern):
    """Long enough to pass from limits that are out of a token's reach to limits that are within it."""
    guide, rng = guide_for(pattern), random.Random(0)
    state = guide.start
    for _ in range(45):
        expected = [bool(piece and guide.automaton.read(state, piece)) for piece in PIECES]
        expected[EOS] = guide.is_complete(state)
        assert guide.mask(state).tolist() == expected
        if guide.is_final(state):
            break
        state = guide.advance(state, ID[b"a"] if expected[ID[b"a"]] else rng.choice(np.flatnonzero(expected)))


def test_masks_are_shared_and_read_only():
    guide = guide_for(".{0,5000}")
    mask = guide.mask(guide.start)
    assert guide.mask(after(guide, [ID[b"abc"]] * 9)) is mask
    assert mask.dtype == bool and mask.shape == (len(PIECES),) and not mask.flags.writeable


def test_only_well_formed_utf8_is_allowed():
    guide = guide_for("(?s).")
    assert {piece[0] for piece in allowed(guide, guide.start)} == {*range(0x80), *range(0xC2, 0xF5)}
    for lead, first, last in [(0xE0, 0xA0, 0xBF), (0xED, 0x80, 0x9F), (0xF0, 0x90, 0xBF), (0xF4, 0x80, 0x8F)]:
        assert allowed(guide, after(guide, [ID[BYTES[lead]]])) == set(BYTES[first : last + 1])
    assert not from_regex(".").matches("\ud800")


def test_a_character_split_over_tokens_counts_only_when_whole():
    guide, duck = guide_for("🦆a?"), "🦆".encode()
    half = after(guide, [ID[duck[:2]]])
    assert allowed(guide, half) == {duck[2:3], duck[2:] + b"a"}
    assert not guide.is_complete(half)
    assert guide.is_final(after(guide, [ID[duck[2:] + b"a"]], half))


def test_special_tokens_never_stand_for_text_and_every_eos_ends_it():
    pieces = [b"</s>", *PIECES[1:]]
    guide = Guide(from_regex(".{4,}"), pieces, {EOS, OTHER_EOS})
    assert not guide.mask(guide.start)[[EOS, OTHER_EOS, PAD]].any()
    state = after(guide, [ID[b"aaaa"]])
    assert guide.mask(state)[[EOS, OTHER_EOS, PAD]].tolist() == [True, True, False]
    assert guide.is_complete(guide.advance(state, OTHER_EOS))


def test_a_complete_choice_may_end_or_go_on():
    guide = Guide(from_choices(["no", "not sure"]), PIECES, [EOS])
    state = after(guide, [ID[b"no"]])
    assert allowed(guide, state) == {b"", b"t"}
    assert guide.is_complete(state) and not guide.is_final(state)
    assert guide.forced(state) == guide.closing(state) == []


@pytest.mark.parametrize("token", [EOS, PAD, ID[b"b"], ID[b"abc"], len(PIECES), -1, "a", None])
def test_advance_refuses_what_the_mask_bars(token):
    guide = guide_for("ab")
    with pytest.raises(ValueError, match="does not allow"):
        guide.advance(guide.start, token)


def test_one_grammar_serves_two_vocabularies():
    grammar, pieces = from_regex("ab"), [b"", b"a", b"b"]
    first = Guide(grammar, pieces, [EOS])
    pieces[1:] = [b"b", b"a"]
    second = Guide(grammar, pieces, [EOS])
    assert (first.closing(first.start), second.closing(second.start)) == ([1, 2], [2, 1])
    assert Guide(from_regex("b"), list(pieces), [EOS]).vocabulary is second.vocabulary


def test_forced_text_is_held_back_only_where_a_token_could_span_its_end():
    for pattern, forced in [("12ab[cd]", b"12"), ("12ab[de]", b"12ab"), ("12ab", b"12ab"), ("a?", b""), ("aa+", b"")]:
        guide = guide_for(pattern)
        assert spelled(guide.forced(guide.start)) == forced, pattern


@pytest.mark.parametrize(
    ("encoded", "expected"),
    [([b"a", b"b"], [b"a", b"b"]), ([b" a", b"b"], [b"ab"]), ([b"", b"a", b"b"], [b"ab"]), ([], [b"ab"])],
)
def test_forced_text_takes_the_tokenizers_spelling_when_it_is_exact(encoded, expected):
    guide = guide_for("ab", encode=lambda text: [ID[piece] for piece in encoded])
    assert [PIECES[token] for token in guide.forced(guide.start)] == expected


def test_closing_is_short_in_tokens():
    guide = Guide(from_choices(["n/a", "positive"]), PIECES, [EOS])
    assert guide.closing(guide.start) == [ID[b"positive"]]
    guide = guide_for(".{400}")
    assert guide.closing(guide.start) == [ID[b"aaaa"]] * 100


def test_callers_cannot_spoil_the_caches():
    guide = guide_for("abc")
    guide.closing(guide.start).clear()
    guide.forced(guide.start).clear()
    assert guide.closing(guide.start) == guide.forced(guide.start) == [ID[b"abc"]]


def test_missing_bytes_leave_no_dead_ends():
    pieces = [b"", *(piece for piece in BYTES if piece not in (b"\x04", b"\xa9"))]
    guide = guide_for("ab\x04|cé|d[\x04x]", pieces)
    assert allowed(guide, guide.start, pieces) == {b"d"}
    assert spelled(guide.closing(guide.start), pieces) == b"dx"


def test_a_vocabulary_without_single_bytes_leaves_no_dead_ends():
    pieces = [b"", b"ab", b"abc", b"cd", b"a", "é".encode()]
    guide = guide_for("abcd[è-ê]", pieces)
    assert allowed(guide, guide.start, pieces) == {b"ab"}
    assert guide.closing(guide.start) == [1, 3, 5]
    with pytest.raises(ValueError, match="does not allow"):
        guide.advance(guide.start, 2)


@pytest.mark.parametrize("pieces", [[b"", b"e"], [b"", b"\xa9\xc3"]])
def test_a_vocabulary_that_cannot_spell_any_text_says_so(pieces):
    guide = guide_for("é", pieces)
    assert not guide.mask(guide.start).any()
    with pytest.raises(ValueError, match="cannot spell"):
        guide.closing(guide.start)


def test_the_space_at_the_boundary():
    grammar = from_choices(["yes"])
    assert not grammar.can_start_with_space() and from_regex(r"\s?a").can_start_with_space()
    for optional, expected in [(True, [True, True, False]), (False, [False, True, False])]:
        assert [grammar.after_space(optional).matches(text) for text in ("yes", " yes", "  yes")] == expected


def test_full_caches_are_emptied_while_threads_share_a_guide(monkeypatch):
    pattern = "[ab]*a[ab]{20}"  # two million states
    roomy, tight = guide_for(pattern), guide_for(pattern)
    expected = [random_text(roomy, random.Random(seed), 60) for seed in range(12)]
    monkeypatch.setattr("nanobatch.schema.guide.MAX_TABLE_WORDS", 20_000)
    caches = [value for owner in (tight, tight.automaton) for value in vars(owner).values()]
    caches = [cache for cache in caches if isinstance(cache, Cache)]
    for cache in caches:
        cache.capacity = 2000
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: random_text(tight, random.Random(seed), 60), range(12))) == expected
    assert all(len(cache) < 200 for cache in caches) and len(tight._table.states) < 200


def test_an_ambiguous_repeat_keeps_few_threads():
    automaton = from_regex(r"(\w+ ?){1,500}").automaton
    assert len(automaton.read(automaton.start, b"abcdef " * 30 + b"abc")) <= 3


def test_a_state_past_the_limit_is_an_error_that_leaves_the_guide_usable(monkeypatch):
    monkeypatch.setattr("nanobatch.schema.automaton.MAX_THREADS", 200)
    guide = guide_for("b|[ab]*a[ab]{300}")
    with pytest.raises(ValueError, match="limit"):
        after(guide, [ID[b"a"]] * 300)
    assert guide.is_complete(after(guide, [ID[b"b"]]))


REFUSED_REGEXES = {
    "fixed width": "a(?<!b+)",
    "lookarounds need an automaton": "(?=.*a.{30}$).*",
    "atomic": "(?>a)",
    "possessive": "a*+",
    "conditional": "(a)?(?(1)b)",
    "invalid syntax": "a{99999999999}",
    "matches no text": r"\ud800|[^\s\S]",
    "nest deeper": "(" * 101 + ")" * 101,
    "limit of 100$": "(" * 5000 + ")" * 5000,
    "100,000 characters": "a" * 100_001,
    "100,000 bytes": "b|(a{1000}){1000000}",
    "must be a string": b"a",
}


@pytest.mark.parametrize("cause", REFUSED_REGEXES)
def test_refused_regexes_name_the_cause(cause):
    with pytest.raises(ValueError, match=cause):
        from_regex(REFUSED_REGEXES[cause])


@pytest.mark.parametrize("choices", ["yes", None, [1], ["\ud800"], ["a"] * 20_001], ids=range(5))
def test_refused_choices(choices):
    with pytest.raises(ValueError, match="choices"):
        from_choices(choices)


@pytest.mark.parametrize("arguments", [("a", PIECES, [EOS]), (None, ["", "a"], [EOS]), (None, PIECES, [999])])
def test_a_guide_checks_its_arguments(arguments):
    with pytest.raises(ValueError, match="must"):
        Guide(arguments[0] or from_regex("a"), *arguments[1:])


@pytest.mark.parametrize("case", [case for case in CASES if "accept" in case], ids=lambda case: case["id"])
def test_the_fast_mask_is_the_naive_one(case):
    readers = {"regex": from_regex, "choices": from_choices, "json_schema": from_schema}
    [grammar] = [read(case[kind]) for kind, read in readers.items() if kind in case]
    guide, rng = Guide(grammar, PIECES, [EOS, OTHER_EOS]), random.Random(0)
    for _ in range(3):
        state = guide.start
        for _ in range(12):
            naive = naive_mask(grammar.automaton, state, PIECES, [EOS, OTHER_EOS])
            assert guide.mask(state).tolist() == naive
            state = guide.advance(state, rng.choice([token for token, fits in enumerate(naive) if fits]))
