"""Where packages come from: the user's uv configuration, or else pip's, put in uv's terms."""

from __future__ import annotations

import configparser
import dataclasses
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets

_PYPI = "https://pypi.org/simple"
_UV_SETTINGS = ("index", "default-index", "index-url", "extra-index-url", "find-links")


@dataclass(frozen=True)
class Indexes:
    default: str = _PYPI
    """Empty if the user has turned indexes off."""
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    from_uv: str = ""
    """What uv's own configuration says of indexes. uv reads that by itself; here it only tells caches apart."""
    added: tuple[str, ...] = ()
    """Given for this job alone, such as an index of nightly wheels."""

    @classmethod
    def configured(cls) -> Indexes:
        """uv's configuration if it says where packages come from, else pip's."""
        return _of_uv() or _of_pip()

    def adding(self, url: str) -> Indexes:
        return dataclasses.replace(self, added=(*self.added, url if "://" in url else Path(url).resolve().as_uri()))

    def uv_arguments(self) -> list[str]:
        return [] if self.default else ["--no-index"]

    def uv_variables(self) -> dict[str, str]:
        """Not arguments, since an address may hold a password and any user can read a command line."""
        pip = _pip_settings()
        variables = {"SSL_CERT_FILE": pip.get("cert", ""), "UV_INSECURE_HOST": pip.get("trusted-host", "")}
        # By itself uv would see only the versions on the first index that has a package. Letting the highest version
        # anywhere win is open to a stranger's package, so that is done only where the user's pip does it already.
        if not self.from_uv and self.extra:
            variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        elif self.added:
            variables["UV_INDEX_STRATEGY"] = "unsafe-first-match"
        variables = {name: value for name, value in variables.items() if name not in os.environ}
        if self.from_uv:
            variables["UV_INDEX"] = " ".join([*self.added, *os.environ.get("UV_INDEX", "").split()])
        else:
            variables["UV_INDEX"] = " ".join([*self.added, *self.extra])
            # If it were set to uv's own default, it would overrule the index that a requirements file names.
            variables["UV_DEFAULT_INDEX"] = "" if self.default == _PYPI else self.default
            variables["UV_FIND_LINKS"] = ",".join(self.find_links)
        return {name: value for name, value in variables.items() if value}


def local_path(location: str) -> Path | None:
    if location.startswith("file:"):
        return Path(unquote(urlsplit(location).path))
    return None if "://" in location else Path(location).expanduser()


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _system_folders() -> list[Path]:
    return [Path(folder) for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)]


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def _pip_settings() -> dict[str, str]:
    files = [*(folder / "pip/pip.conf" for folder in _system_folders()), Path("/etc/pip.conf")]
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if not Path(chosen).is_file():
        files += [Path.home() / ".pip/pip.conf", _config_home() / "pip/pip.conf"]
    files = [] if chosen == os.devnull else [*files, Path(sys.prefix, "pip.conf"), Path(chosen)]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(files)
    except (configparser.Error, UnicodeError) as error:
        raise UserError(without_secrets(f"pip's configuration cannot be read: {error}")) from None
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    pairs += [(name[4:].lower(), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.replace("_", "-"): " ".join(value.split()) for name, value in pairs if value}


def _of_pip() -> Indexes:
    settings = _pip_settings()
    return Indexes(
        "" if _is_on(settings.get("no-index")) else settings.get("index-url", _PYPI),
        tuple(settings.get("extra-index-url", "").split()),
        # pip passes over a folder that is not there, and uv stops at it.
        tuple(link for link in settings.get("find-links", "").split() if not (p := local_path(link)) or p.exists()),
    )


def _uv_tables() -> Iterator[dict[str, Any]]:
    """Nearest first."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        yield _uv_table(Path(chosen))
    elif not _is_on(os.environ.get("UV_NO_CONFIG")):
        folders = (Path.cwd(), *Path.cwd().parents)
        of_project = (_uv_table(folder / name) for folder in folders for name in ("uv.toml", "pyproject.toml"))
        yield next(filter(None, of_project), {})
        for folder in (_config_home(), *_system_folders(), Path("/etc")):
            yield _uv_table(folder / "uv/uv.toml")


def _uv_table(file: Path) -> dict[str, Any]:
    try:
        table: dict[str, Any] = msgspec.toml.decode(file.read_bytes())
    except (OSError, ValueError, msgspec.DecodeError):
        # uv itself says what is wrong with it.
        return {}
    table = table.get("tool", {}).get("uv", {}) if file.name == "pyproject.toml" else table
    return {**table, **table.get("pip", {})}


def _of_uv() -> Indexes | None:
    variables = {key: os.environ.get(f"UV_{key.upper().replace('-', '_')}") for key in (*_UV_SETTINGS, "no-index")}
    tables: list[dict[str, Any]] = [variables, *_uv_tables()]
    for table in tables[1:]:
        # An explicit index serves only the packages that a project pins to it.
        table["index"] = [index for index in table.get("index", []) if not index.get("explicit")]
    named = [(key, table[key]) for table in tables for key in _UV_SETTINGS if table.get(key)]
    is_off = any(_is_on(table.get("no-index")) for table in tables)
    if not (named or is_off):
        return None
    links = (variables["find-links"] or "").split(",")
    links += [link for table in tables[1:] for link in table.get("find-links", [])]
    return Indexes("" if is_off else _PYPI, find_links=tuple(filter(None, links)), from_uv=ascii(named))
