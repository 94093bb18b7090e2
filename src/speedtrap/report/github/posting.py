"""Sends documents to GitHub. A hidden first line marks each as ours, so that a rerun finds it."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from speedtrap.core.errors import UserError
from speedtrap.report.model import RunReport
from speedtrap.report.render import document as doc
from speedtrap.report.render.markdown import to_markdown
from speedtrap.report.views import report_view
from speedtrap.report.views.findings_view import owners_paragraph
from speedtrap.store import Store
from speedtrap.store.decision import ACCEPTED, NOTIFIED, REOPENED

if TYPE_CHECKING:
    from speedtrap.analysis.findings.finding import Finding
    from speedtrap.report.github.api import GitHub, Item

# GitHub takes 65,536 characters in a body, and 1 MiB of summary from a step.
_BODY_BYTES, _SUMMARY_BYTES = 65_000, 900_000
_MOST_NOTIFIED = 500


@dataclass(frozen=True)
class Destination:
    comment: int | None = None
    """The number of an issue or pull request."""
    repository: str | None = None
    job_summary: bool = False
    dry_run: bool = False


def _marker(key: str) -> str:
    return f"<!-- speedtrap {hashlib.sha256(key.encode()).hexdigest()[:12]} "


def marked_body(blocks: Sequence[doc.Block], key: str, notified: Collection[str] = ()) -> str:
    first_line = f"{_marker(key)}{' '.join(sorted(notified))} -->\n"
    return first_line + to_markdown(blocks, _BODY_BYTES - len(first_line))


def _new_body(blocks: Sequence[doc.Block], key: str, news: Collection[str], call: Sequence[doc.Block]) -> str:
    """The call goes below the title and the verdict."""
    return marked_body([*blocks[:2], *call, *blocks[2:]] if news else blocks, key, news)


def _notified_by(item: Item) -> set[str]:
    return set(item["body"].partition("-->")[0].split()[3:])


def connect(repository: str | None) -> contextlib.closing[GitHub]:
    # Not at the top: httpx is slow to import, and most reports go nowhere.
    from speedtrap.report.github.api import GitHub

    return contextlib.closing(GitHub(repository))


def marked(github: GitHub, path: str, key: str, **query: str) -> Iterator[Item]:
    items = github.items(path, **query)
    return (item for item in items if (item.get("body") or "").startswith(_marker(key)) and github.is_ours(item))


def _write_job_summary(blocks: Sequence[doc.Block], dry_run: bool) -> str:
    if dry_run:
        return "Would add it to the job summary."
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        raise UserError("GITHUB_STEP_SUMMARY is not set. A job summary can only be written in GitHub Actions.")
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(to_markdown(blocks, max(_SUMMARY_BYTES - file.tell(), 0)))
    return "Added it to the job summary."


def _comment(
    github: GitHub, number: int, blocks: Sequence[doc.Block], key: str, news: Collection[str], call: Sequence[doc.Block]
) -> str:
    """Only a new comment notifies anyone. So there is one if there is news, and otherwise the last is updated."""
    path = f"issues/{number}/comments"
    earlier = list(marked(github, path, key))
    if earlier and not (news := set(news).difference(*map(_notified_by, earlier))):
        body = marked_body(blocks, key, _notified_by(earlier[-1]))
        updated = github.update(f"issues/comments/{int(earlier[-1]['id'])}", {"body": body})
        return f"Updated {updated.get('html_url', '')}"
    known = {item["id"] for item in earlier}
    body = _new_body(blocks, key, news, call)
    made = github.create(
        path,
        {"body": body},
        lambda: next((item for item in marked(github, path, key) if item["id"] not in known), None),
    )
    return f"Posted {made.get('html_url', '')}"


def send(
    blocks: Sequence[doc.Block], key: str, to: Destination, news: Collection[str] = (), call: Sequence[doc.Block] = ()
) -> Iterator[str]:
    """Says what it did, step by step. `key` names the comment; `call` is added to one that announces `news`."""
    if to.job_summary:
        yield _write_job_summary(blocks, to.dry_run)
    if to.comment and to.dry_run:
        body = _new_body(blocks, key, news, call)
        yield f"Would {'post' if news else 'post or update'} this comment on #{to.comment}:\n\n{body}"
    elif to.comment:
        with connect(to.repository) as github:
            yield _comment(github, to.comment, blocks, key, news, call)


def _is_untold(finding: Finding) -> bool:
    """One that is open after it was accepted has outgrown that, which is news again."""
    last = finding.last(NOTIFIED, ACCEPTED, REOPENED)
    return not (last and finding.last(NOTIFIED)) or last.kind == ACCEPTED


def _news_key(finding: Finding) -> str:
    acceptances = sum(decision.kind == ACCEPTED for decision in finding.decisions)
    return f"{finding.id}+{acceptances}" if acceptances else finding.id


def post_report(store: Store, report: RunReport, to: Destination) -> Iterator[str]:
    """A finding counts as notified only once GitHub has the comment, so a failed post is made up for by the next."""
    if not (to.comment or to.job_summary):
        return
    # Another plan's findings are for its own report and owners, which may be posting at this moment.
    own = {row.cell for row in report.workloads}
    kept = [finding for finding in report.findings if report.in_history and own.intersection(finding.cells)]
    untold = [finding for finding in kept if finding.is_open and finding.serious and _is_untold(finding)]
    news = untold[:_MOST_NOTIFIED]
    key = f"report {report.plan} {'history' if report.in_history else report.kind}"
    call = [owners_paragraph(report.owners)] if report.owners else []
    yield from send(report_view.blocks(report), key, to, list(map(_news_key, news)), call)
    for finding in news if to.comment and not to.dry_run else ():
        store.decide(finding.decision(NOTIFIED, f"in a comment on #{to.comment}", report.run))
