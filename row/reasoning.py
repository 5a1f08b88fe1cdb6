"""Reason, then answer: a row writes freely up to a marker such as </think>, and only then do its constraint and its
stop strings begin. If the model would end first, or runs out of tokens, the marker is written for it.
"""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from request import Result
from row.sequence import Row
from row.stops import stops_for, whole_characters
from schema import Guide
from tokenizer import Tokenizer

SHARE = 0.75  # of a row's tokens, for its reasoning, unless max_reasoning_tokens says otherwise


@dataclass(eq=False)
class ReasoningRow(Row):
    thinking: bool = True
    thought: bytes = b""  # with control tokens spelled out, as the marker may hold some
    budget: float = math.inf  # tokens of reasoning; no end to it where not even the marker would fit
    answer_guide: Guide | None = None
    answer_space: bool = False  # that guide lets a space come first

    @property
    def marker(self) -> str:
        return self.request.reasoning_end or ""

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
        if not self.thinking or token < 0:
            return super().append(token)
        piece = self.tokenizer.token_bytes[token]
        spelled = piece[len(self.unhealed) or (self.strip_space and self.n_new == 0) :]
        thought, marker = self.thought + (spelled or self.tokenizer.control_names.get(token, "").encode()), self.marker
        at = thought.find(marker.encode(), max(0, len(self.thought) - len(marker.encode())))
        if at >= 0:
            rest = thought[at + len(marker.encode()) :] if piece else b""  # a token may reach into the answer
            if (state := self.state_after(rest, token)) is None:
                return self.close()
            self.write([token])
            self.answer(thought[:at], rest, state)
        elif not piece and self.ends_with(token):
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
            return tokenizer.encode_continuation(space) + whole, 0
        for size in range(len(marker) - 1, 0, -1) if len(whole) > 1 else ():
            begun = marker[:size].encode()
            if self.thought.endswith(begun) and len(rest := marker_ids(tokenizer, marker[size:])) <= len(whole):
                return rest, len(begun)
        return whole, 0

    def stand_in(self) -> list[int]:
        return self.ending()[0] if self.thinking else super().stand_in()

    def close(self) -> None:
        tokens, begun = self.ending()
        self.write(tokens)
        self.answer(self.thought[: len(self.thought) - begun], b"", self.answer_guide and self.answer_guide.start)

    def answer(self, thought: bytes, written: bytes, state: Any) -> None:
        """Become an ordinary row, whose text so far is `written`."""
        self.thinking, self.thought, self.written, self.unhealed = False, thought, written, b""
        self.guide, self.state, self.strip_space = self.answer_guide, state, self.answer_space
        if self.guide:
            self.write_forced(self.guide)
        else:
            self.check_stops(len(written))

    def new_bytes(self) -> bytes:
        return b"" if self.thinking else super().new_bytes()

    def settled_reasoning(self) -> str:
        if self.thinking and self.finish_reason is None:
            end = stops_for(self.marker).partial(self.thought)
            return self.tokenizer.control.sub("", whole_characters(self.thought[:end]))
        return self.tokenizer.control.sub("", self.thought.decode(errors="replace"))

    def result(self) -> Result:
        result = super().result()
        result.reasoning = None if result.error else self.settled_reasoning()
        return result


@lru_cache(maxsize=256)
def marker_ids(tokenizer: Tokenizer, marker: str) -> list[int]:
    parts = re.split(f"({tokenizer.control.pattern})", marker)  # text, a control token, text, ...
    spellings = ([tokenizer.control_ids[p]] if i % 2 else tokenizer.encode_continuation(p) for i, p in enumerate(parts))
    return [token for spelling in spellings for token in spelling]
