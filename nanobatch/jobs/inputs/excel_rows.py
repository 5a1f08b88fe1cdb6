"""Reading a sheet of an .xlsx workbook, through openpyxl."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from itertools import chain, islice
from typing import IO, Any

from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.inputs.header import MAX_LINES, HeaderFinder, numbered
from nanobatch.jobs.inputs.tables import cell_text, has_cells, named_rows


class Reader(ExcelReader):  # type: ignore[misc]
    def read_strings(self) -> None:
        """openpyxl undoes one of Excel's escapes here, after which the text _x0041_ would pass for an escaped A."""
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as file:
                for _, node in iterparse(file):
                    if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(node).content)
                        node.clear()


def load_book(file: IO[bytes], read_only: bool = True, data_only: bool = False) -> Any:
    """Its texts are still escaped."""
    with workbook_faults(), warnings.catch_warnings(action="ignore"):  # of styles and such, which we do not read
        reader = Reader(file, read_only=read_only, data_only=data_only)
        reader.read()
    for sheet in reader.wb.worksheets if read_only else ():
        sheet.reset_dimensions()  # some programs state too small a size, and rows would be lost
    return reader.wb


class Workbook:
    def __init__(self, file: IO[bytes], sheet: str | None, header: HeaderFinder) -> None:
        self.values, self.formulas, self.header = load_book(file, data_only=True), load_book(file), header
        shown = [one.title for one in self.values.worksheets if sheet is not None or one.sheet_state == "visible"]
        names = [name for name in shown if any(self.rows(name))]
        if not names:
            raise ValueError("there are no prompts in it; check that it was saved in full")
        if sheet is not None and sheet not in names:
            raise ValueError(f"no sheet called {sheet!r} has any cells; give --sheet one of {', '.join(names)}")
        self.sheet = sheet or next(filter(self.has_header, names), names[0])  # the first may be a cover
        if sheet is None and len(names) > 1:
            warnings.warn(f"of the sheets {', '.join(names)} only {self.sheet} is read; see --sheet", stacklevel=1)
        self.width = max(len(row.data) for row in self.rows(self.sheet)) if header.is_absent else None

    def has_header(self, sheet: str) -> bool:
        return any(map(self.header.is_header, islice(self.rows(sheet), MAX_LINES)))

    def read(self) -> Iterator[Record]:
        rows = self.rows(self.sheet)
        rows = chain([numbered(self.width)], rows) if self.width else self.header.skip_title(rows, lambda rows: rows)
        return named_rows(padded(rows))

    def rows(self, sheet: str) -> Iterator[Record]:
        """Each row that is not blank, as a list of cells. Its `line` is the number that Excel shows."""
        with workbook_faults():
            both = zip(self.values[sheet].rows, self.formulas[sheet].rows, strict=True)
            for number, (cells, formulas) in enumerate(both, 1):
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
