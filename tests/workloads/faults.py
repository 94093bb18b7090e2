"""Every way in which a workload can go wrong, and some in which it only seems to."""

import ctypes
import os
import subprocess
import sys
import time

import torch
from torch import nn


class _Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x)

    def get_example_inputs(self):
        return (torch.randn(4, 16),)


class Segfaults(_Base):
    def forward(self, x):
        ctypes.string_at(0)


class Hangs(_Base):
    def forward(self, x):
        # A daemon in a session of its own, whose parent has already gone.
        subprocess.run(["sh", "-c", "setsid sleep 600 & echo $! > daemon.pid"], check=True)
        time.sleep(600)


class ExitsEarly(_Base):
    def forward(self, x):
        sys.exit(0)


class ExitsHard(_Base):
    def forward(self, x):
        os._exit(0)


class KillsItsParent(_Base):
    def forward(self, x):
        os.kill(os.getppid(), 9)
        time.sleep(600)


class FillsMemory(_Base):
    def forward(self, x):
        return [torch.ones(1 << 25) for _ in range(48)]


class AsksForTooMuch(_Base):
    def forward(self, x):
        return torch.empty(1 << 50, device=x.device)


class RaisesInEager(_Base):
    def forward(self, x):
        raise ValueError(f"no good, {os.environ.get('SOME_TOKEN')}")


class RaisesWhenCompiled(_Base):
    def forward(self, x):
        if torch.compiler.is_compiling():
            return x @ x
        return self.linear(x)


class WrongWhenCompiled(_Base):
    def forward(self, x):
        y = self.linear(x)
        return {"fine": y, "parts": [y + 1, y * 1.01 if torch.compiler.is_compiling() else y]}


class NanWhenCompiled(_Base):
    def forward(self, x):
        return self.linear(x) * (float("nan") if torch.compiler.is_compiling() else 1.0)


class Nondeterministic(_Base):
    def forward(self, x):
        return self.linear(x) + int.from_bytes(os.urandom(3), "big")


class NeverCompiled(_Base):
    @torch.compiler.disable
    def forward(self, x):
        return self.linear(x)


class AlwaysRecompiles(_Base):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) if str(self.calls) else x


class OnlyNan(_Base):
    def forward(self, x):
        return self.linear(x) * float("nan")


class PrintsJunk(_Base):
    def __init__(self):
        super().__init__()
        for descriptor in (1, 2):
            os.write(descriptor, bytes(range(256)) * 4000 + b'\x1b]0;title\x07{"status": "wrong"}\n')


class ChangesItsInput(_Base):
    def forward(self, x):
        return self.linear(x.mul_(2))


class KeepsState(_Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        self.total = self.total + x.sum(0)
        return self.linear(x) + self.total


class KeepsStateInPlace(KeepsState):
    def forward(self, x):
        return self.linear(x) + self.total.add_(x.sum(0))


class BreaksTheGraph(_Base):
    def forward(self, x):
        x = self.linear(x)
        os.getpid()
        return x.relu()


class Healthy(_Base):
    pass
