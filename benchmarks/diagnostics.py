"""What recording the diagnostics costs a run, in wall time and in stored bytes.

Usage: python benchmarks/diagnostics.py [ARGUMENTS OF speedtrap run]
"""

from __future__ import annotations

import json
import sys

from common import speedtrap_run


def size(value: object) -> int:
    return len(json.dumps(value, separators=(",", ":")))


def main() -> None:
    wall, outcomes = speedtrap_run(*sys.argv[1:])
    for outcome in outcomes:
        added = size({name: outcome.pop(name) for name in ("diagnostics", "code_hash")})
        seconds = outcome["seconds"]
        print(
            f"{outcome['cell']['workload']}: {seconds.get('explain', 0):.3f} s of {seconds['total']:.1f} s; "
            f"{added} bytes beside {size(outcome)}"
        )
    print(f"{sum(outcome['seconds'].get('explain', 0) for outcome in outcomes) / wall:.2%} of the run's {wall:.0f} s")


if __name__ == "__main__":
    main()
