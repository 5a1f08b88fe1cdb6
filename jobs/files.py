"""Text and JSON files as people save them, read one record at a time.

A fault of the whole file raises ValueError. A fault of one line gives a Record with an `error`.
"""

import codecs
import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import IO, Any

MAX_RECORD = 8_000_000  # characters
MAX_NESTING = 200  # far enough below Python's recursion limit that what we read can be written again
BOMS = {  # UTF-32's first, because they begin like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
BAD_BYTE = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of a byte that is not UTF-8


@dataclass(frozen=True)
class Record:
    line: int  # where it starts in the file, from 1
    data: Any  # as read; for one that cannot be read, its text
    error: str | None = None


@contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    """A file, or stdin for "-", as text that can be read more than once. Every kind of line end becomes \\n."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise OSError(f"cannot read {path}: {error.strerror}; give the path of a text file") from None
        if path == "-" or not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        file.seek(0)
        encoding = encoding_of(file.read(4096), path)
        file.seek(0)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        yield stack.enter_context(io.TextIOWrapper(file, encoding, errors))


def encoding_of(head: bytes, path: str) -> str:
    for start, kind in NOT_TEXT.items():
        if head.startswith(start):
            raise ValueError(f"{path} is {kind}; unpack it, or save it as plain text, CSV or JSON Lines")
    for bom, encoding in BOMS.items():
        if head.startswith(bom):
            return encoding
    # Without a BOM, UTF-16 shows in the zero half of each ASCII character, always on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > 1 + len(head) // 8 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_whole(path: str) -> str:
    """A small file, such as a template."""
    with open_text(path) as file:
        lines = list(read_lines(file))
    for line in lines:
        if line.error:
            raise ValueError(f"{path}, line {line.line}: {line.error}")
    return "".join(line.data for line in lines)


def read_lines(file: IO[str]) -> Iterator[Record]:
    """Every line with its line end, blank ones too."""
    for number in count(1):
        text = file.readline(MAX_RECORD + 1)
        if not text:
            return
        if len(text.removesuffix("\n")) > MAX_RECORD:
            yield Record(number, without_bad_bytes(text[:80]), f"longer than the limit of {MAX_RECORD:,} characters")
            while text and not text.endswith("\n"):
                text = file.readline(MAX_RECORD)
        elif BAD_BYTE.search(text):
            yield not_utf8(number, text)
        else:
            yield Record(number, text.removeprefix("\ufeff"))  # files that were joined keep their BOMs


def without_bad_bytes(text: str) -> str:
    return BAD_BYTE.sub("\ufffd", text)


def not_utf8(line: int, text: str) -> Record:
    return Record(line, without_bad_bytes(text).rstrip(), "not UTF-8; save the file with the UTF-8 encoding")


def read_text(file: IO[str]) -> Iterator[Record]:
    """Each line that is not blank, less its trailing white space, which nobody can see in an editor."""
    for line in read_lines(file):
        if line.error or line.data.strip():
            yield Record(line.line, line.data.rstrip(), line.error)


def read_json_lines(file: IO[str]) -> Iterator[Record]:
    for line in read_text(file):
        try:
            yield line if line.error else json_record(line.line, line.data, json.loads(line.data))
        except (ValueError, RecursionError) as error:
            yield Record(line.line, line.data, json_fault(error))


def read_json_array(file: IO[str]) -> Iterator[Record]:
    """The items of one array, without holding all of it. Past a syntax error no item can be told from the next."""
    decoder = json.JSONDecoder()
    text, line = "", 1  # what is read but not yet used, and the line that it starts on

    def drop(size: int) -> None:
        """Move past that many characters, and the white space after them."""
        nonlocal text, line
        while True:
            rest = text[size:].lstrip()
            line += text.count("\n", 0, len(text) - len(rest))
            text, size = rest or file.read(4096), 0
            if rest or not text:
                return

    drop(0)
    drop(len("["))
    while not text.startswith("]"):
        if len(text) < 1024:  # the first half of a number would pass for a whole one
            text += file.read(4096)
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError) as error:
            if len(text) >= MAX_RECORD:
                raise ValueError(f"line {line}: not valid JSON, or longer than {MAX_RECORD:,} characters") from None
            if more := file.read(min(len(text) + 1, MAX_RECORD - len(text))):  # perhaps the item goes on
                text += more
                continue
            raise ValueError(f"line {line + getattr(error, 'lineno', 1) - 1}: {json_fault(error)}") from None
        yield json_record(line, text[:end], value)
        drop(end)
        if text.startswith(","):
            drop(1)
        elif not text.startswith("]"):
            raise ValueError(f"line {line}: not valid JSON: a comma or the array's closing ] is missing")
    drop(len("]"))
    if text:
        raise ValueError(f"line {line}: text follows the end of the JSON array; keep one array, or one row a line")


def json_record(line: int, text: str, value: Any) -> Record:
    if BAD_BYTE.search(text):
        return not_utf8(line, text)
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return Record(line, value)
        level = [item for items in nested for item in items]
    return Record(line, text, json_fault(RecursionError()))


def json_fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"JSON nested more than {MAX_NESTING} deep"
    return f"not valid JSON: {error.msg.removesuffix(' at') if isinstance(error, json.JSONDecodeError) else error}"
