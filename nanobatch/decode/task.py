"""A Task is one prompt with its rows. The plain kind has a row for each sample."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, Self, cast

from torch import Tensor

from nanobatch.decode.chats import has_reasoned
from nanobatch.decode.constraints import guide_for, with_value
from nanobatch.decode.healing import MAY_SPACE, unhealed
from nanobatch.decode.prompts import Prompt
from nanobatch.decode.reasoning import ReasoningRow
from nanobatch.decode.row import Row
from nanobatch.decode.tool_calls import CallingRow, ReasoningCallingRow, Toolbox
from nanobatch.model import Config
from nanobatch.request.options import Request
from nanobatch.request.result import Result
from nanobatch.request.token_text import showing
from nanobatch.tokenizer import Tokenizer


class Cache(Protocol):
    """What a task that replaces its own rows may ask of the loop's KV cache."""

    def fork(self, parent: Row, child: Row) -> None:
        """Let a new row start from all that is cached of its parent."""

    def release(self, row: Row) -> None:
        """The row will not run again."""


@dataclass(eq=False)
class Task:
    """The engine's scheduler knows a task by `rows`, `done`, `streamed`, `work` and `retry`, whatever its kind.

    The rest of a step goes through step.py, which calls `hold`, `propose` and `advance`.
    """

    request: Request
    rows: list[Row]
    tokens_cut: int = 0  # out of the prompt's middle

    @cached_property
    def pending(self) -> deque[Row]:
        """The rows that were not done when last looked at, so that no step looks at all n."""
        return deque(self.rows)

    @property
    def done(self) -> bool:
        return next(self.work(), None) is None

    @property
    def streamed(self) -> Row | None:
        """The row whose text is certain as it grows, if there is one."""
        return self.rows[0]

    def work(self) -> Iterator[tuple[Row, int]]:
        """The rows that need the model, each with how many of its tokens to feed."""
        at = 0
        while at < len(self.pending):
            if (row := self.pending[at]).done:
                del self.pending[at]
                continue
            # A row that has ended is only being scored, and nobody needs the logits of its last token.
            yield row, len(row.tokens) - (row.finish_reason is not None)
            at += 1

    def hold(self, row: Row, logits: Tensor, line: int) -> bool:
        """Offered a row's newest logits, logits[line]. False leaves the row to be sampled together with all others."""
        return False

    def propose(self) -> Tensor | None:
        """A table that the task has made of the logits that it holds, still on their device."""
        return None

    def advance(self, table: list[list[float]], cache: Cache) -> None:
        """Take that table, once it has been copied to the CPU."""

    def retry(self) -> None:
        """A step was given up halfway, for lack of memory, and will be taken again."""

    def results(self) -> list[Result]:
        results = []
        prompts: dict[tuple[int, ...], list[int]] = {}  # samples share one list, or a few if healing ends them apart
        for result in self.outcomes():
            if (known := prompts.setdefault(tuple(result.prompt_ids[-8:]), result.prompt_ids)) == result.prompt_ids:
                result.prompt_ids = known
            result = with_value(result, self.request.json_schema)
            result.prompt_tokens_cut = self.tokens_cut or None
            results.append(result)
        return results

    def outcomes(self) -> Iterator[Result]:
        return (row.result() for row in self.rows)


def writing_row(prompt: Prompt, tokenizer: Tokenizer, config: Config, toolbox: Toolbox | None = None) -> Row:
    request, ids, boundary = prompt.request, prompt.ids, prompt.boundary
    if len(ids) >= config.context_length:
        raise ValueError(
            f"the prompt has {len(ids)} tokens, which leaves no room in the model's context of "
            f"{config.context_length}; shorten it or set max_prompt_tokens"
        )
    end = config.context_length - len(unhealed(boundary))  # token healing may take a token for each byte
    limit = min(len(ids) + request.max_new_tokens, end)
    reasons = request.reasoning_end and not has_reasoned(ids, request, tokenizer)
    writer = toolbox.tokenizer if toolbox else tokenizer
    given = request, writer if request.skip_special_tokens else showing(tokenizer), ids, len(ids), limit
    if toolbox:
        row: Row = (ReasoningCallingRow if reasons else CallingRow)(*given, toolbox=toolbox)
    else:
        row = (ReasoningRow if reasons else Row)(*given)
    row.strip_space, row.unhealed = boundary == " ", unhealed(boundary)
    row.logprobs = [] if request.logprobs is not None or request.num_beams > 1 else None
    if isinstance(row, ReasoningRow):
        is_word = row.marker[-1].strip(">").strip() and not request.reasoning_start  # as "Answer:" is
        follows_word = request.token_healing and is_word
        answer = guide_for(request, tokenizer, MAY_SPACE if follows_word else "") if request.constraint else None
        row.begin(*answer or (None, False))
    elif request.constraint:
        row.guide, row.strip_space = guide_for(request, tokenizer, boundary)
        row.state = row.guide.start
        if not row.fits(closing := row.guide.closing(row.state)):
            needed = len(closing) - row.n_rewritten(closing)
            raise ValueError(f"a valid text takes {needed} tokens, with room for only {row.room}; raise max_new_tokens")
        row.write_forced(row.guide)
    elif row.room == 0:
        row.finish_reason = "length"
    return row


# -------------------------------------------------------------------------------------------- one prompt for many rows


class SharedPrompt(Sequence[int]):
    """Does what a Row asks of its list of tokens, but a copy copies only those after the prompt."""

    def __init__(self, prompt: list[int], own: list[int]) -> None:
        self.prompt, self.own = prompt, own

    def __len__(self) -> int:
        return len(self.prompt) + len(self.own)

    def __iter__(self) -> Iterator[int]:
        return chain(self.prompt, self.own)

    def __getitem__(self, at: Any) -> Any:
        n = len(self.prompt)
        if not isinstance(at, slice):
            at = range(n + len(self.own))[at]
            return self.prompt[at] if at < n else self.own[at - n]
        start, stop, step = at.indices(n + len(self.own))
        if step != 1:
            return [*self][at]
        return self.prompt[start:stop] + self.own[max(start - n, 0) : max(stop - n, 0)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | SharedPrompt) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr([*self])

    def __add__(self, tokens: Iterable[int]) -> list[int]:
        return [*self, *tokens]

    def __iadd__(self, tokens: Iterable[int]) -> Self:
        self.own += tokens
        return self

    def __copy__(self) -> "SharedPrompt":
        return SharedPrompt(self.prompt, list(self.own))

    def append(self, token: int) -> None:
        self.own.append(token)


def sharing(prompt: list[int], own: Iterable[int] = ()) -> list[int]:
    return cast(list[int], SharedPrompt(prompt, list(own)))
