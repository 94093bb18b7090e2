"""Where packages come from: the user's uv or pip configuration, and the versions on offer there."""

from __future__ import annotations

import configparser
import contextlib
import dataclasses
import html
import os
import re
import ssl
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import msgspec
from packaging import utils
from packaging.version import Version

from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets

_PYPI = "https://pypi.org/simple"
_LINK = re.compile(r"<a\s[^>]*>", re.IGNORECASE)
_TARGET = re.compile(r"""href\s*=\s*["']?([^"'#?>\s]+)""", re.IGNORECASE)
_TIMEOUT_S = 30


@dataclass(frozen=True)
class Indexes:
    default: str = _PYPI
    """Empty if the user has turned indexes off."""
    extra: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    from_uv: bool = False
    """uv reads these by itself, with details that we do not model, such as their credentials."""
    added: tuple[str, ...] = ()
    """Given for this job alone, such as an index of nightly wheels."""
    first_only: bool = dataclasses.field(default=False, repr=False)
    """A package comes only from the first index that has it, as is uv's way."""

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

    def versions(self, package: str) -> dict[Version, bool]:
        """Every version on offer, oldest first, and whether all its files were yanked."""
        name = utils.canonicalize_name(package)
        configured: list[tuple[Version, bool]] = []
        for index in (*self.extra, self.default) if self.default else ():
            configured += _offered(name, f"{index.rstrip('/')}/{name}/")
            if configured and self.first_only:
                break
        others = (*(f"{index.rstrip('/')}/{name}/" for index in self.added), *self.find_links)
        yanked: dict[Version, bool] = {}
        for version, withdrawn in (*configured, *(file for page in others for file in _offered(name, page))):
            yanked[version] = yanked.get(version, True) and withdrawn
        return dict(sorted(yanked.items()))


def _offered(name: str, page: str) -> Iterator[tuple[Version, bool]]:
    for filename, withdrawn in _files(page):
        with contextlib.suppress(ValueError):
            parse = utils.parse_wheel_filename if filename.endswith(".whl") else utils.parse_sdist_filename
            found, version, *_ = parse(filename)
            if found == name:
                yield version, withdrawn


def local_path(location: str) -> Path | None:
    if location.startswith("file:"):
        return Path(unquote(urlsplit(location).path))
    return None if "://" in location else Path(location).expanduser()


def _files(page: str) -> list[tuple[str, bool]]:
    if (path := local_path(page)) is None:
        text = _download(page)
    elif (listing := path / "index.html" if path.is_dir() else path).is_file():
        text = listing.read_text(errors="replace")
    else:
        return [(file.name, False) for file in path.glob("*")]
    return [
        (unquote(html.unescape(target[1])).rpartition("/")[2], "data-yanked" in link)
        for link in _LINK.findall(text)
        if (target := _TARGET.search(link))
    ]


def _download(page: str) -> str:
    import httpx

    settings = _pip_settings()
    trusted = {urlsplit(page).hostname, urlsplit(page).netloc.rpartition("@")[2]} & {
        *f"{settings.get('trusted-host', '')} {os.environ.get('UV_INSECURE_HOST', '')}".split()
    }
    verify: ssl.SSLContext | bool = page.startswith("https:") and not trusted
    if verify and "cert" in settings and "SSL_CERT_FILE" not in os.environ:
        verify = ssl.create_default_context(cafile=settings["cert"])
    try:
        auth = None
        with contextlib.suppress(OSError):
            auth = None if "@" in urlsplit(page).netloc else httpx.NetRCAuth()
        response = httpx.get(
            page, headers={"Accept": "text/html"}, auth=auth, follow_redirects=True, timeout=_TIMEOUT_S, verify=verify
        )
        # Indexes kept in a bucket, as PyTorch's are, answer 403 for a package that they lack.
        return "" if response.status_code in (403, 404) else response.raise_for_status().text
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(without_secrets(f"cannot list {page}: {cause}. Check the index and the network.")) from None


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


def _with_credentials(index: dict[str, Any]) -> str:
    prefix = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", index.get("name", "").upper())
    user, password = (quote(os.environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return str(index["url"].replace("://", f"://{user}:{password}@", 1) if password else index["url"])


def _of_uv() -> Indexes | None:
    def listed(*names: str) -> list[str]:
        return [re.sub(r"^[\w.-]+=", "", url) for name in names for url in os.environ.get(name, "").split()]

    defaults, extra = listed("UV_DEFAULT_INDEX", "UV_INDEX_URL"), listed("UV_INDEX", "UV_EXTRA_INDEX_URL")
    links = [link for link in os.environ.get("UV_FIND_LINKS", "").split(",") if link]
    off = _is_on(os.environ.get("UV_NO_INDEX"))
    strategy = os.environ.get("UV_INDEX_STRATEGY")
    for table in _uv_tables():
        strategy = strategy or table.get("index-strategy")
        for index in table.get("index", []):
            if "url" in index and not index.get("explicit"):
                (defaults if index.get("default") else extra).append(_with_credentials(index))
        defaults += filter(None, [table.get("index-url")])
        extra += table.get("extra-index-url", [])
        links += table.get("find-links", [])
        off |= _is_on(table.get("no-index"))
    if not (defaults or extra or links or off):
        return None
    default, first_only = "" if off else [*defaults, _PYPI][0], strategy in (None, "first-index")
    return Indexes(default, tuple(extra), tuple(links), from_uv=True, first_only=first_only)
