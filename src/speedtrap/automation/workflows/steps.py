"""The steps that the workflows share. No script holds an expression: values reach them as variables.

A script ends in `exec speedtrap`, since a runner that cancels a step signals only the process that it started.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shlex
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from speedtrap.plan.runners import is_hosted, most_minutes
from speedtrap.plan.settings import FILE_NAME, Settings
from speedtrap.system.git import GitError, git

WorkflowStep = dict[str, Any]

# By commit, since a tag can be moved.
ACTIONS = {
    "checkout": ("actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1", "v7.0.1"),
    "upload": ("actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f", "v7.0.0"),
    "download": ("actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c", "v8.0.1"),
}
HF_TOKEN = {"HF_TOKEN": "${{ secrets.HF_TOKEN || secrets.HUGGING_FACE_HUB_TOKEN }}"}
GITHUB_TOKEN = {"GITHUB_TOKEN": "${{ github.token }}"}
_RETENTION_DAYS = 30
_REMEMBER = """\
echo "SPEEDTRAP_STORE={folder}/store" >> "$GITHUB_ENV"
echo "SPEEDTRAP_JOB_STARTED=$(date +%s)" >> "$GITHUB_ENV"
"""
# Only the command goes on PATH, so that `python3` stays the environment under test.
_INSTALL = """\
python3 -m venv "{folder}/speedtrap"
"{folder}/speedtrap/bin/pip" install --quiet {requirements}
mkdir "$RUNNER_TEMP/bin" && ln -s "{folder}/speedtrap/bin/speedtrap" "$RUNNER_TEMP/bin"
echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
"""
_FIND = """\
command -v speedtrap || { echo "::error::No speedtrap here. Set install under [workflows] in its settings."; exit 1; }
"""


def expression(text: str) -> str:
    return "${{ " + text + " }}"


def as_text(settings: Settings, text: str, *table: str, key: str = "") -> str:
    """A user's text, which GitHub must not take for an expression."""
    if "${{" in text:
        raise settings.mistake("GitHub would read ${{ as an expression. Use a shell variable.", *table, key=key)
    return text


def _over_https(url: str) -> str:
    """A runner has no SSH key. The port of SSH says nothing of the web server's."""
    return re.sub(r"^(?:ssh://git@([^/:]+)(?::\d+)?/|git@([^/:]+):)", r"https://\1\2/", url)


def _own_source() -> str:
    """Where this copy was installed from, if a runner could get it there too."""
    with contextlib.suppress(metadata.PackageNotFoundError, GitError, KeyError):
        origin = json.loads(metadata.distribution("speedtrap").read_text("direct_url.json") or "{}")
        url, commit = origin["url"], origin.get("vcs_info", {}).get("commit_id")
        if url.startswith("file:") and ((clone := Path(unquote(urlsplit(url).path))) / ".git").exists():
            url, commit = git(clone, "remote", "get-url", "origin"), git(clone, "rev-parse", "@{upstream}")
        if public := re.fullmatch(r"https://(?:[^/@]*@)?([^?#]+)", _over_https(url)):
            address = f"https://{public[1]}"
            return f"git+{address}@{commit}" if commit else address
    return ""


def source_of(settings: Settings) -> str:
    source = as_text(settings, settings.workflows.install, "workflows", key="install")
    if re.fullmatch(r"speedtrap\s*(\[.*\])?\s*([<>=!~].*)?", source.strip(), re.IGNORECASE):
        problem = "speedtrap is not on PyPI, where that name could be anyone's. Give a git address or a path."
    elif re.search(r"://[^/@]*:[^/@]*@", source):
        problem = "that would put a password in the workflows. Give the runner's git the credentials."
    else:
        return source or _own_source()
    raise settings.mistake(problem, "workflows", key="install")


def build_of(settings: Settings) -> str:
    return as_text(settings, settings.cycle.build, "cycle", key="build")


def settings_flag(settings: Settings) -> str:
    path = os.path.relpath(settings.path)
    return "" if path == FILE_NAME else f" --settings {shlex.quote(as_text(settings, path))}"


def job(name: str, labels: Sequence[str], minutes: float) -> dict[str, Any]:
    """It may only read, and lasts no longer than its runner allows."""
    return {
        "name": name,
        "runs-on": labels[0] if len(labels) == 1 else list(labels),
        "timeout-minutes": math.ceil(min(minutes, most_minutes(labels))),
        "permissions": {"contents": "read"},
    }


def action(which: str, inputs: dict[str, Any], **fields: Any) -> WorkflowStep:
    return {**fields, "uses": ACTIONS[which][0], "with": inputs}


def script(name: str, text: str, variables: dict[str, Any] | None = None) -> WorkflowStep:
    return {"name": name, **({"env": variables} if variables else {}), "run": text}


def checkout(depth: int | str, **inputs: str) -> WorkflowStep:
    return action("checkout", {"persist-credentials": False, "fetch-depth": depth, **inputs})


def upload(name: str, *paths: str) -> WorkflowStep:
    """Whatever became of the steps before it."""
    inputs = {"name": name, "path": "\n".join(paths), "retention-days": _RETENTION_DAYS, "overwrite": True}
    return action("upload", inputs, **{"name": "Upload", "if": "always()"})


def install(settings: Settings, extras: Sequence[str] = (), folder: str = "$RUNNER_TEMP") -> WorkflowStep:
    """`folder` gets speedtrap and the store."""
    remember = _REMEMBER.format(folder=folder)
    if source := source_of(settings):
        requirements = shlex.join([source, *extras])
        return script("Install speedtrap", remember + _INSTALL.format(folder=folder, requirements=requirements))
    return script("Find speedtrap", remember + _FIND)


def torch_if_hosted(labels: Sequence[str]) -> list[WorkflowStep]:
    """GitHub's own runners have none, and no GPU."""
    get = "python3 -c 'import torch' || python3 -m pip install torch numpy --index-url https://download.pytorch.org/whl/cpu"
    return [script("Install torch", get)] if is_hosted(labels) else []
