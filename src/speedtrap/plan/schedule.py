"""Cron lines, read in UTC as GitHub reads them."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone

from cronsim import CronSim, CronSimError

from speedtrap.core.errors import UserError

# cronsim also knows L, W and #, which GitHub and a plain cron do not.
_FIELD = re.compile(r"([\d*,/-]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|sun|mon|tue|wed|thu|fri|sat)+", re.I)


def check_cron(line: str) -> None:
    fields = line.split()
    try:
        if len(fields) != 5:
            raise CronSimError(f"it has {len(fields)} fields")
        if odd := [field for field in fields if not _FIELD.fullmatch(field)]:
            raise CronSimError(f"cannot read {odd[0]!r}")
        next_slot(line, datetime.now(timezone.utc))
    except (CronSimError, StopIteration, ValueError) as error:
        raise UserError(
            f"the schedule {line!r} is not a cron line: {str(error).replace('Bad', 'bad') or 'it never comes'}. "
            'Write minute, hour, day, month and weekday, like "0 7 * * 1-6".'
        ) from None


def next_slot(line: str, after: datetime) -> datetime:
    return next(CronSim(line, after))


def latest_slot(line: str, now: datetime) -> datetime:
    """Which may be this very minute."""
    return next(CronSim(line, now.replace(microsecond=0) + timedelta(seconds=1), reverse=True))
