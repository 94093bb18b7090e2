"""Whether cells measured at different times, or on different machines, may form one run."""

from __future__ import annotations

import dataclasses

from speedtrap.core.run import Run


def _facts(run: Run) -> dict[str, object]:
    """All that could change a figure. Hosts, paths and limits may differ."""
    environment, plan = run.environment, run.plan
    return {
        "the method": run.method,
        "the torch commit": environment.torch_commit,
        "the processor": environment.machine.cpu,
        "the accelerator": environment.machine.accelerator,
        "the version of Python": environment.python_version,
        "the toolchain": environment.toolchain,
        "the thread settings": environment.threads,
        "the variables": environment.variables,
        "the project's commit": run.project.commit,
        "the batch size": plan.options.batch_size,
        "--warm-compile": plan.options.warm_compile,
        "--no-skip": plan.options.no_skip,
        **{f"the package {name}": version for name, version in environment.packages.items()},
        **{f"the config {name}": dataclasses.replace(each, description="") for name, each in plan.configs.items()},
        **{
            f"the code of {name}" + f" in {suite}" * (len(plan.entries) > 1): entry.version
            for suite, entries in plan.entries.items()
            for name, entry in entries.items()
        },
    }


def unlikeness(first: Run, later: Run) -> str:
    """The first thing that changed, or nothing."""
    if first.plan.shard_count != later.plan.shard_count:
        return f"the number of shards changed from {first.plan.shard_count} to {later.plan.shard_count}"
    if first.plan.cells != later.plan.cells and (odd := set(first.plan.cells) ^ set(later.plan.cells)):
        return f"the plan changed, in {min(odd)} for one"
    then, now = _facts(first), _facts(later)
    # A package may be added before a resume. Shards come in any order, so they must be alike both ways.
    for what in then | now if first.plan.shard_count else then:
        if (before := then.get(what)) != (after := now.get(what)):
            return f"{what} changed from {before or 'none'} to {after or 'none'}"
    return ""
