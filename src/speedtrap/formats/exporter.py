"""Writes runs to one file, a run at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO

import msgspec

from speedtrap.formats.common.csv_table import csv_text
from speedtrap.formats.tidy import parquet, tidy_records
from speedtrap.formats.v3 import writer as v3_writer
from speedtrap.store import Store


def write(file: BinaryIO, output_format: str, store: Store, names: Sequence[str]) -> None:
    runs = map(store.read, names)
    if output_format in ("jsonl", "v3"):
        records = tidy_records.records if output_format == "jsonl" else v3_writer.records
        for run in runs:
            file.write(msgspec.json.Encoder().encode_lines(records(run)))
        return
    results = (result for name in names for result in store.results(name))
    metrics = tidy_records.metric_columns(metric for result in results for metric in result.metrics)
    if output_format == "parquet":
        parquet.write(file, runs, metrics)
        return
    file.write(csv_text([[*tidy_records.COLUMNS, *metrics.values()]]).encode())
    for run in runs:
        rows = (tidy_records.flat(record, metrics).values() for record in tidy_records.records(run))
        file.write(csv_text(rows).encode())
