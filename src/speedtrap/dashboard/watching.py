"""Keeps a served site level with its store, without making readers wait for a long analysis."""

from __future__ import annotations

import logging
import threading
import time

from speedtrap.core.errors import UserError
from speedtrap.dashboard.site_data import SiteData, version_of
from speedtrap.store import Store

_log = logging.getLogger(__name__)
# A store that is analysed within this time is always shown as it is now. A larger one is shown as it was meanwhile.
_PATIENCE_S = 2.0
# While a run is being measured its files never stop changing, and analysing them must not take a core from it.
_REST_FACTOR = 3


class WatchedSite:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._turn = threading.Lock()
        self._worker: threading.Thread | None = None
        self.site = self._build()
        self.problem = ""
        """Why the site is behind the store, while it cannot be built."""

    def _build(self) -> SiteData:
        started = time.thread_time()
        try:
            site = SiteData(self._store, live=True, private=True)
            site.warm_up()
        finally:
            self._cost_s, self._built_at = time.thread_time() - started, time.monotonic()
        return site

    def _rebuild(self) -> None:
        try:
            self.site, self.problem = self._build(), ""
        except (UserError, OSError) as error:
            if str(error) != self.problem:
                _log.warning("The page is not up to date: %s", error)
            self.problem = str(error)

    def _is_behind(self) -> bool:
        try:
            return bool(self.problem) or version_of(self._store) != self.site.version
        except (UserError, OSError):
            # Such as a run that was pruned while it was listed. The rebuild will tell whether it lasts.
            return True

    def newest(self) -> SiteData:
        with self._turn:
            is_quick = self._cost_s < _PATIENCE_S
            is_rested = is_quick or time.monotonic() >= self._built_at + _REST_FACTOR * self._cost_s
            if not (self._worker and self._worker.is_alive()) and is_rested and self._is_behind():
                self._worker = threading.Thread(target=self._rebuild, daemon=True)
                self._worker.start()
            worker = self._worker
        if worker and is_quick:
            worker.join(_PATIENCE_S)
        return self.site
