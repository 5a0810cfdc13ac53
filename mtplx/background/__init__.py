"""Servers that keep running: finding them, starting and stopping them, and their logs.

`start_server` takes a `ServerSpec`. A command makes one from the values of `serve`'s options with
`mtplx.commands.start.spec_for`.
"""

from mtplx.background.control import start_server, stop_server
from mtplx.background.registry import RunningServer, running_servers
from mtplx.background.spec import ServerSpec

__all__ = ["RunningServer", "ServerSpec", "running_servers", "start_server", "stop_server"]
