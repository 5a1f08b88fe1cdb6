"""Which reader a file of prompts gets: by --format, or else by its name, or else by how it begins."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from nanobatch.jobs.inputs.csv_rows import looks_like_header, read_csv
from nanobatch.jobs.inputs.files import (
    MAX_RECORD,
    PARQUET,
    ZIP,
    Record,
    as_text,
    faults_of,
    head_of,
    open_bytes,
    read_text,
    require,
)
from nanobatch.jobs.inputs.header import HeaderFinder
from nanobatch.jobs.inputs.json_rows import read_json_array, read_json_lines

TEXT_FORMATS = ("txt", "jsonl", "json", "csv", "tsv")
FORMATS = (*TEXT_FORMATS, "xlsx", "parquet")
LONG = 65536  # characters; a longer line is judged by how it begins, as `head` may not reach its end
MAX_WORKBOOK = 2**30  # bytes, unpacked; it keeps its texts in one list, and that is read whole
Reader = Callable[[IO[str]], Iterator[Record]]


@dataclass(frozen=True)
class Reading:
    """What the flags say of how to read a file."""

    kind: str | None = None
    template: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    no_header: bool = False
    limit: int | None = None


@dataclass
class Source:
    name: str
    read: Callable[[], Iterator[Record]]  # starts at the top each time, so only one pass can run at once
    is_table: bool = False
    parquet: IO[bytes] | None = None  # the file, if that is its format


@contextmanager
def open_source(path: str, reading: Reading) -> Iterator[Source]:
    name = "stdin" if path == "-" else path
    header = HeaderFinder(name, reading.template, reading.no_header)
    with open_bytes(path) as file, ExitStack() as stack:
        with faults_of(name, reading.encoding):
            head, kind = head_of(file), reading.kind
            kind = kind or ("xlsx" if head.startswith(ZIP) else "parquet" if head.startswith(PARQUET) else None)
            if reading.sheet is not None and kind != "xlsx":
                raise ValueError("it is not an .xlsx workbook, so it has no sheets; leave out --sheet")
            if reading.encoding and kind in ("xlsx", "parquet"):
                raise ValueError("it is not a text file; leave out --encoding")
            if kind == "xlsx":
                source = workbook_source(name, file, reading.sheet, header)
            elif kind == "parquet":
                source = parquet_source(name, file)
            else:
                source = text_source(name, stack.enter_context(as_text(file, reading.encoding)), kind, header)
            if reading.no_header and (source.parquet or not source.is_table):
                raise ValueError("--no-header is for CSV and workbooks; leave it out, or say --format csv")
        yield source


def workbook_source(name: str, file: IO[bytes], sheet: str | None, header: HeaderFinder) -> Source:
    try:
        parts = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile:
        raise ValueError("it is not a whole zip archive, as an .xlsx workbook would be; save it again") from None
    if not any(re.fullmatch(r"xl/workbook\w*\.xml", part.filename) for part in parts):
        raise ValueError("it is a zip archive or an Office document, but no workbook; unpack it, or save it as .xlsx")
    if sum(part.file_size for part in parts) > MAX_WORKBOOK:
        raise ValueError(f"it unpacks to more than the limit of {MAX_WORKBOOK >> 30} GiB; save it as CSV or Parquet")
    require("openpyxl", "reading an .xlsx workbook")
    from nanobatch.jobs.inputs.excel_rows import Workbook

    return Source(name, Workbook(file, sheet, header).read, is_table=True)


def parquet_source(name: str, file: IO[bytes]) -> Source:
    require("pyarrow", "reading Parquet")
    from nanobatch.jobs.inputs.parquet_rows import read_parquet

    return Source(name, lambda: read_parquet(file), is_table=True, parquet=file)


def text_source(name: str, file: IO[str], kind: str | None, header: HeaderFinder) -> Source:
    lines = (line.strip() for line in iter(lambda: file.readline(MAX_RECORD), ""))
    head = "\n".join(islice(filter(None, lines), 3))
    extension = Path(name.lower().removesuffix(".gz")).suffix[1:]
    kind = kind or kind_of(extension, head)
    is_table = kind in ("csv", "tsv")
    reader: Reader = partial(read_csv, header=header) if is_table else choose_reader(kind, head)

    def read() -> Iterator[Record]:
        file.seek(0)
        return reader(file)

    return Source(name, read, is_table)


def kind_of(extension: str, head: str) -> str:
    """`head` has the first few lines that are not blank."""
    named = {"ndjson": "jsonl"}.get(extension, extension if extension in TEXT_FORMATS else None)
    if named is not None and named != "txt":
        return named
    first, second, *_ = *head.split("\n"), ""
    seems = "jsonl" if re.match(r'\[\s*(\{\s*"|".*"\s*[,\]])', head) else kind_of_line(first)
    if extension in FORMATS and named is None and seems == "txt":
        raise ValueError(f"it is named .{extension}, but holds text; fetch or save it again, or say --format txt")
    if named == "txt" and seems != "txt":
        raise ValueError(f"it is named .txt but begins like .{seems}; say --format txt or --format {seems}")
    if named is None and seems == "txt" and (below := kind_of_line(second)) != "txt":
        raise ValueError(f"its first line is text, but the next is like .{below}; say --format txt or --format {below}")
    return seems


def kind_of_line(line: str) -> str:
    if re.match(r'\{\s*"', line) and (line.endswith("}") or len(line) > LONG):
        return "jsonl"
    return "csv" if looks_like_header(line) else "txt"


def choose_reader(kind: str, head: str) -> Reader:
    if kind == "txt":
        return read_text
    # People name both JSON Lines and a JSON array either way, so the content decides between the two.
    first, _, rest = head.partition("\n")
    goes_on = first.endswith(("[", "{", ","))
    if first.startswith("[") and (kind == "json" or goes_on or not rest or len(first) > LONG):
        return read_json_array
    if first == "{" or (kind == "json" and first and (goes_on or first[0] not in '{"')):
        raise ValueError(f"it begins with {first!r:.40}, but must be one JSON array of rows or one JSON row a line")
    return read_json_lines
