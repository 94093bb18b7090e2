"""Takes local paths out of what is published. They turn up in errors, graph breaks, notes and commands."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any

_NAME = r"""[^\s/'"`<>|:;,()\[\]{}]+"""
# A folder's name may hold spaces, as a person's does, so long as more of the path follows.
_FOLDERS = rf"(?:{_NAME}(?: (?!-){_NAME}){{0,3}}/+)+"
# Not within a word, as in GB/s or google/bert, unless that is a compiler's flag; and not within a web address.
# A home folder counts anywhere.
_START = r"(?:file://|(?<![\w/.…~])(?<!:(?=//))|(?<=\s-[ILB])|(?=/home/|/Users/))(?:~[\w.-]*)?/+"
_PATH = re.compile(rf"{_START}(?P<folders>{_FOLDERS})(?P<last>{_NAME})?")
_HOMES = frozenset({"home", "Users"})


def _shortened(path: re.Match[str]) -> str:
    """A file's own name is what a reader needs. The last word of a home folder is a person's name."""
    is_home = path["folders"].rstrip("/").rpartition("/")[2] in _HOMES
    return "…/" if is_home else f"…/{path['last'] or ''}"


@functools.lru_cache(maxsize=4096)
def _text_without_paths(text: str) -> str:
    return _PATH.sub(_shortened, text)


def without_paths(content: Any) -> Any:
    """For text, or any nesting of lists, dictionaries and dataclasses."""
    if isinstance(content, str):
        return _text_without_paths(content) if "/" in content else content
    if isinstance(content, dict):
        return {key: without_paths(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [without_paths(item) for item in content]
    return without_paths(vars(content)) if dataclasses.is_dataclass(content) else content
