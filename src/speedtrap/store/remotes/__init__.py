"""Where a store is shared. To add a kind of remote, subclass `Remote` in a module here, and name it in `kind_of`."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.store.files import Files
from speedtrap.store.remotes.bucket import Bucket
from speedtrap.store.remotes.copying import CopyOptions, copy_store
from speedtrap.store.remotes.directory import Directory
from speedtrap.store.remotes.git_branch import CLONES, GitBranch
from speedtrap.store.remotes.remote import Remote, Transfer


def kind_of(address: str) -> type[Remote]:
    if address.startswith("s3://"):
        return Bucket
    if address.startswith("git:") and not address.startswith("git://"):
        return GitBranch
    if "://" not in address:
        return Directory
    raise UserError(
        "a shared store is a directory, s3://BUCKET/PREFIX or git:BRANCH. Give a server's address as --endpoint."
    )


def push(store_path: Path, address: str, options: CopyOptions, endpoint: str = "") -> Transfer:
    remote = kind_of(address)(address, store_path, endpoint)
    return remote.exchange(lambda: copy_store(Directory(str(store_path)), remote, options), writes=not options.dry_run)


def pull(store_path: Path, address: str, options: CopyOptions, endpoint: str = "") -> Transfer:
    """One that fails makes no store, which a later command would take for an empty one."""
    remote, local = kind_of(address)(address, store_path, endpoint), Files(store_path)
    is_new = not store_path.exists()
    try:
        transfer = remote.exchange(lambda: copy_store(remote, Directory(str(store_path)), options), writes=False)
        if not options.dry_run:
            local.prepare()
    finally:
        if is_new and not local.exists():
            shutil.rmtree(store_path / CLONES, ignore_errors=True)
            with contextlib.suppress(OSError):
                store_path.rmdir()
    return transfer
