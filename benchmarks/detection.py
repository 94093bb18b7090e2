"""How well and how fast regressions are confirmed, on a folder of benchmark histories.

    python benchmarks/detection.py score FOLDER     F1 and CPU time, beside apache-otava and ruptures if installed
    python benchmarks/detection.py nights FOLDER    false alarms over simulated nights, and how soon steps are confirmed
    python benchmarks/detection.py ablate FOLDER    the scores without each rule, and with each constant changed

The folder holds series.csv.gz and labels.csv, unlabelled.csv.gz and inductor_nightly.csv.gz. Half of the series in the
last two are held out: the constants were chosen without them, and `ablate` does not read them.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import gzip
import itertools
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

from speedtrap import Cell, Status, find_changes
from speedtrap.analysis.detect import change_points, noise_model, screen, tracker
from speedtrap.analysis.findings.review import Review
from speedtrap.analysis.regressions import Regression
from speedtrap.core.cell import STATUSES
from speedtrap.store.history import NOT_PLANNED, History, Track
from speedtrap.store.results import RunInfo

MARGIN, NIGHTS, STORE_SIZE = 5, 200, 5000
METRIC_OF_KIND = {"compile": "compile_s", "latency": "latency_ms", "speedup": "speedup"}
Detector = Callable[[list[float]], list[int]]


@dataclass
class Series:
    logs: np.ndarray
    """A rise is for the worse."""
    metric: str = "latency_ms"
    steps: dict[int, float] = field(default_factory=dict)
    """The sizes of the regressions in it, by place."""
    ends_of_gains: list[int] = field(default_factory=list)
    """These count neither for nor against."""


def read_logs(path: Path) -> dict[str, np.ndarray]:
    series: dict[str, list[float]] = {}
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            side = 1 if row["lower_is_better"] == "true" else -1
            series.setdefault(row["series"], []).append(side * math.log(max(float(row["value"]), 1e-9)))
    return {name: np.array(logs) for name, logs in series.items()}


def labelled(folder: Path) -> list[Series]:
    series = {name: Series(logs) for name, logs in read_logs(folder / "series.csv.gz").items()}
    for row in csv.DictReader((folder / "labels.csv").read_text().splitlines()):
        if row["kind"] == "regression" and row["shape"] == "revert":
            series[row["series"]].ends_of_gains.append(int(row["index"]))
        elif row["kind"] == "regression":
            series[row["series"]].steps[int(row["index"])] = abs(math.log(float(row["ratio"])))
    return list(series.values())


def noise_of(logs: np.ndarray) -> float:
    """As the data set defines it."""
    return float(np.median(np.abs(np.diff(logs)))) / 0.954


def residuals(path: Path, window: int, held_out: bool | None = None) -> Iterator[tuple[str, np.ndarray]]:
    """Series less their running median, which takes out their own changes. Of one half of them, or of all."""
    for name, logs in read_logs(path).items():
        if held_out in (None, zlib.crc32(name.encode()) % 2 == 1):
            padded = np.pad(logs, window // 2, constant_values=np.nan)
            yield name, logs - np.nanmedian(np.lib.stride_tricks.sliding_window_view(padded, window), axis=1)


def with_steps(noise: Iterable[tuple[str, np.ndarray]], length: int) -> list[Series]:
    """Stretches in their own order, with steps of the labelled set's sizes and spacing."""
    draw, series, places = np.random.default_rng(0), [], np.arange(12, length - 11, 12)
    for _, pool in noise:
        for start in range(0, len(pool) - length + 1, length)[:8]:
            series.append(made := Series(pool[start : start + length].copy()))
            floor = max(0.02, 2 * noise_of(made.logs))
            for place in draw.choice(places, draw.integers(4 if length > 100 else 2), replace=False).tolist():
                made.logs[place:] += (size := draw.choice([-1, 1]) * draw.uniform(1, 4) * floor)
                made.steps |= {place: size} if size > 0 else {}
    return series


def simulated(pools: list[tuple[str, np.ndarray]], seed: int, nights: int = NIGHTS) -> list[Series]:
    """Unchanged series, each drawn from the residuals of one real one."""
    draw = np.random.default_rng(seed)
    chosen = (pools[at] for at in draw.integers(len(pools), size=STORE_SIZE))
    series = [Series(draw.choice(pool, nights), METRIC_OF_KIND[name.split("-")[1]]) for name, pool in chosen]
    return sorted(series, key=lambda one: one.metric)


def reviewed(series: list[Series]) -> Review:
    """A workload for each series, which come in order of metric. All end on the same night."""
    logs = np.full((len(series), max(len(one.logs) for one in series)), np.nan)
    for row, one in zip(logs, series, strict=True):
        row[-len(one.logs) :] = -one.logs if one.metric == "speedup" else one.logs
    runs = [RunInfo(f"{night:03}", "", "", "", "", False, "", "", "", "", {}) for night in range(logs.shape[1])]
    tracks = [Track(Cell("s", f"{row:04}", "c", "", "", ""), "", "") for row in range(len(logs))]
    metrics = np.array([one.metric for one in series])
    rows = np.where(metrics == np.unique(metrics)[:, None], np.arange(len(logs)), -1)
    statuses = np.where(np.isnan(logs), NOT_PLANNED, STATUSES.index(Status.PASS)).astype(np.int8)
    return Review(History(runs, tracks, statuses, np.unique(metrics).tolist(), rows, np.exp(logs), {}), [])


