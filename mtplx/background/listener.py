"""The server's socket."""

import contextlib
import errno
import socket
from collections.abc import Iterator

from mtplx.types import OptionError


def bind(host: str, port: int) -> socket.socket:
    """Call it before loading the model, so that a port in use is reported at once."""
    with _explaining_failure(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def listen(listener: socket.socket) -> None:
    """On Linux this fails if another program has taken the port since `bind`."""
    with _explaining_failure(*listener.getsockname()[:2]):
        listener.listen()


@contextlib.contextmanager
def _explaining_failure(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise OptionError(f"{host!r} is not a valid host name. Change --host.") from None
    except OSError as error:
        is_taken = error.errno == errno.EADDRINUSE
        remedy = "End the program that has it, or change" if is_taken else "Change --host or"
        raise OptionError(
            f"Cannot listen on {host} port {port}: {error.strerror}. {remedy} --port."
        ) from error
