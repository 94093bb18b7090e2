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
        encoder = msgspec.json.Encoder()
        for run in runs:
            file.write(
                encoder.encode_lines(tidy_records.records(run) if output_format == "jsonl" else v3_writer.records(run))
            )
        return
    metrics = tidy_records.metric_columns(
        metric for name in names for each in store.results(name) for metric in each.metrics
    )
    if output_format == "parquet":
        parquet.write(file, runs, metrics)
        return
    file.write(csv_text([[*tidy_records.COLUMNS, *metrics.values()]]).encode())
    for run in runs:
        file.write(csv_text(tidy_records.flat(record, metrics) for record in tidy_records.records(run)).encode())
