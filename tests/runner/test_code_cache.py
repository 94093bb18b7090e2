import pytest

from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.config import Config
from speedtrap.runner.code_cache import CodeCache, autotunes

PLAIN, TUNED = Config("plain"), Config("tuned", mode="max-autotune")


def outcome(code_hash="", device="cpu", status=Status.PASS, **fields):
    return Outcome(
        Cell("models", "net", "default", "inference", "float32", device), status, code_hash=code_hash, **fields
    )


def after(folder, config, outcomes):
    cache = CodeCache(folder)
    for each in outcomes:
        taken = cache.take(cold=True)
        for name in ("kernel.so", "kernel.best_config"):
            (taken / name).touch()
        cache.give_back(taken, config, each)
    return cache


@pytest.mark.parametrize(
    ("config", "device", "hashes", "loads"),
    [
        (PLAIN, "cpu", "a", True),
        (PLAIN, "cpu", [""], True),
        (PLAIN, "cpu", "ab", False),
        (TUNED, "cpu", "aa", False),
        (TUNED, "cpu", "aaa", True),
        (TUNED, "cpu", "aba", False),
        (PLAIN, "cuda", "a", False),
        (PLAIN, "cuda", "aaa", True),
        (PLAIN, "cuda", [""] * 3, False),
    ],
)
def test_code_is_loaded_only_once_it_is_known_to_be_the_same(tmp_path, config, device, hashes, loads):
    cache = after(tmp_path, config, [outcome(each, device) for each in hashes])
    assert len(list(tmp_path.iterdir())) == 1
    assert [path.name for path in cache.take(cold=False).iterdir()] == ["kernel.so"] * loads
    assert not list(cache.take(cold=True).iterdir())


@pytest.mark.parametrize(("status", "loads"), [(Status.WRONG, False), (Status.CRASH, False), (Status.OOM, True)])
def test_after_a_failure_of_its_own_each_process_compiles(tmp_path, status, loads):
    failure = outcome(status=status, seconds={"eager": 1})
    assert after(tmp_path, PLAIN, [outcome("a"), failure, outcome("a")]).is_reusable is loads


@pytest.mark.parametrize(
    ("config", "evidence", "tunes"),
    [
        (Config("benchmark", "no autotune here"), {}, False),
        (Config("mine", mode="max-autotune"), {}, True),
        (Config("mine", options={"coordinate_descent_tuning": True}), {}, True),
        (Config("mine", environment={"TORCHINDUCTOR_MAX_AUTOTUNE": "1"}), {}, True),
        (Config("mine"), {"inductor_options": "max_autotune=True"}, True),
        (Config("mine"), {"compile_arguments": "mode='max-autotune'"}, True),
    ],
)
def test_autotuning_is_told_by_the_settings_and_not_by_the_description(config, evidence, tunes):
    assert autotunes(config, outcome(evidence=evidence)) is tunes
