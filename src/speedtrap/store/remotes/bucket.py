"""A store in an S3-compatible bucket."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from speedtrap.core.errors import UserError
from speedtrap.store.remotes.remote import SHARED_FOLDERS, Remote

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def _usual_keys(advice: str) -> object:
    """Those of a profile, a sign-on or a role, as AWS's own tools find them. obstore alone reads no profile."""
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise UserError(
            f"a bucket needs keys. {advice}; or for a profile or a role, run `pip install boto3`."
        ) from None
    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        if not session.get_credentials():
            raise UserError(f"a bucket needs keys, and no profile or role has any. {advice}, or AWS_PROFILE.")
        # boto3 hands out keys that last ten minutes more, at the least.
        provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
        provider()
    except (BotoCoreError, ClientError) as error:
        raise UserError(f"cannot get a bucket's keys: {str(error).rstrip('.')}. {advice}, or fix that.") from None
    return provider


class Bucket(Remote):
    key_variables = (
        *_KEYS,
        *("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN", "AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"),
        *("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
        *("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"),
        # With this a GitHub job can ask for a role's keys.
        "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
    )

    def __init__(self, address: str, store_path: Path, endpoint: str) -> None:
        super().__init__(address)
        try:
            from obstore.store import S3Store
        except ImportError:
            raise UserError("a bucket needs obstore. Run `pip install obstore boto3`.") from None
        # A workflow passes an unset variable on as an empty one, which the client would take at its word.
        for name in [name for name, value in os.environ.items() if name.startswith("AWS_") and not value]:
            del os.environ[name]
        bucket, _, prefix = address.removeprefix("s3://").partition("/")
        endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        if endpoint and not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", endpoint):
            raise UserError("write the endpoint like https://host:9000, with no keys in it.")
        settings: dict[str, Any] = {"endpoint": endpoint} if endpoint else {}
        if lacking := [name for name in _KEYS if name not in os.environ]:
            settings["credential_provider"] = _usual_keys(f"Set {' and '.join(lacking)}")
        with self._explaining():
            self._store = S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": timedelta(minutes=5)},
                retry_config={"max_retries": 4, "retry_timeout": timedelta(minutes=2)},
                **settings,
            )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # Only the server's code: the rest of its answer may quote the keys.
            code = re.search(r"<Code>(\w+)</Code>", str(error))
            cause = code[1] if code else str(error).partition("\n")[0].partition("<")[0]
            raise UserError(
                f"cannot use {self.address}: {cause}. Check the bucket's name, the keys, AWS_REGION and --endpoint."
            ) from None

    def sizes(self) -> dict[str, int]:
        with self._explaining():
            batches = (batch for top in SHARED_FOLDERS for batch in self._store.list(top, chunk_size=1000))
            return {entry["path"]: entry["size"] for batch in batches for entry in batch}

    def get(self, key: str) -> bytes | None:
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.get(key).bytes())
        return None

    def put(self, key: str, content: bytes, replace: bool = True) -> None:
        from obstore.exceptions import AlreadyExistsError

        with self._explaining(), contextlib.suppress(AlreadyExistsError):
            self._store.put(key, content, mode="overwrite" if replace else "create")

    def delete(self, key: str) -> None:
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            self._store.delete(key)
