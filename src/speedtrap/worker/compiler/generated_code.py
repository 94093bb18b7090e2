"""Inductor's output as kernels by name, without whatever differs between two compiles that made the same code."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping

from speedtrap.core.diagnostics import OTHER_KERNELS, WRAPPER, KernelCode, kernel_name, pack_code
from speedtrap.core.secrets import without_secrets

# Both keep a cell's diagnostics smaller than the rest of its outcome.
_MOST_NAMED, _ROOM_FOR_SOURCE = 16, 900
_MOST_SOURCES_TRIED = 5
_KERNEL = re.compile(r"^(\w+) = async_compile\.\w+\([^\n]*?'''(.*?)'''[^\n]*", re.MULTILINE | re.DOTALL)
# As a wrapper in C++ has them.
_CPP_KERNEL = re.compile(r'(?ms)^(?=extern "C" +void +(cpp_\w+)\()([^;{]*\{.*?^\})')
_BENCHMARK = re.compile(r"^def (?:get_args|benchmark_compiled_module)\(", re.MULTILINE)
_NOT_CODE = re.compile(
    r"(?m)^(?:[ \t]*(?:# |// |#include ).*|(?:import|from) .*|\w+ = (?:torch\.[\w.]+|None  # .*)"
    r"|async_compile = .*|async_compile\.wait.*|del async_compile)$"
)
# The same in every module of the releases that have it.
_RUNNER = re.compile(r"(?ms)^class Runner:\n.*?(?=^    def call\()|^runner = Runner\(.*")
# Which of a machine's devices it ran on, a hash of the installed Triton, and the cache's folder.
_INCIDENTAL = re.compile(
    r"((?:cuda:|xpu:|stream|get_raw_stream\(|_DeviceGuard\(|set_device\(|type='\w+', index=))\d+"
    r"|('backend_hash': )'\w+'"
    r'|(")/[^"\n]*/'
)


def _plain(code: str) -> str:
    code = _INCIDENTAL.sub(lambda found: found[1] or found[2] or found[3], _NOT_CODE.sub("", code))
    return "\n".join(line.rstrip() for line in code.splitlines() if line.strip())


def sources_by_name(modules: Iterable[str]) -> dict[str, list[str]]:
    """Sorted, since graphs need not be compiled in the same order."""
    found: dict[str, list[str]] = {}
    for module in modules:
        module = _BENCHMARK.split(module, 1)[0]
        for pattern in (_KERNEL, _CPP_KERNEL):
            for name, source in pattern.findall(module):
                found.setdefault(kernel_name(name), []).append(kernel_name(_plain(source)))
            module = pattern.sub("", module)
        found.setdefault(WRAPPER, []).append(_plain(_RUNNER.sub("", module)))
    return {name: sorted(found[name]) for name in sorted(found)}


def digest(sources: object) -> str:
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:16]


def whole_text(sources: list[str]) -> str:
    return without_secrets("\n".join(sources))


def packed(sources: Mapping[str, list[str]], kernels_ms: Mapping[str, float]) -> str:
    """Fingerprints of the slowest kernels, and the source of as many as there is room for."""
    slowest = sorted(sources.keys() - {WRAPPER}, key=lambda name: (-kernels_ms.get(name, 0), name))
    named = [*slowest[:_MOST_NAMED], WRAPPER]
    code = {name: KernelCode(digest(sources[name])[:6], len(sources[name]), "") for name in named}
    if others := slowest[_MOST_NAMED:]:
        # Which these are depends on the timing, so they have no fingerprint.
        code[OTHER_KERNELS] = KernelCode("", sum(len(sources[name]) for name in others), "")
    for name in (*slowest[:_MOST_SOURCES_TRIED], WRAPPER):
        with_source = code | {name: code[name]._replace(source=whole_text(sources[name]))}
        if len(with_source[name].source) < 30 * _ROOM_FOR_SOURCE and len(pack_code(with_source)) <= _ROOM_FOR_SOURCE:
            code = with_source
    return pack_code(code)
