"""Finding a table's header, which may stand below a title or a few lines of notes."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.inputs.tables import PROMPT_COLUMNS, cell_text
from nanobatch.request.template import has_columns, plain_name

MAX_LINES = 30  # that are searched
RowsOf = Callable[[Iterator[Record]], Iterator[Record]]  # from a file's lines to lists of cells


@dataclass
class HeaderFinder:
    name: str  # of the file
    template: str | None
    is_absent: bool = False  # --no-header
    has_warned: bool = False  # a file is read several times

    def skip_title(self, lines: Iterator[Record], rows_of: RowsOf) -> Iterator[Record]:
        """The rows from the header on. Where no line plainly is the header, the first is taken."""
        top = list(islice(lines, MAX_LINES))
        return rows_of(chain(top[self.find(top, rows_of) :], lines))

    def find(self, top: list[Record], rows_of: RowsOf) -> int:
        above: list[Record] = []
        for start, line in enumerate(top):
            try:
                row = next(rows_of(iter(top[start:])), None)
            except ValueError as error:  # a title need not parse as a row
                row = Record(line.line, line.data, str(error))
            if row is None or row.line != line.line:  # the line is blank, or has only empty cells
                continue
            if self.is_header(row) and not may_be_data(row, above):
                if above and not self.has_warned:
                    warnings.warn(f"{self.name}: the header is line {row.line}; those above are skipped", stacklevel=1)
                    self.has_warned = True
                return start
            above.append(row)
        return 0

    def is_header(self, row: Record) -> bool:
        names = [] if row.error else [cell_text(cell).strip() for cell in row.data]
        if self.template is not None:
            return has_columns(self.template, names)
        return any(plain_name(name) in PROMPT_COLUMNS for name in names)


def numbered(width: int) -> Record:
    """The header of a table that has none."""
    names = [str(number) for number in range(1, width + 1)]
    return Record(0, names, stored=names)


def may_be_data(row: Record, above: list[Record]) -> bool:
    """Whether the lines above look like the start of a table, in which this row merely happens to say "prompt"."""
    if not above or above[0].error or above[-1].line + 1 < row.line:
        return False
    return n_cells(above[0]) >= max(n_cells(row), 2)


def n_cells(row: Record) -> int:
    """A space after a separator marks prose, as in the title "Reviews, March"."""
    return sum(bool(text) and not text.startswith(" ") for text in map(cell_text, row.stored))