def confirmed_in(review: Review) -> list[Regression]:
    return [change for finding in review.findings for change in finding.regressions if change.confirmed]


def by_findings(series: list[Series]) -> list[dict[int, int]]:
    """For each series: where its confirmed regressions began, and the place that confirmed each."""
    review, found = reviewed(series), [{} for _ in series]
    for change in confirmed_in(review):
        row = int(change.cell.workload)
        late = len(review.history.runs) - len(series[row].logs)
        found[row][int(change.first_run) - late] = int(change.confirmed_run) - late
    return found


def f1_score(series: list[Series], found: Iterable[Iterable[int]]) -> tuple[float, float, float]:
    """Precision, recall and F1. A label is matched by one regression within the margin."""
    right = told = 0
    for one, places in zip(series, found, strict=True):
        left = sorted(at for at in places if all(abs(at - end) > MARGIN for end in one.ends_of_gains))
        told += len(left)
        for label in sorted(one.steps):
            if (near := next((at for at in left if abs(at - label) <= MARGIN), None)) is not None:
                left.remove(near)
                right += 1
    labels = sum(len(one.steps) for one in series)
    return right / told, right / labels, 2 * right / (told + labels)


def delays(series: list[Series], found: list[dict[int, int]]) -> np.ndarray:
    """The night that confirmed each step of 10% or more; its first is 1. Infinite if none did."""
    return np.array(
        [
            min((sure - label + 1 for at, sure in places.items() if abs(at - label) <= MARGIN), default=math.inf)
            for one, places in zip(series, found, strict=True)
            for label, size in one.steps.items()
            if size >= math.log(1.1)
        ]
    )


def describe_delays(nights: np.ndarray) -> str:
    shares = ", ".join(f"{np.mean(nights <= night):.0%} by night {night}" for night in (3, 5, 10))
    return f"median night {np.sort(nights)[len(nights) // 2]:g}; {shares}; {np.isinf(nights).mean():.0%} never"


def detectors() -> Iterator[tuple[str, Detector]]:
    yield "find_changes", lambda values: [change.index for change in find_changes(values)]
    with contextlib.suppress(ImportError):
        from otava.analysis import compute_change_points

        yield "Otava, tuned", lambda values: [each.index for each in compute_change_points(values, 30, 1e-5, 0.02)[0]]
    with contextlib.suppress(ImportError):
        from ruptures import KernelCPD

        def kernel(values: list[float]) -> list[int]:
            scaled = np.log(values) / max(noise_of(np.log(values)), 1e-6)
            return KernelCPD("rbf", min_size=8).fit_predict(scaled, pen=np.log(len(values)))[:-1]

        yield "ruptures, tuned", kernel


def rises(logs: np.ndarray, cuts: list[int]) -> list[int]:
    levels = map(np.median, np.split(logs, cuts))
    return [cut for cut, (before, after) in zip(cuts, itertools.pairwise(levels), strict=True) if after > before]


def print_scores(title: str, series: list[Series]) -> None:
    line = "  {:20} precision {:.3f}  recall {:.3f}  F1 {:.3f}  CPU {:.2f} s".format
    print(f"{title}: {len(series)} series, {sum(len(one.steps) for one in series)} regressions")
    start, found = time.process_time(), by_findings(series)
    print(line("speedtrap findings", *f1_score(series, found), time.process_time() - start))
    lists = [np.exp(one.logs).tolist() for one in series]
    for name, detect in detectors():
        start, cuts = time.process_time(), list(map(detect, lists))
        seconds = time.process_time() - start
        print(line(name, *f1_score(series, map(rises, (one.logs for one in series), cuts)), seconds))
    print(f"  steps of 10% or more are confirmed on: {describe_delays(delays(series, found))}")


def score(folder: Path) -> None:
    print_scores("labelled", labelled(folder))
    for name, file, length in (("NumPy", "unlabelled.csv.gz", 200), ("PyTorch", "inductor_nightly.csv.gz", 40)):
        for window in (9, 15):
            noise = residuals(folder / file, window, held_out=True)
            print_scores(f"held out: {name}, less a running median of {window}", with_steps(noise, length))
    # In their own order these hold real regressions of a few nights, which have no label.
    draw, noise = np.random.default_rng(0), residuals(folder / "inductor_nightly.csv.gz", 9, held_out=True)
    print_scores(
        "held out: PyTorch, shuffled", with_steps(((name, draw.permutation(pool)) for name, pool in noise), 40)
    )


