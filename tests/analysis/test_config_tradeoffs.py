import pytest

from speedtrap.analysis.config_tradeoffs import ConfigPairs, calls_to_repay
from speedtrap.analysis.findings.review import review


@pytest.mark.parametrize(
    ("extra_s", "saved_ms", "calls"), [(90, 2, 45_000), (1, 3, 334), (-5, 1, 0), (90, 0, None), (-5, -1, None)]
)
def test_calls_to_repay(extra_s, saved_ms, calls):
    assert calls_to_repay(extra_s, saved_ms) == calls


def test_configs_are_compared_in_the_last_version_that_both_ran(nights):
    nights.add(2, {"cudagraphs": 0.5})
    nights.add(1, {"default": 9}, workload_hash="v2", cells=[cell for cell in nights.cells if cell.config == "default"])
    reviewed = review(nights.store)
    found = ConfigPairs(reviewed.history, reviewed.detection.noise, reviewed.limits).between("default", "cudagraphs")
    assert [(row.run, row.ratio) for row in found] == [(1, pytest.approx(0.5, rel=0.06))] * 12
