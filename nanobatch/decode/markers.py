"""The markers around a model's reasoning, learnt from its chat template.

Qwen3, DeepSeek-R1    <think>                           </think>
Magistral             [THINK]                           [/THINK]
Gemma 4               <|channel>thought                 <channel|>
gpt-oss               <|channel|>analysis<|message|>    <|end|><|start|>assistant<|channel|>final<|message|>
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from nanobatch.decode.messages import REASONING_KEYS, source_of
from nanobatch.request.token_text import TAG, sample_chat
from nanobatch.tokenizer import MARK, Tokenizer

SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn reasoning on and off
THOUGHT, ANSWER = f"{MARK}1", f"{MARK}2"


@dataclass(frozen=True)
class Markers:
    opening: str
    closing: str
    unbidden: bool = False  # the template counts on reasoning, and has no variable that turns it off

    @property
    def header(self) -> str:
        """The end of `closing` that begins an answer even without reasoning: gpt-oss's <|channel|>final<|message|>."""
        first = re.match(rf"{TAG.pattern}| ?\w+", self.opening)  # which it shares with the opening marker
        return "".join(self.closing.rpartition(first[0])[1:]) if first and first[0] in self.closing else ""

    def skipping(self, is_open: bool) -> str:
        """The text after which a prompt has no reasoning left to do."""
        newline = "\n" if self.closing == THINK.closing else ""
        rest = newline + self.closing + 2 * newline
        return rest if is_open else self.header or self.opening + newline + rest


THINK = Markers("<think>", "</think>")


def markers_of(tokenizer: Tokenizer) -> Markers | None:
    return learn_markers(tokenizer, source_of(tokenizer))


@lru_cache(maxsize=8)
def learn_markers(tokenizer: Tokenizer, source: str) -> Markers | None:
    on, off = (
        sample_chat(tokenizer, "Hi", **dict.fromkeys(SWITCHES, value), strftime_now=str) for value in (True, False)
    )
    if pair := pair_of_tags(tokenizer, source, off.removeprefix(on)) or around_reasoning(tokenizer, on):
        return Markers(*pair, unbidden=on == off)
    return THINK if tokenizer.splitter.token_to_id(THINK.opening) is not None else None


def pair_of_tags(tokenizer: Tokenizer, source: str, when_off: str) -> tuple[str, str] | None:
    """Tags that are named for thinking, that stand empty when it is off, or whose text old answers lose."""
    for closing in dict.fromkeys(TAG.findall(source.replace(THINK.opening, THINK.closing))):
        if not (opening := opening_tag(closing)):
            continue
        is_named = re.search("(?i)think|thought|reasoning", closing)
        is_empty = re.search(rf"{re.escape(opening)}\w*\s*{re.escape(closing)}\s*\Z", when_off)
        history = sample_chat(tokenizer, "Hi", opening + THOUGHT + closing + ANSWER, "Hi")
        if is_named or is_empty or (ANSWER in history and THOUGHT not in history):
            return opening + ("thought" if opening == "<|channel>" else ""), closing  # Gemma 4 names its channel
    return None


def around_reasoning(tokenizer: Tokenizer, prompt: str) -> tuple[str, str] | None:
    """What the template writes before and after the reasoning of an answer that has some."""
    answer = dict.fromkeys(REASONING_KEYS, THOUGHT) | {"content": ANSWER}
    text = sample_chat(tokenizer, "Hi", answer, **dict.fromkeys(SWITCHES, True), strftime_now=str)
    found = re.match(rf"(?s){re.escape(prompt)}(.*){THOUGHT}(.*){ANSWER}", text)
    if not (prompt and found and TAG.search(found[2])):
        return None
    return found[1].strip("\n") or "".join(TAG.findall(prompt)[-1:]), found[2].strip()


def opening_tag(marker: str) -> str:
    """<think> for </think>, [THINK] for [/THINK], and <|channel> for <channel|>. Empty if it is no closing tag."""
    if re.fullmatch(r"<\w+\|>", marker):
        return f"<|{marker[1:-2]}>"
    return marker.replace("/", "", 1) if re.fullmatch(r"[<\[]\W?/.+[>\]]", marker) else ""
