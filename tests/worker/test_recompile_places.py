"""torch shortens the paths in a guard's comment."""

import traceback

import pytest

torch = pytest.importorskip("torch")
from torch.utils._traceback import shorten_filename  # noqa: E402

from speedtrap.core.diagnostics import Place  # noqa: E402
from speedtrap.worker.compiler.diagnostics import _recompile  # noqa: E402


@pytest.mark.parametrize(
    ("file", "line"), [("/elsewhere/me/net.py", 12), ("/elsewhere/nn/net.py", 12), (torch._refs.__file__, 10)]
)
def test_a_guard_is_placed_in_the_users_file(file, line):
    own = file if file.endswith("net.py") else "/elsewhere/me/net.py"
    failure = f"0/1: 2 <= x.size()[0]  # return x.sin()  # {shorten_filename(file)}:12 in f"
    assert _recompile(traceback.FrameSummary(own, 10, "f"), failure).place == Place("net.py", line, "f")
