"""How often the search is right, beside upstream's rule, in simulation: bisect_rates.py [SEARCHES] [NAME]..."""

from __future__ import annotations

import sys
import time
from collections import Counter

from bisect_scenarios import FURTHER, STANDARD, History

from speedtrap.bisect.search.failure_noise import Failures
from speedtrap.bisect.search.figure_noise import Figures
from speedtrap.bisect.search.locator import Search


def ours(history: History) -> list[range]:
    scenario = history.scenario
    model = Failures() if scenario.fails else Figures(scenario.threshold, 1)
    found = Search(history.commits, history.run, history.build_cost, model).find()
    return [range(step.good + 1, step.bad + 1) for step in found.steps]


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


def row(name: str, searches: int) -> str:
    cells = [name]
    for rule in (upstream, ours):
        histories = [History((STANDARD | FURTHER)[name], f"{name} {seed}") for seed in range(searches)]
        start = time.process_time()
        grades = Counter(history.grade(rule(history)) for history in histories)
        cells.append(f"{grades['right'] / searches:.1%}, {grades['wrong'] / searches:.1%}")
    runs = sum(history.runs for history in histories)
    cells += [f"{sum(len(history.built) for history in histories) / searches:.1f}", f"{runs / searches:.0f}"]
    return f"| {' | '.join(cells)} | {(time.process_time() - start) / runs * 1e3:.2f} |"


if __name__ == "__main__":
    print("| Scenario | Upstream: right, wrong blame | speedtrap: right, wrong blame | Builds | Runs | ms a run |")
    print("| --- | --- | --- | --: | --: | --: |")
    for scenario_name in sys.argv[2:] or STANDARD | FURTHER:
        print(row(scenario_name, int(sys.argv[1]) if sys.argv[1:] else 1000), flush=True)
