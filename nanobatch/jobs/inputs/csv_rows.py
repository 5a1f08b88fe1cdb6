"""Reading .csv and .tsv files: which separator they use, and what to make of a stray quote."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from nanobatch.jobs.inputs.files import MAX_RECORD, Record, read_lines
from nanobatch.jobs.inputs.header import MAX_LINES, HeaderFinder, numbered
from nanobatch.jobs.inputs.tables import named_rows
from nanobatch.request.template import plain_name

ONE_COLUMN = "\x1f"  # a separator that text does not hold, so that each line is one cell, commas and all


def read_csv(file: IO[str], header: HeaderFinder) -> Iterator[Record]:
    first, lines = from_first_text(read_lines(file))
    if told := re.fullmatch(r"sep=(.)\s*", first):  # Excel's way to name the separator
        next(lines)
    if header.is_absent:
        top = list(islice(lines, MAX_LINES))
        separator, width = shape_of(top, told[1] if told else "\t;,")
        return named_rows(chain([numbered(width)], split_rows(chain(top, lines), separator)))

    def rows_of(lines: Iterator[Record]) -> Iterator[Record]:
        first, lines = from_first_text(lines)
        yield from split_rows(lines, told[1] if told else separator_of(first))

    return named_rows(header.skip_title(lines, rows_of))


def from_first_text(lines: Iterator[Record]) -> tuple[str, Iterator[Record]]:
    """The first line that is not blank, and the lines from that one on."""
    for line in lines:
        if line.data.strip():
            return line.data, chain([line], lines)
    return "", lines


def header_cells(line: str, separator: str) -> list[str]:
    """A rough split, to compare separators. The csv module knows quotes only beside the right one."""
    return [plain_name(cell.strip('" ')) for cell in re.sub(r'"[^"]*"', hide_separators, line).split(separator)]


def hide_separators(quoted: re.Match[str]) -> str:
    return re.sub("[,;\t]", " ", quoted[0])


def looks_like_header(line: str) -> bool:
    return any(separator in line and "prompt" in header_cells(line, separator) for separator in ",;\t")


def separator_of(header: str) -> str:
    """Only the header decides: the rows are prose, and full of commas."""

    def fit(separator: str) -> tuple[bool, int]:
        cells = header_cells(header, separator)
        return "prompt" in cells, len(cells)

    if len(header_cells(header, "\t")) > 1:
        return "\t"
    if fit(",") != fit(";"):
        return max(",;", key=fit)
    if len(header_cells(header, ",")) == 1:
        return ONE_COLUMN
    raise ValueError("the header has as many commas as semicolons; name the separator in a first line such as sep=;")


def shape_of(top: list[Record], separators: str) -> tuple[str, int]:
    """Without a header: the first separator that gives most rows one number of cells, and that number."""
    for separator in separators:
        widths = Counter(len(row.data) for row in split_rows(iter(top), separator) if not row.error)
        for width, count in widths.most_common(1):
            if width > 1 and 4 * count >= 3 * widths.total():
                return separator, width
    return ONE_COLUMN, 1


def split_rows(lines: Iterator[Record], separator: str) -> Iterator[Record]:
    """Each row that is not blank, as a list of cells."""
    header = ""
    for taken, cells in parse(lines, separator):
        line, text = taken[0].line, "".join(line.data for line in taken).removesuffix("\n")
        error = next((line.error for line in taken if line.error), None)
        if cells is None and separator in ("\t", ONE_COLUMN):  # such files are often written with no quoting at all
            cells = text.split(separator)
        if error or cells is None:
            yield Record(line, text, error or 'a cell in quotes does not end properly; write " inside as ""')
        elif any(cell.strip() for cell in cells):
            header = header or text
            trimmed = [cell if cell == cell.strip() or in_quotes(cell) in text else cell.strip() for cell in cells]
            doubt = swallowed_rows(taken, header, separator) if len(taken) > 1 else None
            yield Record(line, trimmed, doubt=doubt, stored=with_spaces(cells, text, separator))


def parse(lines: Iterator[Record], separator: str) -> Iterator[tuple[list[Record], list[str] | None]]:
    """Each row's lines, of which a cell in quotes may take several, and its cells; None if a quote is left open."""
    csv.field_size_limit(MAX_RECORD)
    again: deque[Record] = deque()  # lines after an unclosed quote, to be parsed again as rows
    read_again = 0

    def feed(taken: list[Record]) -> Iterator[str]:
        size = 0
        while size <= MAX_RECORD and (line := again.popleft() if again else next(lines, None)):
            taken.append(line)
            size += len(line.data)
            yield line.data

    while True:
        taken: list[Record] = []
        try:
            cells = next(csv.reader(feed(taken), delimiter=separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            if (read_again := read_again + len(taken) - 1) > 100 * taken[-1].line:  # or the time would be quadratic
                raise ValueError(f'line {taken[0].line}: row after row leaves a quote open; write " as ""') from None
            again.extendleft(reversed(taken[1:]))
            taken, cells = taken[:1], None
        if not taken:
            return
        yield taken, cells


def in_quotes(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def with_spaces(cells: list[str], text: str, separator: str) -> list[str]:
    """The cells with the spaces that they begin with, unless those only stand between a separator and a quote."""
    if not text.startswith(" ") and separator + " " not in text:
        return cells
    whole = next(csv.reader(io.StringIO(text), delimiter=separator))
    return whole if [cell.strip() for cell in whole] == [cell.strip() for cell in cells] else cells


def swallowed_rows(taken: list[Record], header: str, separator: str) -> str | None:
    """Two stray quotes make one cell of all between them. That is valid CSV, so it can only be pointed out."""
    bare = re.escape(separator) + ("" if separator + " " in header else "(?! )")  # in prose, a space follows a comma
    first, *rest = (len(re.findall(bare, line.data)) for line in taken if line.data.strip())
    wanted = len(re.findall(bare, header))
    if first < wanted or 2 * sum(count >= wanted for count in rest) <= len(rest):
        return None
    return (
        f"a quote opens here and closes on line {taken[-1].line}, which makes one row of lines that look like "
        'several; if they are, put such cells in quotes and write " inside as ""'
    )
