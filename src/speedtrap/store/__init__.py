"""Run files, which are the truth."""

from speedtrap.store.files import Journal, Store

__all__ = ["Journal", "Store"]
