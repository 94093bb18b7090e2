"""Holds a script's figures against its own clock in a plain run: `own_clock.py [--rounds N] -- COMMAND...`.

The script must print each step's time, as `time 12.3ms` or `Time: 0.012s`. Both start from an empty compile cache.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time

import psutil
from common import speedtrap_run

STEP_TIME = re.compile(r"time:? ([\d.]+) ?(m?s)", re.IGNORECASE)
STEADY_S = 4


def plain_run(command: list[str]) -> tuple[float, float, float]:
    """Seconds of a step, of compiling, and from the start until it has compiled."""
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "PYTHONUNBUFFERED": "1"}
        start, compiled_at, steps = time.perf_counter(), 0.0, list[float]()
        process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert process.stdout
        for found in filter(None, map(STEP_TIME.search, process.stdout)):
            steps.append(float(found[1]) / (1e3 if found[2] == "ms" else 1))
            if len(steps) == 1 or steps[-1] > 1:
                compiled_at = time.perf_counter()
            elif time.perf_counter() - compiled_at > STEADY_S:
                break
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                member.send_signal(signal.SIGKILL)
        process.wait()
    step = statistics.median(steps)
    return step, sum(seconds - step for seconds in steps if seconds > 1), compiled_at - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    for _ in range(arguments.rounds):
        step_s, compile_s, ready_s = plain_run(arguments.command)
        seconds, [outcome] = speedtrap_run("--device", "cpu", "--", *arguments.command)
        metrics = outcome["metrics"]
        print(
            f"{outcome['status']}; step {metrics['latency_ms']:.3g} ms,",
            f"{metrics['latency_ms'] / 1e3 / step_s:.3f} of its own clock;",
            f"compile {metrics['compile_s']:.3g} s, {metrics['compile_s'] / compile_s:.3f};",
            f"answered in {seconds:.0f} s, where twice its start and compile plus 30 s is {2 * ready_s + 30:.0f} s",
        )


if __name__ == "__main__":
    main()
