"""Results as a CSV file that a spreadsheet opens properly, and in which no cell runs as a formula."""

import csv
import re
import warnings
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

from nanobatch.jobs.inputs.tables import cell_text

FORMULA = re.compile(r"[\t\r\0]|\s*[-+=@－＋＝＠]")  # some spreadsheets trim a cell first, or take full-width signs
NUMBER = re.compile(r" *[-+]([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?%? *")  # begins like one, and is none
EXCEL_CELL, EXCEL_ROWS = 32_767, 1_048_576  # the most characters and rows that Excel holds


class Written(str):
    """A cell that is in the output already. A formula there is a reader's own, and stays one."""


def as_cell(value: Any) -> str:
    """An apostrophe is how spreadsheets mark text."""
    text = cell_text(value).encode(errors="backslashreplace").decode()
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def write_csv(table: Iterable[list[Any]], path: Path) -> None:
    rows, longest = 0, 0
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without a BOM, Excel takes its own code page
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)  # quotes keep the spaces at a cell's ends
        for row in table:
            cells = [cell if isinstance(cell, Written) else as_cell(cell) for cell in row]
            writer.writerow(cells)
            rows, longest = rows + 1, max(longest, *map(len, cells))
    if rows > EXCEL_ROWS or longest > EXCEL_CELL:
        limits = f"{EXCEL_ROWS:,} rows, and {EXCEL_CELL:,} characters in a cell"
        warnings.warn(f"the CSV file is whole, but is more than Excel holds: {limits}", stacklevel=1)


def read_csv_output(path: Path) -> Generator[list[Any], None, None]:
    """The header, and then each row, with the cells still escaped. A spreadsheet may have changed the separator."""
    with path.open("rb") as end:
        end.seek(max(path.stat().st_size - 1, 0))
        last = end.read()
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig", newline="") as file:
        beside = re.search(r'([,;\t])"?\w*finish_reason', file.readline())
        file.seek(0)
        header, row = None, []
        for row in csv.reader(file, delimiter=beside[1] if beside else ",", strict=True):
            header = header or row
            yield list(map(Written, row))
    if last == b"," or (last != b"\n" and len(row) < len(header or [])):
        raise ValueError("it is cut short")
