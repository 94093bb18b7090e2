"""What got worse in single series and cells. `findings` groups it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from speedtrap.analysis import odds
from speedtrap.analysis.levels import SHORTEST_STRETCH
from speedtrap.analysis.shifts import LARGE, Detection, Shifts, detect
from speedtrap.core.cell import Cell, Status
from speedtrap.core.metrics import STATUS, Aspect, describe
from speedtrap.store.history import STATUSES, Floats, History, Ints, Mask, last_true

# It is over once this share of the way back has been made.
_RECOVERED = 0.7
# A busy machine moves these for every workload at once.
_WALL_CLOCK = ("latency_ms", "eager_latency_ms", "compile_s", "warm_compile_s")
# A small or doubtful change that so many points could not confirm is let go.
_SUSPECT_POINTS = 12
_FLAKE_RUNS = 2
_KNOWN_FLAKY_CHANCE = 0.2
_RAREST_FLAKE = 1e-7


@dataclass
class Regression:
    cell: Cell
    machine: str
    metric: str
    """Or `status`."""
    before: float | str
    after: float | str
    base_run: str
    first_run: str
    confirmed: bool
    resolved_run: str = ""
    reason: str = ""
    smallest_change: float | None = None
    """The least that this series could have shown, as a share of its level."""
    seen_in: str = ""
    """The run that first showed it, if it was not measured in the one that it is put down to."""

    @functools.cached_property
    def aspect(self) -> Aspect:
        return STATUS if self.metric == "status" else describe(self.metric).aspect

    @functools.cached_property
    def size(self) -> float:
        """The logarithm of the ratio. A failure, or a count that leaves zero, is taken as a doubling."""
        if isinstance(self.before, str) or isinstance(self.after, str) or min(self.before, self.after) <= 0:
            return math.log(2)
        return abs(math.log(self.after / self.before))

    @functools.cached_property
    def thresholds(self) -> float:
        """Its size in multiples of its aspect's threshold, and so comparable between aspects."""
        return LARGE if self.aspect is STATUS else self.size / math.log1p(max(self.aspect.threshold, 0.1))


def is_widespread(affected: Ints | int, out_of: Ints | int) -> Mask:
    return np.asarray(((affected >= 3) & (4 * affected >= out_of)) | ((affected >= 2) & (affected >= out_of)))


def scope_of(cell: Cell) -> tuple[str, ...]:
    """The cells among which a change may be widespread."""
    return cell.suite, cell.config, cell.mode, cell.dtype, cell.device


def scope_numbers(history: History) -> tuple[list[tuple[str, ...]], Ints]:
    """The scopes, and each track's place among them."""
    numbers: dict[tuple[str, ...], int] = {}
    by_track = [numbers.setdefault(scope_of(each.cell), len(numbers)) for each in history.tracks]
    return list(numbers), np.array(by_track, np.intp)


def _together(history: History, tracks: Ints, runs: Ints, kinds: Ints) -> Mask:
    """Whether each change comes with many of its kind, in its run and scope. That needs no waiting."""
    numbers, scopes = scope_numbers(history)
    planned = np.zeros((len(numbers), len(history.runs)), np.intp)
    for scope in np.unique(scopes[tracks]):
        planned[scope] = history.planned[scopes == scope].sum(axis=0)
    keys = (kinds * len(numbers) + scopes[tracks]) * len(history.runs) + runs
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return is_widespread(counts[group], planned[scopes[tracks], runs])


def worse_sides(history: History) -> Floats:
    """By series: 1 if a rise is for the worse, else -1."""
    return np.array([-1.0 if describe(name).higher_is_better else 1.0 for name in history.metrics])[history.metric_of]


def thresholds(history: History) -> Floats:
    return np.array([describe(name).aspect.threshold for name in history.metrics])[history.metric_of]


def detect_in(history: History) -> Detection:
    by_metric = np.array([describe(name).aspect.threshold for name in history.metrics])
    return detect(history.values, history.metric_of, by_metric)


def _cell_keys(history: History) -> list[tuple[Cell, str, str]]:
    return [(track.cell, track.machine, track.method) for track in history.tracks]


def _replaced_at(history: History) -> Ints:
    """By track: the run from which only other versions of its workload were measured, or the run count."""
    count = len(history.runs)
    last = np.where(history.planned.any(axis=1), count - history.planned[:, ::-1].argmax(axis=1), 0)
    replaced, first = np.full(len(last), count), 0
    for _, versions in itertools.groupby(_cell_keys(history)):
        end = first + len(list(versions))
        for track in range(first, end) if end - first > 1 else ():
            if len(later := np.flatnonzero(history.planned[first:end, last[track] :].any(axis=0))):
                replaced[track] = last[track] + later[0]
        first = end
    return replaced


