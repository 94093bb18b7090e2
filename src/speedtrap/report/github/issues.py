"""A GitHub issue for a finding: drafted, and filed once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import Review
from speedtrap.core.errors import UserError
from speedtrap.report.advice import Adviser
from speedtrap.report.facts import reproduce_command
from speedtrap.report.github import posting
from speedtrap.report.render.markdown import inert_title
from speedtrap.report.views.findings_view import issue_blocks
from speedtrap.store import Store
from speedtrap.store.decision import FILED

_TITLE_LENGTH = 250


def draft_issue(store: Store, reviewed: Review, finding: Finding, owners: Sequence[str] = ()) -> dict[str, str]:
    if not finding.regressions:
        raise UserError(f"later runs do not bear out finding {finding.id}, so there is nothing to file.")
    run = store.heading(finding.first_run)
    reproduction = reproduce_command(run, finding.cells[0], portable=True)
    advice = Adviser(store, reviewed.history.runs).advise(finding)
    body = posting.marked_body(issue_blocks(finding, advice, reproduction, owners or run.plan.owners), finding.id)
    return {"title": inert_title(finding.title, _TITLE_LENGTH), "body": body}


def file_issue(store: Store, reviewed: Review, finding: Finding, draft: dict[str, str], repository: str | None) -> str:
    """Says where it is. GitHub is asked first, in case it was filed from another copy of the store."""
    if filed := finding.last(FILED):
        return f"Filed already: {filed.note}"
    # `since` keeps a large repository's listing short: nothing was filed before the finding's first run.
    day = store.heading(finding.first_run).started[:10]
    query = {"state": "all"} | ({"since": f"{day}T00:00:00Z"} if day else {})
    with posting.connect(repository) as github:

        def find() -> dict[str, Any] | None:
            return next(posting.marked(github, "issues", finding.id, **query), None)

        address = str((find() or github.create("issues", draft, find)).get("html_url", ""))
    store.decide(finding.decision(FILED, address, reviewed.latest_run))
    return f"Filed {address}"
