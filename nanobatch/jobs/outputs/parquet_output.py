"""Results as a Parquet file. Columns that came from Parquet pass through as they are; the rest get a type to fit."""

from collections.abc import Generator, Iterator
from datetime import date, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from nanobatch.jobs.inputs.parquet_rows import BATCH, read_batches
from nanobatch.jobs.inputs.tables import cell_text
from nanobatch.jobs.outputs.joining import Table
from nanobatch.jobs.results import rows_digest

DIGEST = b"nanobatch.prompts"  # in the file's metadata, for --resume to know which prompts it answers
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
    source = table.prompts.source.parquet
    kept = len(table.inputs) if source else 0  # the columns that pass through
    shapes: list[Any] = [None] * (len(table.names) - kept)
    for row in chain.from_iterable(table.groups()):
        shapes = [widen(shape, value) for shape, value in zip(shapes, row[kept:], strict=True)]

    groups, originals = table.groups(), read_batches(source) if source else iter([])
    while some := list(islice(groups, BATCH if (original := next(originals, None)) is None else original.num_rows)):
        columns = list(zip(*chain.from_iterable(some), strict=True))[kept:]
        arrays = [as_array(list(values), shape) for values, shape in zip(columns, shapes, strict=True)]
        fields = [
            pyarrow.field(encodable(name), array.type) for name, array in zip(table.names[kept:], arrays, strict=True)
        ]
        metadata = None
        if original is not None:
            picks = [at for at, samples in enumerate(some) for _ in samples]
            original = original.slice(0, len(some)) if len(picks) == len(some) else original.take(picks)
            arrays, fields = [*original.columns, *arrays], [*original.schema, *fields]
            metadata = original.schema.metadata
        yield pyarrow.record_batch(arrays, schema=pyarrow.schema(fields, metadata))


def write_parquet(table: Table, path: Path) -> None:
    pieces = batches(table)
    held = [next(pieces)]
    schema, size = held[0].schema, 0
    schema = schema.with_metadata((schema.metadata or {}) | {DIGEST: rows_digest(table.prompts.hashes)})
    # Through Python's own file, so that a full disk is an OSError with its number.
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in pieces:
            if (size := size + held[-1].nbytes) > GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(held))
                held, size = [], 0
            held.append(batch)
        writer.write_table(pyarrow.Table.from_batches(held))


def read_parquet_output(path: Path, n_inputs: int, digest: str) -> Generator[list[Any], None, None]:
    """The header, and then each row with None for its input's cells. ValueError if it answers other prompts."""
    with path.open("rb") as file:
        for number, batch in enumerate(read_batches(file)):
            if (batch.schema.metadata or {}).get(DIGEST) != digest.encode():
                raise ValueError("these are other prompts")
            if number == 0:
                yield batch.schema.names
            for values in zip(*(column.to_pylist() for column in batch.columns[n_inputs:]), strict=True):
                yield [None] * n_inputs + list(values)
