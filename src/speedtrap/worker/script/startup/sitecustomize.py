"""Python imports this as each process of a measured command starts. It waits for the compiler to be imported."""

import importlib
import importlib.machinery
import os
import runpy
import sys
from pathlib import Path
from typing import Any


class _AfterDynamo:
    """Nothing is imported ahead of the script, which may first set variables that torch reads."""

    def find_spec(self, name: str, path: Any = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch._dynamo" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                importlib.import_module("speedtrap.worker.script.hook").install()

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    runpy.run_path(str(here.parents[1] / "boot.py"))["load_speedtrap"]()
    Path(os.environ["SPEEDTRAP_SCRIPT_DIR"], "started").touch()
    sys.meta_path.insert(0, _AfterDynamo())
    # The environment may have a file of this name itself.
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError:
        sys.modules[__name__] = ours


_start()
