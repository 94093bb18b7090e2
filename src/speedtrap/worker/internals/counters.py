"""What Dynamo and Inductor count, and Dynamo giving up."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from speedtrap.core.secrets import without_secrets
from speedtrap.worker.internals.access import may_move, torch_module

BRANCH_ON_DATA = "Data-dependent branching"


def _counters() -> dict[str, collections.Counter[str]]:
    counters: dict[str, collections.Counter[str]] = torch_module("_dynamo.utils").counters
    return counters


@dataclass(frozen=True)
class Counts:
    """Dynamo's counters since `reset_compiler`."""

    graphs: int = 0
    captured_calls: int = 0
    graph_breaks: collections.Counter[str] = field(default_factory=collections.Counter)
    cache_hits: int = 0
    cudagraph_skips: int = 0
    recompiles: int = 0

    def plus(self, other: Counts, minus: Counts) -> Counts:
        """A recompile meets the same graph breaks again, and they count once."""
        sums = {name: own + vars(other)[name] - vars(minus)[name] for name, own in vars(self).items()}
        sums["graph_breaks"] = self.graph_breaks | (other.graph_breaks - minus.graph_breaks)
        return Counts(**sums)


@may_move
def counts() -> Counts:
    counters = _counters()
    breaks: collections.Counter[str] = collections.Counter()
    for message, count in (+counters["graph_break"]).items():
        breaks[break_reason(message)] += count
    # Dynamo's counter leaves out the commonest break of all.
    for cause in torch_module("_dynamo.utils").graph_break_reasons:
        if cause.reason.startswith("generic_jump"):
            breaks[BRANCH_ON_DATA] += 1
    return Counts(
        graphs=counters["stats"]["unique_graphs"],
        captured_calls=counters["stats"]["calls_captured"],
        graph_breaks=breaks,
        cache_hits=counters["inductor"]["fxgraph_cache_hit"],
        cudagraph_skips=counters["inductor"]["cudagraph_skips"],
        recompiles=sum(
            count - 1 for count in torch_module("_dynamo.convert_frame").FRAME_COMPILE_COUNTER.values() if count
        ),
    )


@may_move
def leave_out_graph_breaks_of_ddp() -> None:
    """Those in the wrapper's own code, or in what it calls short of the model."""
    kind, home = torch_module("_dynamo.exc").Unsupported, str(torch.__path__[0])
    count, ddp = kind.add_to_stats, f"{home}/nn/parallel/"

    between = (f"{home}/", contextlib.__file__, functools.__file__)

    def count_apart(error: Any, category: str = "unimplemented") -> None:
        traced = [frame.filename for frame in reversed(error.real_stack or ())]
        running = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        files = itertools.chain(traced, running)
        innermost = next((file for file in files if file.startswith(ddp) or not file.startswith(between)), "")
        count(error, "of_ddp" if innermost.startswith(ddp) else category)

    kind.add_to_stats = count_apart


@may_move
def count_breaks_in_loops(tell: Callable[[str, list[traceback.FrameSummary]], None]) -> None:
    """Dynamo cannot resume inside a loop, so it leaves the function to eager, and counts nothing."""
    tracer, home = torch_module("_dynamo.symbolic_convert").InstructionTranslatorBase, f"{torch.__path__[0]}/"
    is_in_loop, unsupported = tracer.maybe_has_backedge, torch_module("_dynamo.exc").Unsupported

    def asked_at_a_break(self: Any) -> bool:
        if not is_in_loop(self):
            return False
        error, here = sys.exc_info()[1], self.frame_summary()
        # At a branch no error is being handled.
        facts = vars(error) if isinstance(error, unsupported) else {}
        message, stack = facts.get("msg", BRANCH_ON_DATA), list(facts.get("real_stack") or [here])
        # A function that it calls is compiled next, and then its break is counted.
        if [(one.filename, one.name) for one in stack if not one.filename.startswith(home)][-1:] == [
            (here.filename, here.name)
        ]:
            _counters()["graph_break"][message] += 1
            tell(message, stack)
        return True

    tracer.maybe_has_backedge = asked_at_a_break


def has_folded_convolutions() -> bool:
    with contextlib.suppress(AttributeError, ImportError):
        return bool(_counters()["inductor"]["binary_folding"])
    return False


def reasons_for_skipping() -> list[str]:
    """Why Dynamo left whole functions to eager."""
    return [break_reason(message) for message in _counters()["unimplemented"]]


def break_reason(message: str) -> str:
    """The cause and its explanation, without the hints, links and addresses that differ between runs."""
    explanation = re.search(r"Explanation: (.+)", message)
    reason = message.strip().partition("\n")[0] + (f": {explanation[1]}" if explanation else "")
    return re.sub(r"0x[0-9a-f]+", "0x...", without_secrets(reason))[:300]


@may_move
def frame_counter() -> Callable[[], int]:
    """Gives a count that grows whenever Dynamo tries to compile anything, and is quick to read."""
    counters = _counters()
    return lambda: counters["frames"]["total"] + counters["stats"]["unique_graphs"]


def reset_compiler() -> None:
    torch.compiler.reset()
    with contextlib.suppress(AttributeError, ImportError):
        _counters().clear()
        # With this on, a failed compile would be timed as eager and called a pass.
        torch_module("_dynamo.config").suppress_errors = False


class RecompileLimit:
    """Notices Dynamo giving up on a function, which it tells only its log, and that may be silenced."""

    def __init__(self) -> None:
        self.message = ""
        self.suppressed_error = ""
        """The name of a function that failed to compile, where a script has errors suppressed."""
        log = logging.getLogger("torch._dynamo.convert_frame")
        log.warning = functools.partial(self._listen, log.warning)  # type: ignore[method-assign]

    def _listen(self, warn: Callable[..., None], text: object, *arguments: object, **options: Any) -> None:
        if "WON'T CONVERT" in str(text) and not self.suppressed_error:
            self.suppressed_error = without_secrets(str(text)).partition("\n")[0].split()[2]
        if "hit config." in str(text) and not self.message:
            lines = without_secrets(str(text) % arguments).splitlines()[:3]
            # Without the guard's comments and the function's folder, which leaves room for the guard.
            short = (re.sub(r"\(/[^()]*/", "(", line).partition(" # ")[0].strip() for line in lines)
            self.message = ", ".join(short)[:400]
        warn(text, *arguments, **options)
