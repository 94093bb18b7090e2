from speedtrap.core.config import Config
from speedtrap.core.suite import Entry

PRODUCTS = 10
"""In a step. One more is the planted slowdown."""
ERROR = 0.05
"""Of a wrong output or gradient. It is beyond what rounding gives in float32, even with TF32."""
ALLOCATED_BYTES = 64_000_000
ENTRY = Entry("chain", "speedtrap.suites.planted.workload:chain")


def config(backend: str) -> Config:
    return Config(backend, backend=f"speedtrap.suites.planted.backends:{backend}")
