"""How often the search is right, beside upstream's rule, in simulation.

    python benchmarks/bisect_rates.py [--workload] [SEARCHES] [NAME]...

With --workload it searches as for a workload's latency: in pairs, and first where the generated code changes.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections import Counter

from bisect_scenarios import FURTHER, STANDARD, WITH_CODE, History

SCENARIOS = STANDARD | FURTHER | WITH_CODE


def upstream(history: History) -> list[range]:
    """One run a commit, which is bad if it fails, or is more than 10% from one run of the good end either way."""
    baseline = history.run(0)

    def is_bad(value: float) -> bool:
        return bool(value) if history.scenario.fails else max(value / baseline, baseline / value) > 1.1

    good, bad, skipped = 0, history.commits - 1, set()
    if not is_bad(history.run(bad)):
        return []
    while untried := [commit for commit in range(good + 1, bad) if commit not in skipped]:
        commit = untried[len(untried) // 2]
        if (value := history.run(commit)) is None:
            skipped.add(commit)
        else:
            good, bad = (good, commit) if is_bad(value) else (commit, bad)
    return [range(good + 1, bad + 1)]


def row(name: str, searches: int, as_workload: bool) -> str:
    cells = [name]
    for rule in (upstream, functools.partial(History.search, as_workload=as_workload)):
        histories = [History(SCENARIOS[name], f"{name} {seed}") for seed in range(searches)]
        start = time.process_time()
        grades = Counter(history.grade(rule(history)) for history in histories)
        cells.append(f"{grades['right'] / searches:.1%}, {grades['wrong'] / searches:.1%}")
    runs = sum(history.runs for history in histories)
    cells += [f"{sum(len(history.built) for history in histories) / searches:.1f}", f"{runs / searches:.0f}"]
    return f"| {' | '.join(cells)} | {(time.process_time() - start) / runs * 1e3:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", action="store_true")
    parser.add_argument("searches", type=int, nargs="?", default=1000)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    figures = [name for name, scenario in SCENARIOS.items() if not scenario.fails]
    print("| Scenario | Upstream: right, wrong blame | speedtrap: right, wrong blame | Builds | Runs | ms a run |")
    print("| --- | --- | --- | --: | --: | --: |")
    for scenario_name in arguments.names or (figures if arguments.workload else STANDARD | FURTHER):
        print(row(scenario_name, arguments.searches, arguments.workload), flush=True)
