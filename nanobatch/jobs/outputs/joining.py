"""Joining each row of the input to its results: new ones from the journals, and those that the old output keeps."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.journal.journal import Entries
from nanobatch.jobs.matching import NONE
from nanobatch.jobs.outputs.columns import Columns, Table, input_cells, result_keys, value_at
from nanobatch.jobs.outputs.finished import CUT, FAILED, Finished
from nanobatch.jobs.results import RESULT_KEYS, Json, has_failed, json_line

PLACE = re.compile(r"^line \d+(, item \d+)?(?=: )")  # how an error begins


@dataclass
class Joined:
    prompts: Prompts
    entries: Entries
    ran: bytearray  # 1 for each row whose results are in the journals
    old: Finished | None

    def both(self, index: int) -> Iterator[tuple[int, Json | None]]:
        """For each sample of a row, its place in the old output, and its new result."""
        places = self.old.places_of(index) if self.old else []
        results = self.entries.results[self.entries.places[index]] if self.ran[index] else []
        return ((NONE if place is None else place, result) for place, result in zip_longest(places, results))

    def samples(self) -> Iterator[tuple[int, Record, int, Json | None]]:
        """Each line of the new output: its row's index and record, its old place, and the result that replaces it."""
        for index, record in self.prompts.records():
            for place, result in self.both(index):
                new = moved(result, index, record) if result and self.replaces(result, index, place) else None
                yield index, record, place, new

    def replaces(self, result: Json, index: int, place: int) -> bool:
        """A cut text is better than none. Beams go together, as a mix of two rankings could repeat one."""
        if self.old is None or place == NONE or self.old.reasons[place] == FAILED:
            return True
        return not has_failed(result) and (self.old.reasons[place] == CUT or bool(self.old.has_beams[index]))

    def failures(self) -> int:
        """With those whose retry has failed, though they keep their cut text."""
        reasons = self.old.reasons if self.old else b""
        samples = (sample for index in range(len(self.ran)) for sample in self.both(index))
        return sum(has_failed(result) if result else reasons[place] == FAILED for place, result in samples)

    def write_lines(self, path: Path) -> None:
        with path.open("wb") as file:
            for index, record, place, result in self.samples():
                text = self.old.results[place] if self.old and place != NONE else b"{}"
                before = json.loads(text)
                line = result or moved(before, index, record)
                line |= {key: value for key, value in before.items() if key not in line and key not in RESULT_KEYS}
                file.write(text if line == before else json_line(line).encode())

    def table(self, inputs: list[str]) -> Table:
        old = self.old
        columns = old.columns if old else Columns()
        columns.extend(inputs, result_keys(in_table(new, record) for _, record, _, new in self.samples() if new))
        workbook = old.path if old and old.is_edited else None
        return Table(
            columns, lambda: self.rows(columns), self.prompts.source.parquet, old.types if old else {}, workbook
        )

    def rows(self, columns: Columns) -> Iterator[tuple[int, int, list[Any]]]:
        error = columns.results.get(("error",))
        for index, record, place, result in self.samples():
            row = self.old.results[place] if self.old and place != NONE else []
            row += [None] * (len(columns.names) - len(row))
            cells = input_cells(record)
            for name, at in columns.inputs.items():
                row[at] = cells.get(name)
            if result:
                result = in_table(result, record)
                for key, at in columns.results.items():
                    row[at] = value_at(result, key)
            elif error is not None and isinstance(row[error], str) and PLACE.match(row[error]):
                row[error] = PLACE.sub(record.place, row[error])
            yield index, place, row


def in_table(result: Json, record: Record) -> Json:
    """Only a row that could not be read, and so has no cells of its own, goes into the column `input`."""
    return result | {"input": None} if input_cells(record) else result


def moved(line: Json, index: int, record: Record) -> Json:
    """A line of output, for where its row now stands."""
    if "input" not in line:  # OpenAI's
        return line
    error = {"error": PLACE.sub(record.place, line["error"])} if line.get("error") else {}
    return line | {"index": index, "input": record.data} | error
