"""The `mtplx start` command."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from mtplx import cluster
from mtplx.commands import shared
from mtplx.commands.output import print_json
from mtplx.commands.serve import serve, server_settings
from mtplx.types import OptionError

if TYPE_CHECKING:
    from mtplx.background import ServerSpec


class WithServeOptions(click.Command):
    """A command that also has every option of `serve`."""

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        return [*super().get_params(context), *serve.params]


def spec_for(given: Mapping[str, Any]) -> "ServerSpec":
    """The server that `serve` would run here and now with these values of its options."""
    from mtplx.background import ServerSpec

    if cluster.join():
        raise OptionError("A server with several ranks cannot run in the background. Use `serve`.")
    settings, variables = server_settings(given), dict(os.environ)
    if given.get("api_key") and settings.api_key:  # every user can read a command line
        variables["MTPLX_API_KEY"] = settings.api_key.get_secret_value()
    others = {name: given[name] for name in given.keys() - {"host", "port", "api_key"}}
    return ServerSpec(
        host=settings.host,
        port=settings.port,
        arguments=list(_arguments(others)),
        folder=os.getcwd(),
        variables=variables,
        log_json=settings.log_json,
    )


def _arguments(given: Mapping[str, Any]) -> Iterator[str]:
    """The command line from which `serve` gets these values."""
    for option in serve.params:
        value = given.get(str(option.name))
        if value is True:
            yield option.opts[0]
        elif value is False:
            yield from option.secondary_opts[:1]
        elif value is not None:
            values = value if isinstance(value, tuple | list) else [value]
            yield from (f"{option.opts[0]}={each}" for each in values)


@click.command(cls=WithServeOptions)
@shared.json_flag
def start(as_json: bool, **given: Any) -> None:
    """Run the server in the background. It takes the options of `serve`."""
    from mtplx.background import start_server

    server = start_server(spec_for(given))
    if as_json:
        print_json({"url": server.url, "port": server.port, "pid": server.pid})
    else:
        click.echo(f"The server is running at {server.url} (pid {server.pid}).")
