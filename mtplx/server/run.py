"""Run the HTTP server until SIGINT or SIGTERM, or until the engine cannot go on."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import NoReturn

import uvicorn

from mtplx.background.listener import listen
from mtplx.background.spec import DRAIN_SECONDS
from mtplx.machine import return_freed_memory
from mtplx.server.app import create_app
from mtplx.server.guards import Access
from mtplx.server.service import Service

log = logging.getLogger(__name__)

FAILURE_GRACE_SECONDS = 3  # for the errors to reach clients, and for /health to be asked


def http_server(service: Service, access: Access) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service, access),
        loop="uvloop",  # the engine thread can wake this loop without releasing the GIL
        http="h11",  # h11 limits the size of headers
        log_config=None,  # its records go to our own handler
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    return uvicorn.Server(config)


def _exit_after_failure(service: Service) -> NoReturn:
    """End the process with status 1, so that a service manager starts it again."""
    log.error("Error: %s", service.engine_thread.failure)
    os._exit(1)  # a thread that is stuck inside MLX would hold up an orderly exit


def serve(
    service: Service, access: Access, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    (host, port), server = listener.getsockname()[:2], http_server(service, access)
    # uvicorn raises the signal again after it has shut down. With the default handlers, that would
    # end the process before the engine thread has stopped.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    timer = threading.Timer(FAILURE_GRACE_SECONDS, _exit_after_failure, [service])
    service.engine_thread.on_failure = timer.start
    return_freed_memory()
    listen(listener)
    address = f"[{host}]" if ":" in host else host
    speculation = service.model.options().speculation
    log.info("%s Context window: %d tokens.", service.model.budget, service.model.context_window)
    log.info("Serving %s (%s) at http://%s:%d", service.model.name, speculation, address, port)
    if others := [served.name for served in service.models][1:]:
        log.info("Loaded when a request names them: %s", ", ".join(others))
    on_ready()
    try:
        server.run([listener])
    finally:
        service.engine_thread.stop()
    if service.engine_thread.failure:
        _exit_after_failure(service)
