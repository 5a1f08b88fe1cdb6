"""GBNF grammars, held against lark's Earley parser in both directions."""

import itertools
import random

import lark
import pytest
from test_constrain import EOS, PIECES, after, naive_mask, random_text, spelled

from nanobatch.schema import Guide, from_gbnf

NAMES = ["root", "x", "y"]
TERMINALS = {'"a"': '"a"', '"b"': '"b"', '"ab"': '"a" "b"', '"é"': '"é"', "[ab]": "/[ab]/", "[a-b]": "/[a-b]/"}
REPEATS = {"*": "*", "+": "+", "?": "?", "{2}": "~2", "{0,2}": "~0..2", "{1,3}": "~1..3"}
TEXTS = ["".join(text) for n in range(5) for text in itertools.product("ab", repeat=n)] + ["é", "aé", "éb", "aéb"]


def random_rule(rng, depth=1):
    """The same alternatives in GBNF and in lark's notation."""

    def part():
        if depth and rng.random() < 0.2:
            ours, theirs = (f"({text})" for text in random_rule(rng, depth - 1))
        else:
            ours = rng.choice([*NAMES, *TERMINALS])
            theirs = TERMINALS.get(ours, ours)
        repeat = rng.choice([*REPEATS, *[""] * 14])
        return ours + repeat, f"({theirs}){REPEATS.get(repeat, '')}"

    options = [[part() for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))] for _ in range(rng.randint(1, 3))]
    return [" | ".join(" ".join(part[i] for part in parts) or ('""', "empty")[i] for parts in options) for i in (0, 1)]


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


@pytest.mark.parametrize("seed", range(4))
def test_random_grammars_agree_with_lark(seed):
    rng, n_compiled = random.Random(seed), 0
    for _ in range(25):
        rules = {name: random_rule(rng) for name in NAMES}
        source = "\n".join(f"{name} ::= {ours}" for name, (ours, _) in rules.items())
        theirs = "".join(f"{name}: {theirs}\n" for name, (_, theirs) in rules.items()) + "empty:\n"
        parser = lark.Lark(theirs, start="root", ambiguity="forest")
        try:
            grammar = from_gbnf(source)
            accepted = [text for text in TEXTS if grammar.matches(text)]
            written = [random_text(Guide(grammar, PIECES, [EOS]), rng, 3) for _ in range(2)]
        except ValueError as error:
            if "matches no text" in str(error):
                assert not any(parses(parser, text) for text in TEXTS), source
            else:
                assert "left recursion" in str(error) or "too ambiguous" in str(error), source
            continue
        n_compiled += 1
        assert accepted == [text for text in TEXTS if parses(parser, text)], source
        assert all(parses(parser, text) for text in written), source
    assert n_compiled >= 12


SYNTAX = {  # a grammar, a text that it allows and one that it does not
    "comments": ('# first\nroot ::= "#" x # why\r\nx ::= [#]', "##", "#"),
    "lines": ('root ::=\n  "a" |\n  ( "b"\n    "c" )\n  | "d"', "bc", "b"),
    "an empty option": ('root ::= "a" ws\nws ::= | " "', "a", "a  "),
    "names": ('root ::= Key-1 key_2\nKey-1 ::= "a"\nkey_2 ::= "b"', "ab", "a"),
    "escapes": (r'root ::= "\x41\u00e9\U0001F986\n\t\"\\\[\]"', 'Aé🦆\n\t"\\[]', "A"),
    "a byte escape is a character": (r'root ::= "\xe9"', "é", "e"),
    "dashes": (r"root ::= [-+] [a-] [a\-c] [\]\\]", "---]", "--b]"),
    "a negated class": (r'root ::= [^"\\\x00-\x1F]+', "水 ^", "a\n"),
    "a range beyond ASCII": ("root ::= [ぁ-ゟ]", "あ", "ア"),
    "any character": ("root ::= . .", "\n🦆", "a"),
    "counts": ('root ::= "ab"{2} "c"{ 1 , } "d"{,1}', "ababcc", "abc"),
    "a repeat of a repeat": ('root ::= "a"{2}+', "aaaa", "aaa"),
    "an empty body": ('root ::= ("a"?){900000}', "aa", "b"),
    "left recursion": ('root ::= root "+" n | root "-" n | n\nn ::= [0-9]', "1+2-3", "1+"),
    "through another rule": ('root ::= sum | [0-9]\nsum ::= root "+" root', "1+2+3", "+1"),
    "in an optional group": ('root ::= (root ",")? [a-z]', "a,b,c", ",a"),
    "an unused fault": ('root ::= "a"\nx ::= "b"? x "c" | "d"', "a", "d"),
    "an endless option": ('root ::= "a" | "b" x\nx ::= "c" x', "a", "bc"),
    "a long optional tail": ('root ::= "a" ("," root)?', "a," * 900 + "a", "a,"),
    "long right recursion": ('root ::= "a" root | "b"', "a" * 2000 + "b", "a" * 2000),
}


