"""Tidy records as Parquet."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

from speedtrap.core.errors import UserError
from speedtrap.core.run import Run
from speedtrap.formats.common.csv_table import errors_in
from speedtrap.formats.common.parsed import ParsedRun
from speedtrap.formats.tidy import tidy_records

_MOST_ROWS = 2_000_000
_MOST_BYTES = 1 << 30


def _pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("Parquet needs pyarrow. Run `pip install pyarrow`, or use CSV.") from None
    return pyarrow


def write(file: BinaryIO, runs: Iterable[Run], metrics: Mapping[str, str]) -> None:
    arrow = _pyarrow()
    kinds = dict.fromkeys(tidy_records.TEXT_COLUMNS, arrow.string()) | {"batch_size": arrow.int64()}
    schema = arrow.schema(kinds | dict.fromkeys(metrics.values(), arrow.float64()))
    with arrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for run in runs:
            rows = [tidy_records.flat(record, metrics) for record in tidy_records.records(run)]
            writer.write_table(arrow.Table.from_pylist(rows, schema))


def read(content: bytes) -> list[ParsedRun]:
    arrow, reader = _pyarrow(), tidy_records.TidyReader()
    try:
        file = arrow.parquet.ParquetFile(arrow.BufferReader(content))
        if not tidy_records.is_record(file.schema_arrow.names):
            raise UserError("it has no columns `workload` and `status`, as `speedtrap export` writes them.")
        size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        if file.metadata.num_rows > _MOST_ROWS or size > _MOST_BYTES:
            raise UserError(
                f"it holds over {_MOST_ROWS:,} rows or {_MOST_BYTES >> 30} GiB. Export fewer runs at a time."
            )
        rows = (row for batch in file.iter_batches(4096) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            with errors_in(f"row {number}"):
                reader.add(tidy_records.nested(row))
    except (arrow.ArrowException, OSError) as error:
        raise UserError(f"this is not a whole Parquet file ({error}). Copy it again.") from None
    return reader.found()
