"""The four summary files of upstream's runner.py, by its own formulas. They are for reconciling, not for judging."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from speedtrap.core.cell import Row
from speedtrap.formats.common.csv_table import csv_text
from speedtrap.plan.tags import DASHBOARD_SUITES
from speedtrap.store.imported import ACCURACY, PERFORMANCE

FILES = ("passrate.csv", "geomean.csv", "comp_time.csv", "memory.csv")
Tests = Mapping[str, Mapping[str, Sequence[Row]]]
"""One compiler's rows for one suite, by test and model."""

_PASSING = {"pass", "pass_due_to_skip"}
_DROPPED = {"model_fail_to_load", "eager_fail_to_run"}


def _verdicts(tests: Tests, model: str) -> set[object]:
    return {row.values.get("accuracy") for row in tests.get(ACCURACY, {}).get(model, ())}


def _positive(tests: Tests, models: Sequence[str], column: str) -> list[float]:
    found = []
    for model in models:
        verdicts = _verdicts(tests, model)
        if ACCURACY not in tests or (verdicts and verdicts <= _PASSING):
            values = [row.values.get(column, 0) for row in tests[PERFORMANCE][model]]
            if min(numbers := [0 if isinstance(value, str) else value for value in values]) > 0:
                found.append(statistics.median(numbers))
    return found


def _cells(tests: Tests, models: Sequence[str]) -> tuple[str, ...]:
    speedups, compiles, ratios = (
        _positive(tests, models, column) for column in ("speedup", "compilation_latency", "compression_ratio")
    )
    return (
        f"{round(100 * len(speedups) / max(len(models), 1))}%, {len(speedups)}/{len(models)}",
        f"{statistics.geometric_mean(max(speedup, 1) for speedup in speedups):.2f}x" if speedups else "0.0x",
        f"{statistics.fmean(compiles):.2f}" if compiles else "0.0",
        f"{statistics.fmean(ratios):.2f}x" if ratios else "0.0x",
    )


def summary_files(groups: Mapping[tuple[str, str], Mapping[str, Tests]]) -> dict[str, str]:
    """From the rows by suite and setting (dtype, mode and device), then by compiler."""
    several = len({setting for _, setting in groups}) > 1
    cells: dict[str, dict[str, tuple[str, ...]]] = {}
    for (suite, setting), compilers in groups.items():
        timed = {compiler: tests for compiler, tests in compilers.items() if PERFORMANCE in tests}
        models = [
            model
            for model in sorted({model for tests in timed.values() for model in tests[PERFORMANCE]})
            if all(model in tests[PERFORMANCE] and not _verdicts(tests, model) & _DROPPED for tests in timed.values())
        ]
        for compiler, tests in timed.items():
            cells.setdefault(f"{compiler}_{setting}" if several else compiler, {})[suite] = _cells(tests, models)
    suites = list(dict.fromkeys([*DASHBOARD_SUITES, *(suite for row in cells.values() for suite in row)]))
    order = sorted(cells, key=lambda compiler: (compiler != "eager", compiler))
    return {
        name: csv_text(
            [["", "Compiler", *suites]]
            + [
                [row, row, *(cells[row][suite][index] if suite in cells[row] else "" for suite in suites)]
                for row in order
            ]
        )
        for index, name in enumerate(FILES)
    }
