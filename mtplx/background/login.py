"""Servers that start at login.

The service's definition names only a file in the state folder. That file holds the user's options
and variables, which may have secrets.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from mtplx.background.service_managers import service_manager
from mtplx.background.spec import ServerSpec, supervisor_command, write_spec
from mtplx.background.storage import ports_in, private_folder
from mtplx.files import write_atomically
from mtplx.types import MtplxError

log = logging.getLogger(__name__)


def login_ports() -> list[int]:
    return sorted(ports_in("login", ".json"))


def _spec_file(port: int) -> Path:
    return private_folder("login") / f"{port}.json"


@contextlib.contextmanager
def installed(spec: ServerSpec) -> Iterator[None]:
    """Install the service and start it. If the block fails, put back what was installed before."""
    path = _spec_file(spec.port)
    earlier = path.read_text() if path.exists() else None
    try:
        write_spec(path, spec)
        _start_service(spec.port)
        yield
    except BaseException:
        with contextlib.suppress(MtplxError):
            service_manager(spec.port).stop()
        if earlier:
            write_atomically(path, earlier)
        else:
            uninstall(spec.port)
        raise


def _start_service(port: int) -> None:
    manager, variables = service_manager(port), {}
    if search_path := os.environ.get("PYTHONPATH"):  # it may be how Python finds mtplx
        variables["PYTHONPATH"] = os.pathsep.join(
            map(os.path.abspath, search_path.split(os.pathsep))
        )
    definition = manager.definition(supervisor_command(_spec_file(port)), variables)
    manager.file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(manager.file, definition)
    manager.file.chmod(0o644)  # launchd refuses a file that others can write
    try:
        manager.enable_and_start()
    except MtplxError as error:
        raise MtplxError(
            f"{error} Run this in your own login session, or leave out --at-login."
        ) from error


def stop_service(port: int) -> None:
    """Keep the service manager from starting the server again before the next login."""
    try:
        service_manager(port).stop()
    except MtplxError as error:
        log.warning("%s A server that has failed may still be started again.", error)


def uninstall(port: int) -> None:
    service_manager(port).remove()
    _spec_file(port).unlink(missing_ok=True)
