"""A run as the folder that upstream's runner.py would have left."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

import msgspec

from speedtrap.core.cell import Cell, Outcome, Row
from speedtrap.core.errors import UserError
from speedtrap.core.run import Run
from speedtrap.formats.upstream import benchmarks, harness_csv
from speedtrap.formats.upstream.names import compiler_of, file_stem
from speedtrap.formats.upstream.rows import rows_of
from speedtrap.formats.upstream.summaries import summary_files
from speedtrap.store.imported import Column, Facts
from speedtrap.system.disk import publish

MANIFEST = "speedtrap-run.json"


class Manifest(msgspec.Struct):
    """What upstream's files have no place for, so that importing the folder brings it back."""

    facts: Facts
    files: dict[str, Column]


def read_manifest(content: bytes) -> Manifest:
    try:
        return msgspec.json.decode(content, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(
            f"the {MANIFEST} beside it is damaged ({error}). Export the run again, or delete that."
        ) from None


def _unused(name: str, taken: dict[str, Column]) -> str:
    numbered = (f"{name.removesuffix('.csv')}.{number}.csv" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)


def write(run: Run, folder: Path) -> list[Outcome]:
    """Returns the outcomes that these files cannot hold."""
    manifest = Manifest(Facts.of(run), {})
    sheets: dict[tuple[Column, str, str], list[tuple[Cell, Row]]] = {}
    others = []
    for outcome, rows in rows_of(run):
        if any(not row.test for row in rows):
            others.append(outcome)
        for row in (row for row in rows if row.test):
            compiler = row.compiler or compiler_of(outcome.cell.config, ci=False)
            sheets.setdefault((Column.of(outcome.cell), compiler, row.test), []).append((outcome.cell, row))

    texts: dict[str, str] = {}
    groups: dict[tuple[str, str], dict[str, dict[str, dict[str, list[Row]]]]] = {}
    for (column, compiler, test), lines in sheets.items():
        stem = re.sub(r"[^\w-]", "-", file_stem(compiler, column, manifest.facts.machine))[:200]
        name = _unused(f"{stem}_{test}.csv", manifest.files)
        columns = harness_csv.columns_of([row for _, row in lines])
        texts[name], manifest.files[name] = harness_csv.text_of(columns, harness_csv.lines_of(columns, lines)), column
        group = groups.setdefault((column.suite, f"{column.dtype}_{column.mode}_{column.device}"), {})
        for cell, row in lines:
            group.setdefault(compiler, {}).setdefault(test, {}).setdefault(cell.workload, []).append(row)
    if sheets:
        texts |= summary_files(groups)
    if generated := [outcome for outcome in others if outcome.cell.suite == benchmarks.GPT_FAST_SUITE]:
        texts[benchmarks.GPT_FAST_FILE] = benchmarks.gpt_fast_text(generated, manifest.facts.machine)

    if texts:
        _clear(folder)
        publish(folder / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    return [outcome for outcome in others if outcome.cell.suite != benchmarks.GPT_FAST_SUITE]


def _clear(folder: Path) -> None:
    """Only of what an earlier export wrote: the folder could be the very archive that was imported."""
    if (folder / MANIFEST).exists():
        earlier = read_manifest((folder / MANIFEST).read_bytes()).files
        for path in folder.iterdir():
            if path.name in earlier:
                path.unlink()
    elif any(folder.glob("*.csv")):
        raise UserError(f"{folder} holds CSV files that speedtrap did not write. Choose another --out.")
