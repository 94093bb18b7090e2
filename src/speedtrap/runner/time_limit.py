"""When a run must stop, so that its results are saved before its job is killed."""

from __future__ import annotations

import os
import time

JOB_STARTED = "SPEEDTRAP_JOB_STARTED"
"""In seconds since 1970. A job that sets it has its build and its wait for the device counted too."""
_MARGIN_SHARE = 0.05
_MOST_MARGIN_S = 600


def seconds_left(limit_minutes: float, spent_s: float) -> float:
    if (job_started := os.environ.get(JOB_STARTED, "")).isdecimal():
        spent_s = time.time() - int(job_started)
    limit_s = limit_minutes * 60
    return max(limit_s - min(limit_s * _MARGIN_SHARE, _MOST_MARGIN_S) - spent_s, 0)
