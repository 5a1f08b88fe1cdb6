"""Patterns in JSON Schema's own dialect. JavaScript confirms the expected answers, where node is installed."""

import json
import shutil
import subprocess
import unicodedata

import pytest
from test_schema import dumps, random_texts

from nanobatch.schema import from_regex, from_schema

CASES = {  # a pattern, the strings that match, and those that do not
    r"^[\p{L} ]+$": (["Tromsø by", "水"], ["a1", ""]),
    r"^\p{Lu}\p{Ll}*$": (["Éa", "Ω"], ["éa", "AB"]),
    r"^\p{Letter}\p{gc=Nd}\p{General_Category=Currency_Symbol}$": (["π٣€"], ["π٣e"]),
    r"^\P{L}+$": (["1 -]"], ["1a"]),
    r"^[^\P{Lu}A]$": (["B"], ["A", "b"]),
    r"^\p{Script=Greek}\p{sc=Cyrl}$": (["πж"], ["pж", "ππ"]),
    r"^\p{Emoji_Presentation}\p{White_Space}$": (["🦆 "], ["a "]),
    r"^(?<year>\d{4})-(?<$m>\d\d)$": (["1984-01"], ["84-01"]),
    r"^\u{1F986}[\u{61}-\u{63}]$": (["🦆b"], ["🦆d"]),
    r"^\ud83e\udd86+[\ud83d\ude00-\ud83d\ude02]$": (["🦆🦆😁"], ["🦆🦆"]),
    r"^\cJ[\ci]\/$": (["\n\t/"], ["cJi/"]),
    r"^a[^]*[b]$": (["a\n]b", "ab"], ["ac"]),
    r"^(a[]|b)$": (["b"], ["a", "a]"]),
    r"(?<=^a+)b": (["aaab"], ["cab", "b"]),
    r"(?<!a|bc)d": (["cd"], ["ad", "bcd"]),
    r"^\\p\{L\}[(?<a>]$": ([r"\p{L}<"], ["a<"]),
}
OTHER_DIALECTS = {  # JavaScript without its Unicode flag, Rust, and Python
    r"^[\w-.]+[\p{L}-_]$": (["a-.-"], ["a,_"]),
    r"^\pL\p{Greek}\x{1F986}\z": (["aπ🦆"], ["aa🦆", "aπ🦆\n"]),
    r"^(?P<a>[^]]+)[^][][]a]$": (["x[y]"], ["]ya", "x[a"]),
}


@pytest.mark.parametrize("pattern", CASES | OTHER_DIALECTS)
def test_a_pattern_and_its_negation(pattern):
    matching, others = (CASES | OTHER_DIALECTS)[pattern]
    wanted = from_schema({"type": "string", "pattern": pattern})
    barred = from_schema({"type": "string", "not": {"pattern": pattern}})
    keys = from_schema({"patternProperties": {pattern: {}}, "additionalProperties": False})
    for text in matching + others:
        assert wanted.matches(dumps(text)) == keys.matches(dumps({text: 1})) == (text in matching), text
        assert barred.matches(dumps(text)) == (text in others), text


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_javascript_agrees():
    script = """const cases = Object.entries(JSON.parse(require("fs").readFileSync(0, "utf8")));
    console.log(JSON.stringify(cases.map(([p, texts]) => texts.flat().filter(text => RegExp(p, "u").test(text)))))"""
    output = subprocess.run(["node", "-e", script], input=json.dumps(CASES).encode(), capture_output=True, check=True)
    assert json.loads(output.stdout) == [matching for matching, _ in CASES.values()]


@pytest.mark.parametrize(
    ("pattern", "both", "only_python"),
    [(r"^\w+$", "cafe", "café"), (r"(?i)^[\w.]\b", "K", "é"), (r"^a\sb", "a b", "a\x85b"), (r"^.\S", "éé", "\ré")],
)
def test_a_class_writes_only_what_both_dialects_match(pattern, both, only_python):
    grammar = from_schema({"type": "string", "pattern": pattern})
    assert grammar.matches(dumps(both)) and not grammar.matches(dumps(only_python))
    assert from_regex(pattern).matches(only_python)
    assert not from_schema({"type": "string", "not": {"pattern": pattern}}).matches(dumps(only_python))


def test_what_is_written_has_the_property():
    for text in random_texts({"type": "string", "pattern": r"^\p{Lu}+$", "maxLength": 6}, 20):
        assert {unicodedata.category(character) for character in json.loads(text)} <= {"Lu", "Cn"}  # Cn: newer


REFUSED = {
    r"\p{Duck}": "property .*Duck",
    r"\p{scx=Greek}": "property .*scx",
    r"(?<a>.)\k<a>": "backreference",
    r"\u{110000}": "not a character",
    r"[\p{L}": "invalid syntax",
    r"\p{L}" * 41: "limit of 40",
}


@pytest.mark.parametrize("pattern", REFUSED, ids=REFUSED.values())
def test_refusals(pattern):
    with pytest.raises(ValueError, match=f"'pattern' at #.*{REFUSED[pattern]}"):
        from_schema({"type": "string", "pattern": pattern})


def test_the_regex_option_stays_pythons():
    with pytest.raises(ValueError, match="invalid syntax"):
        from_regex(r"\p{L}")
