"""Takes local paths and host names out of what is published. They turn up in errors, notes and commands."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

from speedtrap.core.secrets import FREE_TEXT
from speedtrap.core.text import map_text

_PROSE = (
    FREE_TEXT
    | {"reasons", "failures", "facts", "graph_breaks", "causes", "advice", "shapes"}
    | {"accepted", "bisected", "problems", "events", "reproduce", "bisection"}
)
# What ends an escaped line or a colour in an error's text, and so may stand right before a path or a name.
_ESCAPE = r"(?<=\\[nrt])|(?<=\[\dm)|(?<=[\[;]\d\dm)"
_NAME = r"""[^\s/'"`<>|:;,()\[\]{}]+"""
# A folder's name may hold spaces, as a person's does, so long as more of the path follows.
_FOLDERS = rf"(?:{_NAME}(?: (?!-){_NAME}){{0,3}}/+)+"
# Not within a word, as in GB/s or google/bert, unless that is a compiler's flag; and not within a web address.
# A home folder counts anywhere.
_FLAG = r"(?<=\s-[A-Za-z])|(?<=-isystem)|(?<=-include)|(?<=-iquote)"
_START = rf"(?:file://|(?<![\w/.…~])(?<!:(?=//))|(?<=\w\.)|{_FLAG}|{_ESCAPE}|(?=/home/|/Users/))(?:~[\w.-]*|\.+)?/+"
_PATH = re.compile(rf"{_START}(?P<folders>{_FOLDERS})(?P<last>{_NAME})?")
# As Dynamo words it at its recompile limit. A guard quotes the workload's names and values.
_GUARD_STARTS = ", last reason: "
_HOMES = frozenset({"home", "homes", "users", "user", "u", "scratch"})


def _shortened(path: re.Match[str]) -> str:
    """A file's own name is what a reader needs. The last word of a home folder is a person's name."""
    last, parent = path["last"] or "", path["folders"].rstrip("/").rpartition("/")[2]
    is_personal = (parent.lower() in _HOMES and not last.endswith(".py")) or last.startswith("torchinductor_")
    return "…/" if is_personal else f"…/{last}"


@functools.lru_cache(maxsize=4096)
def without_paths(text: str) -> str:
    return _PATH.sub(_shortened, text) if "/" in text else text


class Censor:
    def __init__(self, hosts: Iterable[str]) -> None:
        # An error may give a host's name with its domain, or without.
        self._hosts = {host.partition(".")[0].lower() for host in hosts} - {"", "localhost"}
        names = "|".join(map(re.escape, sorted(self._hosts)))
        self._host = re.compile(rf"(?:(?<![\w-])|{_ESCAPE})(?:{names})(?![\w-])(?:\.[\w-]+)*", re.IGNORECASE)

    def encoded(self, content: object, encode: Callable[[object], bytes]) -> bytes:
        """A host's name goes only from prose, since a suite or a branch may be called the same."""
        text = (whole := encode(content)).decode().lower()
        has_host = any(host in text for host in self._hosts)
        if has_host:
            content = map_text(content, functools.partial(self._host.sub, "[host]"), _PROSE)
        if has_guard := _GUARD_STARTS in text:
            content = map_text(content, lambda told: told.partition(_GUARD_STARTS)[0])
        # Most files are figures alone, and walking through those took a fifth of an export's time.
        return encode(map_text(content, without_paths)) if has_host or has_guard or "/" in text else whole
