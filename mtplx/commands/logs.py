"""The `mtplx logs` command."""

import contextlib
import json
import time

import click

from mtplx.commands import shared
from mtplx.commands.output import printable
from mtplx.commands.stop import port_option
from mtplx.settings import parsers
from mtplx.types import OptionError

POLL_SECONDS = 0.2


@click.command()
@port_option
@click.option(
    "-n",
    "--lines",
    metavar="N|all",
    default="100",
    type=str,
    callback=shared.parsed_by(parsers.also("all", None, parsers.integer(0, 2**31))),
    help="How many of the last lines to show (100).",
)
@click.option("-f", "--follow", is_flag=True, help="Keep showing new lines, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print each line as a JSON object.")
def logs(port: int | None, lines: int | None, follow: bool, as_json: bool) -> None:
    """Show the log of the background server."""
    from mtplx.background.logs import LogReader, entry_of

    reader = LogReader(_choose_port(port), lines)
    with contextlib.closing(reader), contextlib.suppress(KeyboardInterrupt):
        while True:
            for line in reader.new_lines():
                click.echo(json.dumps(entry_of(line)) if as_json else printable(line))
            if not follow:
                return
            time.sleep(POLL_SECONDS)


def _choose_port(port: int | None) -> int:
    """Without --port: that of the background server, or else of the log that was written last."""
    from mtplx.background import running_servers
    from mtplx.background.logs import ports_with_logs

    modes = {server.port: server.mode for server in running_servers(include_starting=True)}
    running = [each for each, mode in modes.items() if mode != "foreground"]
    logged = ports_with_logs()
    if port is None:
        if len(running) > 1:
            ports = ", ".join(map(str, running))
            raise OptionError(f"There are servers on ports {ports}. Add --port.")
        port = next(iter([*running, *logged, *modes]), None)
    if port is None:
        raise OptionError("There is no log yet. `mtplx start` starts a server that keeps one.")
    if modes.get(port) == "foreground":
        click.echo(f"`mtplx serve` is on port {port} now, and logs to its own terminal.", err=True)
    if port not in logged and port not in running:
        raise OptionError(f"There is no log for port {port}. `mtplx start` keeps one.")
    return port
