"""Reasoning with no option set, under templates that have the habits of published ones."""

import re
from dataclasses import dataclass, replace

import pytest
from scripted import both_loops
from tiny import EOS, EOS_ID, byte_level_tokenizer

from nanobatch import Engine, generate, score
from nanobatch.decode.markers import markers_of
from nanobatch.request.reading import job_defaults, make_request
from nanobatch.request.token_text import marker_ids, spelled
from tokenizer import Tokenizer

TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ BODY }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n"
EMPTY, FINAL = "<think>\n\n</think>\n\n", "<|channel|>final<|message|>"
ANALYSIS, BETWEEN = "<|channel|>analysis<|message|>", f"<|end|><s>assistant\n{FINAL}"
SPECIAL = ["<|channel>", "<channel|>", "<|think|>", "[THINK]", "[/THINK]", "<|channel|>", "<|message|>", "<|end|>"]


def template(ending="", body="m.content", start=""):
    return start + TURNS.replace("BODY", body) + ending + "{% endif %}"


@dataclass
class Family:
    template: str
    opening: str  # what the model writes before its reasoning, with thinking on
    closing: str
    off: str  # how the prompt ends with thinking off
    tags: tuple = ("<think>", "</think>")  # tokens that are not special

    def __post_init__(self):
        splitter = byte_level_tokenizer()
        splitter.add_special_tokens(["<s>", EOS, "<pad>", *SPECIAL])
        splitter.add_tokens(list(self.tags))
        self.tokenizer = Tokenizer(splitter.to_str(), {"eos_token": EOS, "chat_template": self.template})

    def writing(self, text):
        """A model that writes this and ends. Where it may not, it begins with "no"."""
        ids = [*marker_ids(self.tokenizer, text), EOS_ID]

        def steer(row, logits):
            logits[ids[min(row.n_new, len(ids) - 1)]] += 1000
            logits[marker_ids(self.tokenizer, "no")] += 500
            return logits

        return steer


QWEN3 = template("{% if enable_thinking is false %}" + EMPTY + "{% endif %}")
GEMMA = {
    "start": "{% if enable_thinking %}<s>system\n<|think|></s>{% endif %}",
    "body": "m.content.split('<channel|>')[-1]",
}
GEMMA_OFF, THINK = "<|channel>thought\n<channel|>", ("<think>\n", "</think>\n\n")
HARMONY = f"m.content if m.role == 'user' else '{ANALYSIS}' + m.thinking + {BETWEEN!r} + m.content if m.thinking"
FAMILIES = {
    "qwen3": Family(QWEN3, *THINK, EMPTY),
    "tags of several tokens": Family(QWEN3, *THINK, EMPTY, tags=()),
    "qwen3.5": Family(template("{{ '<think>\\n' if enable_thinking else " + repr(EMPTY) + " }}"), "", THINK[1], EMPTY),
    "deepseek-r1": Family(template("<think>\n"), "", THINK[1], EMPTY),
    "deepseek-r1 at first": Family(template(body="m.content.split('</think>')[-1]"), *THINK, EMPTY),
    "deepseek-v3.1": Family(template("{{ '<think>' if thinking else '</think>' }}"), "", "</think>", "</think>"),
    "only in the vocabulary": Family(template(), *THINK, ""),
    "gemma 4": Family(
        template("{% if not enable_thinking %}" + GEMMA_OFF + "{% endif %}", **GEMMA),
        *("<|channel>thought\n", "<channel|>", GEMMA_OFF),
    ),
    "small gemma 4": Family(template(**GEMMA), "<|channel>thought\n", "<channel|>", ""),
    "magistral": Family(template(start="Do: [THINK]Draft[/THINK]Say</s>"), "[THINK]", "[/THINK]", "[THINK][/THINK]"),
    "gpt-oss": Family(template(body=f"{HARMONY} else '{FINAL}' + m.content"), ANALYSIS, BETWEEN, FINAL),
}
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
OPTIONS = [{}, {"stop": "."}, {"regex": "yes|no"}, {"choices": ["yes", "no"]}]


@pytest.fixture(scope="module")
def ask(tiny):
    def ask(family, text="", loop=generate, **options):
        options = {"chat": True, "max_new_tokens": 60, "logits_processor": family.writing(text)} | options
        return loop(tiny[0], family.tokenizer, "Is 91 composite?", quiet=True, **options)[0]

    return ask


@every_family
def test_the_reasoning_is_parted_from_the_answer(ask, family):
    for options in OPTIONS:
        result = ask(family, f"{family.opening}Hm. 7.{family.closing}yes", thinking=True, **options)
        assert (result.reasoning, result.text, result.finish_reason) == ("Hm. 7.", "yes", "stop"), options


@pytest.mark.parametrize("options", OPTIONS[2:])
def test_a_constraint_does_not_make_a_model_reason(ask, options):
    def steer(row, logits):  # of all that is allowed, it likes <think> best
        logits[marker_ids(family.tokenizer, "<think>")] += 700
        return family.writing("Hello")(row, logits)

    result = ask(family := FAMILIES["qwen3"], logits_processor=steer, **options)
    assert (result.reasoning, result.text) == (None, "no")


def test_beams_open_their_reasoning_too(ask):
    result = ask(FAMILIES["qwen3"], "<think>Hm</think>yes", num_beams=2, regex="yes|no")
    assert (result.reasoning, result.text) == ("Hm", "yes")


