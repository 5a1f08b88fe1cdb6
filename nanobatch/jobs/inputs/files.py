"""Files as people save them: from bytes to numbered lines of text.

A fault of the whole file raises ValueError. A fault of one line gives a Record with an `error`.
"""

import codecs
import gzip
import io
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from typing import IO, Any, cast

MAX_RECORD = 8_000_000  # characters
GZIP, ZIP, PARQUET = b"\x1f\x8b", b"PK\x03\x04", b"PAR1\x15"  # how such files begin
NOT_TEXT = {
    ZIP: "a zip archive or an Office document",
    PARQUET: "a Parquet file",
    b"\xd0\xcf\x11\xe0": "an Office document of the old kind, or one with a password",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
BOMS = {  # UTF-32's first, because they begin like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
BAD_BYTE = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of a byte that is not UTF-8
NOT_UTF8 = "not UTF-8; save the file as UTF-8, or name its encoding: Western Excel's plain CSV is --encoding cp1252"
HAS_NUL = "a NUL byte, so this is binary data or not UTF-8; save the file as text with the UTF-8 encoding"


@dataclass(frozen=True)
class Record:
    line: int  # where it starts in the file, from 1
    data: Any  # as read, in JSON's types; for one that cannot be read, its text
    error: str | None = None
    doubt: str | None = None  # why it may not be what its writer meant, though it can be read
    stored: Any = None  # the row as its table holds it, where `data` has trimmed a cell or made text of a date
    item: int | None = None  # its number in a JSON array, from 1, if others share its line

    @property
    def place(self) -> str:
        """What every message calls the row."""
        return f"line {self.line}" + (f", item {self.item}" if self.item else "")


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """A file, or stdin for "-", that can be read more than once. One that is gzipped is unpacked as it is read."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise OSError(f"cannot read {path}: {error.strerror}; give the path of a file") from None
        if path == "-" or not file.seekable():
            file = stack.enter_context(spooled(file))
        yield cast(IO[bytes], stack.enter_context(gzip.open(file))) if head_of(file).startswith(GZIP) else file


@contextmanager
def spooled(pipe: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        try:
            with open(copy.fileno(), "wb", closefd=False) as writer:
                shutil.copyfileobj(pipe, writer)
        except OSError as error:
            error.add_note(f"piped input is copied to {tempfile.gettempdir()}: give a file, or set TMPDIR")
            raise
        yield copy


def head_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(4096)
    file.seek(0)
    return head


def as_text(file: IO[bytes], encoding: str | None = None) -> IO[str]:
    """Every kind of line end becomes \\n."""
    encoding = encoding or encoding_of(head_of(file))
    return io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")


def encoding_of(head: bytes) -> str:
    for start, kind in NOT_TEXT.items():
        if head.startswith(start):
            raise ValueError(f"it is {kind}, not text; save it as plain text, CSV or JSON Lines")
    for bom, encoding in BOMS.items():
        if head.startswith(bom):
            return encoding
    # Without a BOM, UTF-16 shows in the zero half of each ASCII character, always on the same side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > 1 + len(head) // 8 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def faults_of(name: str, encoding: str | None = None) -> Iterator[None]:
    """Whatever is wrong with a file as a whole becomes a ValueError that names it."""
    try:
        yield
    except UnicodeError:
        if encoding:
            raise ValueError(f"{name} is not {encoding}; give another --encoding, or none for UTF-8") from None
        raise ValueError(f"{name} begins as UTF-16 or UTF-32, but is damaged; save it again as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is a gzip file that is damaged or cut short ({error})") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def read_whole(path: str) -> str:
    """A small file, such as a template."""
    with open_bytes(path) as file, faults_of(path), as_text(file) as text:
        lines = list(read_lines(text))
    for line in lines:
        if line.error:
            raise ValueError(f"{path}, {line.place}: {line.error.partition(', or name')[0]}")
    return "".join(line.data for line in lines)


def read_lines(file: IO[str], refuse_nul: bool = True) -> Iterator[Record]:
    """Every line with its line end, blank ones too. One NUL refuses the whole file, which is probably binary."""
    for number in count(1):
        text = file.readline(MAX_RECORD + 1)
        if not text:
            return
        if refuse_nul and "\0" in text:
            raise ValueError(f"line {number}: {HAS_NUL}")
        if len(text.removesuffix("\n")) > MAX_RECORD:
            start = BAD_BYTE.sub("\ufffd", text[:80])
            yield Record(number, start, f"longer than the limit of {MAX_RECORD:,} characters")
            while text and not text.endswith("\n"):
                text = file.readline(MAX_RECORD)
        elif BAD_BYTE.search(text):
            yield not_utf8(number, text)
        else:
            yield Record(number, text.removeprefix("\ufeff"))  # files that were joined keep their BOMs


def not_utf8(line: int, text: str) -> Record:
    return Record(line, BAD_BYTE.sub("\ufffd", text).rstrip(), NOT_UTF8)


def read_text(file: IO[str], refuse_nul: bool = True) -> Iterator[Record]:
    """Each line that is not blank, less its trailing white space, which nobody can see in an editor."""
    for line in read_lines(file, refuse_nul):
        if line.error or line.data.strip():
            yield Record(line.line, line.data.rstrip(), line.error)


def require(package: str, purpose: str) -> None:
    """Make sure of a package that the base install lacks."""
    try:
        import_module(package)
    except ImportError:
        raise ValueError(f"{purpose} needs {package}: pip install {package}") from None
