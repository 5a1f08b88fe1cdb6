"""The end of a step: every row's logits become tokens and log-probabilities, with one wait for the device.

Of all log-probabilities, only the few that rows report leave it.

`propose` works out a table there, with a line for each row, and `accept` reads it once it has arrived:

    token | its sampling log-probability | the model's for it | the model's for the row's stand-in | id, value | ...

Until it has seen a token, a row does not know whether it will write that or its stand-in (the first token of a forced
ending), so both are looked up. The pairs of id and value are the likeliest tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nanobatch.decode.row import Row
from nanobatch.decode.sampling import adjust, choose, in_groups, upload
from nanobatch.decode.task import Cache, Task
from nanobatch.kernels.sums import log_softmax


def take_step(offers: list[tuple[Task, Row]], logits: Tensor, cache: Cache) -> None:
    """A line of logits (N, V) for each offer. A row with several unscored tokens comes once for each, in a run."""
    lines = [i for i, (task, row) in enumerate(offers) if not task.hold(row, logits, i)]
    rows = [offers[i][1] for i in lines]
    own = {task: table for task in dict.fromkeys(task for task, _ in offers) if (table := task.propose()) is not None}
    tables = [*own.values()]
    if rows:
        tables.append(propose(rows, logits if len(rows) == len(offers) else logits[upload(lines, logits)]))
    fetched = fetch(tables)  # a GPU works while Python runs ahead, until it is asked for a value. So ask once
    for task, arrived in zip(own, fetched, strict=False):
        task.advance(arrived, cache)
    if rows:
        accept_all(rows, fetched[-1])


def fetch(tables: list[Tensor]) -> list[list[list[float]]]:
    """The tables as lists, by one transfer."""
    if len(tables) <= 1:
        return [table.tolist() for table in tables]
    numbers = iter(torch.cat([table.flatten().float() for table in tables]).tolist())
    return [[[next(numbers) for _ in range(table.shape[1])] for _ in range(len(table))] for table in tables]


# ----------------------------------------------------------------------------------------------- rows that are sampled


def propose(rows: list[Row], logits: Tensor) -> Tensor:
    """The table for logits (R, V), which may be overwritten. It has only tokens if no row wants more."""
    if all(row.logprobs is None for row in rows):
        return sample(rows, logits.float())[:, None]
    # A token that is forced or given is in its row already. A row with several of them may come once for each.
    places: list[int] = []
    for i, row in enumerate(rows):
        places.append(places[-1] + 1 if i and row is rows[i - 1] else row.next_logits_at + 1)
    given = [row.tokens[at : at + 1] for row, at in zip(rows, places, strict=True)]
    tokens = upload([token[0] if token else 0 for token in given], logits)  # (R,)
    drawn = torch.zeros_like(tokens, dtype=torch.float32)  # (R,): a forced or greedy token is certain, and log 1 = 0
    if free := [i for i, token in enumerate(given) if not token]:
        lines = upload(free, logits)
        logprobs = drawn[lines]
        tokens[lines] = sample([rows[i] for i in free], logits.index_select(0, lines).float(), logprobs)
        drawn[lines] = logprobs
    table = logprob_table(rows, logits, tokens.clamp(min=0)[:, None])
    return torch.cat([tokens[:, None].float(), drawn[:, None], table], dim=1)


def sample(rows: list[Row], scores: Tensor, logprobs: Tensor | None = None) -> Tensor:
    """The token (R,) that follows all that each row has written. The scores (R, V) are changed in place."""
    for i, row in enumerate(rows):
        adjust(row, scores[i])
    return choose(rows, scores, logprobs)


def logprob_table(rows: Sequence[Row], logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row, the log-probabilities of its tokens (R, T) and its stand-in; then id and value of the likeliest."""
    wanted = [-1 if row.logprobs is None else min(row.request.logprobs or 0, logits.shape[1]) for row in rows]
    stand_ins = [(row.stand_in(most=1) or [0])[0] if k >= 0 else 0 for row, k in zip(rows, wanted, strict=True)]
    tokens = torch.cat([tokens, upload(stand_ins, logits)[:, None]], dim=1)
    table = torch.zeros(len(rows), tokens.shape[1] + 2 * max(wanted), dtype=torch.float32, device=logits.device)
    for k in set(wanted) - {-1}:  # each apart, since the order of ties in topk depends on k
        for group in in_groups([i for i in range(len(rows)) if wanted[i] == k], logits):
            lines = upload(group, logits)
            logprobs = log_softmax(logits.index_select(0, lines))
            top = logprobs.topk(k)
            pairs = torch.stack([top.indices.float(), top.values], dim=2).flatten(1)  # float32 holds ids up to 2 ** 24
            table[lines, : tokens.shape[1] + 2 * k] = torch.cat([logprobs.gather(1, tokens[lines]), pairs], dim=1)
    return table


def accept_all(rows: list[Row], table: list[list[float]]) -> None:
    for row, line in zip(rows, table, strict=True):
        if row.error is None:
            with row.failing_alone():
                accept(row, line)


def accept(row: Row, line: list[float]) -> None:
    """Append the line's token, and record the log-probability of what the row then has in that place."""
    token, place = int(line[0]), row.next_logits_at + 1
    if not row.unscored:
        row.append(token)
    if row.unscored and row.next_logits_at + 1 == place:  # not if the token has turned out to be the prompt's
        top = [*zip(map(int, line[4::2]), line[5::2], strict=True)][: row.request.logprobs]
        if row.tokens[place] == token:
            row.record(line[2], top, line[1])
        else:
            row.record(line[3], top)
