"""A table in, the same table out: the columns of the output.

id   text         result_text          finish_reason  mood
007  Works well   {"mood": "good"}     stop           good
`-- the input's   `-- the result's, renamed on a clash  `-- the fields of its json
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.results import Json
from nanobatch.request.template import plain_name

MAX_COLUMNS = 16_384  # as in Excel
MAX_FIELDS = 1000  # with more different keys than this, the objects are data rather than columns, and stay whole
# Columns that come after the fields of json, if some result has them.
EXTRAS = (
    "sample", "error", "reasoning", "probability", "choice_probs", "score", "logprobs", "top_logprobs",
    "prompt_tokens_cut", "input",
)  # fmt: skip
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


def result_keys(results: Iterable[Json]) -> list[Key]:
    """The columns that these results fill."""
    found: dict[Key, None] = {}
    whole = set()  # fields whose keys do not become columns
    for result in results:
        for name in ("json", *EXTRAS):
            value = result.get(name)
            if isinstance(value, dict) and name not in whole and name != "input":
                found |= dict.fromkeys((name, key) for key in value)
                if len(found) > MAX_FIELDS:
                    whole.add(name)
            elif value is not None and (name, value) != ("sample", 0):
                found[name,] = None
    keys = dict.fromkeys(key[:1] if key[0] in whole else key for key in found)
    return [("text",), ("finish_reason",), *sorted(keys, key=lambda key: ("json", *EXTRAS).index(key[0]))]


def value_at(result: Json, key: Key) -> Any:
    value = result.get(key[0])
    if len(key) == 1:
        return value
    return value.get(key[1]) if isinstance(value, dict) else None


def column_names(before: Iterable[str], keys: Iterable[Key]) -> dict[Key, str]:
    """A result's column gets a prefix, until its name is free."""
    names, taken = {}, set(map(plain_name, before))
    for key in keys:
        name = f"prob_{key[1]}" if key[0] == "choice_probs" and key[1:] else key[-1]
        while plain_name(name) in taken:
            name = ("json_" if key[0] == "json" and key[1:] else "result_") + name
        names[key] = name
        taken.add(plain_name(name))
    return names


@dataclass
class Columns:
    """Where the input's columns stand, and the results'. Any other is a reader's. New ones come last."""

    names: list[str] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)
    results: dict[Key, int] = field(default_factory=dict)
    are_known: bool = True  # or else the results' columns are told by their names, as earlier releases did

    @classmethod
    def of_output(cls, header: list[str], inputs: list[str], recorded: Json | None, has_samples: bool) -> "Columns":
        columns = cls(header, are_known=recorded is not None)
        columns.inputs = columns.find({name: name for name in [*(recorded["inputs"] if recorded else []), *inputs]})
        if recorded:
            columns.results = columns.find({tuple(key): name for name, key in recorded["results"].items()})
        else:
            columns.claim([("text",), ("finish_reason",), ("error",), ("input",), *[("sample",)] * has_samples])
        if ("finish_reason",) not in columns.results:
            raise ValueError("it has no column finish_reason")
        if clash := [name for name, at in columns.inputs.items() if at in columns.results.values()]:
            raise ValueError(f"the input's new column {clash[0]!r} has the name of a result's, and needs another")
        return columns

    def find(self, names: dict[Any, str]) -> dict[Any, int]:
        """Those that are there. A CSV file has an apostrophe before a name that a spreadsheet would run."""
        places = {name.lstrip("'"): at for at, name in reversed(list(enumerate(self.names)))}
        return {key: places[name.lstrip("'")] for key, name in names.items() if name.lstrip("'") in places}

    def claim(self, keys: list[Key]) -> None:
        """Take the columns that have the names which these would get."""
        names = column_names(self.inputs, keys)
        renamed = {key: f"result_{name}" for key, name in names.items() if key[0] != "json"}  # beside a field of json
        found = self.find(names) | self.find(renamed)
        self.results = {key: at for key, at in self.results.items() if at not in found.values()} | found

    def extend(self, inputs: list[str], keys: list[Key]) -> None:
        if not self.are_known:
            self.claim(keys)
        for name in inputs:
            if name not in self.inputs:
                self.inputs[name] = len(self.names)
                self.names.append(name)
        for key, name in column_names(self.names, [key for key in keys if key not in self.results]).items():
            self.results[key] = len(self.names)
            self.names.append(name)

    def of_readers(self) -> list[int]:
        return sorted(set(range(len(self.names))) - {*self.inputs.values(), *self.results.values()})

    def as_recorded(self) -> Json:
        return {"inputs": list(self.inputs), "results": {self.names[at]: key for key, at in self.results.items()}}


@dataclass
class Table:
    """What is to be written, in any of the formats."""

    columns: Columns
    rows: Callable[[], Iterator[tuple[int, int, list[Any]]]]  # index in the input, place in the old output, cells
    parquet: IO[bytes] | None  # an input whose columns pass through
    types: dict[str, Any]  # of the old output's columns, if it is Parquet
    workbook: Path | None  # the old output, if a reader has edited it
