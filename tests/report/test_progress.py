import re

from speedtrap.core.cell import Outcome, Status
from speedtrap.report.views.progress import ProgressView


def test_the_bar_shows_the_time_left(nights, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    run = nights.store.read(nights.add())
    monkeypatch.setattr(run.plan, "skip_reason", lambda _: "")
    with ProgressView(nights.store) as view:
        view.run_started(run, nights.cells, 1)
        view.cell_started(nights.cells[1])
        view.cell_finished(Outcome(nights.cells[0], Status.PASS, seconds={"total": 60}))
    assert re.search(r"about \d+ min \d+ s left resnet50 default", capsys.readouterr().err)
