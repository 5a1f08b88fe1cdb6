"""Results as an .xlsx workbook, through openpyxl. Text is always stored as text, so no cell runs as a formula."""

import math
import re
import tempfile
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from itertools import chain
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.escape import unescape
from openpyxl.writer.excel import ExcelWriter

from nanobatch.jobs.inputs.excel_rows import workbook_faults
from nanobatch.jobs.inputs.tables import cell_text
from nanobatch.jobs.outputs.csv_output import EXCEL_CELL, EXCEL_ROWS, FORMULA
from nanobatch.jobs.outputs.joining import MAX_COLUMNS, Table

# What XML cannot hold is spelled _x001B_, and so is the underscore of text that looks like that (ECMA-376, ST_Xstring).
NOT_XML = "\x00-\x08\x0b-\x1f\ufffe\uffff"
NEEDS_ESCAPE = re.compile(f"[{NOT_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{NOT_XML}])")
NO_DATE = datetime(1980, 1, 1)  # zip's earliest; with the real time, a resumed job would give other bytes
TOO_LARGE = "more than Excel holds; add --resume --output-format csv, and rename the file"


def as_excel(value: Any) -> Any:
    """A number, a truth value or a date stays one, if Excel holds it exactly. All else becomes escaped text."""
    if isinstance(value, int) and abs(value) < 10**15 or isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, date | time | timedelta):  # only a workbook gives these
        return value
    text = cell_text(value).encode(errors="backslashreplace").decode()
    return NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text) or None


def as_shown(value: Any) -> Any:
    """What is left of a value once it has been written and read, to compare the two."""
    value = as_excel(value)
    if isinstance(value, date):  # which comes back with a time of day
        return value.isoformat()[:10]
    if isinstance(value, int | float):
        return f"{value:.12g}" if isinstance(value, float) and not value.is_integer() else float(f"{value:.15g}")
    return value[: EXCEL_CELL - 7] if isinstance(value, str) else value  # the cut may fall inside an escape


def write_excel(table: Table, path: Path) -> None:
    book = openpyxl.Workbook(write_only=True)
    book.properties.created = book.properties.modified = NO_DATE
    sheet = book.create_sheet("results")
    sheet.freeze_panes = "A2"
    cut_rows = 0
    with disk_faults(), closing(sheet):
        for number, row in enumerate(chain([table.names], chain.from_iterable(table.groups())), 1):
            values = list(map(as_excel, row))
            too_long = [at for at, value in enumerate(values) if isinstance(value, str) and len(value) > EXCEL_CELL]
            if number > EXCEL_ROWS or len(values) > MAX_COLUMNS:
                raise ValueError(f"the table has over {EXCEL_ROWS:,} rows or {MAX_COLUMNS:,} columns, {TOO_LARGE}")
            if too_long and too_long[-1] >= len(table.inputs):  # unlike an input, a result exists nowhere else
                name = table.names[too_long[-1]]
                raise ValueError(f"{name!r} in row {number} has over {EXCEL_CELL:,} characters, {TOO_LARGE}")
            cut_rows += bool(too_long)
            sheet.append([text_cell(sheet, value) if isinstance(value, str) else value for value in values])
    with UndatedZip(path, "w", zipfile.ZIP_DEFLATED) as archive:
        ExcelWriter(book, archive).save()
    if cut_rows:
        warnings.warn(f"in {cut_rows} rows, an input is cut to Excel's {EXCEL_CELL:,} characters a cell", stacklevel=1)


@contextmanager
def disk_faults() -> Iterator[None]:
    """openpyxl collects the sheet in a temporary file. Where it uses lxml, a failed write is no OSError."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "SerialisationError":
            raise
        cure = "make room on that disk or under its size limit, or set TMPDIR"
        raise OSError(f"cannot write the sheet to {tempfile.gettempdir()} ({error}); {cure}") from None


def text_cell(sheet: Any, text: str) -> Any:
    cell = WriteOnlyCell(sheet, text[:EXCEL_CELL])
    cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error
    if FORMULA.match(text):
        cell.quotePrefix = True  # it stays text when someone edits the cell
    return cell


class UndatedZip(zipfile.ZipFile):
    def open(self, name: Any, *args: Any, **options: Any) -> IO[bytes]:
        name.date_time = NO_DATE.timetuple()[:6]
        return super().open(name, *args, **options)


def read_excel_output(path: Path) -> Generator[list[Any], None, None]:
    """The header, and then each row. ValueError if someone has added a sheet or a formula, which --retry would lose."""
    with path.open("rb") as file, workbook_faults(), closing(openpyxl.load_workbook(file, read_only=True)) as book:
        [sheet] = book.worksheets
        width = 0
        for cells in sheet.rows:
            if any(cell.data_type == "f" for cell in cells):
                raise ValueError("it has a formula")
            row = [unescape(cell.value) if isinstance(cell.value, str) else cell.value for cell in cells]
            width = width or len(row)
            yield row + [None] * (width - len(row))
