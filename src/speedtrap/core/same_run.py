"""Whether cells measured at different times, or on different machines, may form one run."""

from __future__ import annotations

import dataclasses

from speedtrap.core.run import Run

# Hosts, their kernels, paths and limits may differ. An edit that matters shows in the code of a workload.
_HARMLESS = ("host", "system", "uncommitted")


def _settings(run: Run) -> dict[str, object]:
    """All that could change a figure, outside the environment."""
    plan = run.plan
    return {
        "the method": run.method,
        "the batch size": plan.options.batch_size,
        "--warm-compile": plan.options.warm_compile,
        "--no-skip": plan.options.no_skip,
        **{f"the config {name}": dataclasses.replace(config, description="") for name, config in plan.configs.items()},
        **{
            f"the code of {name} in {suite}" if len(plan.entries) > 1 else f"the code of {name}": entry.version
            for suite, entries in plan.entries.items()
            for name, entry in entries.items()
        },
    }


def first_mismatch(first: Run, later: Run) -> str:
    """The first thing that changed, or nothing."""
    if first.plan.shard_count != later.plan.shard_count:
        return f"the number of shards changed from {first.plan.shard_count} to {later.plan.shard_count}"
    if first.plan.cells != later.plan.cells and (odd := set(first.plan.cells) ^ set(later.plan.cells)):
        return f"the plan changed, in {min(odd)} for one"
    for change in later.changes_since(first):
        # A package may be added before a resume. Shards come in any order, so they must be alike both ways.
        may_be_added = change.kind == "package" and not change.before and not first.plan.shard_count
        if change.kind not in _HARMLESS and not may_be_added:
            return f"{change.label} changed from {change.before or 'none'} to {change.after or 'none'}"
    then, now = _settings(first), _settings(later)
    for what in then | now:
        if (before := then.get(what)) != (after := now.get(what)):
            return f"{what} changed from {before or 'none'} to {after or 'none'}"
    return ""
