"""The v3 record of PyTorch's benchmark database, as far as we read it."""

from __future__ import annotations

from typing import Any

import msgspec

from speedtrap.store.imported import Column, Facts

HARNESS = "TorchInductor"
SKIPPED = "TorchInductor (skipped)"
"""The benchmark of a skipped cell. Under the harness's name, PyTorch's dashboard would count it as a failure."""
LABEL = "speedtrap"
"""The key in `benchmark.extra_info` under which we write what the format has no field for."""
CI_FIELDS = ("name", "repo", "workflow_id", "run_attempt", "job_id")


class Label(msgspec.Struct):
    run: str
    column: Column
    facts: Facts


class V3Benchmark(msgspec.Struct):
    name: str
    mode: str | None = None
    dtype: str | None = None
    extra_info: dict[str, Any] | None = None


class V3Model(msgspec.Struct):
    name: str
    type: str | None = None
    backend: str | None = None
    origins: list[str] | None = None
    extra_info: dict[str, Any] | None = None


class V3Metric(msgspec.Struct):
    name: str
    benchmark_values: list[int | float | str | None] | None = None
    target_value: int | float | str | None = None
    extra_info: dict[str, Any] | None = None


class V3Runner(msgspec.Struct):
    type: str | None = None
    cpu_info: str | None = None
    gpu_info: str | None = None


class V3Record(msgspec.Struct):
    benchmark: V3Benchmark
    model: V3Model
    metric: V3Metric
    inputs: dict[str, Any] | None = None
    runners: list[V3Runner] | None = None
    timestamp: float | None = None
    name: str | None = None
    repo: str | None = None
    head_branch: str | None = None
    head_sha: str | None = None
    workflow_id: int | None = None
    run_attempt: int | None = None
    job_id: int | None = None
