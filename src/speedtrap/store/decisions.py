"""The journal of decisions. Each is a file of its own, so that stores merge by copying."""

from __future__ import annotations

import secrets
import time

import msgspec

from speedtrap.core.decision import Decision
from speedtrap.core.secrets import without_secrets
from speedtrap.store.files import FORMAT_VERSION, Files, _Versioned, decode
from speedtrap.system.disk import publish

FOLDER = "decisions"


class _DecisionFile(_Versioned):
    decision: Decision


def append(files: Files, decision: Decision) -> None:
    files.prepare()
    content = without_secrets(msgspec.json.encode(_DecisionFile(FORMAT_VERSION, decision)).decode())
    publish(files.path / FOLDER / f"{time.time_ns()}-{secrets.token_hex(4)}.json", f"{content}\n".encode())


def read_all(files: Files) -> list[Decision]:
    paths = sorted((files.path / FOLDER).glob("[!.]*.json"))
    return [decode(path, path.read_bytes(), _DecisionFile).decision for path in paths]
