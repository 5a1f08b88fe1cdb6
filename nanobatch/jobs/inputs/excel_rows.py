"""Reading a sheet of an .xlsx workbook, through openpyxl."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from typing import IO, Any

import openpyxl
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.inputs.header import HeaderFinder
from nanobatch.jobs.inputs.tables import cell_text, named_rows


class Sheet:
    def __init__(self, file: IO[bytes], name: str | None) -> None:
        with workbook_faults(), warnings.catch_warnings(action="ignore"):  # of styles and such, which we do not read
            books = [openpyxl.load_workbook(file, read_only=True, data_only=values) for values in (True, False)]
            for sheet in (sheet for book in books for sheet in book.worksheets):
                sheet.reset_dimensions()  # some programs state too small a size, and rows would be lost
            filled = [sheet for sheet in books[0].worksheets if any(map(has_cells, sheet.values))]
        names = [sheet.title for sheet in filled if name is not None or sheet.sheet_state == "visible"]
        if not names:
            raise ValueError("there are no prompts in it; check that it was saved in full")
        if name is not None and name not in names:
            raise ValueError(f"no sheet called {name!r} has any cells; give --sheet one of {', '.join(names)}")
        if name is None and len(names) > 1:
            warnings.warn(f"of the sheets {', '.join(names)} only the first is read; --sheet picks one", stacklevel=1)
        self.values, self.formulas = (book[name or names[0]] for book in books)

    def read(self, header: HeaderFinder) -> Iterator[Record]:
        return named_rows(padded(header.skip_title(self.rows(), lambda rows: rows)))

    def rows(self) -> Iterator[Record]:
        """Each row that is not blank, as a list of cells. Its `line` is the number that Excel shows."""
        with workbook_faults():
            for number, (cells, formulas) in enumerate(zip(self.values.rows, self.formulas.rows, strict=True), 1):
                stored, doubt = list(map(value_of, cells)), None
                for at, (cell, formula) in enumerate(zip(cells, formulas, strict=True)):
                    # Only a spreadsheet program computes formulas. One whose result is "" has the type "str".
                    if formula.data_type == "f" and cell.value is None and cell.data_type != "str":
                        stored[at] = getattr(formula.value, "text", formula.value)
                        doubt = f"{cell.coordinate} has a formula but no value, and is read as text; save it in Excel"
                if has_cells(stored):
                    data = [cell if isinstance(cell, int | float) else cell_text(cell) for cell in stored]
                    yield Record(number, data, doubt=doubt, stored=stored)


def padded(rows: Iterator[Record]) -> Iterator[Record]:
    """A saved row ends at its last cell. Make each as wide as the first."""
    width = 0
    for row in rows:
        width = width or len(row.data)
        missing = width - len(row.data)
        yield replace(row, data=row.data + [""] * missing, stored=row.stored + [None] * missing)


def has_cells(values: Any) -> bool:
    return any(cell_text(value).strip() for value in values)


def value_of(cell: Any) -> Any:
    """The value, where it is what Excel shows."""
    value = cell.value
    if isinstance(value, str):
        return re.sub("\r\n?", "\n", unescape(value))
    if isinstance(value, datetime) and is_datetime(cell.number_format) == "date" and value.time() == value.min.time():
        return value.date()
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # 007, as codes are kept
        return str(value).zfill(len(cell.number_format))
    return float(f"{value:.15g}") if isinstance(value, float) else value  # Excel has 15 digits, and saves 17


@contextmanager
def workbook_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise ValueError(f"it is a workbook that is damaged ({error}); save it again as .xlsx") from None
