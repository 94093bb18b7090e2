import json

import pytest
from repositories import invoke

from speedtrap.core.environment import Project
from speedtrap.report.advice import Adviser


@pytest.mark.parametrize(
    ("before", "after", "is_advised"),
    [
        ({"numpy": "2"}, {"numpy": "2", "flash-attn": "2.7"}, False),
        ({"triton": "3.0+cpu"}, {"triton": "3.0+cu128"}, False),
        ({"torch": "2.8.0a0+git1234"}, {"torch": "2.9.0a0+git5678"}, False),
        ({"flash-attn": "2.6"}, {"flash-attn": "2.7"}, True),
    ],
)
def test_a_bisection_is_advised_only_where_there_is_something_to_search(cli, nights, before, after, is_advised):
    project = Project("main", "a" * 40)
    nights.add(8, packages=before, project=project)
    nights.add(4, {"bert": 2}, packages=after, project=project)
    entries = {"zoo": {cell.workload: {"name": cell.workload, "builder": "zoo:build"} for cell in nights.cells}}
    for plan in cli.store.rglob("plan.json"):
        plan.write_text(plan.read_text().replace('"entries":{}', f'"entries":{json.dumps(entries)}'))
    (finding,) = nights.open()
    advice = Adviser(nights.store, nights.store.runs()).advise(finding)
    assert ("bisect --finding" in advice.next_command) == is_advised
    if not is_advised:
        # The nights differ in torch's commit too, which takes its source to search.
        assert "--source" in invoke(cli, "--finding", finding.id, code=2).stderr
