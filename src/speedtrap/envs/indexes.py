"""Where packages come from: the user's uv configuration, or else pip's, put in uv's terms."""

from __future__ import annotations

import configparser
import dataclasses
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import platformdirs
from uv import find_uv_bin

from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets

_PYPI = "https://pypi.org/simple"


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


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def _pip_settings() -> dict[str, str]:
    system_folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [*(Path(folder, "pip/pip.conf") for folder in system_folders), Path("/etc/pip.conf")]
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if not Path(chosen).is_file():
        files += [Path.home() / ".pip/pip.conf", platformdirs.user_config_path("pip") / "pip.conf"]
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


def _of_uv() -> Indexes | None:
    """uv is asked to resolve nothing, and to say where it would have looked."""
    options = ["--no-header", "--offline", "--no-cache", "--emit-index-url", "--emit-find-links"]
    # With a file of our own, or uv would write to the one that the user's configuration names.
    with tempfile.NamedTemporaryFile("r", suffix=".txt") as unused:
        command = [find_uv_bin(), "--color=never", "pip", "compile", "-", "--python", sys.executable, "-o", unused.name]
        said = subprocess.run([*command, *options], input="", capture_output=True, text=True).stdout.strip()
    is_off = _is_on(os.environ.get("UV_NO_INDEX"))
    if said == f"--index-url {_PYPI}" and not is_off:
        return None
    links = re.findall(r"^--find-links (.*)", said, re.MULTILINE)
    return Indexes("" if is_off else _PYPI, find_links=tuple(links), from_uv=said or "--no-index")