@both_loops
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.opening and name != "gemma 4"])
def test_a_model_that_may_open_its_reasoning_need_not(ask, name, loop):
    family = FAMILIES[name]
    assert ask(family, f"{family.opening}Hm{family.closing}yes", loop).reasoning == "Hm"
    for options in OPTIONS[:3]:
        result = ask(family, f"{FINAL * (name == 'gpt-oss')}yes", loop, **options)
        assert (result.reasoning, result.text) == (None, "yes"), options


@pytest.mark.parametrize(
    ("text", "stop", "wanted"),
    [("<thin ice", None, "<thin ice"), ("\nHi", None, "\nHi"), ("<thin", "t", "<"), ("<", None, "<")],
)
def test_an_answer_may_begin_as_the_opening_marker_does(tiny, ask, text, stop, wanted):
    family = FAMILIES["tags of several tokens"]
    assert (ask(family, text, stop=stop).text, ask(family, text).reasoning) == (wanted, None)
    with Engine(tiny[0], family.tokenizer) as engine:
        assert "".join(engine.stream("Hi", chat=True, stop=stop, logits_processor=family.writing(text))) == wanted


@every_family
def test_thinking_is_switched_off_and_choices_are_ranked_there(ask, family):
    result = ask(family, "yes", thinking=False)
    prompt = spelled(family.tokenizer, result.prompt_ids)
    assert (prompt.rpartition("</s><s>assistant\n")[2], result.reasoning, result.text) == (family.off, None, "yes")
    ranked = ask(family, choices=["yes", "no"], rank_choices=True, logits_processor=None)
    assert ranked.prompt_ids == result.prompt_ids and "<|think|>" not in prompt


@pytest.mark.parametrize("name", ["qwen3", "tags of several tokens", "gpt-oss"])
def test_the_answer_is_valid_and_scored_at_any_limit(tiny, name):
    family = FAMILIES[name]
    options = {
        "chat": True,
        "regex": "[0-9]{2}",
        "logprobs": 0,
        "logits_processor": family.writing(family.opening + "x" * 50),
    }
    rows = [{"prompt": "Hi", "max_new_tokens": n, "max_reasoning_tokens": n % 2 * 99} for n in range(45)]
    results = generate(tiny[0], family.tokenizer, rows, **options)
    for limit, result in enumerate(results):
        assert "raise max_new_tokens" in result.error if result.error else re.fullmatch("[0-9]{2}", result.text)
        assert result.completion_tokens <= limit
    [wanted] = score(tiny[0], family.tokenizer, [result.prompt_ids], [result.token_ids])
    assert result.logprobs == pytest.approx(wanted, abs=1e-3) and results[-2].reasoning.startswith("xx")
    free = generate(tiny[0], family.tokenizer, rows, **options | {"regex": None})
    assert all(result.completion_tokens <= limit and not result.error for limit, result in enumerate(free))


def test_tags_with_any_name_are_known_by_what_the_template_does_with_them():
    stripped = template(body="m.content.split('</notes>')[-1]")
    emptied = template("{{ '' if enable_thinking else '<notes></notes>' }}")
    for source in stripped, emptied:
        markers = markers_of(Family(source, "", "", "", tags=()).tokenizer)
        assert (markers.opening, markers.closing) == ("<notes>", "</notes>")
    assert markers_of(Family(template(start="<tools></tools>"), "", "", "", tags=()).tokenizer) is None


def test_markers_may_begin_with_a_word(ask):
    thought, answer = " to=self<|message|>", " to=user<|message|>"
    body = f"('{thought}' + m.reasoning + '<|end|>' if m.reasoning else '') + '{answer}' + m.content"
    family = Family(template(body=body), "", "", "", tags=())
    for written, reasoning in (f"{thought}Hm<|end|>{answer}yes", "Hm"), (f"{answer}yes", None):
        result = ask(family, written)
        assert (result.reasoning, result.text) == (reasoning, "yes")


def test_an_earlier_answers_special_markers_reach_the_template(tiny):
    tokenizer = FAMILIES["gemma 4"].tokenizer
    turns = [("user", "Hi"), ("assistant", "<|channel>thought\nHm<channel|>Yes"), ("user", "Why?")]
    [result] = generate(tiny[0], tokenizer, [{"role": role, "content": text} for role, text in turns], max_new_tokens=1)
    assert "<s>assistant\nYes</s>" in spelled(tokenizer, result.prompt_ids)


def test_a_given_marker_that_the_prompt_has_closed(ask):
    result = ask(FAMILIES["gemma 4"], "yes", reasoning_end="<channel|>")
    assert (result.reasoning, result.text) == (None, "yes")


def test_thinking_is_named_where_it_cannot_be_done(ask):
    with pytest.warns(match="thinking does nothing"):
        ask(Family(template(), "", "", "", tags=()), thinking=True)
    with pytest.raises(ValueError, match="does not go with thinking"):
        ask(FAMILIES["qwen3"], thinking=True, choices=["a"], rank_choices=True)


def test_a_job_of_the_first_journal_format_keeps_its_reasoning_in_the_text(tiny):
    family, text = FAMILIES["qwen3"], "<think>Hm</think>yes"
    defaults = replace(job_defaults(chat=True, logits_processor=family.writing(text)), journal_version=1)
    assert generate(tiny[0], family.tokenizer, [make_request("Hi", 0, defaults)])[0].text == text
