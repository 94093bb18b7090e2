"""Every suite and config that a name can stand for: built in, in the settings, or from a plug-in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from speedtrap.core.config import BUILT_IN_CONFIGS, Config
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.suite import Suite
from speedtrap.plan.settings import Settings
from speedtrap.plan.tags import with_freezing
from speedtrap.suites import BUILT_IN_SUITES

_T = TypeVar("_T")

_FROZEN_CONFIGS = {
    with_freezing(name): dataclasses.replace(
        config,
        name=with_freezing(name),
        description=f"{name} with freezing",
        options=config.options | {"freezing": True},
        modes=("inference",),
    )
    for name, config in BUILT_IN_CONFIGS.items()
    if with_freezing(name) not in BUILT_IN_CONFIGS
}


def _working(plugin: _T | str) -> _T:
    if isinstance(plugin, str):
        raise UserError(plugin)
    return plugin


class Catalog:
    """Plug-ins and backends live in the environment under test, which is asked only if a name is not ours."""

    def __init__(
        self,
        settings: Settings,
        plugins: Callable[[], Mapping[str, Mapping[str, Any]]],
        backends: Callable[[], list[str]],
    ) -> None:
        self._own_configs = BUILT_IN_CONFIGS | _FROZEN_CONFIGS | settings.configs
        self._plugins = functools.cache(plugins)
        self._backends = functools.cache(backends)

    def suites(self) -> dict[str, Suite | str]:
        """A broken plug-in stands as its error message."""
        return {**BUILT_IN_SUITES, **self._plugins()["suites"], **BUILT_IN_SUITES}

    def configs(self) -> dict[str, Config | str]:
        return {**self._own_configs, **self._plugins()["configs"], **self._own_configs}

    def suite(self, name: str) -> Suite:
        if name in BUILT_IN_SUITES:
            return BUILT_IN_SUITES[name]
        if name not in self.suites():
            raise unknown("suite", name, self.suites(), "A file of workloads must end in .py.")
        return _working(self.suites()[name])

    def config(self, name: str) -> Config:
        if name in self._own_configs:
            return self._own_configs[name]
        if name in self.configs():
            return _working(self.configs()[name])
        if ":" not in name and name not in self._backends():
            raise unknown("config or backend", name, [*self.configs(), *self._backends()])
        return Config(name, f"the Dynamo backend {name}", backend=name)
