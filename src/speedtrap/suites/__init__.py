"""Built-in workloads. Each suite's `catalog` module is plain data; only its builders import torch."""

from speedtrap.suites.smoke import catalog as smoke

BUILT_IN_SUITES = {suite.name: suite for suite in (smoke.SUITE,)}
