"""Run files, which are the truth, and the index built from them."""

from speedtrap.store.journal import Journal
from speedtrap.store.store import Store

__all__ = ["Journal", "Store"]
