"""The end of a step: every row's logits become tokens and log-probabilities, with one wait for the device."""

import torch
from torch import Tensor

from row import Row
from sample import upload
from sample.proposals import accept_all, propose
from task.rows import Cache, Task


def take_step(offers: list[tuple[Task, Row]], logits: Tensor, cache: Cache) -> None:
    """A line of logits (N, V) for each offer. A row with several unscored tokens comes once for each, in a run."""
    lines = [i for i, (task, row) in enumerate(offers) if not task.hold(row, logits, i)]
    rows = [offers[i][1] for i in lines]
    own = {task: table for task in dict.fromkeys(task for task, _ in offers) if (table := task.propose()) is not None}
    tables = [*own.values()]
    if rows:
        tables.append(propose(rows, logits if len(rows) == len(offers) else logits[upload(lines, logits)]))
    fetched = fetch(tables)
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
