"""Reading an output that is already there, and checking that it is the whole answer to these prompts."""

import csv
import json
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from nanobatch.jobs.inputs.files import PARQUET, ZIP, Record, require
from nanobatch.jobs.inputs.openai_batch import line_name
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.outputs.csv_output import as_cell, read_csv_output
from nanobatch.jobs.outputs.joining import input_cells, input_columns
from nanobatch.jobs.results import has_failed, row_hash, rows_digest
from nanobatch.request.options import Request

REASONS = ("stop", "length", "error")


@dataclass
class Saved:
    """One prompt's results, as the output holds them."""

    record: Record
    request: Request
    reasons: list[str]  # why each sample ended
    samples: list[Any]  # for each: its line of JSON as bytes, or in a table its cells to the right of the input's


@dataclass
class Finished:
    path: Path
    prompts: Prompts
    defaults: Request
    # These are known once it has been read:
    inputs: list[str] = field(default_factory=list)  # a table's first columns
    added: list[str] = field(default_factory=list)  # and the rest
    has_samples: bool = False  # some prompt has more than one

    def __post_init__(self) -> None:
        """The content tells the format. A name does not, as the first release wrote JSON Lines under any."""
        with self.path.open("rb") as file:
            head = file.read(len(PARQUET))
        starts = {PARQUET: "parquet", ZIP: "xlsx", b"{": "jsonl", b"": "csv"}
        self.kind = next(kind for start, kind in starts.items() if head.startswith(start))
        if self.kind in ("parquet", "xlsx"):
            require("pyarrow" if self.kind == "parquet" else "openpyxl", f"reading {self.path}")

    def failures(self) -> int:
        return sum(saved.reasons.count("error") for saved in self.read())

    def read(self) -> Generator[Saved, None, None]:
        """Raises FileExistsError if a result is missing, extra or for another row."""
        rows, reason_of = self.open()
        with closing(rows):
            for index, record in self.prompts.records():
                if self.prompts.batch:  # one line holds all samples
                    request, n = self.defaults, 1
                else:
                    request = self.prompts.request_for(record, index, self.defaults)
                    n = request.n
                self.has_samples |= n > 1
                try:
                    found = list(islice(rows, n))
                    reasons = [reason_of(row, index, sample, record) for sample, row in enumerate(found)]
                    expect(sum(reason in REASONS for reason in reasons), n)
                    if index + 1 == len(self.prompts.hashes):
                        expect(next(rows, None), None)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error):
                    fault = f"{self.path} is not the whole answer to these prompts (see row {index})"
                    raise FileExistsError(f"{fault}, and has no journal; use --overwrite") from None
                samples = found if self.kind == "jsonl" else [row[len(self.inputs) :] for row in found]
                yield Saved(record, request, reasons, samples)

    def open(self) -> tuple[Generator[Any, None, None], Callable[[Any, int, int, Record], str]]:
        """The output's lines or rows, and a function that checks one of them and gives its finish reason."""
        if self.kind == "jsonl":
            return self.lines(), self.reason_in_line
        self.inputs = self.inputs or input_columns(self.prompts)
        return self.rows(), self.reason_in_row

    def lines(self) -> Generator[bytes, None, None]:
        with self.path.open("rb") as file:
            yield from file

    def reason_in_line(self, text: bytes, index: int, sample: int, record: Record) -> str:
        line, known = json.loads(text), self.prompts.hashes[index]
        if not self.prompts.batch:
            expect((line["index"], line["sample"], row_hash(line["input"])), (index, sample, known))
            return str(line["finish_reason"])
        expect(line["id"], f"batch_req_{line_name(index, known)}")
        if has_failed(line):
            return "error"
        is_cut = any(choice["finish_reason"] == "length" for choice in line["response"]["body"]["choices"])
        return "length" if is_cut else "stop"

    def rows(self) -> Generator[list[Any], None, None]:
        if self.kind == "parquet":
            from nanobatch.jobs.outputs.parquet_output import read_parquet_output

            rows = read_parquet_output(self.path, len(self.inputs), rows_digest(self.prompts.hashes))
        elif self.kind == "xlsx":
            from nanobatch.jobs.outputs.excel_output import read_excel_output

            rows = read_excel_output(self.path)
        else:
            rows = read_csv_output(self.path)
        with closing(rows):
            header = next(rows, [])
            self.expect_cells(header, self.inputs)
            self.added = header[len(self.inputs) :]
            yield from rows

    def reason_in_row(self, row: list[Any], index: int, sample: int, record: Record) -> str:
        cells = input_cells(record)
        expect(len(row), len(self.inputs) + len(self.added))
        self.expect_cells(row, [cells.get(name) for name in self.inputs])
        return str(row[len(self.inputs) + 1])

    def expect_cells(self, row: list[Any], cells: list[Any]) -> None:
        """The row begins with these. A Parquet file has a digest of its prompts instead."""
        if self.kind == "csv":
            expect(row[: len(cells)], list(map(as_cell, cells)))
        elif self.kind == "xlsx":
            from nanobatch.jobs.outputs.excel_output import as_shown

            expect(list(map(as_shown, row[: len(cells)])), list(map(as_shown, cells)))


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise ValueError(f"{found!r:.80} is not {wanted!r:.80}")
