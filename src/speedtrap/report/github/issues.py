"""A GitHub issue for a finding: drafted, and filed once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import Review
from speedtrap.core.errors import UserError
from speedtrap.report.advice import Adviser
from speedtrap.report.facts import reproduce_command
from speedtrap.report.github import posting
from speedtrap.report.render import document as doc
from speedtrap.report.render.markdown import LONGEST_CODE, inert_title
from speedtrap.report.views.findings_view import issue_blocks
from speedtrap.store import Store
from speedtrap.store.decision import FILED

_TITLE_LENGTH = 250


def _attached(script: Path) -> list[doc.Block]:
    """Whole or not at all, since a script that is cut short does not run."""
    try:
        text = script.read_text("utf-8")
    except UnicodeDecodeError:
        raise UserError(f"{script} is not text. Attach a Python script.") from None
    if not 0 < len(text.strip()) <= len(text) <= LONGEST_CODE:
        raise UserError(
            f"an issue takes a script of 1 to {LONGEST_CODE:,} characters, and {script} has {len(text.strip()):,}. "
            "File it without --attach, and upload the script on GitHub."
        )
    return [doc.Heading("A script that shows it", 3), doc.Code(text, "python")]


def draft_issue(
    store: Store, reviewed: Review, finding: Finding, owners: Sequence[str] = (), script: Path | None = None
) -> dict[str, str]:
    if not finding.regressions:
        raise UserError(f"later runs do not bear out finding {finding.id}, so there is nothing to file.")
    run = store.heading(finding.first_run)
    reproduction = reproduce_command(run, finding.cells[0], portable=True)
    advice = Adviser(store, reviewed.history.runs).advise(finding)
    *opening, heading, table = issue_blocks(finding, advice, reproduction, owners or run.plan.owners)
    body = posting.marked_body([*opening, *(_attached(script) if script else []), heading, table], finding.id)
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
