"""Built-in workloads. Each suite's `catalog` module is plain data; only its builders import torch."""

from speedtrap.core.suite import Suite
from speedtrap.suites.generate import catalog as generate
from speedtrap.suites.huggingface import catalog as huggingface
from speedtrap.suites.micro import catalog as micro
from speedtrap.suites.smoke import catalog as smoke
from speedtrap.suites.timm_models import catalog as timm_models
from speedtrap.suites.torchbench import catalog as torchbench

BUILT_IN_SUITES: dict[str, Suite] = {
    catalog.SUITE.name: catalog.SUITE for catalog in (smoke, timm_models, huggingface, torchbench, micro, generate)
}
