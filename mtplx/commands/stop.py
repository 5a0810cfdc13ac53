"""The `mtplx stop` command."""

import click

from mtplx.commands import shared
from mtplx.commands.output import print_json
from mtplx.settings import parsers
from mtplx.types import OptionError

port_option = click.option(
    "--port",
    metavar="PORT",
    callback=shared.parsed_by(parsers.integer(1, 65535)),
    help="Which server, if there are several.",
)


@click.command()
@port_option
@click.option("--all", "every", is_flag=True, help="Stop every server.")
@click.option("--force", is_flag=True, help="Do not wait for replies to finish.")
@click.option("--disable", is_flag=True, help="Also undo `start --at-login`.")
@shared.json_flag
def stop(port: int | None, every: bool, force: bool, disable: bool, as_json: bool) -> None:
    """Stop the server, once its replies have finished."""
    from mtplx.background import login, running_servers, stop_server

    if port and every:
        raise OptionError("Give --port or --all, not both.")
    servers = {server.port: server for server in running_servers(include_starting=True)}
    at_login = login.login_ports()
    if every:
        ports = sorted({*servers, *at_login})
    elif port:
        ports = [port]
    elif disable and at_login:
        ports = _only_one(at_login)
    else:  # a service that is not running may be about to restart
        ports = _only_one(list(servers)) or at_login

    stopped, disabled = [], []
    for each in ports:
        if each in servers:
            stop_server(servers[each], force)
            stopped.append(each)
        if each in at_login:
            login.stop_service(each)
            if disable:
                login.uninstall(each)
                disabled.append(each)
    if as_json:
        print_json({"stopped": stopped, "disabled": disabled})
        return
    if not stopped:
        click.echo(f"No server is running on port {port}." if port else "No server is running.")
    for each in ports:
        if each in stopped:
            click.echo(f"Stopped the server on port {each}.")
        if each in disabled:
            click.echo(f"The server on port {each} no longer starts at login.")
        elif each in at_login:
            click.echo(f"It starts at login until you run `mtplx stop --port {each} --disable`.")


def _only_one(ports: list[int]) -> list[int]:
    if len(ports) > 1:
        raise OptionError(
            f"There are servers on ports {', '.join(map(str, ports))}. Add --port or --all."
        )
    return ports
