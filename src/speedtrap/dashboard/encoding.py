"""How content becomes a data file: a script, since that is all that a page on disk may load."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from speedtrap.store.history import NOT_PLANNED, Floats

_DIGITS = 5


@functools.lru_cache(maxsize=8192)
def file_id(*words: str) -> str:
    """Stands for users' names in a file's name, which must suit any disk and any address."""
    return hashlib.blake2b("\0".join(words).encode(), digest_size=8).hexdigest()


def letters(statuses: NDArray[np.int8]) -> str:
    """A letter for each status, from `a` in the order of `STATUSES`, and a space where the cell was not planned."""
    return np.where(statuses == NOT_PLANNED, ord(" "), statuses + ord("a")).astype(np.uint8).tobytes().decode()


def _rounded(values: Floats) -> Floats:
    """To a few significant digits, which makes a file a third of the size."""
    with np.errstate(all="ignore"):
        places = _DIGITS - 1 - np.floor(np.log10(np.abs(values)))
        # Only whole powers of ten are exact, so one side multiplies and the other divides.
        power = 10.0 ** np.abs(places)
        rounded = np.where(places >= 0, np.round(values * power) / power, np.round(values / power) * power)
    return np.where(np.isfinite(rounded), rounded, values)


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return (_rounded(np.asarray(value)) if value.dtype.kind == "f" else value).tolist()
    raise NotImplementedError(type(value))


def script(version: str, content: object) -> bytes:
    """The JSON goes inside a string, which browsers parse faster than a literal. NaN becomes null."""
    text = msgspec.json.encode(content, enc_hook=_plain).decode()
    return b"speedtrap.receive(%b,%b);\n" % (msgspec.json.encode(version), msgspec.json.encode(text))
