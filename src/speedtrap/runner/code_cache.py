"""Keeps what one cell compiled to in one environment, so that its later processes load that and do not compile."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.config import Config
from speedtrap.core.jobs import Phase

# Where the compiler chooses by timing, one lucky choice must not stand for every process.
_AGREEING_IF_TUNED = 3
_GRAPH_CACHES = ("fxgraph", "aotautograd")


def autotunes(config: Config, outcome: Outcome | None = None) -> bool:
    """Inductor has many settings that choose by timing, and more in each release, so they are known by their names."""
    variables = [name.lower() for name in (*os.environ, *config.environment) if name.startswith("TORCHINDUCTOR_")]
    evidence = outcome.evidence if outcome else {}
    workloads_own = [str(evidence.get(name, "")) for name in ("inductor_options", "compile_arguments")]
    workloads_own += outcome.diagnostics.settings if outcome and outcome.diagnostics else ()
    settings = [config.mode or "", *config.options, *variables, *workloads_own]
    return any(word in setting for setting in settings for word in ("autotune", "tuning", "benchmark"))


def may_be_crowded(outcome: Outcome) -> bool:
    """Whether another process may be to blame: it holds memory, and a GPU in exclusive mode admits only it."""
    has_failed = outcome.status.failed and not outcome.ran
    return outcome.status is Status.OOM or (has_failed and Phase.EAGER.value not in outcome.seconds)


class CodeCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: Path | None = None
        self._hashes: list[str] = []
        """Of each compile from an empty cache."""
        self._tunes = self._has_failed = False

    @property
    def is_reusable(self) -> bool:
        """Whether another compile is known to give the same code."""
        if self._has_failed or len(set(self._hashes)) != 1:
            return False
        return not self._tunes or (len(self._hashes) >= _AGREEING_IF_TUNED and all(self._hashes))

    def take(self, cold: bool) -> Path:
        """The compile cache for one more process."""
        if cold or not self._kept or not self.is_reusable:
            self._folder.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(dir=self._folder))
        # Triton's launch settings are chosen by timing too, and no hash shows them, so each process chooses its own.
        for choice in self._kept.rglob("*.best_config"):
            choice.unlink(missing_ok=True)
        return self._kept

    def give_back(self, taken: Path, config: Config, outcome: Outcome) -> None:
        if not outcome.ran:
            self._has_failed |= not may_be_crowded(outcome)
        elif taken != self._kept:
            self._hashes.append(outcome.code_hash)
            # On an accelerator, Inductor chooses by timing even with its default settings.
            self._tunes |= outcome.cell.device != "cpu" or autotunes(config, outcome)
            self._kept = self._kept or taken
        if taken != self._kept:
            shutil.rmtree(taken, ignore_errors=True)

    def copy_to(self, folder: Path) -> None:
        """Only the built kernels, which are keyed by their source. A cached graph would hide a changed lowering."""
        if self._kept:
            shutil.copytree(self._kept, folder, ignore=shutil.ignore_patterns(*_GRAPH_CACHES), dirs_exist_ok=True)
