"""Beam search and beam sampling, with transformers' scores and stopping rule.

A beam is an ordinary row, so beams of many prompts share batches with everything else, and a beam's
children share its KV cache. The beams of one prompt move in step: all get their logits, then the best go on.

Under a constraint, many spellings in tokens lead to one text, and would soon fill every beam. So a beam ends where a
likelier one has written the same bytes, and a search that falls short of n texts goes back to the beams that it left.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from nanobatch.decode.row import COLDEST, NO_TOKEN, Row
from nanobatch.decode.sampling import adjust, filtered_probs, upload
from nanobatch.decode.step import accept, logprob_table
from nanobatch.decode.task import Cache, Task
from nanobatch.kernels.sums import log_softmax
from nanobatch.request.result import Result

WIDER = 4  # under a constraint: times as many candidates; and for each beam, spares and returns to them


@dataclass
class Beam:
    row: Row
    total: float = 0.0  # the sum of its log-probabilities
    parent: Row | None = None

    @property
    def length(self) -> int:
        return len(self.row.logprobs or [])

    @property
    def text(self) -> tuple[str, str]:
        return self.row.settled_reasoning(), self.row.text()


@dataclass(eq=False)
class BeamSearch(Task):
    """`rows` are the live beams' rows. There is one at first."""

    live: list[Beam] = field(default_factory=list)
    finished: list[Beam] = field(default_factory=list)  # different texts, the best first
    spare: list[Beam] = field(default_factory=list)  # the best of those pruned
    returns: int = 0  # how often the search has backtracked to them
    best_total: dict[tuple[str, bytes], float] = field(default_factory=dict)  # for what beams have written
    logits: dict[Row, Tensor] = field(default_factory=dict)  # of the beams that have run in this round

    @property
    def done(self) -> bool:
        return all(row.done for row in self.rows) or any(row.error is not None for row in self.rows)

    @property
    def streamed(self) -> None:
        return None

    def work(self) -> Iterator[tuple[Row, int]]:
        # Forced text is scored a token at a time too, or beams of unlike length would compete.
        return ((row, row.next_logits_at + 1) for row in self.rows if not row.done and row not in self.logits)

    def hold(self, row: Row, logits: Tensor, line: int) -> bool:
        self.logits[row] = logits[line].clone()  # it may have to wait several steps for the other beams
        return True

    def retry(self) -> None:
        if len(self.logits) == len(self.rows):  # the round was cut short, so all beams run again
            self.logits.clear()

    def propose(self) -> Tensor | None:
        """The best or the drawn ways to go on, enough that some are live if others end.

        A line for each: its total, its beam, and then a line as in step.py.
        """
        if len(self.logits) < len(self.rows):
            return None
        request, first = self.request, self.rows[0]
        per_beam = max(2, 1 + len(first.tokenizer.eos_ids))
        logits = torch.stack([self.logits[row] for row in self.rows])  # (beams, V)
        logprobs = log_softmax(logits)
        scores, V = logprobs.clone(), logits.shape[1]
        for row, row_scores in zip(self.rows, scores, strict=True):
            if row.unscored:  # its next token is forced
                token = row.tokens[-row.unscored]
                row_scores.masked_fill_(torch.arange(V, device=scores.device) != token, -math.inf)
            else:
                adjust(row, row_scores)
        scores.nan_to_num_(nan=-math.inf, neginf=-math.inf)

        noise: Tensor | float = 0.0
        if request.temperature >= COLDEST:
            kept = filtered_probs(scores, [request] * len(scores)) > 0
            kept.scatter_(1, scores.topk(per_beam).indices, True)
            scores = (scores / request.temperature).masked_fill(~kept, -math.inf)
            # The top k of log-weights plus Gumbel noise are k draws without replacement.
            stream = np.random.default_rng(first.random_key(self.live[0].length))
            noise = upload(stream.gumbel(size=scores.numel()), scores)
        totals = (scores + upload([beam.total for beam in self.live], scores)[:, None]).flatten()
        count = per_beam * request.num_beams * (WIDER if request.constraint else 1)
        best = (totals + noise).topk(min(count, len(totals))).indices
        beams, tokens = best // V, best % V
        chosen = logprobs.flatten()[best]
        columns = torch.stack([totals[best], beams.float(), tokens.float(), torch.zeros_like(chosen), chosen], dim=1)
        no_tokens = tokens.new_empty(len(self.rows), 0)
        return torch.cat([columns, logprob_table(self.rows, logits, no_tokens)[beams]], dim=1)

    def advance(self, table: list[list[float]], cache: Cache) -> None:
        if not self.done:  # or a beam has failed
            with self.rows[0].failing_alone():
                self.go_on(self.select(self.children(table)), cache)
        self.logits.clear()

    def children(self, lines: list[list[float]]) -> Iterator[Beam]:
        lines, first = [line for line in lines if line[0] > -math.inf], self.live[0].row
        # The search begins where the prompt ends. Run one beam until token healing is done.
        past = [line for line in lines if not first.n_rewritten([int(line[2])])]
        lines = [[0.0, *lines[0][1:]]] if past[:1] != lines[:1] else past
        closed: set[Row] = set()
        for total, number, *line in lines:
            parent = self.live[int(number)]
            child = Beam(parent.row.fork(), total, parent.row)
            accept(child.row, line)
            if has_closed(parent.row, child.row, int(line[0])):
                # Candidates over the limit get the same forced ending; score it once.
                if parent.row in closed:
                    continue
                closed.add(parent.row)
                child.total = parent.total + sum((child.row.logprobs or [])[parent.length :])
            if child.row.guide and not (child.row.unscored or child.row.done or not child.row.written):
                written = child.row.settled_reasoning(), child.row.written
                if self.best_total.get(written, -math.inf) >= child.total:
                    continue
                self.best_total[written] = child.total
            yield child

    def select(self, children: Iterator[Beam]) -> list[Beam]:
        """Sort the children into finished, spare and live beams, and return the last."""
        request, width = self.request, self.request.num_beams
        live: list[Beam] = []
        ended: list[Beam] = []
        for place, child in enumerate(children):
            (live if not child.row.done else ended if place < width else self.spare).append(child)
        live.sort(key=lambda beam: -beam.total)
        live, self.spare = live[:width], self.spare + live[width:]
        self.finish(ended)
        # Give up once even the best live beam, if it ended now, would not beat the worst finished one.
        if live and len(self.finished) == width and max(map(self.score, live)) <= self.score(self.finished[-1]):
            live = []

        texts = {beam.text for beam in self.finished}
        self.spare = [beam for beam in self.spare if not (beam.row.finish_reason and beam.text in texts)]
        self.spare = sorted(self.spare, key=lambda beam: -beam.total)[: WIDER * width]
        while not live and self.spare and len(self.finished) < request.n and self.returns < WIDER * width:
            back, self.spare, self.returns = self.spare[:width], self.spare[width:], self.returns + 1
            self.finish([beam for beam in back if beam.row.done])
            # Their parents' KV pages are freed, so they prefill again.
            live = [replace(b, row=replace(b.row, n_cached=0), parent=None) for b in back if not b.row.done]
        if not live and not self.finished:
            raise ValueError(NO_TOKEN)
        return live

    def finish(self, ended: list[Beam]) -> None:
        best_of_text: dict[tuple[str, str], Beam] = {}
        for beam in sorted(self.finished + ended, key=self.score, reverse=True) if ended else self.finished:
            best_of_text.setdefault(beam.text, beam)
        self.finished = [*best_of_text.values()][: self.request.num_beams]

    def score(self, beam: Beam) -> float:
        return float(beam.total / (beam.length or 1) ** self.request.length_penalty)

    def go_on(self, live: list[Beam], cache: Cache) -> None:
        for beam in live:
            if beam.parent:
                cache.fork(beam.parent, beam.row)
        for row in self.rows:
            cache.release(row)
        self.live, self.rows = live, [beam.row for beam in live]

    def outcomes(self) -> Iterator[Result]:
        errors = [row.result().error for row in self.rows if row.error is not None]
        beams = [] if errors else self.finished or self.live  # the latter had no room to write anything
        error = errors[0] if errors else f"n is {self.request.n}, but the search found only {len(beams)}"
        for sample in range(self.request.n):
            if sample < len(beams):
                yield replace(beams[sample].row.result(), sample=sample, score=self.score(beams[sample]))
            else:
                yield Result(self.request.index, sample, None, "error", error=error)


def has_closed(parent: Row, child: Row, token: int) -> bool:
    """Whether the child has just written its parent's stand-in: a constraint's closing, or the end of reasoning."""
    if parent.unscored:
        return False
    new = child.tokens[len(parent.tokens) :]
    return new[:1] != [token] or (child.finish_reason == "length" and new == parent.stand_in())
