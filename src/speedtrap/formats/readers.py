"""Tells by its content what a file is, and has it read."""

from __future__ import annotations

import re

from speedtrap.core.errors import UserError
from speedtrap.formats.common.csv_table import CsvTable, NotResults
from speedtrap.formats.common.json_values import Problems, objects
from speedtrap.formats.common.parsed import ParsedRun
from speedtrap.formats.tidy import parquet, tidy_records
from speedtrap.formats.upstream import benchmarks, expected, harness_csv
from speedtrap.formats.upstream.names import PLACEHOLDER, parse_file_name
from speedtrap.formats.v3.reader import V3Reader
from speedtrap.store.imported import Column

_SIDE_FILES = {
    r".*_compilation_metrics\W.*": "compiler phase timings, whose cells shift when a phase is skipped",
    r"(.*(performance|accuracy|speedup).*|inductor)_graph_breaks\W.*": (
        "a list of graph break reasons, whose counts are in the main file"
    ),
    r"lookup\.csv": "an archive's list of its folders",
    rf"inductor_{PLACEHOLDER}_.*": "a placeholder: upstream copied the cudagraphs file under this name",
}
_JSON = (".json", ".jsonl", ".ndjson")
# Enough to tell a broken result file from one that is none of our business.
_SIGNS_OF_RESULTS = re.compile(
    rb'speedup|accuracy|batch.size|"metric"|"benchmark"|"workload"|actual|instruction', re.IGNORECASE
)


def read(name: str, content: bytes, problems: Problems, stated: Column | None = None) -> list[ParsedRun]:
    """Raises NotResults for a file that holds none, and another UserError for a broken one."""
    for pattern, reason in _SIDE_FILES.items():
        if re.fullmatch(pattern, name.lower()):
            raise NotResults(reason)
    if name.lower().endswith(".parquet"):
        return parquet.read(content)
    try:
        if not content.strip():
            raise UserError("it is empty.")
        if name.lower().endswith(_JSON) or content.lstrip()[:2] in (b'{"', b"[{"):
            return _read_json(content, problems)
        if not (runs := [run for run in _read_csv(name, CsvTable(content), stated) if run.sheets]):
            raise UserError("it has a header and no rows.")
        return runs
    except NotResults:
        raise
    except UserError as error:
        if parse_file_name(name).compiler or _SIGNS_OF_RESULTS.search(content[:20_000].replace(b"\0", b"")):
            raise
        problems.clear()
        raise NotResults(f"not a result file: {str(error).rstrip('.')}", ours=False) from None


def _read_json(content: bytes, problems: Problems) -> list[ParsedRun]:
    records, cells = V3Reader(problems), tidy_records.TidyReader()
    without_metric = 0
    for line, item in objects(content, problems):
        if isinstance(item, dict) and "metric" in item:
            records.add(line, item)
        elif isinstance(item, dict) and tidy_records.is_record(item):
            try:
                cells.add(item)
            except UserError as error:
                problems.add(line, error)
        else:
            without_metric += 1
    if found := records.found() + cells.found():
        return found
    if problems:
        raise problems.pop(0)
    raise NotResults(f"JSON in which none of the {without_metric} records has a metric", ours=False)


def _read_csv(name: str, table: CsvTable, stated: Column | None) -> list[ParsedRun]:
    if header := table.header(tidy_records.is_record):
        return tidy_records.read_csv(table, header)
    if header := benchmarks.find_gpt_fast_header(table):
        return benchmarks.read_gpt_fast(table, header)
    file_name = parse_file_name(name)
    if harness_csv.is_harness_file(table):
        return [harness_csv.read(table, file_name, stated)]
    if table.header(lambda words: "compiler" in words):
        raise NotResults(
            "a summary, which `speedtrap export --format runner --out DIR` computes again from the raw files"
        )
    if expected.find_header(table) or benchmarks.named_figures(table, 4):
        raise NotResults("expected results, not measured ones: pass it to `speedtrap check --expected`")
    if benchmarks.named_figures(table, 3):
        return benchmarks.read_named_figures(table)
    line = table.rows[0].number if table.rows else 1
    raise UserError(f"line {line}: no header that speedtrap knows, such as dev,name,batch_size,speedup.")
