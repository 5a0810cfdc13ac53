from typing import Any

import click

from mtplx import cluster
from mtplx.commands import shared
from mtplx.settings import parsers as v
from mtplx.settings import schema as settings
from mtplx.types import OptionError


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), show_default=True)
@click.option("--api-key", envvar="MTPLX_API_KEY", help="Require this key. [$MTPLX_API_KEY]")
@click.option("--no-auth", is_flag=True, help="Listen beyond loopback without a key.")
@click.option("--allowed-host", "hosts", multiple=True, help="A name that clients call us by.")
@click.option("--allowed-origin", "origins", multiple=True, help="A web page that may call us.")
@click.option("--parallel", default=4, type=click.IntRange(1, 64), help="Replies at once (4).")
@click.option(
    "--max-queue", default=32, type=click.IntRange(0), help="Requests that may wait (32)."
)
@click.option(
    "--idle-timeout",
    metavar="SECONDS",
    callback=shared.parsed_by(v.number(0)),
    help="Unload the model when idle for this long.",
)
@click.option(
    "--disk-cache",
    metavar="GB|off",
    default="10",
    callback=shared.parsed_by(v.also("off", 0, v.number(0))),
    help="Room on disk for cached prompts (10).",
)
@shared.flags(settings.SETTINGS)
@shared.on_rank_zero
def serve(
    host: str,
    port: int,
    api_key: str | None,
    no_auth: bool,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    parallel: int,
    max_queue: int,
    idle_timeout: float | None,
    disk_cache: float,
    **given: Any,
) -> None:
    """Serve the OpenAI and Anthropic APIs."""
    from mtplx.server import run
    from mtplx.server.guards import Access, is_loopback
    from mtplx.server.service import Service

    if api_key is not None and not api_key.strip():
        raise OptionError("--api-key is empty. Give a key, or leave the option out.")
    if not (api_key or no_auth or is_loopback(host)):
        raise OptionError(
            f"Anyone who can reach {host} could use this server. Add --api-key, or --no-auth."
        )
    if idle_timeout and cluster.join():
        raise OptionError("--idle-timeout does not work with several ranks.")
    listener = run.bind(host, port)
    model = shared.load(given)
    if disk_cache:
        model.cache_on_disk(int(disk_cache * 1e9))
    service = Service(model, parallel, max_queue, idle_timeout)
    access = Access(api_key, (host, *hosts), tuple(origin.rstrip("/") for origin in origins))
    run.serve(service, access, listener)
