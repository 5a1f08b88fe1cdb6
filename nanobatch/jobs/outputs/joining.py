"""A table in, the same table out: each result is joined to the row that it answers.

id   text         result_text          finish_reason  mood
007  Works well   {"mood": "good"}     stop           good
`-- the input's   `-- the result's, renamed on a clash  `-- the fields of its json
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.results import Json
from nanobatch.request.template import plain_name

MAX_COLUMNS = 16_384  # as in Excel
MAX_FIELDS = 1000  # with more different keys than this, the objects are data rather than columns, and stay whole
# Columns that come after the fields of json, if some result has them.
EXTRAS = ("sample", "error", "reasoning", "choice_probs", "score", "logprobs", "top_logprobs", "prompt_tokens_cut")
Key = tuple[str, ...]  # the way to a value in a result: ("text",) or ("json", "mood")


def input_cells(record: Record) -> dict[str, Any]:
    if record.error or not isinstance(record.data, str | dict):
        return {}
    return {"prompt": record.data} if isinstance(record.data, str) else record.stored or record.data


def input_columns(prompts: Prompts) -> list[str]:
    """In order of appearance, as rows of JSON need not all have the same keys."""
    columns: dict[str, Any] = {}
    for _, record in prompts.records():
        columns |= input_cells(record)
        if len(columns) > MAX_COLUMNS:
            raise ValueError(f"the rows have more than {MAX_COLUMNS:,} columns between them; write JSON Lines instead")
    return list(columns)


def column_names(inputs: list[str], keys: Iterable[Key]) -> list[str]:
    """The input's columns keep their names. An added one gets a prefix, until its name is free."""
    names, taken = list(inputs), set(map(plain_name, inputs))
    for key in keys:
        name = f"prob_{key[1]}" if key[0] == "choice_probs" else key[-1]
        while plain_name(name) in taken:
            name = ("json_" if key[0] == "json" and key[1:] else "result_") + name
        names.append(name)
        taken.add(plain_name(name))
    return names


@dataclass
class Table:
    prompts: Prompts
    inputs: list[str]
    merged: Path  # the results as JSON Lines, in order
    has_row: Callable[[int], bool] = lambda index: True  # whether they include this index
    numbers_samples: bool = False  # even if each prompt has only one

    def __post_init__(self) -> None:
        """Find out which columns the results fill."""
        found: dict[Key, None] = {}
        whole = set()  # fields whose keys do not become columns
        for record, results in self.pairs():
            if not input_cells(record):
                found["input",] = None  # a row that could not be read is not lost
            for result in results:
                for field in ("json", *EXTRAS):
                    value = result.get(field)
                    if isinstance(value, dict) and field not in whole:
                        found |= dict.fromkeys((field, key) for key in value)
                        if len(found) > MAX_FIELDS:
                            whole.add(field)
                    elif value is not None and ((field, value) != ("sample", 0) or self.numbers_samples):
                        found[field,] = None
        keys = dict.fromkeys(key[:1] if key[0] in whole else key for key in found)
        order = ("json", *EXTRAS, "input")
        self.keys = [("text",), ("finish_reason",), *sorted(keys, key=lambda key: order.index(key[0]))]
        self.names = column_names(self.inputs, self.keys)

    def pairs(self) -> Iterator[tuple[Record, list[Json]]]:
        with self.merged.open("rb") as file:
            by_index = groupby(map(json.loads, file), key=lambda result: result["index"])
            for (_, record), (_, results) in zip(self.prompts.records(self.has_row), by_index, strict=True):
                yield record, list(results)

    def groups(self) -> Iterator[list[list[Any]]]:
        """For each row of the input, the rows that it becomes: one for each sample, with a value for each name."""
        for record, results in self.pairs():
            cells = input_cells(record)
            own = [cells.get(name) for name in self.inputs]
            yield [own + result_cells(result, record, self.keys) for result in results]


def result_cells(result: Json, record: Record, keys: list[Key]) -> list[Any]:
    if input_cells(record):  # then the row is in its own columns already
        result = result | {"input": None}
    return [value_at(result, key) for key in keys]


def value_at(result: Json, key: Key) -> Any:
    value = result.get(key[0])
    if len(key) == 1:
        return value
    return value.get(key[1]) if isinstance(value, dict) else None
