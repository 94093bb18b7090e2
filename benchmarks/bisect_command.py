"""The scenarios through the command line, on real git repositories: bisect_command.py [SEARCHES] [NAME]...

Each commit holds a file with its number. The command reads it, and asks this process for a made-up figure.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from bisect_scenarios import COMMITS, FURTHER, STANDARD, History

_COMMAND = 'cat number > "$0/ask"; read code figure < "$0/answer"; echo "$figure"; exit "$code"'
_BUILD = "! grep -qxFf number {folder}/broken"


def make_repository(folder: Path) -> list[str]:
    stream = "".join(
        f"commit refs/heads/main\ncommitter Test <test@example.com> {1_700_000_000 + number} +0000\n"
        f"data <<END\nCommit {number}\nEND\nM 644 inline number\ndata <<END\n{number}\nEND\n"
        for number in range(COMMITS)
    )
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", folder], check=True)
    subprocess.run(["git", "-C", folder, "fast-import", "--quiet"], input=stream.encode(), check=True)
    return subprocess.check_output(["git", "-C", folder, "rev-list", "--reverse", "main"], text=True).split()


def _answer(folder: Path, history: History) -> None:
    while number := (folder / "ask").read_text():
        value = history.run(int(number))
        (folder / "answer").write_text(f"{value:.0f} done\n" if history.scenario.fails else f"0 {value:.4f} ms\n")


def search_once(folder: Path, commits: list[str], history: History) -> tuple[str, dict, float]:
    """The grade, the result, and the wall seconds, of which the command takes a few milliseconds a run."""
    scenario = history.scenario
    (folder / "broken").write_text("".join(f"{number}\n" for number in history.broken))
    options = ["--repo", folder / "repo", "--good", commits[0], "--bad", commits[-1], "--format", "json"]
    options += ["--type", "functional" if scenario.fails else "performance", "--threshold", str(scenario.threshold)]
    options += ["--build", _BUILD.format(folder=folder)] if history.broken else []
    server = threading.Thread(target=_answer, args=[folder, history], daemon=True)
    server.start()
    start = time.perf_counter()
    command = [sys.executable, "-m", "speedtrap", "bisect", *options, "--", "sh", "-c", _COMMAND, folder]
    finished = subprocess.run(command, cwd=folder, capture_output=True)
    seconds, result = time.perf_counter() - start, json.loads(finished.stdout)
    (folder / "ask").write_text("")
    server.join()
    places = ([commits.index(each) for each in change["suspects"]] for change in result["changes"])
    return history.grade([range(each[0], each[-1] + 1) for each in places]), result, seconds


def main(searches: int, names: list[str]) -> None:
    print("| Scenario | Right | Wrong blame | Builds | Runs | ms a run |\n| --- | --: | --: | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as scratch:
        commits = make_repository((folder := Path(scratch)) / "repo")
        for pipe in ("ask", "answer"):
            os.mkfifo(folder / pipe)
        for name in names:
            histories = (History((STANDARD | FURTHER)[name], f"command {name} {seed}") for seed in range(searches))
            grades, results, seconds = zip(*(search_once(folder, commits, each) for each in histories), strict=True)
            builds, runs = (sum(result[key] for result in results) for key in ("builds", "runs"))
            count = Counter(grades)
            print(
                f"| {name} | {count['right']} | {count['wrong']} | {builds / searches:.1f} | {runs / searches:.0f} "
                f"| {sum(seconds) / runs * 1e3:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20, sys.argv[2:] or list(STANDARD))
