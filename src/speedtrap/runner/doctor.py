"""Checks that an environment can measure, and says how to fix it if not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from speedtrap.core.errors import UserError
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import Settings
from speedtrap.runner.session import COMPILER_ADVICE, Session


@dataclass(frozen=True)
class Check:
    subject: str
    passed: bool | None
    """None for what is absent but optional."""
    detail: str


def examine(python: str | None, device: str) -> Iterator[Check]:
    with Session(Selection(device=device), Settings(), python) as session:
        try:
            description = session.description
        except UserError as error:
            yield Check("environment", False, str(error))
            return
        environment = description.environment
        yield Check("python", True, f"{environment.python_version} at {environment.python}")
        yield Check("torch", True, environment.torch_version)
        machine, cuda = environment.machine, environment.toolchain.get("cuda") or environment.toolchain.get("hip")
        if description.device_count:
            yield Check(description.device, True, f"{description.device_count} × {machine.accelerator or machine.cpu}")
        if not description.device_count or (description.device == "cpu" and not device):
            wanted = device or "cuda"
            cause = "torch finds none. Check the driver, and which devices this process may see."
            if wanted.startswith("cuda") and not cuda:
                cause = "this torch is built without CUDA. For a GPU, install a CUDA build."
            yield Check(wanted, False if device else None, cause)
        if others := [f"{name} {version}" for name, version in environment.toolchain.items() if name != "c++"]:
            yield Check("toolchain", True, ", ".join(others))
        compiler = environment.toolchain.get("c++")
        yield Check("C++ compiler", bool(compiler), compiler or f"none found. {COMPILER_ADVICE}")
        if compiler:
            error_message = session.toolchain_error()
            yield Check("torch.compile", not error_message, error_message or "compiled one operation for the CPU")
        for package, suite in (("timm", "timm_models"), ("transformers", "huggingface")):
            version = environment.packages.get(package)
            yield Check(package, True if version else None, version or f"absent; the suite {suite} needs it")
