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
    if port:
        ports = [port]
    elif every:
        ports = sorted({*servers, *at_login})
    else:
        ports = _default_ports(list(servers), at_login, disable)
    stopped = [each for each in ports if each in servers]
    services = [each for each in ports if each in at_login]

    for each in stopped:
        stop_server(servers[each], force)
    for each in services:
        login.stop_service(each)
        if disable:
            login.uninstall(each)

    if as_json:
        print_json({"stopped": stopped, "disabled": services if disable else []})
    else:
        _report(port, stopped, services, disable)


def _default_ports(running: list[int], at_login: list[int], disable: bool) -> list[int]:
    if not (running or disable):
        return at_login  # a service that is not running may be about to restart
    ports = at_login if disable and at_login else running
    if len(ports) > 1:
        raise OptionError(
            f"There are servers on ports {', '.join(map(str, ports))}. Add --port or --all."
        )
    return ports


def _report(port: int | None, stopped: list[int], services: list[int], disable: bool) -> None:
    if not stopped:
        click.echo(f"No server is running on port {port}." if port else "No server is running.")
    for each in stopped:
        click.echo(f"Stopped the server on port {each}.")
    for each in services:
        if disable:
            click.echo(f"The server on port {each} no longer starts at login.")
        else:
            click.echo(f"The server on port {each} still starts at login. --disable undoes that.")
