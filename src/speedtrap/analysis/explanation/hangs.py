"""Where a cell was when its time ran out, from the stack that it was asked to write to its log."""

from __future__ import annotations

import re

from speedtrap.core import diagnostics as words
from speedtrap.core.diagnostics import Place, short_path

_STACK = re.compile(r"(?m)^(?:Current thread .*|Stack) \(most recent call first\):\n((?:  .*\n?)+)")
_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')
_NOT_THE_USERS = re.compile(r"/torch/|/sympy/|/speedtrap/(worker|core)/|/lib/python[\d.]+t?/(?!\w+-packages/)|^<")
# The first that matches a frame, from the innermost one out. Compiled code runs under these packages too.
_PHASES = {
    "": r"/_dynamo/eval_frame\.py|/_inductor/output_code\.py",
    words.AUTOTUNING: r"/_inductor/(select_algorithm|autotune_process|runtime/benchmarking)\.py",
    words.KERNEL_COMPILER: r"/_inductor/(cpp_builder|async_compile)\.py",
    words.INDUCTOR: r"/_inductor/(compile_fx|graph|scheduler|lowering|codegen/|fx_passes/)",
    words.AOT_AUTOGRAD: r"/_functorch/(aot_autograd|partitioners)\.py",
    words.BACKEND: r"/_dynamo/repro/after_dynamo\.py",
    words.DYNAMO: r"/_dynamo/(convert_frame|symbolic_convert)\.py",
}


def where_it_hung(log: str) -> str:
    """Such as `in Inductor, at passes.py:12 in fuse`. Empty if the log has no stack."""
    stacks: list[list[tuple[str, str, str]]] = [_FRAME.findall(stack) for stack in _STACK.findall(log)]
    # A script's own stack comes beside that of the worker that waits for it.
    frames = max(reversed(stacks), key=lambda stack: any(not _NOT_THE_USERS.search(f[0]) for f in stack), default=[])
    if not frames:
        return ""
    phases = (phase for file, _, _ in frames for phase, files in _PHASES.items() if re.search(files, file))
    own = next((frame for frame in frames if not _NOT_THE_USERS.search(frame[0])), frames[0])
    inner, outer = (Place(short_path(file), int(line), name) for file, line, name in (frames[0], own))
    within = f"in {phase}, " if (phase := next(phases, "")) else ""
    return f"{within}at {inner}" + (f", under {outer}" if outer != inner else "")
