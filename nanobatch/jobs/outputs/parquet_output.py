"""Results as a Parquet file. Columns that came from Parquet pass through as they are; the rest get a type to fit."""

import json
import re
from collections.abc import Generator, Iterator
from datetime import date, datetime
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from nanobatch.jobs.inputs.parquet_rows import BATCH, as_json, read_batches, values_of
from nanobatch.jobs.inputs.tables import cell_text
from nanobatch.jobs.outputs.columns import Table

LISTS_COLUMNS = re.compile(b"spark|schema")  # in a key of the metadata; Spark and Avro would not see our new columns
GROUP_BYTES = 2**25  # of a row group
MAX_DEPTH = 8  # of lists and objects in a column; readers have limits of their own
SCALARS = {
    bool: pyarrow.bool_(),
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    str: pyarrow.string(),
    date: pyarrow.date32(),
    datetime: pyarrow.timestamp("us"),
}
# A column's shape is None while it has no values, a type, [its items' shape], {key: shape}, or else MIXED.
MIXED, HUGE = "mixed", "a whole number that a float cannot hold"


def widen(shape: Any, value: Any, depth: int = 0) -> Any:
    """The shape that has room for this value too."""
    if value is None or shape == MIXED:
        return shape
    if isinstance(value, list) and isinstance(shape, list | None) and depth < MAX_DEPTH:
        [inner] = shape or [None]
        for item in value:
            inner = widen(inner, item, depth + 1)
        return MIXED if inner == MIXED else [inner]
    if isinstance(value, dict) and isinstance(shape, dict | None) and depth < MAX_DEPTH:
        if not value or value.keys() != (shape or value).keys():
            return MIXED
        fields = {key: widen(shape and shape[key], value[key], depth + 1) for key in shape or value}
        return MIXED if MIXED in fields.values() else fields
    kind = type(value)
    if kind is int and abs(value) > 2**53:
        return HUGE if shape in (None, int, HUGE) and -(2**63) <= value < 2**63 else MIXED
    if shape in (None, kind):
        return kind if kind in SCALARS else MIXED
    return HUGE if (shape, kind) == (HUGE, int) else float if shape in (int, float) and kind in (int, float) else MIXED


def arrow_type(shape: Any) -> Any:
    if isinstance(shape, list):
        return pyarrow.list_(arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pyarrow.struct([(encodable(key), arrow_type(inner)) for key, inner in shape.items()])
    return SCALARS[int if shape == HUGE else str if shape in (None, MIXED) else shape]


def as_array(values: list[Any], shape: Any) -> Any:
    """Values that share no type are written as text."""
    if shape == MIXED:
        values = [None if value is None else cell_text(value) for value in values]
    return pyarrow.array(encodable(values), arrow_type(shape))


def encodable(value: Any) -> Any:
    """JSON can hold half a surrogate pair, and UTF-8 cannot."""
    if isinstance(value, list):
        return list(map(encodable, value))
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def batches(table: Table) -> Iterator[Any]:
    names, source = table.columns.names, table.parquet
    shapes: list[Any] = [None] * len(names)
    for _, _, row in table.rows():
        shapes = [widen(shape, value) for shape, value in zip(shapes, row, strict=True)]
    types = {at: table.types[names[at]] for at in table.columns.of_readers()}

    groups = ([row for _, _, row in samples] for _, samples in groupby(table.rows(), key=lambda row: row[0]))
    originals = read_batches(source) if source else iter([])
    while some := list(islice(groups, BATCH if (original := next(originals, None)) is None else original.num_rows)):
        passed = set() if original is None else set(original.schema.names)
        arrays, fields = [], []
        for at, name in enumerate(names):
            if original is not None and name in passed:
                arrays.append(repeated(original[name], list(map(len, some))))
                fields.append(original.schema.field(name))
                continue
            values = [row[at] for samples in some for row in samples]
            arrays.append(pyarrow.array(values, types[at]) if at in types else as_array(values, shapes[at]))
            fields.append(pyarrow.field(encodable(name), arrays[-1].type))
        metadata = {} if original is None else original.schema.metadata or {}
        metadata = {key: value for key, value in metadata.items() if not LISTS_COLUMNS.search(key)}
        yield pyarrow.record_batch(arrays, schema=pyarrow.schema(fields, metadata))


def repeated(column: Any, counts: list[int]) -> Any:
    """Each value once for each sample. pyarrow's `take` cannot do that to the string views that polars writes."""
    if max(counts) == 1:
        return column.slice(0, len(counts))
    return pyarrow.concat_arrays([column.slice(at, 1) for at, count in enumerate(counts) for _ in range(count)])


def write_parquet(table: Table, path: Path) -> None:
    pieces = batches(table)
    held = [next(pieces)]
    schema, size = held[0].schema, 0
    # Through Python's own file, so that a full disk is an OSError with its number.
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in pieces:
            if (size := size + held[-1].nbytes) > GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(held))
                held, size = [], 0
            held.append(batch)
        writer.write_table(pyarrow.Table.from_batches(held))


def read_parquet_output(path: Path, types: dict[str, Any]) -> Generator[list[Any], None, None]:
    """The header, and then each row. The columns' types go into `types`."""
    with path.open("rb") as file:
        for number, batch in enumerate(read_batches(file)):
            if number == 0:
                types |= zip(batch.schema.names, batch.schema.types, strict=True)
                yield batch.schema.names
            yield from map(list, zip(*map(values_of, batch.columns), strict=True))


def as_shown(value: Any, kind: Any) -> str:
    """What is left of a value in a column of this type. There 1 may have become 1.0, and keys changed places."""
    value = encodable(as_json(value))
    if kind is None or "string" in str(kind).partition("<")[0] or not isinstance(value, float | dict | list):
        return cell_text(value)
    plain = json.loads(json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return cell_text(value) and json.dumps(plain, sort_keys=True)
