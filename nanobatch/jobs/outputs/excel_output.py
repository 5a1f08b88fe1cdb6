"""Results as an .xlsx workbook, through openpyxl. Text is always stored as text, so no cell runs as a formula."""

import math
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from itertools import chain
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.formula.translate import Translator
from openpyxl.utils.escape import unescape
from openpyxl.writer.excel import ExcelWriter

from nanobatch.jobs.inputs.excel_rows import load_book, workbook_faults
from nanobatch.jobs.inputs.tables import cell_text, has_cells
from nanobatch.jobs.matching import NONE
from nanobatch.jobs.outputs.columns import MAX_COLUMNS, Table
from nanobatch.jobs.outputs.csv_output import EXCEL_CELL, EXCEL_ROWS, FORMULA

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


def fitted(text: str) -> str:
    """What is cut to fit ends with a hash of the whole, so that an edit past the cut still makes it another row."""
    return text if len(text) <= EXCEL_CELL else f"{text[: EXCEL_CELL - 7]}…{zlib.crc32(text.encode()) >> 8:06x}"


def as_shown(value: Any, marks_cuts: bool = True) -> str:
    """What is left of a value once it has been written and read, to compare the two."""
    value = as_excel(value)
    if isinstance(value, int | float):
        return f"{float(f'{value:.16g}'):.15g}"  # openpyxl writes 16 digits, and Excel keeps 15
    if isinstance(value, str):
        return str(unescape(fitted(value))) if marks_cuts else value[: EXCEL_CELL - 7]
    return cell_text(value).removesuffix(" 00:00:00")  # a date comes back with a time of day


def checked_rows(table: Table) -> Iterator[tuple[int | None, list[Any]]]:
    """The header and each row, as Excel is to hold them. A row comes with its place in the old output."""
    columns, cut_rows = table.columns, 0
    rows = chain([(None, columns.names)], ((place, row) for _, place, row in table.rows()))
    for number, (place, row) in enumerate(rows, 1):
        if number > EXCEL_ROWS or len(row) > MAX_COLUMNS:
            raise ValueError(f"the table has over {EXCEL_ROWS:,} rows or {MAX_COLUMNS:,} columns, {TOO_LARGE}")
        too_long = [at for at, value in enumerate(map(as_excel, row)) if len(str(value)) > EXCEL_CELL]
        if lost := set(too_long) - set(columns.inputs.values()):  # unlike an input, a result exists nowhere else
            name = columns.names[min(lost)]
            raise ValueError(f"{name!r} in line {number} has over {EXCEL_CELL:,} characters, {TOO_LARGE}")
        cut_rows += bool(too_long)
        yield place, row
    if cut_rows:
        warnings.warn(f"in {cut_rows} rows, an input is cut to Excel's {EXCEL_CELL:,} characters a cell", stacklevel=1)


def write_excel(table: Table, path: Path) -> None:
    with disk_faults():
        book = updated_book(table, table.workbook) if table.workbook else new_book(table)
        with UndatedZip(path, "w", zipfile.ZIP_DEFLATED) as archive:
            ExcelWriter(book, archive).save()


def new_book(table: Table) -> Any:
    book = openpyxl.Workbook(write_only=True)
    book.properties.created = book.properties.modified = NO_DATE
    with closing(book.create_sheet("results")) as sheet:
        sheet.freeze_panes = "A2"
        for _, row in checked_rows(table):
            sheet.append([put(WriteOnlyCell(sheet), value) for value in row])
    return book


def is_edited(path: Path) -> bool:
    with path.open("rb") as file, closing(load_book(file)) as book:
        return bool(book.properties.modified != NO_DATE)


def updated_book(table: Table, path: Path) -> Any:
    """The reader's own workbook, whose cells move with their row, and so keep their comments, colours and formulas."""
    with path.open("rb") as file:
        book = load_book(file, read_only=False)
    sheet = results_in(book)
    header, *before = (cells for cells in sheet.rows if has_cells(cell.value for cell in cells))
    sheet.delete_rows(1, sheet.max_row)
    for number, (place, row) in enumerate(checked_rows(table), 1):
        cells = list(header if place is None else () if place == NONE else before[place])[: len(row)]
        cells += [WriteOnlyCell(sheet) for _ in row[len(cells) :]]
        for cell, value in zip(cells, row, strict=True):
            if cell.data_type != "f" and as_excel(value) != cell.value:
                put(cell, value)
            elif cell.data_type == "f" and isinstance(cell.value, str):  # as when Excel sorts
                with workbook_faults():
                    cell.value = Translator(cell.value, cell.coordinate).translate_formula(row_delta=number - cell.row)
        sheet.append(cells)
        for cell in cells:
            if cell.hyperlink:
                cell.hyperlink.ref = cell.coordinate
    return book


def results_in(book: Any) -> Any:
    return book["results"] if "results" in book.sheetnames else book.worksheets[0]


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


def put(cell: Any, value: Any) -> Any:
    value = as_excel(value)
    cell.value = fitted(value) if isinstance(value, str) else value
    if isinstance(value, str):
        cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error
        if FORMULA.match(value):
            cell.quotePrefix = True  # it stays text when someone edits the cell
    return cell


class UndatedZip(zipfile.ZipFile):
    def open(self, name: Any, *args: Any, **options: Any) -> IO[bytes]:
        name.date_time = NO_DATE.timetuple()[:6]
        return super().open(name, *args, **options)


def read_excel_output(path: Path) -> Generator[list[Any], None, None]:
    """The header, and then each row."""
    with path.open("rb") as file, closing(load_book(file)) as book, workbook_faults():
        for values in results_in(book).values:
            yield [unescape(value) if isinstance(value, str) else value for value in values]
