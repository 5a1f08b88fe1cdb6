"""Reason, then answer: a row writes freely up to a marker such as </think>, and only then do its constraint and its
stop strings begin. If the model would end first, or runs out of tokens, the marker is written for it.

A model that may open the reasoning itself starts as an ordinary row, and reasons only if it writes the opening marker.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanobatch.decode.markers import Markers, opening_tag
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
    undecided: bool = False  # all that it has written may yet be the start of the opening marker
    reasoned: bool = True  # False once the model has answered at once
    thought: bytes = b""  # with control tokens spelled out, as the marker may hold some
    budget: float = math.inf  # tokens of reasoning; unlimited if not even the marker would fit
    answer_guide: Guide | None = None
    answer_space: bool = False  # that guide allows a leading space
    newlines_left: int = 0  # before the answer

    @property
    def marker(self) -> str:
        return self.request.reasoning_end or ""

    @cached_property
    def header(self) -> bytes:
        return Markers(self.request.reasoning_start, self.marker).header.encode()

    @property
    def opener(self) -> int | None:
        """The first token of the opening marker, while the model may choose it in place of a constrained answer."""
        return marker_ids(self.tokenizer, self.request.reasoning_start)[0] if self.undecided and self.guide else None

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
        opening = len(marker_ids(self.tokenizer, request.reasoning_start))
        if opening + needed <= self.room:
            wanted = int(SHARE * self.room) if request.max_reasoning_tokens is None else request.max_reasoning_tokens
            self.budget = min(max(wanted, opening), self.room - needed)
        elif request.constraint and (not opening or answer > self.room):
            what = f"a valid text takes {answer}" if opening else f"reasoning_end and a valid text take {needed}"
            raise ValueError(f"{what} tokens, with room for only {self.room}; raise max_new_tokens")
        if not opening:
            self.check_budget()
        elif self.room == 0:
            self.answer_at_once()
            self.begin_answer()
        else:
            self.undecided, self.thinking = True, answer_guide is None
            self.guide, self.state = answer_guide, answer_guide and answer_guide.start

    def answer_at_once(self) -> None:
        """The model has not opened any reasoning, so all that it has written is answer."""
        self.undecided, self.thinking, self.reasoned = False, False, False
        self.guide, self.state = self.answer_guide, self.answer_guide and self.answer_guide.start

    def decide(self, token: int) -> None:
        """See whether the token goes on with the opening marker. Under a constraint, the first token must settle it."""
        if self.guide and token == self.opener:
            if self.budget == math.inf:
                raise ValueError("the model has no room to reason; raise max_new_tokens, or switch thinking off")
            self.undecided, self.thinking, self.guide = False, True, None
            return
        said = (self.thought + self.spelled(token)).lstrip(b"\n")
        opening = self.request.reasoning_start.encode()
        may_go_on = self.n_new + 1 < min(self.budget, self.limit - self.n_prompt) and not self.ends_with(token)
        if not self.guide and (said.startswith(opening) or (said and said == self.header)):
            self.undecided = False
        elif self.guide or not (may_go_on and (opening.startswith(said) or self.header.startswith(said))):
            self.answer_at_once()

    def spelled(self, token: int) -> bytes:
        piece = self.tokenizer.token_bytes[token][len(self.unhealed) or (self.strip_space and self.n_new == 0) :]
        return piece or self.tokenizer.control_names.get(token, "").encode()

    def append(self, token: int) -> None:
        if self.newlines_left and token >= 0 and newline_tokens(self.tokenizer, self.newlines_left)[token]:
            self.tokens.append(token)
            self.newlines_left -= len(self.tokenizer.token_bytes[token])
            return self.begin_answer()
        self.newlines_left = 0
        if self.undecided and token >= 0:
            self.decide(token)
            if not (self.thinking or self.guide):  # a stop string may begin in what was held back
                if not self.ends_with(token):
                    self.write([token])
                    return self.check_stops(len(self.written))
                self.check_stops(len(self.written))
        if not self.thinking or token < 0:
            return super().append(token)
        piece, thought, marker = self.tokenizer.token_bytes[token], self.thought + self.spelled(token), self.marker
        if self.header and thought == self.header:
            self.write([token])
            self.reasoned = False
            return self.answer(b"", b"", self.answer_guide and self.answer_guide.start)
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
        if mask is not None and self.opener is not None:
            mask = mask.copy()
            mask[self.opener] = True
        if mask is None or not self.newlines_left:
            return mask
        return mask | newline_tokens(self.tokenizer, self.newlines_left)

    def new_bytes(self) -> bytes:
        return b"" if self.thinking else super().new_bytes()

    def settled_reasoning(self) -> str:
        if self.undecided or not self.reasoned:
            return ""
        opening = self.request.reasoning_start or opening_tag(self.marker)
        if self.thinking and self.finish_reason is None:
            text = whole_characters(self.thought[: stops_for(self.marker).partial(self.thought)])
            if opening and (opening.startswith(text.lstrip("\n")) or self.header.startswith(self.thought)):
                return ""
        else:
            text = self.thought.decode(errors="replace")
        if opening:  # the same text, whether the template or the model has written the tag
            text = text.lstrip("\n").removeprefix(opening).lstrip("\n")
        return self.tokenizer.control.sub("", text) if self.request.skip_special_tokens else text

    def result(self) -> Result:
        result = super().result()
        result.reasoning = None if result.error or not self.reasoned else self.settled_reasoning()
        return result


@lru_cache(maxsize=64)
def newline_tokens(tokenizer: Tokenizer, most: int) -> NDArray[np.bool_]:
    return np.array([0 < len(piece) <= most and not piece.strip(b"\n") for piece in tokenizer.token_bytes])
