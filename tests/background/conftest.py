import json
import os
import socket

import pytest

from mtplx.background import running_servers, stop_server
from mtplx.paths import cache_folder
from tests.support import stand_in_server


@pytest.fixture(autouse=True)
def _scratch_home(config, tmp_path, monkeypatch):
    monkeypatch.setenv("MTPLX_CACHE", str(cache_folder()))  # which has the compiled kernels
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    yield
    for server in running_servers(include_starting=True):
        if server.pid != os.getpid():
            stop_server(server, force=True)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    stand_in_server.install(tmp_path / "stand-in", monkeypatch)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def start(cli):
    return lambda *arguments: json.loads(cli("start", "--json", *arguments).stdout)


@pytest.fixture
def given_to_stand_in(cli):
    """The arguments, folder and variables of the last one that started."""

    def read():
        lines = cli("logs").stdout.splitlines()
        return json.loads([line for line in lines if line.startswith('{"arguments"')][-1])

    return read
