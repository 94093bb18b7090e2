"""The objects of a JSON file that holds one array, one object, or a value a line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from speedtrap.core.errors import UserError
from speedtrap.formats.common.csv_table import BadLine, as_text

_MOST_PROBLEMS = 20
_CONTENT = re.compile(r"\S")
_NEXT_VALUE = re.compile(r"^[{\[]", re.MULTILINE)


class Problems(list[UserError]):
    """Bad lines, which do not keep the others from being read."""

    def add(self, line: int, problem: object) -> None:
        self.append(BadLine(line, problem))
        if len(self) > _MOST_PROBLEMS:
            raise UserError(f"{self[0]} There are over {_MOST_PROBLEMS} bad lines, so none of it was read.")


def objects(content: bytes, problems: Problems) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it, or its array, starts."""
    # The standard library's decoder, since the Python that wrote these files allows NaN.
    text, decoder = as_text(content), json.JSONDecoder()
    line, counted = 1, 0
    found = _CONTENT.search(text)
    while found:
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            found = _NEXT_VALUE.search(text, start + 1)
            if not isinstance(error, json.JSONDecodeError):
                problems.add(line, "it is nested too deeply, or holds a number too long, to be a result.")
            elif found and error.pos >= found.start():
                problems.add(line, "this JSON value is cut short. Complete it, or remove the line.")
            else:
                problems.add(error.lineno, f"this is not valid JSON ({error.msg}, at column {error.colno}).")
            continue
        for item in value if isinstance(value, list) else [value]:
            yield line, item
        found = _CONTENT.search(text, end)
