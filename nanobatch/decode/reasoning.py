"""Reason, then answer: a row writes freely up to a marker such as </think>, and only then do its constraint and its
stop strings begin. If the model would end first, or runs out of tokens, the marker is written for it.
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanobatch.decode.row import Row, stops_for, whole_characters
from nanobatch.request.result import Result
from nanobatch.request.token_text import encode_continuation, marker_ids
from nanobatch.schema import Guide
from nanobatch.tokenizer import Tokenizer

SHARE = 0.75  # of a row's tokens, for its reasoning, unless max_reasoning_tokens says otherwise
NEWLINES = 4  # up to this many after a tag such as </think> are left out of the answer


@dataclass(eq=False)
class ReasoningRow(Row):
    thinking: bool = True
    thought: bytes = b""  # with control tokens spelled out, as the marker may hold some
    budget: float = math.inf  # tokens of reasoning; unlimited if not even the marker would fit
    answer_guide: Guide | None = None
    answer_space: bool = False  # that guide allows a leading space
    newlines_left: int = 0  # before the answer

    @property
    def marker(self) -> str:
        return self.request.reasoning_end or ""

    @property
    def after_tag(self) -> bool:
        """A tag is followed by a blank line, as a marker such as "Answer:" is by a space."""
        return self.marker.endswith((">", "]"))

    def begin(self, answer_guide: Guide | None, answer_space: bool) -> None:
        """Reserve the tokens for the marker and for a valid answer."""
        request = self.request
        self.answer_guide, self.answer_space = answer_guide, answer_space
        answer = len(answer_guide.closing(answer_guide.start)) if answer_guide else 1
        needed = self.strip_space + len(marker_ids(self.tokenizer, self.marker)) + answer
        if needed <= self.room:
            wanted = int(SHARE * self.room) if request.max_reasoning_tokens is None else request.max_reasoning_tokens
            self.budget = min(wanted, self.room - needed)
        elif request.constraint:
            raise ValueError(
                f"reasoning_end and a valid text take {needed} tokens, with room for only {self.room}; "
                "raise max_new_tokens"
            )
        self.check_budget()

    def append(self, token: int) -> None:
        if self.newlines_left and token >= 0 and newline_tokens(self.tokenizer, self.newlines_left)[token]:
            self.tokens.append(token)
            self.newlines_left -= len(self.tokenizer.token_bytes[token])
            return self.begin_answer()
        self.newlines_left = 0
        if not self.thinking or token < 0:
            return super().append(token)
        piece = self.tokenizer.token_bytes[token]
        spelled = piece[len(self.unhealed) or (self.strip_space and self.n_new == 0) :]
        thought, marker = self.thought + (spelled or self.tokenizer.control_names.get(token, "").encode()), self.marker
        at = thought.find(marker.encode(), max(0, len(self.thought) - len(marker.encode())))
        if at >= 0:
            rest = thought[at + len(marker.encode()) :] if piece else b""  # a token may reach into the answer
            rest = rest.lstrip(b"\n") if self.after_tag else rest
            if (state := self.state_after(rest, token)) is None:
                return self.close()
            self.write([token])
            self.answer(thought[:at], rest, state)
        elif (not piece or token in self.tokenizer.control_names) and self.ends_with(token):
            return self.close() if self.budget < math.inf else super().append(token)
        else:
            self.write([token])
            self.thought = thought
            self.check_budget()

    def state_after(self, data: bytes, token: int) -> Any:
        """The answer's state if this token begins it with `data`; None if no valid answer would then fit."""
        if (guide := self.answer_guide) is None:
            return True
        state = guide.automaton.read(guide.start, data)
        return state if state and self.fits([token, *guide.closing(state)]) else None

    def check_budget(self) -> None:
        if self.n_new >= self.budget:
            self.close()
        elif self.room == 0:
            self.finish_reason = "length"

    def ending(self) -> tuple[list[int], int]:
        """The tokens that end the reasoning now, and how many bytes of the marker the model has written itself."""
        tokenizer, marker = self.tokenizer, self.marker
        whole = marker_ids(tokenizer, marker)
        if space := " " if self.strip_space and self.n_new == 0 else self.unhealed.decode(errors="ignore"):
            return encode_continuation(tokenizer, space) + whole, 0
        for size in range(len(marker) - 1, 0, -1) if len(whole) > 1 else ():
            begun = marker[:size].encode()
            if self.thought.endswith(begun) and len(rest := marker_ids(tokenizer, marker[size:])) <= len(whole):
                return rest, len(begun)
        return whole, 0

    def stand_in(self, most: int | None = None) -> list[int]:
        return self.ending()[0][:most] if self.thinking else super().stand_in(most)

    def close(self) -> None:
        tokens, begun = self.ending()
        self.write(tokens)
        self.answer(self.thought[: len(self.thought) - begun], b"", self.answer_guide and self.answer_guide.start)

    def answer(self, thought: bytes, written: bytes, state: Any) -> None:
        """Become an ordinary row, whose text so far is `written`."""
        self.thinking, self.thought, self.written, self.unhealed = False, thought, written, b""
        self.guide, self.state, self.strip_space = self.answer_guide, state, self.answer_space
        self.newlines_left = NEWLINES if self.after_tag and not written else 0
        self.begin_answer()

    def begin_answer(self) -> None:
        """Write what the constraint forces, but first let the model write its blank line if there is room for one."""
        needed = len(self.guide.closing(self.state)) if self.guide else 0
        if self.room <= needed:
            self.newlines_left = 0
        if not self.guide:
            self.check_stops(len(self.written))
        elif not self.newlines_left:
            self.write_forced(self.guide)

    def allowed(self) -> NDArray[np.bool_] | None:
        mask = super().allowed()
        if mask is None or not self.newlines_left:
            return mask
        return mask | newline_tokens(self.tokenizer, self.newlines_left)

    def new_bytes(self) -> bytes:
        return b"" if self.thinking else super().new_bytes()

    def settled_reasoning(self) -> str:
        opening = opening_tag(self.marker)
        if self.thinking and self.finish_reason is None:
            text = whole_characters(self.thought[: stops_for(self.marker).partial(self.thought)])
            if opening and opening.startswith(text.lstrip("\n")):
                return ""
        else:
            text = self.thought.decode(errors="replace")
        if opening:  # the same text, whether the template or the model has written the tag
            text = text.lstrip("\n").removeprefix(opening).lstrip("\n")
        return self.tokenizer.control.sub("", text) if self.request.skip_special_tokens else text

    def result(self) -> Result:
        result = super().result()
        result.reasoning = None if result.error else self.settled_reasoning()
        return result


def opening_tag(marker: str) -> str:
    """<think> for </think>, and [THINK] for [/THINK]. Empty if the marker is no closing tag."""
    return marker.replace("/", "", 1) if re.fullmatch(r"[<\[]\W?/.+[>\]]", marker) else ""


@lru_cache(maxsize=64)
def newline_tokens(tokenizer: Tokenizer, most: int) -> NDArray[np.bool_]:
    return np.array([0 < len(piece) <= most and not piece.strip(b"\n") for piece in tokenizer.token_bytes])
