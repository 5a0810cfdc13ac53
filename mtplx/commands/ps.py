"""The `mtplx ps` command."""

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from mtplx.commands import shared
from mtplx.commands.output import print_json, print_table

if TYPE_CHECKING:
    from mtplx.background import RunningServer

Row = dict[str, Any]
COLUMNS = ("url", "pid", "mode", "state", "uptime", "model", "loaded")


@click.command()
@shared.json_flag
def ps(as_json: bool) -> None:
    """List the running servers and their models."""
    from mtplx.background import login, running_servers

    servers = [_describe(server) for server in running_servers(include_starting=True)]
    at_login = login.login_ports()
    if as_json:
        print_json({"servers": servers, "at_login": at_login})
        return
    if servers:
        print_table([row for server in servers for row in _table_rows(server)], COLUMNS)
    else:
        click.echo("No server is running. `mtplx start` starts one.")
    for port in sorted(set(at_login) - {server["port"] for server in servers}):
        click.echo(f"The server on port {port} starts at login, and is not running now.")


def _describe(server: "RunningServer") -> Row:
    from mtplx.background.client import models_of

    models, state = None, "starting"
    if server.is_ready:
        models = models_of(server)
        state = "not answering" if models is None else "ready"
    return {
        "url": server.url,
        "port": server.port,
        "pid": server.pid,
        "mode": server.mode,
        "state": state,
        "uptime_s": max(0, round(time.time() - server.started)),
        "models": [
            {"name": each["id"], "loaded": each["loaded"], "context_window": each["context_window"]}
            for each in models or []
        ],
    }


def _table_rows(server: Row) -> list[Row]:
    """One row for each model. Only the first describes the server."""
    first = {**server, "uptime": str(timedelta(seconds=server["uptime_s"]))}
    models = [{"model": each["name"], "loaded": each["loaded"]} for each in server["models"]]
    blank = dict.fromkeys(COLUMNS, "")
    return [first | (models[0] if models else {}), *(blank | model for model in models[1:])]
