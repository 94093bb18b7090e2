import pytest

from speedtrap.analysis.config_tradeoffs import calls_to_repay


@pytest.mark.parametrize(
    ("extra_s", "saved_ms", "calls"), [(90, 2, 45_000), (1, 3, 334), (-5, 1, 0), (90, 0, None), (-5, -1, None)]
)
def test_calls_to_repay(extra_s, saved_ms, calls):
    assert calls_to_repay(extra_s, saved_ms) == calls
