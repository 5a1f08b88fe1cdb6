"""A greedy row with choices gets the likeliest whole choice, by best-first search.

Token by token, "ant" would beat "bed" whenever "a" beats "b", however unlikely "nt" is after it. So the tokenizer's
spellings of the choices form a trie, and the likeliest prefixes that are still open are run as rows of their own. A
prefix only loses probability as it grows, so most are never run. Choices are weighed as `rank` in scoring.py does.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice, takewhile

import numpy as np
import torch
from torch import Tensor

from nanobatch.decode.row import NO_TOKEN, Row
from nanobatch.decode.sampling import HUGE, UNNATURAL, steer, upload
from nanobatch.decode.task import Cache, Task
from nanobatch.kernels.sums import log_softmax
from nanobatch.request.result import Result
from nanobatch.request.token_text import encode_continuation
from nanobatch.schema.stacks import DONE
from nanobatch.tokenizer import Tokenizer

WIDTH = 16  # prefixes that run at once
TOLERANCE = 0.001  # once the best choice is certain, the search goes on until its probability is this exact,
PATIENCE = 64  # or until this many prefixes have run
MAX_PREFIXES = 2048  # a model that favours none of thousands of long choices would have them all run

Spelling = tuple[list[int], str]  # the tokens of a choice, and that choice


@dataclass(order=True)
class Prefix:
    """The first `size` tokens of some spellings."""

    cost: float  # minus its log-probability
    spellings: list[Spelling]  # sorted
    size: int = 0
    shorter: str | None = None  # the longest choice that it has passed, such as "not" on the way to "not sure"

    def branches(self) -> dict[int, list[Spelling]]:
        by_token = defaultdict(list)
        for spelling in self.spellings:
            by_token[spelling[0][self.size]].append(spelling)
        return by_token


@dataclass(eq=False)
class ChoiceSearch(Task):
    """`rows` are the prompt's own row, which waits until the answer is known, and then those that run prefixes."""

    context_length: int = field(kw_only=True)
    running: dict[Row, Prefix] = field(default_factory=dict)
    logits: dict[Row, Tensor] = field(default_factory=dict)  # of this step
    open: list[Prefix] = field(default_factory=list)  # a heap, the likeliest first
    whole: list[Prefix] = field(default_factory=list)  # each is all of its first spelling
    n_run: int = 0
    probability: float | None = None

    def __post_init__(self) -> None:
        self.root()  # thousands of choices take a second to spell, which is better spent here than in a step

    @property
    def done(self) -> bool:
        return any(row.error is not None for row in self.rows) or self.rows[0].done

    @property
    def streamed(self) -> None:
        return None

    def work(self) -> Iterator[tuple[Row, int]]:
        rows = [] if self.done else self.rows[1:] or self.rows
        return ((row, len(row.tokens) - bool(row.unscored)) for row in rows)

    def root(self) -> Prefix | None:
        """The empty prefix, if the answer begins here. Otherwise the row is sampled, as it is while it reasons."""
        row, choices = self.rows[0], tuple(self.request.choices or ())
        if row.guide is None or row.written:
            return None
        spaces = (" ", "") if row.strip_space else (row.unhealed.decode(errors="ignore"),)
        if row.strip_space and not row.guide.automaton.accepts(min(choices, key=len).encode()):
            spaces = (" ",)  # token healing took it off the prompt
        spellings, longest = spell(row.tokenizer, choices, spaces)
        return Prefix(0.0, spellings) if spellings and len(row.tokens) + longest <= self.context_length else None

    def hold(self, row: Row, logits: Tensor, line: int) -> bool:
        if row.unscored:
            return False
        if row not in self.running and (root := self.root()):
            self.running[row] = root
        if row in self.running:
            self.logits[row] = logits[line]
        return row in self.running

    def retry(self) -> None:
        self.logits.clear()

    def candidates(self, row: Row) -> list[int]:
        """The tokens that may follow. At the start, those include a blank line or the opening of reasoning."""
        allowed = row.allowed() if row is self.rows[0] else None
        return [*self.running[row].branches()] if allowed is None else np.flatnonzero(allowed).tolist()

    def propose(self) -> Tensor | None:
        """A column with the log-probability of each row's candidates."""
        columns = []
        for row, logits in self.logits.items():
            scores, tokens = logits.to(torch.float32, copy=True), self.candidates(row)
            # A bias for a token that cannot follow would make every token cost more, and so favour short choices.
            biased = {*tokens, *(row.tokenizer.eos_ids if self.running[row].shorter else ())}
            steer(row, scores, {token: b for token, b in (self.request.logit_bias or {}).items() if token in biased})
            logprobs = log_softmax(scores.nan_to_num_(-math.inf, HUGE, -math.inf)).nan_to_num_(-math.inf, 0, -math.inf)
            columns.append(logprobs[upload(tokens, scores)])
        return torch.cat(columns)[:, None] if columns else None

    def advance(self, table: list[list[float]], cache: Cache) -> None:
        ran, self.logits, column = [*self.logits], {}, (logprob for [logprob] in table)
        with self.rows[0].failing_alone():
            for row in [] if self.done else ran:
                tokens = self.candidates(row)
                self.expand(row, dict(zip(tokens, islice(column, len(tokens)), strict=True)), cache)

    def expand(self, row: Row, logprobs: dict[int, float], cache: Cache) -> None:
        prefix = self.running.pop(row)
        branches, cost = prefix.branches(), prefix.cost
        if row is not self.rows[0]:
            cost -= math.fsum(row.logprobs or [])
            self.rows = [other for other in self.rows if other is not row]
            cache.release(row)
        elif row.guide:
            # Something may come before the answer, or a logits processor may insist on a spelling of its own.
            in_answer = row.guide.mask(row.state)
            best = max(logprobs, key=lambda t: logprobs[t] - UNNATURAL * (t not in branches and bool(in_answer[t])))
            if best not in branches and logprobs[best] > -math.inf:
                return self.resume(cache).append(best)
        for token, spellings in branches.items():
            if logprobs.get(token, -math.inf) > -math.inf:
                self.add(Prefix(cost - logprobs[token], spellings, prefix.size + 1, prefix.shorter))
        if not self.running:  # all run in step, so that the batch around them changes nothing
            self.go_on(cache)

    def add(self, prefix: Prefix) -> None:
        (tokens, choice), longer = prefix.spellings[0], prefix.spellings[1:]
        if len(tokens) == prefix.size:
            is_early = self.request.ignore_eos or self.rows[0].n_new + prefix.size < self.request.min_new_tokens
            if not (longer and is_early):
                self.whole.append(prefix)
                prefix = replace(prefix, shorter=choice)
            prefix = replace(prefix, spellings=longer)
        if prefix.spellings:
            heapq.heappush(self.open, prefix)

    def go_on(self, cache: Cache) -> None:
        """Write the answer if it is known. If not, run the likeliest open prefixes."""
        if verdict := self.verdict():
            (tokens, choice), probability = verdict
            row = self.resume(cache)
            for token in takewhile(lambda _: row.finish_reason is None, tokens):
                row.append(token)
            if row.finish_reason is None:
                row.state = DONE  # though a longer choice could go on
                row.end_constraint()
            if self.n_run > MAX_PREFIXES:
                self.request = self.request.noting("too many choices are near equals, so a likelier one may be missed")
            elif row.text() == choice:  # not if it was closed early
                self.probability = probability
            return
        if not self.open:
            raise ValueError(NO_TOKEN)
        if self.n_run >= MAX_PREFIXES:  # finish as a beam search, from the prefixes that cost least for each token
            self.open = sorted(heapq.nsmallest(WIDTH, self.open, key=lambda prefix: prefix.cost / prefix.size))
        worst = self.open[0].cost - math.log(TOLERANCE)
        while self.open and self.open[0].cost <= worst and len(self.running) < WIDTH:
            self.run(heapq.heappop(self.open), cache)

    def run(self, prefix: Prefix, cache: Cache) -> None:
        """Start a row for the prefix. Tokens that all its spellings have next are given, and scored in one step."""
        first, last = prefix.spellings[0][0], prefix.spellings[-1][0]
        size = next(i for i in range(prefix.size, len(first)) if first[i] != last[i] or i == len(first) - 1)
        row = self.rows[0].fork()
        row.write(first[: prefix.size])
        row.logprobs = [0.0] * row.n_new
        if is_steered(row) or row.unhealed:  # given tokens skip those options, and a prompt's are not scored
            size = prefix.size
        row.write(first[prefix.size : size])
        cache.fork(self.rows[0], row)
        self.rows, self.n_run = [*self.rows, row], self.n_run + 1
        self.running[row] = replace(prefix, size=size)

    def verdict(self) -> tuple[Spelling, float] | None:
        """The likeliest choice and a lower bound on its probability, once no open prefix can change which it is."""
        least = min((prefix.cost for prefix in self.whole), default=math.inf)
        if not self.whole or (self.open and self.open[0].cost < least):
            return None
        weights: dict[str | None, float] = defaultdict(float)
        for prefix in self.whole:  # "not sure" takes its weight from "not", and a choice that has none before it...
            weights[prefix.spellings[0][1]] += math.exp(least - prefix.cost)
            weights[prefix.shorter] -= math.exp(least - prefix.cost)
        total = -weights.pop(None)  # ...adds to the total
        best = max(weights, key=weights.__getitem__)
        left = [(math.exp(least - prefix.cost), prefix.shorter) for prefix in self.open]
        certain = weights.pop(best) - math.fsum(weight for weight, shorter in left if shorter == best)
        rival = max([0, *weights.values()]) + (2 * left[0][0] if left else 0)  # a choice has two spellings at most
        is_exact = math.fsum(weight for weight, _ in left) <= TOLERANCE * total
        if certain < rival or not (is_exact or self.n_run >= PATIENCE):
            return None
        total += math.fsum(weight for weight, shorter in left if shorter is None)
        likeliest = min(prefix for prefix in self.whole if prefix.spellings[0][1] == best)
        return likeliest.spellings[0], round(certain / total, 6)  # math.exp's last bit differs between CPUs

    def resume(self, cache: Cache) -> Row:
        """The prompt's row, to write on. If it reports log-probabilities, it needs its last logits again."""
        if (row := self.rows[0]).logprobs is not None:
            cache.release(row)
            self.rows = [row.fork()]
        return self.rows[0]

    def outcomes(self) -> Iterator[Result]:
        result = next((row for row in self.rows if row.error is not None), self.rows[0]).result()
        probability = self.probability if result.error is None else None
        return (replace(result, sample=sample, probability=probability) for sample in range(self.request.n))


def is_steered(row: Row) -> bool:
    request = row.request
    is_penalised = request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty
    return bool(is_penalised or request.logit_bias or request.logits_processor)


@lru_cache(maxsize=16)  # a job's rows share theirs
def spell(tokenizer: Tokenizer, choices: tuple[str, ...], spaces: tuple[str, ...]) -> tuple[list[Spelling], int]:
    """Each choice after each of the spaces, sorted; and the most tokens that one takes."""
    spellings = []
    for choice in dict.fromkeys(choices):
        with suppress(ValueError):  # the vocabulary lacks one of its bytes
            spellings += [(encode_continuation(tokenizer, space + choice), choice) for space in spaces]
    return sorted(spellings), max((len(tokens) for tokens, _ in spellings), default=0)
