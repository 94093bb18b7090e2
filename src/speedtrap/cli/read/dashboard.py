from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speedtrap.cli.options import existing_store, store_option
from speedtrap.core.errors import UserError
from speedtrap.core.text import plural

if TYPE_CHECKING:
    from speedtrap.store import Store


@click.command("dashboard")
@click.option("--out", metavar="DIR", type=click.Path(path_type=Path), help="Write a static site here, and exit.")
@click.option("--logs", is_flag=True, help="With --out: include logs, local paths, guards and generated code.")
@click.option("--host", metavar="ADDRESS", help="Where to listen.  [default: 127.0.0.1]")
@click.option("--port", metavar="PORT", type=click.IntRange(0, 65535), help="[default: 8787, or any that is free]")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="Also answer to this name, as a proxy's.")
@store_option
def command(
    out: Path | None, logs: bool, host: str | None, port: int | None, hosts: tuple[str, ...], store_path: Path
) -> None:
    """See what changed, when and why, in a browser.

    The static site is the same page, and opens from disk or from any web host.

    \b
    Examples:
      speedtrap dashboard
      speedtrap dashboard --out site/
    """
    from speedtrap.dashboard.export import export_site

    if out and (host or hosts or port is not None):
        raise UserError("--out writes files and starts no server. Leave out --host, --port and --allow-host.")
    store = existing_store(store_path)
    if not out:
        _serve(store, host or "127.0.0.1", port, hosts)
        return
    page = export_site(store, out.expanduser(), logs=logs)
    click.echo(f"Wrote {plural(len(store.names()), 'run')} from {store.path} as a static site.", err=True)
    click.echo(page)


def _serve(store: Store, host: str, port: int | None, hosts: tuple[str, ...]) -> None:
    import socket

    from speedtrap.dashboard import server

    with server.listen(host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        if not server.is_loopback(listener):
            click.echo("Anyone who can reach this machine can read the store's results and logs.", err=True)
            hosts += (socket.gethostname(), socket.getfqdn())
        click.echo(f"Reading {store.path}. Ctrl+C stops the server.", err=True)
        ready = server.server(store, (host, *hosts))
        click.echo(server.address_of(listener))
        ready.run([listener])
