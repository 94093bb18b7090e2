"""One bisection: searches a chain, narrows each step through the finer chains inside it, and gives the result."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator

from speedtrap.bisect import messages
from speedtrap.bisect.classify import Classifier, Kind
from speedtrap.bisect.request import BisectRequest
from speedtrap.bisect.result import BisectedChange, BisectResult, Tried
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.search.figure_noise import Figures
from speedtrap.bisect.search.locator import LocatedStep, Search, SearchResult
from speedtrap.bisect.search.noise_model import Answer
from speedtrap.bisect.subjects.cells import CellSubject
from speedtrap.bisect.trials import Trials
from speedtrap.bisect.workspace import Workspace, default_logs
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.core.text import listed, plural, printable
from speedtrap.envs.checkouts import short

_GO_ON = "Run the same command again to go on."
DEFAULT_THRESHOLD_PERCENT = 10.0


@contextlib.contextmanager
def bisecting(name: str, request: BisectRequest) -> Iterator[Bisection]:
    """However the block ends, `request.keep` gets a result that says so."""
    with Workspace(request.logs or default_logs(request.store, name), request.budget_s, not request.logs) as workspace:
        bisection = Bisection(workspace, request)
        bisection.keep(bisection.result)
        try:
            yield bisection
        except UserError as error:
            bisection.result.verdict, bisection.result.message = "inconclusive", without_secrets(str(error))
            if bisection.trials.subject:
                workspace.clear()
            raise
        except TimeoutError:
            bisection.result.message = "The budget was spent before the search could start."
        else:
            if not bisection.is_cut_short:
                workspace.clear()
        finally:
            bisection.keep(bisection.tally())
        if bisection.trials.interrupted:
            raise KeyboardInterrupt


class Bisection:
    def __init__(self, workspace: Workspace, request: BisectRequest) -> None:
        self.workspace, self._request = workspace, request
        self.say: Callable[[str], None] = lambda line: request.say(printable(line))
        self.result = BisectResult(message=f"The search has not finished. {_GO_ON}", logs=str(workspace.logs))
        self.trials = Trials(workspace, self.say, request.timeout_s)
        self.is_cut_short = self.ends_agree = False
        self._classifier: Classifier | None = None
        self._searched: list[Chain] = []

    def keep(self, result: BisectResult) -> None:
        with self.workspace.rewriting_results(self.say):
            self._request.keep(result)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """The answer stands only if the block ends well."""
        answer = self.result.verdict, self.result.message
        self.result.verdict, self.result.message = "inconclusive", "The search ended before its answer was checked."
        yield
        self.result.verdict, self.result.message = answer

    def search(self, chain: Chain) -> None:
        self._announce(chain)
        self._warn(chain.caveat(0, len(chain.revisions) - 1))
        result = self.result
        result.notes += self.trials.files.notes if self.trials.files else []
        result.good, result.bad = chain.revisions[0], chain.revisions[-1]
        kind = self._request.kind or self._guess_kind(chain)
        found, classifier = self._search_as(kind, chain)
        is_flaky = (
            kind == "performance" and result.bad in classifier.failures and result.good not in classifier.failures
        )
        if is_flaky and not (self._request.kind or found.steps or self.is_cut_short):
            # The guess was made from one run, in which the bad end happened to pass.
            found, classifier = self._search_as("functional", chain)
        result.changes = self._changes(chain, found, [])
        for change in result.changes:
            change.is_narrowed = change.is_culprit or change.suspects != chain.suspects(0, len(chain.revisions) - 1)
        result.culprits = list(dict.fromkeys(revision for change in result.changes for revision in change.suspects))
        if result.changes:
            result.verdict = "found" if all(change.is_culprit for change in result.changes) else "range"
            result.message = " ".join(map(messages.sentence, result.changes))
        elif self.is_cut_short:
            result.verdict, result.message = "inconclusive", "The search ended before it could blame anything."
        else:
            self._explain_no_culprit(found, classifier)
        if self.is_cut_short:
            result.notes.append(
                f"{'It was interrupted' if self.trials.interrupted else 'The budget is spent'}. {_GO_ON}"
            )

    def _search_as(self, kind: Kind, chain: Chain) -> tuple[SearchResult, Classifier]:
        threshold = self._request.threshold_percent or DEFAULT_THRESHOLD_PERCENT
        self.trials.needs_figure = kind == "performance"
        in_pairs = isinstance(subject := self.trials.subject, CellSubject) and subject.is_paired
        self._classifier = classifier = Classifier(kind, threshold, chain.revisions[0], chain.revisions[-1], in_pairs)
        return self._search(chain, classifier.model.threshold), classifier

    def _explain_no_culprit(self, found: SearchResult, classifier: Classifier) -> None:
        assert found.ends
        self.result.verdict = "inconclusive"
        self.result.message = messages.without_culprit(found.ends, classifier)
        is_figure = isinstance(classifier.model, Figures)
        if found.ends.answer in (Answer.SAME, Answer.BETTER) and (is_figure or not classifier.failures):
            unread = self.trials.runs[-1].reading
            if not self._request.kind and not is_figure and unread.line and not unread.figure:
                raise UserError(
                    f"both ends pass, and give no figure that can be read: the last line is {unread.line!r}. "
                    f"{messages.FIGURE_ADVICE} To go by the exit code, say --type functional."
                )
            if self.trials.files:
                self.trials.files.check()
            self.result.verdict, self.ends_agree = "no_change", found.ends.answer is Answer.SAME
        if is_figure and (failure := classifier.failures.get(self.result.bad)):
            self.result.notes.append(f"At times the bad end {failure}. To follow that, use --type functional.")

    def _guess_kind(self, chain: Chain) -> Kind:
        """Performance if the good end prints a figure and the bad one does not fail."""
        with contextlib.suppress(TimeoutError):
            good = self.trials.peek(chain.builder, chain.revisions[0])
            if good.figure and self.trials.peek(chain.builder, chain.revisions[-1]).ending != "failed":
                return "performance"
        return "functional"

    def _warn(self, note: str) -> None:
        """At once, and again with the result."""
        if note and note not in self.result.notes:
            self.say(note)
            self.result.notes.append(note)

    def _announce(self, chain: Chain) -> None:
        self._searched.append(chain)
        count, good, bad = len(chain.revisions) - 1, short(chain.revisions[0]), short(chain.revisions[-1])
        builds = 2 + math.ceil(math.log2(count))
        self.say(f"Searching {plural(count, chain.noun)} from {good} to {bad}, in about {builds} builds.")

    def _search(self, chain: Chain, threshold: float) -> SearchResult:
        assert self._classifier
        run = functools.partial(self._classifier.measure, self.trials, chain)
        search = Search(len(chain.revisions), run, self.trials.build_cost, self._classifier.model)
        if isinstance(subject := self.trials.subject, CellSubject):
            if subject.is_paired:
                search.run_pair = functools.partial(self._classifier.measure_pair, self.trials, chain)
            if subject.follows_code:
                search.code_of = lambda position: self.trials.code_hash(chain.builder, chain.revisions[position])
        found = search.find(threshold)
        self.is_cut_short |= found.budget_spent
        return found

    def _changes(self, chain: Chain, found: SearchResult, within: list[str]) -> list[BisectedChange]:
        """Oldest first."""
        for step, revert in found.undone:
            made, undone = (short(chain.in_order(*sorted((one.good, one.bad)))[1]) for one in (step, revert))
            self.result.notes.append(f"{made} and {undone} each made a change too, and the two cancel out.")
        if found.unexplained and found.steps:
            self.result.notes.append("Part of the ends' difference could not be traced to any one revision.")
        steps = sorted(found.steps, key=lambda step: abs(step.good + step.bad - 2 * chain.oldest))
        return [change for step in steps for change in self._narrow(chain, step, within)]

    def _narrow(self, chain: Chain, step: LocatedStep, within: list[str]) -> list[BisectedChange]:
        assert self._classifier
        change, newer = self._change(chain, step, within), chain.in_order(step.good, step.bad)[1]
        if not step.confirmation:
            return [change]
        if changes := self._where_passing_stops(chain.part(step.good, step.bad), within):
            return changes
        self._warn(chain.caveat(step.good, step.bad))
        try:
            finer = chain.inside(step.good, step.bad)
        except (UserError, TimeoutError) as error:
            self.result.notes.append(f"{short(newer)} could not be narrowed further: {error}")
            return [change]
        changes, is_cleared = [], True
        for inner in finer:
            self._announce(inner)
            found = self._search(inner, min(self._classifier.model.threshold, 0.7 * step.size))
            changes += self._changes(inner, found, [*within, newer])
            is_cleared &= bool(found.ends and found.ends.answer in (Answer.SAME, Answer.BETTER))
            if not found.steps:
                self.result.notes.append(messages.not_narrowed(newer, inner, found, self._classifier))
        if is_cleared and step.bad - step.good == 1:
            # No branch of a merge has the change, so it came with the merge itself.
            change.suspects = [newer]
        return changes or [change]

    def _where_passing_stops(self, gap: Chain, within: list[str]) -> list[BisectedChange]:
        """Revisions just before a step that raise the same exception in other words have the same fault.

        Only there: elsewhere, that is more likely another fault, which came and went.
        """
        assert self._classifier
        if isinstance(self._classifier.model, Figures):
            return []
        changes = []
        if self._classifier.accept_rewordings(gap.revisions[1:-1]):
            found = self._search(gap, self._classifier.model.threshold)
            changes = self._changes(gap, found, within)
        for note in messages.changes_of_error(gap.revisions[1:], self._classifier):
            self._warn(note)
        return changes

    def _change(self, chain: Chain, step: LocatedStep, within: list[str]) -> BisectedChange:
        assert self._classifier
        (older, newer), is_fix = chain.in_order(step.good, step.bad), step.bad <= chain.oldest
        change = BisectedChange(
            chain.suspects(step.good, step.bad), bool(step.confirmation), is_fix, older, within=within
        )
        change.title = chain.title(newer)
        if not step.confirmation and (
            pair := self._classifier.likeliest_step(chain.revisions[step.good : step.bad + 1])
        ):
            change.likeliest = chain.suspects(*map(chain.revisions.index, pair))
        if test := step.confirmation:
            change.before, change.after = map(self._classifier.describe, test.values[:: -1 if is_fix else 1])
            if failure := self._classifier.failures.get(chain.revisions[step.bad]):
                change.error, change.error_kind = str(failure), failure.kind
            with contextlib.suppress(UserError, TimeoutError):
                change.changed_with = [
                    f"{other.name} {other.before or 'none'} → {other.after or 'none'}"
                    for other in chain.builder.changed_with(older, newer)
                ]
            if isinstance(model := self._classifier.model, Figures) and not test.is_off_scale():
                middle = test.size * model.sign * (-1 if is_fix else 1)
                change.ratio = math.exp(middle)
                change.interval = (math.exp(middle - test.margin), math.exp(middle + test.margin))
        return change

    def tally(self) -> BisectResult:
        result, trials = self.result, self.trials
        result.seconds = time.monotonic() - self.workspace.started
        result.subject = trials.subject.title if trials.subject else ""
        result.builds, result.runs = len(trials.builds), len(trials.runs)
        unusable = self._classifier.unusable if self._classifier else {}
        in_order = (revision for chain in self._searched for revision in chain.revisions if revision in trials.builds)
        for revision in dict.fromkeys(in_order):
            readings = [trials.describe(ran.reading) for ran in trials.runs if ran.revision == revision]
            summary = unusable.get(revision) or listed(list(dict.fromkeys(readings)), most=6)
            result.tried.append(Tried(revision, len(readings), summary or trials.describe_code(revision)))
        return result
