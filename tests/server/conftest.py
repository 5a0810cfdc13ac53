"""One real server process, and clients for it. Tests that use it are in one xdist group."""

import json

import anthropic
import httpx
import openai
import pytest

from tests.support import tiny
from tests.support.requests import KEY
from tests.support.scripted import server_process


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tiny.write(
        tmp_path_factory.mktemp("served"), "llama", agreeable=True, template=tiny.AGENT_TEMPLATE
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 50_000}))
    return folder


@pytest.fixture(scope="session")
def server(folder):
    options = "--api-key", KEY, "--parallel", 2, "--max-queue", 1, "--disk-cache", "off"
    with server_process(
        "--model", folder, *options, "--allowed-origin", "http://app.example"
    ) as process:
        yield process


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, timeout=60) as client:
        yield client


@pytest.fixture
def gpt(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(
        base_url=server.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    )
