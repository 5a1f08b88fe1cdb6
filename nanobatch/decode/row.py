"""One sequence while it is being written: its tokens, its place in a constraint, and when it ends.

Start with `append`: it takes a sampled token, and ends the row at EOS, at a stop string or at its length limit.
Under a constraint a row may also write tokens without asking the model (jump-forward decoding).
"""

import codecs
import copy
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nanobatch.request.options import Request
from nanobatch.request.result import Result
from nanobatch.schema import Guide
from nanobatch.tokenizer import Tokenizer

COLDEST = 1e-5  # a lower temperature is greedy in all but name, and dividing by it could overflow
NO_TOKEN = "no token is possible: the logits are NaN, or all that are allowed are -inf"


@dataclass(eq=False)
class Row:
    request: Request
    tokenizer: Tokenizer
    tokens: list[int]  # the prompt, then what has been written
    n_prompt: int
    limit: int  # the most that len(tokens) may become
    sample: int = 0
    n_cached: int = 0  # how many of the tokens are in the engine's KV cache, which alone moves this
    strip_space: bool = False  # a space at the start of the new text belongs to the prompt
    guide: Guide | None = None
    state: Any = None  # where the text so far has led in the guide
    written: bytes = b""  # bytes, because a token may hold part of a character
    logprobs: list[float] | None = None  # None unless wanted
    top_logprobs: list[list[dict[str, Any]]] = field(default_factory=list)
    sampling_logprobs: list[float] = field(default_factory=list, kw_only=True)
    finish_reason: str | None = None
    error: str | None = None
    raised: BaseException | None = None  # to raise to this row's caller, as from a logits processor
    cached_tokens: int = 0  # how many of the prompt's tokens the engine found in its prefix cache
    stop_at: int | None = None  # where in the new bytes a stop string starts
    stop_from: int = field(default=0, kw_only=True)  # none can start before this
    unhealed: bytes = b""  # token healing: the end of the prompt, which the model has yet to write again

    @property
    def index(self) -> int:
        return self.request.index

    @property
    def n_new(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def unscored(self) -> int:
        """Tokens that were written without the model (forced, or given) and still lack their log-probability."""
        return 0 if self.logprobs is None else self.n_new - len(self.logprobs)

    @property
    def next_logits_at(self) -> int:
        """The first position whose logits the row needs: its last, unless some tokens are unscored."""
        return len(self.tokens) - self.unscored - 1

    @property
    def done(self) -> bool:
        return self.error is not None or (self.finish_reason is not None and not self.unscored)

    @property
    def opener(self) -> int | None:
        return None  # see reasoning.py

    @cached_property
    def stops(self) -> "Stops":
        return stops_for(*self.request.stops)

    @cached_property
    def searches(self) -> bool:
        """Whether choosing.py finds its answer. An empty choice has no token to weigh, so only EOS can choose it."""
        request, choices = self.request, self.request.choices or []
        is_greedy = request.temperature < COLDEST and request.num_beams == 1
        return len(choices) > 1 and "" not in choices and is_greedy and request.journal_version > 1

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An error in here, as from a constraint that has passed a limit, ends this row and no other."""
        try:
            yield
        except (ValueError, RecursionError) as error:
            self.error = str(error)
        except (LookupError, TypeError, AttributeError, AssertionError) as error:  # a bug, and not the row's fault
            self.error, self.raised = repr(error), error

    def random_key(self, place: int) -> list[int]:
        """The draw for a place in the new text depends on these alone, never on the batch around it."""
        index = 0 if self.request.own_seed else self.index
        # Token healing draws at place 0 too. Its bytes keep the first new token from repeating that draw.
        return [index, self.sample, place, self.request.seed or 0, *self.unhealed]

    def allowed(self) -> NDArray[np.bool_] | None:
        """Which tokens may come next; None for all."""
        mask: NDArray[np.bool_] | None
        if self.guide:
            mask = self.guide.mask(self.state)
        elif self.unhealed or (self.strip_space and self.n_new == 0):
            mask = tokens_that_write(self.tokenizer, self.unhealed or b" ")
        else:
            mask = None
        if banned := self.banned():
            mask = np.ones(len(self.tokenizer.token_bytes), bool) if mask is None else mask.copy()
            mask[banned] = False
        return mask

    def unnatural(self) -> list[int]:
        """The allowed tokens that must not decide an answer: see schema/natural.py."""
        return self.guide.unnatural(self.state) if self.guide and self.request.journal_version > 1 else []

    def banned(self) -> list[int]:
        """The tokens that would end the row sooner than was asked."""
        early = self.n_new < self.request.min_new_tokens
        if self.guide:  # the constraint comes first: where its text cannot go on, the row ends
            goes_on = (early or self.request.ignore_eos) and not self.guide.is_final(self.state)
            return [*self.tokenizer.eos_ids] if goes_on else []
        return [*self.tokenizer.eos_ids, *(self.request.stop_token_ids or [])] if early and not self.unhealed else []

    def append(self, token: int) -> None:
        """Take the token that the model chose, and end the row if it is the last."""
        if token < 0:
            raise ValueError(NO_TOKEN)
        if self.ends_with(token):
            self.tokens.append(token)
            self.finish_reason = "stop"
        elif self.guide:
            if self.write_or_close(self.guide, [token]):
                self.write_forced(self.guide)
        else:
            self.write([token])
            self.check_stops(len(self.tokenizer.token_bytes[token]))

    def ends_with(self, token: int) -> bool:
        request = self.request
        if token in self.tokenizer.eos_ids and (self.guide or not request.ignore_eos):
            return True
        if token not in (request.stop_token_ids or ()) or self.n_new < request.min_new_tokens or self.unhealed:
            return False
        return self.guide is None or self.guide.is_complete(self.state)

    def n_rewritten(self, tokens: list[int]) -> int:
        """How many of these next tokens would only write the prompt's end again. They count as prompt tokens."""
        if not self.unhealed:
            return 0
        ends = accumulate(len(self.tokenizer.token_bytes[token]) for token in tokens)
        return sum(end <= len(self.unhealed) for end in ends)

    def fits(self, tokens: list[int]) -> bool:
        return len(tokens) - self.n_rewritten(tokens) <= self.room

    def fits_with_closing(self, tokens: list[int], guide: Guide, state: Any) -> bool:
        if self.unhealed:  # the closing's first tokens may be free
            return self.fits(tokens + guide.closing(state))
        return guide.can_close(state, self.room - len(tokens))

    def write(self, tokens: list[int]) -> None:
        rewritten = self.n_rewritten(tokens)
        self.n_prompt += rewritten
        self.limit += rewritten
        self.tokens += tokens
        self.written += b"".join(self.tokenizer.token_bytes[token] for token in tokens)
        if self.unhealed:  # so nothing had been written before
            self.written, self.unhealed = self.written[len(self.unhealed) :], self.unhealed[len(self.written) :]

    def check_stops(self, n_bytes: int) -> None:
        """End the row at a stop string that reaches into its last bytes (it may span tokens), or at its limit."""
        if self.request.stop:
            data = self.new_bytes()
            if self.n_new > self.request.min_new_tokens:
                self.stop_at = self.stops.find(data, self.stop_from, n_bytes)
            self.stop_from = self.stops.partial(data, self.stop_from)
        self.finish_reason = "stop" if self.stop_at is not None else "length" if self.room == 0 else None

    def write_or_close(self, guide: Guide, tokens: list[int]) -> bool:
        """Write the tokens if the text can still be completed after them; if not, complete it now."""
        state = self.state
        for token in tokens:
            state = guide.advance(state, token)
        if not self.fits_with_closing(tokens, guide, state):
            self.write(guide.closing(self.state))  # this fits: it was checked when we entered the state
            self.finish_reason = "length"
            return False
        self.write(tokens)
        self.state = state
        return True

    def write_forced(self, guide: Guide) -> None:
        """Jump-forward: write what the constraint leaves no choice about. That may end the row."""
        forced = [] if self.searches else guide.forced(self.state)
        if forced and not self.write_or_close(guide, forced):
            return
        if guide.is_final(self.state):
            self.end_constraint()
        else:
            self.finish_reason = "length" if self.room == 0 else None

    def end_constraint(self) -> None:
        """Nothing can be added to the text, so EOS follows."""
        eos_ids = self.tokenizer.eos_ids
        if self.room == 0 or not eos_ids:
            self.finish_reason = "stop"
        elif len(eos_ids) == 1:  # among several, the model picks
            self.append(min(eos_ids))

    def stand_in(self, most: int | None = None) -> list[int]:
        """What `append` writes in place of a token that it cannot take; with `most`, only the start of that."""
        return self.guide.closing(self.state, most) if self.guide else []

    def record(self, logprob: float, top: Iterable[tuple[int, float]], sampling_logprob: float = 0.0) -> None:
        """Note the first unscored token's log-probability, and the likeliest tokens in its place."""
        assert self.logprobs is not None
        self.logprobs.append(logprob)
        self.sampling_logprobs.append(sampling_logprob)
        if self.request.logprobs:
            pieces = ((i, b"".join(self.tokenizer.token_bytes[i : i + 1]), p) for i, p in top)  # a spare id has none
            entries = [{"id": i, "text": b.decode(errors="replace"), "bytes": [*b], "logprob": p} for i, b, p in pieces]
            self.top_logprobs.append(entries)

    def new_bytes(self) -> bytes:
        return self.written.removeprefix(b" ") if self.strip_space else self.written

    def text(self) -> str:
        return self.new_bytes()[: self.stop_at].decode(errors="replace")

    def settled_text(self) -> str:
        """The start of the text that no later token can change."""
        if self.stop_at is None and self.request.stop and not self.guide:
            return whole_characters(self.new_bytes()[: self.stop_from])
        return whole_characters(self.new_bytes()[: self.stop_at])

    def settled_reasoning(self) -> str:
        return ""  # see reasoning.py

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.tokens, twin.logprobs = copy.copy(self.tokens), copy.copy(self.logprobs)
        twin.top_logprobs, twin.sampling_logprobs = list(self.top_logprobs), list(self.sampling_logprobs)
        return twin

    def result(self) -> Result:
        request, prompt, new = self.request, self.tokens[: self.n_prompt], self.tokens[self.n_prompt :]
        if self.raised:
            raise self.raised
        if self.error is not None:
            return Result(self.index, self.sample, None, "error", prompt, [], len(prompt), error=self.error)
        assert self.finish_reason is not None
        result = Result(self.index, self.sample, self.text(), self.finish_reason, prompt, new, len(prompt), len(new))
        result.cached_tokens = self.cached_tokens
        result.probability = 1.0 if len(request.choices or []) == 1 else None
        result.seed = request.seed if request.temperature else None
        result.logprobs = self.logprobs if request.logprobs is not None else None
        if request.logprobs is not None and request.num_beams == 1:  # a search draws from no one distribution
            result.sampling_logprobs = self.sampling_logprobs
        result.top_logprobs = self.top_logprobs if request.logprobs else None
        return result


@lru_cache(maxsize=64)
def tokens_that_write(tokenizer: Tokenizer, data: bytes) -> NDArray[np.bool_]:
    """The tokens that write a start of `data`, or all of it and perhaps more."""
    pieces = tokenizer.token_bytes
    return np.array([piece != b"" and (piece.startswith(data) or data.startswith(piece)) for piece in pieces])


# -------------------------------------------------------------------------------------------------------- stop strings


class Stops:
    def __init__(self, strings: Iterable[str]) -> None:
        self.all = {string.encode() for string in strings}
        self.in_order = sorted(self.all)
        self.lengths = sorted({len(stop) for stop in self.all})

    def find(self, data: bytes, start: int, n_new: int) -> int | None:
        """Where the earliest stop string begins, of those in data[start:] that end in its last `n_new` bytes."""
        found = []
        for end in range(max(len(data) - n_new, start) + 1, len(data) + 1):
            short_enough = self.lengths[: bisect_right(self.lengths, end - start)]
            found += [end - length for length in short_enough if data[end - length : end] in self.all]
        return min(found, default=None)

    def partial(self, data: bytes, start: int = 0) -> int:
        """The first place, from `start` on, where more text could complete a stop string; len(data) if none."""
        longest = self.lengths[-1] if self.lengths else 0
        for at in range(max(start, len(data) - longest + 1), len(data)):
            tail = data[at:]
            following = bisect_right(self.in_order, tail)  # strings that start with the tail sort right after it
            if following < len(self.in_order) and self.in_order[following].startswith(tail):
                return at
        return len(data)


@lru_cache(maxsize=16)  # a job's rows share theirs
def stops_for(*strings: str) -> Stops:
    return Stops(strings)


def whole_characters(data: bytes) -> str:
    """The text, less any half character at its end."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace").decode(data)
