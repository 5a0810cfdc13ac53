"""The `mtplx start` command."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from mtplx import cluster
from mtplx.commands import flags, shared
from mtplx.commands.output import print_json
from mtplx.commands.serve import confirm_for_background, serve, server_settings
from mtplx.paths import state_folder
from mtplx.types import OptionError

if TYPE_CHECKING:
    from mtplx.background import ServerSpec


def _serve_options() -> list[click.Option]:
    return [option for option in serve.params if isinstance(option, click.Option)]


class WithServeOptions(flags.WholeFlagsCommand):
    """A command that also has every option of `serve`."""

    def get_params(self, context: click.Context) -> list[click.Parameter]:
        *own, help_option = super().get_params(context)
        return [*own, *_serve_options(), help_option]


def spec_for(given: Mapping[str, Any]) -> "ServerSpec":
    """The server that `serve` would run here and now with these values of its options."""
    from mtplx.background import ServerSpec
    from mtplx.background.spec import server_variables

    if cluster.join():
        raise OptionError("A server with several ranks cannot run in the background. Use `serve`.")
    settings, variables = server_settings(given), server_variables(os.environ)
    variables["MTPLX_STATE"] = str(state_folder().absolute())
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
    for option in _serve_options():
        value = given.get(str(option.name))
        if value is True:
            yield option.opts[0]
        elif value is False:
            yield from option.secondary_opts[:1]
        elif value is not None:
            values = value if isinstance(value, tuple | list) else [value]
            yield from (f"{option.opts[0]}={each}" for each in values)


@click.command(cls=WithServeOptions, epilog=flags.LLAMA_CPP_HELP)
@click.option("--at-login", is_flag=True, help="Also start it at each login, and after a crash.")
@shared.json_flag
@shared.models_argument
def start(at_login: bool, as_json: bool, **given: Any) -> None:
    """Run the server in the background. It takes the options of `serve`."""
    from mtplx.background import start_server
    from mtplx.background.logs import log_file

    spec = replace(spec_for(given), at_login=at_login)
    confirm_for_background(given)
    server = start_server(spec)
    if as_json:
        fields = {name: getattr(server, name) for name in ("url", "port", "pid", "mode")}
        print_json({**fields, "log": str(log_file(server.port))})
        return
    click.echo(f"The server is running at {server.url} (pid {server.pid}). `mtplx stop` ends it.")
    if at_login:
        click.echo(
            f"It starts at each login, in {spec.folder}. `mtplx stop --disable` undoes that."
        )
