"""GitHub's REST API: as much as comments and issues need, within its rate limits, and never posting twice."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx

from speedtrap import __version__
from speedtrap.core.errors import UserError

Item = dict[str, Any]
_T = TypeVar("_T")
_TRIES = 5
_LONGEST_WAIT_S = 900
_MOST_PAGES = 1000
_ADVICE = {
    401: "Check that the token is valid.",
    403: "The token needs write access to issues, or to pull requests; one from a fork's workflow has neither.",
    404: "Check the repository, the number, and that the token may see them.",
    410: "Turn on the repository's issues.",
}
_log = logging.getLogger(__name__)


class _MayHaveArrived(UserError):
    """A server error or a broken connection: GitHub may have done what was asked."""


def _api_url() -> httpx.URL:
    given = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
    if not re.fullmatch(r"https://[\w.:-]+(/[\w./-]*)?|http://(localhost|127\.0\.0\.1)(:\d+)?(/[\w./-]*)?", given):
        raise UserError("GITHUB_API_URL must be an https address, such as https://HOST/api/v3 for Enterprise Server.")
    return httpx.URL(given)


def _token() -> str:
    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN", "")).strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise UserError("posting needs a token in GITHUB_TOKEN. To see what would be sent, add --dry-run.")
    return token


def _limit_wait(response: httpx.Response, attempt: int) -> float | None:
    """How long a rate limit asks us to wait, if this is one."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if headers.get("retry-after", "").isdecimal():
        return int(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(int(headers["x-ratelimit-reset"]) - time.time(), 0) + 1
    return 60 << attempt if response.status_code == 429 or "rate limit" in response.text.lower() else None


class GitHub:
    def __init__(self, repository: str | None) -> None:
        repository = repository or os.environ.get("GITHUB_REPOSITORY", "")
        if not re.fullmatch(r"\w[\w.-]*/(?!\.+$)[\w.-]+", repository):
            raise UserError("name the repository as --repo OWNER/NAME, or in GITHUB_REPOSITORY.")
        self._token, self._root, self._last_write = _token(), f"repos/{repository}", -1.0
        headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {self._token}",
            "User-Agent": f"speedtrap/{__version__}",
        }
        # A renamed repository redirects. httpx drops the token if that leads to another host.
        self._client = httpx.Client(base_url=_api_url(), headers=headers, timeout=30, follow_redirects=True)

    def close(self) -> None:
        self._client.close()

    def _scrubbed(self, text: str) -> str:
        return text.replace(self._token, "[token]")

    def _once(self, method: str, url: str, fields: dict[str, str] | None) -> httpx.Response:
        if fields:
            time.sleep(max(0, self._last_write + 1 - time.monotonic()))
            fields = {name: self._scrubbed(text) for name, text in fields.items()}
        try:
            response = self._client.request(method, url, json=fields)
        except httpx.HTTPError as error:
            raise _MayHaveArrived(self._scrubbed(f"cannot reach {self._client.base_url.host}: {error}.")) from None
        finally:
            self._last_write = time.monotonic() if fields else self._last_write
        if response.is_server_error:
            raise _MayHaveArrived(f"GitHub answered {response.status_code}. Try again later.")
        return response

    def _send(self, method: str, url: str, fields: dict[str, str] | None = None) -> httpx.Response:
        """Waits out rate limits. GitHub has done nothing when it answers with one."""
        for attempt in range(_TRIES):
            response = self._once(method, url, fields)
            if (wait := _limit_wait(response, attempt)) is None:
                return response
            if wait > _LONGEST_WAIT_S or attempt == _TRIES - 1:
                break
            _log.warning("GitHub's rate limit is reached. Waiting %.0f s.", wait)
            time.sleep(wait)
        raise UserError(f"GitHub's rate limit is reached. Try again in {(wait or 0) / 60 + 1:.0f} minutes.")

    def _content(self, response: httpx.Response) -> Any:
        if not response.is_success:
            said, advice = " ".join(self._scrubbed(response.text).split())[:300], _ADVICE.get(response.status_code, "")
            raise UserError(f"GitHub answered {response.status_code}: {said} {advice}".strip())
        try:
            return response.json()
        except ValueError:
            raise UserError("the answer was not GitHub's API. Check GITHUB_API_URL.") from None

    def _patiently(self, attempt: Callable[[bool], _T]) -> _T:
        """`attempt` is told whether an earlier one may have arrived."""
        for number in range(_TRIES - 2):
            try:
                return attempt(number > 0)
            except _MayHaveArrived:
                time.sleep(1 << number)
        return attempt(True)

    def _get(self, url: str) -> httpx.Response:
        return self._patiently(lambda _: self._send("GET", url))

    def items(self, path: str, **query: str) -> Iterator[Item]:
        url = str(httpx.URL(f"{self._root}/{path}", params={"per_page": 100, **query}))
        for _ in range(_MOST_PAGES):
            response = self._get(url)
            yield from self._content(response)
            if not (url := response.links.get("next", {}).get("url", "")):
                return
            if (httpx.URL(url).scheme, httpx.URL(url).netloc) != (response.url.scheme, response.url.netloc):
                raise UserError("GitHub's next page is on another host, which must not get the token.")
        raise UserError(f"there are more than {_MOST_PAGES} pages of {path}. Use a new issue.")

    def is_ours(self, item: Item) -> bool:
        """Anybody can write our marker. A workflow's token has no user, and posts as a bot."""
        if (author := item.get("user") or {}).get("type") != "User":
            return True
        response = self._get("user")
        return bool(response.is_success and self._content(response).get("login") == author.get("login"))

    def update(self, path: str, fields: dict[str, str]) -> Item:
        return dict(self._content(self._patiently(lambda _: self._send("PATCH", f"{self._root}/{path}", fields))))

    def create(self, path: str, fields: dict[str, str], find: Callable[[], Item | None]) -> Item:
        """`find` looks for it, in case a request that seemed to fail went through."""

        def attempt(may_exist: bool) -> Item:
            return (may_exist and find()) or dict(self._content(self._send("POST", f"{self._root}/{path}", fields)))

        return self._patiently(attempt)
