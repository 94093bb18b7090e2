"""The lines that end a run of several configs."""

import click
import pytest
from history_files import outcome

from speedtrap.core.config import Config
from speedtrap.core.run import Plan, Run
from speedtrap.report.render.plain import to_plain
from speedtrap.report.views.run_view import run_blocks


def timed(config, speedup, compile_s=10, spread=0.01, status="pass", **more):
    made = outcome("net", status, config=config, speedup=speedup, latency_ms=12 / speedup, compile_s=compile_s, **more)
    made.intervals["speedup"] = (speedup - spread, speedup + spread)
    return made


def shown(outcomes, **configs):
    run = Run("one", "", Plan([made.cell for made in outcomes], configs=configs), outcomes=outcomes)
    return click.unstyle(to_plain(list(run_blocks(run)))).splitlines()


@pytest.mark.parametrize(
    ("outcomes", "ending"),
    [
        ([timed("a", 1.5), timed("b", 2, 30)], "net: b is fastest, at 2.00x; it repays its compile after 5,000 calls"),
        (
            [timed("a", 2, 6), timed("b", 2.1, 30)],
            "net: b and a cannot be told apart; a repays its compile after 1,000 calls",
        ),
        (
            [timed("a", 2, 6, spread=0.6), timed("b", 3, 30, spread=0.6)],
            "net: b and a cannot be told apart; a repays its compile after 1,000 calls",
        ),
        ([timed("a", 0.5), timed("b", 0.7)], "net: eager (no compile) is fastest"),
        ([timed("a", 1.04), timed("b", 0.7)], "net: a and eager (no compile) cannot be told apart"),
        ([timed("a", 0.5), timed("b", 9, status="not_compiled")], "net: eager (no compile) is fastest"),
        (
            [outcome("net", "wrong"), timed("b", 2, 6, status="unchecked")],
            "net: b (unchecked) is fastest, at 2.00x; it repays its compile after 1,000 calls",
        ),
        ([timed("a", 2), timed("a", 3, mode="training")], "2 cells: 2 pass."),
        ([outcome("net", "wrong"), outcome("net", "crash", config="b")], "2 cells: 1 wrong, 1 crash."),
    ],
)
def test_a_run_ends_with_the_best_config(outcomes, ending):
    assert shown(outcomes)[-1] == ending


def test_a_config_does_not_win_by_slowing_eager():
    outcomes = [timed("a", 2, 6, eager_latency_ms=12), timed("b", 4, eager_latency_ms=48)]
    outcomes[1].metrics["latency_ms"] = 12
    one_thread = Config("b", environment={"OMP_NUM_THREADS": "1"})
    assert shown(outcomes, b=one_thread)[-1] == "net: a is fastest, at 2.00x; it repays its compile after 1,000 calls"
    # Under the same variables it was the machine that slowed both.
    assert shown(outcomes)[-1].startswith("net: b is fastest, at 4.00x")


def test_the_table_shows_eagers_memory_within_a_terminal():
    memory = {"peak_memory_bytes": 4.49e6, "eager_peak_memory_bytes": 7.03e6, "graph_breaks": 0}
    head, row, *_ = shown([timed("default", 2, **memory), timed("max_autotune", 3, **memory)])[2:]
    assert head.endswith("memory  in eager  breaks")
    assert row.split()[-5:] == ["4.49", "MB", "7.03", "MB", "0"]
    assert len(shown([timed("default", 2, **memory), timed("freezing", 3, **memory)])[2]) <= 80
    assert len(shown([timed("default", 2), timed("freezing_cudagraphs", 3, warm_compile_s=1.5, **memory)])[2]) <= 100