def _recoveries(shifts: Shifts, count: int) -> Ints:
    """The run at which each shift was undone, or the run count. A step is undone by a later level, not a spike."""
    ends = np.where(shifts.is_step, count, shifts.end)
    lasting = np.flatnonzero(shifts.is_step | ((shifts.end == count) & shifts.suspected))
    first = np.flatnonzero(shifts.is_step[lasting])
    for distance in itertools.count(1):
        first = first[first + distance < len(lasting)]
        if not len(first := first[shifts.row[lasting[first]] == shifts.row[lasting[first + distance]]]):
            break
        step, later = lasting[first], lasting[first + distance]
        before, after = shifts.before[step], shifts.after[step]
        # Between the ends as ratios go, so that 40x slower and then 12x slower is no recovery.
        with np.errstate(all="ignore"):
            line = np.where(before * after > 0, before * (after / before) ** (1 - _RECOVERED), (2 * before + after) / 3)
        back = (shifts.after[later] - line) * (after - before) <= 0
        ends[step[back]] = shifts.start[later[back]]
        first = first[~back]
    return ends


def _ends_brief_gain(shifts: Shifts) -> Mask:
    """While something is broken another figure may look better, and its return is no regression."""
    previous = np.concatenate([[-1], last_true(shifts.is_step[None])[0]])[:-1]
    gain = shifts[previous]
    is_back = (gain.size * shifts.size < 0) & (np.abs(shifts.size) < np.abs(gain.size) / _RECOVERED)
    lasted = gain.points - np.where(shifts.is_step, 0, shifts.points)
    return (previous >= 0) & (gain.row == shifts.row) & (lasted <= SHORTEST_STRETCH) & is_back


def metric_regressions(history: History, detection: Detection) -> Iterator[Regression]:
    shifts, count = detection.shifts, len(history.runs)
    ends = np.minimum(_recoveries(shifts, count), _replaced_at(history)[history.track_of[shifts.row]])
    worse = shifts.suspected & (shifts.size * worse_sides(history)[shifts.row] > 0) & ~_ends_brief_gain(shifts)
    shifts, ends = shifts[worse], ends[worse]
    tracks, metrics, confirmed = history.track_of[shifts.row], history.metric_of[shifts.row], shifts.confirmed.copy()
    sizes = np.abs(shifts.size) / np.log1p(thresholds(history)[shifts.row])
    big = sizes >= 1
    telling = sizes >= np.array([LARGE**2 if name in _WALL_CLOCK else 1 for name in history.metrics])[metrics]
    confirmed[telling] |= _together(history, tracks[telling], shifts.start[telling], metrics[telling])
    # One series cannot show a faint step, but many that take it together do.
    lasted = shifts.is_step & (shifts.points >= SHORTEST_STRETCH)
    confirmed[lasted] |= _together(history, tracks[lasted], shifts.start[lasted], metrics[lasted])
    is_fresh = shifts.points <= _SUSPECT_POINTS
    kept = confirmed | ((ends == count) & np.where(is_fresh, big | shifts.is_plain, big & shifts.is_plain))
    names, smallest = [*(run.name for run in history.runs), ""], detection.smallest_change[shifts.row]
    for at in np.flatnonzero(kept).tolist():
        track, runs = history.tracks[tracks[at]], (names[shifts.base[at]], names[shifts.start[at]])
        levels = (float(f"{level[at]:.7g}") for level in (shifts.before, shifts.after))
        yield Regression(
            track.cell,
            track.machine,
            history.metrics[metrics[at]],
            next(levels),
            next(levels),
            *runs,
            bool(confirmed[at]),
            names[ends[at]],
            smallest_change=float(smallest[at]),
        )


def _status_points(history: History) -> tuple[Ints, Ints, Ints]:
    """Each cell's outcomes in order, over all versions of its workload: the cell's number, the track and the run."""
    keys = _cell_keys(history)
    cell_of = np.cumsum([0, *(one != other for one, other in itertools.pairwise(keys))])
    tracks, runs = np.nonzero(history.planned)
    order = np.argsort(cell_of[tracks] * len(history.runs) + runs, kind="stable")
    return cell_of[tracks[order]], tracks[order], runs[order]


