"""From a file's records to Requests.

A job reads its prompts twice. The first pass, before the model loads, counts them, finds what is wrong with
the file as a whole and keeps eight bytes of hash for each. The second makes Requests as they are asked for.
"""

import warnings
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from typing import Any

from nanobatch.jobs.inputs.files import Record, faults_of
from nanobatch.jobs.inputs.formats import Reading, Source, open_source
from nanobatch.jobs.inputs.openai_batch import BatchSurvey, is_batch_line
from nanobatch.jobs.inputs.sharegpt import as_messages
from nanobatch.jobs.inputs.tables import cell_text, typed_cell, typed_row
from nanobatch.jobs.results import Json, row_hash
from nanobatch.request.options import PROMPT_KEYS, Request
from nanobatch.request.reading import HOTTEST, make_request, near_miss
from nanobatch.request.spellings import OPTION_KEYS, prompt_kind
from nanobatch.request.template import empty_holes, fill, holes_in

MAX_KEYS = 1000  # different keys that are looked at for misspelt options
RULES = 2  # today's. A job keeps the rules that it began with: 0 under release 0.1, and 1 under the next.
ADDED_IN_RULES_1 = (  # options
    "chat_template_kwargs", "frequency_penalty", "grammar", "guided_choice", "guided_grammar", "guided_json",
    "guided_regex", "hooks", "ignore_eos", "logit_bias", "max_completion_tokens", "max_reasoning_tokens",
    "min_new_tokens", "min_tokens", "presence_penalty", "reasoning_end", "response_format", "skip_special_tokens",
    "stop_token_ids", "structured_outputs", "tools", "top_logprobs",
)  # fmt: skip


