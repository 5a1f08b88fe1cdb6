"""--resume where there is an output and no journal: is that the whole answer to these prompts?"""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jobs.inputs.files import PARQUET, Record, require
from jobs.inputs.openai_batch import line_name
from jobs.inputs.prompts import Prompts
from jobs.outputs.csv_output import as_cell, open_csv
from jobs.outputs.joining import input_cells, input_columns
from jobs.results import has_failed, row_hash, rows_digest
from request import Request

Due = Iterator[tuple[int, int, Record]]  # for each result that there must be: its index, its sample and its row


def check_finished(output: Path, wanted_format: str | None, prompts: Prompts, defaults: Request) -> int:
    """Returns how many results failed. The content tells the format, as a name does not for the first release."""
    with output.open("rb") as file:
        head = file.read(len(PARQUET))
    kind = "parquet" if head == PARQUET else "jsonl" if head.startswith(b"{") else "csv"
    if kind == "parquet":
        require("pyarrow", f"checking {output}")
    due = (
        (index, sample, record)
        for index, record in prompts.records()
        for sample in range(1 if prompts.batch else prompts.request_for(record, index, defaults).n)
    )
    if wanted_format in (None, kind):
        with suppress(ValueError, LookupError, TypeError, RecursionError, csv.Error):
            return sum({"jsonl": in_json_lines, "csv": in_csv, "parquet": in_parquet}[kind](output, prompts, due))
    raise FileExistsError(f"{output} is not the whole answer to these prompts, and has no journal; use --overwrite")


# Each of these yields whether each result failed, and raises if one is missing, extra or for another row.


def in_json_lines(output: Path, prompts: Prompts, due: Due) -> Iterator[bool]:
    with output.open("rb") as file:
        for line, (index, sample, _) in zip(map(json.loads, file), due, strict=True):
            known = prompts.hashes[index]
            if prompts.batch:
                expect(line["id"], f"batch_req_{line_name(index, known)}")
            else:
                expect((line["index"], line["sample"], row_hash(line["input"])), (index, sample, known))
            yield has_failed(line)


def in_csv(output: Path, prompts: Prompts, due: Due) -> Iterator[bool]:
    inputs = input_columns(prompts)
    with output.open("rb") as end:  # a row that is cut before its last cell would seem to have an empty one
        end.seek(max(output.stat().st_size - 1, 0))
        expect(end.read(), b"\n")
    csv.field_size_limit(2**31 - 1)
    with open_csv(output, "r") as file:
        rows = csv.reader(file, strict=True)
        header = next(rows, [])
        expect(header[: len(inputs)], list(map(as_cell, inputs)))
        for row, (_, _, record) in zip(rows, due, strict=True):
            cells = input_cells(record)
            expect((len(row), row[: len(inputs)]), (len(header), [as_cell(cells.get(name)) for name in inputs]))
            yield is_error(row[len(inputs) + 1])


def in_parquet(output: Path, prompts: Prompts, due: Due) -> Iterator[bool]:
    from jobs.outputs.parquet_output import finish_reasons

    reasons = finish_reasons(output, len(input_columns(prompts)) + 1, rows_digest(prompts.hashes))
    return (is_error(reason) for reason, _ in zip(reasons, due, strict=True))


def is_error(finish_reason: str) -> bool:
    """KeyError for any other word, such as in a copy of the input."""
    return {"stop": False, "length": False, "error": True}[finish_reason]


def expect(found: object, due: object) -> None:
    if found != due:
        raise ValueError(f"{found!r:.80} is not {due!r:.80}")
