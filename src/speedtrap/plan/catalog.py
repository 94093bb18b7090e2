"""Every suite and config that a name can stand for: built in, in the settings, or from a plug-in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from speedtrap.core.config import BUILT_IN_CONFIGS, Config
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.scripts import SCRIPTS_SUITE, name_of, script_entry
from speedtrap.core.suite import Entry, Suite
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
        self._scripts = settings.scripts
        named = Suite(SCRIPTS_SUITE, f"the scripts of {settings.path.name}", list(settings.scripts.values()))
        self._own_suites = BUILT_IN_SUITES | ({SCRIPTS_SUITE: named} if settings.scripts else {})
        self._plugins = functools.cache(plugins)
        self._backends = functools.cache(backends)

    def suites(self) -> dict[str, Suite | str]:
        """A broken plug-in stands as its error message."""
        return {**self._own_suites, **self._plugins()["suites"], **self._own_suites}

    def configs(self) -> dict[str, Config | str]:
        return {**self._own_configs, **self._plugins()["configs"], **self._own_configs}

    def suite(self, name: str) -> Suite:
        if name in self._own_suites:
            return self._own_suites[name]
        if name == SCRIPTS_SUITE:
            raise UserError("the settings name no script. Give each a [scripts.NAME] table with its command.")
        if name not in self.suites():
            raise unknown("suite", name, self.suites(), "A file of workloads must end in .py.")
        return _working(self.suites()[name])

    def script(self, command: Sequence[str], mode: str) -> Entry:
        """Under the name that the settings give this command, so that its runs form one series."""
        entry = script_entry(name_of(command), command, Path.cwd(), mode)
        same = (named for named in self._scripts.values() if (named.version, named.path) == (entry.version, entry.path))
        return dataclasses.replace(entry, name=next(same, entry).name)

    def config(self, name: str) -> Config:
        if name in self._own_configs:
            return self._own_configs[name]
        if name in self.configs():
            return _working(self.configs()[name])
        if ":" not in name and name not in self._backends():
            raise unknown("config or backend", name, [*self.configs(), *self._backends()])
        return Config(name, f"the Dynamo backend {name}", backend=name)
