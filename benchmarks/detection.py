"""How well and how fast changes are found, on a folder of benchmark histories.

    python benchmarks/detection.py score FOLDER     F1 and CPU time, beside apache-otava and ruptures if installed
    python benchmarks/detection.py nights FOLDER    false alarms and missed steps over simulated nights

The folder holds series.csv.gz and labels.csv, unlabelled.csv.gz and inductor_nightly.csv.gz.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import gzip
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from speedtrap import Cell, Status, find_changes
from speedtrap.analysis.findings.review import Review
from speedtrap.core.history import RunInfo
from speedtrap.store.history import STATUSES, History, Track

MARGIN = 5
METRIC_OF_KIND = {"compile": "compile_s", "latency": "latency_ms", "speedup": "speedup"}
Detector = Callable[[list[float]], list[int]]


def read_series(path: Path) -> dict[str, list[float]]:
    series: dict[str, list[float]] = {}
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            series.setdefault(row["series"], []).append(float(row["value"]))
    return series


def noise_of(logs: np.ndarray) -> np.ndarray:
    """As the data set defines it."""
    return np.median(np.abs(np.diff(logs)), axis=-1) / 0.954


def residuals(values: list[float], window: int) -> np.ndarray:
    logs, half = np.log(np.maximum(values, 1e-9)), window // 2
    return logs - [np.median(logs[max(at - half, 0) : at + half + 1]) for at in range(len(logs))]


def detectors() -> Iterator[tuple[str, Detector]]:
    yield "speedtrap", lambda values: [change.index for change in find_changes(values)]
    with contextlib.suppress(ImportError):
        from otava.analysis import compute_change_points

        yield "Otava, tuned", lambda values: [each.index for each in compute_change_points(values, 30, 1e-5, 0.02)[0]]
    with contextlib.suppress(ImportError):
        from ruptures import KernelCPD

        def kernel(values: list[float]) -> list[int]:
            scaled = np.log(values) / max(noise_of(np.log(values)), 1e-6)
            return KernelCPD("rbf", min_size=8).fit_predict(scaled, pen=np.log(len(values)))[:-1]

        yield "ruptures, tuned", kernel


def matches(labels: list[int], found: list[int]) -> int:
    left = sorted(found)
    for label in sorted(labels):
        if (near := next((at for at in left if abs(at - label) <= MARGIN), None)) is not None:
            left.remove(near)
    return len(found) - len(left)


def print_scores(title: str, series: dict[str, list[float]], labels: dict[str, list[int]]) -> None:
    print(f"{title}: {len(series)} series, {sum(map(len, labels.values()))} steps")
    for name, detect in detectors():
        start = time.process_time()
        found = {key: detect(values) for key, values in series.items()}
        seconds = time.process_time() - start
        right = sum(matches(own, found[key]) for key, own in labels.items())
        told, labelled = (sum(map(len, each.values())) for each in (found, labels))
        f1 = 2 * right / (told + labelled)
        print(
            f"  {name:16} precision {right / told:.3f}  recall {right / labelled:.3f}  F1 {f1:.3f}  CPU {seconds:.3f} s"
        )


def held_out(folder: Path, seed: int, window: int) -> tuple[dict[str, list[float]], dict[str, list[int]]]:
    """Other series' residuals, in their own order, with steps of the labelled set's sizes and spacing."""
    draw, series, labels = np.random.default_rng(seed), {}, {}
    for name, values in read_series(folder / "unlabelled.csv.gz").items():
        pool = residuals(values, window)
        for start in range(0, len(pool) - 200, 200)[:4]:
            logs, key = pool[start : start + 200].copy(), f"{name}-{start}"
            floor = max(0.02, 2 * noise_of(logs))
            labels[key] = sorted(draw.choice(np.arange(12, 189, 12), draw.integers(4), replace=False).tolist())
            for at in labels[key]:
                logs[at:] += draw.choice([-1, 1]) * draw.uniform(1, 4) * floor
            series[key] = np.exp(logs).tolist()
    return series, labels


def score(folder: Path, seed: int) -> None:
    labels: dict[str, list[int]] = {}
    for row in csv.DictReader((folder / "labels.csv").read_text().splitlines()):
        labels.setdefault(row["series"], []).append(int(row["index"]))
    print_scores("labelled", read_series(folder / "series.csv.gz"), labels)
    print_scores("held out", *held_out(folder, seed, 9))
    print_scores("held out, with unlabelled plateaus of up to 7 points", *held_out(folder, seed, 15))


def as_history(logs: np.ndarray, metrics: list[str]) -> History:
    """A workload for each series. A rise in `logs` is for the worse."""
    runs = [RunInfo(f"{night:03}", "", "", "", "", False, "", "", "", "", {}) for night in range(logs.shape[1])]
    tracks = [Track(Cell("s", f"w{row}", "c", "", "", ""), "", "") for row in range(len(logs))]
    names = sorted(set(metrics))
    rows = np.where(np.array(metrics) == np.array(names)[:, None], np.arange(len(logs)), -1)
    statuses = np.full(logs.shape, STATUSES.index(Status.PASS), np.int8)
    sides = np.where(np.array(metrics) == "speedup", -1, 1)[:, None]
    return History(runs, tracks, statuses, names, rows, np.exp(logs * sides), {})


def nights(folder: Path, seed: int, window: int, count: int = 200, size: int = 5000) -> None:
    draw = np.random.default_rng(seed)
    sources = list(read_series(folder / "inductor_nightly.csv.gz").items())
    pools = [(METRIC_OF_KIND[name.split("-")[1]], residuals(values, window)) for name, values in sources]
    chosen = sorted((pools[at] for at in draw.integers(len(pools), size=size)), key=lambda pool: pool[0])
    metrics, logs = [metric for metric, _ in chosen], np.array([draw.choice(pool, count) for _, pool in chosen])
    whole = Review(as_history(logs, metrics), [])
    states = [[each.state for each in whole.as_of(run.name).findings] for run in whole.history.runs]
    print(f"nights with a confirmed finding: {sum('confirmed' in each for each in states)} of {count}")
    print(f"open suspected findings on the median night: {np.median([each.count('suspected') for each in states]):.0f}")
    noises = {
        "from differences of neighbours": noise_of(logs),
        "the standard deviation": logs.std(axis=1),
        "from the median absolute residual": 1.4826 * np.median(np.abs(logs), axis=1),
    }
    for definition, noise in noises.items():
        caught = []
        # Twenty at a time, which is too few to confirm each other.
        for night in range(10, count - 2, 6):
            rows, stepped, seen = draw.choice(size, 20, replace=False), logs[:, : night + 3].copy(), set()
            stepped[rows, night:] += 6 * noise[rows, None]
            review = Review(as_history(stepped, metrics), [])
            for run in review.history.runs[night:]:
                recent = (each for each in review.as_of(run.name).findings if int(each.first_run) >= night - 2)
                seen.update(workload for each in recent if each.is_open for workload in each.workloads)
            caught += [f"w{row}" in seen for row in rows]
        print(f"a step of six times the noise ({definition}) is reported in three nights: {np.mean(caught):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["score", "nights"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--window", type=int, default=9, help="of the running median")
    given = parser.parse_args()
    if given.action == "score":
        score(given.folder, given.seed)
    else:
        nights(given.folder, given.seed, given.window)


if __name__ == "__main__":
    main()
