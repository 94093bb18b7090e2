"""What upstream's file and folder names mean, in every era."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import PurePosixPath

from speedtrap.core.cell import UNKNOWN
from speedtrap.plan.tags import DASHBOARD_SUITES
from speedtrap.store.imported import PERFORMANCE, Column

DEVICES = ("cpu", "cuda", "xpu", "mps", "hpu", "npu", "xla", "mtia")
PLACEHOLDER = "cudagraphs_low_precision"

# Our configs, with upstream's names for each: runner.py's first, the CI's last.
_COMPILERS = {
    "default": ("inductor_no_cudagraphs", "inductor_default", "inductor_no_cudagraphs"),
    "cudagraphs": ("inductor", "inductor_cudagraphs", "inductor_with_cudagraphs"),
    "dynamic": ("inductor_cudagraphs_dynamic", "inductor_dynamic"),
    "freezing_cudagraphs": ("inductor_cudagraphs_freezing", "inductor_with_cudagraphs_freezing"),
    "freeze_autotune_cudagraphs": ("inductor_with_cudagraphs_freezing_autotune",),
    "freezing": ("inductor_no_cudagraphs_freezing", "inductor_freezing"),
    # runner.py's `cudagraphs` is a backend without Inductor.
    "aot_cudagraphs": ("aot_cudagraphs", "cudagraphs", "aot_cudagraphs"),
    "eager": ("eager",),
    "aot_eager": ("aot_eager",),
}
_CONFIG_OF = {compiler: config for config, compilers in _COMPILERS.items() for compiler in compilers}
_WITHOUT_CUDA_GRAPHS = {"cudagraphs": "default", "freezing_cudagraphs": "freezing"}
_MACHINE_TAGS = ("a100", "a10g", "h100", "b200", "x86", "x86_zen", "aarch64")

# What follows the test's name is what a browser or a copy adds: " (1)", or the hash in a store's originals.
_FILE = re.compile(
    rf"(?P<compiler>.+?)_(?P<suite>{'|'.join(DASHBOARD_SUITES)}|[^_]+)"
    r"_(?P<dtype>amp_bf16|amp_fp16|amp|b?float16|float32|int8|quant|notset|unknown)"
    r"_(?P<mode>training|inference|unknown)_(?P<tag>unknown|(?!unknown)[a-z0-9_]+?)(?:_(?P<test>performance|accuracy))?"
    r"(?:(?<=performance)_.*|(?<=accuracy)_.*|[^a-z0-9_].*)?"
)
_PLAIN_FILE = re.compile(r"(?:(speedup|accuracy)_(\w+)|inductor)(?:\W.*)?")
_DAY_FOLDER = re.compile(r"day_(\d{1,3})_\d\d?_\d\d?_(\d\d)(?:[_ ].*)?", re.IGNORECASE)


@dataclass(frozen=True)
class FileName:
    """What a result file's name says."""

    compiler: str = ""
    suite: str = UNKNOWN
    dtype: str = UNKNOWN
    mode: str = UNKNOWN
    device: str = UNKNOWN
    machine: str = ""
    test: str = ""
    complete: bool = False

    def column(self, device: str) -> Column:
        # A bare backend's name does not tell whether CUDA graphs were on, so it stays as it is.
        config = config_of(self.compiler, device) if self.complete else self.compiler or UNKNOWN
        return Column(self.suite, config, self.mode, self.dtype, device)


def config_of(compiler: str, device: str) -> str:
    config = _CONFIG_OF.get(compiler) or compiler.removeprefix("inductor_")
    return _WITHOUT_CUDA_GRAPHS.get(config, config) if device == "cpu" else config


def compiler_of(config: str, ci: bool) -> str:
    if config in _COMPILERS:
        return _COMPILERS[config][-1 if ci else 0]
    return f"inductor_{config}"


def parse_file_name(name: str) -> FileName:
    stem = PurePosixPath(name.replace("\\", "/")).stem.lower()
    if found := _FILE.fullmatch(stem):
        device, _, machine = found["tag"].partition("_")
        if device == "rocm":
            device, machine = "cuda", found["tag"]
        dtype = "float32" if found["dtype"] == "notset" else found["dtype"]
        return FileName(
            found["compiler"], found["suite"], dtype, found["mode"], device, machine, found["test"] or "", True
        )
    if found := _PLAIN_FILE.fullmatch(stem):
        return FileName(found[2] or "inductor", test=PERFORMANCE if found[1] == "speedup" else found[1] or "")
    return FileName()


def file_stem(compiler: str, column: Column, machine: str) -> str:
    """Without the test."""
    tag = f"{column.device}_{machine}" if machine in _MACHINE_TAGS else "rocm" if machine == "rocm" else column.device
    return "_".join([compiler, column.suite, column.dtype, column.mode, tag])


def date_of_folder(name: str) -> str:
    """From the day of the year, since upstream once put the month before the day. Empty if it gives none."""
    if not (found := _DAY_FOLDER.fullmatch(name)):
        return ""
    year = 2000 + int(found[2])
    day = date(year, 1, 1) + timedelta(days=int(found[1]) - 1)
    return day.isoformat() if day.year == year else ""
