"""Rows of JSON: one on each line, or the items of one array."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from nanobatch.jobs.inputs import files
from nanobatch.jobs.inputs.files import BAD_BYTE, HAS_NUL, Record, not_utf8, read_text

MAX_NESTING = 200  # far enough below Python's recursion limit that what we read can be written again
SPACE = re.compile(r"\s*")


def read_json_lines(file: IO[str]) -> Iterator[Record]:
    for line in read_text(file, refuse_nul=False):  # a line that parses is sound, whatever the others hold
        try:
            yield line if line.error else json_record(line.line, line.data, json.loads(line.data))
        except (ValueError, RecursionError) as error:
            yield Record(line.line, line.data, HAS_NUL if "\0" in line.data else json_fault(error))


def read_json_array(file: IO[str]) -> Iterator[Record]:
    """Item by item, as json.load would hold the whole file. Past a syntax error no item can be told from the next."""
    decoder, most = json.JSONDecoder(), files.MAX_RECORD
    text, at, line = "", 0, 1  # a piece of the file, our place in it, and the line of that place

    def read_on(size: int) -> bool:
        nonlocal text, at
        more = file.read(size)
        if "\0" in more:
            raise ValueError(f"it holds {HAS_NUL}")
        text, at = text[at:] + more, 0
        return bool(more)

    def skip(size: int) -> None:
        """Move past that many characters, and the white space after them."""
        nonlocal at, line
        while space := SPACE.match(text, at + size):
            line += text.count("\n", at, space.end())
            at, size = space.end(), 0
            if at < len(text) or not read_on(4096):
                return

    skip(0)
    skip(len("["))
    item, line_before = 0, line
    while not text.startswith("]", at):
        if len(text) - at < 1024:  # the first half of a number would parse as a whole one
            read_on(4096)
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if (held := len(text) - at) >= most:
                raise ValueError(f"line {line}: not valid JSON, or longer than {most:,} characters") from None
            below = text.count("\n", at, getattr(error, "pos", at))
            if read_on(min(held + 1, most - held)):  # perhaps the item goes on
                continue
            raise ValueError(f"line {line + below}: {json_fault(error)}") from None
        item += 1
        yield replace(json_record(line, text[at:end], value), item=item if line == line_before else None)
        line_before = line
        skip(end - at)
        if text.startswith(",", at):
            skip(1)
        elif not text.startswith("]", at):
            raise ValueError(f"line {line}: not valid JSON: a comma or the array's closing ] is missing")
    skip(len("]"))
    if at < len(text):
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
