from datetime import datetime, timedelta, timezone

import pytest

from speedtrap.analysis.timeline import next_runs
from speedtrap.store.results import RunInfo


def runs_on(days, plan="", trigger="schedule", schedule="", imported=False):
    starts = [(datetime(2025, 1, 1, 7, 5, tzinfo=timezone.utc) + timedelta(day)).isoformat() for day in days]
    return [RunInfo(each, each, plan, trigger, "", imported, "", "", "", "", {}, schedule=schedule) for each in starts]


@pytest.mark.parametrize(
    ("runs", "silent_after"),
    [
        (runs_on([0], "nightly", schedule="0 7 * * *"), {"nightly": "2025-01-03"}),
        (runs_on([2], "nightly", schedule="0 7 * * 1-5"), {"nightly": "2025-01-07"}),
        (
            runs_on([0], "weekly", schedule="0 7 * * 3") + runs_on([9], "nightly", schedule="0 7 * * *"),
            {"weekly": "2025-01-09", "nightly": "2025-01-12"},
        ),
        (
            runs_on([0], "retired", schedule="0 7 * * *") + runs_on([200], "nightly", schedule="0 7 * * *"),
            {"nightly": "2025-07-22"},
        ),
        (runs_on(range(6), trigger="", imported=True), {}),
        (runs_on(range(6), "nightly"), {}),
        (runs_on(range(6), "nightly", "manual", "0 7 * * *"), {}),
    ],
    ids=["daily", "weekdays", "two plans", "retired", "imported", "no cron line", "manual"],
)
def test_when_a_schedule_counts_as_silent(runs, silent_after):
    assert {each.plan: each.silent_after.date().isoformat() for each in next_runs(runs)} == silent_after