def planted(pools: list[tuple[str, np.ndarray]], seed: int) -> list[Series]:
    """Steps of 10 to 50%, in too few series of any night to confirm each other."""
    series, draw = simulated(pools, seed), np.random.default_rng(seed)
    for one in series[::5]:
        place, size = int(draw.integers(10, NIGHTS - 10)), draw.uniform(math.log(1.1), math.log(1.5))
        one.logs[place:] += size
        one.steps[place] = size
    return series


def false_nights(review: Review) -> int:
    """On which a confirmed regression is open. Later nights change none of its dates, so the last can tell them all."""
    spans = (range(int(change.confirmed_run), int(change.closed_run or NIGHTS)) for change in confirmed_in(review))
    return len(set().union(*spans))


def nights(folder: Path, seeds: range) -> None:
    pools = list(residuals(folder / "inductor_nightly.csv.gz", 9))
    for seed in seeds:
        whole = reviewed(simulated(pools, seed))
        alarms, sampled = false_nights(whole), (whole.as_of(run.name) for run in whole.history.runs[9::10])
        suspects = [sum(finding.state == "suspected" for finding in then.findings) for then in sampled]
        print(f"seed {seed}: a confirmed finding is open on {alarms} of {NIGHTS} nights", end="; ")
        print(f"suspects on every tenth: median {np.median(suspects):g}, at most {max(suspects)}", flush=True)
    series = planted(pools, seeds.stop)
    taken = delays(series, by_findings(series))
    metrics = np.array([one.metric for one in series if one.steps])
    print(f"planted steps of 10 to 50%: {describe_delays(taken)}")
    for metric in METRIC_OF_KIND.values():
        print(f"  in {metric}: {describe_delays(taken[metrics == metric])}")


ABLATIONS = {
    "SIZE = 0": (tracker, "SIZE", 0),
    "NOISES = 0": (tracker, "NOISES", 0),
    "PLAIN_NOISES = 2": (tracker, "PLAIN_NOISES", 2),
    "SIZE_DOUBT = 0": (tracker, "SIZE_DOUBT", 0),
    "SIZEABLE = 0": (tracker, "SIZEABLE", 0),
    "HUGE = inf": (tracker, "HUGE", math.inf),
    "ODDS x 10": (tracker, "ODDS", tracker.ODDS * 10),
    "ODDS / 10": (tracker, "ODDS", tracker.ODDS / 10),
    "THIRD_NIGHT_ODDS = ODDS": (tracker, "THIRD_NIGHT_ODDS", tracker.ODDS),
    "SERIES_PER_POINT = 0": (tracker, "SERIES_PER_POINT", 0),
    "NEAR = 1": (tracker, "NEAR", 1),
    "WILDEST = inf": (tracker, "WILDEST", math.inf),
    "SPARED: none": (tracker, "SPARED", 1000),
    "SLOPE_LEEWAY = 0": (tracker, "SLOPE_LEEWAY", 0),
    "REACH = 16": (tracker, "REACH", 16),
    "MEMORY = 30": (tracker, "MEMORY", 30),
    "TAIL = 1": (noise_model, "TAIL", 1),
    "TAIL = 3": (noise_model, "TAIL", 3),
    "UNHEARD_OF = 1": (change_points, "UNHEARD_OF", 1),
    "no early return": (tracker.Tracker, "_return", lambda *_: None),
    "no look at far blocks": (screen, "BLOCKS_BACK", (1000,)),
    "a screen that passes most": (screen, "BOUNDS", dict.fromkeys(screen.BOUNDS, 1.5)),
}


def ablate(folder: Path, seeds: range) -> None:
    pools, series = list(residuals(folder / "inductor_nightly.csv.gz", 9, held_out=False)), labelled(folder)
    quiet = [reviewed(simulated(pools, seed)).history for seed in seeds]
    plateaus = with_steps(residuals(folder / "unlabelled.csv.gz", 15, held_out=False), 200)
    draw = np.random.default_rng(0)
    slopes = [Series(np.arange(-15, 185).clip(0) * rate + draw.normal(0, 0.01, 200)) for rate in [0.0003, 0.002] * 50]
    print(f"{'':28}F1     alone  plateaus  false nights  third night  one slope")
    for name, patch in {"as it is": None, **ABLATIONS}.items():
        with mock.patch.object(*patch) if patch else contextlib.nullcontext():
            found = by_findings(series)
            alone = (rises(one.logs, [change.index for change in find_changes(np.exp(one.logs))]) for one in series)
            alarms = sum(false_nights(Review(history, [])) for history in quiet)
            print(
                f"{name:28}{f1_score(series, found)[2]:.3f}  {f1_score(series, alone)[2]:.3f}"
                f"{f1_score(plateaus, by_findings(plateaus))[2]:10.3f}"
                f"{alarms / len(seeds) / NIGHTS:14.2%}{np.mean(delays(series, found) <= 3):13.0%}"
                f"{np.mean([len(places) == 1 for places in by_findings(slopes)]):11.0%}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["score", "nights", "ablate"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5, help="how many stores to simulate")
    given = parser.parse_args()
    if given.action == "score":
        score(given.folder)
    else:
        {"nights": nights, "ablate": ablate}[given.action](given.folder, range(given.seeds))


if __name__ == "__main__":
    main()