def status_regressions(history: History) -> Iterator[Regression]:
    """Cells that worked, and then failed, went missing or were skipped."""
    cells, tracks, runs = _status_points(history)
    down, count = ~history.worked[tracks, runs], len(history.runs)
    is_first = np.diff(cells, prepend=-1) > 0
    begins = np.flatnonzero(is_first | np.diff(down, prepend=False))
    lengths, breaks = np.diff(begins, append=len(down)), down[begins] & ~is_first[begins]
    at, lengths = begins[breaks], lengths[breaks]
    healed = ~np.append(is_first, True)[at + lengths]
    ends = np.where(healed, runs[np.minimum(at + lengths, len(runs) - 1)], count)

    together = _together(history, tracks[at], runs[at], np.zeros_like(at))
    is_missing = history.statuses[tracks[at], runs[at]] == STATUSES.index(Status.MISSING)
    is_flake = healed & (lengths <= _FLAKE_RUNS) & ~together & ~is_missing
    points_by_run = np.bincount(runs, minlength=count)
    pooled = np.bincount(ends[is_flake], minlength=count).cumsum() / np.maximum(points_by_run.cumsum(), 1)
    flaked = np.zeros(len(down) + 1, np.intp)
    flaked[at[is_flake] + 1] = lengths[is_flake]
    flaked, first = flaked.cumsum(), np.flatnonzero(is_first)[np.cumsum(is_first)[at] - 1]
    past = flaked[at] - flaked[first], at - first, np.maximum(pooled[runs[at]], _RAREST_FLAKE)
    chances = np.ones(len(at))
    for length in range(1, 2 * SHORTEST_STRETCH):
        chances = np.where(lengths >= length, odds.chance(np.ones((len(at), length), bool), *past), chances)
    confirmed = together | is_missing | (chances * points_by_run[runs[at]] <= odds.CONFIRMING_ODDS)

    names = [*(run.name for run in history.runs), ""]
    kept = confirmed | (~healed & (chances <= _KNOWN_FLAKY_CHANCE))
    for place, is_confirmed, end in zip(at[kept].tolist(), confirmed[kept].tolist(), ends[kept].tolist(), strict=True):
        track, base, run = history.tracks[tracks[place]], names[runs[place - 1]], names[runs[place]]
        before, after = (STATUSES[history.statuses[tracks[each], runs[each]]] for each in (place - 1, place))
        reason = history.reasons.get((int(tracks[place]), run), "")
        yield Regression(
            track.cell, track.machine, "status", before, after, base, run, is_confirmed, names[end], reason
        )


def drift(history: History, detection: Detection, pinned: int) -> Iterator[Regression]:
    """Series whose latest points are all worse than those up to the pinned run, with no one step to account for it."""
    if len(history.runs) - pinned <= SHORTEST_STRETCH:
        return
    sides, shifts = worse_sides(history), detection.shifts
    then, now = (
        np.sort(_last_points(part * sides[:, None])) for part in np.split(history.values, [pinned + 1], axis=1)
    )
    counts = np.isfinite(then).sum(axis=1)
    before = then[np.arange(len(then)), np.maximum(counts - 1, 0) // 2] * sides
    after = now[:, SHORTEST_STRETCH // 2] * sides
    with np.errstate(all="ignore"):
        size = np.log(after / before) * sides
    largest_step = np.zeros(len(sides))
    steps = shifts[shifts.suspected & (shifts.start > pinned) & (shifts.is_step | (shifts.end == len(history.runs)))]
    np.maximum.at(largest_step, steps.row, steps.size * sides[steps.row])
    least = np.log1p(np.maximum(thresholds(history) / 2, detection.smallest_change))
    is_clear = np.isfinite(now[:, -1]) & (now[:, 0] > before * sides)
    is_current = _replaced_at(history)[history.track_of] == len(history.runs)
    for row in np.flatnonzero(is_clear & is_current & (size >= least) & (largest_step < _RECOVERED * size)):
        track, metric = history.tracks[history.track_of[row]], history.metrics[history.metric_of[row]]
        ends, runs = (float(before[row]), float(after[row])), (history.runs[pinned].name, history.runs[pinned + 1].name)
        is_sure, smallest = bool(counts[row] >= 3), float(detection.smallest_change[row])
        yield Regression(track.cell, track.machine, metric, *ends, *runs, is_sure, smallest_change=smallest)


def _last_points(values: Floats) -> Floats:
    """A few of each row, with NaN where it has fewer."""
    known = np.isfinite(values)
    from_end = known[:, ::-1].cumsum(axis=1, dtype=np.int32)[:, ::-1]
    rows, runs = np.nonzero(known & (from_end <= SHORTEST_STRETCH))
    points = np.full((len(values), SHORTEST_STRETCH), np.nan)
    points[rows, from_end[rows, runs] - 1] = values[rows, runs]
    return points
