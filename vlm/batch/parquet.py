"""Parquet files, a batch of rows at a time. Importing this module imports pyarrow."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlm.batch.rows import FIELDS, Record, as_text
from vlm.errors import InvalidInput

_GROUP = 8192  # rows
_MISFIT = (pa.ArrowException, OverflowError, TypeError)


def read_rows(path: str) -> Iterator[Record]:
    try:
        with Path(path).open("rb") as file:
            # Small batches, since a row may hold a picture.
            reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in reader.iter_batches(256, use_threads=False):
                yield from batch.to_pylist()
    except pa.ArrowException:
        raise InvalidInput("it is damaged, or not a Parquet file") from None


def write_rows(records: Callable[[], Iterator[Record]], file: IO[bytes]) -> None:
    """Goes through the records twice: first for each column's type. A mixed column is text."""
    types = {name: pa.int64() if name.endswith("tokens") else pa.string() for name in FIELDS}
    mixed: set[str] = set()
    for group in _groups(records()):
        for name in dict.fromkeys(name for record in group for name in record):
            try:
                found = pa.array([record.get(name) for record in group]).type
                types[name] = _wider(types.get(name, found), found)
            except _MISFIT:
                types[name] = pa.string()
                mixed.add(name)
    mixed |= {name for name, kind in types.items() if "struct<>" in str(kind)}  # not in Parquet
    schema = pa.schema({n: pa.string() if n in mixed else kind for n, kind in types.items()})
    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(records()):
            for record in group:
                record.update({n: as_text(record[n]) for n in mixed if record.get(n) is not None})
            writer.write_table(pa.Table.from_pylist(group, schema))


def _wider(one: Any, other: Any) -> Any:
    schemas = [pa.schema({"x": kind}) for kind in (one, other)]
    return pa.unify_schemas(schemas, promote_options="permissive").field("x").type


def _groups(records: Iterator[Record]) -> Iterator[list[Record]]:
    while group := list(islice(records, _GROUP)):
        yield group