@dataclass
class Prompts:
    source: Source
    reading: Reading
    rules: int = RULES
    # What the first pass finds:
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    keys: set[str] = field(default_factory=set)  # that rows have; a row of text counts as "prompt"
    batch: BatchSurvey | None = None  # if this is one of OpenAI's batch files

    @property
    def template(self) -> str | None:
        return self.reading.template

    def read(self) -> Iterator[Record]:
        with faults_of(self.source.name, self.reading.encoding):
            yield from islice(self.source.read(), self.reading.limit)

    def prompt_of(self, record: Record) -> dict[str, Any]:
        """The record's prompt and options. ValueError if it has no prompt."""
        if record.error:
            raise ValueError(record.error)
        if self.template is not None:
            return {"prompt": fill(self.template, record.data)[0]}
        if isinstance(record.data, str):
            return {"prompt": record.data}
        if kind := prompt_kind(record.data):  # a list of ids or of messages
            return {kind: record.data}
        if not isinstance(record.data, dict):
            raise ValueError(f"a row must be text or a JSON object, not {record.data!r:.80}")
        row = {"prompt": record.data["1"]} if self.reading.no_header and len(record.data) == 1 else record.data
        row = typed_row(row) if self.source.is_table else row
        if self.rules < RULES:
            row = {key: value for key, value in row.items() if not was_data(key, value, self.rules)}
        if any(row.get(key) is not None for key in PROMPT_KEYS):
            return row
        if row.get("conversations") is not None:
            return row | {"messages": as_messages(row["conversations"])}
        if row.get("prompt_token_ids") is not None:
            return row
        names = f"{', '.join(record.data):.300}" or "none"
        where = f"the {'columns' if self.source.is_table else 'keys'} are {names}"
        raise ValueError(f"`prompt` is missing or empty ({where}); supply it, or make it with --template")

    def survey(self) -> None:
        """The first pass. What is wrong with a row is reported now, before the long run."""
        first = next((record.data for record in self.read() if not record.error), None)
        if self.template is None and not self.source.is_table and is_batch_line(first):
            self.batch = BatchSurvey()
        faults, doubts, empties = Tally(), Tally(), Tally()
        for record in self.read():
            self.hashes.append(row_hash(record.data))
            if record.doubt:
                doubts.add(record, record.doubt)
            if self.source.is_table and not record.error and self.rules == RULES:
                self.check_columns(record)
            try:
                self.look_at(record)
                holes = empty_holes(self.template, record.data) if self.template else []
                if 0 < len(holes) < len(set(holes_in(self.template or ""))):  # with all empty, the row fails
                    empties.add(record, f"{{{holes[0]}}} is empty")
            except ValueError as error:
                faults.add(record, str(error))
        rows = len(self.hashes)
        if doubts.count:
            warnings.warn(f"{doubts.count} of {rows} rows may be misread; first at {doubts.first}", stacklevel=1)
        with faults_of(self.source.name):
            if not rows:
                raise ValueError("there are no prompts in it; check that it was saved in full")
            if faults.count == rows:
                cure = "; the first line must name the columns: remove a title above it, or add --no-header"
                needs_header = self.source.is_table and not self.source.parquet and not self.reading.no_header
                raise ValueError(f"no row gives a prompt; {faults.first}{cure * needs_header}")
            if self.batch:
                self.batch.check()
        if faults.count:
            warnings.warn(f"{faults.count} of {rows} rows give no prompt; first at {faults.first}", stacklevel=1)
        if empties.count:
            what = "leave a part of the template empty, and are answered all the same"
            warnings.warn(f"{empties.count} of {rows} rows {what}; first at {empties.first}", stacklevel=1)
        for key in sorted(self.keys):
            if meant := near_miss(key):
                warnings.warn(f"{key!r} is not an option, so it is kept as data; did you mean {meant!r}?", stacklevel=1)

    def check_columns(self, record: Record) -> None:
        """Stop the job where it is not clear what a table's column means."""
        row, where = record.data, f"{self.source.name}, {record.place}"
        if self.template is not None:
            for hole in holes_in(self.template) if self.reading.no_header else ():
                if hole.isdecimal() and hole not in row:
                    raise ValueError(f"{where}: the template has {{{hole}}}, but the columns are 1 to {len(row)}")
            return
        cure = "to keep the column as data, rename it or give --template '{prompt}'"
        for column, cell in row.items():
            name = column.lower()
            if name != column and name in OPTION_KEYS and name.isalpha() and cell_text(cell):  # unlike Max Tokens
                raise ValueError(f"{where}: {column!r} may be data or an option; to set that, write {name!r}; {cure}")
        degrees = typed_cell("temperature", cell_text(row.get("temperature")))
        if isinstance(degrees, float) and degrees > HOTTEST:  # then the column's lower values are data too
            raise ValueError(f"{where}: a row's temperature is at most {HOTTEST}, so {degrees:g} must be data; {cure}")

    def look_at(self, record: Record) -> None:
        if self.batch:
            self.batch.look_at(record)
            return
        row = self.prompt_of(record)
        self.keys |= {key for key in row.keys() - self.keys if key in OPTION_KEYS or len(self.keys) < MAX_KEYS}

    def records(self, wanted: Callable[[int], bool] = lambda index: True) -> Iterator[tuple[int, Record]]:
        """A later pass: each wanted index with its record, which is still what the first pass saw."""
        for index, (record, known) in enumerate(zip_longest(self.read(), self.hashes)):
            if record is None or known is None or (wanted(index) and row_hash(record.data) != known):
                place = record.place if record else "its end"
                raise ValueError(f"{self.source.name} changed while the job ran, at {place}")
            if wanted(index):
                yield index, record

    def requests(self, defaults: Request, wanted: Callable[[int], bool]) -> Iterator[tuple[Request, Any]]:
        """A Request for each wanted index, with its row as read."""
        return ((self.request_for(record, index, defaults), record.data) for index, record in self.records(wanted))

    def request_for(self, record: Record, index: int, defaults: Request) -> Request:
        try:
            if self.template is None or record.error:
                request = make_request(self.prompt_of(record), index, defaults)
            else:  # which notes where the row's own text stands, so that it is never taken for control tokens
                request = make_request(record.data, index, replace(defaults, template=self.template))
        except ValueError as error:
            request = replace(defaults, index=index, error=str(error))
        return replace(request, place=record.place, error=request.error and f"{record.place}: {request.error}")

    # A result belongs to its row's content, wherever that stands. Rows and results are matched by a hash of it.

    def content_of(self, row: Any) -> int:
        """The order of the columns does not count, nor does a column in which this row has nothing."""
        if isinstance(row, dict) and not self.batch:
            cells = {name: cell_text(cell) for name, cell in row.items()} if self.source.is_table else row
            row = {name: cells[name] for name in sorted(cells) if cells[name] or not self.source.is_table}
        return row_hash(row)

    def content_answered(self, line: Json) -> int:
        """The same, from a line of output."""
        return self.content_of(line["input"]) if "input" in line else int(line["id"][-16:], 16)


def was_data(key: str, value: Any, rules: int) -> bool:
    """Whether earlier rules did not know this option, or kept it as data where the value did not fit."""
    if key in ADDED_IN_RULES_1:
        return rules == 0 or make_request({key: value, "prompt": ""}, 0, Request()).error is not None
    return key == "thinking"


@dataclass
class Tally:
    """How many rows have some kind of trouble, and the first of them."""

    count: int = 0
    first: str = ""

    def add(self, record: Record, trouble: str) -> None:
        self.count, self.first = self.count + 1, self.first or f"{record.place}: {trouble}"


@contextmanager
def open_prompts(path: str | None, texts: list[str], reading: Reading, rules: int = RULES) -> Iterator[Prompts]:
    """The prompts of a file or, without one, the texts themselves, after the first pass."""
    with ExitStack() as stack:
        if path is None:
            source = Source("--prompt", lambda: (Record(number, text) for number, text in enumerate(texts, 1)))
        else:
            source = stack.enter_context(open_source(path, reading))
        prompts = Prompts(source, reading, rules)
        prompts.survey()
        yield prompts
