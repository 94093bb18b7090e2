"""The workflows as files. A first line marks them as ours, and no other file is ever changed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from speedtrap.automation.workflows.on_demand import bisect_workflow, pull_request_workflow
from speedtrap.automation.workflows.scheduled import plans_by_file, plans_workflow
from speedtrap.automation.workflows.steps import ACTIONS
from speedtrap.core.errors import UserError
from speedtrap.plan.settings import Settings

_MARK = "# Written by `speedtrap workflows`."


class _Dumper(yaml.SafeDumper):
    """As people write workflows: scripts as blocks, lists indented, short ones on a line, and no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)

    def sequence(self, items: list[Any]) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, not isinstance(items[0], dict))


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.sequence)


def _render(workflow: dict[str, Any], settings: Settings) -> str:
    text = yaml.dump(workflow, Dumper=_Dumper, sort_keys=False, width=1 << 20, allow_unicode=True)
    for reference, version in ACTIONS.values():
        text = text.replace(f"uses: {reference}\n", f"uses: {reference} # {version}\n")
    text = text.replace("\n'on':\n", "\non:\n", 1).replace("\njobs:\n", "\n\njobs:\n", 1)
    return f"{_MARK} Change {settings.path.name} and run that again.\n{text}"


def generate(settings: Settings) -> dict[str, str]:
    """By file name."""
    if not settings.plans:
        raise UserError(f"there are no plans in {settings.path}. `speedtrap init` writes that file, with three.")
    workflows = [(names[0], plans_workflow(settings, names)) for names in plans_by_file(settings)]
    workflows += [("pull-request", pull_request_workflow(settings)), ("bisect", bisect_workflow(settings))]
    files: dict[str, str] = {}
    for name, workflow in workflows:
        if (file := f"speedtrap-{name.lower()}.yml") in files:
            raise settings.mistake(f"two workflows would be called {file}. Rename the plan.", "plans", name)
        files[file] = _render(workflow, settings)
    return files


def changes(folder: Path, wanted: dict[str, str]) -> dict[Path, str | None]:
    """The new text of each file that differs; None for one of ours that no plan needs any more."""
    present = {path.name: path.read_text("utf-8-sig", "replace") for path in sorted(folder.glob("speedtrap-*.yml"))}
    ours = [name for name, text in present.items() if text.startswith(_MARK)]
    if foreign := [name for name in wanted if name in present and name not in ours]:
        raise UserError(f"{folder / foreign[0]} was not written by speedtrap. Rename it, or choose another --out.")
    return {folder / name: wanted.get(name) for name in [*wanted, *ours] if wanted.get(name) != present.get(name)}
