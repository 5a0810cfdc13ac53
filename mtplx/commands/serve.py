"""The `mtplx serve` command."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mtplx import cluster
from mtplx.commands import shared
from mtplx.log import log_for_server
from mtplx.paths import config_file
from mtplx.types import OptionError

if TYPE_CHECKING:
    from mtplx.settings.schema import ServerSettings


def server_settings(given: Mapping[str, Any]) -> "ServerSettings":
    """The server's settings. Flags override variables, which override the config file."""
    from mtplx.settings.config_file import read_config
    from mtplx.settings.precedence import merge
    from mtplx.settings.schema import ServerSettings
    from mtplx.settings.sources import from_flags, from_variables

    return merge(
        ServerSettings,
        read_config(config_file()).settings,
        from_variables(ServerSettings),
        from_flags(ServerSettings, given),
    )


@shared.command("server", *shared.MODEL_SETTINGS)
def serve(**given: Any) -> None:
    """Serve the OpenAI and Anthropic APIs."""
    settings = server_settings(given)
    log_for_server(settings.log_json)
    _serve(settings=settings, **given)


@shared.on_rank_zero
def _serve(settings: "ServerSettings", **given: Any) -> None:
    from mtplx.background.listener import bind
    from mtplx.background.registry import Registration
    from mtplx.server import run
    from mtplx.server.guards import Access, is_loopback
    from mtplx.server.service import Service

    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    if not (api_key or settings.no_auth or is_loopback(settings.host)):
        raise OptionError(
            f"Anyone who can reach {settings.host} could use this server. "
            "Add --api-key, or --no-auth."
        )
    if settings.idle_timeout and cluster.join():
        raise OptionError(f"{settings.label('idle_timeout')} does not work with several ranks.")
    listener = bind(settings.host, settings.port)
    registration = Registration(listener, api_key)
    model = shared.load(given)
    service = Service(
        model,
        settings.parallel,
        settings.max_queue,
        settings.idle_timeout,
        disk_cache_bytes=int(settings.disk_cache * 1e9),
    )
    access = Access(api_key, (settings.host, *settings.allowed_host), settings.allowed_origin)
    run.serve(service, access, listener, registration.set_ready)
