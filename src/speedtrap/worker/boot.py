"""The script that the Python under test runs: `boot.py MODULE ARGUMENT...`.

It makes this one package importable, and nothing that is installed beside it.
"""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def _leave_environment_unchanged() -> None:
    """Write no bytecode into the environment. If its installer compiled none, keep ours elsewhere."""
    torch = importlib.util.find_spec("torch")
    # Nothing imports this file in normal use, so only an installer would have compiled it.
    rarely_used = Path(torch.origin).parent / "utils/show_pickle.py" if torch and torch.origin else None
    if rarely_used and not Path(importlib.util.cache_from_source(str(rarely_used))).exists():
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = os.environ["SPEEDTRAP_BYTECODE_DIR"]
        sys.dont_write_bytecode = False
        del os.environ["PYTHONDONTWRITEBYTECODE"]


def load_speedtrap() -> None:
    """Also called in each process of a script that is measured."""
    spec = importlib.util.spec_from_file_location("speedtrap", _HERE.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules["speedtrap"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["speedtrap"])
    if copy := os.environ.get("SPEEDTRAP_OVERLAY_COPY"):
        from speedtrap.worker.overlay import redirect_imports

        redirect_imports(Path(os.environ["SPEEDTRAP_OVERLAY_ORIGINAL"]), Path(copy))


def _main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (this is the Python under test, not ours)
        sys.exit("speedtrap measures in Python 3.10 or newer, and this is " + sys.version.split()[0])
    sys.path[:] = [entry for entry in sys.path if entry != str(_HERE)]
    _leave_environment_unchanged()
    load_speedtrap()
    module, *arguments = sys.argv[1:]
    # A user's file may parse the command line when it is imported.
    del sys.argv[1:]
    importlib.import_module("speedtrap.worker." + module).main(*arguments)


if __name__ == "__main__":
    _main()
