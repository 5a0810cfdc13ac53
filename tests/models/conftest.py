"""Fixtures for the tests of models."""

import threading
from http.server import ThreadingHTTPServer

import huggingface_hub
import pytest

from tests.support import tiny
from tests.support.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a tiny Qwen as me/tiny. The Hub's client is pointed at it, with an empty cache."""
    (config, trunk), _ = tiny.parts("qwen3_5")
    head = {name: trunk.pop(name) for name in list(trunk) if name.startswith("mtp.")}
    source = tiny.save_tokenizer(tiny.save(tmp_path / "source", config, trunk))
    tiny.save(source, None, head, file="mtp.safetensors")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in source.iterdir()} | {"own.py": b"1"}
    server.fetched, server.broken, server.source = [], [], source
    server.refusal = None  # a status that answers every request
    server.stalled = None  # a file whose download never ends
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint),
    )
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    yield server
    server.shutdown()
    server.server_close()
