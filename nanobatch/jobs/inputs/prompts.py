"""From a file's records to Requests.

A job reads its prompts twice. The first pass, before the model loads, counts them, finds what is wrong with
the file as a whole and keeps eight bytes of hash for each. The second makes Requests as they are asked for.
"""

import warnings
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice, zip_longest
from typing import Any

from nanobatch.jobs.inputs.files import Record, faults_of
from nanobatch.jobs.inputs.formats import Source, open_source
from nanobatch.jobs.inputs.openai_batch import BatchSurvey, is_batch_line
from nanobatch.jobs.inputs.sharegpt import as_messages
from nanobatch.jobs.inputs.tables import typed_row
from nanobatch.jobs.results import row_hash
from nanobatch.request.options import PROMPT_KEYS, Request
from nanobatch.request.reading import make_request, near_miss
from nanobatch.request.spellings import OPTION_KEYS, prompt_kind
from nanobatch.request.template import empty_holes, fill

MAX_KEYS = 1000  # different keys that are looked at for misspelt options


@dataclass
class Prompts:
    source: Source
    template: str | None
    limit: int | None = None
    as_data: Collection[str] = ()  # names of options that are mere keys in this job
    # What the first pass finds:
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    keys: set[str] = field(default_factory=set)  # that rows have; a row of text counts as "prompt"
    batch: BatchSurvey | None = None  # if this is one of OpenAI's batch files

    @property
    def options(self) -> list[str]:
        return sorted(self.keys & OPTION_KEYS - {*self.as_data})

    def read(self) -> Iterator[Record]:
        with faults_of(self.source.name):
            yield from islice(self.source.read(), self.limit)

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
        row = typed_row(record.data) if self.source.is_table else record.data
        row = {key: value for key, value in row.items() if key not in self.as_data}
        if any(row.get(key) is not None for key in PROMPT_KEYS):
            return row
        if row.get("conversations") is not None:
            return row | {"messages": as_messages(row["conversations"])}
        if row.get("prompt_token_ids") is not None:
            return row
        names = f"{', '.join(record.data):.300}" or "none"
        where = f"the columns, by the first line, are {names}" if self.source.is_table else f"the keys are {names}"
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
            try:
                self.look_at(record)
                if self.template is not None and (holes := empty_holes(self.template, record.data)):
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
                title = "; if a title stands above the header, remove it" if self.source.is_table else ""
                raise ValueError(f"no row gives a prompt; {faults.first}{title}")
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
                raise ValueError(f"{self.source.name} changed while the job ran, at row {index}; put it back as it was")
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
        return replace(request, error=f"line {record.line}: {request.error}") if request.error else request


@dataclass
class Tally:
    """How many rows have some kind of trouble, and the first of them."""

    count: int = 0
    first: str = ""

    def add(self, record: Record, trouble: str) -> None:
        self.count, self.first = self.count + 1, self.first or f"line {record.line}: {trouble}"


@contextmanager
def open_prompts(
    path: str | None,
    texts: list[str],
    kind: str | None,
    template: str | None,
    sheet: str | None = None,
    limit: int | None = None,
) -> Iterator[Prompts]:
    """The prompts of a file or, without one, the texts themselves, after the first pass."""
    with ExitStack() as stack:
        if path is None:
            source = Source("--prompt", lambda: (Record(1, text) for text in texts))
        else:
            source = stack.enter_context(open_source(path, kind, sheet, template))
        prompts = Prompts(source, template, limit)
        prompts.survey()
        yield prompts
