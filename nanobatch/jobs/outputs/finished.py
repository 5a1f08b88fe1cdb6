"""An output that is already there, perhaps with a reader's work in it, and which of its results belong to which row."""

import codecs
import csv
import json
from array import array
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from nanobatch.jobs.inputs.files import PARQUET, ZIP, Record, require
from nanobatch.jobs.inputs.prompts import RULES, Prompts
from nanobatch.jobs.inputs.tables import cell_text, has_cells
from nanobatch.jobs.matching import NONE, Spool, pair, unpaired
from nanobatch.jobs.outputs.columns import Columns, input_cells, input_columns
from nanobatch.jobs.outputs.csv_output import as_cell, read_csv_output
from nanobatch.jobs.results import RESULT_KEYS, Json, has_failed, row_hash
from nanobatch.request.options import Request

STOP, CUT, FAILED = range(3)
REASONS = {"length": CUT, "error": FAILED}


class Finished:
    def __init__(self, path: Path, prompts: Prompts, defaults: Request, record: Json | None, files: ExitStack) -> None:
        self.path, self.prompts, self.stamp, self.kind = path, prompts, stamp_of(path), kind_of(path)
        self.types: dict[str, Any] = {}  # of a Parquet file's columns
        self.is_edited = False  # a workbook that another program has saved

        # For each result in the output: its line or cells, why it ended, and its row's hash plus its sample's number.
        self.results, self.reasons, self.hashes = Spool(path.parent, files), bytearray(), array("Q")
        self.is_first = bytearray()  # of its prompt's samples
        try:
            if self.kind == "jsonl":
                self.read_lines()
            else:
                self.read_table(record and record.get("columns"), has_samples=defaults.n > 1 or "n" in prompts.keys)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error) as error:
            fault = f"{path} cannot be read as a job's output, after {len(self.results)} results ({error})"
            raise FileExistsError(f"{fault}; mend it, or use --overwrite") from None

        # The same hash for each sample of each row of the input. Row i has those from starts[i] to starts[i + 1].
        self.wanted, self.starts, self.has_beams = array("Q"), array("Q", [0]), bytearray()
        for index, row in prompts.records():
            request = Request() if prompts.batch else prompts.request_for(row, index, defaults)
            content = self.content_of(row)
            self.wanted.extend((content + sample) % 2**64 for sample in range(request.n))
            self.starts.append(len(self.wanted))
            self.has_beams.append(request.num_beams > 1)
        self.places = pair(self.wanted, self.hashes)
        self.gone = unpaired(self.places, len(self.hashes))  # results that no row has

    def add(self, result: Any, reason: int, content: int, sample: int) -> None:
        self.hashes.append((content + sample) % 2**64)
        self.is_first.append(sample == 0)
        self.reasons.append(reason)
        self.results.append(result)

    def places_of(self, index: int) -> "array[int]":
        return self.places[self.starts[index] : self.starts[index + 1]]

    def to_run(self, retry: bool) -> bytearray:
        """1 for each row that lacks a result, and in a retry for each with one that failed or was cut."""
        return bytearray(
            any(place == NONE or (retry and self.reasons[place] != STOP) for place in self.places_of(index))
            for index in range(len(self.has_beams))
        )

    def copies(self, below: int) -> set[int]:
        """The new rows, below this index, that are equal to an old one."""
        new = {index: at for index, at in enumerate(self.starts[:-1][:below]) if self.places[at] == NONE}
        old = set(self.hashes) if new else ()
        return {index for index, at in new.items() if self.wanted[at] in old}

    def may_lose_work(self) -> bool:
        """openpyxl does not know all that a reader's workbook can hold."""
        return self.is_edited or any(map(self.is_worth_keeping, self.gone))

    def is_worth_keeping(self, place: int) -> bool:
        """A failure is not, unless a reader has written beside it."""
        if self.reasons[place] != FAILED:
            return True
        result = self.results[place]
        if self.kind == "jsonl":
            return not json.loads(result).keys() <= RESULT_KEYS
        return has_cells(result[at] for at in self.columns.of_readers() if at < len(result))

    def read_lines(self) -> None:
        with self.path.open("rb") as file:
            for text in filter(bytes.strip, file):
                line = json.loads(text)
                text = text.removeprefix(codecs.BOM_UTF8).rstrip() + b"\n"
                self.add(text, reason_in(line), self.prompts.content_answered(line), line.get("sample", 0))

    def read_table(self, recorded: Json | None, has_samples: bool) -> None:
        self.shown: Callable[[Any], str] = as_cell  # what is left of a value once it has been written and read
        if self.kind == "parquet":
            from nanobatch.jobs.outputs.parquet_output import read_parquet_output

            rows: Generator[list[Any], None, None] = read_parquet_output(self.path, self.types)
        elif self.kind == "xlsx":
            from nanobatch.jobs.outputs.excel_output import as_shown, is_edited, read_excel_output

            self.is_edited = is_edited(self.path)
            rows, self.shown = read_excel_output(self.path), partial(as_shown, marks_cuts=self.prompts.rules == RULES)
        else:
            rows = read_csv_output(self.path)
        with closing(rows):
            filled = filter(has_cells, rows)
            header = list(map(cell_text, next(filled, [])))
            self.columns = columns = Columns.of_output(header, input_columns(self.prompts), recorded, has_samples)
            for row in filled:
                columns.names += [""] * (len(row) - len(columns.names))  # a note may have no heading
                own = {key: row[at] for key, at in columns.results.items() if at < len(row)}
                cells = {name: row[at] for name, at in columns.inputs.items() if at < len(row)}
                reason = reason_in({"finish_reason": own.get(("finish_reason",)), "text": own.get(("text",))})
                content = self.hash_of(cells | {"": own.get(("input",))})
                self.add(row, reason, content, int(float(own.get(("sample",)) or 0)))

    def content_of(self, record: Record) -> int:
        if self.kind == "jsonl":
            return self.prompts.content_of(record.data)
        return self.hash_of(input_cells(record) or {"": record.data})

    def hash_of(self, cells: dict[str, Any]) -> int:
        """Like Prompts.content_of, for cells that may have been through this kind of table."""
        if self.kind == "parquet":
            from nanobatch.jobs.outputs.parquet_output import as_shown

            cells = {name: as_shown(cell, self.types.get(name)) for name, cell in cells.items()}
        return row_hash({name: text for name in sorted(cells) if (text := self.shown(cells[name]))})


def reason_in(line: Json) -> int:
    """For a line of output, be it ours or OpenAI's."""
    if "custom_id" in line and "finish_reason" not in line:
        choices = [] if has_failed(line) else line["response"]["body"]["choices"]
        return max(map(reason_in, choices), default=FAILED)
    reason = REASONS.get(line["finish_reason"], STOP)
    return STOP if reason == FAILED and line.get("text") else reason  # a reader has given the answer


def kind_of(path: Path) -> str:
    """The content tells the format. A name does not, as the first release wrote JSON Lines under any."""
    with path.open("rb") as file:
        head = file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()
    starts = {PARQUET: "parquet", ZIP: "xlsx", b"{": "jsonl", b"": "csv"}
    kind = next(kind for start, kind in starts.items() if head.startswith(start))
    if kind in ("parquet", "xlsx"):
        require("pyarrow" if kind == "parquet" else "openpyxl", f"reading {path}")
    return kind


def stamp_of(path: Path) -> tuple[int, int]:
    """It changes when someone saves the file."""
    return path.stat().st_mtime_ns, path.stat().st_size
