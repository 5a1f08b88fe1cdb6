"""What tables of every format share: a header that names the columns, and cells that may set options."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nanobatch.jobs.inputs.files import Record
from nanobatch.request.options import OPTIONS
from nanobatch.request.spellings import ANY_PROMPT_KEY, OPTION_KEYS, RENAMED, TRANSLATED
from nanobatch.request.template import plain_name

PROMPT_COLUMNS = (*ANY_PROMPT_KEY, "conversations")
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def named_rows(rows: Iterator[Record]) -> Iterator[Record]:
    """From lists of cells, the first of which is the header, to dicts."""
    if header := next(rows, None):
        names = column_names(header)
        yield from (row if row.error else with_names(row, names) for row in rows)


def column_names(header: Record) -> list[str]:
    if header.error:
        raise ValueError(f"{header.place}: {header.error}")
    names = [cell_text(cell).strip() for cell in header.data]
    while not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]  # pandas' index has no name
    seen = set()
    for name in names:
        if plain_name(name) in seen:
            cure = "rename one, or add --no-header"
            raise ValueError(f"{header.place} must name the columns, but it has {name!r:.80} twice; {cure}")
        seen.add(plain_name(name))
    return names


def with_names(row: Record, names: list[str]) -> Record:
    cells = row.data
    if len(cells) < len(names) or any(cell != "" for cell in cells[len(names) :]):
        fault = f"{len(cells)} cells, but the header has {len(names)} ({', '.join(names):.200})"
        return replace(row, error=f"{fault}; quote cells that hold the separator")
    return replace(row, data=dict(zip(names, cells, strict=False)), stored=dict(zip(names, row.stored, strict=False)))


def cell_text(value: Any) -> str:
    """A value as a CSV file would hold it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else str(value)


def has_cells(values: Iterable[Any]) -> bool:
    return any(cell_text(value).strip() for value in values)


def typed_row(cells: dict[str, Any]) -> dict[str, Any]:
    """A table's row as a line of JSON would have it. An empty cell is an option that was not given."""
    row: dict[str, Any] = {}
    for column, cell in cells.items():
        name = plain_name(column)
        if name not in OPTION_KEYS and name not in PROMPT_COLUMNS:
            row[column] = cell
        elif isinstance(cell, dict | list):  # Parquet has these
            row[name] = cell
        elif text := cell_text(cell):
            row[name] = typed_cell(RENAMED.get(name, name), text)
    return row


def typed_cell(name: str, cell: str) -> Any:
    """A cell that does not parse stays text, and the option's own check then says what it should have been."""
    if name == "prompt":
        return cell
    kind = OPTIONS[name].metadata["rule"].kind if name in OPTIONS else dict if name in TRANSLATED else list
    with suppress(ValueError, KeyError, RecursionError):
        if kind is bool:
            return TRUTH[cell.strip().lower()]
        if kind is int:
            return int(cell.strip().removesuffix(".0"))  # 12.0 is how pandas writes 12; 1.000 may be a thousand
        if kind is float:
            return float(re.sub(r",(?=\d\d?$)", ".", cell.strip()))  # 0,7 has a decimal comma; 1,234 may not
        if kind is dict or (kind is list and cell.lstrip().startswith("[")):
            return json.loads(cell)
    return with_newlines(cell) if name in ("stop", "reasoning_end") else cell


def with_newlines(text: str) -> str:
    r"""A newline is hard to type in a cell or a shell, so \n stands for one, and \\n for a backslash and an n."""
    return r"\n".join(part.replace(r"\n", "\n") for part in text.split(r"\\n"))