@pytest.mark.parametrize("name", SYNTAX)
def test_syntax(name):
    source, allowed, barred = SYNTAX[name]
    grammar = from_gbnf(source)
    assert grammar.matches(allowed) and not grammar.matches(barred)
    assert grammar.matches(random_text(Guide(grammar, PIECES, [EOS]), random.Random(0), 6))


def test_a_textbook_grammar_of_precedence_keeps_few_threads():
    levels = [f'e{i} ::= e{i + 1} "{sign}" e{i} | e{i + 1}' for i, sign in enumerate("|&=<+-*/")]
    automaton = from_gbnf("\n".join(["root ::= e0", *levels, 'e8 ::= [0-9] | "(" e0 ")"'])).automaton
    assert len(automaton.read(automaton.start, b"(" * 20 + b"1+2")) == 1


def test_an_ambiguous_grammar_of_operators_keeps_few_threads():
    automaton = from_gbnf('root ::= root "+" root | root "*" root | "-" root | "(" root ")" | [0-9]').automaton
    assert len(automaton.read(automaton.start, b"1+-2*(" * 30 + b"1")) == 1


@pytest.mark.parametrize(
    "source",
    [
        'root ::= term | same | less\nsame ::= term "=" term\nless ::= term "<" term\nterm ::= "(" root ")" | "1"',
        'root ::= group | pair | "1"\ngroup ::= "(" root ")"\npair ::= "(" root "," root ")"',
    ],
)
def test_a_start_that_several_rules_share_keeps_few_threads(source):
    automaton = from_gbnf(source).automaton
    assert len(automaton.read(automaton.start, b"(" * 8)) == 1
    assert automaton.accepts(b"(" * 40 + b"1" + b")" * 40)


def test_forced_text_and_the_closing_of_open_brackets():
    guide = Guide(from_gbnf('root ::= "SELECT " x ";"\nx ::= "(" x ")" | "1"'), PIECES, [EOS])
    assert spelled(guide.forced(guide.start)) == b"SELECT "
    state = after(guide, [PIECES.index(bytes([byte])) for byte in b"SELECT ((("])
    assert spelled(guide.closing(state)) == b"1)));"
    assert guide.mask(state).tolist() == naive_mask(guide.automaton, state, PIECES, [EOS])


def test_a_long_chain_of_rules_can_be_closed():
    source = "\n" + "".join(f"r{i} ::= r{i + 1}+\n" for i in range(1500)) + 'r1500 ::= "a"'
    guide = Guide(from_gbnf('root ::= "xy" r0' + source), PIECES, [EOS])
    assert spelled(guide.closing(guide.start)) == b"xya"


REFUSED = {
    "line 2, column 7: this string is never": 'root ::= x\nx ::= "a',
    "line 1, column 10: this class is never": "root ::= [a",
    "line 1, column 14: this group is never": 'root ::= "a" ("b"\nx ::= "c"',
    r"line 1, column 13: expected a rule.*'\)'": 'root ::= "a")',
    "line 2, column 3: the rule 'y' is not defined": "root ::= x\n  y\nx ::= y",
    "line 2, column 1: the rule 'root' is defined twice": 'root ::= "a"\nroot ::= "b"',
    r"line 1, column 11: \\d is not an escape": r"root ::= [\d]",
    "column 11: .*hex digits": r'root ::= "\x4"',
    "column 11: .*UTF-8": r'root ::= "\ud800"',
    "column 11: this range": "root ::= [z-a]",
    "column 13: the repeat": 'root ::= "a"{3,2}',
    "column 13: a repeat is written": 'root ::= "a"{x}',
    "column 10: expected a name": "root ::= *",
    "column 10: a string takes double quotes": "root ::= 'a'",
    "column 10: a token": "root ::= <think>",
    "column 6: a rule is written": 'root = "a"',
    "no rule named 'root'": 'start ::= "a"',
    "matches no text": 'root ::= "a" root',
    "left recursion through 'x'": 'root ::= x\nx ::= "b"? x "c" | "d"',
    "must be a string": b"root ::= .",
    "1,000,000 characters": "#" * 1_000_001,
    "50,000 names": "root ::= " + '"a" ' * 50_000,
    "limit of 100$": "root ::= " + "(" * 101 + ")" * 101,
    "100,000 bytes": 'root ::= ("a"{1000}){1000}',
    "20,000 characters written": "root ::= [" + "a" * 20_001 + "]",
    "300 different classes": "root ::= " + " ".join(f"[a{chr(0x800 + i)}]" for i in range(301)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_cause_and_its_place(cause):
    with pytest.raises(ValueError, match=f"^grammar.*{cause}"):
        from_gbnf(REFUSED[cause])
